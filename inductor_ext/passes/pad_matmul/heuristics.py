"""Whether padding is profitable. It uses only shapes and the device, so two compiles of a graph agree."""

import torch
from torch import fx

from inductor_ext._fx.graph import find_descendants, get_fake_tensor
from inductor_ext._fx.matmul import MatmulNode
from inductor_ext._fx.provenance import find_frozen_inputs
from inductor_ext._fx.shapes import has_contiguous_columns, is_multiple
from inductor_ext.passes.pad_matmul.padded_graph import PaddedGraph
from inductor_ext.passes.pad_matmul.padding import MatmulPadding, Padding

ALIGNMENT_BYTES = 16
_PROFITABLE_DEVICE_TYPES = ("cuda", "xpu")
# Estimates of the multiply-adds that must become faster to amortize each copied element, and the launches.
_MULTIPLY_ADDS_PER_COPIED_ELEMENT = 128
_MIN_MULTIPLY_ADDS = 2**29


def get_alignment(operand: torch.Tensor) -> int:
    """Returns the multiple of elements that tensor cores require, or 1 if they are not used."""
    if operand.dtype == torch.float32:
        uses_tensor_cores = operand.is_cuda and torch.backends.cuda.matmul.fp32_precision == "tf32"
    else:
        is_packed = operand.dtype == torch.float4_e2m1fn_x2
        uses_tensor_cores = operand.is_floating_point() and operand.dtype.itemsize <= 2 and not is_packed
    return ALIGNMENT_BYTES // operand.dtype.itemsize if uses_tensor_cores else 1


def is_misaligned(matmul: MatmulNode) -> bool:
    alignment = get_alignment(get_fake_tensor(matmul.left))
    return alignment > 1 and not all(is_multiple(size, alignment) for size in matmul.sizes)


def get_device_skip_reason(device: torch.device) -> str | None:
    return None if device.type in _PROFITABLE_DEVICE_TYPES else f"padding is not profitable on {device.type}"


class CostModel:
    """Compares a matmul's work with the copies that padding adds, given what is already padded."""

    def __init__(self, padded_graph: PaddedGraph) -> None:
        self._padded_graph = padded_graph
        frozen = find_frozen_inputs(padded_graph.graph)
        # Inductor constant-folds everything that depends only on frozen weights, their padding included.
        self._non_constant_nodes = find_descendants(
            padded_graph.graph, lambda node: node.op == "placeholder" and node not in frozen
        )

    def select_padding(self, matmul: MatmulNode, legal_padding: MatmulPadding) -> MatmulPadding:
        """Keeps the sizes that are contiguous in an operand or the result, and those already padded.

        Only a contiguous size misaligns the rows of a matrix. N is always contiguous in the result.
        """
        left, right = (self._padded_graph.get_padding(node) or (0, 0) for node in (matmul.left, matmul.right))
        is_left_column_major = has_contiguous_columns(get_fake_tensor(matmul.left))
        is_right_column_major = has_contiguous_columns(get_fake_tensor(matmul.right))
        pad_m = is_left_column_major or left[-2]
        pad_k = is_right_column_major or not is_left_column_major or left[-1] or right[-2]
        return MatmulPadding(
            legal_padding.m if pad_m else 0, legal_padding.k if pad_k else 0, legal_padding.n
        )

    def get_skip_reason(self, matmul: MatmulNode, padding: MatmulPadding) -> str | None:
        if (hints := matmul.get_hints()) is None:
            return "a size depends on data, so the gain is unknown"
        if reason := get_device_skip_reason(hints.device):
            return reason
        if not any(padding):
            return "no misaligned size is contiguous in memory"
        if matmul.is_scaled:
            return None  # CUDA has no kernel for a misaligned float8 matmul.
        m, k, n = hints.m, hints.k, hints.n
        copied_numel = (
            m * k * self._needs_copy(matmul.left, (padding.m, padding.k))
            + k * n * self._needs_copy(matmul.right, (padding.k, padding.n))
            + m * n * bool(padding.m or padding.n)
        )
        if hints.batch * (m * k * n - _MULTIPLY_ADDS_PER_COPIED_ELEMENT * copied_numel) < _MIN_MULTIPLY_ADDS:
            return "too small to amortize the copies"
        return None

    def _needs_copy(self, operand: fx.Node, padding: Padding) -> bool:
        is_padded = self._padded_graph.get_padding(operand)[-2:] == padding
        return any(padding) and operand in self._non_constant_nodes and not is_padded
