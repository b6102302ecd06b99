"""optdsl: a compiler for PyTorch optimizers."""
