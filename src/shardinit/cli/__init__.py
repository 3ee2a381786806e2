"""The command line: `plan`, `verify`, `export`, `convert`, `diff` and `selftest`.

`app.py` declares the commands and their options. Each command has a module with a function that
does the work and returns a dataclass, and a `show` that prints it. `output.run` joins the two, or
prints the dataclass as JSON. To add a command, add such a module and declare it in `app.py`.
"""

from shardinit.cli.app import main

__all__ = ["main"]
