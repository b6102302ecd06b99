"""The part of a generated optimizer that saves and restores it, as a checkpoint or as a pickle."""

from collections.abc import Callable
from typing import Any

import torch

from optdsl.common.interface import EXACT_WEIGHTS, MAX_GRAD_NORM
from optdsl.runtime.execute import Executor
from optdsl.runtime.state import saving
from optdsl.runtime.state.loading import Import
from optdsl.runtime.steps.clipping import Clipping


class Checkpointing(torch.optim.Optimizer):
    _optdsl: Executor
    _optdsl_clipping: Clipping
    _optdsl_attach: Callable[..., None]

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {
            "_optdsl_hidden": self._optdsl.hidden,
            "_optdsl_clipping": self._optdsl_clipping,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        """It also ends a `load_state_dict`."""
        if not hasattr(self, "_optdsl"):
            state = dict(state)
            # The second is the name in pickles of interface 1.
            self._optdsl_attach(state.pop("_optdsl_hidden" if "_optdsl_hidden" in state else "_markers", {}))
            self._optdsl_upgrade(state)
        # Past the peer's, which would add its own options and convert `step`.
        torch.optim.Optimizer.__setstate__(self, state)
        self._optdsl.plans.clear()

    def _optdsl_upgrade(self, pickled: dict[str, Any]) -> None:
        """The spec may have gained options since."""
        for group in (pickled.get("defaults", {}), *pickled.get("param_groups", ())):
            self._optdsl.shapes.add(group.get("params", ()))
            for option in self._optdsl.rule.options:
                group.setdefault(option.name, option.default)
            group.update({key: None for key in (MAX_GRAD_NORM, EXACT_WEIGHTS) if key not in group})

    # The work is done in hooks, so that the user's own hooks see and give checkpoints in their final form.

    def state_dict(self) -> dict[str, Any]:
        executor = self._optdsl

        def export(_: torch.optim.Optimizer, saved: dict[str, Any]) -> None:
            saving.export(executor.rule, saved, self.param_groups, self._optdsl.store(self.state), executor.is_template)

        with executor.lock, self.register_state_dict_post_hook(export, prepend=True):
            return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Copies a checkpoint in. One that doesn't fit is refused, and the optimizer stays as it was."""
        imports: list[Import] = []

        def check(_: torch.optim.Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
            executor = self._optdsl
            imports.append(
                Import(executor.rule, saved, self.param_groups, executor.is_template, executor.owners.process_group)
            )
            # The base class would cast the state to each parameter's dtype, so it gets none.
            return {"state": imports[0].other_state, "param_groups": imports[0].groups}

        def install(_: torch.optim.Optimizer) -> None:
            imports[0].install(self.param_groups, self._optdsl.store(self.state))
            self._optdsl.is_template, self._optdsl.owners = False, imports[0].owners

        with (
            self._optdsl.lock,
            self.register_load_state_dict_pre_hook(check),
            self.register_load_state_dict_post_hook(install, True),
        ):
            super().load_state_dict(state_dict)
