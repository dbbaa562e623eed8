"""The time of whole `optimizer.step()` calls, averaged over a refresh period."""

import statistics
from collections import Counter
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor

from examples.benchmarks.baselines import FAMILIES, ONLY_ON_GPU
from examples.benchmarks.harness import Run, get_peak_mib, measure_seconds
from examples.benchmarks.scheduler import Case, Row, wait_for_turn
from examples.benchmarks.workloads import DEFAULT_WORKLOADS, WORKLOADS, Shapes
from examples.training import Optimizers

PERIOD = 10
_WARM_UP_STEPS = 2
_SECONDS_TO_MEASURE = 3.0
_MIN_PERIOD_COUNT = 2
_MAX_PERIOD_COUNT = 15
_PROFILE_ROW_COUNT = 16
_NAME_LENGTH = 60


def create_params(shapes: Shapes, device: torch.device) -> list[Tensor]:
    torch.manual_seed(0)
    return [(torch.randn(shape, device=device) * 0.02).requires_grad_() for shape in shapes]


def time_step(optimizers: Optimizers, params: list[Tensor]) -> float:
    """Gradients are drawn anew each step, outside the timing."""
    for param in params:
        param.grad = (torch.empty_like(param) if param.grad is None else param.grad).normal_(std=1e-3)
    return measure_seconds(lambda: [optimizer.step() for optimizer in optimizers], params[0].device)


def _build(
    device: torch.device, workload: str, family: str, name: str, period: int
) -> tuple[Optimizers, list[Tensor]]:
    if device.type == "cuda":
        torch.set_float32_matmul_precision("high")
    else:
        wait_for_turn()  # threads that spin would slow each other tenfold
    shapes, block = WORKLOADS[workload]
    params = create_params(shapes, device)
    return FAMILIES[family][name](params, block, period), params


def measure(device: torch.device, workload: str, family: str, name: str, period: int) -> Row:
    optimizers, params = _build(device, workload, family, name, period)
    startup_seconds = sum(time_step(optimizers, params) for _ in range(_WARM_UP_STEPS))
    if family == "soap" and startup_seconds < _SECONDS_TO_MEASURE * 20:
        # Peers start from eigh, or compile at their first refresh.
        startup_seconds += sum(time_step(optimizers, params) for _ in range(period))
    periods: list[float] = []
    while len(periods) < _MIN_PERIOD_COUNT or (
        sum(periods) < _SECONDS_TO_MEASURE and len(periods) < _MAX_PERIOD_COUNT
    ):
        wait_for_turn()  # taking turns cancels a drift in the machine's speed
        periods.append(sum(time_step(optimizers, params) for _ in range(period)))
    if not all(param.isfinite().all() for param in params):
        return {"error": "the weights are not finite"}
    return {
        "ms a step": statistics.median(periods) / period * 1e3,
        "peak MiB": get_peak_mib(device),
        "_start_up_s": startup_seconds,
    }


def profile(device: torch.device, workload: str, family: str, name: str, period: int) -> Row:
    """Milliseconds a step in the costliest kernels of a GPU, or operators of a CPU."""
    optimizers, params = _build(device, workload, family, name, period)
    for _ in range(period):
        time_step(optimizers, params)
    wait_for_turn()
    on_gpu = device.type == "cuda"
    activity = torch.profiler.ProfilerActivity.CUDA if on_gpu else torch.profiler.ProfilerActivity.CPU
    with torch.profiler.profile(activities=[activity]) as recording:
        measure_seconds(lambda: [optimizer.step() for _ in range(period) for optimizer in optimizers], device)
    costs: Counter[str] = Counter()
    for event in recording.key_averages():
        costs[event.key[:_NAME_LENGTH]] += (
            event.self_device_time_total if on_gpu else event.self_cpu_time_total
        )
    listed = {"all": costs.total(), **dict(costs.most_common(_PROFILE_ROW_COUNT))}
    return {"_ms_by_kernel": {name: microseconds / period / 1e3 for name, microseconds in listed.items()}}


def build_case(
    workload: str, family: str, name: str, period: int = PERIOD, function: Callable[..., Row] = measure
) -> Case:
    labels = {"workload": workload, "family": family, "optimizer": name}
    return Case(labels, function, (workload, family, name, period))


def compare_with_ours(rows: Iterable[Row]) -> Iterator[Row]:
    """Adds to each row its time relative to the first row of the same workload and family."""
    ours: dict[tuple[str, str], Row] = {}
    for row in rows:
        first = ours.setdefault((row["workload"], row["family"]), row)
        if first is not row and "ms a step" in first and "ms a step" in row:
            row["times ours"] = row["ms a step"] / first["ms a step"]
        yield row


def _build_cases(job: Run, period: int, families: Iterable[str], function: Callable[..., Row]) -> list[Case]:
    workloads = [name for name in WORKLOADS if name in job.only] or DEFAULT_WORKLOADS[job.device.type]
    return [
        build_case(workload, family, name, period, function)
        for family in job.select(families)[0]
        for workload in workloads
        for name in job.select(FAMILIES[family])[0]
        if job.device.type == "cuda" or name not in ONLY_ON_GPU
    ]


def run(job: Run, period: int = PERIOD, families: Iterable[str] = FAMILIES) -> Iterator[Row]:
    return compare_with_ours(job.run_in_order(_build_cases(job, period, families, measure)))


def run_refreshing(job: Run) -> Iterator[Row]:
    """With a refresh at every step."""
    return run(job, 1, ["shampoo"])


def run_profile(job: Run) -> Iterator[Row]:
    for row in job.run_in_order(_build_cases(job, PERIOD, FAMILIES, profile)):
        costs = row.pop("_ms_by_kernel", {})
        yield from [row | {"kernel": kernel, "ms a step": cost} for kernel, cost in costs.items()] or [row]
