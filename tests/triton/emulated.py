"""Runs steps on the PTX emulator and checks their results. All of it is called in the process where Triton compiles."""

import math
import re
from contextlib import contextmanager
from unittest import mock

import torch
import triton.language as tl
from triton.compiler import CompiledKernel

from optdsl.runtime.backends.triton.launch import Launch
from optdsl.tools.oracle import TOLERANCE
from optdsl.tools.trials import calls_of
from tests.support.oracle import Oracle, as_array, assert_identical, assert_near, backends_of, params_of, snapshot
from tests.support.ptx.driver import emulating
from tests.triton.kinds import config_of, formats_in, tiles_in
from tests.triton.support import name_of


class Ran:
    """What the emulator has run. It keeps no launch, whose tensors would then stay in bounds."""

    def __init__(self):
        self.kernels, self.tiles, self.formats = [], set(), set()

    def add(self, launch):
        self.kernels.append(name_of(launch))
        self.tiles |= tiles_in([launch])
        self.formats |= formats_in([launch])


@contextmanager
def running(target="sm_90", edit=str, **changes):
    """`edit` changes the PTX of each kernel, and `changes` its config."""
    ran, run, compile_ = Ran(), Launch.run, Launch.compile

    def noted(launch):
        ran.add(launch)
        run(launch)

    def changed(launch):
        pointers, config, flags = launch.arguments[:3], config_of(launch), launch.arguments[4:]
        return compile_(launch._replace(arguments=(*pointers, config._replace(**changes), *flags)))

    with emulating(target, edit) as driver, mock.patch.multiple(Launch, run=noted, compile=changed):
        yield ran
    assert driver.launches == len(ran.kernels) > 0, "the launches did not reach the emulator"


def follow(case, edit=str, **changes):
    """Holds each step and each method to the float64 interpreter."""
    with running(case.target, edit, **changes) as ran:
        spec, optimizer = case.spec, case.optimizer()
        oracle, params = Oracle(spec, optimizer), params_of(optimizer)
        for step, method in calls_of(spec.program, steps=2):
            case.set_grads(params, step)
            grads = [as_array(param.grad) for param in params]
            oracle.resync()
            oracle.call(method) if method else oracle.step()
            oracle.check()
            assert_identical([as_array(param.grad) for param in params], grads)
        assert backends_of(optimizer) == {"triton"}
    return ran


def follow_with_wide_counters(case):
    return follow(case, counter=tl.int64)


def follow_with_spills(case):
    """Has the driver report a spill in every kernel, and gives the limits on registers of those that are launched."""
    limits = set()

    def note_limit(ptx):
        limits.add(tuple(re.findall(r"\.maxnreg (\d+)", ptx)))
        return ptx

    with mock.patch.object(CompiledKernel, "n_spills", property(lambda _: 2, lambda *_: None), create=True):
        follow(case, note_limit)
    return limits


def clip(case):
    """Holds clipped steps to the single-tensor path, and gives the norms."""
    with running(case.target) as ran:
        ours, reference = optimizers = case.optimizer(), case.optimizer("single")
        for step in (1, 2):
            for optimizer in optimizers:
                case.set_grads(params_of(optimizer), step)
                optimizer.step()
            assert_near(ours.grad_norm, as_array(reference.grad_norm), TOLERANCE[torch.float32])
            for actual, expected in zip(_in_full(ours), _in_full(reference), strict=True):
                assert_near(actual, as_array(expected), TOLERANCE[torch.float32])
    return ran, ours.grad_norm.item()


def _in_full(optimizer):
    """Each weight with all its bits, and its states."""
    weights = optimizer.float32_weights()
    for param in params_of(optimizer):
        yield weights.get(param, param)
        yield from (value for key, value in optimizer.state[param].items() if not key.startswith("param:"))


def skip(case):
    """A gradient that is not finite changes nothing. Gives the kernels of a normal step, and of the skipped one."""
    optimizer = case.optimizer()
    params = params_of(optimizer)
    case.set_grads(params, 1)
    with running(case.target) as normal:
        optimizer.step()
    before = snapshot(optimizer)
    params[0].grad.view(-1)[-1] = math.inf
    with running(case.target) as skipped:
        optimizer.step()
    assert_identical(snapshot(optimizer), before)
    assert optimizer.skipped_steps == 1
    return normal.kernels, skipped.kernels


def run_test(test, *arguments):
    """Runs a test that takes a device as its last argument."""
    with running():
        test(*arguments, "cpu")
