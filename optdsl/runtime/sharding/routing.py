"""Chooses the back end for this rank's shard of a DTensor. Other ranks may choose differently."""

from torch import Tensor

from optdsl.runtime import routing
from optdsl.runtime.precision import Precision
from optdsl.runtime.routing import Route
from optdsl.runtime.rule import Variant
from optdsl.runtime.settings import Settings
from optdsl.runtime.sharding import dtensors


def route_shard(
    param: Tensor, grad: Tensor, label: str, variant: Variant, precision: Precision, settings: Settings, shared: bool
) -> tuple[Route, bool]:
    """The route, and whether the update goes in rounds. All ranks agree on the second."""
    if not (dtensors.is_dtensor(param) and dtensors.is_dtensor(grad)):
        raise RuntimeError(f"of {label} and its gradient, only one is a DTensor")
    shard = dtensors.shard_of(param, label)
    dtensors.check_gradient(param, grad, label)
    if settings.differentiable:
        raise RuntimeError(f"{label} is a DTensor, which differentiable=True does not support")
    in_rounds = bool(shard.cuts) and not variant.is_elementwise and 0 not in shard.whole
    if in_rounds and shared:
        raise RuntimeError(f"{label} is sharded and shares memory with another parameter: pass each one once")

    route = routing.choose(dtensors.local(param), dtensors.local(grad), label, variant, precision, settings, shared)
    if route.is_kernel and settings.stochastic and precision.stores_bfloat16 and not shard.is_one_run:
        route = Route("foreach", "stochastic rounding in the kernels needs a shard that is one run of its tensor")
    return route, in_rounds
