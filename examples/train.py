"""Train a small Llama or Mixtral on made-up text. It starts the same at any world size.

torchrun --nproc-per-node 4 examples/train.py llama examples/dense.yaml
torchrun --nproc-per-node 4 examples/train.py mixtral examples/moe.yaml

Its steps go to runs/llama or runs/mixtral. Run it again with more --steps, in any layout, to go on.
"""

import argparse
import os

import torch
import torch.distributed as dist
from transformers import AutoConfig, AutoModelForCausalLM

import shardinit

VOCABULARY, BATCH, LENGTH = 128, 24, 16

parser = argparse.ArgumentParser(description="Train a small Llama or Mixtral.")
parser.add_argument("model_type", choices=["llama", "mixtral"])
parser.add_argument("config", help="a sharding config")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--folder", help="where the steps go; by default runs/MODEL_TYPE")
args = parser.parse_args()

device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
if device.type != "cpu":
    torch.accelerator.set_device_index(int(os.environ["LOCAL_RANK"]))
dist.init_process_group(dist.get_default_backend_for_device(device))
rank, world_size = dist.get_rank(), dist.get_world_size()
if BATCH % world_size:
    parser.error(f"the number of ranks must divide the batch of {BATCH}")

config = AutoConfig.for_model(
    args.model_type,
    vocab_size=VOCABULARY,
    hidden_size=64,
    intermediate_size=128,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=4,
)
model = shardinit.defer(AutoModelForCausalLM.from_config, config)
shardinit.shard(model, args.config)
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

folder = args.folder or f"runs/{args.model_type}"
with shardinit.Checkpoints(folder, model, {"optimizer": optimizer}, keep=2) as run:
    start = run.resume(seed=args.seed)  # the newest step, or else the first weights
    fingerprint = shardinit.fingerprint(model)
    if rank == 0:
        print(f"weights at step {start}: {fingerprint}")
    for step in range(start, args.steps):
        data = torch.Generator().manual_seed(args.seed + step)
        starts = torch.randint(VOCABULARY, (BATCH, 1), generator=data).chunk(world_size)[rank]
        tokens = ((starts + torch.arange(LENGTH)) % VOCABULARY).to(device)  # it learns to count
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        shardinit.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        mean = loss.detach() / world_size
        dist.all_reduce(mean)
        if rank == 0:
            print(f"step {step}: loss {mean.item():.3f}")
        if (step + 1) % 10 == 0 or step + 1 == args.steps:
            run.save(step + 1)

dist.destroy_process_group()
