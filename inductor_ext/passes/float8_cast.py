"""Lowers each `to_float8` into operators that Inductor fuses with their neighbours.

The lowering is always legal and always profitable, so this pass has no checks.
"""

from typing import Any

from torch import fx

from inductor_ext._fx.formatting import format_dtype
from inductor_ext._fx.graph import Builder, find_call_nodes, get_fake_tensor, get_getitem_users, replace_node
from inductor_ext._ops.float8 import TO_FLOAT8, decompose_to_float8
from inductor_ext._pass_manager import PassContext


def lower_casts(graph: fx.Graph, context: PassContext) -> None:
    for node in find_call_nodes(graph, [TO_FLOAT8]):
        arguments: Any = node.args
        x, dtype, dims, power_of_two = arguments
        scales = "one scale" if dims is None else f"scales from the maximum over dimensions {list(dims)}"
        context.rewrote(node, f"cast to {format_dtype(dtype)} with {scales}")
        results = decompose_to_float8(Builder(node), x, get_fake_tensor(x), dtype, dims, power_of_two)
        for user, index in get_getitem_users(node):
            replace_node(user, results[index])
        graph.erase_node(node)
