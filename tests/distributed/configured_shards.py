"""A program for two ranks, in which a configured `Trainer` shards the model. It takes a folder, and the library."""

import importlib
import os
import sys
import warnings
from contextlib import nullcontext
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

ZERO = {
    "zero2": {"stage": 2, "offload_optimizer": {"device": "cpu"}},
    "zero3": {"stage": 3, "stage3_gather_16bit_weights_on_model_save": True},
}


def made(folder, name, library=None):
    more = TUNED | EVALUATING | {"max_steps": 4, "load_best_model_at_end": True, "greater_is_better": True}
    if library in ZERO:
        config = {"zero_optimization": ZERO[library], "gradient_clipping": "auto", "train_batch_size": "auto"}
        more |= {"deepspeed": config | {"train_micro_batch_size_per_gpu": "auto"}, "use_cpu": False}
    elif library:
        config = {"version": 2} if library == "fsdp2" else {"version": 1, "sync_module_states": False}
        more |= {"fsdp": True, "fsdp_config": config | {"state_dict_type": "FULL_STATE_DICT"}}
    args = arguments(folder, **more)
    if library in ("fsdp1", "fsdp2"):  # accelerate shards only on accelerators, though nothing in FSDP needs one.
        args.distributed_state.distributed_type = accelerate.DistributedType.MULTI_GPU
        args.distributed_state.device = torch.device("cpu")  # FSDP1 tells this from "cpu:0".
    trainer = transformers.Trainer(llama(dtype=torch.float32), args, train_dataset=DATA, eval_dataset=DATA[:4])
    if library == "fsdp1":  # It counts on the move to the CPU to copy each state out of one buffer.
        trainer.accelerator.state.fsdp_plugin.optim_state_dict_config.offload_to_cpu = False
    configure(trainer, name, backend="single", ema_decay=0.5, **{"ns_bfloat16": False} if "muon" in name else {})
    return trainer


def follows_ddp(folder, library):
    name = "ema[muon]" if library == "fsdp2" else "ema[adamw]"
    replicated = trained(made(folder / "ddp", name))
    sharded = made(folder / "sharded", name, library)
    assert sharded.is_deepspeed_enabled or sharded.is_fsdp_enabled
    at("on_step_end", sharded, 2, lambda: sharded.save_model(folder / "early"))
    trained(sharded).save_model(folder / "last")
    for key in ("loss", "eval_loss", "grad_norm"):
        assert logged(sharded, key) == pytest.approx(logged(replicated, key), rel=1e-4), key
    dist.barrier()
    torch.testing.assert_close(weights_in(folder / "early"), weights_in(folder / "ddp/checkpoint-2"), atol=1e-4, rtol=0)
    assert sharded.state.best_global_step == 2
    assert_identical(weights_in(folder / "last"), weights_in(folder / "sharded/checkpoint-2"))
    trained(made(folder / "resumed", name, library), folder / "sharded/checkpoint-2")
    dist.barrier()
    assert_identical(*(weights_in(folder / each / "checkpoint-4") for each in ("resumed", "sharded")))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    dist.init_process_group("gloo", timeout=timedelta(seconds=120))
    # FSDP1 would move CPU weights to the CPU, and then free the only copy that it has.
    importlib.import_module("torch.distributed.fsdp._flat_param").FlatParamHandle.to_cpu = lambda _: nullcontext()
    if sys.argv[2] in ZERO:
        os.environ["DS_ACCELERATOR"] = "cpu"
        # accelerate counts the ranks on CPUs only with `use_cpu`, which turns DeepSpeed off.
        accelerate.PartialState._prepare_backend = lambda *_: ("gloo", accelerate.DistributedType.MULTI_CPU)
        importlib.import_module("deepspeed.comm.torch").build_shm_op = lambda: (
            None
        )  # It takes minutes, and gloo serves.
    follows_ddp(Path(sys.argv[1]), sys.argv[2])
    dist.destroy_process_group()
