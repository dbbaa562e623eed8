"""Times inductor-ext beside each installed peer, prints tables and writes JSON."""

import argparse
import json
import math
import sys
import time
from pathlib import Path

import torch

from examples.benchmarks import (
    convergence,
    float8,
    padding,
    real_models,
    sharding,
    solves,
    startup,
    step,
    symmetric,
    trainers,
)
from examples.benchmarks.harness import Run, describe_machine, format_table
from examples.benchmarks.scheduler import Row

SUITES = {
    "step": step.run,
    "step-refreshing": step.run_refreshing,
    "step-profile": step.run_profile,
    "padding": padding.run,
    "padding-cost": padding.run_cost,
    "solves": solves.run,
    "solves-examples": solves.run_examples,
    "solves-sweep": solves.run_sweep,
    "solves-gigabyte": solves.run_gigabyte,
    "symmetric": symmetric.run,
    "float8": float8.run,
    "float8-errors": float8.run_errors,
    "float8-loss": float8.run_loss,
    "sharding": sharding.run,
    "trainers": trainers.run,
    "startup": startup.run,
    "scale": startup.run_scale,
    "real-models": real_models.run,
    "convergence": convergence.run,
    "time-to-loss": convergence.run_time_to_loss,
}
DEFAULT_SUITES = ("step", "solves", "padding", "startup", "scale")
_GPU_MINUTES = 8.5


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m examples.benchmarks", description=__doc__)
    parser.add_argument(
        "suites", nargs="*", choices=list(SUITES), help=f"default: {', '.join(DEFAULT_SUITES)}"
    )
    parser.add_argument("--only", nargs="+", default=[], help="workloads, tasks or optimizer families")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument(
        "--minutes", type=float, help=f"time limit (default: {_GPU_MINUTES} on a GPU, else none)"
    )
    parser.add_argument(
        "--jobs", type=int, default=1, help="processes that compile at once; they are timed in turn"
    )
    parser.add_argument("--json", type=Path, default=Path("out/benchmarks.json"))
    args = parser.parse_args()
    on_gpu = args.device == "cuda"
    if on_gpu and not torch.cuda.is_available():
        parser.error("--device cuda: torch finds no CUDA device")
    deadline = time.monotonic() + 60 * (args.minutes or (_GPU_MINUTES if on_gpu else math.inf))
    job = Run(torch.device(args.device), args.only, deadline, args.jobs)

    machine = describe_machine(job.device)
    print(format_table([machine]))
    args.json.parent.mkdir(parents=True, exist_ok=True)
    results: dict[str, list[Row]] = {}
    for suite in args.suites or DEFAULT_SUITES:
        for row in SUITES[suite](job):
            results.setdefault(suite, []).append(row)
            print({name: value for name, value in row.items() if not name.startswith("_")}, file=sys.stderr)
            args.json.write_text(json.dumps({"machine": machine, **results}, indent=1))
        print(f"\n{suite}\n\n{format_table(results[suite])}", flush=True)
        if suite == "convergence":
            convergence.plot(results[suite], args.json.with_name("convergence.png"))


if __name__ == "__main__":
    main()
