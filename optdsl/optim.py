"""The bundled optimizers. Import them from here in place of `torch.optim`."""

from torch.optim import Optimizer, lr_scheduler, swa_utils

from optdsl_generated.adadelta import Adadelta
from optdsl_generated.adafactor import Adafactor
from optdsl_generated.adagrad import Adagrad
from optdsl_generated.adam import Adam
from optdsl_generated.adamax import Adamax
from optdsl_generated.adamw import AdamW
from optdsl_generated.asgd import ASGD
from optdsl_generated.hf_adafactor import HFAdafactor
from optdsl_generated.nadam import NAdam
from optdsl_generated.radam import RAdam
from optdsl_generated.rmsprop import RMSprop
from optdsl_generated.rprop import Rprop
from optdsl_generated.sgd import SGD

# torch's own base class, schedulers and averaging are here too, so that `optim.lr_scheduler.StepLR` still resolves.
__all__ = [
    "ASGD",
    "SGD",
    "Adadelta",
    "Adafactor",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "HFAdafactor",
    "NAdam",
    "Optimizer",
    "RAdam",
    "RMSprop",
    "Rprop",
    "lr_scheduler",
    "swa_utils",
]
