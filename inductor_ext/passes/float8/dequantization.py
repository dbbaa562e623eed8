"""Recognizes an operand that the user's code dequantizes from float8, as in `data.bfloat16() * scale`."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from inductor_ext._fx.graph import RESHAPES, Builder, get_fake_tensor
from inductor_ext._fx.shapes import Size, statically_known_true
from inductor_ext._ops.float8 import FLOAT8_DTYPES
from inductor_ext.passes.float8.copies import COPY_OPERATORS

aten = torch.ops.aten

_SCALED_MM_DTYPES = (torch.float8_e4m3fn, torch.float8_e5m2)


class DequantizationChain(NamedTuple):
    """Float8 data, and the conversions, views and scalings that lead from it to an operand."""

    data: fx.Node
    steps: tuple[fx.Node, ...]

    def iterate_steps(self) -> Iterator[tuple[fx.Node, fx.Node]]:
        """Yields the input of each step, and the step."""
        return itertools.pairwise((self.data, *self.steps))


def find_chain(operand: fx.Node) -> DequantizationChain | None:
    """Follows conversions, views, and multiplications or divisions by scales back to float8 data."""
    tensor = get_fake_tensor(operand)
    if tensor.dtype in FLOAT8_DTYPES:
        return DequantizationChain(operand, ())
    if not tensor.is_floating_point():
        return None
    sources: Any = []
    if operand.target in COPY_OPERATORS or operand.target is aten.div.Tensor:
        sources = operand.args[:1]
    elif operand.target is aten.mul.Tensor:
        sources = operand.args
    for source in sources:
        if not isinstance(source, fx.Node) or not isinstance(source.meta.get("val"), torch.Tensor):
            continue
        if not statically_known_true(get_fake_tensor(source).numel() == tensor.numel()):
            continue
        is_scaling = operand.target not in COPY_OPERATORS
        if is_scaling and statically_known_true(
            math.prod(_get_scale_shape(operand, source)) == tensor.numel()
        ):
            continue  # An elementwise factor is not a scale.
        if chain := find_chain(source):
            return DequantizationChain(chain.data, (*chain.steps, operand))
    return None


def _get_scale(step: fx.Node, source: fx.Node) -> Any:
    return step.args[1] if step.args[0] is source else step.args[0]


def _get_scale_shape(step: fx.Node, source: fx.Node) -> Sequence[Size]:
    scale = _get_scale(step, source)
    value = scale.meta["val"] if isinstance(scale, fx.Node) else None
    return value.shape if isinstance(value, torch.Tensor) else ()


def can_fold_scales(chain: DequantizationChain, contracted_dim: int) -> bool:
    """Returns whether `_scaled_mm` can take the data, with scales that are constant along `contracted_dim`.

    All dimensions here are negative indices.
    """
    varying_dims: set[int] = set()
    for source, step in chain.iterate_steps():
        before, after = get_fake_tensor(source).shape, get_fake_tensor(step).shape
        if step.target is aten.permute.default:
            order: Any = step.args[1]
            varying_dims = {order.index(dim % len(after)) - len(after) for dim in varying_dims}
        elif step.target in RESHAPES and varying_dims:
            if not statically_known_true(before[-1] == after[-1]):
                return False
            if varying_dims != {-1}:
                # A scale that varied along one leading dimension may now vary along any of them.
                varying_dims = varying_dims & {-1} | set(range(-len(after), -1))
        elif step.target not in COPY_OPERATORS:
            shape = _get_scale_shape(step, source)
            varying_dims |= {
                dim for dim in range(-len(shape), 0) if not statically_known_true(shape[dim] == 1)
            }
    return get_fake_tensor(chain.data).dtype in _SCALED_MM_DTYPES and contracted_dim not in varying_dims


def build_data_and_scale(build: Builder, chain: DequantizationChain) -> tuple[fx.Node, fx.Node]:
    """Returns the data with the chain's views applied, and the chain's scales combined into one factor."""
    data = chain.data
    factor = build.scalar_tensor(1, torch.float32, get_fake_tensor(data).device)
    for source, step in chain.iterate_steps():
        assert callable(step.target)
        if step.target in (aten.mul.Tensor, aten.div.Tensor):
            factor = build.cast(build(step.target, factor, _get_scale(step, source)), torch.float32)
        elif step.target in (aten.permute.default, *RESHAPES):
            target = aten.reshape.default if step.target in RESHAPES else step.target
            if not statically_known_true(get_fake_tensor(factor).numel() == 1):
                factor = build(target, _expand_as(build, factor, data), step.args[1])
            data = build(target, data, step.args[1])
    return data, factor


def _expand_as(build: Builder, node: fx.Node, other: fx.Node) -> fx.Node:
    shape = get_fake_tensor(other).shape
    sizes = [
        size if isinstance(size, int) else build(aten.sym_size.int, other, dim)
        for dim, size in enumerate(shape)
    ]
    return build(aten.expand.default, node, sizes)
