"""Shampoo's step on a GPU, without packing and without Python.

Triton kernels read the gradients and write the parameters in place, and the step replays as a CUDA graph.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from inductor_ext import accumulate_gram_
from optim._algorithm.state import Hyperparameters
from optim._algorithm.update import Run, refresh_sides
from optim._algorithm.update_config import UpdateConfig
from optim._execution.compiler import Compiler, is_launch_bound
from optim._execution.cuda_graph import Job
from optim._execution.executor import Graph, record_graphs
from optim._execution.fused_graphs import compute_direction, update_block_scalars
from optim._execution.packing import Chunk, ParamsAndGrads, compute_chunk_spans
from optim._execution.pointer_table import PointerTable
from optim._execution.workspace import Workspace
from optim._state.bucket import Bucket

DEVICE_TYPES = ("cuda",)
_MAX_BLOCK_NUMEL = 2**30  # the kernels' indices within a block are int32
_AMAX_TILE_NUMEL = 8192
_TILE_NUMEL = 2048
_WARP_COUNT = 8


def get_unsupported_reason(config: UpdateConfig, bucket: Bucket) -> str | None:
    """The kernels support only float32, and give the moments and the factors the same gradient."""
    key, preconditioner = bucket.key, config.preconditioner
    if key.device.type not in DEVICE_TYPES:
        return f"the parameters are on {key.device.type}, not on CUDA"
    state = config.view_state(bucket.state)
    averages = state.momentum, state.grafting_rms, *(side.factor for side in state.sides.values())
    dtypes = {key.dtype, config.dtype, *(average.data.dtype for average in averages if average)}
    if other_dtypes := dtypes - {torch.float32}:
        return f"parameters and running averages must be float32, but got {min(map(str, other_dtypes))}"
    if not config.decoupled_weight_decay:
        return "decoupled_weight_decay is False"
    if preconditioner and config.sides:
        if preconditioner.uses_kl_factors:
            return 'factor_update is "kl"'
        if preconditioner.precision.gram != preconditioner.precision.apply:
            return "the damping is too small for the factors to use the roots' 16-bit matmuls"
    if math.prod(key.shape) > _MAX_BLOCK_NUMEL:
        return f"a block has more than {_MAX_BLOCK_NUMEL:,} elements"
    if key.alias_index:
        return "parameters share memory"
    return None


class FusedExecutor:
    """For buckets of one group that are on one device."""

    def __init__(self, configs: dict[Bucket, UpdateConfig], compiler: Compiler, workspace: Workspace) -> None:
        from optim._execution import triton_kernels  # Triton is slow to import

        self.buckets = list(configs)
        self._device, self._group_index = self.buckets[0].key.device, self.buckets[0].group_index
        self._configs, self._compiler, self._workspace, self._kernels = (
            configs,
            compiler,
            workspace,
            triton_kernels,
        )
        self._chunks = [
            Chunk(bucket, span, workspace) for bucket in configs for span in compute_chunk_spans(bucket)
        ]
        self._table = PointerTable(configs, self._device)
        self._block_tables = {chunk: self._table.create_block_table(chunk) for chunk in self._chunks}
        self._block_shapes = {
            bucket: torch.tensor(bucket.key.shape, dtype=torch.float64, device="cpu").to(
                self._device, non_blocking=True
            )
            for bucket in configs
        }
        self._block_amax = {chunk: torch.empty_like(chunk.state["param_amax"]) for chunk in self._chunks}
        self._param_amax = torch.empty(len(self._table.rows), dtype=torch.float32, device=self._device)
        self._can_capture_refresh = all(
            config.preconditioner and config.preconditioner.can_capture_refresh
            for config in configs.values()
            if config.sides
        )
        self._replays: dict[tuple[bool, bool], Job] = {}

    def step(self, tensors: ParamsAndGrads, hyper: Hyperparameters, is_refresh_step: bool) -> None:
        packed_hyper = self._workspace.pack_hyperparameters(self._group_index, hyper, self._device)
        with torch.cuda.device_of(packed_hyper), self._table.bind_tensors(tensors):
            key = is_refresh_step, self._table.is_aligned
            if key in self._replays:
                self._replays[key]()
                return
            large_jobs: list[Job] = []
            small_jobs: list[Job] = []
            for chunk in self._chunks:
                run = functools.partial(self._compiler.run, chunk.bucket)
                job = functools.partial(self._step_chunk, run, _call, chunk, packed_hyper, is_refresh_step)
                (small_jobs if is_launch_bound(chunk.bucket) else large_jobs).append(job)
            for each_job in (self._compute_amax, *large_jobs, *small_jobs):
                each_job()
            runner = self._workspace.get_graph_runner(self._device)
            if runner and (self._can_capture_refresh or not is_refresh_step):
                self._replays[key] = runner.capture(self._compute_amax, large_jobs, small_jobs)

    def list_graphs(self, bucket: Bucket, hyper: Hyperparameters) -> list[Graph]:
        chunk = next(chunk for chunk in self._chunks if chunk.bucket is bucket)
        packed_hyper = self._workspace.pack_hyperparameters(self._group_index, hyper, self._device)
        return record_graphs(
            lambda run: self._step_chunk(run, _skip_call, chunk, packed_hyper, True), self._device
        )

    def describe_execution(self, bucket: Bucket) -> str:
        return "fused"

    def _compute_amax(self) -> None:
        """Runs before all updates, since a non-finite value in one block skips its whole parameter."""
        torch._foreach_zero_([self._param_amax, *self._block_amax.values()])
        for chunk, block_amax in self._block_amax.items():
            outputs = block_amax.view(torch.int32), self._param_amax.view(torch.int32)
            self._launch(self._kernels.compute_amax, chunk, _AMAX_TILE_NUMEL, *outputs)

    def _step_chunk(
        self,
        run: Run,
        run_kernel: Callable[..., None],
        chunk: Chunk,
        packed_hyper: Tensor,
        is_refresh_step: bool,
    ) -> None:
        """The formulas of `step_shampoo`. The moments are updated earlier, so the gradient is read once."""
        config, kernels = self._configs[chunk.bucket], self._kernels
        state, (block_count, row_count, column_count) = config.view_state(chunk.state), chunk.shape
        rms, rms_scale = state.grafting_rms or (None, None)
        block_amax = self._block_amax[chunk]
        coefficients, update_mask, scales, factor_weights = run(
            update_block_scalars,
            *(config, state.step, state.status, state.momentum.scale, rms_scale),
            {side: side_state.factor.scale for side, side_state in state.sides.items()},
            packed_hyper,
            block_amax,
            self._param_amax[self._block_tables[chunk][0][:, 0]].view_as(block_amax),
            self._block_shapes[chunk.bucket],
        )
        common_args = chunk, _TILE_NUMEL, coefficients, block_count, state.momentum.data, rms, config.nesterov
        if not config.preconditioner:
            run_kernel(self._launch, kernels.update_moments, *common_args, None, None, None)
            return

        # The operands of the matmuls, in their dtype.
        momentum = torch.empty_like(state.momentum.data, dtype=config.preconditioner.precision.apply)
        gradient = torch.empty_like(momentum) if config.sides else None
        tile_count = math.ceil(row_count * column_count / _TILE_NUMEL)
        graft_square_sums = block_amax.new_empty((block_count, 1, tile_count))
        run_kernel(self._launch, kernels.update_moments, *common_args, gradient, momentum, graft_square_sums)
        for side, (old_weight, new_weight) in factor_weights.items():
            assert gradient is not None
            blocks = gradient if side == "left" else gradient.mT
            run_kernel(
                accumulate_gram_, state.sides[side].factor.data, blocks, beta=old_weight, alpha=new_weight
            )
        if is_refresh_step:
            refresh_sides(run, config, state, packed_hyper)
        direction = run(
            compute_direction,
            config,
            state,
            packed_hyper,
            gradient,
            momentum,
            graft_square_sums,
            scales,
            update_mask,
        )
        run_kernel(self._launch, kernels.update_params, *common_args, *direction)

    def _launch(self, kernel: Any, chunk: Chunk, tile_numel: int, *args: object) -> None:
        block_count, row_count, column_count = chunk.shape
        block_table, has_aligned_rows = self._block_tables[chunk]
        kernel[(block_count * math.ceil(row_count * column_count / tile_numel),)](
            self._table.pointers,
            block_table,
            row_count * column_count,
            column_count,
            *args,
            BLOCK_SIZE=tile_numel,
            IS_ALIGNED=has_aligned_rows and self._table.is_aligned,
            num_warps=_WARP_COUNT,
            enable_fp_fusion=True,  # the default depends on Triton's version
        )


def _call(function: Callable[..., object], *args: object, **kwargs: object) -> None:
    function(*args, **kwargs)


def _skip_call(function: Callable[..., object], *args: object, **kwargs: object) -> None:
    pass
