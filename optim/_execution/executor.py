"""The interface of the executors, each of which updates some of a group's buckets."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from optim._algorithm.state import Hyperparameters
from optim._algorithm.update import Run
from optim._execution.packing import ParamsAndGrads
from optim._state.bucket import Bucket

# A function that is compiled as one graph, with example arguments.
type Graph = tuple[Callable[..., Any], tuple[Any, ...]]


class Executor(Protocol):
    @property
    def buckets(self) -> Sequence[Bucket]: ...

    def step(self, tensors: ParamsAndGrads, hyper: Hyperparameters, is_refresh_step: bool) -> None:
        """The fields of `hyper` may be Python numbers."""

    def list_graphs(self, bucket: Bucket, hyper: Hyperparameters) -> list[Graph]:
        """The compiled calls of a refresh step for the bucket's first chunk. No state is modified."""

    def describe_execution(self, bucket: Bucket) -> str:
        """For `explain`."""


def record_graphs(step: Callable[[Run], None], device: torch.device) -> list[Graph]:
    """Calls `step` with a `run` that computes only the shapes and dtypes of its results."""
    graphs: list[Graph] = []

    def run(function: Callable[..., Any], *args: Any) -> Any:
        graphs.append((function, args))
        return _empty_like(function(*_empty_like(args, torch.device("meta"))), device)

    step(run)
    return graphs


def _empty_like(value: Any, device: torch.device) -> Any:
    if isinstance(value, Tensor):
        return torch.empty_like(value, device=device)
    if isinstance(value, dict):
        return {key: _empty_like(item, device) for key, item in value.items()}
    if isinstance(value, tuple):
        items = [_empty_like(item, device) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    return value
