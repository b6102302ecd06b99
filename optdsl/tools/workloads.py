"""Named lists of parameter shapes to time optimizers on."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch

Shape = tuple[int, ...]


def _gpt2(width: int = 768, layers: int = 12) -> list[Shape]:
    norm: list[Shape] = [(width,), (width,)]
    attention: list[Shape] = [(width, 3 * width), (3 * width,), (width, width), (width,)]
    perceptron: list[Shape] = [(width, 4 * width), (4 * width,), (4 * width, width), (width,)]
    return [(50257, width), (1024, width), *[*norm, *attention, *norm, *perceptron] * layers, *norm]


def _resnet50() -> list[Shape]:
    convolutions = [(64, 3, 7, 7)]
    channels = 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        convolutions.append((4 * width, channels, 1, 1))
        for _ in range(blocks):
            convolutions += [(width, channels, 1, 1), (width, width, 3, 3), (4 * width, width, 1, 1)]
            channels = 4 * width
    with_norms = [shape for each in convolutions for shape in (each, each[:1], each[:1])]
    return [*with_norms, (1000, channels), (1000,)]


WORKLOADS: dict[str, list[Shape]] = {
    "gpt2": _gpt2(),
    "hidden": [shape for shape in _gpt2()[2:] if len(shape) == 2],
    "lora": [(8, 4096), (4096, 8)] * 112,
    "tiny": [(10, 10), (10,)] * 100,
    "mlp": [(64, 4), (64,), (64, 64), (64,), (2, 64), (2,)],
    "experts": [(8, 8)] * 200,
    "resnet50": _resnet50(),
    # Widths that no vector length divides.
    "odd": [(1021, 769), (333, 3001), (5003, 7), (30011, 37), (96, 48, 5, 5), (769,)] * 8,
    "table": [(1_000_000, 64)],
}


def make_params(name: str, dtype: torch.dtype, device: torch.device | str) -> list[torch.nn.Parameter]:
    """The workload's parameters, with gradients. Their values are the same each time."""
    import torch

    generator = torch.Generator(device).manual_seed(0)
    params = []
    for shape in WORKLOADS[name]:
        values, grad = (torch.rand(shape, generator=generator, device=device).sub_(0.5).to(dtype) for _ in range(2))
        params.append(torch.nn.Parameter(values))
        params[-1].grad = grad
    return params
