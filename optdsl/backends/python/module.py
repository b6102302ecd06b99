"""What the generated Python modules share: the names that a spec's values must avoid."""

from optdsl.backends.names import PYTHON_WORDS

RESERVED = PYTHON_WORDS | {"abs", "each", "group", "like", "math", "ops", "options", "step", "torch"}
