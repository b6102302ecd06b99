"""Runs the trials of `optdsl verify`, and prints each verdict as it comes."""

import math
import traceback
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain

import torch

from optdsl import interpret
from optdsl.common.interface import IDLE
from optdsl.diagnostics import listing
from optdsl.ir import DECOMPOSITIONS, Program, rows
from optdsl.loading import class_of
from optdsl.runtime.optimizer import GeneratedOptimizer
from optdsl.tools import console, runs
from optdsl.tools.branches import Branch, only_branches, taken_by_views, taken_in
from optdsl.tools.comparison import first_difference
from optdsl.tools.console import CommandError, counted, paint
from optdsl.tools.feeding import SetGrads, dense_kinds, groups_for
from optdsl.tools.inputs import choosing
from optdsl.tools.missed import missed
from optdsl.tools.oracle import TOLERANCE, Oracle, has_matrix_work, set_grads, set_grads_of_a_loss, set_sparse_grads
from optdsl.tools.peer import Peer
from optdsl.tools.planner import Planner, Request
from optdsl.tools.rehearsal import Rehearsals
from optdsl.tools.runs import Trial
from optdsl.tools.trials import Options

# The most elements, and steps, that Triton's interpreter is given unless the command line asks for more.
_INTERPRETED_ELEMENTS, _INTERPRETED_STEPS = 70_000, 50


