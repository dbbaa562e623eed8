"""Odd-sized models beside stock Inductor and their hand-aligned variants, and what the pass costs to run."""

import itertools
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, fx

import inductor_ext
from examples.benchmarks.harness import Run, measure_seconds, time_calls
from examples.benchmarks.scheduler import Case, Row, wait_for_turn
from examples.benchmarks.workloads import Shapes

# A CPU gets an eighth of the tokens.
_CPU_DIVISOR = 8


def compute_swiglu(x: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
    return F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down)


def compute_head(x: Tensor, weight: Tensor) -> Tensor:
    return F.cross_entropy(F.linear(x, weight).float(), torch.arange(x.shape[0], device=x.device) % 1000)


def compute_stream(x: Tensor, up: Tensor, down: Tensor) -> Tensor:
    return x + F.linear(F.gelu(F.linear(F.layer_norm(x, x.shape[-1:]), up)), down)


def compute_attention(q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Tensor:
    q, k, v = (tensor.unflatten(0, (1, 16, -1)) for tensor in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, attn_mask=bias.detach())


class Model(NamedTuple):
    function: Callable[..., Tensor]
    shapes: Callable[[int, int], Shapes]  # from the token count and the odd size
    size: int
    aligned: int


MODELS = {
    "swiglu": Model(compute_swiglu, lambda t, s: [(t, 1024), (s, 1024), (s, 1024), (1024, s)], 2730, 2752),
    "head": Model(compute_head, lambda t, s: [(t, 768), (s, 768)], 50_257, 50_304),
    "stream": Model(compute_stream, lambda t, s: [(t, s), (4096, s), (s, 4096)], 1001, 1024),
    "attention": Model(compute_attention, lambda t, s: [*[(2 * t, s)] * 3, (t // 8, t // 8)], 60, 64),
}
# Tokens, whether it trains, and whether the token count is symbolic.
SETTINGS = {
    "large-training": (8192, True, False),
    "dynamic-training": (8192, True, True),
    "large-inference": (8192, False, False),
    "small-inference": (64, False, False),
}


def compare(device: torch.device, name: str, setting: str) -> Row:
    model, (tokens, trains, dynamic) = MODELS[name], SETTINGS[setting]
    tokens = max(64, tokens // _CPU_DIVISOR) if device.type == "cpu" else tokens

    def create_call(backend: str, size: int) -> Callable[[], object]:
        shapes = model.shapes(tokens, size)
        inputs = [(torch.randn(s, device=device) * 0.05).bfloat16().requires_grad_(trains) for s in shapes]
        compiled = torch.compile(model.function, backend=backend, dynamic=None if dynamic else False)
        if dynamic:
            torch._dynamo.maybe_mark_dynamic(inputs[0], 0)

        def call() -> None:
            result = compiled(*inputs)
            if trains:
                torch.autograd.grad(result, inputs, result.detach(), allow_unused=True)

        with torch._dynamo.config.patch(automatic_dynamic_shapes=False):
            call()
        return call

    calls = [
        create_call("inductor_ext", model.size),
        create_call("inductor", model.size),
        create_call("inductor", model.aligned),
    ]
    wait_for_turn()
    ours, stock, aligned = time_calls(calls, device)
    return {"ms": ours * 1e3, "speed over stock": stock / ours, "speed over aligned": aligned / ours}


def build_case(name: str, setting: str) -> Case:
    return Case({"model": name, "setting": setting}, compare, (name, setting))


def run(job: Run) -> Iterator[Row]:
    return job.run_in_order(itertools.starmap(build_case, itertools.product(*job.select(MODELS, SETTINGS))))


def measure_pass_time(device: torch.device, layers: int, generate_code: bool) -> Row:
    """The pass, forced on, in a compile of a training graph with graph caches off."""
    row: Row = {}

    def time_call(graph: fx.Graph) -> None:
        row["nodes"] = len(graph.nodes)
        row["pass s"] = measure_seconds(lambda: padding(graph), device)

    def compute_deep_mlp(x: Tensor, *weights: Tensor) -> Tensor:
        for up, down in zip(weights[::2], weights[1::2], strict=True):
            x = compute_stream(x, up, down)
        return x

    options = inductor_ext.options(pad_matmul="always")
    padding = options["joint_custom_post_pass"]
    options["joint_custom_post_pass"] = time_call  # it has no cache key
    shapes = [(64, 101), *[(77, 101), (101, 77)] * layers]
    inputs = [torch.randn(shape, device=device).bfloat16().requires_grad_() for shape in shapes]
    started = time.perf_counter()
    if generate_code:
        torch.compile(compute_deep_mlp, options=options)(*inputs).sum().backward()
        row["compile s"] = time.perf_counter() - started
        row["share %"] = 100 * row["pass s"] / row["compile s"]
    else:
        inductor_ext.explain(compute_deep_mlp, pad_matmul=False, joint_custom_post_pass=time_call)(*inputs)
    return {**row, "ms a node": 1e3 * row["pass s"] / row["nodes"]}


def run_cost(job: Run) -> Iterator[Row]:
    for layers, generate_code in ((12, True), (36, False), (360, False)):
        yield {"layers": layers, **job.run_isolated(measure_pass_time, layers, generate_code)}
