"""The memory that AdamW's 8-bit state takes on gpt2's shapes, at rest and at its peaks, in bytes for each parameter."""

import tempfile
from pathlib import Path

import torch

from optdsl.optim import AdamW
from optdsl.tools.timing import peak_bytes
from optdsl.tools.workloads import make_params


def main() -> None:
    params = make_params("gpt2", torch.float32, "cpu")
    first, second = (AdamW(params, state_dtype=torch.int8) for _ in range(2))
    sizes = {"peak of the first step": peak_bytes(first.step, "cpu")}
    sizes["state"] = held = sum(value.nbytes for state in first.state.values() for value in state.values())
    sizes["peak of a later step"] = held + peak_bytes(first.step, "cpu")
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "optimizer.pt")
        sizes["peak of saving"] = held + peak_bytes(lambda: torch.save(first.state_dict(), file), "cpu")
        sizes["checkpoint"] = file.stat().st_size
        saved = torch.load(file)
        sizes["peak of loading, beyond the checkpoint"] = peak_bytes(lambda: second.load_state_dict(saved), "cpu")
    (wide := AdamW(params)).step()
    saved = wide.state_dict()
    sizes["the same from float32 state"] = peak_bytes(lambda: second.load_state_dict(saved), "cpu")
    for what, size in sizes.items():
        print(f"{what:40} {size / sum(map(torch.numel, params)):.3f}")


if __name__ == "__main__":
    main()
