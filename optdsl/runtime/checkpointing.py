"""The part of a generated optimizer that saves and restores it, as a checkpoint or as a pickle."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from optdsl.runtime.base import BaseOptimizer
from optdsl.runtime.execute import Executor
from optdsl.runtime.integrations.adapters import Adapters
from optdsl.runtime.released import upgrade_group, upgraded
from optdsl.runtime.state import saving
from optdsl.runtime.state.allocation import is_unstepped
from optdsl.runtime.state.loading import Import


class Checkpointing(BaseOptimizer):
    _optdsl: Executor
    _optdsl_adapters: Adapters
    _optdsl_attach: Callable[..., None]
    _optdsl_prepare_to_load: Callable[..., None]

    def __getstate__(self) -> dict[str, Any]:
        executor, clipping = self._optdsl, self._optdsl_clipping
        with executor.lock:
            self._optdsl_prepare_to_save()
            pickled = super().__getstate__() | {
                "_optdsl_hidden": executor.hidden,
                "_optdsl_clipping": {"norm": clipping.norm, "skipped": clipping.skipped},
            }
            if executor.owners.process_group is not None:
                store = executor.store(self.state)
                pickled["state"] = saving.with_whole_matrices(executor.rule, self.param_groups, store)
            return pickled

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Restores a pickle. torch also calls it in `load_state_dict`, to put the loaded groups in place."""
        if is_pickle := not hasattr(self, "_optdsl"):
            state = upgraded(state)
            self._optdsl_attach(state.pop("_optdsl_hidden"))
            vars(self._optdsl_clipping).update(state.pop("_optdsl_clipping"))
            for group in (state.get("defaults", {}), *state.get("param_groups", ())):
                self._optdsl_adapters.shapes.add(group.get("params", ()))
                upgrade_group(self._optdsl.rule, group)
        # This skips the method of torch's class of the same name, which would add its options and convert `step`.
        torch.optim.Optimizer.__setstate__(self, state)
        self._optdsl.plans.clear()
        if is_pickle:
            self._optdsl_adopt_groups()

    def _optdsl_prepare_to_save(self) -> None:
        self._optdsl.aliases.follow(self.param_groups)
        self._optdsl.layouts.check(self.param_groups, self.state)

    def _optdsl_adopt_groups(self) -> None:
        self._optdsl.aliases.adopt(self.param_groups)
        self._optdsl.layouts.restart(self.param_groups)

    def state_dict(self) -> dict[str, Any]:
        executor = self._optdsl

        def export(_: torch.optim.Optimizer, saved: dict[str, Any]) -> None:
            is_template = self._optdsl_adapters.template.is_held_by(executor)
            saving.export(executor.rule, saved, self.param_groups, executor.store(self.state), is_template)

        # The work is done in a hook, so that the user's own hooks see the checkpoint in its final form.
        with executor.lock, self.register_state_dict_post_hook(export, prepend=True):
            self._optdsl_prepare_to_save()
            return super().state_dict()

    def _optdsl_imports(self, saved: dict[str, Any]) -> list[Import]:
        executor = self._optdsl
        is_template = self._optdsl_adapters.template.is_held_by(executor)
        return [Import(executor.rule, saved, self.param_groups, is_template, executor.owners.process_group)]

    def _optdsl_drop_filled_template(self) -> None:
        """A distributed checkpoint is read straight into a template, so a refused one must be dropped from it."""
        executor = self._optdsl
        is_template = self._optdsl_adapters.template.is_held_by(executor)
        if is_template and not all(is_unstepped(each.get("step", 0)) for each in self.state.values()):
            for each in (self.state, executor.hidden, executor.plans):
                each.clear()

    def _optdsl_install(self, imports: Sequence[Import]) -> None:
        executor, [loaded] = self._optdsl, imports
        loaded.install(self.param_groups, executor.store(self.state))
        executor.owners = loaded.owners
        executor.version += 1
        self._optdsl_adopt_groups()
