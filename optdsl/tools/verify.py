"""`optdsl verify`: holds every back end, and a peer if there is one, to the interpreter."""

import argparse

from optdsl.tools import inputs
from optdsl.tools.reading import read_optimizer
from optdsl.tools.runs import STEPS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    inputs.add_spec(parser)
    inputs.add_contestants(parser)
    parser.add_argument(
        "--steps",
        type=inputs.positive(int),
        metavar="N",
        help=f"of each trial (default: {STEPS}, or as many as a branch needs)",
    )
    parser.add_argument(
        "--shape",
        type=shape,
        action="append",
        metavar="AxB",
        help="of a parameter to try, as in 64x32; may be repeated (default: some of each rank, and what branches need)",
    )
    parser.add_argument(
        "--tolerance",
        type=inputs.positive(float),
        metavar="X",
        help="how far the peer may be off, as a share of a tensor's largest value (default: 1e-10)",
    )


def shape(text: str) -> tuple[int, ...]:
    return tuple(map(inputs.positive(int), text.split("x"))) if text else ()


def run(arguments: argparse.Namespace) -> int:
    program = read_optimizer(arguments.spec)
    fixed = inputs.chosen_options(program, arguments.set)

    # These import torch, which a faulty spec need not wait for.
    from optdsl.tools import machine
    from optdsl.tools.peer import find_peer
    from optdsl.tools.planner import Request
    from optdsl.tools.verifier import Verifier

    device = machine.choose_device(arguments.device)
    backends = machine.usable_backends(arguments.backend, device, may_interpret=True)
    peer = find_peer(arguments.against, program, fixed) if arguments.against else None
    verifier = Verifier(program, Request(fixed, arguments.shape, arguments.steps), device)
    verifier.try_backends(backends)
    if peer:
        verifier.try_peer(peer, arguments.tolerance)
    return 0 if verifier.conclude() else 1
