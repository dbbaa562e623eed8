"""The Shampoo step for a batch of blocks. Start reading at `step_shampoo`.

No function branches on data. A missing or non-finite gradient and a failed refresh are masks over blocks, so
they need neither a host sync nor another compiled graph.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from optim._algorithm.precision import Precision
from optim._algorithm.preconditioners import ADAM_UPDATE_RMS, DampedFactor, Preconditioner, SoapPreconditioner
from optim._algorithm.scaled_tensor import (
    MAX_MAGNITUDE,
    ScaledTensor,
    cast_per_block,
    compute_amax,
    compute_bias_correction,
    compute_denominator,
    compute_ema_weights,
    compute_frobenius_norm,
    compute_scale,
    divide_by_rms,
    normalize_blocks,
)
from optim._algorithm.state import (
    FAILED_REFRESH,
    SKIPPED_GRADIENT,
    Hyperparameters,
    ShampooState,
    Side,
    SideState,
    count_event_,
    masked_update_state_,
)
from optim._algorithm.stochastic_rounding import round_stochastically
from optim._algorithm.update_config import UpdateConfig

# `run(function, *args)` calls `function(*args)`, possibly as one compiled graph.
type Run = Callable[..., Any]

# Each consecutive failure multiplies the next refresh's damping by this, up to the maximum count.
_DAMPING_GROWTH = 4.0
_MAX_FAILURE_COUNT = 8


def step_shampoo(
    run: Run,
    config: UpdateConfig,
    state: ShampooState,
    param: Tensor,
    grad: Tensor,
    has_grad: Tensor,
    packed_hyper: Tensor,
    is_refresh_step: bool,
) -> None:
    """Updates `state` and `param` in place, for the blocks in `has_grad`.

    Shampoo is from Gupta, Koren and Singer (ICML 2018), with the blocking and the grafting of Shi et al.
    (arXiv:2309.06497). A hat marks a bias-corrected average.
    """
    inputs = config, state, param, grad, packed_hyper
    if not config.sides:
        run(step_without_factors, *inputs, has_grad)
        return

    # L = b2 L + (1 - b2) G G'        R = b2 R + (1 - b2) G' G        KL-Shampoo whitens G first
    update_mask, amax = run(update_factor_matrices, *inputs, has_grad)

    # PL = (L^ + (eps + damping |L^|) I)^(-exponent)        PR likewise
    if is_refresh_step:
        refresh_sides(run, config, state, packed_hyper)

    # M = b1 M + (1 - b1) G           V = b2 V + (1 - b2) G^2
    # A = M^ / (sqrt(V^) + grafting_eps)                    the grafting direction
    # D = PL M^ PR, rescaled to the norm of A
    # W = W (1 - lr weight_decay) - lr D
    run(update_params, *inputs, update_mask, amax)


def step_without_factors(
    config: UpdateConfig,
    state: ShampooState,
    param: Tensor,
    grad: Tensor,
    packed_hyper: Tensor,
    has_grad: Tensor,
) -> None:
    """The whole step as one graph, since no refresh comes between its parts."""
    inputs = config, state, param, grad, packed_hyper
    update_params(*inputs, *update_factor_matrices(*inputs, has_grad))


# The factors


def update_factor_matrices(
    config: UpdateConfig,
    state: ShampooState,
    param: Tensor,
    grad: Tensor,
    packed_hyper: Tensor,
    has_grad: Tensor,
) -> tuple[Tensor, Tensor]:
    """Checks the gradients, and adds them to the factors. Returns the results of `check_gradients`."""
    hyper = Hyperparameters(*packed_hyper)
    grad = _get_effective_gradient(config, param, grad, hyper)
    update_mask, amax = check_gradients(
        config, state.step, state.status, has_grad, compute_amax(grad), state.param_amax
    )
    if (preconditioner := config.preconditioner) and config.sides:
        gradient, precision = normalize_blocks(grad, amax), preconditioner.precision
        if preconditioner.uses_kl_factors:
            samples = {side: _whiten_gradient(preconditioner, state, side, gradient) for side in config.sides}
        else:
            samples = dict.fromkeys(config.sides, gradient.cast(precision.gram))
        for side, sample in samples.items():
            gram = _compute_gram(precision, side, sample)
            factor, k = state.sides[side].factor, grad.shape[-1 if side == "left" else -2]
            *weights, scale = compute_factor_weights(factor.scale, gram.scale, k, hyper.beta2)
            old_weight, new_weight = cast_per_block(config.dtype, *weights)
            data = factor.data.to(config.dtype) * old_weight + gram.data.to(config.dtype) * new_weight
            _store_average_(state, f"{side}_factor", factor, ScaledTensor(data, scale), update_mask)
    return update_mask, amax


def check_gradients(
    config: UpdateConfig,
    step: Tensor,
    status: Tensor,
    has_grad: Tensor,
    block_amax: Tensor,
    param_amax: Tensor,
) -> tuple[Tensor, Tensor]:
    """Increments `step` for the blocks whose parameter's whole gradient can be squared.

    Returns the mask of those blocks, and the amax from which each block's gradient takes its scale.
    """
    amax = torch.maximum(block_amax, param_amax)
    is_valid = amax < torch.finfo(config.dtype).max ** 0.5 / 2
    update_mask = has_grad & is_valid
    masked_update_state_(step, step + 1, update_mask)
    count_event_(status, SKIPPED_GRADIENT, has_grad & ~is_valid)
    # Without a preconditioner, the shards of one tensor must have the same scales.
    return update_mask, block_amax if config.preconditioner else amax


def compute_factor_weights(
    factor_scale: Tensor, gram_scale: Tensor, k: Tensor | int, beta2: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """`compute_ema_weights` for a Gram matrix that sums over `k` elements.

    Its entries are at most `k * MAX_MAGNITUDE^2`. This bound is known before the matmul, so a kernel can
    update the factor in the matmul's epilogue.
    """
    excess = k * MAX_MAGNITUDE
    old_weight, new_weight, scale = compute_ema_weights(factor_scale, gram_scale * excess, beta2)
    return old_weight, new_weight / excess, scale


def _compute_gram(precision: Precision, side: Side, blocks: ScaledTensor) -> ScaledTensor:
    """`X X'` for the left side, and `X' X` for the right."""
    data = blocks.data.to(precision.gram)
    options: Any = {"out_dtype": torch.float32} if precision.has_float32_gram_output else {}
    gram = torch.bmm(data, data.mT, **options) if side == "left" else torch.bmm(data.mT, data, **options)
    return ScaledTensor(gram, blocks.scale.square())


def _whiten_gradient(
    preconditioner: Preconditioner, state: ShampooState, side: Side, gradient: ScaledTensor
) -> ScaledTensor:
    """The X whose Gram matrix enters a side's factor in KL-Shampoo (Lin et al., arXiv:2509.03378).

    For the left side of an m x n block, X is `G PR`, rescaled to `|X|^2 = |G| sqrt(m / n)`. That is the norm
    which the paper's `G PR / sqrt(n)` has at its fixed point. Without the rescaling, a root whose scale is
    off, as after the first step, makes the next few samples dominate both factors for tens of steps.
    """
    other_side: Side = "right" if side == "left" else "left"
    size, other_size = gradient.data.shape[-2:][:: 1 if side == "left" else -1]
    if other_side not in state.sides:
        return gradient.multiply(torch.full_like(gradient.scale, other_size).rsqrt())
    data = preconditioner.apply_side(other_side, state.sides[other_side], gradient).data
    data = normalize_blocks(data.to(gradient.data.dtype), compute_amax(data)).data
    norm = compute_frobenius_norm(data)
    gradient_norm = compute_frobenius_norm(gradient.data) * gradient.scale
    new_norm = (gradient_norm * (torch.full_like(norm, size) / other_size).sqrt()).sqrt()
    return ScaledTensor(data, torch.where(norm > 0, new_norm / norm, 0.0))


# The refresh


def refresh_sides(run: Run, config: UpdateConfig, state: ShampooState, packed_hyper: Tensor) -> None:
    for side, side_state in state.sides.items():
        # Only SOAP needs to know the side. For the other methods, both sides share one graph.
        soap_args = (side, state.eigenbasis_rms.data) if state.eigenbasis_rms else ()
        args = config.preconditioner, side_state, state.step, state.status, packed_hyper, *soap_args
        try:
            run(update_preconditioner, *args)
        except torch.linalg.LinAlgError:
            state.status.add_(FAILED_REFRESH)


def update_preconditioner(
    preconditioner: Preconditioner,
    state: SideState,
    step: Tensor,
    status: Tensor,
    packed_hyper: Tensor,
    side: Side | None = None,
    eigenbasis_rms: Tensor | None = None,
) -> None:
    """Recomputes one side's inverse root or eigenbasis, and keeps the old one if the new is invalid."""
    precision, hyper = preconditioner.precision, Hyperparameters(*packed_hyper)
    data = state.factor.data.to(torch.promote_types(precision.solve, precision.elementwise))
    if state.factor.data.dtype.itemsize == 2:
        data = (data + data.mT) / 2  # the two triangles were rounded independently
    data_norm = compute_frobenius_norm(data)
    # A zero factor holds no information, and its root, eps^-exponent, would amplify the next gradient.
    is_nonzero = data_norm != 0
    norm = data_norm * state.factor.scale / compute_bias_correction(hyper.beta2, step)
    shift = hyper.eps + precision.damping * _DAMPING_GROWTH ** state.failure_count.double() * norm
    scale = norm + shift
    (is_usable,) = cast_per_block(torch.bool, is_nonzero & scale.isfinite())
    (gain,) = cast_per_block(data.dtype, norm / scale / data_norm)
    factor = DampedFactor(
        torch.where(is_usable, data * gain, 0.0), torch.where(is_usable, shift / scale, 1.0), scale
    )

    new_state, is_valid = preconditioner.recompute_side(state, factor)
    (is_accepted,) = cast_per_block(torch.bool, is_usable & is_valid)
    if isinstance(preconditioner, SoapPreconditioner):
        assert side and eigenbasis_rms is not None
        rotated_rms = preconditioner.rotate_rms(side, eigenbasis_rms, state, new_state)
        masked_update_state_(eigenbasis_rms, rotated_rms, is_accepted)
    masked_update_state_(state, new_state, is_accepted)
    has_failed = is_nonzero & ~is_accepted
    state.is_ready.logical_or_(is_accepted)
    state.failure_count.copy_(
        torch.where(has_failed, (state.failure_count + 1).clamp(max=_MAX_FAILURE_COUNT), 0)
    )
    count_event_(status, FAILED_REFRESH, has_failed)


