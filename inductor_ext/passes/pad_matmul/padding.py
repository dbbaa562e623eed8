"""Types that describe how a tensor is padded, and what its padding elements contain."""

from collections.abc import Collection
from typing import NamedTuple

import torch
from torch import fx

from inductor_ext._fx.shapes import statically_known_true

# For each dimension, the multiple to which its size is rounded up, or 0 if it is not padded.
type Padding = tuple[int, ...]


class MatmulPadding(NamedTuple):
    """The multiple to which each size of a matmul is rounded up, or 0 if it is not padded."""

    m: int
    k: int
    n: int


class Fill(NamedTuple):
    """States that the padding elements along `dims` equal `value`. Other padding elements are undefined."""

    dims: frozenset[int] = frozenset()
    value: float = 0


UNDEFINED_FILL = Fill()


def get_padded_dims(padding: Padding) -> frozenset[int]:
    return frozenset(dim for dim, multiple in enumerate(padding) if multiple)


def exclude_dims(padding: Padding, dims: Collection[int]) -> Padding:
    return tuple(0 if dim in dims else multiple for dim, multiple in enumerate(padding))


def get_operand_padding(operand: fx.Node, result_padding: Padding) -> Padding:
    """Returns the padding with which `operand` broadcasts to a result with `result_padding`."""
    value = operand.meta["val"]
    if not isinstance(value, torch.Tensor):
        return ()
    pairs = zip(value.shape, result_padding[len(result_padding) - value.ndim :], strict=True)
    return tuple(0 if statically_known_true(size == 1) else multiple for size, multiple in pairs)
