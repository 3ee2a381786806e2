"""Read a YAML file as text values, each with its line.

YAML's own typing is left out: it would read the module `1.10` as 1.1, and `010` as 8.
"""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import yaml

from shardinit.errors import ConfigError
from shardinit.storage import looks_like_url

MAX_BYTES = 2**20
MAX_VALUES = 10_000  # with every alias written out
MAX_DEPTH = 20

_STANDARD_TAG = "tag:yaml.org,2002:"
_SCALAR_TAGS = {_STANDARD_TAG + name for name in ("str", "int", "float", "bool", "timestamp")}
_QUOTE_HINT = "Quote a pattern that starts with a brace, or that stands inside [...]."

_Pairs = list[tuple[yaml.Node, yaml.Node]]


@dataclass(frozen=True)
class Origin:
    """Where a config came from. A key inside a section is a dotted path.

    `lines` holds keys, and (key, item) for the items of lists. `repeats` holds a key inside a
    section that is set twice, with its error: it matters only if that section is read.
    """

    path: str = "config"
    lines: Mapping[str | tuple[str, str], int] = field(default_factory=dict)
    repeats: tuple[tuple[str, str], ...] = ()

    def where(self, key: str, item: str = "") -> str:
        line = self.lines.get((key, item)) or self.lines.get(key)
        return f"{self.path}:{line}" if line else self.path

    def located(self, key: str, message: str, item: str = "") -> str:
        """Return `message` after the file and line that set `key`, or that list `item` under it."""
        return f"{self.where(key, item)}: {key}: {message}"


@dataclass(frozen=True)
class Unreadable:
    """Stands for a value that is neither text nor a list. No key accepts it."""

    what: str

    def __repr__(self) -> str:
        return self.what


class Section(dict[str, object]):
    """A mapping inside the file. Where a key takes none, the error shows it as `what`."""

    what = "a mapping"

    def __repr__(self) -> str:
        return self.what


def read_yaml(path: str | os.PathLike[str]) -> tuple[dict[str, object], Origin]:
    """Return the file's keys, and their lines. A value is text, None, a list or a `Section`.

    Raises `ConfigError` if the file cannot be parsed, or repeats a key at the top.
    """
    name = os.fspath(path)
    lines: dict[str | tuple[str, str], int] = {}
    repeats: list[tuple[str, str]] = []

    def read(node: yaml.Node, path: str) -> object:
        if isinstance(node, yaml.SequenceNode):
            lines.update({(path, str(_scalar(item)).strip()): _line(item) for item in node.value})
            return [_scalar(item) for item in node.value]
        if not isinstance(node, yaml.MappingNode) or node.tag != _STANDARD_TAG + "map":
            return _scalar(node)
        section = Section(read_pairs(node.value, f"{path}."))
        section.what = repr(_scalar(node))
        return section

    def read_pairs(pairs: _Pairs, prefix: str) -> dict[str, object]:
        values: dict[str, object] = {}
        merged, own = _split_merges(pairs)
        for mapping in reversed(merged):  # the first that has a key counts
            values |= read_pairs(mapping, prefix)
        first: dict[str, int] = {}
        for key_node, node in own:
            key, line = str(_scalar(key_node)), _line(key_node)
            if key in first:
                message = (
                    f"{name}:{line}: {key!r} is repeated; it is first set on line {first[key]}. "
                    "Keep one of them."
                )
                if not prefix:
                    raise ConfigError(message)
                repeats.append((prefix + key, message))
            first[key] = lines[prefix + key] = line
            values[key] = read(node, prefix + key)
        return values

    values = read_pairs(_pairs(_compose(_read_bytes(name), name), name), "")
    return values, Origin(name, lines, tuple(repeats))


def _split_merges(pairs: _Pairs) -> tuple[list[_Pairs], _Pairs]:
    """Return the mappings that `<<: *anchor` brings in, and the pairs that are written out."""
    merged, own = [], []
    for key, node in pairs:
        sources = node.value if isinstance(node, yaml.SequenceNode) else [node]
        is_merge = key.tag == _STANDARD_TAG + "merge"
        if is_merge and all(isinstance(source, yaml.MappingNode) for source in sources):
            merged += [source.value for source in sources]
        else:
            own.append((key, node))
    return merged, own


