"""The commands of `optdsl`, one module each, and what they share."""
