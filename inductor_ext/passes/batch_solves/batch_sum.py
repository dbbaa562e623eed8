"""Computes the gradient of a shared matrix with one matmul, where autograd has one for each batch item.

Autograd multiplies each item's solution by its gradient, masks the result and sums over the batch. All of
that is linear, so the sum can move back to the matmul and become part of its contraction.

Moving the sum through an addition or another matmul makes large sums cancel, where eager cancels within each
item. Such a sum is computed in float64, or is not moved if its operands are float64 already.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import fx

from inductor_ext._fx.graph import (
    RESHAPES,
    Builder,
    find_call_nodes,
    get_fake_tensor,
    is_batch_reshape,
    replace_node,
    strip_transposes,
)
from inductor_ext._fx.matmul import MatmulNode
from inductor_ext._fx.shapes import Size, get_static_size, is_same_shape, statically_known_true
from inductor_ext._fx.size_nodes import SizeNodes
from inductor_ext._ops.devices import has_full_precision_matmul
from inductor_ext.passes.batch_solves import heuristics
from inductor_ext.passes.batch_solves.deduplicate import (
    build_broadcast_source,
    has_same_shape_and_dtype,
    is_shared_mask,
)

aten = torch.ops.aten

_LINEAR_OPERATORS = (aten.neg.default, aten._conj.default, aten.add.Tensor, aten.sub.Tensor)


class BatchSum(NamedTuple):
    """`node` is the sum of `terms` over the batch dimensions `dims`."""

    node: fx.Node
    terms: fx.Node
    dims: list[int]


class _NotMovableError(Exception):
    pass


def find_batch_sums(graph: fx.Graph) -> list[BatchSum]:
    return [*_find_reductions(graph), *_find_unrolled_sums(graph)]


def build_moved_sum(total: BatchSum, sizes: SizeNodes) -> fx.Node | None:
    """Builds `total` with the sum inside a matmul, in float64 if necessary. Returns None if it cannot.

    Legality depends on every node between the sum and the matmul, so it is checked while building. A failed
    attempt leaves dead nodes.
    """
    dtype = get_fake_tensor(total.node).dtype
    for use_float64 in (False,) if dtype.to_real() == torch.float64 else (False, True):
        build = Builder(total.node)
        with contextlib.suppress(_NotMovableError):
            return build.cast(_SumBuilder(build, total, sizes, use_float64).build_sum(total.terms), dtype)
    return None


def rewrite(total: BatchSum, moved_sum: fx.Node, sizes: SizeNodes) -> None:
    build, like = Builder(total.node), get_fake_tensor(total.node)
    result = build(aten.reshape.default, moved_sum, sizes.materialize_shape(like.shape))
    replace_node(total.node, build.match_strides(result, like))


def _find_reductions(graph: fx.Graph) -> Iterator[BatchSum]:
    for node in find_call_nodes(graph, [aten.sum.dim_IntList]):
        args: Any = node.args
        terms, dims = args[:2]
        ndim = get_fake_tensor(terms).ndim
        if ndim > 2 and dims and get_fake_tensor(node).dtype == get_fake_tensor(terms).dtype:
            dims = sorted(dim % ndim for dim in dims)
            if dims[-1] < ndim - 2:
                yield BatchSum(node, terms, dims)


def _find_unrolled_sums(graph: fx.Graph) -> Iterator[BatchSum]:
    """Finds `x[0] + x[1] + ...`, which is the gradient of `torch.stack([matrix] * count)`."""
    partial_sums: dict[Any, tuple[Any, list[Any]]] = {}  # node -> (x, the indices that it adds)
    for node in graph.nodes:
        if node.target is aten.select.int and node.args[1] == 0 and get_fake_tensor(node).ndim >= 2:
            partial_sums[node] = node.args[0], [node.args[2]]
        elif (
            node.target is aten.add.Tensor
            and not node.kwargs
            and all(arg in partial_sums for arg in node.args)
        ):
            (terms, left_indices), (other_terms, right_indices) = (partial_sums[arg] for arg in node.args)
            if terms is other_terms:
                indices = left_indices + right_indices
                partial_sums[node] = terms, indices
                count = get_static_size(get_fake_tensor(terms).shape[0])
                if len(indices) == count and set(indices) == set(range(count)):
                    yield BatchSum(node, terms, [0])


class _SumBuilder:
    """Moves one sum towards the inputs. Every node that it visits holds the same batch of matrices."""

    def __init__(self, build: Builder, total: BatchSum, sizes: SizeNodes, use_float64: bool) -> None:
        self._build, self._sizes, self._use_float64 = build, sizes, use_float64
        self._batch_shape = get_fake_tensor(total.terms).shape[:-2]
        self._summed_dims = total.dims
        self._kept_dims = [dim for dim in range(len(self._batch_shape)) if dim not in total.dims]
        self.build_sum: Callable[[fx.Node], fx.Node] = functools.cache(self._build_sum)

    def _build_sum(self, node: fx.Node) -> fx.Node:
        """Builds the batch sum of `node`, with the kept batch dimensions flattened into one."""
        build = self._build
        args: Any = node.args
        source, is_transposed = strip_transposes(node)
        if source is not node:
            return build.transpose(self.build_sum(source)) if is_transposed else self.build_sum(source)
        if is_batch_reshape(node):
            return self.build_sum(args[0])
        if node.target in _LINEAR_OPERATORS and all(has_same_shape_and_dtype(arg, node) for arg in args):
            if len(args) > 1 and not self._use_float64:
                raise _NotMovableError
            return build(node.target, *map(self.build_sum, args), **node.kwargs)
        if is_shared_mask(node):
            return build(aten.where.self, args[0], self.build_sum(args[1]), args[2])
        if operands := _match_flattened_matmul(node):
            return self._build_float64_bmm(
                self.build_sum(operands[0]), self._expand_to_kept_dims(operands[1])
            )
        if node.target is not aten.bmm.default and not _is_outer_product(node):
            raise _NotMovableError
        if shared := self._build_shared_matrix(args[1]):
            return self._build_float64_bmm(self.build_sum(args[0]), shared)
        if shared := self._build_shared_matrix(args[0]):
            return self._build_float64_bmm(shared, self.build_sum(args[1]))
        return self._build_contraction(node, args[0], args[1])

    def _build_contraction(self, node: fx.Node, left: fx.Node, right: fx.Node) -> fx.Node:
        """Builds `sum_i left_i @ right_i` as one matmul, by concatenating the items along K."""
        k = get_fake_tensor(left).shape[-1]
        left, right = self._concatenate_rows(self._build.transpose(left)), self._concatenate_rows(right)
        if self._use_float64:
            if not heuristics.should_sum_in_float64(k):
                raise _NotMovableError
            left, right = self._promote_to_float64(left), self._promote_to_float64(right)
        elif node.target is not aten.bmm.default and not has_full_precision_matmul(get_fake_tensor(node)):
            raise _NotMovableError  # An elementwise multiplication would become a TF32 or bf16 matmul.
        return self._build(aten.bmm.default, self._build.transpose(left), right)

    def _build_float64_bmm(self, left: fx.Node, right: fx.Node) -> fx.Node:
        if not self._use_float64:
            raise _NotMovableError
        return self._build(aten.bmm.default, self._promote_to_float64(left), self._promote_to_float64(right))

    def _promote_to_float64(self, node: fx.Node) -> fx.Node:
        return self._build.cast(node, torch.promote_types(get_fake_tensor(node).dtype, torch.float64))

    def _build_reshape(self, node: fx.Node, *shape: Size) -> fx.Node:
        return self._build(aten.reshape.default, node, self._sizes.materialize_shape(shape))

    def _count_items(self, dims: list[int]) -> Size:
        return math.prod(self._batch_shape[dim] for dim in dims)

    def _concatenate_rows(self, node: fx.Node) -> fx.Node:
        """Concatenates the summed items along their rows."""
        ndim, (row_count, column_count) = len(self._batch_shape), get_fake_tensor(node).shape[-2:]
        if not self._sizes.can_materialize(row_count):
            raise _NotMovableError
        items = self._build_reshape(node, *self._batch_shape, row_count, column_count)
        items = self._build.permute(items, [*self._kept_dims, *self._summed_dims, ndim, ndim + 1])
        kept_count, summed_count = self._count_items(self._kept_dims), self._count_items(self._summed_dims)
        return self._build_reshape(items, kept_count, summed_count * row_count, column_count)

    def _build_shared_matrix(self, node: fx.Node) -> fx.Node | None:
        """Returns one matrix for each kept item, if `node` is constant along the summed dimensions."""
        while is_batch_reshape(node):
            node = node.all_input_nodes[0]
        if not is_same_shape(get_fake_tensor(node).shape[:-2], self._batch_shape):
            return None
        source, ndim = build_broadcast_source(self._build, node, self._sizes), len(self._batch_shape)
        source_batch_shape = (*[1] * ndim, *get_fake_tensor(source).shape[:-2])[-ndim:]
        if not all(statically_known_true(source_batch_shape[dim] == 1) for dim in self._summed_dims):
            return None
        return self._expand_to_kept_dims(source)

    def _expand_to_kept_dims(self, node: fx.Node) -> fx.Node:
        matrix_shape = get_fake_tensor(node).shape[-2:]
        batch_shape = [1 if dim in self._summed_dims else size for dim, size in enumerate(self._batch_shape)]
        node = self._build(
            aten.expand.default, node, self._sizes.materialize_shape((*batch_shape, *matrix_shape))
        )
        return self._build_reshape(node, self._count_items(self._kept_dims), *matrix_shape)


def _match_flattened_matmul(node: fx.Node) -> tuple[fx.Node, fx.Node] | None:
    """Returns the operands of `batch @ matrix`, which `torch.matmul` flattens into one `mm`."""
    if node.target not in RESHAPES or (mm := node.all_input_nodes[0]).target is not aten.mm.default:
        return None
    matmul = MatmulNode(mm, has_bias=False)
    if matmul.left.target not in RESHAPES:
        return None
    batch, shape = matmul.left.all_input_nodes[0], get_fake_tensor(node).shape
    is_match = is_same_shape(get_fake_tensor(batch).shape[:-1], shape[:-1]) and statically_known_true(
        shape[-1] == matmul.sizes[2]
    )
    return (batch, matmul.right) if is_match else None


def _is_outer_product(node: fx.Node) -> bool:
    """Returns whether `node` is the `mul` into which Inductor decomposes a `bmm` with K = 1."""
    if node.target is not aten.mul.Tensor or len(node.all_input_nodes) != 2:
        return False
    result, operands = get_fake_tensor(node), [source.meta["val"] for source in node.all_input_nodes]
    *batch_shape, m, n = result.shape
    return all(
        isinstance(operand, torch.Tensor)
        and operand.dtype == result.dtype
        and is_same_shape(operand.shape, (*batch_shape, *matrix_shape))
        for operand, matrix_shape in zip(operands, ((m, 1), (1, n)), strict=True)
    )
