"""An unrolled Cholesky factorization whose `info` and failed factors are those of the device's library."""

import functools
import math
from typing import NamedTuple

import torch
from torch import fx

from inductor_ext import _compat
from inductor_ext._fx.graph import Builder, get_fake_tensor

aten = torch.ops.aten

# The entries of a lower triangle, by row and column.
type Entries = dict[tuple[int, int], fx.Node]


class _PivotHandling(NamedTuple):
    """How a library treats non-finite pivots. The defaults are reference LAPACK's."""

    rejects_nan: bool = True
    infinity_gives_nan: bool = False  # in the column below the pivot, where the reference gives 0


@functools.cache
def _probe_pivot_handling(size: int, dtype: torch.dtype, device: torch.device, upper: bool) -> _PivotHandling:
    """Calls the library. The result depends on all arguments: MKL's float32 and float64 differ."""
    if device.type == "cuda" and not torch.cuda.is_available():  # fake tensors on a machine without a GPU
        return _PivotHandling()
    with _compat.use_real_tensors():
        matrices = torch.eye(size, dtype=dtype, device=device).repeat(2, 1, 1)
        matrices[0, 0, 0], matrices[1, 0, 0] = math.nan, math.inf
        factors, info = torch.linalg.cholesky_ex(matrices, upper=upper)
        return _PivotHandling(bool(info[0]), bool(factors[1].isnan().any()))


def build_cholesky(build: Builder, matrix: Entries, size: int, upper: bool) -> tuple[Entries, fx.Node]:
    """Returns the entries of the lower factor, and `info`: the 1-based index of the first rejected pivot.

    As in LAPACK, a rejected pivot is returned without its square root, and all later entries are `matrix`'s.
    """
    like = get_fake_tensor(matrix[0, 0])
    handling = _probe_pivot_handling(size, like.dtype, like.device, upper)
    select = functools.partial(build, aten.where.self)
    build_constant = functools.partial(build.scalar_tensor, device=like.device)

    def build_schur_entry(row: int, column: int) -> fx.Node:
        value = matrix[row, column]
        for k in range(column):
            value = build(aten.sub.Tensor, value, build(aten.mul.Tensor, factor[row, k], factor[column, k]))
        return value

    factor: Entries = {}
    result: Entries = {}
    info = build_constant(0, torch.int32)
    for column in range(size):
        pivot = build_schur_entry(column, column)
        is_accepted = (
            build(aten.gt.Scalar, pivot, 0)
            if handling.rejects_nan
            else build(aten.logical_not.default, build(aten.le.Scalar, pivot, 0))
        )
        was_valid = build(aten.eq.Scalar, info, 0)
        is_valid = build(aten.logical_and.default, was_valid, is_accepted)
        info = select(was_valid, select(is_accepted, info, build_constant(column + 1, torch.int32)), info)
        divisor = root = build(aten.sqrt.default, pivot)
        result[column, column] = select(is_valid, root, select(was_valid, pivot, matrix[column, column]))
        if handling.infinity_gives_nan:
            divisor = select(
                build(aten.eq.Scalar, pivot, math.inf), build_constant(math.nan, like.dtype), root
            )
        for row in range(column + 1, size):
            factor[row, column] = build(aten.div.Tensor, build_schur_entry(row, column), divisor)
            result[row, column] = select(is_valid, factor[row, column], matrix[row, column])
    return result, info
