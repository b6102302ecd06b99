"""Whenever `optdsl.checkpoint.save` stops, the folder holds a whole checkpoint, and the user's files."""

import errno
import itertools
import os
import resource
import shutil
import signal
import sys
import threading

import pytest
import torch
import torch.distributed.checkpoint as dcp

from optdsl import checkpoint
from tests.checkpoints.support import without_ranks

pytestmark = [without_ranks, pytest.mark.filterwarnings("ignore:.*fork")]
THE_USERS = {"notes.txt", "__7_0.distcp", "optdsl-mine.distcp", "logs"}


def model_at(step):
    model = torch.nn.Linear(64, 64)
    torch.nn.init.constant_(model.weight, step)
    return model


def save(folder, step):
    checkpoint.save(folder, model_at(step), step=step)


def step_in(folder):
    """The step that the folder holds, on which its weights and torch's own reading agree."""
    step, saved = checkpoint.load(folder, model := model_at(-1))["step"], {"step": None}
    dcp.load(saved, checkpoint_id=folder)
    assert model.weight.eq(step).all()
    assert saved["step"] == step
    return step


def assert_tidy(folder):
    names = set(os.listdir(folder))
    assert names >= {*THE_USERS, ".metadata"}
    assert len(names) == len(THE_USERS) + 2


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "run/logs").mkdir(parents=True)
    for name in THE_USERS - {"logs"}:
        (folder.parent / name).write_text("mine")
    save(folder.parent, 1)
    return folder.parent


def save_until(folder, step, count, stop):
    """Saves, and calls `stop` at the start or the end of the `count`th call that changes the file system."""
    calls = itertools.count()

    def watch(frame, event, function):
        names = ("open", "write", "close", "fsync", "replace", "rename", "unlink", "dump")
        if event in ("c_call", "c_return") and function.__name__ in names and next(calls) == count:
            stop()

    sys.setprofile(watch)
    try:
        save(folder, step)
    finally:
        sys.setprofile(None)
    return next(calls)


def test_the_folder_loads_at_every_moment(folder, tmp_path):
    """A copy of the folder is what a kill at that moment would leave."""
    seen = []

    def look(frame, event, function):
        if event == "c_return":
            listing = [(x.name, x.stat().st_size, x.stat().st_ino) for x in sorted(folder.iterdir())]
            if not seen or listing != seen[-1][0]:
                seen.append((listing, shutil.copytree(folder, tmp_path / str(len(seen)))))

    sys.setprofile(
        lambda *event: look(*event) if getattr(event[2], "__module__", "") in ("posix", "io", "_io") else None
    )
    try:
        save(folder, 2)
    finally:
        sys.setprofile(None)
    steps = [step_in(left) for _, left in seen]
    assert steps == sorted(steps)
    assert min(steps.count(1), steps.count(2)) >= 2
    for _, left in seen:
        save(left, 3)
        assert_tidy(left)


@pytest.mark.slow
def test_a_kill_at_any_moment_leaves_a_checkpoint(folder):
    last = 2
    for count in range(0, save_until(folder, last, -1, None), 3):
        if not (child := os.fork()):
            try:
                save_until(folder, count + 3, count, lambda: os.kill(os.getpid(), signal.SIGKILL))
            finally:
                os._exit(0)
        os.waitpid(child, 0)
        assert step_in(folder) in (last, count + 3)
        last = step_in(folder)
    assert last > 2
    save(folder, 0)
    assert_tidy(folder)


def test_a_full_disk_leaves_the_last_checkpoint_and_nothing_else(folder):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (9000, limits[1]))
    try:
        with pytest.raises(OSError, match=os.strerror(errno.EFBIG)):
            save(folder, 2)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert step_in(folder) == 1
    assert_tidy(folder)


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_an_exception_leaves_the_last_checkpoint_and_nothing_else(error, folder):
    class Unsavable:
        def __reduce__(self):
            raise error("stop")

    with pytest.raises(error, match="stop"):
        checkpoint.save(folder, model_at(2), step=2, other=Unsavable())
    assert step_in(folder) == 1
    assert_tidy(folder)


def test_torchs_checkpoint_or_a_damaged_one_is_replaced(folder):
    with pytest.warns(UserWarning, match="existing checkpoint"):
        dcp.save({"step": 5}, checkpoint_id=folder)
    save(folder, 2)
    assert_tidy(folder)
    (folder / ".metadata").write_bytes(b"")
    save(folder, 3)
    assert step_in(folder) == 3
    assert_tidy(folder)


@pytest.mark.parametrize("name", ["run", "link", "link to nothing", "link/../run", "~/run"])
def test_a_folder_may_be_relative_or_a_link(name, folder, monkeypatch):
    monkeypatch.chdir(folder.parent), monkeypatch.setenv("HOME", str(folder.parent))
    os.symlink("run", "link"), os.symlink("later/run", "link to nothing")
    save(name, 2), save(name, 3)
    assert checkpoint.load(name) == {"step": 3}
    assert step_in(folder.parent / "later/run" if "nothing" in name else folder) == 3
    assert_tidy(folder)


def test_two_saves_take_turns(folder):
    threads = [threading.Thread(target=lambda at=at: [save(folder, at) for _ in range(3)]) for at in (2, 3)]
    for call in (threading.Thread.start, threading.Thread.join):
        list(map(call, threads))
    assert step_in(folder) in (2, 3)
    assert_tidy(folder)
