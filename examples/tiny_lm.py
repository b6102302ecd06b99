"""A small transformer over bytes, and text to train it on that comes with Python: its language reference."""

import time
from collections.abc import Iterator
from pydoc_data.topics import topics

import torch
from torch import Tensor, nn

CONTEXT = 64


def reference_text() -> str:
    return " ".join(" ".join(topics.values()).split())


class TinyLM(nn.Module):
    def __init__(self, width: int = 128, layers: int = 3) -> None:
        super().__init__()
        self.tokens = nn.Embedding(256, width)
        self.positions = nn.Embedding(CONTEXT, width)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 4 * width, dropout=0, batch_first=True, norm_first=True)
            for _ in range(layers)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 256))

    def forward(self, text: Tensor) -> Tensor:
        """The loss of predicting each byte from those before it."""
        hidden = self.tokens(text[:, :-1]) + self.positions.weight
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT, dtype=hidden.dtype)
        for layer in self.layers:
            hidden = layer(hidden, mask, is_causal=True)
        return nn.functional.cross_entropy(self.head(hidden).flatten(0, 1).float(), text[:, 1:].flatten())


def seeded_model(width: int = 128, layers: int = 3) -> TinyLM:
    torch.manual_seed(0)
    return TinyLM(width, layers)


def training(model: TinyLM, optimizer: torch.optim.Optimizer, batch: int = 16) -> Iterator[tuple[float, float]]:
    """Trains without end, on the same batches every time. Yields each loss, and the seconds that `step` took."""
    windows = torch.tensor(list(reference_text().encode())).unfold(0, CONTEXT + 1, 1)
    generator = torch.Generator().manual_seed(0)
    while True:
        loss = model(windows[torch.randint(len(windows), (batch,), generator=generator)])
        loss.backward()
        start = time.perf_counter()
        optimizer.step()
        seconds = time.perf_counter() - start
        optimizer.zero_grad()
        yield loss.item(), seconds
