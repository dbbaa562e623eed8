"""Unrolls small systems into pointwise operators, which Inductor fuses with their neighbours."""

import functools

import torch
from torch import fx

from inductor_ext._fx.graph import Builder, get_arguments, get_fake_tensor, get_getitem_users, replace_node
from inductor_ext._fx.matmul import MatmulNode
from inductor_ext._fx.size_nodes import SizeNodes
from inductor_ext.passes.batch_solves.cholesky import build_cholesky
from inductor_ext.passes.batch_solves.solve import SolveNode, Substitution, get_matrix, get_matrix_size

aten = torch.ops.aten


def rewrite_solve(solve: SolveNode, sizes: SizeNodes, *, row_major: bool) -> None:
    """With `row_major`, the solution is row-major and may not have eager's strides."""
    build, dim = Builder(solve.node), -2 if solve.left else -1
    rows = [_build_slice(build, solve.rhs, dim, index) for index in range(int(solve.matrix_size))]
    for substitution in solve.substitutions:
        rows = _build_substitution(build, solve.matrix, substitution, rows)
    if row_major or not solve.left:
        solve.replace_with(_build_cat(build, rows, dim, solve.result, sizes), keep_strides=not row_major)
    else:
        # Build the transpose, since eager's solution is column-major.
        transposed = _build_cat(build, list(map(build.transpose, rows)), -1, solve.result.mT, sizes)
        solve.replace_with(build.transpose(transposed))


def rewrite_cholesky(node: fx.Node, sizes: SizeNodes) -> None:
    factor_like, info_like = node.meta["val"]
    build, size, upper = Builder(node), int(get_matrix_size(node)), get_arguments(node)["upper"]
    matrix = {
        (row, column): _build_entry(build, get_matrix(node), row, column, transposed=upper)
        for column in range(size)
        for row in range(column, size)
    }
    lower_factor, info = build_cholesky(build, matrix, size, upper)
    zero = build.scalar_tensor(0, factor_like.dtype, factor_like.device)
    # In column-major order, as in eager's result.
    entries = [
        lower_factor.get((column, row) if upper else (row, column), zero)
        for column in range(size)
        for row in range(size)
    ]
    flat_factor = _build_cat(build, entries, -1, get_fake_tensor(info), sizes)
    results = (
        build.transpose(build(aten.reshape.default, flat_factor, sizes.materialize_shape(factor_like.shape))),
        build(aten.reshape.default, info, sizes.materialize_shape(info_like.shape)),
    )
    for user, index in get_getitem_users(node):
        replace_node(user, build.match_strides(results[index], get_fake_tensor(user)))
    node.graph.erase_node(node)


def rewrite_matmul(node: fx.Node) -> None:
    """Replaces a `bmm` by a sum of outer products."""
    build, matmul = Builder(node), MatmulNode(node, has_bias=False)
    terms = [
        build(
            aten.mul.Tensor, _build_slice(build, matmul.left, -1, k), _build_slice(build, matmul.right, -2, k)
        )
        for k in range(int(matmul.sizes[1]))
    ]
    total = functools.reduce(functools.partial(build, aten.add.Tensor), terms)
    replace_node(node, build.match_strides(total, get_fake_tensor(node)))


def _build_substitution(
    build: Builder, matrix: fx.Node, substitution: Substitution, rhs_rows: list[fx.Node]
) -> list[fx.Node]:
    """Returns the rows of the solution. It reads only the entries of the triangle: others may be NaN."""
    build_entry = functools.partial(_build_entry, build, matrix, transposed=substitution.transposed)
    indices = range(len(rhs_rows))
    solution: dict[int, fx.Node] = {}
    for row in reversed(indices) if substitution.upper else indices:
        value = rhs_rows[row]
        for column, solved_row in solution.items():
            value = build(
                aten.sub.Tensor, value, build(aten.mul.Tensor, build_entry(row, column), solved_row)
            )
        solution[row] = (
            value if substitution.unitriangular else build(aten.div.Tensor, value, build_entry(row, row))
        )
    return [solution[row] for row in indices]


def _build_slice(build: Builder, node: fx.Node, dim: int, index: int) -> fx.Node:
    return build(aten.slice.Tensor, node, dim, index, index + 1)


def _build_entry(build: Builder, matrix: fx.Node, row: int, column: int, transposed: bool) -> fx.Node:
    row, column = (column, row) if transposed else (row, column)
    return _build_slice(build, _build_slice(build, matrix, -2, row), -1, column)


def _build_cat(
    build: Builder, slices: list[fx.Node], dim: int, like: torch.Tensor, sizes: SizeNodes
) -> fx.Node:
    """Concatenates `slices` along `dim`, after expanding their other dimensions to those of `like`."""
    shape = sizes.materialize_shape(like.shape)
    shape[dim] = 1
    return build(
        aten.cat.default, [build(aten.expand.default, node, shape) for node in slices], like.ndim + dim
    )
