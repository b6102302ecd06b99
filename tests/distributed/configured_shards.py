"""A program for two ranks, in which a configured `Trainer` shards the model. It takes a folder, and the library."""

import importlib
import os
import sys
import warnings
from datetime import timedelta
from pathlib import Path

import accelerate
import pytest
import torch
import torch.distributed as dist
import transformers

from optdsl.frameworks.transformers import configure
from tests.frameworks.test_configure import TUNED, trained
from tests.frameworks.test_configure_averages import at
from tests.support.oracle import assert_identical
from tests.support.trainers import DATA, EVALUATING, arguments, llama, logged, weights_in


def made(folder, name, library=None):
    more = TUNED | EVALUATING | {"max_steps": 4, "per_device_train_batch_size": 2}
    if library == "deepspeed":
        config = {
            "zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu"}},
            "gradient_clipping": "auto",
            "train_batch_size": "auto",
        }
        more |= {"deepspeed": config | {"train_micro_batch_size_per_gpu": "auto"}, "use_cpu": False}
    elif library:
        more |= {"fsdp": True, "fsdp_config": {"version": 2, "state_dict_type": "FULL_STATE_DICT"}}
    args = arguments(folder, **more)
    if library == "fsdp2":  # accelerate shards only on accelerators, though nothing in FSDP2 needs one.
        args.distributed_state.distributed_type = accelerate.DistributedType.MULTI_GPU
    trainer = transformers.Trainer(llama(dtype=torch.float32), args, train_dataset=DATA, eval_dataset=DATA[:4])
    configure(trainer, name, backend="single", ema_decay=0.5, **{"ns_bfloat16": False} if "muon" in name else {})
    return trainer


def follows_ddp(folder, library):
    name = "ema[adamw]" if library == "deepspeed" else "ema[muon]"
    replicated = trained(made(folder / "ddp", name))
    sharded = made(folder / "sharded", name, library)
    assert sharded.is_deepspeed_enabled or sharded.is_fsdp_enabled
    at("on_step_end", sharded, 2, lambda: sharded.save_model(folder / "early"))
    trained(sharded)
    for key in ("loss", "eval_loss", "grad_norm"):
        assert logged(sharded, key) == pytest.approx(logged(replicated, key), rel=1e-4), key
    dist.barrier()
    torch.testing.assert_close(weights_in(folder / "early"), weights_in(folder / "ddp/checkpoint-2"), atol=1e-4, rtol=0)
    trained(made(folder / "resumed", name, library), folder / "sharded/checkpoint-2")
    dist.barrier()
    assert_identical(*(weights_in(folder / each / "checkpoint-4") for each in ("resumed", "sharded")))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    dist.init_process_group("gloo", timeout=timedelta(seconds=120))
    if sys.argv[2] == "deepspeed":
        os.environ["DS_ACCELERATOR"] = "cpu"
        # accelerate counts the ranks on CPUs only with `use_cpu`, which turns DeepSpeed off.
        accelerate.PartialState._prepare_backend = lambda *_: ("gloo", accelerate.DistributedType.MULTI_CPU)
        importlib.import_module("deepspeed.comm.torch").build_shm_op = lambda: (
            None
        )  # It takes minutes, and gloo serves.
    follows_ddp(Path(sys.argv[1]), sys.argv[2])
    dist.destroy_process_group()