class Verifier:
    def __init__(self, program: Program, request: Request, device: torch.device) -> None:
        self._program, self._request, self._device = program, request, device
        self._steps = request.steps or runs.STEPS
        self._rehearsals = Rehearsals(program, self._steps, device)
        self._verdicts = Counter[bool]()
        self._hazards: set[runs.Inputs] = set()
        self._has_climbed = self._has_magnified = False
        # By implementation: the branches that its trials have taken, and what has chosen those trials.
        self._taken: dict[str, set[Branch]] = defaultdict(set)
        self._planners: dict[str, Planner] = {}

    def try_backends(self, backends: Sequence[str]) -> None:
        planner = Planner(self._program, self._request, self._rehearsals)
        self._planners |= dict.fromkeys(backends, planner)
        for trial in self._runnable(planner):
            for backend in backends:
                self._try_backend(backend, planner.shortened(trial) if self._is_interpreted(backend) else trial)
        kernels = [each for each in backends if each not in ("single", "foreach")]
        if kernels and not self._verdicts[False] and (long_rows := planner.of_long_rows()):
            print(paint(f"With {long_rows.described(planner.usual)}:", "bold"), flush=True)
            for backend in kernels:
                self._try_backend(backend, long_rows)

    def try_peer(self, peer: Peer, tolerance: float | None) -> None:
        if unmatched := [each.name for each in self._program.arguments if each.name not in peer.defaults]:
            console.warning(f"{peer.name} has no argument named {listing(unmatched, 'or')}, so none is passed")
        self._planners[peer.name] = planner = Planner(self._program, self._request, self._rehearsals, peer.defaults)
        lacking: set[str] = set()
        failed_before = self._verdicts[False]
        for trial in self._runnable(planner):
            may_refuse = trial.options != self._request.options or trial.inputs.has_two_groups
            if may_refuse and (refusal := peer.objection(groups_for(trial), trial.options)):
                _skip(f"{peer.name}: {refusal}")
            else:
                self._judge(peer.name, partial(self._peer_difference, peer, trial, tolerance, lacking))
        for method in sorted(lacking):
            console.warning(f"{peer.name} has no method {method}(), so that was not compared")
        if self._verdicts[False] > failed_before and has_matrix_work(self._program, DECOMPOSITIONS):
            console.warning(
                f"a decomposition can have many right results, and {peer.name} may take another. A square gradient "
                "leaves the least choice: try --shape 8x8, and --tolerance 1e-3 if the peer decomposes in float32"
            )

    def conclude(self) -> bool:
        """Prints the summary, and tells whether all is well."""
        total, failed = self._verdicts.total(), self._verdicts[False]
        if not total:
            raise CommandError(f"{self._program.name} could not be tried: give it options with --set, or a --shape")
        outcome = f"{failed} of {counted(total, 'trial')} failed" if failed else f"{counted(total, 'trial')} passed"
        # A trial that fails ends early, and so says nothing of the branches.
        with console.progress("looking for the branches that no trial took"):
            untried = [] if failed else list(missed({x: self._taken[x] for x in self._planners}, self._planners))
        for each in untried:
            console.warning(each)
        rest = f", but {len(untried)} branch{'es' * (len(untried) > 1)} went untried" * bool(untried)
        print(f"\n{self._program.name}: {outcome}{rest}")
        return not failed

    def _runnable(self, planner: Planner) -> Iterator[Trial]:
        """Announces each trial, and gives those in which the rule has a meaning and stays finite."""
        with console.progress("choosing trials"):
            of_options = planner.of_options()
        for trial in console.awaited("choosing trials", chain(of_options, planner.of_branches(of_options))):
            print(paint(f"With {trial.described(planner.usual)}:", "bold"), flush=True)
            with console.progress("  the interpreter"):
                rehearsal = self._rehearsals.of(trial)
                hazards = list(self._new_hazards(trial)) if trial in of_options and not rehearsal.fault else []
            if rehearsal.climbs and not self._has_climbed:
                self._has_climbed = True
                hazards.append(f"a parameter of shape {rehearsal.climbs} moves up a real loss: is a sign wrong?")
            for hazard in hazards:
                console.warning(hazard)
            if rehearsal.refusal or not trial.shapes:
                _skip(rehearsal.refusal or "the rule takes none of the shapes")
            elif rehearsal.fault:
                self._report("the rule", rehearsal.fault)
            else:
                yield trial

    def _new_hazards(self, trial: Trial) -> Iterator[str]:
        for inputs in (each for each in runs.ZEROS if each not in self._hazards):
            if fault := self._rehearsals.fault(replace(trial, inputs=inputs)):
                self._hazards.add(inputs)
                yield f"on {inputs.text}, {fault}"

    def _is_interpreted(self, backend: str) -> bool:
        return backend == "triton" and self._device.type == "cpu"

    def _try_backend(self, backend: str, trial: Trial) -> None:
        is_large = not self._request.shapes and sum(map(math.prod, trial.shapes)) > _INTERPRETED_ELEMENTS
        is_long = trial.steps - trial.skipped > max(self._steps, _INTERPRETED_STEPS)
        if self._is_interpreted(backend) and (is_large or is_long):
            _skip(f"triton: its interpreter is slow; {'--shape' if is_large else '--steps'} makes it try this")
            return
        self._judge(backend, partial(self._backend_difference, backend, trial))
        # The foreach back end hands sparse gradients to the single-tensor one.
        if rows.has_lazy_rule(self._program) and backend != "foreach":
            self._judge(f"{backend}, sparse", partial(self._sparse_difference, backend, trial))

    def _judge(self, name: str, difference: Callable[[], str | None]) -> None:
        with console.progress(f"  {name}"):
            try:
                fault = difference()
            except Exception as error:  # A peer can raise anything, and the other trials still tell something.
                place = traceback.extract_tb(error.__traceback__)[-1]
                fault = f"{type(error).__name__}: {error} (at {place.filename}:{place.lineno})"
        self._report(name, fault)

    def _report(self, name: str, fault: str | None) -> None:
        self._verdicts[fault is None] += 1
        line = f"{paint('FAILED', 'red')}  {name}: {fault}" if fault else f"{paint('ok', 'green')}      {name}"
        print(f"  {line}", flush=True)

    def _oracle(
        self, name: str, trial: Trial, optimizer: torch.optim.Optimizer, options: Options | None = None
    ) -> Oracle:
        """One that notes the branches which this implementation is compared on."""
        taken = self._taken[name]
        taken |= taken_by_views(self._program, trial.options, trial.shapes)

        def note(_: interpret.Parameter, record: interpret.Record) -> None:
            taken.update(taken_in(record))

        # Watching takes time, so it is left out where there is nothing new to see.
        is_new = not taken >= self._rehearsals.of(trial).taken
        return Oracle(only_branches(self._program), optimizer, options, note if is_new else None)

    def _backend(self, backend: str, trial: Trial, dtype: torch.dtype) -> Oracle:
        params = groups_for(trial, dtype, self._device)
        optimizer = class_of(self._program)(params, **trial.options, **choosing(self._program, backend))
        return self._oracle(backend, trial, optimizer)

    def _backend_difference(self, backend: str, trial: Trial) -> str | None:
        # Unusual values may be beyond float32, through no fault of a back end.
        dtypes = (torch.float64, torch.float32) if trial.inputs.is_ordinary else (torch.float64,)
        for dtype, kind in zip(dtypes, (dense_kinds(trial, self._steps)[-1], set_grads), strict=False):
            oracle = self._backend(backend, trial, dtype)
            assert isinstance(oracle.optimizer, GeneratedOptimizer)
            if detour := next((each for each in oracle.optimizer.plan() if each.backend != backend), None):
                return f"{detour.backend} ran in its place, because {detour.reason}"
            excuse = self._warn_of_rounding if dtype == torch.float32 else None
            if fault := first_difference(oracle, kind, trial, TOLERANCE[dtype], excuse=excuse):
                return f"in {str(dtype).removeprefix('torch.')}, {fault}"
        return None

    def _warn_of_rounding(self, fault: str) -> None:
        if not self._has_magnified:
            self._has_magnified = True
            console.warning(f"the rule magnifies rounding errors, so back ends may differ in float32: {fault}")

    def _sparse_difference(self, backend: str, trial: Trial) -> str | None:
        oracle = self._backend(backend, trial, torch.float64)
        return first_difference(oracle, set_sparse_grads, trial, TOLERANCE[torch.float64])

    def _peer_difference(self, peer: Peer, trial: Trial, tolerance: float | None, lacking: set[str]) -> str | None:
        kinds: list[SetGrads] = dense_kinds(trial, self._steps)
        if self._program.is_lazy:  # Its peer may well refuse dense gradients, as torch's SparseAdam does.
            kinds, trial = [set_sparse_grads], replace(trial, shapes=tuple(filter(None, trial.shapes)))
        methods = {str(each.method) for each in self._program.methods} - {IDLE, *self._program.opening}
        for kind in kinds:
            optimizer = peer.build(groups_for(trial, device=self._device), trial.options)
            lacking |= {each for each in methods if not hasattr(optimizer, each)}
            oracle = self._oracle(peer.name, trial, optimizer, dict(trial.options))
            if fault := first_difference(oracle, kind, trial, tolerance or TOLERANCE[torch.float64], is_peer=True):
                return "on a real loss, " * (kind is set_grads_of_a_loss) + fault
        return None


def _skip(reason: str) -> None:
    print(f"  {paint('skipped', 'yellow')} {reason}", flush=True)
