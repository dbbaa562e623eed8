"""What the benchmark suites share: the options of a run, timers and tables."""

import platform
import resource
import statistics
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from examples.benchmarks.scheduler import Case, Row, run_cases

_REPETITION_COUNT = 15
_SECONDS_PER_REPETITION = 0.01


@dataclass(frozen=True)
class Run:
    device: torch.device
    only: list[str]
    deadline: float
    jobs: int

    def select(self, *choices: Iterable[str]) -> list[list[str]]:
        """Narrows each list of choices to those that `--only` names, if it names any of them."""
        return [[name for name in names if name in self.only] or list(names) for names in choices]

    def run_isolated(self, measure: Callable[..., Row], *args: Any) -> Row:
        (row,) = self.run_in_order([Case({}, measure, args)])
        return row

    def run_in_order(self, cases: Iterable[Case]) -> Iterator[Row]:
        """Yields one row for each case, in the order of the cases."""
        finished: dict[int, Row] = {}
        next_index = 0
        results = run_cases(cases, self.device, job_count=self.jobs, deadline=self.deadline, interleave=True)
        for index, row in results:
            finished[index] = row
            while next_index in finished:
                yield finished.pop(next_index)
                next_index += 1


def describe_machine(device: torch.device) -> Row:
    is_gpu = device.type == "cuda"
    return {
        "device": torch.cuda.get_device_name(device)
        if is_gpu
        else torch.cpu.get_capabilities().get("cpu_name"),
        "threads": torch.get_num_threads(),
        "torch": torch.__version__,
        "python": platform.python_version(),
    }


def time_calls(calls: Sequence[Callable[[], object]], device: torch.device) -> list[float]:
    """Each call's median seconds, from repetitions in which the calls alternate."""
    slowest = max(min(measure_seconds(call, device) for _ in range(2)) for call in calls)
    repeats = max(1, int(_SECONDS_PER_REPETITION / slowest))

    def time_call(call: Callable[[], object]) -> float:
        return measure_seconds(lambda: deque((call() for _ in range(repeats)), maxlen=0), device) / repeats

    repetitions = [list(map(time_call, calls)) for _ in range(_REPETITION_COUNT if slowest < 0.3 else 3)]
    return list(map(statistics.median, zip(*repetitions, strict=True)))


def measure_seconds(action: Callable[[], object], device: torch.device) -> float:
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    started = time.perf_counter()
    action()
    synchronize()
    return time.perf_counter() - started


def get_peak_mib(device: torch.device) -> float:
    """On a CPU, that of the whole process."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 2**20
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def format_table(rows: list[Row]) -> str:
    """In Markdown."""

    def format_cell(value: Any) -> str:
        if isinstance(value, float):
            return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
        return str(value)

    columns = [
        name for name in dict.fromkeys(name for row in rows for name in row) if not name.startswith("_")
    ]
    lines = [columns, *([format_cell(row.get(column, "")) for column in columns] for row in rows)]
    widths = [max(len(line[index]) for line in lines) for index in range(len(columns))]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)
