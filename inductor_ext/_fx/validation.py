"""Finds what a user's pass changed, and checks that the graph can still be compiled."""

import operator
from typing import Any

import torch
from torch import fx

from inductor_ext import _compat
from inductor_ext._fx.formatting import format_tensor
from inductor_ext._fx.graph import compute_fake_result
from inductor_ext._fx.shapes import get_shape_key


class ChangeTracker:
    """Compares a graph with its state at the time of this object's creation."""

    def __init__(self, graph: fx.Graph) -> None:
        self._graph = graph
        self._signatures = {node: _get_signature(node) for node in graph.nodes}
        self._input_count = _count_inputs(graph)
        self._outputs = _format_outputs(graph)

    def find_changed_nodes(self) -> list[fx.Node]:
        """Returns the nodes that were added or edited."""
        return [node for node in self._graph.nodes if self._signatures.get(node) != _get_signature(node)]

    def count_removed_nodes(self) -> int:
        return len(self._signatures.keys() - set(self._graph.nodes))

    def validate_aten_graph(self) -> None:
        """Raises if the changes are invalid, and updates the fake results that later passes rely on."""
        changed = set(self.find_changed_nodes())
        stale = set(changed)
        for node in self._graph.nodes:
            if node in changed and self._signatures.get(node, (None,))[0] != node.target:
                _check_target(node)
            if node in stale and _can_recompute(node):
                previous, node.meta["val"] = node.meta.get("val"), compute_fake_result(node)
                if _get_metadata(previous) != _get_metadata(node.meta["val"]):
                    stale.update(node.users)
        outputs = _format_outputs(self._graph)
        if (_count_inputs(self._graph), len(outputs)) != (self._input_count, len(self._outputs)):
            raise ValueError("the number of its inputs or outputs changed")
        for index, (before, after) in enumerate(zip(self._outputs, outputs, strict=True)):
            if before and after and before != after:
                raise ValueError(f"output {index} changed from {before} to {after}")


def _get_signature(node: fx.Node) -> tuple[Any, str]:
    # The arguments are compared as text, so that symbolic ones add no guard.
    return node.target, repr((node.args, node.kwargs))


def _count_inputs(graph: fx.Graph) -> int:
    return len(graph.find_nodes(op="placeholder"))


def _format_outputs(graph: fx.Graph) -> list[str | None]:
    """Returns the dtype and shape of each output, or None for one that is not known to be a tensor."""
    results: list[Any] = []
    fx.node.map_aggregate(graph.output_node().args, results.append)
    values = (result.meta.get("val") if isinstance(result, fx.Node) else result for result in results)
    return [format_tensor(value) if isinstance(value, torch.Tensor) else None for value in values]


def _get_metadata(value: Any) -> Any:
    if isinstance(value, torch.Tensor) and value.layout is torch.strided:
        return value.dtype, value.device, get_shape_key(value.shape), get_shape_key(value.stride())
    return [_get_metadata(item) for item in value] if isinstance(value, list | tuple) else None


def _check_target(node: fx.Node) -> None:
    if not node.op.startswith("call_") or node.target is operator.getitem:
        return
    if isinstance(node.target, _compat.OpOverload | _compat.HigherOrderOperator):
        return
    if node.op != "call_function" or not _compat.has_inductor_lowering(node.target):
        raise ValueError(
            f"node {node.name} calls {node.target!r}, but at this stage a node must call an operator "
            "overload such as torch.ops.aten.add.Tensor"
        )


def _can_recompute(node: fx.Node) -> bool:
    is_operator = isinstance(node.target, _compat.OpOverload | _compat.OpOverloadPacket)
    return (
        (is_operator or node.target is operator.getitem)
        and all("val" in source.meta for source in node.all_input_nodes)
        # Running an operator with a data-dependent size again would create a new symbol for that size.
        and "unbacked_bindings" not in node.meta
    )
