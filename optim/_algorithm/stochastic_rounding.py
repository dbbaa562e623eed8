"""Stochastic rounding whose noise is a hash of the block, its step, the tensor's name and the element.

No random generator is involved, so a resumed run and a replica on another device round identically.
"""

import zlib

import torch
from torch import Tensor

_UINT32_MASK = 0xFFFF_FFFF
_EXPONENT_MASK = 0x7F80_0000
_NOISE_BITS = 24


def compute_block_seed(*indices: int) -> int:
    return zlib.crc32(repr(indices).encode())


def round_stochastically(
    values: Tensor, dtype: torch.dtype, block_seed: Tensor, step: Tensor, name: str
) -> Tensor:
    """Casts a batch of blocks. A 16-bit result is unbiased, so that small increments accumulate.

    `name` makes the noise of one tensor independent of the others'. Changing it changes a resumed run.
    """
    if dtype.itemsize > 2 or values.dtype == dtype:
        return values.to(dtype)
    seed = _hash(block_seed ^ _hash(step & _UINT32_MASK) ^ zlib.crc32(name.encode()))
    values = values.float()
    info = torch.finfo(dtype)
    binade = (values.view(torch.int32) & _EXPONENT_MASK).view(torch.float32)
    # The spacing must be a normal float32, since GPU kernels flush subnormals to zero.
    spacing = (binade.clamp(min=info.tiny) * info.eps).clamp(min=torch.finfo(torch.float32).tiny)
    multiple = values / spacing
    floor = multiple.floor()
    rounded = torch.where(_draw_uniform(values, seed) < multiple - floor, floor + 1, floor) * spacing
    return torch.where(values.abs() <= info.max, rounded, values).to(dtype)


def _draw_uniform(like: Tensor, seed: Tensor) -> Tensor:
    _, row_count, column_count = like.shape
    element_index = torch.arange(row_count * column_count, device=like.device).view(row_count, column_count)
    bits = _hash((element_index + seed) & _UINT32_MASK) >> (32 - _NOISE_BITS)
    return bits.to(torch.int32).float() * 2.0**-_NOISE_BITS


def _hash(value: Tensor) -> Tensor:
    """A multiply-xorshift hash of 32-bit values, held in int64 so that no multiplication overflows."""
    for multiplier in (0x21F0_AAAD, 0x735A_2D97):
        value = ((value ^ (value >> 15)) * multiplier) & _UINT32_MASK
    return value
