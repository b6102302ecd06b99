"""Freezes a release's runs. Run it with that release on the path: `python -m tests.released.freeze COMMIT`."""

import contextlib
import dataclasses
import pickle
import sys
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict

import optdsl
from optdsl.cli import main
from optdsl.diagnostics.source import Source
from tests.released import runs


class _Pickler(pickle.Pickler):
    """The pickle of a loaded or wrapped class holds its spec files. This leaves out the folders that they were in."""

    def reducer_override(self, value):
        if not isinstance(value, Source):
            return NotImplemented
        return dataclasses.replace(value, path=Path(value.path).name).__reduce_ex__(pickle.DEFAULT_PROTOCOL)


def build_folders(chosen, folder):
    modules = {name.partition(":")[0] for run in chosen for name in run.classes.split() if ":" in name}
    for package, stem in sorted(module.split(".") for module in modules):
        own, bundled = (each / "specs" / f"{stem}.opt" for each in (folder, Path(optdsl.__file__).parents[1]))
        main(["build", str(own if own.exists() else bundled), "-o", str(folder / package)])


def trained_until_the_save(run):
    optimizer = runs.start(run)
    if run.is_restarted:
        optimizer = runs.start(run, runs.params_of(runs.train(run, optimizer, [7])))
    if run.is_preinitialized:
        optimizer.preinitialize()
    runs.train(run, optimizer, runs.BEFORE)
    if run.saved_after:
        runs.set_grads(run, optimizer, runs.AFTER[0])
        getattr(optimizer, run.saved_after)()
        optimizer.zero_grad()
    return optimizer


def freeze(run):
    optimizer = trained_until_the_save(run)
    params = runs.params_of(optimizer)
    torch.save(
        {"weights": [each.detach() for each in params], "optimizer": optimizer.state_dict()}, run.file("checkpoint")
    )
    with run.file("pickle").open("wb") as file:
        _Pickler(file).dump(optimizer)
    if run.is_distributed:
        model, state = get_state_dict(torch.nn.ParameterList(params), optimizer)
        with contextlib.chdir(run.folder):  # The metadata holds the path as it is given.
            dcp.save({"model": model, "optimizer": state}, checkpoint_id=run.file("distributed").name, no_dist=True)
    torch.save(runs.tensors_of(optimizer), run.file("saved"))
    torch.save(runs.tensors_of(runs.train(run, optimizer, runs.AFTER)), run.file("end"))


if __name__ == "__main__":
    chosen = [run for run in runs.RUNS if run.release == sys.argv[1]]
    build_folders(chosen, chosen[0].folder)
    sys.path.insert(0, str(chosen[0].folder))
    for each in chosen:
        freeze(each)
