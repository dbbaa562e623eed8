"""How a parameter is partitioned into blocks.

Positions refer to the parameter's matrix view: (first dimension, all other dimensions), with a complex number
as two columns. With batch dimensions, the matrices are stacked vertically. `Rect.read` and `Rect.write` then
take the parameter with its batch dimensions flattened into the rows.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise, product
from typing import NamedTuple

import torch
from torch import Tensor

from optim.configs import MAX_ASPECT_RATIO

# Below this size of the short side, the per-block scalars would be a large part of the state.
_MIN_SIZE_FOR_ASPECT_LIMIT = 4


class Rect(NamedTuple):
    """A rectangle in a tensor's matrix view."""

    top: int
    bottom: int
    left: int
    right: int

    @property
    def shape(self) -> tuple[int, int]:
        return self.bottom - self.top, self.right - self.left

    @property
    def slices(self) -> tuple[slice, slice]:
        return slice(self.top, self.bottom), slice(self.left, self.right)

    def intersect(self, other: "Rect") -> "Rect | None":
        top, left = max(self.top, other.top), max(self.left, other.left)
        rect = Rect(top, min(self.bottom, other.bottom), left, min(self.right, other.right))
        return rect if min(rect.shape) > 0 else None

    def relative_to(self, outer: "Rect") -> "Rect":
        return Rect(
            self.top - outer.top, self.bottom - outer.top, self.left - outer.left, self.right - outer.left
        )

    def read(self, tensor: Tensor) -> Tensor:
        channels, columns = self._select_channels(tensor)
        return channels.flatten(1)[:, columns]

    def write(self, tensor: Tensor, block: Tensor) -> None:
        channels, columns = self._select_channels(tensor)
        matrix = channels.flatten(1)
        matrix[:, columns] = block
        if matrix.data_ptr() != channels.data_ptr():
            channels.copy_(matrix.view(channels.shape))

    def _select_channels(self, tensor: Tensor) -> tuple[Tensor, slice]:
        """The smallest slice of the first two dimensions that holds the rectangle, and its columns there.

        `flatten` copies a tensor such as a `channels_last` weight, so it should get no more than this.
        """
        channel_width = math.prod(tensor.shape[2:])
        first_channel, offset = divmod(self.left, channel_width)
        channels = tensor[self.top : self.bottom, first_channel : math.ceil(self.right / channel_width)]
        return channels, slice(offset, offset + self.shape[1])


class BlockInfo(NamedTuple):
    """A block's identity, and the address of its elements."""

    param_index: int  # in the parameter group
    grid_index: int
    block_index: int  # in the grid, row by row
    rect: Rect  # in the unsharded parameter, or for a local block that is collected from shards, in its run
    # In `ParamsAndGrads`. It differs from `param_index` for a block that is collected from shards.
    tensor_index: int
    is_whole_tensor: bool  # whether the block is all of that tensor
    owner: int | None = None  # the only rank that updates the block, if ranks divide the blocks


class BlockGrid(NamedTuple):
    """A parameter's blocks of one shape. Unequal parts give a parameter several grids."""

    param_index: int
    grid_index: int
    matrix_shape: tuple[int, int]  # of the parameter's matrix view
    shape: tuple[int, int]  # the number of blocks down and across
    block_shape: tuple[int, int]
    is_matrix: bool  # if not, the grid has one block, which is one row
    blocks: tuple[BlockInfo, ...]
    local_blocks: tuple[BlockInfo, ...]  # those that this rank updates
    batch_dims: int = 0
    # A run is consecutive blocks that form a rectangle. Ranks own, send and save whole runs, so that the many
    # small blocks of a thin matrix cost no more calls than one large block.
    run_lengths: tuple[int, ...] = (1,)
    # Set if ranks divide the state: the shape of an unsharded block, and this rank's first column in it.
    full_block_shape: tuple[int, int] | None = None
    shard_offset: int = 0

    def get_runs(self) -> list[tuple[BlockInfo, ...]]:
        return [self.blocks[start:stop] for start, stop in pairwise(accumulate(self.run_lengths, initial=0))]