# The moments and the parameters


class UpdateCoefficients(NamedTuple):
    """Per-block coefficients of the elementwise formulas in `update_params`, which act on scaled data."""

    gradient_gain: Tensor
    momentum_old_weight: Tensor
    momentum_new_weight: Tensor
    nesterov_old_weight: Tensor
    nesterov_new_weight: Tensor
    square_old_weight: Tensor
    square_new_weight: Tensor
    rms_gain: Tensor
    rms_offset: Tensor
    param_decay: Tensor
    graft_step_size: Tensor


class UpdateScales(NamedTuple):
    """The scales of the data that those formulas produce."""

    gradient: Tensor
    corrected_momentum: Tensor  # after Nesterov's step and the bias correction
    graft: Tensor
    momentum: Tensor  # to be stored
    grafting_rms: Tensor | None  # to be stored


def update_params(
    config: UpdateConfig,
    state: ShampooState,
    param: Tensor,
    grad: Tensor,
    packed_hyper: Tensor,
    update_mask: Tensor,
    amax: Tensor,
) -> None:
    """Updates the moments and the parameters of the blocks in `update_mask`."""
    hyper, dtype = Hyperparameters(*packed_hyper), config.dtype
    rms_scale = state.grafting_rms.scale if state.grafting_rms else None
    c, scales = compute_update_coefficients(config, hyper, state.step, amax, state.momentum.scale, rms_scale)
    c = UpdateCoefficients(*cast_per_block(dtype, *c))

    gradient = _get_effective_gradient(config, param, grad, hyper) * c.gradient_gain
    momentum = state.momentum.data.to(dtype) * c.momentum_old_weight + gradient * c.momentum_new_weight
    _store_average_(state, "momentum", state.momentum, ScaledTensor(momentum, scales.momentum), update_mask)
    if config.nesterov:
        momentum = momentum * c.nesterov_old_weight + gradient * c.nesterov_new_weight
    graft = momentum
    if state.grafting_rms:
        assert scales.grafting_rms is not None
        old_square = state.grafting_rms.data.to(dtype).square() * c.square_old_weight
        rms = (old_square + gradient.square() * c.square_new_weight).sqrt()
        _store_average_(
            state, "grafting", state.grafting_rms, ScaledTensor(rms, scales.grafting_rms), update_mask
        )
        graft = momentum / (rms * c.rms_gain + c.rms_offset)

    update = graft * c.graft_step_size
    if config.preconditioner:
        direction, step_size, is_ready = precondition_and_graft(
            config, state, hyper, gradient, momentum, compute_frobenius_norm(graft), scales, update_mask
        )
        update = torch.where(is_ready > 0, direction.to(dtype) * step_size, update)
    new_param = param.to(dtype) * c.param_decay - update
    new_param = round_stochastically(new_param, param.dtype, state.seed, state.step, "weights")
    masked_update_state_(param, new_param, update_mask)


