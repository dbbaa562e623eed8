"""Batched matmuls with a symmetric result, of which only one triangle needs to be computed.

`triangle_kernel` is imported where it is used, since Triton is slow to import.
"""

from typing import Any

import torch
from torch import Tensor

from inductor_ext._ops import row_panels
from inductor_ext._ops.library import define_operator

# Requirements of the Triton kernel. It uses vectorized loads if sizes are multiples of the alignment.
KERNEL_DTYPES = (torch.float16, torch.bfloat16)
KERNEL_MIN_CAPABILITY = (8, 0)
KERNEL_ALIGNMENT = 16


def symmetric_baddbmm(
    addend: Tensor, left: Tensor, right: Tensor, *, beta: float = 1, alpha: float = 1
) -> Tensor:
    """Returns `beta * addend + alpha * left @ right`, which the caller guarantees to be symmetric.

    Compiled with the option `"symmetric_products"`, it computes one triangle and copies it to the other.
    Otherwise it is `torch.baddbmm`. The result is not differentiable.

    Args:
        addend: Shape (b, n, n). It must be symmetric up to rounding.
        left: Shape (b, n, k).
        right: Shape (b, k, n). `left @ right` must be symmetric up to rounding.
        beta: The coefficient of `addend`.
        alpha: The coefficient of `left @ right`.
    """
    if not (
        left.ndim == 3 and left.shape == right.mT.shape and addend.shape == (*left.shape[:2], left.shape[1])
    ):
        shapes = ", ".join(str(tuple(tensor.shape)) for tensor in (addend, left, right))
        raise ValueError(
            f"symmetric_baddbmm needs shapes (b, n, n), (b, n, k) and (b, k, n), but got {shapes}"
        )
    return SYMMETRIC_BADDBMM(addend.detach(), left.detach(), right.detach(), float(beta), float(alpha))


def accumulate_gram_(total: Tensor, blocks: Tensor, *, beta: Tensor, alpha: Tensor) -> Tensor:
    """Sets `total` to `beta * total + alpha * blocks @ blocks.mT`, computed in `total`'s precision.

    It is meant for eager code, and is not differentiable. On CUDA, a contiguous float32 `total` with 16-bit
    `blocks` is updated by one kernel.

    Args:
        total: Shape (b, n, n). It must be symmetric.
        blocks: Shape (b, n, k).
        beta: The coefficient of each matrix of `total`, with shape (b, 1, 1).
        alpha: The coefficient of each Gram matrix, with shape (b, 1, 1).

    Returns:
        `total`.
    """
    if not (
        blocks.ndim == 3
        and total.shape == (*blocks.shape[:2], blocks.shape[1])
        and beta.shape == alpha.shape == (len(blocks), 1, 1)
    ):
        shapes = ", ".join(str(tuple(tensor.shape)) for tensor in (total, blocks, beta, alpha))
        raise ValueError(
            f"accumulate_gram_ needs shapes (b, n, n), (b, n, k) and twice (b, 1, 1), but got {shapes}"
        )
    with torch.no_grad():
        if _can_accumulate_with_kernel(total, blocks):
            from inductor_ext._ops import triangle_kernel

            if blocks.shape[1] % KERNEL_ALIGNMENT or blocks.shape[2] % KERNEL_ALIGNMENT:
                # Only the contiguous dimension must be aligned, and zeros along K do not change the sum.
                blocks = torch.nn.functional.pad(
                    blocks, (0, -blocks.shape[2] % KERNEL_ALIGNMENT)
                ).contiguous()
            torch.autograd.graph.increment_version(total)
            beta, alpha = (coefficient.to(total).contiguous() for coefficient in (beta, alpha))
            return triangle_kernel.launch_kernel(total, blocks, blocks.mT, beta, alpha, total)
        with torch.autocast(total.device.type, enabled=False):
            return total.mul_(beta).addcmul_(alpha, blocks.to(total.dtype) @ blocks.to(total.dtype).mT)


def _can_accumulate_with_kernel(total: Tensor, blocks: Tensor) -> bool:
    return (
        total.is_cuda
        and total.dtype == torch.float32
        and total.is_contiguous()
        and blocks.dtype in KERNEL_DTYPES
        and blocks.device == total.device
        and blocks.numel() > 0
        and torch.cuda.get_device_capability(total.device) >= KERNEL_MIN_CAPABILITY
    )


def _run_baddbmm(addend: Tensor, left: Tensor, right: Tensor, beta: float, alpha: float) -> Tensor:
    return torch.baddbmm(addend, left, right, beta=beta, alpha=alpha)


def _run_triangle_matmul(
    addend: Tensor | None, left: Tensor, right: Tensor, beta: float, alpha: float, dtype: torch.dtype
) -> Tensor:
    result = _allocate_result(addend, left, right, beta, alpha, dtype)
    if row_panels.is_supported(left):
        return row_panels.compute_baddbmm(addend, left, right, beta, alpha, result)
    from inductor_ext._ops import triangle_kernel

    return triangle_kernel.launch_kernel(addend if beta else None, left, right, beta, alpha, result)


def _allocate_result(
    addend: Any, left: Tensor, right: Any, beta: Any, alpha: Any, dtype: torch.dtype
) -> Tensor:
    return left.new_empty((*left.shape[:2], left.shape[1]), dtype=dtype)


# Marks a symmetric result in the graph. The `symmetric` pass lowers it to `TRIANGLE_MATMUL` or `baddbmm`.
SYMMETRIC_BADDBMM = define_operator(
    "symmetric_baddbmm(Tensor addend, Tensor left, Tensor right, float beta, float alpha) -> Tensor",
    _run_baddbmm,
)
# Computes the lower triangle and symmetrizes it.
TRIANGLE_MATMUL = define_operator(
    "triangle_product(Tensor? addend, Tensor left, Tensor right, float beta, float alpha, "
    "ScalarType dtype) -> Tensor",
    _run_triangle_matmul,
    _allocate_result,
)
