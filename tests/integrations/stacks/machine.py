"""Make a CPU rank look to the training libraries as a GPU rank under torchrun does."""

import ctypes
import functools
import os

import huggingface_hub.constants
import torch
import torch.distributed as dist


def as_under_torchrun():
    """For the ranks of `run_ranks`, which meet through a file."""
    rank, size = str(dist.get_rank()), str(dist.get_world_size())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=size, LOCAL_WORLD_SIZE=size)
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0", OMP_NUM_THREADS="1")


def without_telemetry():
    """TRL reports each trainer to the hub."""
    huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY = True


@functools.cache
def with_fsdp_on_the_cpu():
    """accelerate obeys its FSDP plugin only on accelerators, so claim to be one for a moment."""
    from accelerate.state import AcceleratorState, DistributedType, PartialState

    own_init = AcceleratorState.__init__

    def init(self, *args, fsdp_plugin=None, **kwargs):
        if fsdp_plugin is not None and not AcceleratorState._shared_state:
            state = PartialState(cpu=True)
            state.distributed_type = DistributedType.MULTI_GPU
            state.device = torch.device("cpu")  # FSDP1 finds that "cpu:0" is another device
        own_init(self, *args, fsdp_plugin=fsdp_plugin, **kwargs)

    AcceleratorState.__init__ = init


def without_compiled_collectives():
    """On a CPU, DeepSpeed would compile collectives of its own. It falls back on gloo's."""
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False


def without_repacked_codes():
    """On some CPUs, bitsandbytes rounds a layer's scales to bfloat16 when it first evaluates."""
    import bitsandbytes

    bitsandbytes.nn.modules.has_avx512bf16 = lambda: False


def with_prompt_frees():
    """glibc keeps freed blocks of a few MiB, which a test of peak memory would count."""
    mmap_threshold = -3
    ctypes.CDLL(None).mallopt(mmap_threshold, 2**17)


def forget_accelerators():
    """accelerate keeps one state for the process, and several jobs run in ours."""
    from accelerate.state import AcceleratorState, GradientState

    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    for name in ("ACCELERATE_USE_FSDP", "FSDP_CPU_RAM_EFFICIENT_LOADING"):
        os.environ.pop(name, None)
