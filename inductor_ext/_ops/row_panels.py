"""Computes a symmetric matmul on a CPU as row panels that end at the diagonal, and symmetrizes it."""

import itertools
import math

import torch
from torch import Tensor

# Four panels skip 6 of 16 tiles. With more, the smaller matmuls lose more time than is saved.
_PANEL_COUNT = 4
_PANEL_ALIGNMENT = 16
_MIN_N = 512
# Below this K, symmetrizing costs more than the skipped tiles save.
_MIN_K = 640


def is_supported(left: Tensor) -> bool:
    return left.is_cpu and left.dtype in (torch.float32, torch.float64)


def is_profitable(n: int, k: int) -> bool:
    return n >= _MIN_N and k >= _MIN_K


def compute_baddbmm(
    addend: Tensor | None, left: Tensor, right: Tensor, beta: float, alpha: float, result: Tensor
) -> Tensor:
    """Writes `beta * addend + alpha * left @ right` to `result`, and returns `result`."""
    _, n, k = left.shape
    if addend is None:
        addend, beta = result, 0
    if not is_profitable(n, k):  # With symbolic sizes, the pass could not decide this at compile time.
        return torch.baddbmm(addend, left, right, beta=beta, alpha=alpha, out=result)
    panel_rows = math.ceil(n / _PANEL_COUNT / _PANEL_ALIGNMENT) * _PANEL_ALIGNMENT
    # One matrix at a time, since a batched matmul would copy a strided result.
    for c, a, b, out in zip(addend, left, right, result, strict=True):
        for start, end in itertools.pairwise([*range(0, n, panel_rows), n]):
            panel = slice(start, end), slice(end)
            torch.addmm(c[panel], a[start:end], b[:, :end], beta=beta, alpha=alpha, out=out[panel])
            out[:start, start:end] = out[start:end, :start].T
    return result
