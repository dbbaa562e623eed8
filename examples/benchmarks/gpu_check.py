"""Runs the GPU tests, a training run and the headline benchmarks within one time limit."""

import argparse
import json
import math
import os
import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch

from examples.benchmarks import float8, padding, solves, step, symmetric
from examples.benchmarks.baselines import FAMILIES, ONLY_ON_GPU
from examples.benchmarks.harness import describe_machine, format_table
from examples.benchmarks.scheduler import Case, Row, report_partial_result, run_cases

_ROOT = Path(__file__).parents[2]
_TEST_SHARD_COUNT = 6
_TRAINING_STEPS = {"cuda": 600, "cpu": 40}
# A CPU compiles during its turn, so its turns have no timeout.
_TURN_TIMEOUT_SECONDS = {"cuda": 40.0, "cpu": math.inf}
_RATIOS: dict[str, Callable[[Iterable[Row]], Iterator[Row]]] = {
    "step": step.compare_with_ours,
    "float8": float8.compare_with_bf16,
}


def train_gpt(device: torch.device, *flags: str) -> Row:
    command = [sys.executable, "examples/train_gpt.py", "--device", device.type, *flags]
    command += ["--steps", str(_TRAINING_STEPS[device.type])]
    environment = os.environ | {"TORCHINDUCTOR_COMPILE_THREADS": "1", "TQDM_DISABLE": "1"}
    output = subprocess.run(command, cwd=_ROOT, env=environment, stdout=subprocess.PIPE, check=True).stdout
    (loss,) = re.findall(rb"validation loss (\S+)", output)
    return {"validation loss": float(loss), "_output": output.decode()}


class _TestShard:
    """A pytest plugin that runs a consecutive part of the selected tests and reports each outcome at once."""

    def __init__(self, index: int, count: int) -> None:
        self._index, self._count = index, count

    def pytest_collection_finish(self, session: Any) -> None:
        # Neighbouring tests share compiled graphs.
        shard_size = math.ceil(len(session.items) / self._count)
        session.items = session.items[self._index * shard_size :][:shard_size]

    def pytest_runtest_logreport(self, report: Any) -> None:
        if report.when == "call" or not report.passed:
            row = {"test": report.nodeid, "outcome": report.outcome, "s": report.duration}
            if report.failed:
                row |= {"error": report.longreprtext.splitlines()[-1], "_traceback": report.longreprtext}
            report_partial_result(row)


def run_gpu_tests(device: torch.device, shard_index: int, shard_count: int, keywords: str) -> Row:
    import pytest

    os.chdir(_ROOT)
    files = [
        str(path) for path in sorted(Path("tests").rglob("test_*.py")) if "needs_gpu" in path.read_text()
    ]
    arguments = [*files, "-q", "--tb=short", "-p", "no:cacheprovider", "-m", "gpu", "-k", keywords]
    exit_code = pytest.main(arguments, plugins=[_TestShard(shard_index, shard_count)])
    has_run = exit_code in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED)
    return {"outcome": "finished"} if has_run else {"error": f"pytest exited with {exit_code!r}"}


