"""KL-Shampoo: Shampoo whose factors average whitened gradients, and defaults to suit it."""

from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from optim._validation import Options
from optim.configs import Grafting, KLShampooPreconditionerConfig, PreconditionerConfig
from optim.shampoo import Shampoo


class KLShampoo(Shampoo):
    """KL-Shampoo (Lin et al., arXiv:2509.03378), with a learning rate on AdamW's scale.

    It takes all of `Shampoo`'s arguments. Only the defaults of `betas`, `precondition_frequency`, `nesterov`,
    `grafting` and `preconditioner_config` differ. The config must have `factor_update="kl"`.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 3e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.9),
        eps: float = 1e-12,
        weight_decay: float = 0.0,
        *,
        precondition_frequency: int = 4,
        nesterov: bool = True,
        grafting: Grafting = "rms",
        preconditioner_config: PreconditionerConfig = KLShampooPreconditionerConfig(),
        **options: Any,
    ) -> None:
        options |= {
            "precondition_frequency": precondition_frequency,
            "nesterov": nesterov,
            "grafting": grafting,
            "preconditioner_config": preconditioner_config,
        }
        super().__init__(params, lr, betas, eps, weight_decay, **options)

    def _check_options(self, options: Options, *, allow_sync: bool) -> None:
        super()._check_options(options, allow_sync=allow_sync)
        if getattr(config := options["preconditioner_config"], "factor_update", None) != "kl":
            raise ValueError(
                'KLShampoo requires a preconditioner_config with factor_update="kl", such as '
                f"KLShampooPreconditionerConfig, but got {type(config).__name__} without it"
            )
