"""Fine-tune SmolLM2 with LoRA, from the hub to a saved adapter. No rank holds the whole model.

pip install peft
torchrun --nproc-per-node 2 examples/finetune_lora.py adapter

Open the result with `peft.AutoPeftModelForCausalLM.from_pretrained("adapter")`.
"""

import argparse
import os

import torch
import torch.distributed as dist
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import shardinit

LESSONS = {
    "What is a shard?": "The part of a tensor that one rank holds.",
    "What is a recipe?": "The steps that give a tensor its values.",
    "What is a window?": "A rectangular part of a global tensor.",
    "What is a draw?": "One random fill, named by a key.",
}

parser = argparse.ArgumentParser(description="Teach a language model four answers, with LoRA.")
parser.add_argument("folder", help="where to save the adapter")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()
if os.path.exists(args.folder):
    parser.error(f"{args.folder} exists: name a new folder")

device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
if device.type != "cpu":
    torch.accelerator.set_device_index(int(os.environ["LOCAL_RANK"]))
dist.init_process_group(dist.get_default_backend_for_device(device))
rank, world_size = dist.get_rank(), dist.get_world_size()
if len(LESSONS) % world_size:
    parser.error(f"the number of ranks must divide the batch of {len(LESSONS)}")


def set_up():  # ordinary code for one process
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    return get_peft_model(model, LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM"))


model = shardinit.defer(set_up)  # reads only the checkpoint's header
shardinit.shard(model)
shardinit.materialize(model, seed=args.seed)  # each rank reads and draws its own shard

tokenizer = AutoTokenizer.from_pretrained(args.model)
chats = [
    [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    for question, answer in list(LESSONS.items())[rank::world_size]
]
batch = tokenizer.apply_chat_template(chats, padding=True, return_tensors="pt").to(device)
labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)

model.train()
optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-3)
for step in range(args.steps):
    loss = model(**batch, labels=labels, use_cache=False).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    mean = loss.detach() / world_size
    dist.all_reduce(mean)
    if rank == 0:
        print(f"step {step}: loss {mean.item():.3f}")

shardinit.save(model, args.folder)  # the adapter alone
dist.destroy_process_group()
