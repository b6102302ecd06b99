"""Text to tree. This is the only package that imports Lark."""

from optdsl.syntax.parser import parse

__all__ = ["parse"]
