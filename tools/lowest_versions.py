"""Print lower bounds of pyproject.toml as exact requirements, for `make oldest`.

The arguments name extras, and it prints each one's own library. With none, it prints the
package's dependencies.
"""

import sys
import tomllib
from pathlib import Path

project = tomllib.loads(Path(__file__).parents[1].joinpath("pyproject.toml").read_text())["project"]
extras = [project["optional-dependencies"][name][0] for name in sys.argv[1:]]
for requirement in extras or project["dependencies"]:
    print(requirement.replace(">=", "=="))
