"""torch's distributed checkpoints ask a new optimizer for its state by a step with `lr` 0 and zero gradients."""

from itertools import compress
from numbers import Real

import torch
from torch import Tensor

from optdsl.runtime.distributed import dtensors
from optdsl.runtime.distributed.exchange import on_any_rank
from optdsl.runtime.model import memory
from optdsl.runtime.model.options import is_capturing
from optdsl.runtime.model.rule import Rule
from optdsl.runtime.plan.inputs import Inputs


def is_request_for_state(rule: Rule, inputs: Inputs) -> bool:
    if any(inputs.store.visible.values()) or is_capturing():
        return False
    grads, differs = list(compress(inputs.grads, inputs.present)), False
    if any(option.name == "lr" for option in rule.options):
        rates = [group.get("lr") for group in inputs.groups]
        # A learned rate of 0 has a gradient, which only a real step gives.
        if any(isinstance(rate, Tensor) and (rate.requires_grad or not memory.has_values(rate)) for rate in rates):
            return False
        if not all(isinstance(rate, Real | Tensor) and not rate for rate in rates):
            return False
    else:
        # A spec need not call its rate `lr`. Then all that shows is a gradient for just the parameters that train.
        differs = [param.requires_grad for param in inputs.params] != inputs.present.tolist()
    if not all(map(memory.has_values, grads)):
        return False
    dense = (grad if grad.layout == torch.strided else grad.to_dense() for grad in map(dtensors.local, grads))
    # In a warm-up's first step, one rank's shards may have zero gradients while another's don't.
    return not on_any_rank(differs or any(grad.any() for grad in dense), inputs.params)
