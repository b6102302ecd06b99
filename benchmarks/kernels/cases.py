"""A step whose launches are collected and not run, on tensors whose memory is never touched if they are large."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch

import optdsl
import optdsl.optim
import optdsl.wrappers
from optdsl.common.interface import IDLE
from optdsl.runtime.backends.triton.launch import Launch

_MOST_FILLED = 100_000


@dataclass(frozen=True)
class Case:
    spec: str  # A bundled class, such as "AdamW" or "EMA[AdamW]", or the path of a spec.
    shapes: Sequence[Sequence[int]]
    dtype: str = "float32"
    options: dict[str, Any] = field(default_factory=dict)
    target: str = "sm_90"
    # The parameters' axes from the outermost in memory, and whether the gradients keep row-major order.
    order: Sequence[int] = ()
    row_major_gradient: bool = False
    with_methods: bool = False  # Whether every method is called after the step.

    def optimizer(self) -> Any:
        dtype, params = getattr(torch, self.dtype), []
        for shape in self.shapes:
            param = torch.empty_permuted(shape, list(self.order or range(len(shape))), dtype=dtype)
            param.grad = torch.empty(shape, dtype=dtype) if self.row_major_gradient else torch.empty_like(param)
            if param.numel() <= _MOST_FILLED:  # Matrix routines do run, and some refuse a NaN.
                torch._foreach_zero_([param, param.grad])
            params.append(param)
        optimizer = class_of(self.spec)(params, backend="triton", **self.options)
        return optimizer

    def launches(self, optimizer: Any) -> list[Launch]:
        launches: list[Launch] = []
        rule = optimizer.rule
        with mock.patch.object(Launch, "run", lambda launch: launches.append(launch)):
            getattr(optimizer, "train", list)()
            for name in (*rule.probe, "step"):
                getattr(optimizer, name)()
            if self.with_methods and IDLE in rule.methods:
                optimizer.param_groups[0]["params"][0].grad = None
                optimizer.step()
            for name in rule.methods if self.with_methods else ():
                getattr(optimizer, name, list)()
        return launches


def class_of(spec: str) -> Any:
    if spec.endswith(".opt"):
        return optdsl.load(spec)
    wrapper, _, name = spec.removesuffix("]").rpartition("[")
    cls = getattr(optdsl.optim, name)
    return getattr(optdsl.wrappers, wrapper)[cls] if wrapper else cls
