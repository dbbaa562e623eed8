"""Symmetric matmuls beside stock Inductor."""

import functools
import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

import inductor_ext
from examples.benchmarks.harness import Run, time_calls
from examples.benchmarks.scheduler import Case, Row, wait_for_turn

# Batch size, size of the result, and K. The first three are the smallest that the pass accepts on CUDA.
SHAPES = [(16, 512, 64), (16, 512, 512), (1, 2048, 2048), (48, 768, 768), (1, 4096, 4096), (1, 8192, 1024)]


def compute_gram(x: Tensor) -> Tensor:
    return x @ x.mT


def compare(device: torch.device, shape: tuple[int, int, int]) -> Row:
    x = torch.randn(shape, device=device, dtype=torch.bfloat16 if device.type == "cuda" else torch.float32)
    options: dict = {"symmetric_products": True}
    is_rewritten = bool(inductor_ext.explain(compute_gram, **options)(x).rewrites)
    calls = [
        functools.partial(torch.compile(compute_gram, backend="inductor_ext", options=options), x),
        functools.partial(torch.compile(compute_gram), x),
    ]
    torch.testing.assert_close(*(call() for call in calls), rtol=0.02, atol=0.1)
    wait_for_turn()
    ours, stock = time_calls(calls, device)
    return {"rewritten": is_rewritten, "ms": ours * 1e3, "speed over stock": stock / ours}


def build_case(*shape: int) -> Case:
    return Case({"shape": shape}, compare, (shape,))


def run(job: Run) -> Iterator[Row]:
    return job.run_in_order(itertools.starmap(build_case, SHAPES))
