"""What type checkers and editors see of the classes that `optdsl.bnb` makes. Only a test imports it."""

from typing import Any, TypeAlias

from torch import Tensor
from torch.optim.optimizer import ParamsT

from optdsl.optim import SGD, Adam, AdamW, AdEMAMix, Lion, RMSprop

_Number: TypeAlias = float | Tensor


class _Adam(Adam):
    def __init__(
        self,
        params: ParamsT,
        lr: _Number = 0.001,
        betas: tuple[_Number, _Number] = (0.9, 0.999),
        eps: _Number = 1e-08,
        weight_decay: _Number = 0,
        amsgrad: bool = False,
        optim_bits: int = 32,
        args: None = None,
        min_8bit_size: int = 4096,
        is_paged: bool = False,
        **others: Any,
    ) -> None: ...


class _AdamW(AdamW):
    def __init__(
        self,
        params: ParamsT,
        lr: _Number = 0.001,
        betas: tuple[_Number, _Number] = (0.9, 0.999),
        eps: _Number = 1e-08,
        weight_decay: _Number = 0.01,
        amsgrad: bool = False,
        optim_bits: int = 32,
        args: None = None,
        min_8bit_size: int = 4096,
        is_paged: bool = False,
        **others: Any,
    ) -> None: ...


class _Lion(Lion):
    def __init__(
        self,
        params: ParamsT,
        lr: _Number = 0.0001,
        betas: tuple[_Number, _Number] = (0.9, 0.99),
        weight_decay: _Number = 0,
        args: None = None,
        min_8bit_size: int = 4096,
        is_paged: bool = False,
        **others: Any,
    ) -> None: ...


class _LionWithBits(Lion):
    def __init__(
        self,
        params: ParamsT,
        lr: _Number = 0.0001,
        betas: tuple[_Number, _Number] = (0.9, 0.99),
        weight_decay: _Number = 0,
        optim_bits: int = 32,
        args: None = None,
        min_8bit_size: int = 4096,
        is_paged: bool = False,
        **others: Any,
    ) -> None: ...


class _AdEMAMix(AdEMAMix):
    def __init__(
        self,
        params: ParamsT,
        lr: _Number = 0.001,
        betas: tuple[_Number, _Number, _Number] = (0.9, 0.999, 0.9999),
        alpha: _Number = 5.0,
        t_alpha: int | None = None,
        t_beta3: int | None = None,
        eps: _Number = 1e-08,
        weight_decay: _Number = 0.01,
        min_8bit_size: int = 4096,
        is_paged: bool = False,
        **others: Any,
    ) -> None: ...


class _AdEMAMixWithBits(AdEMAMix):
    def __init__(
        self,
        params: ParamsT,
        lr: _Number = 0.001,
        betas: tuple[_Number, _Number, _Number] = (0.9, 0.999, 0.9999),
        alpha: _Number = 5.0,
        t_alpha: int | None = None,
        t_beta3: int | None = None,
        eps: _Number = 1e-08,
        weight_decay: _Number = 0.01,
        optim_bits: int = 32,
        min_8bit_size: int = 4096,
        is_paged: bool = False,
        **others: Any,
    ) -> None: ...


class _RMSprop(RMSprop):
    def __init__(
        self,
        params: ParamsT,
        lr: _Number = 0.01,
        alpha: _Number = 0.99,
        eps: _Number = 1e-08,
        weight_decay: _Number = 0,
        momentum: _Number = 0,
        centered: bool = False,
        args: None = None,
        min_8bit_size: int = 4096,
        **others: Any,
    ) -> None: ...


class _SGD(SGD):
    def __init__(
        self,
        params: ParamsT,
        lr: _Number = 0.001,
        momentum: _Number = 0,
        dampening: _Number = 0,
        weight_decay: _Number = 0,
        nesterov: bool = False,
        args: None = None,
        min_8bit_size: int = 4096,
        **others: Any,
    ) -> None: ...


class Adam8bit(_Adam): ...


class Adam32bit(_Adam): ...


class PagedAdam8bit(_Adam): ...


class PagedAdam32bit(_Adam): ...


class PagedAdam(_Adam): ...


class AdamW8bit(_AdamW): ...


class AdamW32bit(_AdamW): ...


class PagedAdamW8bit(_AdamW): ...


class PagedAdamW32bit(_AdamW): ...


class PagedAdamW(_AdamW): ...


class Lion8bit(_Lion): ...


class Lion32bit(_Lion): ...


class PagedLion8bit(_Lion): ...


class PagedLion32bit(_Lion): ...


class PagedLion(_LionWithBits): ...


class AdEMAMix8bit(_AdEMAMix): ...


class AdEMAMix32bit(_AdEMAMix): ...


class PagedAdEMAMix8bit(_AdEMAMix): ...


class PagedAdEMAMix32bit(_AdEMAMix): ...


class PagedAdEMAMix(_AdEMAMixWithBits): ...


class RMSprop8bit(_RMSprop): ...


class RMSprop32bit(_RMSprop): ...


class SGD8bit(_SGD): ...


class SGD32bit(_SGD): ...
