"""Which matmuls have a symmetric result, and which of those the kernels support."""

import torch
from torch import Tensor, fx

from inductor_ext import _compat
from inductor_ext._fx.graph import get_fake_tensor, is_batch_reshape, strip_transposes
from inductor_ext._fx.matmul import MatmulNode
from inductor_ext._fx.shapes import get_static_size
from inductor_ext._ops import row_panels
from inductor_ext._ops.devices import has_cuda_capability
from inductor_ext._ops.symmetric import KERNEL_ALIGNMENT, KERNEL_DTYPES, KERNEL_MIN_CAPABILITY


def is_gram_matmul(matmul: MatmulNode) -> bool:
    """Returns whether `matmul` is `x @ x.mT` or `x.mT @ x`."""
    left, is_left_transposed = _find_source(matmul.left)
    right, is_right_transposed = _find_source(matmul.right)
    return not matmul.has_bias and left == right and is_left_transposed != is_right_transposed


def _find_source(node: fx.Node) -> tuple[tuple[fx.Node, list[torch.dtype]], bool]:
    """Looks through the views of `torch.matmul` and the casts of autocast.

    Returns the source node with the dtypes that it is cast to, and whether `node` is its transpose.
    """
    dtypes, is_transposed = [], False
    while True:
        node, is_transposed_again = strip_transposes(node)
        is_transposed ^= is_transposed_again
        if node.target is torch.ops.prims.convert_element_type.default:
            dtypes.append(get_fake_tensor(node).dtype)
        elif not is_batch_reshape(node):
            return (node, dtypes), is_transposed
        node = node.all_input_nodes[0]


def get_unsupported_reason(left: Tensor) -> str | None:
    if _compat.is_aot_compilation():
        return "an AOTInductor package cannot call the kernel"
    if row_panels.is_supported(left):
        return None
    if not left.is_cuda or left.dtype not in KERNEL_DTYPES:
        return "the kernels require 16-bit operands on CUDA, or float32 or float64 on a CPU"
    if not has_cuda_capability(left.device, KERNEL_MIN_CAPABILITY):
        return "the kernel requires compute capability 8.0"
    n, k = (get_static_size(size) or 0 for size in left.shape[-2:])
    if not k or n % KERNEL_ALIGNMENT or k % KERNEL_ALIGNMENT:
        return f"the kernel requires static sizes that are multiples of {KERNEL_ALIGNMENT}"
    return None
