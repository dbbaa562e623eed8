"""Moves blocks between their owners and the ranks that hold the parameters, in a few large collectives.

The blocks of an exchange are divided into rounds of about equal size. A round's collective starts as soon as
this rank has updated its blocks of that round, and overlaps the updates of later rounds.
"""

import itertools
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from optim._state.blocks import BlockInfo, Rect, merge_run

_BYTES_PER_ROUND = 2**25
_MAX_ROUND_COUNT = 16
_ALIGNMENT_BYTES = 16
# Received rounds that may wait to be unpacked. More would cost memory and hide no latency.
_MAX_PENDING_COUNT = 2


class Transfer(NamedTuple):
    """A rectangle of a run's parameter or gradient that is sent between two ranks."""

    block: BlockInfo  # from `merge_run`
    rect: Rect  # in the unsharded parameter
    dtype: torch.dtype
    is_grad: bool = False
    shard_rect: Rect | None = None  # the same rectangle in the shard that holds it
    run_length: int = 1

    @classmethod
    def from_run(cls, run: Sequence[BlockInfo], dtype: torch.dtype) -> "Transfer":
        block = merge_run(run)
        return cls(block, block.rect, dtype, run_length=len(run))

    @property
    def local_rect(self) -> Rect:
        return self.shard_rect or self.rect

    @property
    def nbytes(self) -> int:
        return math.prod(self.rect.shape) * self.dtype.itemsize


# For each rank, the transfers that go to it or come from it.
type TransfersByRank = list[list[Transfer]]


def split_into_rounds(transfers: Sequence[Transfer], rank_count: int) -> list[TransfersByRank]:
    """Sorts transfers of whole runs by round and owner. Each owner keeps its order, in equal parts."""
    by_owner = [[each for each in transfers if each.block.owner == rank] for rank in range(rank_count)]
    total_bytes = sum(transfer.nbytes for transfer in transfers)
    round_count = min(math.ceil(total_bytes / _BYTES_PER_ROUND), _MAX_ROUND_COUNT, max(map(len, by_owner)))
    bytes_per_part = max(sum(transfer.nbytes for transfer in owned) for owned in by_owner) / round_count
    rounds: list[TransfersByRank] = [[[] for _ in by_owner] for _ in range(round_count)]
    for owner, owned in enumerate(by_owner):
        for transfer, end in zip(owned, itertools.accumulate(each.nbytes for each in owned), strict=True):
            rounds[int((end - transfer.nbytes / 2) / bytes_per_part)][owner].append(transfer)
    return [round_transfers for round_transfers in rounds if any(round_transfers)]


def count_buffer_bytes(transfers: Iterable[Transfer]) -> int:
    return sum(transfer.nbytes + -transfer.nbytes % _ALIGNMENT_BYTES for transfer in transfers)


def _split_buffer(buffer: Tensor, *transfer_lists: list[Transfer]) -> Iterator[tuple[Transfer, Tensor]]:
    start = 0
    for transfer in itertools.chain(*transfer_lists):
        yield transfer, buffer[start : start + transfer.nbytes].view(transfer.dtype).view(transfer.rect.shape)
        start += count_buffer_bytes([transfer])


class Exchange:
    """Sends updated blocks to other ranks.

    In each step, call `begin`, then `wait_for_blocks` and `send_blocks` around each update, then `finish`.
    Every rank starts the same collectives in the same order, however its own blocks are chunked.
    """

    def __init__(self, transfers: Sequence[Transfer], process_group: Any, device: torch.device) -> None:
        self._process_group, self._rank, self._device = process_group, process_group.rank(), device
        self._rounds = split_into_rounds(transfers, process_group.size())
        self._round_index_by_id = {
            (
                transfer.block.param_index,
                transfer.block.grid_index,
                transfer.block.block_index + offset,
            ): index
            for index, by_owner in enumerate(self._rounds)
            for transfer in by_owner[self._rank]
            for offset in range(transfer.run_length)
        }

    def begin(self, params: list[Any], grads: list[Any]) -> None:
        """The lists are indexed by `BlockInfo.tensor_index`."""
        self._params, self._grads = params, grads
        self._remaining_counts = [
            sum(each.run_length for each in by_owner[self._rank]) for by_owner in self._rounds
        ]
        self._sent_count = 0
        self._pending: deque[tuple[Any, Iterator[tuple[Transfer, Tensor]]]] = deque()

    def wait_for_blocks(self, blocks: Iterable[BlockInfo]) -> None:
        """Waits until the blocks' parameters and gradients are in the lists that `begin` got."""

    def send_blocks(self, blocks: Iterable[BlockInfo]) -> None:
        """Marks the blocks as updated, and starts each round that is then complete."""
        for index in self._find_round_indices(blocks):
            self._remaining_counts[index] -= 1
        while self._sent_count < len(self._rounds) and not self._remaining_counts[self._sent_count]:
            self._pending.append(self._start_round(self._sent_count))
            self._sent_count += 1
            self._wait_and_unpack(_MAX_PENDING_COUNT)

    def finish(self) -> None:
        self._remaining_counts = [0] * len(self._rounds)
        self.send_blocks(())
        self._wait_and_unpack(0)
        del self._params, self._grads

    def _find_round_indices(self, blocks: Iterable[BlockInfo]) -> list[int]:
        """One for each of the blocks that this exchange sends."""
        ids = ((block.param_index, block.grid_index, block.block_index) for block in blocks)
        return [index for index in map(self._round_index_by_id.get, ids) if index is not None]

    def _wait_and_unpack(self, max_pending_count: int) -> None:
        while len(self._pending) > max_pending_count:
            work, received = self._pending.popleft()
            work.wait()
            for transfer, values in received:
                if self._grads[transfer.block.param_index] is not None:
                    transfer.local_rect.write(self._params[transfer.block.param_index], values)

    def _allocate_buffer(self, nbytes: int) -> Tensor:
        return torch.empty(nbytes, dtype=torch.uint8, device=self._device)

    def _start_round(self, index: int) -> tuple[Any, Iterator[tuple[Transfer, Tensor]]]:
        """Returns the collective's handle, and the views into which it receives."""
        raise NotImplementedError


