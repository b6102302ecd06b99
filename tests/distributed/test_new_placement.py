"""A placement that is defined outside the runtime, as one class, splits the state of replicas among their ranks."""

import copy
from contextlib import contextmanager
from dataclasses import dataclass

import pytest
import torch
import torch.distributed as dist

from optdsl.optim import Adafactor, AdamW, Muon
from optdsl.runtime.distributed.dtensors import chunk_of
from optdsl.runtime.distributed.transfer import replicas
from optdsl.runtime.model.view import Peers, View
from optdsl.runtime.placements import Outline, Placement, Placements
from optdsl.runtime.placements.owners import PLACEMENTS
from tests.distributed.world import on_ranks


@dataclass(frozen=True)
class Rows(Placement):
    """Each rank updates some rows of a parameter that all of them hold, and keeps the state of those rows alone."""

    gathers = True

    peers: Peers
    is_stored_whole: bool = False  # As the weights are.

    @property
    def opens(self):
        return self.is_stored_whole

    @classmethod
    def chosen(cls, so_far, param, group, process_group):
        if not group.get("by_rows") or param.numel() < 100:
            return so_far
        peers = replicas(dist.group.WORLD, param.device)
        return Placements(cls(param.device, peers, is_stored_whole=True), cls(param.device, peers))

    def view(self, param, label):
        if not self.is_stored_whole:
            return super().view(param, label)
        start, length = self._span(len(param))
        return View(
            tuple(param.shape), (length, *param.shape[1:]), (start, *[0] * (param.ndim - 1)), ((0, self.peers),)
        )

    def sharers(self, param, process_group):
        return [(self.peers, 0)]

    def open(self, stored):
        return [each.detach().narrow(0, *self._span(len(each))) for each in stored], [None] * len(stored)

    def after_write(self, params):
        for param in params:
            param.detach().copy_(self._gathered(self.local(param)))

    def part_of(self, value, param, outline, what):
        is_whole = value.shape == outline.shape and outline.axes[0] is not None
        return value.narrow(0, *self._span(len(value))) if is_whole else value

    def saved_form(self, param, state, value):
        return value if Outline.of(state, param).axes[0] is None else self._gathered(value)

    def _span(self, size):
        return chunk_of(size, self.peers.group.size(), self.peers.group.rank())

    def _gathered(self, part):
        parts = [None] * self.peers.group.size()
        dist.all_gather_object(parts, part.clone(), self.peers.group)
        return torch.cat(parts)


@contextmanager
def registered():
    PLACEMENTS.append(Rows)
    try:
        yield
    finally:
        PLACEMENTS.remove(Rows)


def made(cls, by_rows, dtype=torch.float32, **options):
    generator = torch.Generator().manual_seed(0)
    params = [torch.randn(shape, generator=generator).to(dtype).requires_grad_() for shape in ((70, 64), (3, 4))]
    return cls([{"params": params, "by_rows": by_rows}], foreach=True, **options)


def trained(optimizer, steps):
    for step in steps:
        generator = torch.Generator().manual_seed(step)
        for param in optimizer.param_groups[0]["params"]:
            param.grad = torch.randn(param.shape, generator=generator).to(param.dtype)
        optimizer.step()
    return optimizer


CASES = {
    "clipped": (AdamW, {"max_grad_norm": 1.0}),
    "formats": (AdamW, {"dtype": torch.bfloat16, "state_dtype": torch.int8, "exact_weights": True}),
    "reductions": (Adafactor, {}),
    "matrices": (Muon, {"ns_bfloat16": False}),
}


@pytest.mark.parametrize("case", CASES)
@on_ranks
def test_state_that_is_split_by_rows_steps_saves_and_loads(case):
    cls, options = CASES[case]
    whole = trained(made(cls, False, **options), range(4))
    with registered():
        first, second = trained(made(cls, True, **options), range(2)), made(cls, True, **options)
        second.load_state_dict(copy.deepcopy(first.state_dict()))
        with torch.no_grad():
            torch._foreach_copy_(second.param_groups[0]["params"], first.param_groups[0]["params"])
        trained(second, range(2, 4))
        large = second.param_groups[0]["params"][0]
        assert all(len(value) <= 18 for value in second.state[large].values() if value.ndim)
        torch.testing.assert_close(second.state_dict()["state"], whole.state_dict()["state"])
        torch.testing.assert_close(*(list(each.float32_weights().values()) for each in (second, whole)))
