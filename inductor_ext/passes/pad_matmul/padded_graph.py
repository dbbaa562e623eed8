"""Tracks the padded versions of a graph's tensors.

A padded node holds the original values at the start of each dimension. Its padding elements are undefined
and may be NaN, so a consumer that reduces over them requests a `Fill`. The original nodes stay in the graph
until `PaddedGraph.finalize`.
"""

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import fx

from inductor_ext._fx.effects import is_pure_pointwise
from inductor_ext._fx.graph import Builder, get_fake_tensor, replace_node
from inductor_ext._fx.shapes import get_dim_order
from inductor_ext._fx.size_nodes import SizeNodes
from inductor_ext.passes.pad_matmul import views
from inductor_ext.passes.pad_matmul.padding import (
    UNDEFINED_FILL,
    Fill,
    Padding,
    exclude_dims,
    get_operand_padding,
    get_padded_dims,
)

aten = torch.ops.aten

_MAX_RECOMPUTE_DEPTH = 8


def is_paddable_pointwise(node: fx.Node) -> bool:
    """Excludes integer results, since an integer division by a padding element could trap."""
    result = node.meta.get("val")
    return (
        isinstance(result, torch.Tensor)
        and (result.is_floating_point() or result.dtype == torch.bool)
        and is_pure_pointwise(node)
    )


