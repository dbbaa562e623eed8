"""A bucket stores the state of all blocks with the same shape, dtype and device, in one tensor per key."""

from typing import NamedTuple

import torch
from torch import Tensor

from optim._algorithm.state import StateSpec
from optim._algorithm.stochastic_rounding import compute_block_seed
from optim._state.blocks import BlockGrid

type StateDict = dict[str, Tensor]


class BucketKey(NamedTuple):
    """What the blocks of a bucket have in common."""

    shape: tuple[int, int]
    is_matrix: bool
    dtype: torch.dtype  # of the parameters
    device: torch.device
    # Parameters that share memory go to different buckets, or one's update would overwrite the other's.
    alias_index: int = 0

    @classmethod
    def from_grid(cls, grid: BlockGrid, param: Tensor, alias_index: int = 0) -> "BucketKey":
        return cls(grid.block_shape, grid.is_matrix, param.dtype.to_real(), param.device, alias_index)


class Bucket:
    """Each tensor in `state` has the shape (block count, *spec.shape)."""

    def __init__(self, key: BucketKey, spec: StateSpec, grids: list[BlockGrid], group_index: int) -> None:
        self.key, self.spec, self.grids, self.group_index = key, spec, grids, group_index
        self.blocks = [block for grid in grids for block in grid.local_blocks]
        self.state: StateDict = {}
        for name, (shape, dtype, initial_value, *_) in spec.items():
            tensor = self.state[name] = torch.zeros(
                (len(self.blocks), *shape), dtype=dtype, device=key.device
            )
            if initial_value == "ones":
                tensor.fill_(1)
            elif initial_value == "identity":
                tensor.copy_(torch.eye(shape[0], dtype=torch.float32, device=key.device))
            elif initial_value == "block_seed":
                tensor.copy_(torch.tensor(self._compute_seeds(), dtype=dtype, device="cpu").view_as(tensor))
        self.max_block_numel = max(
            tensor_spec.shape[0] * tensor_spec.shape[1] for tensor_spec in spec.values()
        )

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.state.values())

    def split_saved_state(self) -> list[StateDict]:
        """For each grid, views of its part of the state that checkpoints hold."""
        block_counts = [len(grid.local_blocks) for grid in self.grids]
        names = [name for name, tensor_spec in self.spec.items() if tensor_spec.is_saved]
        parts = zip(*(self.state[name].split(block_counts) for name in names), strict=True)
        return [dict(zip(names, tensors, strict=True)) for tensors in parts]

    def _compute_seeds(self) -> list[int]:
        return [
            compute_block_seed(
                self.group_index, grid.param_index, grid.grid_index, block.block_index + grid.shard_offset
            )
            for grid in self.grids
            for block in grid.local_blocks
        ]
