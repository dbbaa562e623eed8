"""Identifies tensors across views, copies and dtype conversions."""

from collections.abc import Hashable

import torch
from torch import fx

from inductor_ext._fx.graph import RESHAPES, get_fake_tensor
from inductor_ext._fx.shapes import get_shape_key

aten = torch.ops.aten

# These change only the shape, the layout or the dtype.
COPY_OPERATORS = (
    *RESHAPES,
    torch.ops.prims.convert_element_type.default,
    aten.permute.default,
    aten.clone.default,
)


def strip_copies(node: fx.Node) -> fx.Node:
    while node.target in COPY_OPERATORS:
        node = node.all_input_nodes[0]
    return node


def get_value_key(node: fx.Node) -> Hashable:
    """Returns a key that is equal for nodes that apply the same views and conversions to one tensor.

    Each layer repeats these operators, so layers with the same input do not have the same operand node.
    """
    if node.target not in COPY_OPERATORS:
        return node.name  # The name stays valid after the node is erased.
    tensor = get_fake_tensor(node)
    order = node.args[1] if node.target is aten.permute.default else None
    return get_value_key(node.all_input_nodes[0]), repr(order), get_shape_key(tensor.shape), tensor.dtype
