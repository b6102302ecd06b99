"""`optdsl.combine`: several optimizers as one, so that each group may have a rule of its own."""

from optdsl.runtime.combined.optimizer import Combined, combine

__all__ = ["Combined", "combine"]
