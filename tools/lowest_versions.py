"""Print lower bounds of pyproject.toml as exact requirements, for `make oldest`.

The arguments name extras. With none, it prints those of the package's own dependencies.
"""

import sys
import tomllib
from pathlib import Path

project = tomllib.loads(Path(__file__).parents[1].joinpath("pyproject.toml").read_text())["project"]
extras = [each for name in sys.argv[1:] for each in project["optional-dependencies"][name]]
for requirement in extras or project["dependencies"]:
    print(requirement.replace(">=", "=="))
