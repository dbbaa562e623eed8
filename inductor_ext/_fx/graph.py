"""Finds, adds and replaces the nodes of an ATen graph."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import fx
from torch.fx.operator_schemas import normalize_function

from inductor_ext import _compat
from inductor_ext._fx.provenance import get_provenance_meta
from inductor_ext._fx.shapes import (
    get_dim_order,
    invert_permutation,
    is_row_major,
    is_same_shape,
    statically_known_true,
)

aten = torch.ops.aten

RESHAPES = (aten.view.default, aten.reshape.default, aten._unsafe_view.default)


def get_fake_tensor(node: fx.Node) -> torch.Tensor:
    """Returns the fake tensor with the shape, strides, dtype and device of the node's result."""
    return node.meta["val"]


def compute_fake_result(node: fx.Node) -> Any:
    """Runs the node's operator on the fake results of its inputs."""
    assert callable(node.target)
    args, kwargs = fx.map_arg((node.args, node.kwargs), lambda source: source.meta["val"])
    with _compat.use_graph_fake_mode(node.graph):
        return node.target(*args, **kwargs)


def get_arguments(node: fx.Node) -> dict[str, Any]:
    """Returns the arguments of an operator call by name, including defaults. `self` is named `input`."""
    assert callable(node.target)
    arguments = normalize_function(
        node.target, node.args, dict(node.kwargs), normalize_to_only_use_kwargs=True
    )
    assert arguments is not None
    return arguments.kwargs


def find_call_nodes(graph: fx.Graph, targets: Iterable[Any]) -> list[fx.Node]:
    """Returns the nodes that call one of `targets`, in graph order."""
    return sorted(node for target in targets for node in graph.find_nodes(op="call_function", target=target))


def find_descendants(graph: fx.Graph, is_source: Callable[[fx.Node], bool]) -> set[fx.Node]:
    """Returns the nodes that satisfy `is_source`, and every node computed from one of them."""
    descendants: set[fx.Node] = set()
    for node in graph.nodes:
        if is_source(node) or not descendants.isdisjoint(node.all_input_nodes):
            descendants.add(node)
    return descendants


def get_node_after_inputs(graph: fx.Graph) -> fx.Node:
    """This may not be the first call, since the node that creates an effect token can precede the inputs."""
    inputs = graph.find_nodes(op="placeholder")
    return inputs[-1].next if inputs else next(iter(graph.nodes))


def _get_transpose_order(node: fx.Node) -> list[int]:
    ndim = get_fake_tensor(node).ndim
    return [*range(ndim - 2), ndim - 1, ndim - 2]


def strip_transposes(node: fx.Node) -> tuple[fx.Node, bool]:
    """Returns the input of a chain of matrix transposes, and whether `node` is its transpose.

    Forward and backward reach one matrix through different transposes, and can share work done on it.
    """
    is_transposed = False
    while node.target is aten.permute.default and node.args[1] == _get_transpose_order(node):
        node, is_transposed = node.all_input_nodes[0], not is_transposed
    return node, is_transposed


def is_batch_reshape(node: fx.Node) -> bool:
    """Returns whether `node` holds its input's matrices in the same order, with any batch shape."""
    if node.target not in (*RESHAPES, aten.expand.default, aten.clone.default):
        return False
    source, result = get_fake_tensor(node.all_input_nodes[0]), get_fake_tensor(node)
    return is_same_shape(source.shape[-2:], result.shape[-2:]) and statically_known_true(
        source.numel() == result.numel()
    )


def replace_node(node: fx.Node, replacement: fx.Node) -> None:
    node.replace_all_uses_with(replacement)
    node.graph.erase_node(node)


def get_getitem_users(node: fx.Node) -> list[tuple[fx.Node, int]]:
    """Returns each `getitem` user of a node with a tuple result, and the index that the user reads."""
    users: list[Any] = list(node.users)
    return [(user, user.args[1]) for user in users]


class Builder:
    """Inserts nodes before `anchor`, as in `build(aten.add.Tensor, a, b)`.

    Each new node gets its fake result and, with `inherit_meta`, the anchor's provenance. Methods that would
    change nothing, such as a cast to the same dtype, return their input.
    """

    def __init__(self, anchor: fx.Node, *, inherit_meta: bool = True) -> None:
        self.anchor = anchor
        self._meta = get_provenance_meta(anchor) if inherit_meta else {}

    def __call__(self, target: Callable[..., Any], *args: Any, **kwargs: Any) -> fx.Node:
        graph = self.anchor.graph
        with graph.inserting_before(self.anchor):
            node = graph.call_function(target, args, kwargs)
        node.meta.update(self._meta, val=compute_fake_result(node))
        return node

    def scalar_tensor(self, value: float, dtype: torch.dtype, device: torch.device) -> fx.Node:
        return self(aten.full.default, [], value, dtype=dtype, device=device)

    def transpose(self, node: fx.Node) -> fx.Node:
        """Swaps the last two dimensions."""
        return self(aten.permute.default, node, _get_transpose_order(node))

    def permute(self, node: fx.Node, order: list[int]) -> fx.Node:
        return node if order == sorted(order) else self(aten.permute.default, node, order)

    def unpermute(self, node: fx.Node, order: list[int]) -> fx.Node:
        return self.permute(node, invert_permutation(order))

    def cast(self, node: fx.Node, dtype: torch.dtype) -> fx.Node:
        if get_fake_tensor(node).dtype == dtype:
            return node
        return self(torch.ops.prims.convert_element_type.default, node, dtype)

    def match_strides(self, node: fx.Node, like: torch.Tensor) -> fx.Node:
        """Gives `node` the strides of the dense tensor `like`. The copy fuses into a pointwise user."""
        if is_same_shape(get_fake_tensor(node).stride(), like.stride()):
            return node
        order = get_dim_order(like)
        return self.unpermute(self.make_row_major(self.permute(node, order)), order)

    def make_row_major(self, node: fx.Node) -> fx.Node:
        if is_row_major(get_fake_tensor(node)):
            return node
        return self(aten.clone.default, node, memory_format=torch.contiguous_format)
