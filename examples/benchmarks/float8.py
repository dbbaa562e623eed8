"""float8 training beside compiled bf16 and torchao: time, memory, errors and loss."""

import copy
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.profiler import ProfilerActivity, profile

from examples.benchmarks.harness import Run, time_calls
from examples.benchmarks.scheduler import Case, Row, wait_for_turn
from examples.gpt import BATCH, GPT, Text
from examples.training import ADAMW_BETAS, evaluate, train

RECIPES = ("tensorwise", "rowwise", "rowwise_with_gw_hp")
_HEAD_SIZE = 128
_PROFILED_STEPS = 5
_TRAINING_STEPS = 300
_MATMUL_KERNELS = ("gemm", "nvjet", "cutlass")


class Size(NamedTuple):
    width: int
    hidden: int
    sequences: int
    length: int = 2048


SIZES = {
    "llama-8b": Size(4096, 14336, 4),
    "llama-8b-short": Size(4096, 14336, 1),
    "llama-1b": Size(2048, 8192, 4),
    "odd": Size(3072, 8203, 4, 2047),
    "small": Size(512, 2048, 4, 256),
}


class Block(nn.Module):
    """Llama's, with four query heads for each key head."""

    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.RMSNorm(width), nn.RMSNorm(width)
        sizes = [
            *((width, out) for out in (width, width // 4, width // 4, width, hidden, hidden)),
            (hidden, width),
        ]
        self.q, self.k, self.v, self.mix, self.gate, self.up, self.down = (
            nn.Linear(*s, bias=False) for s in sizes
        )

    def forward(self, x: Tensor, rotations: Tensor) -> Tensor:
        normed = self.attention_norm(x)
        q, k, v = (layer(normed).unflatten(-1, (-1, _HEAD_SIZE)) for layer in (self.q, self.k, self.v))
        q, k, v = (heads.transpose(1, 2) for heads in (_rotate(q, rotations), _rotate(k, rotations), v))
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        normed = self.mlp_norm(x)
        return x + self.down(F.silu(self.gate(normed)) * self.up(normed))


def _rotate(heads: Tensor, rotations: Tensor) -> Tensor:
    first, second = heads.chunk(2, -1)
    return heads * rotations[0] + torch.cat([-second, first], -1) * rotations[1]


def _compile_model(model: nn.Module, how: str, recipe: str, float8_filter: str) -> Callable[..., Tensor]:
    if how == "ours":
        options: dict = {"float8": recipe, "float8_filter": float8_filter}
        return torch.compile(model, backend="inductor_ext", options=options, dynamic=False)
    if how == "torchao":
        from torchao import float8

        model = float8.convert_to_float8_training(
            model, config=float8.Float8LinearConfig.from_recipe_name(recipe)
        )
    return torch.compile(model, dynamic=False)


def measure(device: torch.device, name: str, how: str, recipe: str, float8_filter: str) -> Row:
    """Forward and backward of one block with bf16 weights."""
    size = SIZES[name]
    with device:
        block = Block(size.width, size.hidden).bfloat16()
        x = torch.randn(size.sequences, size.length, size.width).bfloat16().requires_grad_()
        rotations, gradient = torch.rand(2, size.length, 1, _HEAD_SIZE).bfloat16(), torch.randn_like(x)
    compiled = _compile_model(block, how, recipe, float8_filter)

    def step() -> None:
        torch.autograd.grad(compiled(x, rotations), [x, *block.parameters()], gradient)

    step()
    torch.cuda.empty_cache()
    wait_for_turn()
    torch.cuda.reset_peak_memory_stats()
    (elapsed,) = time_calls([step], device)
    peak = torch.cuda.max_memory_allocated() / 2**20
    with profile(activities=[ProfilerActivity.CUDA]) as recorded:
        for _ in range(_PROFILED_STEPS):
            step()
        torch.cuda.synchronize()
    kernels = {
        event.key: event.self_device_time_total / _PROFILED_STEPS / 1e3 for event in recorded.key_averages()
    }
    # Attention is the same for all, and its noise would hide the difference.
    outside = sum(
        ms
        for kernel, ms in kernels.items()
        if kernel.startswith(("triton_", "_", "Mem")) and not any(word in kernel for word in _MATMUL_KERNELS)
    )
    return {"ms": elapsed * 1e3, "ms outside matmuls": outside, "peak MiB": peak, "_kernels": kernels}


def build_case(name: str, how: str, recipe: str = "", float8_filter: str = "") -> Case:
    labels = {"model": name, "with": how, "recipe": recipe, "filter": float8_filter}
    return Case(labels, measure, (name, how, recipe, float8_filter))


def compare_with_bf16(rows: Iterable[Row]) -> Iterator[Row]:
    """Adds the ratios to the rows that follow a model's bf16 row."""
    baseline: Row = {}
    for row in rows:
        baseline = row if row["with"] == "bf16" else baseline
        if "ms" in row and "ms" in baseline:
            row["speed over bf16"] = baseline["ms"] / row["ms"]
            row["ms for casts"] = row["ms outside matmuls"] - baseline["ms outside matmuls"]
        yield row


def run(job: Run) -> Iterator[Row]:
    if job.device.type != "cuda":
        yield {"note": "not run: it needs a GPU"}
        return
    names, recipes = job.select(SIZES, RECIPES)
    cases = []
    for name in names:
        cases.append(build_case(name, "bf16"))
        if name == "llama-8b":
            cases += [
                build_case(name, how, recipe, "all") for recipe in recipes for how in ("ours", "torchao")
            ]
        cases += [build_case(name, "ours", recipe, "auto") for recipe in recipes]
    yield from compare_with_bf16(job.run_in_order(cases))


def measure_errors(device: torch.device, recipe: str) -> Row:
    """Relative errors of one layer against float64, relative to torchao's."""
    torch.manual_seed(0)
    width = 2048 if device.type == "cuda" else 256
    with device:
        layer = nn.Sequential(nn.Linear(width, 2 * width)).bfloat16()
        x = (torch.randn(width, width) * torch.randn(width, 1).exp()).bfloat16()
        gradient = (torch.randn(width, 2 * width) * torch.randn(2 * width).exp()).bfloat16()

    def compute_results(how: str) -> list[Tensor]:
        model = copy.deepcopy(layer).to(torch.float64 if how == "exact" else torch.bfloat16)
        weight = next(model.parameters())
        inputs = x.to(weight.dtype, copy=True).requires_grad_()
        output = (model if how == "exact" else _compile_model(model, how, recipe, "all"))(inputs)
        return [output, *torch.autograd.grad(output, [inputs, weight], gradient.to(weight.dtype))]

    row: Row = {}
    names = ("output", "input gradient", "weight gradient")
    for name, exact, *others in zip(names, *map(compute_results, ("exact", "ours", "torchao")), strict=True):
        ours, peer = (((other - exact).norm() / exact.norm()).item() for other in others)
        row |= {name: ours, f"{name} over torchao's": ours / peer}
    return row


def run_errors(job: Run) -> Iterator[Row]:
    (recipes,) = job.select(RECIPES)
    return job.run_in_order(Case({"recipe": recipe}, measure_errors, (recipe,)) for recipe in recipes)


def measure_final_loss(device: torch.device, recipe: str, seed: int) -> Row:
    text = Text.read(None, device)
    torch.manual_seed(seed)
    model = GPT().to(device)
    compiled = _compile_model(model, "bf16" if recipe == "bf16" else "ours", recipe, "all")
    optimizer = torch.optim.AdamW(model.parameters(), 2e-3, ADAMW_BETAS, weight_decay=0, fused=True)
    for _ in train(compiled, [optimizer], (text.training,), BATCH, _TRAINING_STEPS, seed):
        pass
    return {"validation loss": evaluate(compiled, (text.validation,), BATCH)}


def run_loss(job: Run) -> Iterator[Row]:
    pairs = itertools.product(("bf16", *job.select(RECIPES)[0]), range(2))
    return job.run_in_order(
        Case({"recipe": recipe, "seed": seed}, measure_final_loss, (recipe, seed)) for recipe, seed in pairs
    )
