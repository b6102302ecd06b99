"""Trains a small model with Adafactor under FSDP2, and checkpoints it.

    torchrun --standalone --nproc-per-node 2 examples/fsdp2.py --checkpoint run
    torchrun --standalone --nproc-per-node 3 examples/fsdp2.py --checkpoint run

The second command resumes the first on another number of ranks. Both use GPUs if there are any.
"""

import argparse
import os
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from optdsl.optim import Adafactor

WIDTH, BATCH = 32, 60


def train(device: str, steps: int, checkpoint: Path | None) -> None:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    mesh = init_device_mesh(device, (ranks,))
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(WIDTH, 100), nn.GELU(), nn.Linear(100, 1)).to(device)
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh)

    # Make the optimizer after sharding, which replaces the parameters with DTensors. It needs no other word.
    # The last layer has one row, so every rank but the first holds an empty shard of it.
    optimizer = Adafactor(model.named_parameters(), lr=0.02)
    if rank == 0:
        print(optimizer.plan())

    def everything(step: int) -> dict[str, Any]:
        # Before the first step, this has the optimizer allocate state to load into. No later result changes.
        model_state, optimizer_state = get_state_dict(model, optimizer)
        return {"model": model_state, "optimizer": optimizer_state, "step": step}

    start = 0
    if checkpoint is not None and checkpoint.exists():
        saved = everything(0)
        dcp.load(saved, checkpoint_id=checkpoint)  # type: ignore[attr-defined]
        set_state_dict(model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"])
        start = saved["step"]

    for step in range(start, start + steps):
        # Each rank takes its part of one batch, so the run doesn't depend on how many there are.
        batch = torch.randn(BATCH, WIDTH, generator=torch.Generator().manual_seed(step))
        inputs = batch.tensor_split(ranks)[rank].to(device)
        loss = (model(inputs) - inputs[:, :4].sum(1, keepdim=True).tanh()).square().sum() * ranks / BATCH
        optimizer.zero_grad()
        loss.backward()
        # Every rank updates its own shards. Three all-reduces carry the sums of all tensors.
        optimizer.step()

        if (step + 1) % 10 == 0:
            total = loss.detach()
            dist.all_reduce(total)
            if rank == 0:
                print(f"step {step + 1}: loss {total.item() / ranks:.4f}")

    if checkpoint is not None:
        dcp.save(everything(start + steps), checkpoint_id=checkpoint)  # type: ignore[attr-defined]


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains a small model with Adafactor under FSDP2.")
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--checkpoint", type=Path, help="a folder to resume from, if it exists, and to save to")
    arguments = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    try:
        train(device, arguments.steps, arguments.checkpoint)
    finally:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
