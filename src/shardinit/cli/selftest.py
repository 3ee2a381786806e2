"""`shardinit selftest`: each available backend against the pinned vectors."""

import contextlib
import platform
from dataclasses import dataclass
from importlib import metadata

from rich.console import Console

from shardinit.cli.output import table
from shardinit.kernels import check_backends

_PACKAGES = ("shardinit", "torch", "numpy", "safetensors", "triton", "transformers", "torchrec")


@dataclass(frozen=True)
class Backend:
    name: str
    ok: bool
    detail: str  # the instruction set, the device, or what went wrong


@dataclass(frozen=True)
class Selftest:
    ok: bool
    platform: str
    versions: dict[str, str]
    backends: list[Backend]


def selftest() -> Selftest:
    """Run the checks, and gather what a bug report needs."""
    versions = {"python": platform.python_version()}
    for package in _PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    backends = [Backend(*result) for result in check_backends()]
    machine = f"{platform.system()} {platform.machine()}"
    return Selftest(all(backend.ok for backend in backends), machine, versions, backends)


def show(result: Selftest, console: Console) -> None:
    versions = ", ".join(f"{name} {version}" for name, version in result.versions.items())
    console.print(f"{result.platform}: {versions}\n")
    rows = table("backend", "vectors", "runs on")
    for backend in result.backends:
        rows.add_row(backend.name, "ok" if backend.ok else "FAILED", backend.detail)
    console.print(rows)
