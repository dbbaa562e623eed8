"""The metadata of a tensor argument, from which a step is traced."""

import math
from dataclasses import dataclass
from typing import Self

import torch


@dataclass(frozen=True)
class TensorSpec:
    """Everything about a strided tensor except its values and its address."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    device: torch.device

    @classmethod
    def from_tensor(cls, tensor: torch.Tensor) -> Self:
        return cls(tensor.dtype, tuple(tensor.shape), tensor.stride(), tensor.device)

    def create_empty(self) -> torch.Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=self.device)

    @property
    def span_bytes(self) -> int:
        """The distance from the start of the first element to the end of the last."""
        if 0 in self.shape:
            return 0
        last_offset = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return (last_offset + 1) * self.dtype.itemsize

    @property
    def is_contiguous(self) -> bool:
        dims = enumerate(zip(self.shape, self.strides, strict=True))
        return all(size == 1 or stride == math.prod(self.shape[dim + 1 :]) for dim, (size, stride) in dims)

    @property
    def is_expanded(self) -> bool:
        pairs = zip(self.shape, self.strides, strict=True)
        return self.span_bytes > 0 and any(size > 1 and stride == 0 for size, stride in pairs)
