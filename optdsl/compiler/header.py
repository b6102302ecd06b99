"""The comment that opens every generated file."""

import hashlib
import shlex
from collections.abc import Sequence

from optdsl.backends.text import c_comment, python_comment
from optdsl.common.output import MARK
from optdsl.diagnostics.source import Source


def header(file_name: str, spec_path: str, sources: Sequence[Source]) -> str:
    """It holds no date or version, so a file changes only when its spec or its code does."""
    # The path stays off the first two lines, where Python would take "coding:" in it for an encoding.
    lines = [
        MARK,
        f"Spec hash: {hash_of(sources)}",
        f"Spec: {spec_path}",
        f"Rebuild: optdsl build {shlex.quote(spec_path)}",
    ]
    comment = c_comment if file_name.endswith(".c") else python_comment
    return "".join(f"{part}\n" for line in lines for part in comment(line)) + "\n"


def hash_of(sources: Sequence[Source]) -> str:
    digest = hashlib.sha256("\0".join(without_header(source.text) for source in sources).encode()).hexdigest()
    return f"sha256:{digest[:16]}"


def without_header(text: str) -> str:
    """A spec as its author wrote it, if it is the copy in a generated folder."""
    return text.partition("\n\n")[2] if text.startswith(f"# {MARK}") else text