class PaddedGraph:
    """Maps original nodes to padded ones. Unless it is named otherwise, a node argument is an original."""

    def __init__(self, graph: fx.Graph) -> None:
        self.graph = graph
        self.sizes = SizeNodes(graph)
        # The padding with which each node is computed.
        self._paddings: dict[fx.Node, Padding] = {}
        # The node that computes it so, and the known contents of its padding elements.
        self._padded_nodes: dict[fx.Node, tuple[fx.Node, Fill]] = {}
        # The versions that consumers have requested.
        self._cache: dict[tuple[fx.Node, Padding, Fill], fx.Node] = {}

    def get_padding(self, node: fx.Node) -> Padding:
        """Returns the padding with which `node` is computed, or () if there is none."""
        return self._paddings.get(node, ())

    def get_fill(self, node: fx.Node) -> Fill:
        return self._padded_nodes[node][1] if node in self._padded_nodes else UNDEFINED_FILL

    def add_node(
        self, node: fx.Node, padded_node: fx.Node, padding: Padding, fill: Fill = UNDEFINED_FILL
    ) -> None:
        """Records that `padded_node` computes `node` with `padding`."""
        self._padded_nodes[node] = padded_node, fill
        if any(padding):
            self._paddings[node] = padding

    def add_view(self, view: fx.Node) -> None:
        """Records the padding that `view` inherits. Its padded node is built only on request."""
        source_padding, dims = self.get_padding(views.get_source(view)), self._get_preserved_dims(view)
        padding = tuple(
            source_padding[dims[dim]] if source_padding and dim in dims else 0
            for dim in range(get_fake_tensor(view).ndim)
        )
        if any(padding):
            self._paddings[view] = padding

    def get_padded(
        self, build: Builder, node: fx.Node, padding: Padding, fill: Fill = UNDEFINED_FILL
    ) -> fx.Node:
        """Returns `node` with exactly `padding`. It is built once, so forward and backward share it."""
        if not any(padding):
            return node
        dims = fill.dims & get_padded_dims(padding)
        key = node, padding, Fill(dims, fill.value) if dims else UNDEFINED_FILL
        if key not in self._cache:
            self._cache[key] = self._build_padded(build, *key)
        return self._cache[key]

    def get_padded_operand(self, build: Builder, node: fx.Node, result_padding: Padding) -> fx.Node:
        """Returns `node` padded so that it broadcasts to a result with `result_padding`."""
        return self.get_padded(build, node, get_operand_padding(node, result_padding))

    def build_pointwise(self, build: Builder, node: fx.Node, padding: Padding) -> fx.Node:
        """Builds the pointwise operator of `node` on padded operands."""
        args, kwargs = fx.map_arg(
            (node.args, node.kwargs), lambda source: self.get_padded_operand(build, source, padding)
        )
        assert callable(node.target)
        return build(node.target, *args, **kwargs)

    def build_fill(self, build: Builder, padded_node: fx.Node, node: fx.Node, fill: Fill) -> fx.Node:
        """Overwrites the padding elements of `padded_node`. It uses `where`, since 0 * inf is NaN."""
        shape, device = get_fake_tensor(node).shape, get_fake_tensor(node).device
        for dim in sorted(fill.dims):
            padded_size = self.sizes.materialize(get_fake_tensor(padded_node).shape[dim])
            iota_options = {
                "start": 0,
                "step": 1,
                "requires_grad": False,
                "dtype": torch.int64,
                "device": device,
            }
            indices = build(torch.ops.prims.iota.default, padded_size, **iota_options)
            mask = build(aten.lt.Scalar, indices, self.sizes.materialize(shape[dim]))
            if trailing_dim_count := len(shape) - 1 - dim:
                mask = build(aten.reshape.default, mask, [padded_size, *[1] * trailing_dim_count])
            values, restore_dtype = _view_float8_as_bytes(build, padded_node)
            fill_value = build.scalar_tensor(fill.value, get_fake_tensor(values).dtype, device)
            padded_node = restore_dtype(build(aten.where.self, mask, values, fill_value))
        return padded_node

    def finalize(self) -> None:
        """Replaces each original node that still has users by a slice of its padded node.

        Views of an original are kept, so they have the same strides and aliasing as in eager mode.
        """
        for node in reversed(list(self.graph.nodes)):
            if node in self._padded_nodes and node.users:
                build, dims = Builder(node), get_padded_dims(self.get_padding(node))
                sliced = self._build_slice(build, self._padded_nodes[node][0], node, dims)
                replace_node(node, build.match_strides(sliced, get_fake_tensor(node)))
            elif not node.users and (node in self._padded_nodes or node in self._paddings):
                self.graph.erase_node(node)
        if self._padded_nodes:
            self.graph.eliminate_dead_code()

    def _build_padded(self, build: Builder, node: fx.Node, padding: Padding, fill: Fill) -> fx.Node:
        if node in self._padded_nodes:
            return self._change_padding(build, node, padding, fill)
        if self._can_recompute(node, get_padded_dims(padding), _MAX_RECOMPUTE_DEPTH):
            return self.build_fill(build, self._recompute_padded(build, node, padding), node, fill)
        if node.target in views.VIEWS and self._get_preserved_dims(node):
            return self._build_padded_view(build, node, padding, fill)
        # A padded copy has one value in all its padding elements, so all requests for that value share it.
        complete_fill = Fill(get_padded_dims(padding), fill.value)
        if fill != complete_fill:
            return self.get_padded(build, node, padding, complete_fill)
        return self._build_pad(build, node, node, padding, fill.value)

    def _change_padding(self, build: Builder, node: fx.Node, padding: Padding, fill: Fill) -> fx.Node:
        """Converts the padded node of `node` to another padding and fill."""
        padded_node, current_fill = self._padded_nodes[node]
        current = self.get_padding(node) or (0,) * len(padding)
        kept_dims = frozenset(dim for dim in get_padded_dims(current) if current[dim] == padding[dim])
        result = self._build_slice(build, padded_node, node, get_padded_dims(current) - kept_dims)
        filled_dims = current_fill.dims if current_fill.value == fill.value else frozenset()
        result = self.build_fill(build, result, node, Fill((fill.dims & kept_dims) - filled_dims, fill.value))
        return self._build_pad(build, result, node, exclude_dims(padding, kept_dims), fill.value)

    def _build_padded_view(self, build: Builder, view: fx.Node, padding: Padding, fill: Fill) -> fx.Node:
        """Pads the source along the dimensions that `view` preserves, and the result along the others."""
        dims = views.get_preserved_dims(view)
        result = view
        if any(source_padding := views.get_source_padding(view, padding)):
            source_fill = Fill(frozenset(dims[dim] for dim in fill.dims if dim in dims), fill.value)
            source = self.get_padded(build, views.get_source(view), source_padding, source_fill)
            inherited = tuple(multiple if dim in dims else 0 for dim, multiple in enumerate(padding))
            result = views.build_view(build, view, source, self._materialize_padded_shape(view, inherited))
        return self._build_pad(build, result, view, exclude_dims(padding, dims), fill.value)

    def _get_preserved_dims(self, view: fx.Node) -> dict[int, int]:
        return (
            views.get_preserved_dims(view) if self.sizes.can_materialize(*get_fake_tensor(view).shape) else {}
        )

    def _can_recompute(self, node: fx.Node, dims: frozenset[int], max_depth: int) -> bool:
        """Returns whether `node` reads no data along `dims`, and so can be computed at any size there.

        An example is the one-hot matrix in the gradient of cross-entropy.
        """
        if not dims:
            return True
        shape = get_fake_tensor(node).shape
        if not max_depth or node in self._padded_nodes or not self.sizes.can_materialize(*shape):
            return False
        if node.target in (aten.full.default, torch.ops.prims.iota.default):
            return True
        if node.target in views.VIEWS:
            preserved = views.get_preserved_dims(node)
            is_supported = node.target is aten.expand.default or dims <= preserved.keys()
            source_dims = frozenset(preserved[dim] for dim in dims if dim in preserved)
            return is_supported and self._can_recompute(views.get_source(node), source_dims, max_depth - 1)
        padding = tuple(int(dim in dims) for dim in range(len(shape)))
        return is_paddable_pointwise(node) and all(
            self._can_recompute(source, get_padded_dims(get_operand_padding(source, padding)), max_depth - 1)
            for source in node.all_input_nodes
        )

    def _recompute_padded(self, build: Builder, node: fx.Node, padding: Padding) -> fx.Node:
        if is_paddable_pointwise(node):
            return self.build_pointwise(build, node, padding)
        shape = self._materialize_padded_shape(node, padding)
        if node.target in views.VIEWS:
            source = self.get_padded(build, views.get_source(node), views.get_source_padding(node, padding))
            return views.build_view(build, node, source, shape)
        assert callable(node.target)
        size_argument = shape if node.target is aten.full.default else shape[0]
        return build(node.target, size_argument, *node.args[1:], **node.kwargs)

    def _materialize_padded_shape(self, node: fx.Node, padding: Padding) -> list[Any]:
        return list(map(self.sizes.materialize_padded_size, get_fake_tensor(node).shape, padding))

    def _build_slice(
        self, build: Builder, padded_node: fx.Node, node: fx.Node, dims: Collection[int]
    ) -> fx.Node:
        """Slices `padded_node` to the sizes of `node` along `dims`."""
        for dim in sorted(dims):
            size = self.sizes.materialize(get_fake_tensor(node).shape[dim])
            padded_node = build(aten.slice.Tensor, padded_node, dim, 0, size)
        return padded_node

    def _build_pad(
        self, build: Builder, source: fx.Node, node: fx.Node, padding: Padding, value: float
    ) -> fx.Node:
        """Pads `source`, which has the sizes of `node` along the padded dimensions.

        The copy keeps the stride order, so that it does not also transpose a column-major matrix.
        """
        if not any(padding):
            return source
        shape, order = get_fake_tensor(node).shape, get_dim_order(get_fake_tensor(source))
        amounts: list[Any] = []
        for dim in reversed(order):
            amounts += [0, self.sizes.materialize_pad_amount(shape[dim], padding[dim]) if padding[dim] else 0]
        values, restore_dtype = _view_float8_as_bytes(build, build.permute(source, order))
        return build.unpermute(
            restore_dtype(build(aten.constant_pad_nd.default, values, amounts, value)), order
        )


def _view_float8_as_bytes(build: Builder, node: fx.Node) -> tuple[fx.Node, Callable[[fx.Node], fx.Node]]:
    """Returns `node`, as uint8 if it is float8, and a function that restores the dtype.

    Inductor cannot compile `where` on float8 values, and a zero byte is also a float8 zero.
    """
    dtype = get_fake_tensor(node).dtype
    if not dtype.is_floating_point or dtype.itemsize > 1:
        return node, lambda result: result
    return build(aten.view.dtype, node, torch.uint8), lambda result: build(aten.view.dtype, result, dtype)
