"""Where each back end can run on this machine."""

import importlib.util
import os
from collections.abc import Sequence

import torch

from optdsl.runtime.backends.c import toolchain
from optdsl.runtime.model.errors import BuildError
from optdsl.tools import console
from optdsl.tools.console import CommandError, UsageError
from optdsl.tools.inputs import BACKENDS


def choose_device(name: str | None) -> torch.device:
    if name is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise UsageError(f"the device '{name}' can't be used: {str(error).splitlines()[0]}") from None


def usable_backends(chosen: Sequence[str] | None, device: torch.device, may_interpret: bool = False) -> list[str]:
    """The chosen back ends, which must be able to run, or else all that can.

    With `may_interpret`, Triton runs on a CPU through its interpreter, provided that it has not been imported yet.
    """
    interpreted = may_interpret and device.type == "cpu"
    if interpreted:
        os.environ["TRITON_INTERPRET"] = "1"
    usable = []
    for backend in dict.fromkeys(chosen or BACKENDS):
        obstacle = _obstacle(backend, device, interpreted)
        if obstacle is None:
            usable.append(backend)
        elif chosen:
            raise CommandError(f"the {backend} back end can't run: {obstacle}")
        else:
            print(f"{console.paint('skipped', 'yellow')} {backend}: {obstacle}")
    return usable


def _obstacle(backend: str, device: torch.device, interpreted: bool) -> str | None:
    if backend == "c":
        if device.type != "cpu":
            return "it needs --device cpu"
        try:
            if not (found := toolchain.find()).command:
                return found.identity
        except BuildError as error:
            return str(error)
    if backend == "triton":
        if importlib.util.find_spec("triton") is None:
            return "the triton package is not installed"
        if device.type != "cuda" and not interpreted:
            return "it needs a GPU"
    return None
