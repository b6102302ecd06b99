"""The README's figures for a step on a CPU are those of the benchmark's table."""

import re

import pytest

from tests.support.catalogue import ROOT

README = " ".join((ROOT / "README.md").read_text(encoding="utf-8").split())
TABLE = (ROOT / "docs/step-times.md").read_text(encoding="utf-8")
UNFUSED = r"(?:ASGD|Adadelta|Adamax|NAdam|RAdam|RMSprop|Rprop) \| gpt2 \|"


@pytest.mark.parametrize(
    ("claim", "row", "pick"),
    [
        (r"become ([\d.]+)× to", UNFUSED, min),
        (r"become [\d.]+× to ([\d.]+)×", UNFUSED, max),
        (r"With clipping, AdamW is ([\d.]+)×", r"AdamW \| gpt2, clipped", min),
        (r"([\d.]+)× as fast as bitsandbytes", r"AdamW \| gpt2, 8-bit .* bitsandbytes", min),
        (r"then ([\d.]+)× as fast as in float32", r"AdamW \| gpt2 \| .* optdsl float32", min),
    ],
)
def test_a_headline(claim, row, pick):
    speeds = re.findall(rf"^\| {row}.*?\| ([\d.]+)× \|", TABLE, re.MULTILINE)
    assert float(re.search(claim, README)[1]) == pytest.approx(pick(map(float, speeds)), abs=0.06)