def build_cases(device: torch.device, keywords: str) -> Iterator[tuple[str, Case]]:
    """Yields each case with the name of its suite, the most important first. A CPU gets a small subset."""
    is_gpu = device.type == "cuda"

    def build_step_cases(workload: str, *families: str) -> Iterator[tuple[str, Case]]:
        for family in families:
            for name in FAMILIES[family]:
                if is_gpu or name not in ONLY_ON_GPU:
                    yield "step", step.build_case(workload, family, name)

    for flags in (("--fused",), ()):
        yield "training", Case({"flags": " ".join(flags)}, train_gpt, flags)
    yield from build_step_cases("gpt2-small" if is_gpu else "1000-small", "shampoo", "adamw")
    shard_count = _TEST_SHARD_COUNT if is_gpu else 1
    for index in range(shard_count):
        yield "tests", Case({"shard": index}, run_gpu_tests, (index, shard_count, keywords))
    for name in padding.MODELS if is_gpu else ["stream"]:
        yield "padding", padding.build_case(name, "large-training" if is_gpu else "small-inference")
    for name in solves.PROBLEMS if is_gpu else ["tiny"]:
        yield "solves", solves.build_case(solves.PROBLEMS[name])
    if is_gpu:
        yield "float8", float8.build_case("llama-8b", "bf16")
        for recipe in ("tensorwise", "rowwise"):
            yield from (
                ("float8", float8.build_case("llama-8b", how, recipe, "all")) for how in ("ours", "torchao")
            )
    for shape in symmetric.SHAPES if is_gpu else symmetric.SHAPES[2:3]:
        yield "symmetric", symmetric.build_case(*shape)
    if is_gpu:
        yield "profile", step.build_case("gpt2-small", "shampoo", "with fused=True", function=step.profile)
        yield from build_step_cases("gpt2-small", "soap", "muon")
        yield from build_step_cases("1000-small", "shampoo")
        yield from build_step_cases("resnet50", "shampoo")
        for setting in ("dynamic-training", "large-inference", "small-inference"):
            yield from (("padding", padding.build_case(name, setting)) for name in padding.MODELS)


def print_summary(rows: list[Row]) -> None:
    for suite in dict.fromkeys(row["suite"] for row in rows):
        selected = [{k: v for k, v in row.items() if k != "suite"} for row in rows if row["suite"] == suite]
        title = suite
        if suite == "tests":
            title += f": {sum(row.get('outcome') == 'passed' for row in selected)} passed"
            selected = [row for row in selected if "error" in row]
        print(f"\n{title}\n\n{format_table(list(_RATIOS.get(suite, iter)(selected))) if selected else ''}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="make gpu-check ARGS=...", description=__doc__)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cuda", help="cpu is a rehearsal")
    parser.add_argument("--minutes", type=float, default=8.5, help="time limit (default: %(default)s)")
    parser.add_argument("--jobs", type=int, help="processes (default: one per core, or 1 for --device cpu)")
    parser.add_argument("--only", default="", help="a regular expression for a case's suite and labels")
    parser.add_argument("-k", dest="keywords", default="", help="pytest's expression for test names")
    parser.add_argument("--output", type=Path, default=Path("out/gpu-check.jsonl"))
    args = parser.parse_args()
    started = time.monotonic()
    device = torch.device(args.device)
    if device.type == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no CUDA device. To rehearse, pass --device cpu.")
    cases = [
        case._replace(labels={"suite": suite} | case.labels)
        for suite, case in build_cases(device, args.keywords)
    ]
    cases = [case for case in cases if re.search(args.only, " ".join(map(str, case.labels.values())))]
    if not cases:
        parser.error(f"--only {args.only!r} matches no case")

    machine = describe_machine(device)
    print(format_table([machine]), flush=True)
    args.output.parent.mkdir(parents=True, exist_ok=True)
    results = []
    with args.output.open("w", buffering=1) as file:
        print(json.dumps({"suite": "machine", **machine}), file=file)
        for index, row in run_cases(
            cases,
            device,
            job_count=args.jobs or ((os.cpu_count() or 1) if device.type == "cuda" else 1),
            deadline=started + 60 * args.minutes,
            turn_timeout=_TURN_TIMEOUT_SECONDS[device.type],
        ):
            results.append((index, row))
            elapsed = round(time.monotonic() - started)
            print(json.dumps(row | {"_elapsed_s": elapsed}), file=file)
            print(f"[{elapsed} s]", {k: v for k, v in row.items() if not k.startswith("_")}, flush=True)
    rows = [row for _, row in sorted(results, key=lambda result: result[0])]
    print_summary(rows)
    sys.exit(any("error" in row for row in rows))


if __name__ == "__main__":
    main()
