"""Finds the fewest strided copies that move a list of blocks. On a GPU each copy may be a kernel launch."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from torch import Tensor

from optim._state.blocks import BlockInfo, Rect


class StridedCopy(NamedTuple):
    """Consecutive blocks of the list that form a regular grid in one tensor."""

    tensor_index: int
    span: slice  # in the list
    rects: tuple[Rect, ...]  # empty for a block that is the whole tensor
    grid_shape: tuple[int, int] = (1, 1)

    def view_blocks(self, tensor: Tensor) -> Tensor | None:
        """None if the tensor's strides allow no view, as for a partitioned `channels_last` weight."""
        if not self.rects:
            return tensor
        if tensor.ndim > 2 and not tensor.is_contiguous():
            return None
        row_stride, column_stride = (
            tensor.stride() if tensor.ndim == 2 else (tensor.numel() // len(tensor), 1)
        )
        first, last = self.rects[0], self.rects[-1]
        row_step = (last.top - first.top) // max(1, self.grid_shape[0] - 1)
        column_step = (last.left - first.left) // max(1, self.grid_shape[1] - 1)
        return tensor.as_strided(
            (*self.grid_shape, *first.shape),
            (row_step * row_stride, column_step * column_stride, row_stride, column_stride),
            tensor.storage_offset() + first.top * row_stride + first.left * column_stride,
        )


def plan_copies(blocks: Sequence[BlockInfo]) -> Iterator[StridedCopy]:
    start = 0
    for tensor_index, tensor_blocks in itertools.groupby(blocks, lambda block: block.tensor_index):
        rects = [block.rect for block in tensor_blocks if not block.is_whole_tensor]
        for grid_rects, grid_shape in _split_into_grids(rects) if rects else [([], (1, 1))]:
            block_count = max(1, len(grid_rects))
            yield StridedCopy(tensor_index, slice(start, start + block_count), tuple(grid_rects), grid_shape)
            start += block_count


def _split_into_grids(rects: list[Rect]) -> Iterator[tuple[list[Rect], tuple[int, int]]]:
    """Splits each row into evenly spaced segments, and stacks the segments that repeat at even distances."""
    rows = (row for _, row in itertools.groupby(rects, lambda rect: rect.top))
    segments = (segment for row in rows for segment in _split_evenly_spaced(row, lambda rect: rect.left))
    for _, similar in itertools.groupby(segments, lambda segment: [rect.left for rect in segment]):
        for grid in _split_evenly_spaced(similar, lambda segment: segment[0].top):
            yield list(itertools.chain(*grid)), (len(grid), len(grid[0]))


def _split_evenly_spaced[T](items: Iterable[T], get_start: Callable[[T], int]) -> Iterator[list[T]]:
    """In each result, the starts increase by a constant step."""
    group: list[T] = []
    for item in items:
        if group:
            step = get_start(item) - get_start(group[-1])
            if step <= 0 or (len(group) > 1 and step != get_start(group[1]) - get_start(group[0])):
                yield group
                group = []
        group.append(item)
    yield group
