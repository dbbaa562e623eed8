"""Detects arguments of a compiled step that overlap in memory."""

import functools
import math
from collections.abc import Sequence, Set

import torch

from inductor_ext._step.tensor_spec import TensorSpec


class OverlapCheck:
    """Raises `ValueError` if an argument that the step mutates shares memory with another argument.

    The code was compiled for distinct tensors, so it may reorder their reads and writes.
    """

    def __init__(self, specs: Sequence[TensorSpec], mutated_indices: Set[int]) -> None:
        self._specs = specs
        self._mutated = mutated_indices
        self._spans = [spec.span_bytes for spec in specs]
        self._checked = [index for index, span in enumerate(self._spans) if span and mutated_indices]
        for index in mutated_indices:
            if specs[index].is_expanded:
                raise ValueError(f"the step writes to tensor {index} of its arguments, which is expanded")

    def __call__(self, tensors: Sequence[torch.Tensor]) -> None:
        starts = sorted([(tensors[index].data_ptr(), index) for index in self._checked])
        end = 0
        for count, (start, index) in enumerate(starts):
            if start < end:
                for other_start, other_index in starts[:count]:
                    self._check_pair(other_index, index, start - other_start)
            end = max(end, start + self._spans[index])

    def _check_pair(self, first: int, second: int, byte_offset: int) -> None:
        if byte_offset >= self._spans[first] or (first not in self._mutated and second not in self._mutated):
            return
        if _has_overlap(self._specs[first], self._specs[second], byte_offset):
            raise ValueError(
                f"tensors {min(first, second)} and {max(first, second)} of the step's arguments overlap in "
                "memory, and the step writes to one of them: pass a clone"
            )


@functools.lru_cache(maxsize=4096)
def _has_overlap(first: TensorSpec, second: TensorSpec, byte_offset: int) -> bool:
    """Tests exactly, so that interleaved views such as column blocks are accepted.

    `second` starts `byte_offset` bytes after `first`.
    """
    if first.device != second.device:
        return False
    unit = math.gcd(first.dtype.itemsize, second.dtype.itemsize, byte_offset)
    unit_count = max(first.span_bytes, byte_offset + second.span_bytes) // unit
    is_used = torch.zeros(unit_count, dtype=torch.bool, device="cpu")

    def select_units(spec: TensorSpec, offset: int) -> torch.Tensor:
        width = spec.dtype.itemsize // unit
        shape = [size if stride else 1 for size, stride in zip(spec.shape, spec.strides, strict=True)]
        return is_used.as_strided([*shape, width], [*(stride * width for stride in spec.strides), 1], offset)

    select_units(first, 0).fill_(True)
    return bool(select_units(second, byte_offset // unit).any())
