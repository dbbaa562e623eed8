"""Applies `float8_filter`, whose "auto" setting selects the matmuls that are expected to gain."""

from collections.abc import Sequence

import torch
from torch import fx

from inductor_ext._config import Float8Filter
from inductor_ext._fx.matmul import MatmulNode
from inductor_ext._fx.shapes import get_shape_key, get_size_hint

aten = torch.ops.aten

# Multiply-adds for each element that a training step casts, to amortize the casts' memory traffic.
_MIN_ARITHMETIC_INTENSITY = 1024
# Multiply-adds in total, to amortize the added kernel launches.
_MIN_MULTIPLY_ADDS = 2**35


def get_skip_reason(
    matmul: MatmulNode, float8_filter: Float8Filter, output_heads: set[fx.Node]
) -> str | None:
    if float8_filter == "all":
        return None
    if (hints := matmul.get_hints()) is None:
        return "a size depends on data, so float8_filter cannot be evaluated"
    if callable(float8_filter):
        return None if float8_filter(hints) else "float8_filter rejected it"
    if hints.device.type != "cuda":
        return f"{hints.device.type} has no fast float8 matmul"
    m, k, n = hints.m, hints.k, hints.n
    if m * k * n < max(_MIN_MULTIPLY_ADDS, _MIN_ARITHMETIC_INTENSITY * (m * k + k * n + m * n)):
        return "too small to amortize the casts"
    return "the output head stays in high precision" if matmul.node in output_heads else None


def find_output_heads(
    graph: fx.Graph, forward_matmuls: Sequence[MatmulNode], gradients: set[fx.Node]
) -> set[fx.Node]:
    """Returns the matmuls that feed no other layer and no residual connection."""
    matmul_nodes = {matmul.node for matmul in forward_matmuls}
    feeds_layer: set[fx.Node] = set()
    feeds_softmax: set[fx.Node] = set()
    for node in reversed(graph.nodes):
        users = [user for user in node.users if user not in gradients]
        if any(
            user in feeds_layer or user in matmul_nodes or _is_layer(user) or _is_residual(user)
            for user in users
        ):
            feeds_layer.add(node)
        # Softmax is already decomposed, and starts with an `amax`.
        if any(user in feeds_softmax or user.target is aten.amax.default for user in users):
            feeds_softmax.add(node)

    def produces_logits(matmul: MatmulNode) -> bool:
        _, k, n = (get_size_hint(size) or 0 for size in matmul.sizes)
        return n > k or matmul.node in feeds_softmax

    # The only matmul of a graph could be any layer, so it must also look like a head.
    return {
        matmul.node
        for matmul in forward_matmuls
        if matmul.node not in feeds_layer and (len(forward_matmuls) > 1 or produces_logits(matmul))
    }


def _is_layer(node: fx.Node) -> bool:
    return any(name in str(node.target) for name in ("attention", "convolution", "_scaled_mm"))


def _is_residual(node: fx.Node) -> bool:
    if node.target is not aten.add.Tensor:
        return False
    values = [source.meta["val"] for source in node.all_input_nodes]
    shapes = [get_shape_key(value.shape) for value in values if isinstance(value, torch.Tensor)]
    return len(shapes) == 2 and shapes[0] == shapes[1] and len(shapes[0]) > 1 and shapes[0][-1] != 1
