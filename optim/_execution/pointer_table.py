"""The tables through which the Triton kernels find parameters, gradients and their blocks."""

import contextlib
import math
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from optim._execution.packing import Chunk, ParamsAndGrads
from optim._state.bucket import Bucket

_VECTOR_BYTES = 16


class PointerTable:
    """One row per parameter, with its address and its gradient's. The table's own address never changes."""

    def __init__(self, buckets: Iterable[Bucket], device: torch.device) -> None:
        param_indices = sorted({grid.param_index for bucket in buckets for grid in bucket.grids})
        self.rows = {param_index: row for row, param_index in enumerate(param_indices)}
        self.pointers = torch.empty(2 * len(param_indices), dtype=torch.int64, device=device)
        self.is_aligned = False
        self._uploaded_pointers: list[int] = []

    @contextlib.contextmanager
    def bind_tensors(self, tensors: ParamsAndGrads) -> Iterator[None]:
        """A tensor that is not contiguous float32 is replaced by a copy. Parameters are copied back."""
        pointers: list[int] = []
        grad_copies, param_copies = [], []
        for param_index in self.rows:
            param, grad = tensors.params[param_index], tensors.grads[param_index]
            if grad is None:
                pointers += 0, 0
                continue
            if not param.is_contiguous():
                param_copies.append((param, param := param.contiguous()))
            if not grad.is_contiguous() or grad.dtype is not torch.float32 or grad.is_neg():
                grad_copies.append(grad := grad.resolve_neg().float().contiguous())
            pointers += param.data_ptr(), grad.data_ptr()
        if pointers != self._uploaded_pointers:
            self._uploaded_pointers = []  # in case the copy is interrupted
            self.pointers.copy_(torch.tensor(pointers, device="cpu"), non_blocking=True)
            self._uploaded_pointers, self.is_aligned = pointers, math.gcd(*pointers) % _VECTOR_BYTES == 0
        yield
        for param, copy in param_copies:
            param.copy_(copy)

    def create_block_table(self, chunk: Chunk) -> tuple[Tensor, bool]:
        """Returns each block's row in this table, offset and row stride, and whether its rows are aligned."""
        row_strides = {
            grid.param_index: grid.matrix_shape[1] if grid.is_matrix else grid.block_shape[1]
            for grid in chunk.bucket.grids
        }
        entries = []
        for block in chunk.blocks:
            stride = row_strides[block.param_index]
            entries.append((self.rows[block.param_index], block.rect.top * stride + block.rect.left, stride))
        elements_per_vector = _VECTOR_BYTES // torch.float32.itemsize
        is_aligned = all(math.gcd(offset, stride) % elements_per_vector == 0 for _, offset, stride in entries)
        return torch.tensor(entries, device="cpu").to(self.pointers.device, non_blocking=True), is_aligned
