"""A small base for QLoRA, and what the tests do with it in one process and on ranks."""

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

import shardinit

TOKENS = torch.randint(64, (6, 8), generator=torch.Generator().manual_seed(0))


def uncompiled():
    """bitsandbytes would compile a decoder for each odd shape, which takes seconds."""
    return torch.compiler.set_stance("force_eager")


def publish(folder, **sizes):
    """By default no weight ends on a block, the largest has two nested blocks, and some a bias."""
    import transformers

    sizes = {"hidden_size": 68, "intermediate_size": 251, "num_attention_heads": 2} | sizes
    config = transformers.LlamaConfig(
        **sizes, num_hidden_layers=1, vocab_size=64, attention_bias=True, use_cache=False
    )
    with torch.random.fork_rng(devices=()):
        torch.manual_seed(0)
        model = transformers.LlamaForCausalLM(config)
        for parameter in model.parameters():
            parameter.data += torch.randn_like(parameter) / 20
    model.save_pretrained(folder)
    return folder


def opened(folder, quantisation=None, **options):
    import transformers

    if quantisation is not None:
        options["quantization_config"] = quantisation
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


def four_bits(kind="nf4", nested=True, storage=torch.uint8, **options):
    import transformers

    return transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type=kind,
        bnb_4bit_use_double_quant=nested,
        bnb_4bit_quant_storage=storage,
        **options,
    )


def adapted(model, **options):
    """Add LoRA, with first values that need no generator, so that eager runs have them too."""
    import peft

    config = peft.LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM", **options)
    model = peft.get_peft_model(model, config)
    for name, parameter in model.named_parameters():
        if "lora_A" in name:
            values = torch.arange(parameter.numel()).sin().view(parameter.shape) / 8
            parameter.data.copy_(values)
    return model


def ready(set_up, config=None):
    model = shardinit.defer(set_up)
    if dist.is_initialized():
        shardinit.shard(model, config)
    shardinit.materialize(model, seed=0)
    return model


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach()


def adamw(model):
    return torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=3e-3)


def losses(model, optimizer, steps):
    """Train on one batch, of which each rank takes a share, and return the mean of each step."""
    size, rank = (dist.get_world_size(), dist.get_rank()) if dist.is_initialized() else (1, 0)
    tokens, found = TOKENS[rank::size], []
    for _ in range(steps):
        with uncompiled():
            loss = model.train()(input_ids=tokens, labels=tokens).loss
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        found.append(loss.detach() / size)
    found = torch.stack(found)
    if dist.is_initialized():
        dist.all_reduce(found)
    return found
