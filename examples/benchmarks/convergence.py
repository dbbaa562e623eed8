"""Validation loss on three tasks. Every optimizer gets the same learning rate search and seeds.

Each runs on half the task's steps, and AdamW on all of them too, each with a schedule of its own length.
"""

import bisect
import functools
import statistics
from collections.abc import Iterator
from pathlib import Path

import torch

from examples.benchmarks.harness import Run, measure_seconds
from examples.benchmarks.scheduler import Row
from examples.benchmarks.tasks import TASKS
from examples.benchmarks.tuning import SEEDS, search_learning_rate
from examples.training import OPTIMIZERS, TUNED_LEARNING_RATES, evaluate, train

_LEARNING_RATE_RATIO = 1.4
_EVALUATIONS = 10
_STEP_RESOLUTION = 25


def compute_loss_curve(
    device: torch.device, task_name: str, name: str, lr: float, steps: int, seed: int
) -> dict[int, float]:
    task = TASKS[task_name]
    training, validation = task.data(device)
    torch.manual_seed(seed)
    model = task.model().to(device)
    compiled = torch.compile(model, backend="inductor_ext")
    return {
        step: evaluate(compiled, validation, task.batch_size)
        for step, _ in train(compiled, OPTIMIZERS[name](model, lr), training, task.batch_size, steps, seed)
        if step % (steps // _EVALUATIONS) == 0
    }


def sweep_learning_rates(device: torch.device, task: str, name: str, steps: int) -> Row:
    """The first seed picks the learning rate, and all seeds run at that rate."""
    get_curve = functools.cache(lambda lr, seed: compute_loss_curve(device, task, name, lr, steps, seed))
    finals = search_learning_rate(
        lambda lr: get_curve(lr, SEEDS[0])[steps], TUNED_LEARNING_RATES[name], _LEARNING_RATE_RATIO
    )
    best = min(finals, key=finals.__getitem__)
    curves = [get_curve(best, seed) for seed in SEEDS]
    mean = {step: statistics.mean(losses[step] for losses in curves) for step in curves[0]}
    spread = statistics.stdev(losses[steps] for losses in curves)
    return {"best lr": best, "loss": mean[steps], "std": spread, "_sweep": finals, "_curve": mean}


def run(job: Run) -> Iterator[Row]:
    tasks, names = job.select(TASKS, OPTIMIZERS)
    for task in tasks:
        for name in names:
            full = TASKS[task].steps
            for steps in (full, full // 2) if name == "adamw" else (full // 2,):
                yield {
                    "task": task,
                    "optimizer": name,
                    "steps": steps,
                    **job.run_isolated(sweep_learning_rates, task, name, steps),
                }


def measure_time_to_loss(device: torch.device, names: list[str]) -> Row:
    """Seconds for the GPT to reach tuned AdamW's final loss, each run with a schedule of its own length."""
    task = TASKS["gpt"]
    training, validation = task.data(device)

    @functools.cache
    def train_and_time(name: str, steps: int) -> tuple[float, float]:
        torch.manual_seed(SEEDS[0])
        model = task.model().to(device)
        compiled = torch.compile(model, backend="inductor_ext")
        progress = train(
            compiled,
            OPTIMIZERS[name](model, TUNED_LEARNING_RATES[name]),
            training,
            task.batch_size,
            steps,
            SEEDS[0],
        )
        return measure_seconds(lambda: list(progress), device), evaluate(
            compiled, validation, task.batch_size
        )

    def measure_shortest_run(name: str) -> Row:
        lengths = range(task.steps // 4, task.steps + 1, _STEP_RESOLUTION)
        index = bisect.bisect_left(lengths, True, key=lambda steps: train_and_time(name, steps)[1] <= goal)
        steps = lengths[min(index, len(lengths) - 1)]
        seconds, loss = train_and_time(name, steps)
        return {"optimizer": name, "steps": steps, "s": seconds, "loss": loss}

    for name in ("adamw", *names):
        train_and_time(name, 2)  # compiles
    seconds, goal = train_and_time("adamw", task.steps)
    baseline = {"optimizer": "adamw", "steps": task.steps, "s": seconds, "loss": goal}
    return {"_rows": [baseline, *map(measure_shortest_run, names)]}


def run_time_to_loss(job: Run) -> Iterator[Row]:
    (names,) = job.select([name for name in OPTIMIZERS if name != "adamw"])
    result = job.run_isolated(measure_time_to_loss, names)
    yield from result.get("_rows", [result])


def plot(rows: list[Row], file: Path) -> None:
    from matplotlib.figure import Figure

    rows = [row for row in rows if "loss" in row]
    tasks = list(dict.fromkeys(row["task"] for row in rows))
    if not tasks:
        return
    figure = Figure(figsize=(4.2 * len(tasks), 6.4), layout="constrained")
    for task, (over_time, over_lr) in zip(
        tasks, figure.subplots(2, len(tasks), squeeze=False).T, strict=True
    ):
        results = [row for row in rows if row["task"] == task]
        for row in results:
            label = f"{row['optimizer']}, {row['steps']} steps"
            over_time.plot(*zip(*row["_curve"].items(), strict=True), label=label)
            over_lr.semilogx(*zip(*row["_sweep"].items(), strict=True), marker=".")
        best, worst = (pick(row["loss"] for row in results) for pick in (min, max))
        limits = best - 0.2 * (worst - best), worst + 1.5 * (worst - best) + 1e-9
        over_time.set(title=task, xlabel="step", ylabel="validation loss, mean of seeds", ylim=limits)
        over_lr.set(xlabel="learning rate", ylabel="final validation loss, first seed", ylim=limits)
        over_time.legend(fontsize="small")
    figure.savefig(file, dpi=90)
