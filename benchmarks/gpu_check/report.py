"""The report: one Markdown file with a section for each stage, which is also all that one run leaves to the next."""

import re
import textwrap
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from benchmarks.gpu_check.results import Result
from benchmarks.gpu_check.stages import Stage

# Whatever a stage has printed is indented or kept to one line, so it can't pass for a heading.
_SECTION = re.compile(r"^## (\S+): (.*)\n((?:(?!## ).*\n)*)", re.MULTILINE)
_MOST_NAMED, _LONGEST_TEXT = 50, 3000


class Section(NamedTuple):
    status: str
    body: str = ""


NOT_RUN = Section("not run")


def update(path: Path, stages: Sequence[Stage], changed: Mapping[str, Section]) -> None:
    """Replaces some sections and keeps the rest. A reader finds either the old file or the new, never a part."""
    sections = dict.fromkeys((stage.name for stage in stages), NOT_RUN) | read(path) | dict(changed)
    lines = ["# GPU check", "", "| Stage | What it covers | Result |", "|---|---|---|"]
    lines += [f"| {stage.name} | {stage.covers} | {sections[stage.name].status} |" for stage in stages]
    for stage in stages:
        if (section := sections[stage.name]) != NOT_RUN:
            lines += ["", f"## {stage.name}: {section.status}", "", section.body]
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.draft")
    draft.write_text("\n".join(lines) + "\n", encoding="utf-8")
    draft.replace(path)


def read(path: Path) -> dict[str, Section]:
    text = path.read_text(encoding="utf-8") if path.exists() else ""
    return {name: Section(status, body.strip("\n")) for name, status, body in _SECTION.findall(text)}


def counted(results: Iterable[Result]) -> str:
    counts = Counter(result.outcome for result in results)
    counts_in_words = {each: counts[each] for each in ("passed", "timed", "failed", "skipped")}
    counts_in_words |= {"unfinished": counts["running"], "not started": counts["waiting"]}
    return ", ".join(f"{count} {words}" for words, count in counts_in_words.items() if count) or "no results"


def described(results: Iterable[Result], output: str) -> list[str]:
    """The paragraphs on all results but plain passes, and on the end of the stage's other output."""
    results, paragraphs = list(results), []
    titles = {"failed": "Failed", "running": "Unfinished", "timed": "Timed", "skipped": "Skipped"}
    for outcome, title in (titles | {"waiting": "Not started"}).items():
        if chosen := [result for result in results if result.outcome == outcome]:
            paragraphs += [f"### {title}", "\n".join(map(_item, chosen[:_MOST_NAMED]))]
            paragraphs += [f"There are {len(chosen) - _MOST_NAMED} more."] * (len(chosen) > _MOST_NAMED)
    return paragraphs + (["### Output", _quoted(output, 4)] if output else [])


def _item(result: Result) -> str:
    name, detail = f"- `{' '.join(result.check.split())}`", result.detail.strip()
    if len(detail.splitlines()) > 1:
        return f"{name}\n\n{_quoted(detail, 6)}\n"
    return f"{name}: {detail}" if detail else name


def _quoted(text: str, indent: int) -> str:
    """The end of `text`, where a traceback has its error, as a block of code."""
    return textwrap.indent("\n".join(text[-_LONGEST_TEXT:].splitlines()), " " * indent)
