"""The bundled optimizers. Import them from here in place of `torch.optim`."""

import sys
from typing import TYPE_CHECKING, Any

import torch
from torch.optim import LBFGS, Optimizer, lr_scheduler, swa_utils

from optdsl import bnb
from optdsl_generated.ada_muon import AdaMuon
from optdsl_generated.adabelief import AdaBelief
from optdsl_generated.adadelta import Adadelta
from optdsl_generated.adafactor import Adafactor
from optdsl_generated.adagrad import Adagrad
from optdsl_generated.adam import Adam
from optdsl_generated.adam_mini import AdamMini
from optdsl_generated.adamax import Adamax
from optdsl_generated.adamp import AdamP
from optdsl_generated.adamw import AdamW
from optdsl_generated.adamw_schedule_free import AdamWScheduleFree
from optdsl_generated.adan import Adan
from optdsl_generated.ademamix import AdEMAMix
from optdsl_generated.adopt import ADOPT
from optdsl_generated.apollo import APOLLO
from optdsl_generated.asgd import ASGD
from optdsl_generated.came import CAME
from optdsl_generated.cautious_adamw import CautiousAdamW
from optdsl_generated.dadapt_adam import DAdaptAdam
from optdsl_generated.galore import GaLore
from optdsl_generated.grams import Grams
from optdsl_generated.hf_adafactor import HFAdafactor
from optdsl_generated.kron import Kron
from optdsl_generated.lamb import LAMB
from optdsl_generated.laprop import LaProp
from optdsl_generated.lars import LARS
from optdsl_generated.lion import Lion
from optdsl_generated.madgrad import MADGRAD
from optdsl_generated.mars import MARS
from optdsl_generated.muon import Muon
from optdsl_generated.nadam import NAdam
from optdsl_generated.nor_muon import NorMuon
from optdsl_generated.prodigy import Prodigy
from optdsl_generated.prodigy_plus_schedule_free import ProdigyPlusScheduleFree
from optdsl_generated.radam import RAdam
from optdsl_generated.radam_schedule_free import RAdamScheduleFree
from optdsl_generated.rmsprop import RMSprop
from optdsl_generated.rmsprop_tf import RMSpropTF
from optdsl_generated.row_wise_adagrad import RowWiseAdagrad
from optdsl_generated.rprop import Rprop
from optdsl_generated.scion import Scion
from optdsl_generated.sgd import SGD
from optdsl_generated.sgd_schedule_free import SGDScheduleFree
from optdsl_generated.shampoo import Shampoo
from optdsl_generated.soap import SOAP
from optdsl_generated.sophia import Sophia
from optdsl_generated.sparse_adam import SparseAdam
from optdsl_generated.stable_adamw import StableAdamW

# What has no spec is torch's own, so that `optim.LBFGS` and `optim.lr_scheduler.StepLR` still resolve.
__all__ = [
    "ADOPT",
    "APOLLO",
    "ASGD",
    "CAME",
    "LAMB",
    "LARS",
    "LBFGS",
    "MADGRAD",
    "MARS",
    "SGD",
    "SOAP",
    "AdEMAMix",
    "AdaBelief",
    "AdaMuon",
    "Adadelta",
    "Adafactor",
    "Adagrad",
    "Adam",
    "AdamMini",
    "AdamP",
    "AdamW",
    "AdamWScheduleFree",
    "Adamax",
    "Adan",
    "CautiousAdamW",
    "DAdaptAdam",
    "GaLore",
    "Grams",
    "HFAdafactor",
    "Kron",
    "LaProp",
    "Lion",
    "Muon",
    "NAdam",
    "NorMuon",
    "Optimizer",
    "Prodigy",
    "ProdigyPlusScheduleFree",
    "RAdam",
    "RAdamScheduleFree",
    "RMSprop",
    "RMSpropTF",
    "RowWiseAdagrad",
    "Rprop",
    "SGDScheduleFree",
    "Scion",
    "Shampoo",
    "Sophia",
    "SparseAdam",
    "StableAdamW",
    "lr_scheduler",
    "swa_utils",
]

# The rest differs between releases of torch.
_OTHERS = [name for name in torch.optim.__all__ if name not in __all__]
globals().update({name: getattr(torch.optim, name) for name in _OTHERS})
__all__ += _OTHERS

# So that `from optdsl.optim.lr_scheduler import StepLR` and `from optdsl.optim.adamw import AdamW` work too.
_PACKAGES = [each.rule.package for each in map(globals().__getitem__, __all__) if hasattr(each, "rule")]
_OF_TORCH = [lr_scheduler.__name__, swa_utils.__name__, *(each.__module__ for each in (Optimizer, LBFGS))]
for _name in (*_OF_TORCH, *_PACKAGES):
    sys.modules[f"{__name__}.{_name.rpartition('.')[2]}"] = sys.modules[_name]

# bitsandbytes' classes are made on first use. Type checkers read their stubs, and only a literal `__all__`.
__all__ += [
    "AdEMAMix8bit",
    "AdEMAMix32bit",
    "Adam8bit",
    "Adam32bit",
    "AdamW8bit",
    "AdamW32bit",
    "Lion8bit",
    "Lion32bit",
    "PagedAdEMAMix",
    "PagedAdEMAMix8bit",
    "PagedAdEMAMix32bit",
    "PagedAdam",
    "PagedAdam8bit",
    "PagedAdam32bit",
    "PagedAdamW",
    "PagedAdamW8bit",
    "PagedAdamW32bit",
    "PagedLion",
    "PagedLion8bit",
    "PagedLion32bit",
    "RMSprop8bit",
    "RMSprop32bit",
    "SGD8bit",
    "SGD32bit",
]

if TYPE_CHECKING:
    from optdsl.bnb_stubs import (
        Adam8bit,
        Adam32bit,
        AdamW8bit,
        AdamW32bit,
        AdEMAMix8bit,
        AdEMAMix32bit,
        Lion8bit,
        Lion32bit,
        PagedAdam,
        PagedAdam8bit,
        PagedAdam32bit,
        PagedAdamW,
        PagedAdamW8bit,
        PagedAdamW32bit,
        PagedAdEMAMix,
        PagedAdEMAMix8bit,
        PagedAdEMAMix32bit,
        PagedLion,
        PagedLion8bit,
        PagedLion32bit,
        RMSprop8bit,
        RMSprop32bit,
        SGD8bit,
        SGD32bit,
    )
else:

    def __getattr__(name: str) -> Any:
        if name not in bnb.MEMBERS:
            raise AttributeError(f"module '{__name__}' has no attribute '{name}'")
        return globals().setdefault(name, bnb.derived(name, globals()[bnb.MEMBERS[name].family.rule]))


def __dir__() -> list[str]:
    return sorted({*globals(), *bnb.MEMBERS})
