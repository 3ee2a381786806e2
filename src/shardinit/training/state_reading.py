"""Open a state folder, and give its entries back to the things that they came from."""

import contextlib
import json
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from shardinit.errors import CheckpointError
from shardinit.formats import open_checkpoint
from shardinit.layout import layout_of
from shardinit.materializing import Spread, fill
from shardinit.messages import did_you_mean
from shardinit.ranks import Ranks
from shardinit.recipe import Load, Recipe, ReplayJob, View
from shardinit.sources import LazyTensor
from shardinit.storage import refresh
from shardinit.training.encoding import Json, Place, SavedTensor, decoded
from shardinit.training.state_writing import (
    BY_RANK_STEM,
    DOCUMENT_KEY,
    FORMAT_FILE,
    FORMAT_KEY,
    FORMAT_VERSION,
    SHARED_STEM,
)
from shardinit.training.states import SavedEntries, State, in_new_memory


def open_stem(stem: Path, *, verify: bool = True) -> Mapping[str, LazyTensor]:
    """Return the tensors of `STEM.safetensors`, or of the files that its index lists."""
    index = stem.with_name(f"{stem.name}.safetensors.index.json")
    path = index if index.exists() else Path(f"{stem}.safetensors")
    return open_checkpoint(path, verify=verify).tensors


class SavedState:
    """A state folder, as rank `number` of `size` sees it. Only its documents are read at first.

    `layout` is this rank's `layout_digest`.
    """

    def __init__(
        self, folder: Path, number: int, size: int, layout: str, *, verify: bool = True
    ) -> None:
        refresh(folder)
        _check_format(folder / FORMAT_FILE)
        self.folder, self.number, self.size, self.verify = folder, number, size, verify
        self.stems = {
            stem: open_stem(folder / stem, verify=verify) for stem in (SHARED_STEM, BY_RANK_STEM)
        }
        self.document = self._document(SHARED_STEM, DOCUMENT_KEY)
        self.own: Json = None
        self.peeked: dict[str, dict[str, Any]] = {}
        self.has_same_layout = False
        if self.document["ranks"] == size:
            self.own = self._document(BY_RANK_STEM, f"{number}/{DOCUMENT_KEY}")
            self.has_same_layout = self.own["layout"] == layout
        self.wanted: dict[str, list[tuple[LazyTensor, Tensor]]] = {stem: [] for stem in self.stems}

    def tensor(self, stem: str, key: str) -> LazyTensor:
        """Return a tensor of the files under `stem`."""
        return self.checked(self.stems[stem], key)

    def checked(self, tensors: Mapping[str, LazyTensor], key: str) -> LazyTensor:
        """Return `tensors[key]`, or raise unless it was written together with this folder."""
        own = self.stems[SHARED_STEM].get(DOCUMENT_KEY)
        if key not in tensors or own is None:
            raise CheckpointError(f"The files of {self.folder} are damaged: {key} is missing.")
        checksum = tensors[key].checksum
        is_same_save = checksum and own.checksum and checksum.save_id == own.checksum.save_id
        if self.verify and not is_same_save:
            raise CheckpointError(
                f"{key} was not saved together with {self.folder}: its file is damaged, was "
                "rewritten, or is from another step."
            )
        return tensors[key]

    def check(self, states: Mapping[str, State], ranks: Ranks) -> None:
        """Raise on every rank if one of `states` cannot be restored. Nothing is changed."""
        with ranks.fail_together() as has_moved:
            has_moved.is_set = not self.has_same_layout
        self.has_same_layout = not has_moved.is_set
        known = [*self.document["entries"], *self.document["by_rank"]]
        with ranks.fail_together():
            for name, state in states.items():
                saved = _Entries(self, name, state)
                if name not in known and not name.startswith("_"):
                    problem = f"{self.folder} has nothing of that name"
                    fix = f"{did_you_mean(name, known)} Use the saved run's names".strip()
                    raise saved.refusal(problem, fix)
                state.check(saved)

    def read(self, states: Mapping[str, State], ranks: Ranks) -> Sequence[Callable[[], object]]:
        """Fill the tensors of `states`, and return the calls that finish them. Collective."""
        with ranks.fail_together():
            loads = [state.restore(_Entries(self, name, state)) for name, state in states.items()]
        overwrite(self.wanted[SHARED_STEM], ranks)
        with ranks.fail_together():
            overwrite(self.wanted[BY_RANK_STEM], Ranks())
        return loads

    def summary(self, name: str) -> Json:
        """Return what is stored once of a state, with checksums for tensors, and with no layout."""

        def plain(node: Json) -> Json:
            if isinstance(node, dict) and node["type"] == "tensor":
                checksum = self.tensor(SHARED_STEM, node["value"]).checksum
                return checksum and checksum.total
            if isinstance(node, dict):
                return plain(node["value"])
            if isinstance(node, list):  # an optimiser's "parameter" tells how that was laid out
                return node[0] if node[:1] == ["parameter"] else list(map(plain, node))
            return node

        return {path: plain(node) for path, node in self.document["entries"][name].items()}

    def _document(self, stem: str, key: str) -> Json:
        return json.loads(self.tensor(stem, key).read().numpy().tobytes())


