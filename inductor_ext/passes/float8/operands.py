"""Builds the float8 data and the scale of each operand, without casting any tensor twice."""

import operator
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import fx

from inductor_ext._fx.graph import Builder, find_call_nodes, get_fake_tensor, strip_transposes
from inductor_ext._fx.matmul import MatmulNode
from inductor_ext._fx.shapes import statically_known_true
from inductor_ext._ops.float8 import TO_FLOAT8
from inductor_ext.passes.float8 import dequantization
from inductor_ext.passes.float8.copies import get_value_key
from inductor_ext.passes.float8.recipes import Cast, CastPair

aten = torch.ops.aten


class Float8Operand(NamedTuple):
    """The matrix `data * inverse_scale`."""

    data: fx.Node
    """Row-major, with the contracted dimension last."""
    inverse_scale: fx.Node
    """float32, with no dimensions or with one element for each row."""


class OperandCaster:
    def __init__(self, graph: fx.Graph) -> None:
        self._casts: dict[Hashable, tuple[fx.Node, fx.Node]] = {}
        self._row_major_data: dict[tuple[fx.Node, bool], fx.Node] = {}
        self._user_casts = {_get_cast_key(*node.args): node for node in find_call_nodes(graph, [TO_FLOAT8])}

    def build_operands(self, matmul: MatmulNode, casts: CastPair) -> tuple[Float8Operand, Float8Operand]:
        """Returns the left operand, and the transpose of the right one."""
        build = Builder(matmul.node)
        left = self._build_operand(build, matmul.left, casts[0], transpose=False)
        return left, self._build_operand(build, matmul.right, casts[1], transpose=True)

    def _build_operand(self, build: Builder, operand: fx.Node, cast: Cast, transpose: bool) -> Float8Operand:
        if chain := dequantization.find_chain(operand):
            data, inverse_scale = dequantization.build_data_and_scale(build, chain)
            if get_fake_tensor(inverse_scale).ndim == 2:  # It is constant along the contracted dimension.
                inverse_scale = build(aten.select.int, inverse_scale, 0 if transpose else 1, 0)
        else:
            matrix, is_transposed = strip_transposes(operand)
            transpose ^= is_transposed
            dims = [0 if transpose else 1] if cast.is_rowwise else None
            data, inverse_scale = self._build_cast(build, matrix, cast, dims)
        if (data, transpose) not in self._row_major_data:
            self._row_major_data[data, transpose] = build.make_row_major(
                build.transpose(data) if transpose else data
            )
        is_scalar = statically_known_true(get_fake_tensor(inverse_scale).numel() == 1)
        inverse_scale = build(aten.reshape.default, inverse_scale, [] if is_scalar else [-1])
        return Float8Operand(self._row_major_data[data, transpose], inverse_scale)

    def _build_cast(
        self, build: Builder, matrix: fx.Node, cast: Cast, dims: list[int] | None
    ) -> tuple[fx.Node, fx.Node]:
        """Returns the data and the inverse scale. Reuses an equal, earlier `to_float8` of the user's."""
        arguments = matrix, cast.dtype, dims, cast.power_of_two
        if (key := _get_cast_key(*arguments)) not in self._casts:
            call = self._user_casts.get(key)
            if call is None or not call < build.anchor:
                call = build(TO_FLOAT8, *arguments)
            data, scale = (build(operator.getitem, call, index) for index in range(2))
            self._casts[key] = data, build(aten.reciprocal.default, scale)
        return self._casts[key]


def _get_cast_key(*arguments: Any) -> Hashable:
    matrix, dtype, dims, power_of_two = arguments
    return get_value_key(matrix), dtype, dims and tuple(dims), power_of_two
