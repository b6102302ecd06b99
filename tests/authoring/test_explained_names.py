"""`optdsl explain` speaks only in the author's names."""

import re

import pytest

from optdsl.cli import main
from tests.support.catalogue import BY_STEM, ROOT, SPECS

LEVELS = "optimizer|group|tensor|neuron|matrix|row|column|element|shaped"


def listed(out):
    """What the tables of stages, states and values name."""
    for line in out.splitlines():
        if stage := re.fullmatch(r" +\d+ +[\d.]+  (.*)", line):
            yield from (re.sub(f" per ({LEVELS})$", "", each) for each in re.split(r", |  +", stage[1]))
        elif state := re.match(r"    (\S.*?)  +[\d.]+ bytes per", line):
            yield state[1]
        elif values := re.fullmatch(f"    (?:{LEVELS})  +(.*)", line):
            yield from values[1].split(", ")


@pytest.mark.quick(spec=[BY_STEM["adamp"]])
@pytest.mark.parametrize("spec", SPECS, ids=repr)
def test_every_name_is_in_the_spec(spec, capsys):
    main(["explain", str(ROOT / "specs" / f"{spec.stem}.opt")])
    names = set(listed(capsys.readouterr().out))
    code = re.sub(r'#.*|"""[\s\S]*?"""', "", "\n".join(each.text for each in spec.program.sources))
    # A part that is imported under another name puts that before the names of its states.
    prefixes = ["", *(f"{each}_" for each in re.findall(r" as (\w+)", code))]
    written = {prefix + word for word in re.findall(r"\w+", code) for prefix in prefixes}
    others = {each for each in names - written if not re.fullmatch(r"-|step|\d+ buffers?|\w+\.opt:\d+|\(.*\)", each)}
    assert "param" in names
    assert not others


def test_the_compilers_names_are_left_out_and_a_reduction_has_its_name_or_its_line(tmp_path, capsys):
    (path := tmp_path / "mine.opt").write_text(
        """optimizer Mine:
    option decay: float = 0.1
    update:
        size = mean(abs(grad))
        wide = param.ndim > 1
        if decay != 0 and wide:
            param *= 1 - (2 * decay) % 1
        param -= size * grad / norm(grad)
"""
    )
    main(["explain", str(path)])
    names = set(listed(capsys.readouterr().out))
    assert names == {"param", "grad", "step", "size", "wide", "mine.opt:8", "-"}
