"""Check that a package is imported through its `__init__`, and torch's private modules in `_torch`.

Usage: python tools/check_imports.py src/shardinit
"""

import ast
import sys
from collections.abc import Iterator
from pathlib import Path

# Each folder in these is a package of its own, with its own interface.
FOLDERS_OF_PACKAGES = {"integrations", "parallel"}


def problems(root: Path) -> Iterator[str]:
    for path in sorted(root.rglob("*.py")):
        here = path.relative_to(root).parts
        for line, name in _imports(path):
            library, *parts = name.split(".")
            if library == "torch" and here[0] != "_torch" and any(p[0] == "_" for p in parts):
                yield f"{path}:{line}: {name} is private to torch. Use it from _torch/."
            if library == root.name and _reaches_inside(root, here, parts):
                yield f"{path}:{line}: {name} is inside a package. Import it from its __init__."


def _imports(path: Path) -> Iterator[tuple[int, str]]:
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            start = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from ((node.lineno, start + alias.name) for alias in node.names)


def _reaches_inside(root: Path, here: tuple[str, ...], parts: list[str]) -> bool:
    """Whether `parts` names a module of another package, or anything in one."""
    is_nested = bool(parts[1:]) and parts[0] in FOLDERS_OF_PACKAGES
    depth = 2 if is_nested and root.joinpath(*parts[:2]).is_dir() else 1
    is_package = root.joinpath(*parts[:depth]).is_dir()
    if not is_package or here[:depth] == tuple(parts[:depth]) or len(parts) <= depth:
        return False
    inner = root.joinpath(*parts[: depth + 1])
    is_module = inner.is_dir() or inner.with_suffix(".py").exists()
    exported = {name for _, name in _imports(inner.with_name("__init__.py"))}
    return is_module and (len(parts) > depth + 1 or ".".join([root.name, *parts]) not in exported)


if __name__ == "__main__":
    sys.exit("\n".join(problems(Path(sys.argv[1]))) or 0)
