"""Whether computing one triangle is faster than the library's full matmul."""

import sys

from torch import Tensor

from inductor_ext._fx.shapes import get_size_hint, get_static_size
from inductor_ext._ops import row_panels

# With four tiles in each dimension, the kernel skips 6 of 16.
_CUDA_MIN_N = 512
# With a smaller result, the triangle has too few tiles to occupy all multiprocessors.
_CUDA_MIN_NUMEL = 2**22


def get_skip_reason(left: Tensor, result: Tensor) -> str | None:
    n, k = map(get_static_size, left.shape[-2:])
    if left.is_cuda:
        is_profitable = (n or 0) >= _CUDA_MIN_N and (get_size_hint(result.numel()) or 0) >= _CUDA_MIN_NUMEL
    else:
        # A symbolic size counts as large here. The operator checks it again on each call.
        is_profitable = row_panels.is_profitable(n or sys.maxsize, k or sys.maxsize)
    return None if is_profitable else "too small to gain from computing one triangle"
