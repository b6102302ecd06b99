"""The bundled wrappers. `EMA[AdamW]` is an optimizer class, with the options of both."""

import re
from functools import cache
from typing import Any

from optdsl.common import resources
from optdsl.loading import Wrapper, load

__all__ = [
    "EMA",
    "SAM",
    "Accumulate",
    "AdaptiveClip",
    "Cautious",
    "CautiousDecay",
    "Centralized",
    "CorrectedDecay",
    "Hyperball",
    "Lazy",
    "Lookahead",
    "Monitor",
    "ScheduleFree",
]

EMA: Wrapper
SAM: Wrapper
Accumulate: Wrapper
AdaptiveClip: Wrapper
Cautious: Wrapper
CautiousDecay: Wrapper
Centralized: Wrapper
CorrectedDecay: Wrapper
Hyperball: Wrapper
Lazy: Wrapper
Lookahead: Wrapper
Monitor: Wrapper
ScheduleFree: Wrapper


@cache
def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'optdsl.wrappers' has no attribute '{name}'")
    stem = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()  # CautiousDecay is in cautious_decay.opt.
    return load(resources.folder("specs") / f"{stem}.opt")


def __dir__() -> list[str]:
    return __all__
