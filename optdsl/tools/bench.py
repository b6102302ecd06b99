"""`optdsl bench`: times the back ends of a spec, beside a peer if there is one."""

import argparse
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from optdsl.common.tables import table
from optdsl.tools import console, inputs
from optdsl.tools.console import CommandError, counted
from optdsl.tools.costs import SIZES
from optdsl.tools.reading import read_optimizer
from optdsl.tools.trials import objection, spelled
from optdsl.tools.workloads import WORKLOADS, make_params

_FLOOR = "param -= lr * grad"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    inputs.add_spec(parser)
    inputs.add_contestants(parser)
    parser.add_argument("--workload", choices=WORKLOADS, default="resnet50", help="the shapes (default: %(default)s)")
    parser.add_argument("--dtype", choices=SIZES, default="float32", help="of the parameters (default: %(default)s)")
    parser.add_argument(
        "--seconds", type=inputs.positive(float), default=5, metavar="S", help="to time for (default: %(default)s)"
    )


def run(arguments: argparse.Namespace) -> int:
    program = read_optimizer(arguments.spec)
    options = inputs.chosen_options(program, arguments.set)

    # These import torch, which a faulty spec need not wait for.
    import torch

    from optdsl.loading import class_of
    from optdsl.tools import machine, timing
    from optdsl.tools.peer import find_peer

    device = machine.choose_device(arguments.device)
    peer = find_peer(arguments.against, program, options) if arguments.against else None
    backends = machine.usable_backends(arguments.backend, device)
    refused = {shape for shape in set(WORKLOADS[arguments.workload]) if objection(program, options, shape)}
    everything = make_params(arguments.workload, getattr(torch, arguments.dtype), device)
    params = [param for param in everything if param.shape not in refused]
    if not params:
        raise CommandError(f"{program.name} takes no parameter of {arguments.workload}, with {spelled(options)}")

    steps: dict[str, Callable[[], object]] = {}
    for name in (*backends, *([peer.name] if peer else [])):
        with console.progress(f"preparing {name}"):
            try:
                if name in backends:
                    optimizer = class_of(program)(params, **options, **inputs.choosing(program, name))
                    steps[name] = partial(_step, timing.in_training(optimizer), program.probe)
                elif peer:
                    steps[name] = timing.in_training(peer.build(params, options)).step
                steps[name]()
            except Exception as error:  # A peer can raise anything.
                raise CommandError(f"{name} can't step: {type(error).__name__}: {error}") from None
    with console.progress("timing"):
        times = timing.time_steps({**steps, _FLOOR: timing.floor_step(params)}, device, arguments.seconds)

    size = f"{counted(len(params), 'tensor')}, {counted(sum(param.numel() for param in params), 'element')}"
    where = f"cpu, {counted(torch.get_num_threads(), 'thread')}" if device.type == "cpu" else str(device)
    print(f"{program.name} with {spelled(options)}, on {arguments.workload} ({size}, {arguments.dtype}, {where})")
    print(*_table(times, peer.name if peer else backends[0]), sep="\n")
    return 0


def _step(optimizer: Any, probe: Sequence[str]) -> None:
    for method in (*probe, "step"):
        getattr(optimizer, method)()


def _table(times: Mapping[str, float], baseline: str) -> list[str]:
    rows = [(name, f"{1e3 * seconds:,.3f}", f"{times[baseline] / seconds:.2f}x") for name, seconds in times.items()]
    return table([("", "ms per step", "speed"), *rows], "<>>")
