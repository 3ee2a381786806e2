"""Tables of the names in other libraries that we patch, or use although they are private.

Each library has one table, in a file called `internals.py`:

    TABLE = Table("peft", known="0.22")
    PARAM_WRAPPER = TABLE.add("tuners.lora.layer:ParamWrapper", "LoRA on experts.", since="0.17")

A name that is missing raises an error with the versions that we know. The only exception is a
release which the entry says may lack it. Making a table imports nothing of its library.
"""

import importlib
import sys
from dataclasses import dataclass, field
from typing import Any

from torch.torch_version import TorchVersion

from shardinit.errors import Error


@dataclass(eq=False)
class Table:
    library: str  # the name that it is imported by
    known: str  # the releases that the entries were checked against, such as "5.0 to 5.27"
    targets: list["Target"] = field(default_factory=list)

    def add(
        self,
        path: str,
        reason: str,
        *,
        since: str | None = None,
        until: str | None = None,
        on_instances: bool = False,
    ) -> "Target":
        """Add an entry, and return it.

        Args:
            path: `module:name` or `module:Class.name`, with the module relative to the library.
            reason: A sentence on why we need it.
            since: The first release that is known to have it. Older ones may lack it.
            until: The first release that may lack it again.
            on_instances: Whether only instances of the class have it, so that it needs `read`.
        """
        module, _, inside = path.partition(":")
        *classes, name = inside.split(".")
        module = f"{self.library}.{module}".rstrip(".")
        target = Target(self, module, tuple(classes), name, reason, since, until, on_instances)
        self.targets.append(target)
        return target

    @property
    def version(self) -> TorchVersion:
        """The installed release. It compares with strings as a version does."""
        return TorchVersion(importlib.import_module(self.library).__version__)

    def why_too_old(self, release: str, feature: str) -> str | None:
        """Return the message for an installed release that is older than `feature` needs."""
        if (version := self.version) >= f"{release}.dev0":
            return None
        return (
            f"{feature} needs {self.library} {release} or newer, and this is {version}. "
            f"Run: pip install '{self.library}>={release}'"
        )


@dataclass(frozen=True, eq=False)
class Target:
    """An entry of a `Table`. Its methods import its module."""

    table: Table
    module: str
    classes: tuple[str, ...]
    name: str
    reason: str
    since: str | None
    until: str | None
    on_instances: bool

    def __str__(self) -> str:
        return ".".join([self.module, *self.classes, self.name])

    def place(self) -> tuple[Any, str]:
        """Return the module or class that has it, and its name there, as `patched` takes them."""
        if (owner := self.owner()) is None or not hasattr(owner, self.name):
            raise self._missing()
        return owner, self.name

    def get(self) -> Any:
        """Return its value."""
        return getattr(*self.place())

    def read(self, instance: object) -> Any:
        """Return its value on an instance of its class."""
        try:
            return getattr(instance, self.name)
        except AttributeError as error:
            raise self._missing() from error

    def is_present(self, instance: object = None) -> bool:
        """Return False if it is missing from a release that may lack it. Raise for any other."""
        holder = self.owner() if instance is None else instance
        if holder is not None and hasattr(holder, self.name):
            return True
        version = self.table.version
        if (self.since and version < self.since) or (
            self.until and version >= f"{self.until}.dev0"
        ):
            return False
        raise self._missing()

    def owner(self) -> Any:
        """Return its module or class, or None if the library has none of that name."""
        try:
            owner = sys.modules.get(self.module) or importlib.import_module(self.module)
        except ModuleNotFoundError as error:
            if not f"{self.module}.".startswith(f"{error.name}."):  # a dependency is missing
                raise
            return None
        for name in self.classes:
            owner = getattr(owner, name, None)  # type: ignore[assignment]
        return owner

    def _missing(self) -> Error:
        library, version = self.table.library, self.table.version
        advice = (self.since and self.table.why_too_old(self.since, "This call")) or (
            f"shardinit knows {library} {self.table.known}: install one of those that has it, or "
            "a newer shardinit."
        )
        return Error(
            f"shardinit needs {self}, which {library} {version} does not have. {self.reason} "
            + advice
        )
