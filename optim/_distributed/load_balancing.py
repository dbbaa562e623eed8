"""Assigns each run of blocks to one rank, so that ranks have equal work and state."""

import heapq
import math
import zlib
from collections.abc import Hashable, Iterable, Sequence

from optim._algorithm.state import StateSpec, count_state_bytes

# The multiply-adds that take as long as a GPU needs to read and write one byte of state.
_MULTIPLY_ADDS_PER_BYTE = 256
_MATMULS_PER_REFRESH = 11


def count_multiply_adds(shape: tuple[int, int], factor_sizes: Iterable[int], refresh_period: int) -> int:
    """Of one block in an average step."""
    return sum(
        2 * size * math.prod(shape) + _MATMULS_PER_REFRESH * size**3 // refresh_period
        for size in factor_sizes
    )


def estimate_block_cost(spec: StateSpec, multiply_add_count: int) -> int:
    return multiply_add_count + _MULTIPLY_ADDS_PER_BYTE * count_state_bytes(spec)


class LoadBalancer:
    """A block keeps its owner, so its state never moves. Equal calls give equal owners on all ranks."""

    def __init__(self, rank_count: int) -> None:
        self.owners: dict[Hashable, list[int]] = {}  # for each grid, the owner of each run
        self.digest = 0  # of `owners`, for comparing ranks
        self._loads = [(0, rank) for rank in range(rank_count)]  # a heap

    def assign_owners(self, grids: Sequence[tuple[Hashable, Sequence[int], int]]) -> None:
        """Takes each grid's key, run lengths and cost per block. The costliest runs are assigned first."""
        for key, run_lengths, cost in sorted(grids, key=lambda grid: -grid[1][0] * grid[2]):
            if key in self.owners:
                continue
            owners, loads = [], list(self._loads)
            for run_length in run_lengths:
                load, rank = loads[0]
                heapq.heapreplace(loads, (load + run_length * cost, rank))
                owners.append(rank)
            digest = zlib.crc32(repr((key, owners)).encode(), self.digest)
            self.owners[key], self._loads, self.digest = owners, loads, digest
