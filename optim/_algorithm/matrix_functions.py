"""Batched matrix functions with a fixed amount of work and no host sync."""

from typing import Any

import torch
from torch import Tensor

from inductor_ext import symmetric_baddbmm
from optim._algorithm.scaled_tensor import MATRIX_DIMS, compute_frobenius_norm

# An iteration for a smaller bound would map the largest eigenvalues close to zero, where rounding hurts.
_MIN_LOWER_BOUND = 0.02
# Rounding can push an eigenvalue this far above 1.
_UPPER_MARGIN = 0.01


def identity_like(matrices: Tensor) -> Tensor:
    return torch.eye(matrices.shape[-1], dtype=matrices.dtype, device=matrices.device)


def get_diagonal(matrices: Tensor) -> Tensor:
    """The diagonals as rows. Inductor warns of a deprecation when it compiles `Tensor.diagonal`."""
    return matrices.flatten(1)[:, None, :: matrices.shape[-1] + 1]


def compute_root_coefficients(degree: int, lower_bound: float, tolerance: float) -> list[tuple[float, float]]:
    """Returns one `(a, b)` per iteration.

    The maps `x (a - b x)^degree` take [lower_bound, 1] to within `tolerance` of 1. Each has the maximum 1,
    and equal values at both ends of the current interval.
    """
    coefficients: list[tuple[float, float]] = []
    while not coefficients or 1 - lower_bound > tolerance:
        low, high = (
            max(lower_bound, _MIN_LOWER_BOUND),
            1 + min(_UPPER_MARGIN, max(1 - lower_bound, tolerance)),
        )
        low_root, high_root = low ** (1 / degree), high ** (1 / degree)
        zero = (high * high_root - low * low_root) / (high_root - low_root)
        argmax = zero / (degree + 1)
        b = argmax ** (-1 / degree) / (zero - argmax)
        coefficients.append((b * zero, b))
        lower_bound *= (b * (zero - lower_bound)) ** degree
    return coefficients


def compute_inverse_root(
    matrices: Tensor,
    degree: int,
    lower_bound: float,
    tolerance: float,
    dtype: torch.dtype,
    use_triangle: bool,
) -> tuple[Tensor, Tensor]:
    """Returns `X = matrices^(-1 / degree)` for eigenvalues in [lower_bound, 1], and its residual.

    This is the coupled Newton iteration (Higham, Functions of Matrices, 2008) with other coefficients:
    `T = a I - b M`, `X = T X`, `M = T^degree M`, until M is the identity. Each multiplication by T is one
    `baddbmm` in `dtype`, so T is neither stored nor rounded. `use_triangle` lets the matmuls compute one
    triangle, which about doubles the rounding error.
    """
    baddbmm: Any = symmetric_baddbmm if use_triangle else torch.baddbmm

    def update_remainder(remainder: Tensor, a: float, b: float) -> Tensor:
        # Alternating the sides keeps M positive definite. A CPU is slow with a transpose on the left.
        result = remainder
        for index in range(degree):
            operands = (result, remainder.mT) if index % 2 else (remainder, result)
            result = baddbmm(result, *operands, beta=a, alpha=-b)
        return result

    coefficients = compute_root_coefficients(degree, lower_bound, tolerance)
    identity, (a, b) = identity_like(matrices), coefficients[0]
    root, remainder = (a * identity - b * matrices).to(dtype), update_remainder(matrices.to(dtype), a, b)
    for a, b in coefficients[1:]:
        root, remainder = baddbmm(root, remainder, root, beta=a, alpha=-b), update_remainder(remainder, a, b)
    # The eigenvalues of M end in [lower_bound, 1], so the result is centered on the midpoint.
    for a, b in coefficients:
        lower_bound *= (a - b * lower_bound) ** degree
    midpoint = (1 + lower_bound) / 2
    residual = compute_frobenius_norm(remainder.to(matrices.dtype) / midpoint - identity)
    return root.to(matrices.dtype) * midpoint ** (-1 / degree), residual


def compute_cholesky_qr(columns: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the Q of a QR decomposition in float64, and for which blocks it is valid."""
    columns = columns.double()
    columns = columns * columns.square().sum(-2, keepdim=True).rsqrt()
    lower, info = torch.linalg.cholesky_ex(columns.mT @ columns)
    basis = torch.linalg.solve_triangular(lower.mT, columns, upper=True, left=False)
    norm_error = (basis.square().sum(-2, keepdim=True) - 1).abs().amax(MATRIX_DIMS, keepdim=True)
    return basis, (info == 0).view_as(norm_error) & (norm_error < 1e-3)


def orthogonalize(matrices: Tensor, iteration_count: int, coefficients: tuple[float, float, float]) -> Tensor:
    """Newton-Schulz iterations, which move singular values in (0, 1] towards 1. Fastest for wide matrices."""
    a, b, c = coefficients
    for _ in range(iteration_count):
        gram = matrices @ matrices.mT
        polynomial = symmetric_baddbmm(gram, gram, gram.mT, beta=b, alpha=c)
        matrices = torch.baddbmm(matrices, polynomial, matrices, beta=a)
    return matrices
