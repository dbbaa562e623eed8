"""SOAP: Shampoo with the eigenvalue-corrected config, and defaults to suit it."""

from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from optim.configs import EigenvalueCorrectedShampooPreconditionerConfig, Grafting, PreconditionerConfig
from optim.shampoo import Shampoo


class SOAP(Shampoo):
    """SOAP (Vyas et al., arXiv:2409.11321): Adam in the eigenbasis of Shampoo's factors.

    It takes all of `Shampoo`'s arguments. Only the defaults of `eps`, `grafting` and `preconditioner_config`
    differ.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 3e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.8, 0.9),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        grafting: Grafting = None,
        preconditioner_config: PreconditionerConfig = EigenvalueCorrectedShampooPreconditionerConfig(),
        **options: Any,
    ) -> None:
        options |= {"grafting": grafting, "preconditioner_config": preconditioner_config}
        super().__init__(params, lr, betas, eps, weight_decay, **options)
