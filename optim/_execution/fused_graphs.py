"""The fused step's two compiled functions, which hold all its per-block logic and its matmuls."""

import torch
from torch import Tensor

from optim._algorithm.state import Hyperparameters, ShampooState, Side, masked_update_state_
from optim._algorithm.update import (
    UpdateScales,
    check_gradients,
    compute_factor_weights,
    compute_update_coefficients,
    precondition_and_graft,
)
from optim._algorithm.update_config import UpdateConfig


def update_block_scalars(
    config: UpdateConfig,
    step: Tensor,
    status: Tensor,
    momentum_scale: Tensor,
    rms_scale: Tensor | None,
    factor_scales: dict[Side, Tensor],
    packed_hyper: Tensor,
    block_amax: Tensor,
    param_amax: Tensor,
    block_shape: Tensor,
) -> tuple[Tensor, Tensor, UpdateScales, dict[Side, tuple[Tensor, Tensor]]]:
    """Checks the gradients, and updates `step` and the scales. A negative `param_amax` means no gradient.

    No argument has the shape of a block, so blocks of all shapes share this graph.

    Returns:
        The kernels' coefficient table, the update mask, the scales, and for each side the weights of the
        old factor and of the new Gram matrix.
    """
    hyper = Hyperparameters(*packed_hyper)
    update_mask, amax = check_gradients(config, step, status, ~(param_amax < 0), block_amax, param_amax)
    coefficients, scales = compute_update_coefficients(config, hyper, step, amax, momentum_scale, rms_scale)
    if config.maximize:
        coefficients = coefficients._replace(gradient_gain=-coefficients.gradient_gain)
    masked_update_state_((momentum_scale, rms_scale), (scales.momentum, scales.grafting_rms), update_mask)
    factor_weights = {}
    for side, factor_scale in factor_scales.items():
        k = block_shape[int(side == "left")]
        old_weight, new_weight, scale = compute_factor_weights(
            factor_scale, scales.gradient.square(), k, hyper.beta2
        )
        masked_update_state_(factor_scale, scale, update_mask)
        factor_weights[side] = (
            torch.where(update_mask, old_weight, 1.0).float(),
            torch.where(update_mask, new_weight, 0.0).float(),
        )
    coefficient_table = torch.stack(torch.broadcast_tensors(*coefficients, update_mask.double())).float()
    return coefficient_table, update_mask, scales, factor_weights


def compute_direction(
    config: UpdateConfig,
    state: ShampooState,
    packed_hyper: Tensor,
    gradient: Tensor | None,
    momentum: Tensor,
    graft_square_sums: Tensor,
    scales: UpdateScales,
    update_mask: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    """`precondition_and_graft` for the outputs of `triton_kernels.update_moments`."""
    graft_norm = graft_square_sums.double().sum(-1, keepdim=True).sqrt()
    gradient = momentum if gradient is None else gradient  # only methods with factors read it
    direction, step_size, is_ready = precondition_and_graft(
        config, state, Hyperparameters(*packed_hyper), gradient, momentum, graft_norm, scales, update_mask
    )
    return direction.to(momentum.dtype).contiguous(), step_size, is_ready
