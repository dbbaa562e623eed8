"""Replaces a matmul by a `_scaled_mm` in a form that the device's kernels support."""

import torch
from torch import fx

from inductor_ext._fx.graph import Builder, get_fake_tensor, replace_node
from inductor_ext._fx.matmul import CUDA_FLOAT8_ALIGNMENT, MatmulNode, unaligned_scaled_mm
from inductor_ext._fx.shapes import is_multiple, is_same_shape
from inductor_ext._fx.size_nodes import SizeNodes
from inductor_ext.passes.float8.operands import Float8Operand

aten = torch.ops.aten


def rewrite_matmul(
    matmul: MatmulNode, left: Float8Operand, right: Float8Operand, sizes: SizeNodes, *, is_forward: bool
) -> None:
    """`right` is the transpose of the matmul's right operand."""
    build, like, bias = Builder(matmul.node), get_fake_tensor(matmul.node), matmul.bias
    m, n = like.shape
    # Fast accumulation loses low bits in long sums, and a weight gradient sums over all tokens.
    use_fast_accum = is_forward and like.is_cuda
    scales, epilogue_scales, out_dtype = [left.inverse_scale, right.inverse_scale], [], like.dtype
    if any(get_fake_tensor(scale).ndim for scale in scales):
        is_e4m3 = all(get_fake_tensor(operand.data).dtype == torch.float8_e4m3fn for operand in (left, right))
        is_cuda_bf16 = like.is_cuda and out_dtype == torch.bfloat16
        if is_cuda_bf16 and is_e4m3 and use_fast_accum and sizes.can_materialize(m, n):
            scales = [
                _build_rowwise_scale(build, left.inverse_scale, sizes.materialize(m), dim=0),
                _build_rowwise_scale(build, right.inverse_scale, sizes.materialize(n), dim=1),
            ]
        else:
            # The rowwise kernel is missing, or slow without fast accumulation. The next pointwise kernel
            # applies the scales instead, so the unscaled result needs a dtype that does not overflow.
            epilogue_scales = [build(aten.reshape.default, left.inverse_scale, [-1, 1]), right.inverse_scale]
            scales = [build.scalar_tensor(1, torch.float32, like.device)] * 2
            out_dtype = out_dtype if is_cuda_bf16 else torch.float32

    fused_bias = None
    can_fuse_bias = like.is_cuda and out_dtype.itemsize == 2 and not epilogue_scales
    if bias is not None and can_fuse_bias and is_same_shape(get_fake_tensor(bias).shape, [n]):
        fused_bias, bias = build.make_row_major(bias), None
    is_aligned = all(is_multiple(size, CUDA_FLOAT8_ALIGNMENT) for size in matmul.sizes[1:])
    target = aten._scaled_mm.default if is_aligned or not like.is_cuda else unaligned_scaled_mm
    result = build(
        target, left.data, build.transpose(right.data), *scales, fused_bias, None, out_dtype, use_fast_accum
    )
    for scale in epilogue_scales:
        result = build(aten.mul.Tensor, result, scale)
    if bias is not None:
        result = build(aten.add.Tensor, result, bias)
    replace_node(matmul.node, build.make_row_major(build.cast(result, like.dtype)))


def _build_rowwise_scale(build: Builder, scale: fx.Node, size: int | fx.Node, dim: int) -> fx.Node:
    """Builds a matrix with `size` elements along `dim`, and 1 along the other dimension."""
    vector = build.make_row_major(build(aten.expand.default, scale, [size]))
    # The kernel also checks the stride of the dimension of size 1, which Inductor would choose freely.
    shape, strides = ([1, size], [size, 1]) if dim else ([size, 1], [1, 1])
    return build(aten.as_strided.default, vector, shape, strides)
