"""Batches of blocks that are stored as data of a bounded magnitude times one float64 scale per block.

Arithmetic on the data neither overflows nor underflows, whatever the magnitude of the gradients, and float16
storage keeps its whole range. A per-block value has the shape (block count, 1, 1).
"""

from typing import NamedTuple

import torch
from torch import Tensor

MATRIX_DIMS = (-2, -1)
# The bound on |data| in running averages. It leaves float16 room to round up.
MAX_MAGNITUDE = 2.0**14


class ScaledTensor(NamedTuple):
    """Represents `data * scale`."""

    data: Tensor
    scale: Tensor

    def cast(self, dtype: torch.dtype) -> "ScaledTensor":
        return ScaledTensor(self.data.to(dtype), self.scale)

    def multiply(self, factor: Tensor | float) -> "ScaledTensor":
        return ScaledTensor(self.data, self.scale * factor)


def cast_per_block(dtype: torch.dtype, *coefficients: Tensor) -> tuple[Tensor, ...]:
    """Casts per-block coefficients, and makes Inductor store them instead of recomputing them per element."""
    stacked = torch.stack(torch.broadcast_tensors(*coefficients)).to(dtype)
    return stacked.as_strided(stacked.shape, stacked.stride()).unbind()  # `as_strided` forces a buffer


def compute_amax(blocks: Tensor) -> Tensor:
    return blocks.abs().amax(-1, keepdim=True).amax(-2, keepdim=True)


def compute_frobenius_norm(blocks: Tensor) -> Tensor:
    # Rows are reduced first, so that threads can share one block and Inductor needs no variant for long sums.
    return blocks.square().sum(-1, keepdim=True).double().sum(-2, keepdim=True).sqrt()


def compute_scale(amax: Tensor, dtype: torch.dtype) -> Tensor:
    """The scale of blocks with this `amax`. It is a power of two, so dividing by it is exact."""
    min_amax = 1e-140 if dtype == torch.float64 else 1e-30
    return amax.double().clamp(min=min_amax).log2().ceil().exp2() / MAX_MAGNITUDE


def normalize_blocks(blocks: Tensor, amax: Tensor) -> ScaledTensor:
    scale = compute_scale(amax, blocks.dtype)
    (gain,) = cast_per_block(blocks.dtype, 1 / scale)
    return ScaledTensor(blocks * gain, scale)


def compute_ema_weights(old_scale: Tensor, new_scale: Tensor, beta: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For `beta old + (1 - beta) new`, returns the weights of the old and the new data, and the new scale.

    With `beta=1` the result is `old + new`, as in AdaGrad.
    """
    old_weight, new_weight = beta * old_scale, torch.where(beta == 1, 1.0, 1 - beta) * new_scale
    # The scale decays while the gradients are zero, and must not underflow.
    scale = (old_weight + new_weight).clamp(min=torch.finfo(torch.float64).tiny)
    return old_weight / scale, new_weight / scale, scale


def update_rms(rms: ScaledTensor, sample: ScaledTensor, beta: Tensor) -> ScaledTensor:
    """The root of the moving average of the square, which needs half of the square's exponent range."""
    *weights, scale = compute_ema_weights(rms.scale.square(), sample.scale.square(), beta)
    old_weight, new_weight = cast_per_block(sample.data.dtype, *weights)
    square = rms.data.square() * old_weight + sample.data.square() * new_weight
    return ScaledTensor(square.sqrt(), scale.sqrt())


def compute_bias_correction(beta: Tensor, step: Tensor) -> Tensor:
    """The sum of the weights in a moving average that started at zero."""
    return torch.where(beta == 1, 1.0, 1 - beta ** step.double())


def compute_denominator(rms_scale: Tensor, eps: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """Returns `gain`, `offset` and `scale` with `rms + eps = (rms.data * gain + offset) * scale`.

    `offset` is positive even for `eps=0`, so 0 / 0 gives 0.
    """
    scale = rms_scale + eps
    return rms_scale / scale, (eps / scale).clamp(min=torch.finfo(dtype).tiny ** 0.5), scale


def divide_by_rms(numerator: ScaledTensor, rms: ScaledTensor, eps: Tensor) -> ScaledTensor:
    """`numerator / (rms + eps)`."""
    *coefficients, scale = compute_denominator(rms.scale, eps, numerator.data.dtype)
    gain, offset = cast_per_block(numerator.data.dtype, *coefficients)
    return ScaledTensor(numerator.data / (rms.data * gain + offset), numerator.scale / scale)
