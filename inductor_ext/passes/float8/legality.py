"""Which matmuls and operands `_scaled_mm` supports."""

import torch

from inductor_ext._fx.formatting import format_dtype
from inductor_ext._fx.graph import get_fake_tensor
from inductor_ext._fx.matmul import CUDA_FLOAT8_ALIGNMENT, MatmulNode
from inductor_ext._fx.shapes import is_multiple, statically_known_true
from inductor_ext._fx.size_nodes import SizeNodes
from inductor_ext._ops.devices import has_float8_matmul
from inductor_ext.passes.float8 import dequantization
from inductor_ext.passes.float8.recipes import CastPair

_CONVERTIBLE_DTYPES = (torch.float16, torch.bfloat16, torch.float32)


def get_unsupported_reason(matmul: MatmulNode, sizes: SizeNodes, *, can_pad: bool) -> str | None:
    """`can_pad` says whether the `pad_matmul` pass will run afterwards."""
    left = get_fake_tensor(matmul.left)
    if left.ndim != 2:
        return "there is no batched float8 matmul"
    if left.dtype not in _CONVERTIBLE_DTYPES:
        return f"{format_dtype(left.dtype)} matmuls are not converted"
    if matmul.is_empty:
        return "the matmul is empty"
    if any(matmul.node.kwargs.get(name, 1) != 1 for name in ("alpha", "beta")):
        return "alpha or beta is not 1"
    if any(statically_known_true(size == 1) for size in matmul.sizes[1:]):
        return "K or N is 1, which no float8 kernel supports"
    if left.device.type == "cpu":
        return None
    if not has_float8_matmul(left.device):
        return f"{left.device} has no float8 matmul"
    can_pad = can_pad and matmul.get_hints() is not None
    for name, size in zip("KN", matmul.sizes[1:], strict=True):
        if not (is_multiple(size, CUDA_FLOAT8_ALIGNMENT) or (can_pad and sizes.can_materialize(size))):
            return f"CUDA requires {name} to be a multiple of 16, and {size} will not be padded"
    return None


def get_unsupported_operand_reason(matmul: MatmulNode, casts: CastPair) -> str | None:
    """Checks the operands that are already float8, and the resulting pair of dtypes."""
    dtypes = []
    for operand, contracted_dim, cast in zip((matmul.left, matmul.right), (-1, -2), casts, strict=True):
        chain = dequantization.find_chain(operand)
        if chain and not dequantization.can_fold_scales(chain, contracted_dim):
            return "an operand is already float8, with a dtype or scales that _scaled_mm does not support"
        dtypes.append(get_fake_tensor(chain.data).dtype if chain else cast.dtype)
    return "there is no e5m2 x e5m2 matmul" if set(dtypes) == {torch.float8_e5m2} else None
