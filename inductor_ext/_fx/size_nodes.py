"""Materializes symbolic sizes as graph nodes that compute them from the sizes of the inputs.

`fx.Graph.materialize_symints` does a similar job, but torch 2.11 lacks it, and it shares no nodes between
calls.
"""

import functools
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import fx

from inductor_ext._fx.graph import Builder, get_node_after_inputs
from inductor_ext._fx.provenance import is_tangent
from inductor_ext._fx.shapes import Size, get_shape_key, get_static_size

aten = torch.ops.aten

# Keyed by class name, since torch defines its own sympy functions in a private module.
_OPERATORS = {
    "Add": operator.add,
    "Mul": operator.mul,
    "FloorDiv": operator.floordiv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
}


class SizeNodes:
    """Computes each size once, at the top of the graph, so that it keeps no intermediate tensor alive."""

    def __init__(self, graph: fx.Graph) -> None:
        self._build = Builder(get_node_after_inputs(graph), inherit_meta=False)
        # Both are keyed by sympy expression.
        self._size_inputs: dict[Any, fx.Node] = {}
        self._input_dims: dict[Any, tuple[fx.Node, int]] = {}
        self._call_cache: dict[tuple[Any, ...], fx.Node] = {}
        for node in graph.find_nodes(op="placeholder"):
            value = node.meta.get("val")
            if isinstance(value, torch.SymInt):
                self._size_inputs.setdefault(value.node.expr, node)
            elif isinstance(value, torch.Tensor) and not is_tangent(node):
                for dim, expression in enumerate(get_shape_key(value.shape)):
                    self._input_dims.setdefault(expression, (node, dim))

    def can_materialize(self, *sizes: Size) -> bool:
        """Returns False if a size is not a supported function of the inputs, as when it depends on data."""
        return all(isinstance(size, int) or self._is_supported(size.node.expr) for size in sizes)

    def materialize(self, size: Size) -> int | fx.Node:
        """Returns `size` as an argument for a node."""
        return size if isinstance(size, int) else self._build_expression(size.node.expr)

    def materialize_shape(self, shape: Iterable[Size]) -> list[int | fx.Node]:
        return [self.materialize(size) for size in shape]

    def materialize_pad_amount(self, size: Size, multiple: int) -> int | fx.Node:
        """Returns the amount that rounds `size` up to `multiple`.

        For a symbolic size it is in [1, multiple], never 0. A check for whether anything was added then has
        the same result for all values, and needs no guard.
        """
        if (value := get_static_size(size)) is not None:
            return -value % multiple
        remainder = self._build_call(operator.mod, self.materialize(size), multiple)
        return self._build_call(operator.sub, multiple, remainder)

    def materialize_padded_size(self, size: Size, multiple: int) -> int | fx.Node:
        """Returns `size` plus its pad amount, or just `size` if `multiple` is 0."""
        unpadded = self.materialize(size)
        if not multiple:
            return unpadded
        return self._build_call(operator.add, unpadded, self.materialize_pad_amount(size, multiple))

    def _is_supported(self, expression: Any) -> bool:
        if expression.is_Integer or expression in self._size_inputs or expression in self._input_dims:
            return True
        _, operands = _decompose_expression(expression)
        return bool(operands) and all(map(self._is_supported, operands))

    def _build_expression(self, expression: Any) -> Any:
        if expression.is_Integer:
            return int(expression)
        if expression in self._size_inputs:
            return self._size_inputs[expression]
        if expression in self._input_dims:
            return self._build_call(aten.sym_size.int, *self._input_dims[expression])
        function, operands = _decompose_expression(expression)
        return functools.reduce(
            functools.partial(self._build_call, function), map(self._build_expression, operands)
        )

    def _build_call(self, function: Any, *operands: Any) -> Any:
        if all(isinstance(operand, int) for operand in operands):
            return function(*operands)
        if (key := (function, *operands)) not in self._call_cache:
            self._call_cache[key] = self._build(function, *operands)
        return self._call_cache[key]


def _decompose_expression(expression: Any) -> tuple[Any, Sequence[Any]]:
    """Returns a binary operator and the operands to reduce with it. An unsupported expression has none."""
    if expression.is_Pow and expression.exp.is_Integer:
        return operator.mul, [expression.base] * int(expression.exp)
    function = _OPERATORS.get(type(expression).__name__)
    return function, expression.args if function else ()
