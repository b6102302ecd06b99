"""What the generated Python modules share: their imports, and the names that a spec's values must avoid."""

import re

from optdsl.backends.names import PYTHON_WORDS

RESERVED = PYTHON_WORDS | {"abs", "each", "group", "like", "math", "ops", "options", "step", "torch"}


def modules_used(code: str) -> set[str]:
    """Which of `each`, `math`, `ops` and `torch` the code mentions, outside its comments and strings."""
    bare = re.sub(r""""(?:\\.|[^"\\\n])*"|#.*""", "", code)
    return set(re.findall(r"(?<![\w.])(each|math|ops|torch)\.", bare))
