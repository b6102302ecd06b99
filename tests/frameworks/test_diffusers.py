"""A small diffusion model trains with `EMA`, beside the average that diffusers keeps."""

import copy

import pytest
import torch
from diffusers import DDPMScheduler, UNet2DModel
from diffusers.training_utils import EMAModel

from optdsl.optim import AdamW
from optdsl.wrappers import EMA

# The arguments of `EMAModel`, and those that give its average here.
SETTINGS = {
    "defaults": ({}, {}),
    "late": ({"update_after_step": 3}, {"ema_start": 3}),
    "warm-up": (
        {"use_ema_warmup": True, "inv_gamma": 2, "power": 0.75, "update_after_step": 2},
        {"ema_warmup": True, "ema_inv_gamma": 2, "ema_power": 0.75, "ema_start": 2},
    ),
    "limits": (
        {"min_decay": 0.25, "decay": 0.35, "update_after_step": 1},
        {"ema_min_decay": 0.25, "ema_decay": 0.35, "ema_start": 1},
    ),
}


@pytest.mark.quick(backend=["foreach"], name=["defaults", "warm-up"])
@pytest.mark.parametrize("backend", ["foreach", "c"])
@pytest.mark.parametrize("name", SETTINGS)
def test_a_unet_follows_the_average_of_diffusers(name, backend):
    torch.manual_seed(0)
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [8]}
    model = UNet2DModel(8, 1, 1, layers_per_block=1, norm_num_groups=2, **blocks)
    model.conv_in.requires_grad_(False)
    first, (theirs, ours) = copy.deepcopy(model), SETTINGS[name]
    average = EMAModel(model.parameters(), **theirs)
    options = {"ema_decay": 0.9999, "ema_ramp": True, **ours}
    optimizer = EMA[AdamW](model.parameters(), lr=0.01, backend=backend, **options)

    scheduler, images, noise = DDPMScheduler(), torch.rand(4, 1, 8, 8), torch.randn(4, 1, 8, 8)
    noisy = scheduler.add_noise(images, noise, times := torch.randint(1000, (4,)))

    def loss_of(module):
        return torch.nn.functional.mse_loss(module(noisy, times).sample, noise)

    for _ in range(9):
        loss_of(model).backward()
        optimizer.step(), optimizer.zero_grad()
        average.step(model.parameters())
        torch.testing.assert_close(list(optimizer.eval_weights().values()), average.shadow_params, rtol=1e-6, atol=1e-7)
    optimizer.eval()
    assert loss_of(model) < 0.7 * loss_of(first)
