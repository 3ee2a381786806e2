"""The parts of a Trainer's checkpoint that the Trainer would not restore exactly.

Under FSDP2, a step with the model and a state folder with the optimiser take the place of
accelerate's two files. Elsewhere the files are the Trainer's, and `load` reads the weights, since
`save_pretrained` renames and fuses keys. The scheduler, generators and data stay with the Trainer.

The Trainer's own methods are patched, so that a subclass's overrides still run around them.
"""

import contextlib
import logging
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from accelerate.optimizer import AcceleratedOptimizer
from accelerate.utils import is_peft_model
from torch import nn
from transformers import PreTrainedModel, Trainer
from transformers.trainer import FSDP_MODEL_NAME, SCHEDULER_NAME
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from shardinit._torch import patched
from shardinit.errors import CheckpointError
from shardinit.integrations.transformers import internals
from shardinit.materializing import load
from shardinit.model import canonical, registered_slots
from shardinit.saving import saving_ranks
from shardinit.training import (
    has_state,
    is_step,
    load_model_step,
    load_state,
    save_model_step,
    save_state,
)

# With this prefix, a Trainer without the mixin raises, and does not go on without these weights.
MODEL_FOLDER = f"{FSDP_MODEL_NAME}_shardinit"
OPTIMIZER_FOLDER = "optimizer_shardinit"

logger = logging.getLogger("shardinit")


def remove_ours(trainer: Trainer, checkpoint: str) -> None:
    """Delete our parts of a checkpoint that is being written anew, so that none goes stale."""
    for folder in (Path(checkpoint, MODEL_FOLDER), Path(checkpoint, OPTIMIZER_FOLDER)):
        if trainer.is_world_process_zero() and folder.exists():
            shutil.rmtree(folder)


@contextlib.contextmanager
def exact_saving(trainer: Trainer, checkpoint: str) -> Iterator[None]:
    """Write our parts of `checkpoint`, and keep the Trainer from writing its own in their place."""
    remove_ours(trainer, checkpoint)
    model, is_fsdp2 = trainer.model, trainer.accelerator.is_fsdp2
    with contextlib.ExitStack() as stack:
        if is_fsdp2 or (_is_supported(trainer) and _peft_would_lose_state(_model_of(trainer))):
            folder = Path(checkpoint, MODEL_FOLDER)
            if _is_written(folder, lambda: save_model_step(folder, model), is_step):
                stack.enter_context(patched(*internals.SAVE_FSDP_MODEL.place(), _do_nothing))
        if is_fsdp2:
            folder, state = Path(checkpoint, OPTIMIZER_FOLDER), _state_of(trainer)
            if _is_written(folder, lambda: save_state(folder, model, state), has_state):
                stack.enter_context(patched(*internals.SAVE_FSDP_OPTIMIZER.place(), _do_nothing))
        yield


@contextlib.contextmanager
def exact_loading() -> Iterator[None]:
    """Make the Trainer's loading methods read what we can, and do as before for the rest."""

    def load_checkpoint(trainer: Trainer, resume_from_checkpoint: str, model: Any = None) -> None:
        if not _load_weights(trainer, Path(resume_from_checkpoint)):
            own_checkpoint(trainer, resume_from_checkpoint, model)

    def load_best(trainer: Trainer) -> None:
        if not _load_weights(trainer, Path(str(trainer.state.best_model_checkpoint))):
            own_best(trainer)

    def load_optimizer(trainer: Trainer, checkpoint: str | None) -> None:
        if checkpoint is None or not _load_optimizer(trainer, Path(checkpoint)):
            own_optimizer(trainer, checkpoint)

    with (
        patched(*internals.LOAD_CHECKPOINT.place(), load_checkpoint) as own_checkpoint,
        patched(*internals.LOAD_BEST.place(), load_best) as own_best,
        patched(*internals.LOAD_OPTIMIZER.place(), load_optimizer) as own_optimizer,
    ):
        yield


def _is_written(folder: Path, write: Callable[[], None], is_there: Callable[[Path], bool]) -> bool:
    """Return whether `write` gave a folder that every rank sees. A refusal must not end the run."""
    ranks = saving_ranks(None)
    try:
        write()
        with ranks.fail_together():
            if not is_there(folder):
                raise CheckpointError("The ranks do not share that file system.")
    except CheckpointError as refusal:
        if ranks.global_rank() == 0:
            logger.warning("The Trainer's own files stand in for %s. %s", folder, refusal)
            shutil.rmtree(folder, ignore_errors=True)
        return False
    return True


