"""The modules that TorchRec has sharded, as `Checkpoints` saves and restores them."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager

from torch import Tensor, nn
from torchrec.distributed.model_parallel import DistributedModelParallel
from torchrec.distributed.types import ShardedModule

from shardinit.errors import CheckpointError
from shardinit.integrations.torchrec.caches import empty_caches
from shardinit.integrations.torchrec.dense import without
from shardinit.integrations.torchrec.fused_state import FusedState, fused_tables
from shardinit.integrations.torchrec.hooks import describes_layout
from shardinit.integrations.torchrec.id_history import IdHistory
from shardinit.integrations.torchrec.id_moves import SURPLUS_IDS, plan_moves
from shardinit.integrations.torchrec.optimizers import optimizers_in
from shardinit.integrations.torchrec.torchrec_internals import all_modules, sharded_collections
from shardinit.layout import layout_of
from shardinit.messages import listed
from shardinit.model import is_under, join, state_dict_tensors
from shardinit.ranks import Ranks
from shardinit.sources import LazyTensor
from shardinit.training import ShardedParts, State

_FUSED_OPTIMIZER, _ID_HISTORY = "_fused_optimizer", "_id_history"


def find_parts(stages: Sequence[nn.Module]) -> ShardedParts | None:
    """Return the sharded modules of `stages`, if they have any."""
    outermost: dict[str, nn.Module] = {}
    for stage in stages:
        for path, module in all_modules(stage):
            if isinstance(module, DistributedModelParallel):
                raise TypeError(
                    "The model has a DistributedModelParallel inside another module, or FSDP "
                    "inside that. Pass the DistributedModelParallel itself, with DDP for its "
                    "dense parts."
                )
            if isinstance(module, ShardedModule) and not is_under(path, outermost):
                outermost[path] = module
    return _ShardedModules(stages, outermost) if outermost else None


class _ShardedModules(ShardedParts):
    skippable = (_FUSED_OPTIMIZER, SURPLUS_IDS)

    def __init__(self, stages: Sequence[nn.Module], outermost: Mapping[str, nn.Module]) -> None:
        self._stages, self._outermost = stages, outermost
        self.modules = {inner for each in outermost.values() for _, inner in all_modules(each)}

    def tensors(self) -> Mapping[str, Tensor]:
        return {
            join(path, name): tensor
            for path, module in self._outermost.items()
            for name, tensor in state_dict_tensors(module).items()
        }

    def states(self, given: Mapping[str, object]) -> Mapping[str, State]:
        held = [optimizer for value in given.values() for optimizer in optimizers_in(value)]
        rest = fused_tables(self._stages).keys() - fused_tables(self._stages, held).keys()
        return {
            _FUSED_OPTIMIZER: FusedState(self._stages, only=rest),
            _ID_HISTORY: IdHistory(self._stages),
        }

    def check(
        self, saved: Mapping[str, LazyTensor], skipped: Collection[str], ranks: Ranks
    ) -> Callable[[], object]:
        with ranks.fail_together():
            now = {name: layout_of(t).global_shape for name, t in self.tensors().items()}
            if resized := [name for name in saved if saved[name].shape != now[name]]:
                shown = (f"{n} ({list(saved[n].shape)}, now {list(now[n])})" for n in resized)
                raise CheckpointError(
                    f"The step has another shape for {listed(shown)}. Build the model as the saved "
                    "run did. To start a new run with larger tables, pass the step's folder as "
                    "checkpoint= to distribute, with allow_missing."
                )
        return plan_moves(self._stages, saved, ranks, may_drop=SURPLUS_IDS in skipped)

    def prepare(self) -> Mapping[str, Tensor]:
        for module in self._outermost.values():
            if any(sharded_collections(module)):
                empty_caches(module)
        return {name: t for name, t in self.tensors().items() if not describes_layout(name)}

    @contextmanager
    def cut_out(self) -> Iterator[None]:
        with ExitStack() as undo:
            for stage in self._stages:
                undo.enter_context(without(stage, (ShardedModule,)))
            yield
