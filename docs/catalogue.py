"""Writes catalogue.md from the specs. `make build` runs it."""

from collections.abc import Iterator
from pathlib import Path

from optdsl import optim
from optdsl.common import resources
from optdsl.frontend import analyse, read_source
from optdsl.ir import Program

PAGE = Path(__file__).with_suffix(".md")


def _entry(stem: str, program: Program) -> Iterator[str]:
    yield from ("", f"## {program.name}", "", f"{program.doc} [Spec](../specs/{stem}.opt).", "")
    yield from ("| Option | Default | Meaning |", "|---|---|---|")
    for option in program.arguments:
        yield f"| `{option.name}` | `{option.default!r}` | {' '.join(option.doc.split())} |"
    levels = {state.name: str(state.level) for variant in program.variants for state in variant.states}
    states = ", ".join(
        f"`{name}` ({'a matrix' if level == 'shaped' else f'per {level}'})" for name, level in levels.items()
    )
    states += "".join(f", `{state.name}` (per {state.scope})" for state in program.shared)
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
    yield from ("", f"State: `step`, {states}.{''.join(note for note, holds in notes.items() if holds)}")


def page() -> str:
    analysed = {
        path.stem: analyse(read_source(path)).program for path in sorted(resources.folder("specs").glob("*.opt"))
    }
    programs = {stem: program for stem, program in analysed.items() if program is not None}
    lines = [
        "# Catalogue",
        "",
        "Import any of these from `optdsl.optim`, as in `from optdsl.optim import Lion`. Besides the options below,",
        "each takes the [arguments that every optimizer has](optimizers.md#arguments). For help in picking one, see",
        "[Choosing an optimizer](choosing.md). [Peers](peers.md) lists the classes of other libraries that these",
        "match, and says which way their checkpoints load.",
        "",
        "Each entry ends with the keys of `optimizer.state[p]`, some of which exist only under certain options or",
        "shapes. State *per element* is as large as the parameter. State *per optimizer* or *per group* is one number,",
        "kept in the parameter groups. An *elementwise* optimizer updates each weight on its own, so it also works",
        "under [FSDP1 and ZeRO](frameworks.md).",
        "",
        "`make build` generates this page from each optimizer's source file, its *spec*.",
        "",
        " · ".join(f"[{program.name}](#{program.name.lower()})" for program in programs.values()),
    ]
    return "\n".join([*lines, *(line for item in programs.items() for line in _entry(*item))]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
