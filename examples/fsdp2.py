"""Trains a small model with Adafactor under FSDP2, and checkpoints it.

    torchrun --standalone --nproc-per-node 2 examples/fsdp2.py --checkpoint run
    torchrun --standalone --nproc-per-node 3 examples/fsdp2.py --checkpoint run

The second command resumes the first on another number of ranks. Both use GPUs if there are any.
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import optdsl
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

    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, start_factor=0.2, total_iters=5)

    start = 0
    if checkpoint is not None and (checkpoint / ".metadata").exists():
        start = optdsl.checkpoint.load(checkpoint, model, optimizer, scheduler=scheduler)["step"]

    for step in range(start, start + steps):
        # Each rank takes its part of one batch, so the run doesn't depend on how many there are.
        batch = torch.randn(BATCH, WIDTH, generator=torch.Generator().manual_seed(step))
        inputs = batch.tensor_split(ranks)[rank].to(device)
        loss = (model(inputs) - inputs[:, :4].sum(1, keepdim=True).tanh()).square().sum() * ranks / BATCH
        optimizer.zero_grad()
        loss.backward()
        # Every rank updates its own shards. Three all-reduces carry the sums of all tensors.
        optimizer.step()
        scheduler.step()

        if (step + 1) % 10 == 0:
            total = loss.detach()
            dist.all_reduce(total)
            if rank == 0:
                print(f"step {step + 1}: loss {total.item() / ranks:.4f}")

    if checkpoint is not None:
        optdsl.checkpoint.save(checkpoint, model, optimizer, scheduler=scheduler, step=start + steps)


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains a small model with Adafactor under FSDP2.")
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument(
        "--checkpoint", type=Path, help="a folder to save to, and to resume from if it has a checkpoint"
    )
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
