"""The peers that draw random numbers, made to draw ours, so that the two can be compared step by step."""

import contextlib
import io
from unittest import mock

import apollo_torch
import kron_torch
import torch

from optdsl.interpret.indexed import normal
from optdsl.ir import Indexed, is_random_matrix, walk
from optdsl.runtime.model.rounding import stream_of
from tests.support.catalogue import BY_STEM
from tests.support.oracle import params_of


def our_noise(stem, rank, which, shape, position, step):
    """What one of a spec's calls of `randn`, among those for a rank, gives the parameter at a position."""
    [variant] = (each for each in BY_STEM[stem].program.variants if rank in each.ranks)
    nodes = (node for each in variant.body for node in walk(each.value))
    numbers = [node.number for node in nodes if is_random_matrix(node) or isinstance(node, Indexed)]
    return torch.from_numpy(normal(numbers[which], tuple(shape), stream_of(0, position), step))


class APOLLOAdamW(apollo_torch.APOLLOAdamW):
    def step(self):
        def draw(shape, seed, **_):
            """The peer's first seed is the position plus 1. It projects the right side with the transpose of ours."""
            state = self.state[params_of(self)[seed - 1]]
            is_right = shape[0] == state["projector"].rank
            noise = our_noise("apollo", 2, 0, shape[::-1] if is_right else shape, seed - 1, state["step"] + 1)
            return noise.T if is_right else noise

        with mock.patch.multiple(apollo_torch.random_projector, stable_randn=draw, next_seed=lambda seed: seed):
            super().step()


class Kron(kron_torch.Kron):
    def step(self):
        members = enumerate((group, param) for group in self.param_groups for param in group["params"])

        def draw(like):
            position, (group, param) = next(members)
            which = int(like.ndim == 2 and not group["momentum_into_precond_update"])
            return our_noise("kron", like.ndim, which, like.shape, position, self.state[param]["step"]).to(like)

        with (
            mock.patch("torch.randn_like", draw),
            torch.compiler.set_stance("force_eager"),
            contextlib.redirect_stdout(io.StringIO()),
        ):
            super().step()
