"""The scaled cast to float8: its operator, and the decomposition that eager and compiled code share."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from inductor_ext._fx.shapes import get_size_hint, get_static_size, is_empty
from inductor_ext._ops.library import define_operator

aten = torch.ops.aten
prims = torch.ops.prims

FLOAT8_DTYPES = (torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)
_HIGH_PRECISION_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_MIN_AMAX = 1e-12
_FLOAT32_EXPONENT_MASK = 0x7F800000
_MIN_COLUMNS_FOR_TWO_STAGE_AMAX = 256


def to_float8(
    x: torch.Tensor, dtype: torch.dtype, dim: int | Sequence[int] | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Scales `x` to fill the range of `dtype` and casts it, so that `data.float() / scale` is close to `x`.

    Args:
        x: A float16, bfloat16, float32 or float64 tensor.
        dtype: A float8 type, such as `torch.float8_e4m3fn`.
        dim: The dimensions over which the absolute maximum is taken. The scale keeps them with size 1. By
            default there is one scale, with no dimensions.

    Returns:
        `data` and the float32 `scale`. Neither is differentiable.
    """
    if not isinstance(x, torch.Tensor):
        raise TypeError(f"to_float8 needs a tensor, but got {type(x).__name__}")
    if x.dtype in FLOAT8_DTYPES or x.dtype == torch.float8_e8m0fnu:
        raise TypeError(f"x is already float8 ({x.dtype}): to_float8 needs a high-precision tensor")
    if x.dtype not in _HIGH_PRECISION_DTYPES:
        raise TypeError(f"to_float8 needs a high-precision floating-point tensor, but got {x.dtype}")
    if dtype not in FLOAT8_DTYPES:
        raise TypeError(f"dtype must be one of {FLOAT8_DTYPES}, but got {dtype}")
    return TO_FLOAT8(x.detach(), dtype, None if dim is None else _normalize_dims(dim, x.ndim), False)


def _normalize_dims(dim: int | Sequence[int], ndim: int) -> list[int]:
    dims = [dim] if isinstance(dim, int) else list(dim)
    if not all(-ndim <= index < ndim for index in dims):
        raise IndexError(f"dim {dim} is out of range for a tensor with {ndim} dimensions")
    dims = sorted(index % ndim for index in dims)
    if not dims or len(set(dims)) != len(dims):
        raise ValueError(f"dim must name one or more distinct dimensions, but got {dim}")
    return dims


def decompose_to_float8[T](
    call: Callable[..., T],
    x: T,
    like: torch.Tensor,
    dtype: torch.dtype,
    dims: Sequence[int] | None,
    power_of_two: bool,
) -> tuple[T, T]:
    """Computes the data and the scale with operators that Inductor fuses.

    Args:
        call: `call(operator, *args)` either runs an operator or adds it to a graph.
        x: The input, as a tensor or as a node.
        like: A tensor with the metadata of `x`.
        dtype: The float8 type.
        dims: The dimensions that share a scale, or None for one scale.
        power_of_two: Whether to round the scale down to a power of two.
    """

    def convert(source: T, target: torch.dtype) -> T:
        return call(prims.convert_element_type.default, source, target)

    dtype_max = torch.finfo(dtype).max
    reduced_dims = list(range(like.ndim) if dims is None else dims)
    # `amax` raises for an empty reduction, whereas `sum` returns the intended 0.
    reduce = aten.sum.dim_IntList if is_empty(like.shape[dim] for dim in reduced_dims) else aten.amax.default
    amax = call(aten.abs.default, x)
    if (
        dims is None
        and like.is_cuda
        and like.ndim > 1
        and (get_size_hint(like.shape[-1]) or 0) >= _MIN_COLUMNS_FOR_TWO_STAGE_AMAX
    ):
        # Reduce each row first, which fuses into a producer that also reduces rows, such as a norm.
        amax = call(reduce, amax, [like.ndim - 1], True)
    amax = call(reduce, amax, reduced_dims, dims is not None)
    if like.dtype != torch.float64:
        amax = convert(amax, torch.float64)

    # The numerator is a tensor, since `number / tensor` multiplies by the reciprocal and so rounds twice.
    numerator = call(aten.full.default, [], dtype_max, dtype=torch.float64, device=like.device)
    scale = convert(
        call(aten.div.Tensor, numerator, call(aten.clamp_min.default, amax, _MIN_AMAX)), torch.float32
    )
    if power_of_two:
        bits = call(aten.view.dtype, scale, torch.int32)
        scale = call(
            aten.view.dtype, call(aten.bitwise_and.Scalar, bits, _FLOAT32_EXPONENT_MASK), torch.float32
        )
    scale_shape: list[Any] = [
        1 if dim in reduced_dims else get_static_size(size) for dim, size in enumerate(like.shape)
    ]
    if reduced_dims != [like.ndim - 1] and None not in scale_shape:
        # `as_strided` makes Inductor store the scale, where it would repeat the division for each element.
        # The scale of a row is computed once anyway, in the kernel that reduces and casts that row.
        dense = torch.empty([] if dims is None else scale_shape, device="meta")
        scale = call(aten.as_strided.default, scale, dense.shape, dense.stride())

    scaled = call(aten.mul.Tensor, x if like.dtype == torch.float32 else convert(x, torch.float32), scale)
    # The result of casting an out-of-range value differs between versions of torch.
    clamped = call(aten.clamp_max.default, call(aten.clamp_min.default, scaled, -dtype_max), dtype_max)
    return convert(clamped, dtype), scale


def _run_to_float8(
    x: torch.Tensor, dtype: torch.dtype, dims: Sequence[int] | None, power_of_two: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    return decompose_to_float8(operator.call, x, x, dtype, dims, power_of_two)


TO_FLOAT8 = define_operator(
    "to_float8(Tensor x, ScalarType dtype, int[]? dims, bool power_of_two) -> (Tensor, Tensor)",
    _run_to_float8,
)
