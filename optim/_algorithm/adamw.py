"""AdamW (Loshchilov and Hutter, Decoupled Weight Decay Regularization, arXiv:1711.05101), as in torch."""

from typing import NamedTuple

import torch
from torch import Tensor

from optim._algorithm.scaled_tensor import cast_per_block, compute_frobenius_norm
from optim._algorithm.state import Hyperparameters, masked_update_state_


class AdamWState(NamedTuple):
    """The field names are torch's checkpoint keys."""

    step: Tensor
    exp_avg: Tensor
    exp_avg_sq: Tensor
    max_exp_avg_sq: Tensor | None = None  # only with `amsgrad`


def step_adamw(
    state: AdamWState, param: Tensor, grad: Tensor, has_grad: Tensor, packed_hyper: Tensor, maximize: bool
) -> None:
    """Updates `state` and `param` in place, for the blocks in `has_grad`."""
    hyper, dtype = Hyperparameters(*packed_hyper), torch.promote_types(param.dtype, torch.float32)
    step = state.step + 1
    one_minus_beta1, beta2, one_minus_beta2, eps, decay, step_size, rms_gain = cast_per_block(
        dtype,
        *(1 - hyper.beta1, hyper.beta2, 1 - hyper.beta2, hyper.eps, 1 - hyper.lr * hyper.weight_decay),
        hyper.lr / (1 - hyper.beta1 ** step.double()),
        (1 - hyper.beta2 ** step.double()).rsqrt(),
    )
    grad = -grad.to(dtype) if maximize else grad.to(dtype)
    exp_avg = state.exp_avg.to(dtype)
    exp_avg = exp_avg + one_minus_beta1 * (grad - exp_avg)
    second_moment = exp_avg_sq = beta2 * state.exp_avg_sq.to(dtype) + one_minus_beta2 * grad * grad
    max_exp_avg_sq = None
    if state.max_exp_avg_sq is not None:
        second_moment = max_exp_avg_sq = torch.maximum(state.max_exp_avg_sq.to(dtype), exp_avg_sq)
    new_param = param.to(dtype) * decay - step_size * exp_avg / (second_moment.sqrt() * rms_gain + eps)
    masked_update_state_(state, AdamWState(step, exp_avg, exp_avg_sq, max_exp_avg_sq), has_grad)
    masked_update_state_(param, new_param, has_grad)


def compute_update_norms(state: AdamWState, hyper: Hyperparameters) -> Tensor:
    """The norm of each block's latest update, without `lr` and weight decay, for logging."""
    dtype, step = torch.promote_types(state.exp_avg.dtype, torch.float32), state.step.double()
    second_moment = state.exp_avg_sq if state.max_exp_avg_sq is None else state.max_exp_avg_sq
    denominator = (second_moment.to(dtype) / (1 - hyper.beta2**step).to(dtype)).sqrt() + hyper.eps
    return compute_frobenius_norm(state.exp_avg / denominator) / (1 - hyper.beta1**step)
