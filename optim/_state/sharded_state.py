"""State tensors of which a rank holds a part, in the form that `torch.distributed.checkpoint` saves."""

import copy
import dataclasses
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any, Self

import torch
from torch import Tensor

from optim._state.blocks import BlockGrid

aten = torch.ops.aten

type Shards = dict[tuple[int, ...], Tensor]  # by their offsets in the full tensor

_ADVICE = "Save it with torch.distributed.checkpoint, or call optimizer.full_state_dict() on every rank."
_COPY_OPERATORS = (aten.detach.default, aten.clone.default, aten._to_copy.default)


class ShardedState(Tensor):
    """Has the shape of the full tensor. It can be copied and checkpointed, and raises for anything else."""

    local_shards: Shards

    @staticmethod
    def __new__(
        cls, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device, local_shards: Shards
    ) -> Self:
        tensor = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        tensor.local_shards = local_shards
        return tensor

    @classmethod
    def from_blocks(cls, grid: BlockGrid, blocks: Tensor, is_elementwise: bool) -> Self:
        """`blocks` is one state tensor of `grid.local_blocks`. Only elementwise state has partial blocks."""
        assert grid.full_block_shape
        shape = *grid.shape, *(grid.full_block_shape if is_elementwise else blocks.shape[1:])
        first_column = grid.shard_offset if is_elementwise else 0
        local_indices = {block.block_index for block in grid.local_blocks}
        runs = [run for run in grid.get_runs() if run[0].block_index in local_indices]
        offsets = [(*divmod(run[0].block_index, grid.shape[1]), 0, first_column) for run in runs]
        # A run lies along the grid's row, unless the grid has one column.
        shards = (shard.unsqueeze(int(grid.shape[1] == 1)) for shard in blocks.split(list(map(len, runs))))
        return cls(shape, blocks.dtype, blocks.device, dict(zip(offsets, shards, strict=True)))

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"ShardedState(shape={tuple(self.shape)}, dtype={self.dtype}, shards={len(self.local_shards)})"

    def _map_shards(self, function: Callable[[Tensor], Tensor]) -> "ShardedState":
        like = function(torch.empty(0, dtype=self.dtype, device=self.device))
        shards = {offsets: function(shard) for offsets, shard in self.local_shards.items()}
        return ShardedState(self.shape, like.dtype, like.device, shards)

    @classmethod
    def __torch_dispatch__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if function in _COPY_OPERATORS:
            return args[0]._map_shards(lambda shard: function(shard, **(kwargs or {})))
        if function is aten.new_empty.default and tuple(args[1]) == args[0].shape:
            # `async_save` stages a tensor with this call, and then copies the `local_shards` attribute.
            return ShardedState(args[0].shape, args[0].dtype, kwargs.get("device") or args[0].device, {})
        raise RuntimeError(f"{function} got only one rank's shards of an optimizer's state. {_ADVICE}")

    def __deepcopy__(self, memo: Any) -> "ShardedState":
        return self._map_shards(Tensor.clone)

    def __reduce_ex__(self, protocol: Any) -> Any:
        # A file that one rank writes would look complete, and the loss would show only on resuming.
        raise RuntimeError(
            f"This state_dict holds only one rank's shards of the optimizer's state. {_ADVICE}"
        )

    def __create_chunk_list__(self) -> list[Any]:
        from torch.distributed.checkpoint import ChunkStorageMetadata

        return [
            ChunkStorageMetadata(torch.Size(offsets), shard.shape)
            for offsets, shard in self.local_shards.items()
        ]

    def __create_write_items__(self, name: str, _: object) -> list[Any]:
        from torch.distributed.checkpoint import metadata, planner

        properties = metadata.TensorProperties(self.dtype)
        return [
            planner.WriteItem(
                metadata.MetadataIndex(name, chunk.offsets),
                planner.WriteItemType.SHARD,
                tensor_data=planner.TensorWriteData(chunk, copy.copy(properties), self.shape),
            )
            for chunk in self.__create_chunk_list__()
        ]

    def __get_tensor_shard__(self, index: Any) -> Tensor:
        return self.local_shards[tuple(index.offset)]


# `async_save` may send the tensor to another process of the same rank.
ForkingPickler.register(
    ShardedState,
    lambda tensor: (ShardedState, (tensor.shape, tensor.dtype, tensor.device, tensor.local_shards)),
)


def is_dtensor(tensor: Tensor) -> bool:
    return hasattr(tensor, "device_mesh")  # importing the class takes a second


def to_local(tensor: Any) -> Tensor:
    return tensor.to_local() if is_dtensor(tensor) else tensor


def distribute_like(local_tensor: Tensor, param: Any) -> Tensor:
    """Wraps a contiguous `local_tensor`, without a copy, in a tensor that is distributed as `param` is."""
    if not is_dtensor(param):
        return local_tensor
    from torch.distributed.tensor import DTensor

    strides = torch.empty(param.shape, device="meta").stride()
    spec = dataclasses.replace(param._spec, tensor_meta=param._spec.tensor_meta._replace(stride=strides))
    # `DTensor.from_local` would copy a CPU-offloaded shard to the mesh's device.
    return DTensor(local_tensor, spec, requires_grad=False)


def get_local_shards(tensor: Any) -> Shards:
    """Of a `ShardedState`, a DTensor or a plain tensor."""
    if isinstance(tensor, ShardedState):
        return tensor.local_shards
    offsets = tensor.__create_chunk_list__()[0].offsets if is_dtensor(tensor) else (0,) * tensor.ndim
    return {tuple(offsets): to_local(tensor)}


def match_shards(target: Tensor, source: Tensor) -> list[tuple[Tensor, Tensor]] | None:
    """Pairs each shard of `target` with the same elements of `source`. Returns None if `source` lacks any."""
    source_shards, pairs = get_local_shards(source), []
    for offsets, shard in get_local_shards(target).items():
        if not shard.numel():
            continue
        for source_offsets in [offsets] if offsets in source_shards else source_shards:
            candidate = source_shards[source_offsets]
            starts = [
                offset - source_offset for offset, source_offset in zip(offsets, source_offsets, strict=True)
            ]
            slices = tuple(
                slice(start, start + size) for start, size in zip(starts, shard.shape, strict=True)
            )
            if all(start >= 0 for start in starts) and candidate[slices].shape == shard.shape:
                pairs.append((shard, candidate[slices]))
                break
        else:
            return None
    return pairs
