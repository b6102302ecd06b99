"""`optdsl verify`: holds every back end, and a peer if there is one, to the interpreter."""

import argparse

from optdsl.tools import inputs
from optdsl.tools.reading import read_optimizer

# From 0-d to 4-d, with ragged and size-1 axes. The last is wider than a tile of the kernels.
SHAPES = [(), (37,), (1, 9), (5, 19), (3, 4, 5), (2, 3, 3, 3), (3, 1031)]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    inputs.add_spec(parser)
    inputs.add_contestants(parser)
    parser.add_argument(
        "--steps", type=inputs.positive(int), default=10, metavar="N", help="of each trial (default: %(default)s)"
    )
    parser.add_argument(
        "--shape",
        type=shape,
        action="append",
        metavar="AxB",
        help="of a parameter to try, as in 64x32; may be repeated (default: some of each rank up to 4)",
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
    from optdsl.tools.verifier import Verifier

    device = machine.choose_device(arguments.device)
    backends = machine.usable_backends(arguments.backend, device, may_interpret=True)
    peer = find_peer(arguments.against, program, fixed) if arguments.against else None
    verifier = Verifier(program, arguments.shape or SHAPES, arguments.steps, device)
    verifier.try_backends(backends, fixed)
    if peer:
        verifier.try_peer(peer, fixed, arguments.tolerance)
    return 0 if verifier.conclude() else 1
