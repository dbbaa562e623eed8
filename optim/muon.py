"""Muon with the arguments, defaults and results of `torch.optim.Muon`."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from optim._algorithm.state import Hyperparameters
from optim._block_optimizer import BlockOptimizer
from optim._checkpoint import FORMAT_VERSION
from optim._execution.compiler import CompileOption
from optim._layouts.muon import MuonLayout
from optim._misplaced_options import check_misplaced_muon_options
from optim._validation import Options, check_choice, check_hyperparameters, check_integer, check_number
from optim.configs import ADJUST_LR_FUNCTIONS, MuonPreconditionerConfig

# The decay rate of Adam's second moment, unless a group with `precondition=False` has `betas`.
_DEFAULT_BETA2 = 0.95
_MAX_NS_STEPS = 99


class Muon(BlockOptimizer):
    """Muon (Jordan et al., 2024): the momentum of each matrix, orthogonalized by Newton-Schulz iterations.

    Unlike `torch.optim.Muon`, it takes parameters of any rank. Vectors take Adam's direction.

    Args:
        params: Parameters, named parameters or parameter groups.
        lr: The learning rate.
        weight_decay: The decoupled weight decay, which is multiplied by `lr`.
        momentum: The decay rate of the momentum.
        nesterov: Uses Nesterov's momentum.
        ns_coefficients: The coefficients of x, x^3 and x^5 in an iteration.
        eps: A lower bound on the norm by which the momentum is divided. With `precondition=False`, it is
            Adam's eps.
        ns_steps: The number of iterations.
        adjust_lr_fn: Selects the factor of a matrix's step. None and "original" give
            `sqrt(max(1, rows / columns))`, "match_rms_adamw" gives `0.2 sqrt(max(rows, columns))`, and
            "spectral_unclamped" gives `sqrt(rows / columns)`.
        max_preconditioner_dim: If set, matrices are partitioned into blocks with sides of at most this size.
        precondition: False gives a group plain AdamW, with its `betas` or else `(momentum, 0.95)`.
        batch_dims: As for `Shampoo`.
        split_sizes: As for `Shampoo`.
        column_split_sizes: As for `Shampoo`.
        compile: As for `Shampoo`.
        fused: As for `Shampoo`.
        process_group: As for `Shampoo`.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = MuonPreconditionerConfig.coefficients,
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        *,
        max_preconditioner_dim: int | None = None,
        precondition: bool = True,
        batch_dims: int | Literal["auto"] = "auto",
        split_sizes: Sequence[int] | None = None,
        column_split_sizes: Sequence[int] | None = None,
        compile: CompileOption = True,
        fused: bool = False,
        process_group: "torch.distributed.ProcessGroup | None" = None,
    ) -> None:
        # `betas` is not a default, or OneCycleLR would schedule it instead of `momentum`.
        defaults: Options = {
            "lr": lr,
            "weight_decay": weight_decay,
            "momentum": momentum,
            "nesterov": nesterov,
            "ns_coefficients": ns_coefficients,
            "eps": eps,
            "ns_steps": ns_steps,
            "adjust_lr_fn": adjust_lr_fn,
            "max_preconditioner_dim": max_preconditioner_dim,
            "precondition": precondition,
            "batch_dims": batch_dims,
            "split_sizes": split_sizes,
            "column_split_sizes": column_split_sizes,
            "format_version": FORMAT_VERSION,
        }
        super().__init__(params, defaults, compile, fused, process_group)

    def _check_options(self, options: Options, *, allow_sync: bool) -> None:
        check_misplaced_muon_options(options)
        check_number("momentum", options["momentum"], below=1.0)
        check_hyperparameters(_add_betas(options), allow_beta2_of_1=False, allow_sync=allow_sync)
        check_choice("format_version", options["format_version"], (FORMAT_VERSION,))
        check_choice("adjust_lr_fn", options["adjust_lr_fn"], ADJUST_LR_FUNCTIONS)
        check_integer("ns_steps", options["ns_steps"], maximum=_MAX_NS_STEPS)
        if options["max_preconditioner_dim"] is not None:
            check_integer("max_preconditioner_dim", options["max_preconditioner_dim"])
        for name in ("precondition", "nesterov"):
            check_choice(name, options[name], (False, True))
        coefficients = options["ns_coefficients"]
        if not isinstance(coefficients, tuple | list) or len(coefficients) != 3:
            raise TypeError(f"ns_coefficients must be a tuple of 3 numbers, but got {coefficients!r}")
        for coefficient in coefficients:
            check_number("the magnitude of each of ns_coefficients", abs(coefficient))

    def _create_layout(self, options: Options, group_index: int) -> MuonLayout:
        return MuonLayout.from_options(options, group_index, self._distributor, self.defaults)

    def _get_hyperparameters(self, options: Options) -> Hyperparameters:
        return super()._get_hyperparameters(_add_betas(options))


def _add_betas(options: Options) -> Options:
    return {"betas": (options["momentum"], _DEFAULT_BETA2)} | options
