"""Finds the spec that a command's argument stands for: a file, a name such as `adamw`, or `ema[adamw]`."""

import os
from collections.abc import Sequence
from pathlib import Path

from optdsl.common import resources
from optdsl.common.nearest import folded, suggestion
from optdsl.diagnostics import error, whole_file
from optdsl.diagnostics.source import Source
from optdsl.frontend import read_source, source_from_text
from optdsl.syntax import parse, tree

HELP = "a .opt file, or a name such as adamw or 'ema[adamw]'"


def source_named(spec: Path) -> Source:
    """A name is looked for as an import is: in the current folder, and then among the bundled specs."""
    if not is_name(spec):
        return read_source(spec)
    words = [word.strip() for word in str(spec).rstrip("] ").split("[")]
    if str(spec).count("]") != len(words) - 1 or "]" in "".join(words) or "" in words:
        raise error(whole_file(str(spec)), "this is not of the form 'wrapper[optimizer]'", "check its brackets")
    sources = [read_source(_file_named(word.removesuffix(".opt"))) for word in words]
    return sources[0] if len(sources) == 1 else _wrapped(sources)


def is_name(spec: Path) -> bool:
    """Whether an argument is to be looked up, and is not itself a file's path."""
    return not os.path.isfile(spec) and (spec.name.endswith("]") or (len(spec.parts) == 1 and not spec.suffix))


def has_brackets(spec: Path) -> bool:
    """Whether an argument applies wrappers, and so stands for a spec that is in no file."""
    return is_name(spec) and spec.name.endswith("]")


def optimizer_in(source: Source) -> tree.Optimizer:
    found = next((each for each in parse(source) if isinstance(each, tree.Optimizer)), None)
    if found is None:
        raise error(whole_file(source.path), "this file defines no optimizer")
    return found


def _file_named(name: str) -> Path:
    if len((own := Path(f"{name}.opt")).parts) > 1:
        raise error(whole_file(name), "a path can't go with brackets", "run the command in the spec's folder")
    if os.path.isfile(own):
        return own
    bundled = sorted(resources.folder("specs").glob("*.opt"))
    for path in bundled:
        if folded(path.stem) == folded(name):
            return path
    if os.path.isdir(name):
        raise error(whole_file(name), "this is a folder", f"name its specs, as in {Path(name, '*.opt')}")
    advice = suggestion(name, [path.stem for path in (*bundled, *sorted(Path().glob("*.opt")))])
    raise error(whole_file(name), f"there is no {own} here, and no bundled spec has this name", advice)


def _wrapped(sources: Sequence[Source]) -> Source:
    """The spec in which each of `sources` wraps the next."""
    stems, names = [Path(each.path).stem for each in sources], [optimizer_in(each).name.text for each in sources]
    for stem, source in zip(stems, sources, strict=True):
        if not stem.isidentifier():
            raise error(whole_file(source.path), f"an import can't name '{stem}'", "rename the file")
    imports = sorted({f"from {stem} import {name}\n" for stem, name in zip(stems, names, strict=True)})
    base = "[".join(names) + "]" * (len(names) - 1)
    text = f"{''.join(imports)}\n\noptimizer {''.join(names)}({base}):\n    pass\n"
    return source_from_text(text, f"{'_'.join(stems)}.opt")
