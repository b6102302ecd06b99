"""Writes catalogue.md from the specs. `make build` runs it."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from optdsl import optim
from optdsl.common import resources
from optdsl.frontend import analyse, read_source
from optdsl.ir import Program

PAGE = Path(__file__).with_suffix(".md")


def _state(program: Program) -> str:
    """The names of the states, grouped by what each holds a value for."""
    levels = {state.name: str(state.level) for variant in program.variants for state in variant.states}
    names = defaultdict(list)
    for name, level in (levels | {state.name: str(state.scope) for state in program.shared}).items():
        names["as matrices" if level == "shaped" else f"per {level}"].append(f"`{name}`")
    return "; ".join(f"{', '.join(each)} {kind}" for kind, each in names.items())


def _entry(stem: str, program: Program) -> Iterator[str]:
    yield from ("", f"## {program.name}", "", f"{program.doc} [Spec](../specs/{stem}.opt).", "")
    yield from ("| Option | Default | Meaning |", "|---|---|---|")
    for option in program.arguments:
        yield f"| `{option.name}` | `{option.default!r}` | {' '.join(option.doc.split())} |"
    methods = ", ".join(f"`{each.method}()`" for each in program.methods)
    rule = getattr(optim, program.name).rule
    pins = ", ".join(f"`{name}={value!r}`" for name, value in rule.pinned.items())
    notes = {
        f" Methods: {methods}.": methods,
        f" Fixed: {pins}.": pins,
        " It is elementwise.": not (rule.needs_whole_tensors or rule.measures),
        " It accepts sparse gradients.": program.accepts_sparse and not program.is_lazy,
        " It updates only the rows of a [sparse gradient](optimizers.md#sparse-gradients).": program.is_lazy,
    }
    yield from ("", f"State: {_state(program)}.{''.join(note for note, holds in notes.items() if holds)}")


def page() -> str:
    analysed = {
        path.stem: analyse(read_source(path)).program for path in sorted(resources.folder("specs").glob("*.opt"))
    }
    found = ((stem, program) for stem, program in analysed.items() if program is not None)
    programs = dict(sorted(found, key=lambda item: item[1].name.lower()))
    lines = [
        "# Catalogue",
        "",
        "```py",
        "optimizer = optdsl.optim.Lion(model.parameters(), lr=1e-4)",
        "```",
        "",
        "Each class takes the options below, and the [arguments that every optimizer has](optimizers.md#arguments).",
        "[Choosing](choosing.md) helps you pick one. [Peers](peers.md) says which other libraries' classes they match.",
        "",
        "| In an entry | Meaning |",
        "|---|---|",
        "| Spec | The source file, from which `make build` generates this page |",
        "| State | The keys of `optimizer.state[p]` beside `step`. Some exist only for certain options or shapes. |",
        "| Per element | As large as the parameter |",
        "| Per optimizer, per group | One number, which is kept in the parameter groups |",
        "| Fixed | Arguments that are accepted with only this value |",
        "| Elementwise | It updates each weight on its own, so it works under [FSDP1 and ZeRO](frameworks.md) too |",
        "",
        " · ".join(f"[{program.name}](#{program.name.lower()})" for program in programs.values()),
    ]
    return "\n".join([*lines, *(line for item in programs.items() for line in _entry(*item))]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
