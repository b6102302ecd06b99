"""Every bundled spec, with its class and some option values, all found from the files in specs/."""

import importlib
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch

import optdsl
from optdsl.frontend import analyse, read_source, source_from_text
from optdsl.ir import Program
from optdsl.loading.wrappers import program_of
from optdsl.tools.trials import busiest, changes

ROOT = Path(__file__).resolve().parents[2]
# A gradient projected on its own singular vectors from both sides is diagonal. The rest is rounding noise, which in
# float32 is near GaLore's usual eps, and so would move the weights on any back end.
ABOVE_THE_NOISE = {"galore": {"eps": 0.01}}


@dataclass(frozen=True, eq=False)
class Spec:
    stem: str
    program: Program

    def __repr__(self):
        return self.stem

    @cached_property
    def cls(self):
        cls = getattr(importlib.import_module(f"optdsl_generated.{self.stem}"), self.program.name)
        return in_training(cls) if hasattr(cls, "train") else cls

    @property
    def is_elementwise(self):
        return not self.cls.rule.measures and all(variant.is_elementwise for variant in self.cls.rule.variants)

    @property
    def has_matrix_stage(self):
        return any(variant.stage for variant in self.cls.rule.variants)

    @property
    def can_capture(self):
        return not any(
            variant.stage and variant.stage.reads_host for rule in self.cls.rule.family for variant in rule.variants
        )

    def accepts(self, options, shape=(2, 2)):
        try:
            self.cls([torch.zeros(shape)], **options)
        except ValueError:
            return False
        return True

    def shapes(self, shapes):
        """Those of `shapes` that the spec has a rule for."""
        return [shape for shape in shapes if self.accepts({}, shape)]

    @cached_property
    def busy_options(self):
        """Options that switch on as much of the rule as its requirements allow, with a large `lr`."""
        # algorithm="adamw" would switch off the matrix states, which some of these rules have only when busy.
        has_matrices = any(state.level == "shaped" for variant in self.cls.rule.variants for state in variant.states)
        wanted = [change for change in changes(self.program) if not (has_matrices and change[0] == "algorithm")]
        return busiest(self.program, {}, wanted)

    @cached_property
    def with_lr(self):
        """The fewest options under which `lr` is a number."""
        flags = [dict([change]) for change in changes(self.program)]
        return next(options for change in ({}, *flags) if self.accepts(options := {**change, "lr": 0.05}))


def in_training(cls):
    """A subclass that can step at once. Pickle finds it here."""

    def __init__(self, *arguments, **options):
        cls.__init__(self, *arguments, **options)
        self.train()

    return globals().setdefault(cls.__name__, type(cls.__name__, (cls,), {"__init__": __init__}))


def spec_of(cls, program=None):
    """For a class that is not bundled, such as one that a wrapper has made."""
    spec = Spec("loaded", program or program_of(cls))
    spec.__dict__["cls"] = cls
    return spec


def spec_from_text(text):
    spec = Spec("loaded", analyse(source_from_text(text, "<spec>")).program)
    spec.__dict__["cls"] = optdsl.loads(text)
    return spec


_PROGRAMS = {path.stem: analyse(read_source(path)).program for path in sorted((ROOT / "specs").glob("*.opt"))}
SPECS = [Spec(stem, program) for stem, program in _PROGRAMS.items() if program is not None]
CAPTURABLE = [spec for spec in SPECS if spec.can_capture]
BY_STEM = {spec.stem: spec for spec in SPECS}
# An elementwise rule, one with reductions and one with matrix products. In CI they stand for all specs wherever a
# promise is kept by the runtime, which all specs share.
ONE_OF_EACH = [BY_STEM[stem] for stem in ("adamw", "adafactor", "muon")]
