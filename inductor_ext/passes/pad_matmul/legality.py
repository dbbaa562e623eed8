"""Which sizes of a matmul, and which attention heads, can be padded."""

from collections.abc import Sequence

import torch
from torch import fx

from inductor_ext._fx.graph import get_fake_tensor
from inductor_ext._fx.matmul import MatmulNode
from inductor_ext._fx.shapes import Size, get_static_size, is_multiple, is_same_shape, statically_known_true
from inductor_ext._fx.size_nodes import SizeNodes
from inductor_ext.passes.pad_matmul.padding import MatmulPadding


def get_legal_padding(matmul: MatmulNode, alignment: int, sizes: SizeNodes) -> MatmulPadding:
    """Returns the padding of every misaligned size that can be padded."""

    def can_pad(size: Size) -> bool:
        # A size of 1 broadcasts, and gives a matrix-vector multiplication, which needs no alignment.
        is_aligned = is_multiple(size, alignment) or statically_known_true(size == 1)
        return not is_aligned and sizes.can_materialize(size)

    return MatmulPadding(*(alignment if can_pad(size) else 0 for size in matmul.sizes))


def get_unsupported_reason(matmul: MatmulNode, legal_padding: MatmulPadding) -> str | None:
    if matmul.is_empty:
        return "the matmul is empty"
    if matmul.is_scaled and not _has_tensorwise_or_rowwise_scales(matmul):
        return "blockwise scales cannot be padded"
    if not any(legal_padding):
        return "each misaligned size is 1 or depends on data"
    return None


def get_attention_unsupported_reason(head_sizes: Sequence[Size]) -> str | None:
    if not all(map(get_static_size, head_sizes)):
        return "a head size is symbolic or 0, and the kernels require a constant scale"
    return None


def _has_tensorwise_or_rowwise_scales(matmul: MatmulNode) -> bool:
    m, _, n = matmul.sizes
    scales = fx.map_arg(matmul.node.args[2:4], get_fake_tensor)
    return all(
        isinstance(scale, torch.Tensor)
        and (statically_known_true(scale.numel() == 1) or is_same_shape(scale.shape, rowwise_shape))
        for scale, rowwise_shape in zip(scales, ((m, 1), (1, n)), strict=True)
    )
