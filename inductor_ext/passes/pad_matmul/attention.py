"""Finds and pads calls of `scaled_dot_product_attention` in a pre-grad graph."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import fx

from inductor_ext._fx.graph import find_call_nodes, replace_node
from inductor_ext._fx.provenance import get_provenance_meta
from inductor_ext._fx.shapes import Size, get_dim_order, invert_permutation

aten = torch.ops.aten

_TARGETS = (F.scaled_dot_product_attention, aten.scaled_dot_product_attention.default)
_OPERAND_NAMES = ("query", "key", "value")


class AttentionNode(NamedTuple):
    node: fx.Node

    @property
    def operands(self) -> list[Any]:
        """The query, key and value."""
        args, kwargs = self.node.args, self.node.kwargs
        return [*args[:3], *(kwargs[name] for name in _OPERAND_NAMES[len(args) :])]

    @property
    def head_sizes(self) -> list[Size]:
        return [_get_example_value(operand).shape[-1] for operand in self.operands]

    @property
    def result(self) -> torch.Tensor:
        return _get_example_value(self.node)


def find_attention_calls(graph: fx.Graph) -> list[AttentionNode]:
    return [AttentionNode(node) for node in find_call_nodes(graph, _TARGETS)]


def _get_example_value(node: fx.Node) -> torch.Tensor:
    """Dynamo stores a node's fake result as "example_value", and `compile_step` as "val"."""
    return node.meta["example_value" if "example_value" in node.meta else "val"]


def rewrite_attention(call: AttentionNode, alignment: int) -> None:
    node, head_sizes = call.node, list(map(int, call.head_sizes))
    meta = get_provenance_meta(node)

    # `Builder` requires "val" metadata, which Dynamo's graph lacks.
    def build(target: Any, *args: Any, **kwargs: Any) -> fx.Node:
        with node.graph.inserting_before(node):
            new_node = node.graph.call_function(target, args, kwargs)
        new_node.meta.update(meta)
        return new_node

    def pad_head(operand: fx.Node, size: int) -> fx.Node:
        amount = -size % alignment
        return build(aten.constant_pad_nd.default, operand, [0, amount]) if amount else operand

    kwargs = {name: value for name, value in node.kwargs.items() if name not in _OPERAND_NAMES}
    if kwargs.get("scale") is None:
        kwargs["scale"] = head_sizes[0] ** -0.5
    padded = build(node.target, *map(pad_head, call.operands, head_sizes), *node.args[3:], **kwargs)
    # The caller may take a view of the result, so it must keep its strides.
    order = get_dim_order(call.result)
    result = build(aten.permute.default, build(aten.slice.Tensor, padded, -1, 0, head_sizes[2]), order)
    result = build(aten.clone.default, result, memory_format=torch.contiguous_format)
    result = build(aten.permute.default, result, invert_permutation(order))
    result.meta.update(node.meta)
    replace_node(node, result)