def merge_run(run: Sequence[BlockInfo]) -> BlockInfo:
    """The run's first block, with the rectangle of the whole run."""
    first, last = run[0], run[-1].rect
    return first._replace(rect=first.rect._replace(bottom=last.bottom, right=last.right))


def view_as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def get_matrix_shape(param: Tensor, batch_dims: int = 0) -> tuple[int, int]:
    row_count = math.prod(param.shape[: batch_dims + 1])
    return row_count, param.numel() * (2 if param.is_complex() else 1) // max(1, row_count)


def create_flat_grid(param: Tensor, param_index: int) -> BlockGrid:
    """The whole parameter as one row, for elementwise updates."""
    row_count, column_count = matrix_shape = get_matrix_shape(param)
    blocks = (BlockInfo(param_index, 0, 0, Rect(0, row_count, 0, column_count), param_index, True),)
    return BlockGrid(
        param_index, 0, matrix_shape, (1, 1), (1, row_count * column_count), False, blocks, blocks
    )


def partition_into_blocks(
    param: Tensor,
    param_index: int,
    max_size: int,
    batch_dims: int = 0,
    row_sizes: Sequence[int] = (),
    column_sizes: Sequence[int] = (),
    *,
    limit_aspect_ratio: bool = False,
) -> list[BlockGrid]:
    """Divides each part of each matrix into the fewest near-equal blocks with sides of at most `max_size`.

    A matrix's parts have `row_sizes` rows and `column_sizes` columns. By default it has one part.
    `limit_aspect_ratio` also divides the long side of a thin part.
    """
    matrix_shape = get_matrix_shape(param, batch_dims)
    row_sizes = list(row_sizes or [param.shape[batch_dims]]) * math.prod(param.shape[:batch_dims])
    column_sizes = [size * (2 if param.is_complex() else 1) for size in column_sizes] or [matrix_shape[1]]

    def split_side(length: int, other_length: int) -> Iterator[range]:
        other_size = min((starts.step for starts in split_evenly(other_length, max_size)), default=0)
        is_limited = limit_aspect_ratio and other_size >= _MIN_SIZE_FOR_ASPECT_LIMIT
        return split_evenly(length, min(max_size, MAX_ASPECT_RATIO * other_size) if is_limited else max_size)

    grids: list[BlockGrid] = []
    parts = product(_group_offsets_by_size(row_sizes).items(), _group_offsets_by_size(column_sizes).items())
    for (part_height, part_tops), (part_width, part_lefts) in parts:
        for rows, columns in product(
            split_side(part_height, part_width), split_side(part_width, part_height)
        ):
            tops, lefts = (
                list(map(sum, product(part_tops, rows))),
                list(map(sum, product(part_lefts, columns))),
            )
            rects = (Rect(top, top + rows.step, left, left + columns.step) for top in tops for left in lefts)
            blocks = tuple(
                BlockInfo(param_index, len(grids), index, rect, param_index, rect.shape == matrix_shape)
                for index, rect in enumerate(rects)
            )
            adjacent = columns if len(lefts) > 1 else rows
            lengths = tuple(
                run.step for run in split_evenly(len(adjacent), max_size // adjacent.step) for _ in run
            )
            shapes = matrix_shape, (len(tops), len(lefts)), (rows.step, columns.step)
            run_lengths = lengths * (len(blocks) // len(adjacent))
            grids.append(
                BlockGrid(param_index, len(grids), *shapes, True, blocks, blocks, batch_dims, run_lengths)
            )
    return grids


def _group_offsets_by_size(part_sizes: Sequence[int]) -> dict[int, list[int]]:
    offsets_by_size = defaultdict(list)
    for size, end in zip(part_sizes, accumulate(part_sizes), strict=True):
        offsets_by_size[size].append(end - size)
    return offsets_by_size


def split_evenly(length: int, max_size: int) -> Iterator[range]:
    """Yields the starts of the longer parts and then of the shorter ones. A range's step is the size."""
    if not length:
        return
    size, longer_count = divmod(length, math.ceil(length / max_size))
    boundary = longer_count * (size + 1)
    if longer_count:
        yield range(0, boundary, size + 1)
    yield range(boundary, length, size)