class ReplicaExchange(Exchange):
    """Every rank holds whole parameters, and all-gathers the blocks that their owners have updated."""

    def _start_round(self, index: int) -> tuple[Any, Iterator[tuple[Transfer, Tensor]]]:
        by_owner = self._rounds[index]
        nbytes = max(map(count_buffer_bytes, by_owner))
        sent, parts = (
            self._allocate_buffer(nbytes),
            self._allocate_buffer(nbytes * len(by_owner)).chunk(len(by_owner)),
        )
        for transfer, values in _split_buffer(sent, by_owner[self._rank]):
            values.copy_(transfer.rect.read(self._params[transfer.block.param_index]))
        work = dist.all_gather(list(parts), sent, self._process_group, async_op=True)
        other_ranks = (rank for rank in range(len(by_owner)) if rank != self._rank)
        return work, (pair for rank in other_ranks for pair in _split_buffer(parts[rank], by_owner[rank]))


class ShardExchange(Exchange):
    """Each rank holds a shard. Owners collect their blocks and gradients, and return updated blocks."""

    def __init__(
        self,
        transfers: Sequence[Transfer],
        process_group: Any,
        device: torch.device,
        intersect_with_shard: Callable[[BlockInfo, int], tuple[Rect, Rect] | None],
        grad_dtypes: dict[int, torch.dtype],
    ) -> None:
        """`intersect_with_shard(block, rank)` gives a transfer's two rectangles, or None without overlap."""
        super().__init__(transfers, process_group, device)
        self._grad_dtypes = grad_dtypes  # by `param_index`

        def select_parts(owned: list[Transfer], rank: int) -> list[Transfer]:
            pairs = ((transfer, intersect_with_shard(transfer.block, rank)) for transfer in owned)
            return [
                transfer._replace(rect=rects[0], shard_rect=rects[1]) for transfer, rects in pairs if rects
            ]

        # For each round and peer: this rank's shards of the peer's blocks, and its shards of this rank's.
        self._local_parts = [
            [select_parts(owned, self._rank) for owned in by_owner] for by_owner in self._rounds
        ]
        self._owned = [
            [select_parts(by_owner[self._rank], rank) for rank in range(process_group.size())]
            for by_owner in self._rounds
        ]

    def begin(self, params: list[Any], grads: list[Any]) -> None:
        super().begin(params, grads)
        self._collecting = {}
        for index, (local_parts, owned) in enumerate(zip(self._local_parts, self._owned, strict=True)):
            self._collecting[index] = self._start_all_to_all(
                self._add_grads(local_parts), self._add_grads(owned), self._read_shard
            )

    def wait_for_blocks(self, blocks: Iterable[BlockInfo]) -> None:
        for index in sorted(self._collecting.keys() & self._find_round_indices(blocks)):
            work, received = self._collecting.pop(index)
            work.wait()
            for (block, rect, _, is_grad, *_), values in received:
                # A chunk packs the parameters of all its blocks, and the gradients of those that have one.
                if is_grad and self._grads[block.param_index] is None:
                    continue
                tensors = self._grads if is_grad else self._params
                if tensors[block.tensor_index] is None:
                    tensors[block.tensor_index] = values.new_empty(block.rect.shape)
                tensors[block.tensor_index][rect.relative_to(block.rect).slices] = values

    def finish(self) -> None:
        super().finish()
        for work, _ in self._collecting.values():
            work.wait()
        self._collecting = {}

    def _start_round(self, index: int) -> tuple[Any, Iterator[tuple[Transfer, Tensor]]]:
        result = self._start_all_to_all(
            self._owned[index], self._local_parts[index], self._read_collected_block
        )
        for block, *_ in self._rounds[index][self._rank]:
            self._params[block.tensor_index] = self._grads[block.tensor_index] = None
        return result

    def _read_shard(self, transfer: Transfer) -> Tensor | None:
        if self._grads[index := transfer.block.param_index] is None:
            return None
        return transfer.local_rect.read((self._grads if transfer.is_grad else self._params)[index])

    def _read_collected_block(self, transfer: Transfer) -> Tensor:
        return self._params[transfer.block.tensor_index][
            transfer.rect.relative_to(transfer.block.rect).slices
        ]

    def _add_grads(self, by_rank: TransfersByRank) -> TransfersByRank:
        def for_grad(transfer: Transfer) -> Transfer:
            return transfer._replace(dtype=self._grad_dtypes[transfer.block.param_index], is_grad=True)

        return [
            [each for transfer in transfers for each in (transfer, for_grad(transfer))]
            for transfers in by_rank
        ]

    def _start_all_to_all(
        self, outgoing: TransfersByRank, incoming: TransfersByRank, read: Callable[[Transfer], Tensor | None]
    ) -> tuple[Any, Iterator[tuple[Transfer, Tensor]]]:
        sent_sizes, received_sizes = (
            list(map(count_buffer_bytes, by_rank)) for by_rank in (outgoing, incoming)
        )
        sent, received = self._allocate_buffer(sum(sent_sizes)), self._allocate_buffer(sum(received_sizes))
        for transfer, values in _split_buffer(sent, *outgoing):
            if (source := read(transfer)) is not None:
                values.copy_(source)
        work = dist.all_to_all_single(
            received, sent, received_sizes, sent_sizes, self._process_group, async_op=True
        )
        return work, _split_buffer(received, *incoming)
