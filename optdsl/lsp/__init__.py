"""The language server behind `optdsl lsp`.

Only `server` and `documents` know the protocol. The rest works on sources and spans: `checking` finds problems and
levels, `lookup` says which names can stand at a `cursor`, and `symbols` and `glossary` describe them.
"""
