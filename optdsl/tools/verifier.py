"""Runs the trials of `optdsl verify`, and prints each verdict as it comes."""

import traceback
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch

from optdsl.diagnostics import listing
from optdsl.interpret import Shape
from optdsl.ir import Program, rows
from optdsl.loading import class_of
from optdsl.tools import console
from optdsl.tools.comparison import first_difference
from optdsl.tools.console import CommandError, counted, paint
from optdsl.tools.hazards import hazards
from optdsl.tools.inputs import choosing
from optdsl.tools.oracle import TOLERANCE, Oracle, make_params, set_grads, set_grads_of_a_loss, set_sparse_grads
from optdsl.tools.peer import Peer
from optdsl.tools.trials import Options, objection, spelled, trials


class Verifier:
    def __init__(self, program: Program, shapes: Sequence[Shape], steps: int, device: torch.device) -> None:
        self._program, self._shapes, self._steps, self._device = program, shapes, steps, device
        self._verdicts = Counter[bool]()
        self._hazards: set[str] = set()

    def try_backends(self, backends: Sequence[str], fixed: Options) -> None:
        for options, shapes in self._runnable(trials(self._program, fixed)):
            for backend in backends:
                self._judge(backend, partial(self._backend_difference, backend, options, shapes))
                # The foreach back end hands sparse gradients to the single-tensor one.
                if rows.has_lazy_rule(self._program) and backend != "foreach":
                    self._judge(f"{backend}, sparse", partial(self._sparse_difference, backend, options, shapes))

    def try_peer(self, peer: Peer, fixed: Options, tolerance: float | None) -> None:
        if unmatched := [each.name for each in self._program.arguments if each.name not in peer.defaults]:
            console.warning(f"{peer.name} has no argument named {listing(unmatched, 'or')}, so none is passed")
        for options, shapes in self._runnable(trials(self._program, fixed, only=peer.defaults)):
            if options != fixed and (refusal := peer.objection(make_params(shapes), options)):
                print(f"  {paint('skipped', 'yellow')} {peer.name}: {refusal}")
                continue
            self._judge(peer.name, partial(self._peer_difference, peer, options, shapes, tolerance))

    def conclude(self) -> bool:
        """Prints the summary, and tells whether all is well."""
        total, failed = self._verdicts.total(), self._verdicts[False]
        if not total:
            raise CommandError(f"{self._program.name} could not be tried: give it options with --set, or a --shape")
        outcome = f"{failed} of {counted(total, 'trial')} failed" if failed else f"{counted(total, 'trial')} passed"
        print(f"\n{self._program.name}: {outcome}, of {counted(self._steps, 'step')} each")
        return not failed

    def _runnable(self, candidates: Sequence[Options]) -> Iterator[tuple[Options, list[Shape]]]:
        """Announces each set of options, and gives those that the rule has a meaning for, with their shapes."""
        for options in candidates:
            print(paint(f"With {spelled(options)}:", "bold"), flush=True)
            shapes = [shape for shape in self._shapes if not objection(self._program, options, shape)]
            try:
                found = hazards(self._program, options, shapes, self._steps)
            except ValueError as refusal:
                print(f"  {paint('skipped', 'yellow')} {refusal}")
                continue
            for kind in [kind for kind in found if kind not in self._hazards]:
                self._hazards.add(kind)
                console.warning(f"on {kind}, {found[kind]}")
            if shapes:
                yield options, shapes
            else:
                print(f"  {paint('skipped', 'yellow')} the rule takes none of the shapes")

    def _judge(self, name: str, difference: Callable[[], str | None]) -> None:
        with console.progress(f"  {name}"):
            try:
                fault = difference()
            except Exception as error:  # A peer can raise anything, and the other trials still tell something.
                place = traceback.extract_tb(error.__traceback__)[-1]
                fault = f"{type(error).__name__}: {error} (at {place.filename}:{place.lineno})"
        self._verdicts[fault is None] += 1
        line = f"{paint('FAILED', 'red')}  {name}: {fault}" if fault else f"{paint('ok', 'green')}      {name}"
        print(f"  {line}", flush=True)

    def _backend_difference(self, backend: str, options: Options, shapes: Sequence[Shape]) -> str | None:
        for dtype, grads in ((torch.float64, set_grads_of_a_loss), (torch.float32, set_grads)):
            params = make_params(shapes, dtype, self._device)
            optimizer = class_of(self._program)(params, **options, **choosing(self._program, backend))
            if detour := next((each for each in optimizer.plan() if each.backend != backend), None):
                return f"{detour.backend} ran in its place, because {detour.reason}"
            if fault := first_difference(Oracle(self._program, optimizer), grads, self._steps, TOLERANCE[dtype]):
                return f"in {str(dtype).removeprefix('torch.')}, {fault}"
        return None

    def _sparse_difference(self, backend: str, options: Options, shapes: Sequence[Shape]) -> str | None:
        params = make_params(shapes, torch.float64, self._device)
        optimizer = class_of(self._program)(params, **options, **choosing(self._program, backend))
        oracle = Oracle(self._program, optimizer)
        return first_difference(oracle, set_sparse_grads, self._steps, TOLERANCE[torch.float64])

    def _peer_difference(
        self, peer: Peer, options: Options, shapes: Sequence[Shape], tolerance: float | None
    ) -> str | None:
        kinds = [(set_grads, ""), (set_grads_of_a_loss, "on a real loss, ")]
        if self._program.is_lazy:  # Its peer may well refuse dense gradients, as torch's SparseAdam does.
            kinds, shapes = [(set_sparse_grads, "")], list(filter(None, shapes))
        for grads, where in kinds:
            oracle = Oracle(self._program, peer.build(make_params(shapes, device=self._device), options), options)
            if fault := first_difference(oracle, grads, self._steps, tolerance or TOLERANCE[torch.float64], True):
                return where + fault
        return None
