"""Shampoo's step for any device and dtype: pack a chunk, run the compiled algorithm, and unpack it."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from optim._algorithm.state import Hyperparameters
from optim._algorithm.update import refresh_sides, step_shampoo
from optim._algorithm.update_config import UpdateConfig
from optim._distributed.collectives import Exchange
from optim._distributed.distributor import Distributor
from optim._execution.compiler import Compiler
from optim._execution.executor import Graph, record_graphs
from optim._execution.packing import Chunk, ParamsAndGrads, compute_chunk_spans, flatten_batch_dims
from optim._execution.workspace import Workspace
from optim._state.bucket import Bucket


class BatchedExecutor:
    """`fallback_reasons` says, for `explain`, why a bucket is not fused."""

    def __init__(
        self,
        configs: dict[Bucket, UpdateConfig],
        fallback_reasons: dict[Bucket, str],
        compiler: Compiler,
        workspace: Workspace,
        distributor: Distributor,
        exchanges: list[Exchange],
    ) -> None:
        self.buckets = list(configs)
        self._configs, self._fallback_reasons = configs, fallback_reasons
        self._compiler, self._workspace = compiler, workspace
        self._distributor, self._exchanges = distributor, exchanges
        self._chunks = {
            bucket: [Chunk(bucket, span, workspace) for span in compute_chunk_spans(bucket)]
            for bucket in configs
        }
        chunks = [chunk for bucket_chunks in self._chunks.values() for chunk in bucket_chunks]
        self._states = {chunk: configs[chunk.bucket].view_state(chunk.state) for chunk in chunks}
        self._param_indices = {
            chunk: torch.tensor([block.param_index for block in chunk.blocks], device=chunk.bucket.key.device)
            for chunk in chunks
        }
        blocks = [block for bucket in configs for block in bucket.blocks]
        self._partitioned_indices = {block.param_index for block in blocks if not block.is_whole_tensor}
        grids = [grid for bucket in configs for grid in bucket.grids]
        self._batch_dims_by_index = {grid.param_index: grid.batch_dims for grid in grids if grid.batch_dims}
        self._collected_count = len(
            {block.tensor_index for block in blocks if block.tensor_index != block.param_index}
        )

    def step(self, tensors: ParamsAndGrads, hyper: Hyperparameters, is_refresh_step: bool) -> None:
        with flatten_batch_dims(tensors, self._batch_dims_by_index) as matrices:
            self._step_matrices(matrices, hyper, is_refresh_step)

    def list_graphs(self, bucket: Bucket, hyper: Hyperparameters) -> list[Graph]:
        chunk, device = self._chunks[bucket][0], bucket.key.device
        packed_hyper = self._workspace.pack_hyperparameters(bucket.group_index, hyper, device)
        args = self._configs[bucket], self._states[chunk], *chunk.create_example_batch(), packed_hyper
        return record_graphs(lambda run: step_shampoo(run, *args, is_refresh_step=True), device)

    def describe_execution(self, bucket: Bucket) -> str:
        reason = self._fallback_reasons.get(bucket)
        return f"batched, not fused: {reason}" if reason else "batched"

    def _step_matrices(self, tensors: ParamsAndGrads, hyper: Hyperparameters, is_refresh_step: bool) -> None:
        param_amax = self._compute_param_amax(tensors, hyper)
        if self._exchanges:
            tensors = ParamsAndGrads(*(each + [None] * self._collected_count for each in tensors))
        for exchange in self._exchanges:
            exchange.begin(*tensors)
        for bucket, chunks in self._chunks.items():
            packed_hyper = self._workspace.pack_hyperparameters(bucket.group_index, hyper, bucket.key.device)
            for chunk in chunks:
                for exchange in self._exchanges:
                    exchange.wait_for_blocks(chunk.blocks)
                if param_amax is not None:
                    target = self._states[chunk].param_amax
                    target.copy_(param_amax.to(target.device)[self._param_indices[chunk]].view_as(target))
                self._step_chunk(chunk, tensors, packed_hyper, is_refresh_step)
                # Ranks could interleave the rounds of two exchanges differently, so only one sends early.
                for exchange in self._exchanges[:1]:
                    exchange.send_blocks(chunk.blocks)
        for exchange in self._exchanges:
            exchange.finish()

    def _step_chunk(
        self, chunk: Chunk, tensors: ParamsAndGrads, packed_hyper: Tensor, is_refresh_step: bool
    ) -> None:
        run = functools.partial(self._compiler.run, chunk.bucket)
        config, state = self._configs[chunk.bucket], self._states[chunk]
        if batch := chunk.pack(tensors):
            step_shampoo(run, config, state, *batch, packed_hyper, is_refresh_step)
            chunk.unpack(batch[0], tensors)
        elif is_refresh_step:  # a block's refresh must not depend on the other blocks of its chunk
            refresh_sides(run, config, state, packed_hyper)

    def _compute_param_amax(self, tensors: ParamsAndGrads, hyper: Hyperparameters) -> Tensor | None:
        """Lets a non-finite value in a gradient skip all of its blocks, in any bucket and on any rank."""
        if not self._distributor.process_groups:
            if not self._partitioned_indices:
                return None
            return compute_tensor_amax(
                [g if i in self._partitioned_indices else None for i, g in enumerate(tensors.grads)]
            )
        amax = compute_tensor_amax(tensors.grads, tensors.params[0].device)
        if not all(config.decoupled_weight_decay for config in self._configs.values()):
            # A bound on the gradient with its weight decay, so that all shards have the same scale.
            amax = (amax + hyper.weight_decay * compute_tensor_amax(tensors.params, amax.device)) * 1.001
        return self._distributor.reduce_max(amax)


def compute_tensor_amax(tensors: Sequence[Tensor | None], device: torch.device | None = None) -> Tensor:
    """Each tensor's largest magnitude in float64, and 0 for a tensor that is missing or empty."""
    present = {index: tensor for index, tensor in enumerate(tensors) if tensor is not None and tensor.numel()}
    device = device or next((tensor.device for tensor in present.values()), torch.device("cpu"))
    if device.type == "cpu" or not present:  # on a CPU, `aminmax` is several times as fast as a norm
        values = [torch.stack(tensor.aminmax()).abs().max() for tensor in present.values()]
    else:
        values = list(torch._foreach_norm(list(present.values()), torch.inf))
    # With one dtype, `stack` is one launch.
    zero = torch.zeros((), dtype=values[0].dtype if values else None, device=device)
    values_by_index = dict(zip(present, values, strict=True))
    return torch.stack(
        [values_by_index.get(index, zero).to(device) for index in range(len(tensors))]
    ).double()
