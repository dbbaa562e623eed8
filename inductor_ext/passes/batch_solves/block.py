"""Splits large batched systems recursively, so that matmuls do most of the work."""

import math

import torch
from torch import fx

from inductor_ext._fx.graph import Builder, get_fake_tensor
from inductor_ext._fx.shapes import get_static_size
from inductor_ext.passes.batch_solves.solve import SolveNode, Substitution

aten = torch.ops.aten

_SPLIT_ALIGNMENT = 16


def rewrite(solve: SolveNode, leaf_size: int) -> None:
    """Replaces `solve` by matmuls, and by solves whose matrix size is at most `leaf_size`."""
    build = Builder(solve.node)
    solution = solve.rhs if solve.left else build.transpose(solve.rhs)
    for substitution in solve.substitutions:
        matrix = build.transpose(solve.matrix) if substitution.transposed else solve.matrix
        solution = _build_blocked_solve(build, matrix, solution, substitution, leaf_size)
    solve.replace_with(solution if solve.left else build.transpose(solution))


def _build_blocked_solve(
    build: Builder, matrix: fx.Node, rhs: fx.Node, substitution: Substitution, leaf_size: int
) -> fx.Node:
    """Solves `T11 X1 = B1` and then `T22 X2 = B2 - T21 X1`. For an upper triangle, block 1 is the last."""
    size, upper = get_static_size(get_fake_tensor(matrix).shape[-1]), substitution.upper
    assert size
    if size <= leaf_size:
        return build(
            aten.linalg_solve_triangular.default,
            matrix,
            rhs,
            upper=upper,
            unitriangular=substitution.unitriangular,
        )
    middle = math.ceil(size / 2 / _SPLIT_ALIGNMENT) * _SPLIT_ALIGNMENT
    first, second = ((middle, size), (0, middle)) if upper else ((0, middle), (middle, size))

    def slice_rows(node: fx.Node, rows: tuple[int, int]) -> fx.Node:
        return build(aten.slice.Tensor, node, -2, *rows)

    def slice_block(rows: tuple[int, int], columns: tuple[int, int]) -> fx.Node:
        return build(aten.slice.Tensor, slice_rows(matrix, rows), -1, *columns)

    x1 = _build_blocked_solve(
        build, slice_block(first, first), slice_rows(rhs, first), substitution, leaf_size
    )
    b2 = build(aten.baddbmm.default, slice_rows(rhs, second), slice_block(second, first), x1, alpha=-1)
    x2 = _build_blocked_solve(build, slice_block(second, second), b2, substitution, leaf_size)
    return build(aten.cat.default, [x2, x1] if upper else [x1, x2], 1)
