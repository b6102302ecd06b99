"""Times the language server as an editor meets it: `python -m benchmarks.editing [SPEC...]`.

Each request follows a keystroke at once, so it finds no earlier check of that text.
"""

import argparse
import asyncio
import re
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Awaitable
from itertools import count
from pathlib import Path

from lsprotocol import types
from pygls.lsp.client import LanguageClient

from optdsl.common import resources
from optdsl.common.tables import table

_SPECS = ("adam", "adafactor", "muon", "galore", "prodigy_plus_schedule_free")
_REPEATS = 5


async def measure(spec: Path) -> dict[str, float]:
    """The median seconds of each kind of answer, from a new server."""
    client, published = LanguageClient("benchmark", "1"), asyncio.Queue[object]()
    client.feature(types.TEXT_DOCUMENT_PUBLISH_DIAGNOSTICS)(lambda params: published.put_nowait(params))
    uri, text, versions = spec.resolve().as_uri(), spec.read_text(encoding="utf-8"), count(1)
    document, seconds = types.TextDocumentIdentifier(uri), defaultdict[str, list[float]](list)
    line, name = [(at, x) for at, each in enumerate(text.splitlines()) if (x := re.match(r" +\w+ \S?=", each))][-1]
    place = types.Position(line, name.end() - 4)

    async def timed(what: str, answer: Awaitable[object]) -> None:
        start = time.perf_counter()
        await answer
        seconds[what].append(time.perf_counter() - start)

    def type_a_key() -> None:
        version = next(versions)
        change = types.TextDocumentContentChangeWholeDocument(f"{text}# {version}\n")
        client.text_document_did_change(
            types.DidChangeTextDocumentParams(types.VersionedTextDocumentIdentifier(version, uri), [change])
        )

    def hover() -> Awaitable[object]:
        return client.text_document_hover_async(types.HoverParams(document, place))

    await client.start_io(sys.executable, "-m", "optdsl", "lsp")
    await timed("start", client.initialize_async(types.InitializeParams(types.ClientCapabilities())))
    client.text_document_did_open(types.DidOpenTextDocumentParams(types.TextDocumentItem(uri, "optdsl", 0, text)))
    await timed("open", published.get())
    layout = types.DocumentFormattingParams(document, types.FormattingOptions(4, True))
    requests = {
        "diagnostics": None,
        "hover": hover,
        "definition": lambda: client.text_document_definition_async(types.DefinitionParams(document, place)),
        "completion": lambda: client.text_document_completion_async(types.CompletionParams(document, place)),
        "format": lambda: client.text_document_formatting_async(layout),
    }
    for what, request in list(requests.items()) * _REPEATS:
        type_a_key()
        await timed(what, request() if request else published.get())
        if request:
            await published.get()
        await timed("hover at rest", hover())
    await client.shutdown_async(None)
    client.exit(None)
    await client.stop()  # type: ignore[no-untyped-call]
    return {what: statistics.median(each) for what, each in seconds.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("specs", nargs="*", type=Path, metavar="SPEC")
    specs = parser.parse_args().specs or [resources.folder("specs") / f"{name}.opt" for name in _SPECS]
    results = {spec.stem: asyncio.run(measure(spec)) for spec in specs}
    rows = [(name, *(f"{each * 1000:.0f}" for each in times.values())) for name, times in results.items()]
    print(*table([("ms", *results[specs[0].stem]), *rows], "<".ljust(len(rows[0]), ">")), sep="\n")


if __name__ == "__main__":
    main()
