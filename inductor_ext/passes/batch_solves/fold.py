"""Turns the systems that share a matrix into one system with more right-hand sides."""

import itertools
from collections.abc import Sequence

import torch

from inductor_ext._fx.graph import Builder, get_fake_tensor
from inductor_ext._fx.size_nodes import SizeNodes
from inductor_ext.passes.batch_solves.solve import SolveNode

aten = torch.ops.aten


def rewrite_batch(solve: SolveNode, sizes: SizeNodes) -> None:
    """Folds the batch dimensions along which the matrix of one call is shared."""
    build, shape, ndim = Builder(solve.node), solve.result.shape, solve.result.ndim
    shared_dims = solve.shared_dims
    batch_dims = [dim for dim in range(-ndim, -2) if dim not in shared_dims]
    batch_shape = sizes.materialize_shape(shape[dim] for dim in batch_dims)
    matrix_size = sizes.materialize(solve.matrix_size)

    matrix = solve.matrix
    for dim in shared_dims:
        if dim >= -get_fake_tensor(solve.matrix).ndim:
            matrix = build(aten.slice.Tensor, matrix, dim, 0, 1)
    matrix = build(aten.reshape.default, matrix, [*batch_shape, matrix_size, matrix_size])

    # Make each right-hand side contiguous, which is the layout that LAPACK and cuBLAS use.
    order = [dim % ndim for dim in (*batch_dims, *shared_dims, *((-1, -2) if solve.left else (-2, -1)))]
    rhs = build.permute(build(aten.expand.default, solve.rhs, sizes.materialize_shape(shape)), order)
    rhs_count = sizes.materialize(solve.items_per_matrix * solve.rhs_count)
    rhs = build(aten.reshape.default, rhs, [*batch_shape, rhs_count, matrix_size])
    if solve.left:
        solution = build.transpose(solve.build_call(build, matrix, build.transpose(rhs)))
    else:
        solution = solve.build_call(build, matrix, rhs)
    solution = build(aten.reshape.default, solution, sizes.materialize_shape(shape[dim] for dim in order))
    solve.replace_with(build.unpermute(solution, order))


def rewrite_calls(solves: Sequence[SolveNode], sizes: SizeNodes) -> None:
    """Concatenates the right-hand sides of independent calls. The graph must be sorted afterwards."""
    last = solves[-1]  # All operands exist by the last call.
    build, dim = Builder(last.node), -1 if last.left else -2
    rhs = build(aten.cat.default, [solve.rhs for solve in solves], get_fake_tensor(last.rhs).ndim + dim)
    solution = last.build_call(build, last.matrix, rhs)
    offsets = sizes.materialize_shape(itertools.accumulate((solve.rhs_count for solve in solves), initial=0))
    # Each result gets its own storage, since the caller may write to it. The clone fuses into any reader.
    parts = [
        build(aten.clone.default, build(aten.slice.Tensor, solution, dim, start, end))
        for start, end in itertools.pairwise(offsets)
    ]
    for solve, part in zip(solves, parts, strict=True):
        solve.replace_with(part)
