"""Four processes, joined by gloo on the loopback interface, that serve every test of this folder."""

import atexit
import functools
import importlib
import multiprocessing
import os
import sys
import tempfile
import traceback
from datetime import timedelta
from multiprocessing.connection import wait

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from tests.support.device import DEVICE

RANKS = 4
TIMEOUT = 150
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
_LAYOUTS = {"pair": [0, 1], "three": [0, 1, 2], "line": [0, 1, 2, 3], "grid": [[0, 1], [2, 3]]}
# In a worker: the meshes by name. Ranks that a mesh leaves out have it too.
MESHES = {}


def on_ranks(test):
    """Runs a test's body on every rank."""

    @functools.wraps(test)
    def run(**arguments):
        failure = _world().run(test.__module__, test.__name__, arguments)
        if failure:
            # The other ranks may be waiting in a collective.
            _world().close()
            _world.cache_clear()
            pytest.fail(failure, pytrace=False)

    return run


class World:
    def __init__(self):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["torch._dynamo", "torch.distributed.fsdp", "tests.distributed.support"])
        self._folder = tempfile.TemporaryDirectory()
        self._pipes, theirs = zip(*(context.Pipe() for _ in range(RANKS)), strict=True)
        self._workers = [
            context.Process(target=_serve, args=(rank, pipe, self._folder.name), daemon=True)
            for rank, pipe in enumerate(theirs)
        ]
        for worker, pipe in zip(self._workers, theirs, strict=True):
            worker.start()
            pipe.close()
        atexit.register(self.close)

    def run(self, *request):
        """The first failure, or None."""
        for pipe in self._pipes:
            pipe.send(request)
        waiting = list(self._pipes)
        while waiting:
            if not (ready := wait(waiting, TIMEOUT)):
                return f"ranks {[self._pipes.index(pipe) for pipe in waiting]} did not finish in {TIMEOUT} s"
            waiting.remove(ready[0])
            try:
                failure = ready[0].recv()
            except EOFError:
                failure = "the process died"
            if failure:
                return f"on rank {self._pipes.index(ready[0])}: {failure}"
        return None

    def close(self):
        for worker in self._workers:
            worker.kill()
            worker.join()
        self._folder.cleanup()


_world = functools.cache(World)


def _serve(rank, pipe, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = LOOPBACK
    torch.set_num_threads(1)
    timeout = timedelta(seconds=TIMEOUT)
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=RANKS, timeout=timeout)
    for name, ranks in _LAYOUTS.items():
        axes = ("outer", "inner") if name == "grid" else ("only",)
        # All ranks share one GPU, which NCCL would refuse.
        MESHES[name] = DeviceMesh(DEVICE, ranks, mesh_dim_names=axes, backend_override=(("gloo", None),) * len(axes))
    while True:
        module, name, arguments = pipe.recv()
        try:
            getattr(importlib.import_module(module), name).__wrapped__(**arguments)
        except (Exception, pytest.fail.Exception):
            pipe.send(traceback.format_exc())
        else:
            pipe.send(None)
