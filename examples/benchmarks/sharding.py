"""State, work and traffic for each rank. They are computed by the code that assigns blocks, not timed."""

from collections.abc import Iterator

import torch

import optim
from examples.benchmarks.harness import Run
from examples.benchmarks.scheduler import Row
from examples.benchmarks.workloads import Shapes, list_llama_shapes
from optim._algorithm.state import count_state_bytes
from optim._distributed.collectives import Transfer, count_buffer_bytes, split_into_rounds
from optim._distributed.load_balancing import LoadBalancer, estimate_block_cost
from optim._distributed.placements import intersect_with_shard
from optim._state.blocks import merge_run
from optim._state.bucket import BucketKey


def compute_row(shapes: Shapes, rank_count: int) -> Row:
    """For float32 matrices and Shampoo's defaults."""
    params = [torch.empty(shape, device="meta") for shape in shapes if len(shape) > 1]
    optimizer = optim.Shampoo(params)
    (options,) = optimizer.param_groups
    layout = optimizer._create_layout(options, 0)
    grids = [grid for index in range(len(params)) for grid in layout.partition_param(options, index)]
    keys = [BucketKey.from_grid(grid, params[grid.param_index]) for grid in grids]
    specs, multiply_add_counts = (
        list(map(layout.get_state_spec, keys)),
        list(map(layout.count_multiply_adds, keys)),
    )
    balancer = LoadBalancer(rank_count)
    costs = map(estimate_block_cost, specs, multiply_add_counts)
    balancer.assign_owners([(index, grids[index].run_lengths, cost) for index, cost in enumerate(costs)])

    state_bytes, work, received_bytes = ([0] * rank_count for _ in range(3))
    transfers = []
    for index, grid in enumerate(grids):
        for blocks, owner in zip(grid.get_runs(), balancer.owners[index], strict=True):
            state_bytes[owner] += len(blocks) * count_state_bytes(specs[index])
            work[owner] += len(blocks) * multiply_add_counts[index]
            block = merge_run(blocks)
            transfers.append(Transfer(block._replace(owner=owner), block.rect, torch.float32))
            for rank in set(range(rank_count)) - {owner}:
                if rects := intersect_with_shard(
                    block.rect, params[grid.param_index], 0, 0, rank, rank_count
                ):
                    nbytes = Transfer(block, rects[0], torch.float32).nbytes
                    received_bytes[owner] += 2 * nbytes  # parameters and gradients
                    received_bytes[rank] += nbytes
    rounds = split_into_rounds(transfers, rank_count)
    gathered_bytes = sum(max(map(count_buffer_bytes, by_owner)) for by_owner in rounds)
    return {
        "ranks": rank_count,
        "most state, GB": max(state_bytes) / 1e9,
        "least state over mean": min(state_bytes) * rank_count / sum(state_bytes),
        "most state over mean": max(state_bytes) * rank_count / sum(state_bytes),
        "most work, TFLOP a step": 2 * max(work) / 1e12,
        "rounds": len(rounds),
        "DDP receives, GB": gathered_bytes * (rank_count - 1) / 1e9,
        "FSDP2 receives, GB": max(received_bytes) / 1e9,
    }


def run(job: Run) -> Iterator[Row]:
    for rank_count in (1, 8, 64, 512):
        yield compute_row(list_llama_shapes(width=4096, hidden=14336, layers=32), rank_count)
