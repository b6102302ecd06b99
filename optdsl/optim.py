"""The bundled optimizers. Import them from here in place of `torch.optim`."""

import sys

from torch.optim import Optimizer, lr_scheduler, swa_utils

from optdsl_generated.adabelief import AdaBelief
from optdsl_generated.adadelta import Adadelta
from optdsl_generated.adafactor import Adafactor
from optdsl_generated.adagrad import Adagrad
from optdsl_generated.adam import Adam
from optdsl_generated.adamax import Adamax
from optdsl_generated.adamw import AdamW
from optdsl_generated.adan import Adan
from optdsl_generated.ademamix import AdEMAMix
from optdsl_generated.adopt import ADOPT
from optdsl_generated.asgd import ASGD
from optdsl_generated.came import CAME
from optdsl_generated.cautious_adamw import CautiousAdamW
from optdsl_generated.hf_adafactor import HFAdafactor
from optdsl_generated.lamb import LAMB
from optdsl_generated.lars import LARS
from optdsl_generated.lion import Lion
from optdsl_generated.muon import Muon
from optdsl_generated.nadam import NAdam
from optdsl_generated.radam import RAdam
from optdsl_generated.rmsprop import RMSprop
from optdsl_generated.rprop import Rprop
from optdsl_generated.sgd import SGD
from optdsl_generated.stable_adamw import StableAdamW

# torch's own base class, schedulers and averaging are here too, so that `optim.lr_scheduler.StepLR` still resolves.
__all__ = [
    "ADOPT",
    "ASGD",
    "CAME",
    "LAMB",
    "LARS",
    "SGD",
    "AdEMAMix",
    "AdaBelief",
    "Adadelta",
    "Adafactor",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "Adan",
    "CautiousAdamW",
    "HFAdafactor",
    "Lion",
    "Muon",
    "NAdam",
    "Optimizer",
    "RAdam",
    "RMSprop",
    "Rprop",
    "StableAdamW",
    "lr_scheduler",
    "swa_utils",
]

# So that `from optdsl.optim.lr_scheduler import StepLR` and `from optdsl.optim.adamw import AdamW` work too.
_PACKAGES = [each.rule.package for each in map(globals().__getitem__, __all__) if hasattr(each, "rule")]
for _name in (lr_scheduler.__name__, swa_utils.__name__, Optimizer.__module__, *_PACKAGES):
    sys.modules[f"{__name__}.{_name.rpartition('.')[2]}"] = sys.modules[_name]