def compute_update_coefficients(
    config: UpdateConfig,
    hyper: Hyperparameters,
    step: Tensor,
    amax: Tensor,
    momentum_scale: Tensor,
    rms_scale: Tensor | None,
) -> tuple[UpdateCoefficients, UpdateScales]:
    """Computes the per-block float64 part of the moment and parameter updates. No state is modified."""
    one = torch.ones_like(hyper.lr)
    gradient_scale = compute_scale(amax, config.dtype)
    momentum_old, momentum_new, momentum_scale = compute_ema_weights(
        momentum_scale, gradient_scale, hyper.beta1
    )
    nesterov_old, nesterov_new, corrected_scale = one, one, momentum_scale
    if config.nesterov:
        nesterov_old, nesterov_new, corrected_scale = compute_ema_weights(
            momentum_scale, gradient_scale, hyper.beta1
        )
    corrected_scale = corrected_scale / compute_bias_correction(
        hyper.beta1, step + 1 if config.nesterov else step
    )

    square_old = square_new = rms_gain = rms_offset = denominator_scale = one
    if rms_scale is not None:
        beta = hyper.beta2 if config.grafting == "adam" else one
        square_old, square_new, square_scale = compute_ema_weights(
            rms_scale.square(), gradient_scale.square(), beta
        )
        rms_scale = square_scale.sqrt()
        rms_gain, rms_offset, denominator_scale = compute_denominator(
            rms_scale * compute_bias_correction(beta, step).rsqrt(), hyper.grafting_eps, config.dtype
        )
    graft_scale = corrected_scale / denominator_scale
    coefficients = UpdateCoefficients(
        gradient_gain=1 / gradient_scale,
        momentum_old_weight=momentum_old,
        momentum_new_weight=momentum_new,
        nesterov_old_weight=nesterov_old,
        nesterov_new_weight=nesterov_new,
        square_old_weight=square_old,
        square_new_weight=square_new,
        rms_gain=rms_gain,
        rms_offset=rms_offset,
        param_decay=1 - hyper.lr * hyper.weight_decay if config.decoupled_weight_decay else one,
        graft_step_size=hyper.lr * graft_scale * (config.grafting != "rms"),
    )
    return coefficients, UpdateScales(gradient_scale, corrected_scale, graft_scale, momentum_scale, rms_scale)