def _read_bytes(name: str) -> bytes:
    if looks_like_url(name):  # an OSError would show its secrets
        raise ConfigError(f"{name}: cannot read the config from a URL. Download it first.")
    try:
        with open(os.path.expanduser(name), "rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"{name}: cannot read the config: {error.strerror}.") from error
    if len(data) > MAX_BYTES:
        raise ConfigError(f"{name}: the file is over 1 MiB. Is it the sharding config?")
    return data


def _compose(data: bytes, name: str) -> list[yaml.Node]:
    try:
        _check_size(yaml.parse(data, yaml.SafeLoader), name)
        return list(yaml.compose_all(data, yaml.SafeLoader))
    except yaml.reader.ReaderError as error:
        line = data.count(b"\n", 0, error.position) + 1
        raise ConfigError(f"{name}:{line}: {error.reason}. Save the file as UTF-8 text.") from None
    except yaml.MarkedYAMLError as error:
        raise ConfigError(_syntax_message(error, name)) from None


def _syntax_message(error: yaml.MarkedYAMLError, name: str) -> str:
    mark = error.problem_mark or error.context_mark
    assert mark is not None
    if error.problem == "second occurrence" and error.context_mark:  # PyYAML's words
        return (
            f"{name}:{mark.line + 1}: not valid YAML: this anchor is already set on line "
            f"{error.context_mark.line + 1}. Rename one of them."
        )
    text = (mark.buffer or "").splitlines()
    shown = text[mark.line].strip("\0") if mark.line < len(text) else ""
    hint = "Replace tabs with spaces." if "\t" in shown else _QUOTE_HINT if "{" in shown else ""
    if pasted := [number for number, line in enumerate(text, 1) if "\xa0" in line.split("#")[0]]:
        hint = f"Line {pasted[0]} has a no-break space. Replace it with a plain one."
    context = f" {error.context}" if error.context else ""
    return f"{name}:{mark.line + 1}: not valid YAML{context}: {error.problem}. {hint}".strip()


def _check_size(events: Iterable[yaml.Event], name: str) -> None:
    """Stop at the first event that makes the document too large or too deep."""
    total = 0
    sizes: dict[str | None, int] = {}
    opened: list[tuple[str | None, int]] = []
    for event in events:
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, total))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = opened.pop()
            sizes[anchor] = total - start
        elif isinstance(event, yaml.AliasEvent) and event.anchor in dict(opened):
            raise ConfigError(
                f"{name}:{_line(event)}: *{event.anchor} stands inside its own anchor. Remove it."
            )
        total += sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if total > MAX_VALUES or len(opened) > MAX_DEPTH:
            raise ConfigError(
                f"{name}:{_line(event)}: the file nests too deeply, or holds over {MAX_VALUES} "
                "values with its aliases written out. Is it the sharding config?"
            )


def _pairs(documents: list[yaml.Node], name: str) -> _Pairs:
    documents = [document for document in documents if _scalar(document) is not None]
    if len(documents) > 1:
        raise ConfigError(f"{name}:{_line(documents[1])}: a second document. Remove the '---'.")
    if documents and not isinstance(documents[0], yaml.MappingNode):
        raise ConfigError(
            f"{name}:{_line(documents[0])}: expected lines of 'key: value', "
            "with a space after the colon."
        )
    return list(documents[0].value) if documents else []


def _scalar(node: yaml.Node) -> str | Unreadable | None:
    if isinstance(node, yaml.MappingNode):
        return Unreadable(f"a mapping. {_QUOTE_HINT}"[:-1] if node.flow_style else "a mapping")
    if isinstance(node, yaml.SequenceNode):
        return Unreadable("a list")
    if node.tag == _STANDARD_TAG + "null":
        return None
    return str(node.value) if node.tag in _SCALAR_TAGS else Unreadable(f"the tag {node.tag}")


def _line(node: yaml.Node | yaml.Event) -> int:
    return int(node.start_mark.line) + 1 if node.start_mark else 1
