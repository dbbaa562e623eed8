"""AdamW's step: torch's fused kernel where it applies, and the compiled batched step elsewhere."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from optim._algorithm.adamw import AdamWState, step_adamw
from optim._algorithm.state import Hyperparameters
from optim._execution.compiler import Compiler
from optim._execution.executor import Graph
from optim._execution.packing import Chunk, ParamsAndGrads, compute_chunk_spans
from optim._execution.workspace import Workspace
from optim._state.bucket import Bucket

# torch's kernel reads each tensor once and in place, so only a CPU's small tensors gain from packing.
_MAX_PACKED_CPU_NUMEL = 2**10


class AdamWExecutor:
    def __init__(
        self, buckets: list[Bucket], maximize: bool, compiler: Compiler, workspace: Workspace
    ) -> None:
        self.buckets = buckets
        self._maximize, self._compiler, self._workspace = maximize, compiler, workspace
        self._chunks = {
            bucket: [Chunk(bucket, span, workspace) for span in compute_chunk_spans(bucket)]
            for bucket in buckets
        }
        self._states = {
            chunk: AdamWState(**chunk.state) for chunks in self._chunks.values() for chunk in chunks
        }
        self._allows_custom_kernels = compiler.allows_custom_kernels()
        self._states_by_param: dict[Bucket, dict[int, AdamWState]] = {}

    def step(self, tensors: ParamsAndGrads, hyper: Hyperparameters, is_refresh_step: bool) -> None:
        params, grads = tensors
        # For each device and dtype, the arguments of torch's kernel, and the step counts to increment.
        fused_states: defaultdict[Any, dict[int, AdamWState]] = defaultdict(dict)
        step_counts: defaultdict[Any, list[Tensor]] = defaultdict(list)
        for bucket, chunks in self._chunks.items():
            if self._can_use_torch_kernel(bucket, hyper):
                all_states = self._get_states_by_param(bucket, tensors)
                states = {index: state for index, state in all_states.items() if grads[index] is not None}
                if states and all(_has_same_dense_layout(params[index], grads[index]) for index in states):
                    key, is_complete = (bucket.key.device, bucket.key.dtype), len(states) == len(all_states)
                    fused_states[key] |= states
                    step_counts[key] += (
                        [bucket.state["step"]] if is_complete else [each.step for each in states.values()]
                    )
                    continue
            packed_hyper = self._workspace.pack_hyperparameters(bucket.group_index, hyper, bucket.key.device)
            for chunk in chunks:
                if batch := chunk.pack(tensors):
                    self._compiler.run(
                        bucket, step_adamw, self._states[chunk], *batch, packed_hyper, self._maximize
                    )
                    chunk.unpack(batch[0], tensors)
        for key, states in fused_states.items():
            torch._foreach_add_(step_counts[key], 1)
            self._call_torch_kernel(states, tensors, hyper)

    def list_graphs(self, bucket: Bucket, hyper: Hyperparameters) -> list[Graph]:
        if self._can_use_torch_kernel(bucket, hyper):
            return []
        chunk = self._chunks[bucket][0]
        packed_hyper = self._workspace.pack_hyperparameters(bucket.group_index, hyper, bucket.key.device)
        return [
            (
                step_adamw,
                (self._states[chunk], *chunk.create_example_batch(), packed_hyper, self._maximize),
            )
        ]

    def describe_execution(self, bucket: Bucket) -> str:
        return "AdamW"

    def _can_use_torch_kernel(self, bucket: Bucket, hyper: Hyperparameters) -> bool:
        return (
            bucket.key.shape[1] > (0 if bucket.key.device.type == "cuda" else _MAX_PACKED_CPU_NUMEL)
            and not bucket.key.alias_index
            and not any(map(torch.is_tensor, (hyper.beta1, hyper.beta2, hyper.eps, hyper.weight_decay)))
            and (not torch.is_tensor(hyper.lr) or hyper.lr.dtype == torch.float32)
            and self._allows_custom_kernels
        )

    def _get_states_by_param(self, bucket: Bucket, tensors: ParamsAndGrads) -> dict[int, AdamWState]:
        """Views of each parameter's state, in the parameter's shape."""
        if bucket not in self._states_by_param:
            states = {}
            for grid, views in zip(bucket.grids, bucket.split_saved_state(), strict=True):
                shape = tensors.params[grid.param_index].shape
                states[grid.param_index] = AdamWState(
                    **{
                        name: view.view(shape if bucket.spec[name].is_elementwise else ())
                        for name, view in views.items()
                    }
                )
            self._states_by_param[bucket] = states
        return self._states_by_param[bucket]

    def _call_torch_kernel(self, states: dict[int, AdamWState], tensors: ParamsAndGrads, hyper: Any) -> None:
        """Bypasses `torch.optim.adamw.adamw`, which sorts all tensors by device and dtype at each step."""
        steps, exp_avgs, exp_avg_sqs, max_exp_avg_sqs = zip(*states.values(), strict=True)
        amsgrad, lr = max_exp_avg_sqs[0] is not None, hyper.lr
        torch._fused_adamw_(
            [tensors.params[index] for index in states],
            [tensors.grads[index] for index in states],
            exp_avgs,
            exp_avg_sqs,
            max_exp_avg_sqs if amsgrad else (),
            steps,
            lr=lr.to(steps[0].device).reshape(()) if torch.is_tensor(lr) and not lr.is_cpu else float(lr),
            beta1=hyper.beta1,
            beta2=hyper.beta2,
            weight_decay=hyper.weight_decay,
            eps=hyper.eps,
            amsgrad=amsgrad,
            maximize=self._maximize,
        )


def _has_same_dense_layout(param: Tensor, grad: Tensor) -> bool:
    return param.dtype == grad.dtype and param.stride() == grad.stride() and param.is_contiguous()
