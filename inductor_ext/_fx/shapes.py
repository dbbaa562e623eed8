"""Queries about sizes and strides that may be symbolic. None of them adds a guard."""

import math
from collections.abc import Hashable, Iterable, Sequence

import torch

type Size = int | torch.SymInt


def statically_known_true(condition: bool | torch.SymBool) -> bool:
    """Returns whether `condition` holds for every value of its symbols."""
    if isinstance(condition, bool):
        return condition
    from torch.fx.experimental import symbolic_shapes  # Imports sympy, which eager callers do not need.

    return symbolic_shapes.statically_known_true(condition)


def get_static_size(size: Size) -> int | None:
    """Returns `size` if it is the same in every call, and otherwise None."""
    if isinstance(size, int):
        return size
    return int(size.node.expr) if size.node.expr.is_number else None


def get_size_hint(size: Size) -> int | None:
    """Returns `size` in the call being compiled, or None if it depends on data.

    Later calls of the same graph may have other sizes, so use the hint only to decide profitability.
    """
    hint = size if isinstance(size, int) else size.node.hint
    return hint if isinstance(hint, int) else None


def is_multiple(size: Size, factor: int) -> bool:
    return statically_known_true(size % factor == 0)


def is_empty(shape: Iterable[Size]) -> bool:
    return any(statically_known_true(size == 0) for size in shape)


def get_shape_key(shape: Iterable[Size]) -> tuple[Hashable, ...]:
    """Returns a hashable value that two shapes share only if they are equal in every call."""
    return tuple(size if isinstance(size, int) else size.node.expr for size in shape)


def is_same_shape(first: Iterable[Size], second: Iterable[Size]) -> bool:
    return get_shape_key(first) == get_shape_key(second)


def get_dim_order(tensor: torch.Tensor) -> list[int]:
    """Returns the dimensions by decreasing stride.

    Expanded dimensions come first. Unlike in `Tensor.dim_order`, dimensions of size 1 keep their index.
    """
    strides = [get_size_hint(stride) or math.inf for stride in tensor.stride()]
    movable = [dim for dim, size in enumerate(tensor.shape) if not statically_known_true(size == 1)]
    ordered = iter(sorted(movable, key=lambda dim: -strides[dim]))
    return [next(ordered) if dim in movable else dim for dim in range(tensor.ndim)]


def invert_permutation(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def is_row_major(tensor: torch.Tensor) -> bool:
    """Like `Tensor.is_contiguous`, but also checks the strides of dimensions of size 1."""
    expected: Size = 1
    for size, stride in zip(reversed(tensor.shape), reversed(tensor.stride()), strict=True):
        if not statically_known_true(stride == expected):
            return False
        expected = expected * size
    return True


def has_contiguous_columns(matrix: torch.Tensor) -> bool:
    return statically_known_true(matrix.stride(-2) == 1) and not statically_known_true(matrix.stride(-1) == 1)
