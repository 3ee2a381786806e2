"""The command line: `verify`, `plan`, `export` and `selftest`."""

from shardinit.cli.app import main

__all__ = ["main"]