class _Entries(SavedEntries):
    def __init__(self, saved: SavedState, name: str, state: State) -> None:
        self.name, self._saved = name, saved
        self._shared = saved.document["entries"].get(name, {})
        self._by_rank = saved.document["by_rank"].get(name, ())
        fits = saved.has_same_layout if state.depends_on_layout else saved.own is not None
        self._own = saved.own["entries"].get(name, {}) if fits else {}
        self._paths = {*self._shared, *self._by_rank}
        self._peeked = saved.peeked.setdefault(name, {})

    def paths(self) -> Collection[str]:
        return self._paths

    def can_read(self, path: str) -> bool:
        return path in self._own or path in self._shared

    def peek(self, path: str) -> Any:
        if path not in self._peeked:
            self._peeked[path] = self._decoded(path, lambda saved, stem, like: saved)
        return self._peeked[path]

    def tensors(self, path: str) -> list[SavedTensor]:
        found: list[SavedTensor] = []
        self._decoded(path, lambda saved, stem, like: found.append(saved))
        return found

    def read(self, path: str, place: Place = in_new_memory, like: object = None) -> Any:
        def wanted(saved: SavedTensor, stem: str, like: object) -> Tensor:
            tensor: Tensor = place(saved, like)
            if (shape := layout_of(tensor).global_shape) != saved.values.shape:
                problem = f"{saved.values.key} had the shape {saved.values.shape}, not {shape}"
                raise self.refusal(problem, "Build it as the saved run did")
            self._saved.wanted[stem].append((saved.values, tensor))
            return tensor

        return self._decoded(path, wanted, like)

    def _decoded(
        self, path: str, place: Callable[[SavedTensor, str, object], object], like: object = None
    ) -> Any:
        if not self.can_read(path):
            raise self._unreadable(path)
        is_own = path in self._own

        def found(node: Json, like: object) -> object:
            stem, key, dims = SHARED_STEM, node["value"], node.get("split_dims")
            if is_own and dims is None:
                stem, key = BY_RANK_STEM, f"{self._saved.number}/{key}"
            saved = SavedTensor(self._saved.tensor(stem, key), node["device"], dims)
            return place(saved, stem, like)

        return decoded((self._own if is_own else self._shared)[path], found, like)

    def _unreadable(self, path: str) -> CheckpointError:
        if path not in self._by_rank:
            problem = f"its saved state has no {path!r}, so it is of another kind of object"
            return self.refusal(problem, "Build it as the saved run did")
        was, now = self._saved.document["ranks"], self._saved.size
        differed = f"it differed between the {was} ranks that saved it (in {path})"
        if was != now:
            return self.refusal(f"{differed}, and now there are {now}", f"Resume on {was} ranks")
        return self.refusal(f"{differed}, which had another layout", "Shard the model as they did")


def _check_format(file: Path) -> None:
    try:
        version = json.loads(file.read_bytes())[FORMAT_KEY]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise CheckpointError(f"{file} is missing or damaged: {error}.") from error
    if version != FORMAT_VERSION:
        raise CheckpointError(
            f"{file.parent} is in format {version}, and this release reads format "
            f"{FORMAT_VERSION}. Upgrade shardinit."
        )


def overwrite(wanted: Sequence[tuple[LazyTensor, Tensor]], ranks: Ranks) -> None:
    """Overwrite each tensor with its saved values. Ranks may want different ones."""
    recipes = {saved.key: _recipe(saved) for saved, _ in wanted}

    @contextlib.contextmanager
    def place(agreed: Mapping[str, Recipe]) -> Iterator[list[ReplayJob]]:
        yield [
            ReplayJob(saved.key, agreed[saved.key].cast(out.dtype), layout_of(out).pieces, None)
            for saved, out in wanted
        ]

    fill(
        recipes,
        place,
        ranks,
        seed=None,
        spread_of=lambda name: Spread(ranks.global_rank()),
        once_agreed=lambda: None,
        same_tensors=False,
        progress=False,
    )


def _recipe(saved: LazyTensor) -> Recipe:
    return Recipe(View.of(Load(saved), saved.shape, saved.dtype))
