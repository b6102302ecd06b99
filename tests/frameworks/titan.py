"""A small decoder under torchtitan's own `Optim` and checkpointer, driven in the order of its trainer."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

if torch.__version__ < "2.13":
    pytest.skip("torchtitan 0.4 imports torch.cuda._graph_annotations, which torch 2.11 lacks", allow_module_level=True)

from torchtitan.components import optim as titan
from torchtitan.components.checkpointer import CheckpointManager

from optdsl.frameworks.torchtitan import Optimizer, OptimizersContainer

# Only data parallelism: there is no pipeline, and each rank has the whole batch's loss.
CONTEXT = SimpleNamespace(get_optional_mesh=lambda name: None, pp_enabled=False)
TOKENS = torch.randint(12, (8, 4, 5), generator=torch.Generator().manual_seed(0))
# Each has state of another kind.
CASES = {
    "adafactor": {},
    "muon": {"ns_bfloat16": False},
    "soap": {"precondition_frequency": 2},
    "ema[adamw]": {"ema_decay": 0.5},
    "adamw_schedule_free": {},
    "adamw": {"state_dtype": "int8"},
}


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.tok_embeddings = nn.Embedding(12, 64)
        blocks = (nn.Sequential(nn.Linear(64, 128), nn.Tanh(), nn.Linear(128, 64, bias=False)) for _ in range(2))
        self.layers = nn.ModuleDict({str(number): block for number, block in enumerate(blocks)})
        self.lm_head = nn.Linear(64, 12, bias=False)

    def forward(self, tokens):
        hidden = self.tok_embeddings(tokens)
        for block in self.layers.values():
            hidden = hidden + block(hidden)
        return nn.functional.cross_entropy(self.lm_head(hidden).flatten(0, 1), tokens.roll(1, 1).flatten())


def named(name, **options):
    options = {"lr": 0.01, "backend": "foreach"} | options
    return OptimizersContainer.Config(optimizers=[Optimizer.Config(name=name, options=options)])


class Run:
    """Six steps, with a checkpoint after the third and the model alone after the last."""

    def __init__(self, config, folder, mesh=None, model=None, **saving):
        self.model = model or Decoder()
        for each in (*self.model.layers.values(), self.model) if mesh else ():
            fully_shard(each, mesh=mesh)
        schedule = titan.LRSchedulersContainer.Config(warmup_steps=2, min_lr_factor=0.1)
        self.optim = titan.Optim.Config(optimizer=config, lr_scheduler=schedule, max_norm=0.5).build(
            model_parts=[self.model], parallelism_context=CONTEXT, training_steps=6, pp_has_last_stage=True
        )
        self.checkpointer = CheckpointManager.Config(interval=3, keep_latest_k=0, **saving).build(
            model_parts=[self.model],
            optimizers=self.optim.optimizers,
            lr_schedulers=self.optim.lr_schedulers,
            ema=None,
            extra_states={},
            sd_adapter=None,
            base_folder=str(folder),
        )

    def train(self, first=1, last=6):
        for step in range(first, last + 1):
            self.optim.zero_grad()
            (loss := self.model(TOKENS[step])).backward()
            self.optim.step(loss.detach(), current_step=step)
            self.checkpointer.save(step, last_step=step == 6)
        self.checkpointer.close()
        return self.weights()

    def resume(self):
        assert self.checkpointer.load(step=3)
        return self.train(first=4)

    def weights(self):
        named = self.model.named_parameters()
        return {name: (x.full_tensor() if isinstance(x, DTensor) else x).detach().clone() for name, x in named}
