"""Builds the result of `optimizer.explain()`."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from inductor_ext import Report
from optim._algorithm.state import Hyperparameters, count_state_bytes
from optim._execution.compiler import Compiler
from optim._execution.executor import Executor
from optim._execution.packing import compute_chunk_spans
from optim._state.bucket import Bucket, BucketKey
from optim._state.group import Layout
from optim._validation import Options


@dataclass(frozen=True)
class Explanation:
    """What `optimizer.explain()` returns. Print it.

    Attributes:
        params: Lines that give each trainable parameter's blocks, method and state size.
        buckets: One line of description per bucket. Buckets are created by the first step.
        state_bytes: The size of this rank's buckets, or before the first step, of the state to be created.
        reports: For each compiled graph, by a title that says where it is used, what the passes did.
    """

    params: list[str]
    buckets: list[str]
    state_bytes: int
    reports: dict[str, Report]

    def __str__(self) -> str:
        lines = list(self.params)
        if not self.buckets:
            return "\n".join(
                [*lines, f"The first step will create {format_bytes(self.state_bytes)} of state."]
            )
        lines.append(f"{len(self.buckets)} buckets with {format_bytes(self.state_bytes)} of state:")
        lines += [f"  {bucket}" for bucket in self.buckets]
        lines.append(f"{len(self.reports)} compiled graphs.")
        for title, report in self.reports.items():
            if report.decisions:
                active_passes = Counter(decision.pass_name for decision in report.decisions)
                text = str(Report(report.decisions, active_passes))
                lines += [f"In {title}:", *(f"  {line}" for line in text.splitlines())]
        return "\n".join(lines)


def format_bytes(count: int) -> str:
    exponent = min(4, int(math.log10(max(count, 1))) // 3)
    return f"{count / 1000**exponent:.1f} {' kMGT'[exponent]}B" if exponent else f"{count} B"


def explain_optimizer(
    groups: Sequence[tuple[Options, Layout]],
    buckets: Sequence[tuple[Bucket, Executor, Compiler, Hyperparameters]],
) -> Explanation:
    param_lines, planned_bytes = [], 0
    for index, (options, layout) in enumerate(groups):
        lines, nbytes = _describe_group(index, options, layout)
        param_lines += lines
        planned_bytes += nbytes
    bucket_lines = [
        f"{number}. {_describe_bucket(bucket)}; {executor.describe_execution(bucket)}"
        for number, (bucket, executor, *_) in enumerate(buckets, 1)
    ]
    state_bytes = sum(bucket.nbytes for bucket, *_ in buckets) if buckets else planned_bytes
    return Explanation(param_lines, bucket_lines, state_bytes, _collect_reports(buckets))


def _describe_group(group_index: int, options: Options, layout: Layout) -> tuple[list[str], int]:
    """Returns the group's lines, in which repeated layers share one, and its bytes of state."""
    params, total_bytes = options["params"], 0
    names_by_line = defaultdict(list)
    trainable = {param: index for index, param in enumerate(params) if param.requires_grad and param.numel()}
    for param, index in trainable.items():
        parts, nbytes = [], 0
        for grid in layout.partition_param(options, index):
            key = BucketKey.from_grid(grid, param)
            nbytes += len(grid.blocks) * count_state_bytes(layout.get_state_spec(key))
            blocks = f"{len(grid.blocks)} x [{key.shape[0]}, {key.shape[1]}] " if key.is_matrix else ""
            parts.append(blocks + layout.describe_method(key))
        name = options["param_names"][index] if "param_names" in options else f"parameter {index}"
        description = f"{tuple(param.shape)}: {', '.join(parts)}; {format_bytes(nbytes)}"
        names_by_line[re.sub(r"\b\d+\b", "*", name), description].append(name)
        total_bytes += nbytes
    frozen_count = sum(not param.requires_grad for param in params)
    title = f"Group {group_index}: {len(trainable)} parameters with {format_bytes(total_bytes)} of state"
    lines = [title + (f", and {frozen_count} frozen ones without state" if frozen_count else "")]
    for (pattern, description), names in names_by_line.items():
        lines.append(
            f"  {names[0]} {description}"
            if len(names) == 1
            else f"  {pattern} {description} each, {len(names)} times"
        )
    return lines, total_bytes


def _describe_bucket(bucket: Bucket) -> str:
    key, (row_count, column_count) = bucket.key, bucket.key.shape
    unit = (
        f"blocks of {row_count} x {column_count}" if key.is_matrix else f"tensors of {column_count} elements"
    )
    return (
        f"group {bucket.group_index}: {len(bucket.blocks)} {unit}, {key.dtype} on {key.device}, "
        f"in {len(compute_chunk_spans(bucket))} chunk(s): {format_bytes(bucket.nbytes)}"
    )


def _collect_reports(
    buckets: Iterable[tuple[Bucket, Executor, Compiler, Hyperparameters]],
) -> dict[str, Report]:
    # Calls that share a compiled graph get the same report object.
    reports: dict[int, tuple[str, Report]] = {}
    bucket_numbers: defaultdict[int, dict[int, None]] = defaultdict(dict)
    for number, (bucket, executor, compiler, hyper) in enumerate(buckets, 1):
        for function, args in executor.list_graphs(bucket, hyper) if bucket.blocks else ():
            if (report := compiler.explain(bucket, function, *args)) is not None:
                reports[id(report)] = function.__name__, report
                bucket_numbers[id(report)][number] = None
    reports_by_title: dict[str, Report] = {}
    for key, (name, report) in reports.items():
        title = f"{name} of bucket {', '.join(map(str, bucket_numbers[key]))}"
        while title in reports_by_title:  # SOAP has one graph per side
            title += ", other side"
        reports_by_title[title] = report
    return reports_by_title
