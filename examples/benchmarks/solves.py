"""Triangular solves beside stock Inductor."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

import inductor_ext
from examples import gaussian_mixture, kalman_filter
from examples.benchmarks.harness import Run, time_calls
from examples.benchmarks.scheduler import Case, Row, wait_for_turn

_BACKENDS = ("inductor_ext", "inductor")
_GIGABYTE = 10**9
_EXAMPLE_STEPS = 10


def solve_batch(matrix: Tensor, columns: Tensor) -> Tensor:
    return torch.linalg.solve_triangular(matrix, columns, upper=False)


def solve_in_loop(matrices: Tensor, columns: Tensor) -> Tensor:
    return torch.stack([solve_batch(*system) for system in zip(matrices, columns, strict=True)])


def solve_in_loop_with_one_matrix(matrices: Tensor, columns: Tensor) -> Tensor:
    matrix = matrices[0]
    return torch.stack([solve_batch(matrix, item) for item in columns])


class Problem(NamedTuple):
    function: Callable[[Tensor, Tensor], Tensor]
    matrices: int
    systems: int
    order: int
    columns: int
    dtype: torch.dtype = torch.float32
    setting: bool | str = True

    def fill_gigabyte(self, count: str) -> "Problem":
        """With `count` raised until the larger operand has a gigabyte."""
        per_system = self.order * max(self.order, self.columns) * self.dtype.itemsize
        if count == "columns":
            return self._replace(columns=_GIGABYTE // (self.systems * self.order * self.dtype.itemsize))
        systems = _GIGABYTE // per_system  # stock copies a shared matrix for each system
        return self._replace(systems=systems, matrices=systems if self.matrices > 1 else 1)


PROBLEMS = {
    "tiny": Problem(solve_batch, 100_000, 100_000, 4, 1),
    "shared": Problem(solve_batch, 1, 4096, 64, 1),
    "loop": Problem(solve_in_loop, 40, 40, 16, 4),
    "large": Problem(solve_batch, 96, 96, 768, 768),
    "blocked": Problem(solve_batch, 96, 96, 768, 768, setting="block"),
}


def compare(device: torch.device, problem: Problem) -> Row:
    function, matrices, systems, order, columns, dtype, setting = problem

    def draw_inputs() -> tuple[Tensor, Tensor]:
        matrix = torch.randn(matrices, order, order, dtype=dtype, device=device).tril_(-1).div_(order)
        matrix.diagonal(0, 1, 2).fill_(1)
        return matrix, matrix.new_empty(systems, order, columns).normal_()

    options: dict[str, Any] = {"batch_solves": setting}
    pair = [
        torch.compile(function, backend="inductor_ext", dynamic=False, options=options),
        torch.compile(function, dynamic=False),
    ]
    inputs = draw_inputs()
    actual, expected = (compiled(*inputs) for compiled in pair)
    assert (actual - expected).norm() < 100 * torch.finfo(dtype).eps * expected.norm()
    rewrites = inductor_ext.explain(function, **options)(*inputs).rewrites
    rule = " ".join({decision.reason.split()[0].strip(":") for decision in rewrites})
    del inputs, actual, expected  # a waiting case must hold no memory
    torch.accelerator.empty_cache()
    wait_for_turn()
    inputs = draw_inputs()
    ours, stock = time_calls([functools.partial(compiled, *inputs) for compiled in pair], device)
    return {"rule": rule, "ms": ours * 1e3, "speed over stock": stock / ours}


def compare_example(device: torch.device, name: str) -> Row:
    """Whole steps as the example's script takes them, at its default sizes."""

    def create_call(backend: str) -> Callable[[], object]:
        torch.manual_seed(0)
        if name == "gaussian-mixture":
            points = gaussian_mixture.sample(100_000, 16, 4, device)
            mixture = gaussian_mixture.Mixture(points[:16])
            mixture.compile(backend=backend)
            return lambda: gaussian_mixture.fit(mixture, points, _EXAMPLE_STEPS)
        model = kalman_filter.Model.constant_velocity(device)
        _, measurements = kalman_filter.simulate(model, 50_000, _EXAMPLE_STEPS)
        step = torch.compile(kalman_filter.step, backend=backend)
        return lambda: kalman_filter.track(step, model, measurements)

    calls = list(map(create_call, _BACKENDS))
    for call in calls:
        call()
    wait_for_turn()
    ours, stock = time_calls(calls, device)
    return {"ms": ours / _EXAMPLE_STEPS * 1e3, "speed over stock": stock / ours}


def build_case(problem: Problem) -> Case:
    labels = problem._asdict() | {"function": problem.function.__name__, "dtype": str(problem.dtype)}
    return Case(labels, compare, (problem,))


def run(job: Run) -> Iterator[Row]:
    return job.run_in_order(build_case(PROBLEMS[name]) for name in job.select(PROBLEMS)[0])


def run_examples(job: Run) -> Iterator[Row]:
    names = ["gaussian-mixture", "kalman-filter"]
    return job.run_in_order(Case({"example": name}, compare_example, (name,)) for name in names)


def run_sweep(job: Run) -> Iterator[Row]:
    """The corners of each rule's range."""
    corners: dict[str, list[Any]] = {
        "fuse": [
            *(
                (solve_batch, n, n, *sizes)
                for n in (64, 50_000)
                for sizes in ((2, 1), (2, 8), (8, 1), (8, 8))
            ),
            *((solve_batch, n, n, order, 4096) for n in (1, 32) for order in (2, 8)),
        ],
        "fold": [
            *(
                (solve_batch, 1, n, *sizes)
                for n in (4, 256)
                for sizes in ((9, 1), (16, 15), (256, 1), (256, 200))
            ),
            *(
                (solve_in_loop_with_one_matrix, 1, n, *sizes)
                for n in (2, 16)
                for sizes in ((9, 1), (256, 200))
            ),
        ],
        "merge": [
            (solve_in_loop, n, n, *sizes) for n in (2, 4, 24) for sizes in ((3, 1), (44, 44), (500, 500))
        ],
        "block": [
            (solve_batch, n, n, *sizes, None, "block")
            for n in (9, 64)
            for sizes in ((256, 128), (256, 2048), (1000, 128))
        ],
    }
    (names,) = job.select(corners if job.device.type == "cuda" else ("fuse", "fold", "merge"))
    problems = [
        Problem(*corner)._replace(dtype=d)
        for d in (torch.float32, torch.float64)
        for name in names
        for corner in corners[name]
    ]
    return job.run_in_order(map(build_case, problems))


def run_gigabyte(job: Run) -> Iterator[Row]:
    problems = [
        *(
            Problem(solve_batch, 2, 2, *sizes).fill_gigabyte("systems")
            for sizes in ((8, 1), (8, 8), (512, 512))
        ),
        *(Problem(solve_batch, 1, 2, *sizes).fill_gigabyte("systems") for sizes in ((16, 7), (256, 127))),
        Problem(solve_batch, 4, 4, 8, 1).fill_gigabyte("columns"),
    ]
    return job.run_in_order(map(build_case, problems))
