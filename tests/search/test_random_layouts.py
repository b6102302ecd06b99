"""Whatever a spec's layout, the formatter is idempotent, keeps every comment, and never changes the IR."""

import os
import random
from dataclasses import replace

import pytest

from optdsl.diagnostics.source import Source
from optdsl.frontend import analyse
from optdsl.syntax import wrapping
from optdsl.syntax.formatter import format_source
from optdsl.syntax.parser import read
from tests.frontend.support import BUNDLED
from tests.search import random_specs
from tests.search.random_layouts import scrambled

SEEDS = range(300 if os.environ.get("OPTDSL_SEARCH") == "long" else 3)
# Between them: a table, a long condition, `default ... for`, views, methods, and a wrapper.
QUICK = ["newton_schulz", "ema", "adam_mini", "sgd", "adamw"]
PATHS = {path.stem: path for path in BUNDLED}


def program(source):
    analysis = analyse(source)
    found = analysis.program or analysis.wrapper
    return found and replace(found, sources=(), methods=tuple(replace(each, sources=()) for each in found.methods))


def comments(source):
    return [comment.lstrip("#").strip() for comment in read(source).comments]


def check(source, rng, monkeypatch):
    # Short lines make most statements break.
    monkeypatch.setattr(wrapping, "LINE_LENGTH", rng.choice([20, 50, 120]))
    assert format_source(replace(source, text=scrambled(source.text, rng))) == format_source(source)

    messy = replace(source, text=scrambled(source.text, rng, remarks=rng.choice([0.1, 0.6])))
    tidy = replace(source, text=format_source(messy))
    assert format_source(tidy) == tidy.text
    assert comments(tidy) == comments(messy)
    assert program(tidy) == program(messy)


@pytest.mark.quick(stem=QUICK)
@pytest.mark.parametrize("stem", PATHS)
def test_a_bundled_spec(stem, monkeypatch):
    check(Source(str(PATHS[stem]), PATHS[stem].read_text(encoding="utf-8")), random.Random(stem), monkeypatch)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_spec(seed, monkeypatch):
    rng = random.Random(seed)
    drawn = random_specs.spec(rng, is_sharing=seed % 3 == 1, has_matrices=seed % 3 == 2)
    check(Source("random.opt", drawn.text), rng, monkeypatch)
