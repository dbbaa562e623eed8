"""The Triton kernel that computes the lower triangle of a `baddbmm` and symmetrizes the result."""

import torch
import triton
import triton.language as tl
from torch import Tensor

LARGE_CONFIG = {"BLOCK_SIZE": 128, "BLOCK_K": 64, "num_warps": 8, "num_stages": 3}
SMALL_CONFIG = {"BLOCK_SIZE": 64, "BLOCK_K": 64, "num_warps": 4, "num_stages": 3}
_MAX_N_FOR_SMALL_CONFIG = 256


@triton.jit(do_not_specialize=["beta", "alpha"])
def triangle_kernel(
    left: tl.tensor,
    right: tl.tensor,
    addend: tl.tensor,
    result: tl.tensor,
    N: int,
    K: int,
    left_stride_b: int,
    left_stride_n: int,
    left_stride_k: int,
    right_stride_b: int,
    right_stride_k: int,
    right_stride_n: int,
    beta: float | tl.tensor,
    alpha: float | tl.tensor,
    PER_MATRIX_COEFFICIENTS: tl.constexpr,
    INDEX_DTYPE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    # Each program computes one tile. Consecutive programs share a matrix, which then stays in the cache.
    tiles_per_dim = tl.cdiv(N, BLOCK_SIZE)
    tile_count = tiles_per_dim * (tiles_per_dim + 1) // 2
    batch = (tl.program_id(0) // tile_count).to(tl.int64)
    tile = tl.program_id(0) % tile_count
    # Inverts the triangular number at `tile + 1/2`, so that an inexact square root gives the correct row.
    tile_row = ((tl.sqrt((8 * tile + 5).to(tl.float32)) - 1) / 2).to(tl.int32)
    tile_column = tile - tile_row * (tile_row + 1) // 2

    rows = (tile_row * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)).to(INDEX_DTYPE)[:, None]
    columns = (tile_column * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)).to(INDEX_DTYPE)[None, :]
    k_offsets = tl.arange(0, BLOCK_K).to(INDEX_DTYPE)
    left_pointers = left + batch * left_stride_b + rows * left_stride_n + k_offsets[None, :] * left_stride_k
    right_pointers = (
        right + batch * right_stride_b + k_offsets[:, None] * right_stride_k + columns * right_stride_n
    )
    accumulator = tl.zeros((BLOCK_SIZE, BLOCK_SIZE), tl.float32)
    for k in range(0, K, BLOCK_K):
        left_tile = tl.load(left_pointers, (rows < N) & (k_offsets[None, :] < K - k), 0.0)
        right_tile = tl.load(right_pointers, (k_offsets[:, None] < K - k) & (columns < N), 0.0)
        accumulator = tl.dot(left_tile, right_tile, accumulator)
        left_pointers += tl.cast(left_stride_k, INDEX_DTYPE) * BLOCK_K
        right_pointers += tl.cast(right_stride_k, INDEX_DTYPE) * BLOCK_K

    offset, mask = batch * N * N, (rows < N) & (columns < N)
    if PER_MATRIX_COEFFICIENTS:
        beta, alpha = tl.load(beta + batch), tl.load(alpha + batch)
    accumulator *= alpha
    if addend is not None:
        accumulator += beta * tl.load(addend + offset + rows * N + columns, mask, 0.0).to(tl.float32)
    values = accumulator.to(result.dtype.element_ty)
    if tile_row == tile_column:
        tl.store(result + offset + rows * N + columns, tl.where(rows >= columns, values, values.T), mask)
    else:
        tl.store(result + offset + rows * N + columns, values, mask)
        tl.store(result + offset + columns.T * N + rows.T, values.T, mask.T)


def select_index_dtype(*tensors: Tensor) -> tl.dtype:
    """Returns int32, which is faster, if it holds every offset within a matrix, masked ones included."""
    block_size = LARGE_CONFIG["BLOCK_SIZE"]
    max_offset = max(
        (tensor.shape[1] + block_size) * tensor.stride(1) + (tensor.shape[2] + block_size) * tensor.stride(2)
        for tensor in tensors
    )
    return tl.int32 if max_offset <= torch.iinfo(torch.int32).max else tl.int64


def launch_kernel(
    addend: Tensor | None,
    left: Tensor,
    right: Tensor,
    beta: float | Tensor,
    alpha: float | Tensor,
    result: Tensor,
) -> Tensor:
    """Writes `beta * addend + alpha * left @ right` to `result`, and returns `result`.

    `result` must be contiguous, and may be `addend`. As tensors, `beta` and `alpha` have one element for
    each matrix.
    """
    batch_size, n, k = left.shape
    config = SMALL_CONFIG if n <= _MAX_N_FOR_SMALL_CONFIG else LARGE_CONFIG
    tiles_per_dim = triton.cdiv(n, config["BLOCK_SIZE"])
    with torch.cuda.device_of(left):
        triangle_kernel[(batch_size * tiles_per_dim * (tiles_per_dim + 1) // 2,)](
            left,
            right,
            None if addend is None else addend.contiguous(),
            result,
            n,
            k,
            *left.stride(),
            *right.stride(),
            beta,
            alpha,
            isinstance(beta, Tensor),
            select_index_dtype(left, right, result),
            enable_fp_fusion=True,  # the default depends on Triton's version
            **config,
        )
    return result
