"""The commands of `optdsl`, one module each."""
