"""The interface through which the optimizers use other ranks."""

import contextlib
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from optim._distributed.collectives import Exchange, ReplicaExchange, ShardExchange, Transfer
from optim._distributed.consistency import RankMetadata, check_rank_consistency, describe_config
from optim._distributed.load_balancing import LoadBalancer
from optim._distributed.placements import get_sharding, intersect_with_shard
from optim._state.blocks import BlockGrid, BlockInfo, Rect, merge_run
from optim._state.sharded_state import ShardedState, is_dtensor, to_local
from optim._validation import Options, describe_param


class Distributor:
    """The no-op version: this process updates all of its blocks, and communicates with no other."""

    # Together they span all ranks that hold a shard or a replica of the parameters.
    process_groups: Sequence[Any] = ()

    def register_params(self, param_groups: list[Options]) -> None:
        """Raises for a parameter whose placement is not supported."""

    def assign_blocks(
        self,
        group_index: int,
        params: Sequence[Tensor],
        grids: list[BlockGrid],
        get_cost: Callable[[BlockGrid], int],
    ) -> list[BlockGrid]:
        """Returns the grids with their owners and `local_blocks`. `get_cost` gives the cost of one block."""
        return grids

    def create_exchanges(self, params: Sequence[Any], grids: list[BlockGrid]) -> list[Exchange]:
        """`grids` is a result of `assign_blocks`."""
        return []

    def broadcast_errors(self) -> contextlib.AbstractContextManager[None]:
        """Raises an error from its block on all ranks. The other ranks must call `check_step` next."""
        return contextlib.nullcontext()

    def check_step(self, optimizer: torch.optim.Optimizer, grads: list[list[Any]]) -> list[tuple[int, int]]:
        """Raises if ranks differ. Returns (group, parameter) indices of gradients that only others lack."""
        return []

    def reduce_max(self, values: Tensor) -> Tensor:
        """The elementwise maximum over all ranks. It may turn NaN into infinity."""
        return values

    def gather_full_tensor(self, tensor: Tensor, param: Tensor) -> Tensor:
        """Of one state tensor of `param`. A `ShardedState` is gathered on the CPU of every rank."""
        return tensor


