"""`optdsl fmt`: rewrites specs in the one style."""

import argparse
import contextlib
import difflib
import errno
import os
import shutil
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from optdsl.common.output import is_generated
from optdsl.diagnostics import SpecError, error, limits, whole_file
from optdsl.frontend.files import encoded_like, read_bytes, source_from_bytes
from optdsl.syntax.formatter import check_size, format_source
from optdsl.tools import console

_STDIN, _STDIN_NAME = "-", "<stdin>"
_FAILED = "with errors"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("paths", nargs="+", metavar="PATH", help="a .opt file, a folder, or - for standard input")
    parser.add_argument("--check", action="store_true", help="write nothing: show what would change, and fail if any")


def run(arguments: argparse.Namespace) -> int:
    if _STDIN in arguments.paths:
        if len(arguments.paths) > 1:
            raise console.UsageError("give either - or paths, since standard input is formatted to standard output")
        return _filter(arguments.check)
    # A file that two paths lead to is taken once.
    specs = {os.path.realpath(spec): spec for path in arguments.paths for spec in _specs(Path(path))}
    changed = "to format" if arguments.check else "formatted"
    outcomes = Counter[str]()
    for spec in specs.values():
        try:
            outcomes[changed if _format_file(spec, arguments.check) else "unchanged"] += 1
        except SpecError as failure:
            console.diagnose(failure)
            outcomes[_FAILED] += 1
    counts = [f"{outcomes[each]:,} {each}" for each in (changed, "unchanged", _FAILED) if outcomes[each]]
    print(f"{console.counted(len(specs), 'spec')}: {', '.join(counts) or 'nothing to do'}")
    return 1 if outcomes[_FAILED] or (arguments.check and outcomes[changed]) else 0


def _filter(only_checks: bool) -> int:
    old = sys.stdin.buffer.read(limits.FILE_BYTES + 1)
    new = _formatted(old, _STDIN_NAME)
    if not only_checks:
        sys.stdout.buffer.write(new)
    elif new != old:
        _show_change(_STDIN_NAME, old, new)
        return 1
    return 0


def _specs(path: Path) -> Iterator[Path]:
    """A file itself, or the specs under a folder, less those of hidden folders and virtual environments."""
    if not os.path.isdir(path):
        yield path
        return
    for folder, inner, names in os.walk(path, onerror=_raise):
        is_environment = "pyvenv.cfg" in names or "conda-meta" in inner
        inner[:] = [] if is_environment else sorted(name for name in inner if not name.startswith("."))
        specs = (Path(folder, name) for name in sorted(names) if name.endswith(".opt") and not name.startswith("."))
        yield from filter(os.path.isfile, specs)


def _raise(failure: OSError) -> None:
    raise failure


def _format_file(path: Path, only_checks: bool) -> bool:
    """Returns whether the file was out of style."""
    old = read_bytes(str(path))
    new = _formatted(old, str(path))
    if new == old:
        return False
    if only_checks:
        _show_change(str(path), old, new)
        return True
    try:
        _replace(path.resolve(), new)
    except OSError as failure:
        raise error(whole_file(str(path)), f"can't write this file: {failure.strerror}") from None
    print(f"formatted {path}")
    return True


def _formatted(data: bytes, name: str) -> bytes:
    if is_generated(data):
        return data
    formatted = encoded_like(format_source(source_from_bytes(data, name)), data)
    check_size(formatted, name)
    return formatted


def _show_change(name: str, old: bytes, new: bytes) -> None:
    print(console.paint(f"would format {name}", "bold"))
    before, after = (source_from_bytes(data, name).text.removesuffix("\n").split("\n") for data in (old, new))
    diff = difflib.unified_diff(before, after, name, name, n=1, lineterm="")
    print("\n".join(diff) or "  only the ends of its lines differ, or its last line has none")


def _replace(path: Path, content: bytes) -> None:
    """Writes a draft beside the file, and then moves it into place, so that a failure leaves the file whole."""
    if not path.is_file():
        raise OSError(errno.EINVAL, "it is not a regular file")
    if not os.access(path, os.W_OK):
        raise OSError(errno.EACCES, "it is read-only")
    handle, draft = tempfile.mkstemp(dir=path.parent, prefix=".optdsl-", suffix=".tmp")
    try:
        with open(handle, "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(handle)
        if hasattr(os, "chown"):
            with contextlib.suppress(PermissionError):  # Only root may give a file away.
                os.chown(draft, path.stat().st_uid, path.stat().st_gid)
        shutil.copymode(path, draft)
        os.replace(draft, path)
    finally:
        Path(draft).unlink(missing_ok=True)
