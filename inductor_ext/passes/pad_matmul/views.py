"""Views through which padding propagates, because they neither split nor merge the padded dimension."""

import math
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import fx

from inductor_ext._fx.graph import RESHAPES, Builder, get_fake_tensor
from inductor_ext._fx.shapes import Size, get_shape_key, statically_known_true
from inductor_ext.passes.pad_matmul.padding import Padding

aten = torch.ops.aten

VIEWS = frozenset(
    (
        *RESHAPES,
        aten.unsqueeze.default,
        aten.squeeze.default,
        aten.squeeze.dim,
        aten.squeeze.dims,
        aten.alias.default,
        aten.permute.default,
        aten.expand.default,
    )
)


def get_source(view: fx.Node) -> fx.Node:
    assert isinstance(view.args[0], fx.Node)
    return view.args[0]


def get_preserved_dims(view: fx.Node) -> dict[int, int]:
    """Maps each dimension of `view` that is also a dimension of its source to the index in the source."""
    shape, source_shape = get_fake_tensor(view).shape, get_fake_tensor(get_source(view)).shape
    if view.target is aten.permute.default:
        order: Any = view.args[1]
        return {dim: source_dim % len(source_shape) for dim, source_dim in enumerate(order)}
    if view.target is aten.expand.default:
        offset = len(shape) - len(source_shape)
        return {
            dim + offset: dim
            for dim, size in enumerate(source_shape)
            if statically_known_true(size == shape[dim + offset])
        }
    source_dims = {key: dim for dim, key in enumerate(_get_dim_keys(source_shape))}
    return {dim: source_dims[key] for dim, key in enumerate(_get_dim_keys(shape)) if key in source_dims}


def get_source_padding(view: fx.Node, padding: Padding) -> Padding:
    """Returns the part of `padding` that can be applied to the source of `view`."""
    by_source_dim = {source_dim: padding[dim] for dim, source_dim in get_preserved_dims(view).items()}
    return tuple(by_source_dim.get(dim, 0) for dim in range(get_fake_tensor(get_source(view)).ndim))


def build_view(build: Builder, view: fx.Node, padded_source: fx.Node, shape: Sequence[Any]) -> fx.Node:
    """Applies `view` to `padded_source`. `shape` is the padded shape of the result."""
    if view.target is aten.permute.default:
        return build(aten.permute.default, padded_source, view.args[1])
    # `reshape` and not `view`, since the padded tensor may have another stride order than the original.
    target = aten.expand.default if view.target is aten.expand.default else aten.reshape.default
    return build(target, padded_source, list(shape))


def _get_dim_keys(shape: Sequence[Size]) -> list[Hashable]:
    """A reshape preserves a dimension if its size and the product of the preceding sizes are unchanged."""
    return [get_shape_key((math.prod(shape[:dim]), size)) for dim, size in enumerate(shape)]
