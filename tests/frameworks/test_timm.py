"""`optdsl.frameworks.timm`, in a process of its own. The checks are in tests/frameworks/in_timm.py."""

import subprocess
import sys

import pytest

from tests.support.catalogue import ROOT


def check(*names):
    command = [sys.executable, "-m", "tests.frameworks.in_timm", *names]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=240)
    assert result.returncode == 0, result.stderr


def test_timms_factory_and_scheduler():
    check(
        "the_prefix_changes_the_class_and_not_the_result",
        "lookahead_follows_timms_and_resumes",
        "muon_gets_its_groups_inside_timms",
        "a_rate_means_what_it_does_in_timm",
        "names_and_options",
    )


@pytest.mark.slow
def test_the_whole_catalogue():
    check("the_whole_catalogue_trains")