def precondition_and_graft(
    config: UpdateConfig,
    state: ShampooState,
    hyper: Hyperparameters,
    gradient: Tensor,
    momentum: Tensor,
    graft_norm: Tensor,
    scales: UpdateScales,
    update_mask: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the search direction, its step size, and 1 for the blocks that take it instead of the graft.

    Grafting (Agarwal et al., 2021) gives the direction the norm of another method's step.
    """
    assert config.preconditioner
    (direction, scale), eigenbasis_rms = config.preconditioner.compute_search_direction(
        state,
        hyper,
        ScaledTensor(gradient, scales.gradient),
        ScaledTensor(momentum, scales.corrected_momentum),
    )
    if state.eigenbasis_rms and eigenbasis_rms:
        _store_average_(state, "corrected_eigenvalues", state.eigenbasis_rms, eigenbasis_rms, update_mask)
    norm = compute_frobenius_norm(direction.to(config.dtype))
    graft_norm = scales.graft * graft_norm
    if config.grafting == "rms":  # A = 0.2 M^ / (rms(M^) + grafting_eps)
        root_numel = torch.full_like(norm, direction.shape[-2] * direction.shape[-1]).sqrt()
        graft_norm = ADAM_UPDATE_RMS * graft_norm / (graft_norm / root_numel + hyper.grafting_eps)
    if config.grafting:
        scale = torch.where(norm > 0, graft_norm / norm, 0.0)
    is_ready = (scale * norm).to(config.dtype).isfinite()
    count_event_(state.status, FAILED_REFRESH, update_mask & ~is_ready)
    # "rms" needs no fallback to the graft, since the roots start as the identity.
    if config.grafting != "rms" and (config.grafting or not config.preconditioner.is_usable_before_refresh):
        for side_state in state.sides.values():
            is_ready = is_ready & side_state.is_ready
    masked_update_state_(state.update_norm, torch.where(is_ready, scale * norm, graft_norm), update_mask)
    step_size, is_ready = cast_per_block(config.dtype, hyper.lr * scale, is_ready.double())
    return direction, step_size, is_ready


def compute_update_norms(config: UpdateConfig, state: ShampooState, hyper: Hyperparameters) -> Tensor:
    """The norm of each block's latest D, for logging.

    For flat blocks it is recomputed from the moments, without Nesterov's term, which saves a reduction.
    """
    if state.update_norm is not None:
        return state.update_norm
    step = state.step.clamp(min=1)
    update = state.momentum.cast(config.dtype).multiply(1 / compute_bias_correction(hyper.beta1, step))
    if state.grafting_rms:
        beta = hyper.beta2 if config.grafting == "adam" else torch.ones_like(hyper.beta2)
        rms = state.grafting_rms.cast(config.dtype).multiply(compute_bias_correction(beta, step).rsqrt())
        update = divide_by_rms(update, rms, hyper.grafting_eps)
    return (compute_frobenius_norm(update.data) * update.scale).nan_to_num(0.0)


def _get_effective_gradient(
    config: UpdateConfig, param: Tensor, grad: Tensor, hyper: Hyperparameters
) -> Tensor:
    grad = grad.to(config.dtype)
    if config.maximize:
        grad = -grad
    if not config.decoupled_weight_decay:
        grad = grad + hyper.weight_decay.to(config.dtype) * param.to(config.dtype)
    return grad


def _store_average_(
    state: ShampooState, name: str, average: ScaledTensor, new_average: ScaledTensor, mask: Tensor
) -> None:
    data = round_stochastically(new_average.data, average.data.dtype, state.seed, state.step, name)
    masked_update_state_(average, new_average._replace(data=data), mask)
