"""Runs the algorithm's functions eagerly, or as compiled steps that all optimizers in the process share."""

import math
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import torch

from inductor_ext import CompiledStep, CompilerNotFoundError, Report, compile_step
from optim._algorithm import precision
from optim._state.bucket import Bucket

type CompileOption = bool | dict[str, Any]

# For each function, its steps with their options. It is a list since options need not be hashable.
_SHARED_STEPS: dict[Callable[..., Any], list[tuple[dict[str, Any], CompiledStep[..., Any]]]] = {}
# An estimate of the elements up to which a bucket's step on a GPU is bound by launches, not by its kernels.
_MAX_LAUNCH_BOUND_NUMEL = 2**23
_ALIGNED_SIZE = 8


def is_launch_bound(bucket: Bucket) -> bool:
    return (
        bucket.key.device.type == "cuda"
        and bucket.max_block_numel * len(bucket.blocks) <= _MAX_LAUNCH_BOUND_NUMEL
    )


class Compiler:
    """Implements one group's `compile` option. `use_triangle_kernel` turns on symmetric matmuls on a GPU."""

    def __init__(self, compile: CompileOption, use_triangle_kernel: bool) -> None:
        if not isinstance(compile, bool | dict):
            raise TypeError(f"compile must be True, False or a dict of backend options, but got {compile!r}")
        self._options = None if compile is False else {} if compile is True else dict(compile)
        self._use_triangle_kernel = use_triangle_kernel
        self._steps: WeakKeyDictionary[Bucket, dict[Callable[..., Any], Any]] = WeakKeyDictionary()
        # It is never called. It validates the options now, and knows which passes they enable.
        self._probe = compile_step(print, **(self._options or {}))

    def allows_custom_kernels(self) -> bool:
        """False if an option or a registered pass needs the whole step in graphs, or eager execution."""
        return self._options == {} and not self._probe.has_user_passes

    def run[R](self, bucket: Bucket, function: Callable[..., R], *args: Any) -> R:
        if (step := self._get_step(bucket, function)) is None:
            with torch.autocast(bucket.key.device.type, enabled=False):
                return function(*args)
        try:
            return step(*args)
        except CompilerNotFoundError as error:
            raise CompilerNotFoundError(
                f"The compiled step needs a C++ compiler. Install one, or pass compile=False. ({error})"
            ) from error

    def explain(self, bucket: Bucket, function: Callable[..., Any], *args: Any) -> Report | None:
        step = self._get_step(bucket, function)
        return None if step is None else step.explain_call(*args)

    def _get_step(self, bucket: Bucket, function: Callable[..., Any]) -> CompiledStep[..., Any] | None:
        """None if `function` runs eagerly."""
        steps = self._steps.setdefault(bucket, {})
        if function not in steps:
            options = self._select_options(bucket)
            steps[function] = None if options is None else _get_shared_step(function, options)
        return steps[function]

    def _select_options(self, bucket: Bucket) -> dict[str, Any] | None:
        key = bucket.key
        has_bf16 = torch.bfloat16 in (key.dtype, *(spec.dtype for spec in bucket.spec.values()))
        if self._options is None or (has_bf16 and not precision.can_compile_bf16(key.device)):
            return None
        # One graph for all shapes saves compile time. But large buckets of matrices on a GPU gain from
        # static sizes, so there only the number of blocks is symbolic.
        is_cpu, is_small = key.device.type == "cpu", is_launch_bound(bucket)
        # Padding grows every symbolic size, since it cannot know that these are aligned.
        is_aligned = is_small and key.is_matrix and math.gcd(*key.shape) % _ALIGNED_SIZE == 0
        return {
            "dynamic": True if is_cpu or is_small or not key.is_matrix else "batch",
            "symmetric_products": is_cpu or self._use_triangle_kernel,
            "pad_matmul": not is_aligned,
            **self._options,
        }


def _get_shared_step(function: Callable[..., Any], options: dict[str, Any]) -> CompiledStep[..., Any]:
    steps = _SHARED_STEPS.setdefault(function, [])
    for other_options, step in steps:
        if other_options == options:
            return step
    steps.append((options, step := compile_step(function, **options)))
    return step
