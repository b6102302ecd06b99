"""Finds spec files, and reads them as text."""

import codecs
import os
import re
from pathlib import Path

from optdsl.common import resources
from optdsl.diagnostics import SpecError, error, limits, whole_file
from optdsl.diagnostics.source import Source, Span

# UTF-32 comes first, because its little-endian mark starts with that of UTF-16.
_MARKS = {
    codecs.BOM_UTF32_LE: "UTF-32",
    codecs.BOM_UTF32_BE: "UTF-32",
    codecs.BOM_UTF16_LE: "UTF-16",
    codecs.BOM_UTF16_BE: "UTF-16",
}
_MARKED_ENCODINGS = ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be", "utf-8")
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")
_SAVE_AS_UTF8 = "save it as UTF-8"


def read_source(path: str | os.PathLike[str]) -> Source:
    name = os.fspath(path)
    return source_from_bytes(read_bytes(name), name)


def read_bytes(name: str) -> bytes:
    """A file's content, or enough of it to show that it is too large for a spec."""
    try:
        with open(name, "rb") as file:
            return file.read(limits.FILE_BYTES + 1)
    except OSError as failure:
        raise error(whole_file(name), f"can't read this file: {failure.strerror}") from None


def source_from_bytes(data: bytes, name: str) -> Source:
    """Reads UTF-8, or UTF-16 or UTF-32 with a byte order mark. Any other encoding would be a guess."""
    if len(data) > limits.FILE_BYTES:
        raise _too_large(name)
    encoding = next((encoding for mark, encoding in _MARKS.items() if data.startswith(mark)), "UTF-8")
    if encoding == "UTF-8" and b"\0" in data:
        raise error(whole_file(name), "this file is not text, or is UTF-16 with no byte order mark", _SAVE_AS_UTF8)
    try:
        return source_from_text(data.decode(encoding), name)
    except UnicodeDecodeError as failure:
        source = Source(name, _normalised(data.decode(encoding, "replace")))
        offset = len(_normalised(data[: failure.start].decode(encoding, "replace")))
        message = f"this file is not {encoding}: it has the byte 0x{data[failure.start]:02X} here"
        raise error(_span_at(source, offset), message, _SAVE_AS_UTF8) from None


def encoded_like(text: str, original: bytes) -> bytes:
    """A text in the encoding of `original`, with its byte order mark, and with CRLF if its first line has that."""
    marked = (each for each in _MARKED_ENCODINGS if original.startswith("\ufeff".encode(each)))
    encoding = next(marked, None)
    if re.match("[^\r\n]*\r\n", original.decode(encoding or "utf-8")):
        text = text.replace("\n", "\r\n")
    return f"\ufeff{text}".encode(encoding) if encoding else text.encode()


def source_from_text(text: str, path: str) -> Source:
    if len(text) > limits.FILE_BYTES:
        raise _too_large(path)
    source = Source(path, _normalised(text))
    if found := _NOT_TEXT.search(source.text):
        raise error(_span_at(source, found.start()), f"U+{ord(found[0]):04X} is not text", "remove it")
    return source


def find_on_disk(module: str, importer: Source) -> Source | None:
    """Looks beside the importing file, and then among the bundled specs."""
    for folder in (Path(importer.path).parent, resources.folder("specs")):
        path = folder / f"{module}.opt"
        if os.path.isfile(path):  # Unlike Path.is_file, this does not raise for a name that is too long.
            return read_source(path)
    return None


def _normalised(text: str) -> str:
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def _span_at(source: Source, offset: int) -> Span:
    line, column = source.text.count("\n", 0, offset) + 1, offset - source.text.rfind("\n", 0, offset)
    return Span(source, line, column, line, column + 1)


def _too_large(path: str) -> SpecError:
    return error(whole_file(path), f"a spec can't be larger than {limits.FILE_BYTES:,} bytes")
