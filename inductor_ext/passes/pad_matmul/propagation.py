"""Propagates padding from one matmul to the next, through pointwise operators, views and reductions."""

import math
import operator
from collections.abc import Collection
from typing import Any

import torch
from torch import fx

from inductor_ext._fx.graph import Builder, get_arguments, get_fake_tensor, get_getitem_users
from inductor_ext._fx.shapes import Size
from inductor_ext.passes.pad_matmul import views
from inductor_ext.passes.pad_matmul.padded_graph import PaddedGraph, is_paddable_pointwise
from inductor_ext.passes.pad_matmul.padding import UNDEFINED_FILL, Fill, get_padded_dims

aten = torch.ops.aten

# The fill that leaves the result of each reduction unchanged.
_IDENTITY_ELEMENTS: dict[Any, float] = {
    aten.sum.dim_IntList: 0,
    aten.amax.default: -math.inf,
    aten.amin.default: math.inf,
}
_MOMENTS = (aten.mean.dim, aten.var.correction, aten.var_mean.correction)


def find_propagating_nodes(graph: fx.Graph, matmuls: Collection[fx.Node]) -> set[fx.Node]:
    """Returns the nodes through which padding can reach one of `matmuls`. Elsewhere it has no benefit."""
    nodes: set[fx.Node] = set()
    for node in reversed(graph.nodes):
        if any(user in nodes or user in matmuls for user in node.users) and _can_propagate(node):
            nodes.add(node)
    return nodes


def _can_propagate(node: fx.Node) -> bool:
    if node.target is operator.getitem:
        return node.all_input_nodes[0].target is aten.var_mean.correction
    if node.target in _IDENTITY_ELEMENTS or node.target in _MOMENTS:
        dtype = get_fake_tensor(node.all_input_nodes[0]).dtype
        return dtype.is_floating_point and dtype.itemsize > 1
    return node.target in views.VIEWS or is_paddable_pointwise(node)


def propagate_padding(padded_graph: PaddedGraph, node: fx.Node) -> None:
    """Adds a padded version of `node`, at least one of whose inputs is padded."""
    if node.target in views.VIEWS:
        padded_graph.add_view(node)
    elif is_paddable_pointwise(node):
        _propagate_pointwise(padded_graph, node)
    else:
        _propagate_reduction(padded_graph, node)


def _propagate_pointwise(padded_graph: PaddedGraph, node: fx.Node) -> None:
    ndim = get_fake_tensor(node).ndim
    input_paddings = map(padded_graph.get_padding, node.all_input_nodes)
    broadcast_paddings = [(0,) * (ndim - len(padding)) + padding for padding in input_paddings]
    padding = tuple(map(max, zip(*broadcast_paddings, strict=True)))
    build, source, dims = Builder(node), node.all_input_nodes[0], get_padded_dims(padding)
    # Softmax keeps the form exp(x - max(x)), which Inductor fuses, and needs only one fill with -inf at its
    # start. A padding element can then become NaN only in a row that is all NaN anyway.
    negative_infinity = Fill(dims, -math.inf)
    if len(dims) == 1 and _subtracts_own_maximum(node, dims):
        filled = padded_graph.get_padded(build, source, padding, negative_infinity)
        padded_graph.add_node(node, build(aten.sub.Tensor, filled, node.args[1]), padding, negative_infinity)
    else:
        has_zeros = node.target is aten.exp.default and padded_graph.get_fill(source) == negative_infinity
        fill = Fill(dims, 0) if has_zeros else UNDEFINED_FILL
        padded_graph.add_node(node, padded_graph.build_pointwise(build, node, padding), padding, fill)


def _subtracts_own_maximum(node: fx.Node, dims: frozenset[int]) -> bool:
    """Returns whether `node` is `x - x.amax(dims, keepdim=True)`."""
    if node.target is not aten.sub.Tensor or node.kwargs or not isinstance(node.args[1], fx.Node):
        return False
    maximum = node.args[1]
    return (
        maximum.target is aten.amax.default
        and maximum.args[0] is node.args[0]
        and _get_reduced_dims(maximum) == dims
        and get_arguments(maximum)["keepdim"]
    )


def _get_reduced_dims(node: fx.Node) -> frozenset[int]:
    ndim = get_fake_tensor(node.all_input_nodes[0]).ndim
    return frozenset(dim % ndim for dim in get_arguments(node)["dim"] or range(ndim))


def _get_correction(node: fx.Node) -> Any:
    correction = node.kwargs.get("correction")
    return 1 if correction is None else correction


def _propagate_reduction(padded_graph: PaddedGraph, node: fx.Node) -> None:
    build, source, dims = Builder(node), node.all_input_nodes[0], _get_reduced_dims(node)
    padding, keepdim = padded_graph.get_padding(source), get_arguments(node)["keepdim"]
    count = math.prod(get_fake_tensor(source).shape[dim] for dim in dims)
    returns_tuple = node.target is aten.var_mean.correction
    if node.target in _IDENTITY_ELEMENTS or not dims & get_padded_dims(padding):
        assert callable(node.target)
        fill = Fill(dims, _IDENTITY_ELEMENTS.get(node.target, 0))
        filled = padded_graph.get_padded(build, source, padding, fill)
        reduced = build(node.target, filled, *node.args[1:], **node.kwargs)
        results = (
            [build(operator.getitem, reduced, index) for index in (0, 1)] if returns_tuple else [reduced]
        )
    elif padded_graph.sizes.can_materialize(count) and _get_correction(node) in (0, 1):
        results = _build_moments(padded_graph, build, node, count)
        if not keepdim:
            results = [build(aten.squeeze.dims, result, sorted(dims)) for result in results]
    else:
        return
    result_padding = tuple(
        0 if dim in dims else multiple for dim, multiple in enumerate(padding) if keepdim or dim not in dims
    )
    for original, index in get_getitem_users(node) if returns_tuple else [(node, 0)]:
        result = build.cast(results[index], get_fake_tensor(original).dtype)
        padded_graph.add_node(original, result, result_padding)


def _build_moments(padded_graph: PaddedGraph, build: Builder, node: fx.Node, count: Size) -> list[fx.Node]:
    """Returns [mean] or [variance, mean] of the `count` original elements, keeping the reduced dimensions."""
    source, dims, sizes = node.all_input_nodes[0], _get_reduced_dims(node), padded_graph.sizes
    padding = padded_graph.get_padding(source)
    dtype: Any = node.kwargs.get("dtype") or get_fake_tensor(source).dtype

    def divide_sum(terms: fx.Node, divisor: Size) -> fx.Node:
        total = build(aten.sum.dim_IntList, terms, sorted(dims), True)
        return build(aten.div.Tensor, total, sizes.materialize(divisor))

    values = padded_graph.get_padded(build, source, padding, Fill(dims))
    values = build.cast(values, torch.promote_types(dtype, torch.float32))
    mean = divide_sum(values, count)
    if node.target is aten.mean.dim:
        return [mean]
    deviations = build(aten.sub.Tensor, values, mean)
    deviations = padded_graph.build_fill(build, deviations, source, Fill(dims & get_padded_dims(padding)))
    variance = divide_sum(build(aten.mul.Tensor, deviations, deviations), count - int(_get_correction(node)))
    return [variance, mean]
