"""The name of one draw."""

import hashlib
import operator
from dataclasses import dataclass


@dataclass(frozen=True)
class Key:
    """Names one draw (a random fill). Equal keys give equal values; others, independent ones.

    Attributes:
        seed: Any integer. Use the same on every rank.
        name: Any string, usually the tensor's name.
        value: The 64-bit key of the Philox generator, hashed from both.

    Raises:
        TypeError: If `seed` is no integer, or `name` no string.

    Examples:
        >>> key = shardinit.Key(seed=0, name="head.weight")
        >>> first = shardinit.init.normal_(torch.empty(4), key=key)
        >>> torch.equal(first, shardinit.init.normal_(torch.empty(4), key=key))
        True
    """

    seed: int
    name: str

    def __post_init__(self) -> None:
        if isinstance(self.seed, bool) or not hasattr(self.seed, "__index__"):
            raise TypeError(f"seed must be an integer, not {self.seed!r}.")
        if not isinstance(self.name, str):
            raise TypeError(f"name must be a string, not {self.name!r}.")
        object.__setattr__(self, "seed", operator.index(self.seed))

    @property
    def value(self) -> int:
        """The 64-bit Philox key."""
        return key_value(self.seed, self.name)


def key_value(seed: int, name: str) -> int:
    """`Key(seed, name).value`, for arguments that are known to be right."""
    text = f"{seed:d}:{name}"  # no seed holds a colon, so the text is unambiguous
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little")


def check_key(key: object) -> None:
    """Raise unless `key` is a `Key`."""
    if not isinstance(key, Key):
        raise TypeError(f"key must be a shardinit.Key(seed, name), not {type(key).__name__}.")
