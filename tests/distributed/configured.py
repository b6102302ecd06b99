"""A program for two ranks, in which transformers' `Trainer` is configured. Its argument is a folder."""

import sys
import warnings
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from optdsl.frameworks.transformers import configure
from tests.frameworks.test_configure import TUNED, inner, trained
from tests.frameworks.test_configure_averages import at
from tests.support.oracle import assert_identical
from tests.support.trainers import EVALUATING, assert_same_run, llama, trainer_for, weights_in


def made(folder, name=None, options=None, dtype=torch.float64, **more):
    trainer = trainer_for(folder, llama(64, dtype), **TUNED | {"max_steps": 4} | more)
    if name:
        configure(trainer, name, backend="single", **options or {})
    return trainer


def assert_replicas_agree(trainer):
    dist.all_gather_object(both := [None, None], trainer.model.state_dict())
    assert_identical(*both)


def follows_the_trainers_own_run(folder):
    more = EVALUATING | {"gradient_accumulation_steps": 2, "load_best_model_at_end": True}
    theirs = trained(made(folder / "theirs", **more))
    for options in ({}, {"shard_state": True}):
        assert_same_run(ours := trained(made(folder / "ours", "adamw_torch", options, **more)), theirs)
        assert inner(ours).grad_norm > 0.3
        dist.barrier()
        assert_same_run(trained(made(folder / "a", **more), folder / "ours/checkpoint-2"), theirs)
        assert_same_run(
            trained(made(folder / "b", "adamw_torch", options, **more), folder / "theirs/checkpoint-2"), theirs
        )


def resumes_spread_state_and_averages(folder):
    more = {"save_strategy": "steps", "save_steps": 2}
    for name, options in {"soap": {}, "adamw_schedule_free": {"shard_state": True}, "ema[muon]": {}}.items():
        unbroken = made(folder / name, name, options, **more)
        at("on_step_end", unbroken, 2, lambda x=unbroken, name=name: x.save_model(folder / name / "early"))
        assert_replicas_agree(trained(unbroken))
        assert (inner(unbroken)._optdsl.owners.process_group is not None) == (not options)
        assert_identical(weights_in(folder / name / "early"), weights_in(folder / name / "checkpoint-2"))
        assert_identical(weights_in(folder / name / "checkpoint-4"), dict(unbroken.model.state_dict()))
        resumed = trained(made(folder / "resumed", name, options, **more), folder / name / "checkpoint-2")
        assert_identical(resumed.model.state_dict(), unbroken.model.state_dict())
        if dist.get_rank() == 0:
            unbroken.save_model(folder / name / "last")


def one_rank_saves_alone(folder):
    for name in ("adamw_schedule_free", "ema[muon]", "schedule_free[soap]"):
        trainer = made(folder, name)
        if dist.get_rank() == 0:
            at("on_pre_optimizer_step", trainer, 2, trainer.save_model)
        assert_replicas_agree(trained(trainer))
        assert inner(trainer).grad_norm is None


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    dist.init_process_group("gloo", timeout=timedelta(seconds=120))
    for run in (follows_the_trainers_own_run, resumes_spread_state_and_averages, one_rank_saves_alone):
        run(Path(sys.argv[1], run.__name__))
        dist.barrier()
    dist.destroy_process_group()