def _load_weights(trainer: Trainer, checkpoint: Path) -> bool:
    """Give the model the checkpoint's weights, or return False to leave that to the Trainer."""
    if not _is_supported(trainer):
        return False
    model = _model_of(trainer)
    if (checkpoint / MODEL_FOLDER).is_dir():
        load_model_step(checkpoint / MODEL_FOLDER, model)
        return True
    if trainer.is_fsdp_enabled:
        return _load_wrapped_adapters(model, checkpoint / f"{FSDP_MODEL_NAME}_0")
    if not isinstance(model, PreTrainedModel) or getattr(model, "hf_quantizer", None) is not None:
        return False
    if any(checkpoint.glob(f"{FSDP_MODEL_NAME}*")):  # the Trainer says that this needs FSDP
        return False
    # The folder would also bring its generation config.
    for file in (checkpoint / SAFE_WEIGHTS_NAME, checkpoint / SAFE_WEIGHTS_INDEX_NAME):
        if file.is_file():
            never_saved = internals.NEVER_SAVED.read(model) or ()
            load(model, file, allow_missing=[*_untrained(model), *never_saved])
            return True
    return False


def _load_wrapped_adapters(model: Any, sharded: Path) -> bool:
    """Read accelerate's sharded adapters if they lie in wrapped blocks, where peft cannot."""
    trained = _trained(model)
    if not (is_peft_model(model) and sharded.is_dir() and any(n != canonical(n) for n in trained)):
        return False
    left_out = (model.active_adapter, "modules_to_save")  # of peft's keys
    names = {
        ".".join(["model", *(part for part in name.split(".") if part not in left_out)]): name
        for name in map(canonical, trained)
    }
    load(model, sharded, key_map=names.get, allow_missing=_untrained(model))
    return True


def _load_optimizer(trainer: Trainer, checkpoint: Path) -> bool:
    """Restore the optimiser and the scheduler, or return False to leave that to the Trainer."""
    folder = checkpoint / OPTIMIZER_FOLDER
    if not (_is_supported(trainer) and folder.is_dir()):
        return False
    try:
        load_state(folder, trainer.model, _state_of(trainer))
    except CheckpointError as error:
        error.add_note(
            f"The Trainer has no skip. To go on with a new optimiser and schedule, move {folder} "
            "out of the checkpoint."
        )
        raise
    scheduler: Any = trainer.lr_scheduler
    scheduler.load_state_dict(torch.load(checkpoint / SCHEDULER_NAME, weights_only=True))
    return True


def _is_supported(trainer: Trainer) -> bool:
    """DeepSpeed, FSDP1 and XLA hold parameters in forms that only their own files fit."""
    is_fsdp1 = trainer.is_fsdp_enabled and not trainer.accelerator.is_fsdp2
    return not (trainer.is_deepspeed_enabled or is_fsdp1 or trainer.args.device.type == "xla")


def _model_of(trainer: Trainer) -> Any:
    return trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)


def _state_of(trainer: Trainer) -> dict[str, object]:
    optimizer = trainer.optimizer
    while isinstance(optimizer, AcceleratedOptimizer):
        optimizer = optimizer.optimizer
    return {"optimizer": optimizer}


def _trained(model: nn.Module) -> list[str]:
    return [name for name, parameter in model.named_parameters() if parameter.requires_grad]


def _untrained(model: nn.Module) -> list[str]:
    """Return the names that a checkpoint may lack, as when a trainer saves only what trains."""
    return [slot.name for slot in registered_slots(model) if not slot.tensor.requires_grad]


def _peft_would_lose_state(model: nn.Module) -> bool:
    """Return whether a weight trains that peft would not restore as it is.

    Its files may lack one that has no adapter's name. And it reopens a 16-bit adapter, as TRL
    makes for QLoRA, in float32.
    """
    adapters = set(getattr(model, "peft_config", ()))
    return bool(adapters) and any(
        adapters.isdisjoint(name.split(".")) or parameter.itemsize == 2
        for name, parameter in model.named_parameters()
        if parameter.requires_grad
    )


def _do_nothing(*args: Any, **kwargs: Any) -> None:
    pass
