"""Builds the padded version of a matmul."""

from typing import Any

import torch
from torch import fx

from inductor_ext._fx.graph import Builder, get_fake_tensor
from inductor_ext._fx.matmul import MatmulNode
from inductor_ext.passes.pad_matmul.padded_graph import PaddedGraph
from inductor_ext.passes.pad_matmul.padding import Fill, MatmulPadding, Padding

aten = torch.ops.aten


def rewrite_matmul(padded_graph: PaddedGraph, matmul: MatmulNode, padding: MatmulPadding) -> None:
    """Adds the padded matmul to `padded_graph`, whose `finalize` replaces the original."""
    build, (m, k, n) = Builder(matmul.node), padding
    batch = (0,) * (get_fake_tensor(matmul.node).ndim - 2)
    row_dim, column_dim = len(batch), len(batch) + 1
    # Both operands need zeros along K, since an undefined element may be NaN and 0 * NaN is NaN.
    left = padded_graph.get_padded(build, matmul.left, (*batch, m, k), Fill(frozenset([column_dim])))
    right = padded_graph.get_padded(build, matmul.right, (*batch, k, n), Fill(frozenset([row_dim])))
    result_padding = (*batch, m, n)
    if matmul.is_scaled:
        result = _build_scaled_mm(padded_graph, build, matmul.node, left, right, result_padding)
    else:
        bias = matmul.bias and padded_graph.get_padded_operand(build, matmul.bias, result_padding)
        result = matmul.build_call(build, left, right, bias)
    padded_graph.add_node(matmul.node, result, result_padding)


def _build_scaled_mm(
    padded_graph: PaddedGraph, build: Builder, node: fx.Node, left: fx.Node, right: fx.Node, padding: Padding
) -> fx.Node:
    sizes = padded_graph.sizes
    # Rowwise scales and the bias broadcast against the result.
    arguments: Any = fx.map_arg(
        (node.args[2:], node.kwargs), lambda operand: padded_graph.get_padded_operand(build, operand, padding)
    )
    (left_scale, *other_args), kwargs = arguments
    if padding[0] and left_scale is not node.args[2]:
        # The kernel also checks the stride of the dimension of size 1, which Inductor would choose freely.
        vector = build(aten.reshape.default, left_scale, [-1])
        left_scale = build(
            aten.as_strided.default, vector, [sizes.materialize(get_fake_tensor(vector).numel()), 1], [1, 1]
        )
    transposed = build.make_row_major(build.transpose(right))
    n, k = sizes.materialize_shape(get_fake_tensor(transposed).shape)
    # Explicit strides, since torch 2.11 drops the transpose of a tensor that was viewed as another dtype.
    column_major = build(aten.as_strided.default, transposed, [k, n], [1, k])
    return build(
        aten._scaled_mm.default, build.make_row_major(left), column_major, left_scale, *other_args, **kwargs
    )
