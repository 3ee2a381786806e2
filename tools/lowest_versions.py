"""Print the lower bounds in pyproject.toml as exact requirements, for `make oldest`."""

import tomllib
from pathlib import Path

project = tomllib.loads(Path(__file__).parents[1].joinpath("pyproject.toml").read_text())["project"]
for requirement in project["dependencies"] + project["optional-dependencies"]["transformers"]:
    print(requirement.replace(">=", "=="))