class ProcessGroupDistributor(Distributor):
    """Divides the blocks of DTensor parameters over their mesh, and of the others over `process_group`."""

    def __init__(self, process_group: Any) -> None:
        if process_group is not None and not isinstance(process_group, dist.ProcessGroup):
            raise TypeError(
                f"process_group must be a process group that this rank belongs to, but got {process_group!r}"
            )
        self._replica_group: Any = process_group
        self._balancers: dict[Any, LoadBalancer] = {}

    def register_params(self, param_groups: list[Options]) -> None:
        for group_index, options in enumerate(param_groups):
            for param_index, param in enumerate(options["params"]):
                try:
                    get_sharding(param)
                except TypeError as error:
                    name = describe_param(options, group_index, param_index)
                    raise TypeError(f"{name} cannot be optimized: {error}") from None
        self._params = [param for options in param_groups for param in options["params"]]
        meshes = dict.fromkeys(param.device_mesh for param in self._params if is_dtensor(param))
        groups = dict.fromkeys(
            [self._replica_group, *(group for mesh in meshes for group in mesh.get_all_groups())]
        )
        self.process_groups = [group for group in groups if group is not None and group.size() > 1]

    def assign_blocks(
        self,
        group_index: int,
        params: Sequence[Tensor],
        grids: list[BlockGrid],
        get_cost: Callable[[BlockGrid], int],
    ) -> list[BlockGrid]:
        def get_key(grid: BlockGrid) -> Hashable:
            return group_index, grid.param_index, grid.grid_index, grid.block_shape, grid.shape

        owner_groups = self._select_owner_groups(params, grids)
        for group in dict.fromkeys(owner_groups.values()):
            divided = (grid for grid in grids if owner_groups.get(grid.param_index) is group)
            balancer = self._balancers.setdefault(group, LoadBalancer(group.size()))
            balancer.assign_owners([(get_key(grid), grid.run_lengths, get_cost(grid)) for grid in divided])

        # A run that is collected from shards is an additional tensor after the parameters.
        tensor_indices = itertools.count(len(params))
        assigned = []
        for grid in grids:
            param, sharding = params[grid.param_index], get_sharding(params[grid.param_index])
            if group := owner_groups.get(grid.param_index):
                owners = self._balancers[group].owners[get_key(grid)]
                grid = _set_owners(grid, owners, group.rank(), tensor_indices if sharding else None)
            elif sharding:
                grid = _restrict_to_shard(grid, param, sharding[0])
            assigned.append(grid)
        return assigned

    def create_exchanges(self, params: Sequence[Any], grids: list[BlockGrid]) -> list[Exchange]:
        # Blocks of one shape are updated together, so they are sent together. Only grids with owners have
        # the same block shape on every rank.
        grids_by_shape = defaultdict(list)
        for grid in grids:
            if grid.blocks[0].owner is not None:
                grids_by_shape[grid.block_shape].append(grid)
        transfers_by_group: defaultdict[tuple[Any, bool], list[Transfer]] = defaultdict(list)
        for grid in itertools.chain(*grids_by_shape.values()):
            param, sharding = params[grid.param_index], get_sharding(params[grid.param_index])
            key = (sharding[0], True) if sharding else (self._replica_group, False)
            transfers_by_group[key] += (
                Transfer.from_run(run, param.dtype.to_real()) for run in grid.get_runs()
            )

        batch_dims = {grid.param_index: grid.batch_dims for grid in grids}
        shardings: Any = {index: get_sharding(params[index]) for index in batch_dims}

        def intersect_block(block: BlockInfo, rank: int) -> tuple[Rect, Rect] | None:
            index = block.param_index
            group, dim = shardings[index]
            return intersect_with_shard(block.rect, params[index], batch_dims[index], dim, rank, group.size())

        exchanges: list[Exchange] = []
        for (group, is_sharded), transfers in transfers_by_group.items():
            device = params[transfers[0].block.param_index].device
            if not is_sharded:
                exchanges.append(ReplicaExchange(transfers, group, device))
                continue
            indices = {transfer.block.param_index for transfer in transfers}
            grad_dtypes = {i: (params[i].grad_dtype or params[i].dtype).to_real() for i in indices}
            exchanges.append(ShardExchange(transfers, group, device, intersect_block, grad_dtypes))
        return exchanges

    @contextlib.contextmanager
    def broadcast_errors(self) -> Iterator[None]:
        try:
            yield
        except (TypeError, ValueError, RuntimeError) as error:
            if self.process_groups:
                check_rank_consistency(
                    RankMetadata({}, [], str(error)), self.process_groups, self._params[0].device
                )
            raise

    def check_step(self, optimizer: torch.optim.Optimizer, grads: list[list[Any]]) -> list[tuple[int, int]]:
        digests = [balancer.digest for balancer in self._balancers.values()]
        config = describe_config(optimizer) | {"the assignment of blocks": str(digests)}
        missing = [[index for index, grad in enumerate(group_grads) if grad is None] for group_grads in grads]
        all_missing = check_rank_consistency(
            RankMetadata(config, missing), self.process_groups, self._params[0].device
        )
        return [
            (group_index, index)
            for group_index, indices in enumerate(all_missing)
            for index in indices
            if grads[group_index][index] is not None
        ]

    def reduce_max(self, values: Tensor) -> Tensor:
        values = values.nan_to_num(torch.inf, torch.inf)
        for group in self.process_groups:
            dist.all_reduce(values, dist.ReduceOp.MAX, group)
        return values

    def gather_full_tensor(self, tensor: Tensor, param: Tensor) -> Tensor:
        if not isinstance(tensor, ShardedState):
            return tensor
        sharding = get_sharding(param)
        group = sharding[0] if sharding else self._replica_group
        gathered: list[Any] = [None] * group.size()
        shards = {offsets: shard.to("cpu", copy=True) for offsets, shard in tensor.local_shards.items()}
        dist.all_gather_object(gathered, shards, group)
        full_tensor = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
        for offsets, shard in itertools.chain.from_iterable(map(dict.items, gathered)):
            full_tensor[
                tuple(slice(start, start + size) for start, size in zip(offsets, shard.shape, strict=True))
            ] = shard
        return full_tensor

    def _select_owner_groups(self, params: Sequence[Tensor], grids: list[BlockGrid]) -> dict[int, Any]:
        """The process group that divides each parameter's blocks, by `param_index`.

        Every rank updates its own replica or shard of the parameters that are not in the result.
        """
        is_matrix_by_index = {grid.param_index: grid.is_matrix for grid in grids}
        # Two owners of the same memory would overwrite each other's updates.
        alias_counts = Counter(to_local(params[index]).data_ptr() for index in is_matrix_by_index)
        has_replicas = self._replica_group is not None and self._replica_group.size() > 1
        owner_groups = {}
        for index, is_matrix in is_matrix_by_index.items():
            if sharding := get_sharding(params[index]):
                group, dim = sharding
                if is_matrix or dim:  # only a shard of dimension 0 is a contiguous part of a flat block
                    owner_groups[index] = group
            elif is_matrix and has_replicas and alias_counts[to_local(params[index]).data_ptr()] == 1:
                owner_groups[index] = self._replica_group
        return owner_groups


def _set_owners(
    grid: BlockGrid, owners: list[int], rank: int, tensor_indices: Iterator[int] | None
) -> BlockGrid:
    blocks: list[BlockInfo] = []
    local_blocks: list[BlockInfo] = []
    for run, owner in zip(grid.get_runs(), owners, strict=True):
        owned = local = [block._replace(owner=owner) for block in run]
        if tensor_indices and owner == rank:
            index, run_rect = next(tensor_indices), merge_run(run).rect
            owned = [block._replace(tensor_index=index, is_whole_tensor=len(run) == 1) for block in owned]
            local = [block._replace(rect=block.rect.relative_to(run_rect)) for block in owned]
        blocks += owned
        local_blocks += local if owner == rank else ()
    return grid._replace(
        blocks=tuple(blocks), local_blocks=tuple(local_blocks), full_block_shape=grid.block_shape
    )


def _restrict_to_shard(grid: BlockGrid, param: Tensor, group: Any) -> BlockGrid:
    """An elementwise update runs on each rank's shard of dimension 0."""
    rects = intersect_with_shard(grid.blocks[0].rect, param, 0, 0, group.rank(), group.size())
    rect = rects[0] if rects else Rect(0, 0, 0, 0)
    numel = rect.shape[0] * rect.shape[1]
    return grid._replace(
        block_shape=(1, numel),
        local_blocks=grid.blocks if numel else (),
        full_block_shape=grid.block_shape,
        shard_offset=rect.top * rect.right,
    )
