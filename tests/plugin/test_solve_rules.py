"""Fusing, folding and blocking, for each of the three solve operators."""

import itertools
import math
import random

import pytest
import torch
from torch.linalg import solve_triangular
from torch.testing import assert_close

import inductor_ext
from inductor_ext.passes.batch_solves import heuristics
from inductor_ext.passes.batch_solves.solve import SOLVES
from tests.gpu import needs_gpu
from tests.plugin.harness import Recorder, run_forward_backward, run_passes_on_fake_cuda, solve_lower

pytestmark = pytest.mark.filterwarnings("ignore:torch.triangular_solve is deprecated")

# The batch shapes of the matrix and of the right-hand side, and the matrix size.
CASES = {
    "fused": [((70,), (70,), 1), ((70,), (), 3), ((9, 1), (8,), 4)],
    "folded": [((), (5,), 9), ((2, 1), (2, 6), 4), ((3,), (4, 1), 5), ((1, 3), (5, 3), 3)],
    "blocked": [((2,), (2,), 40), ((3,), (3,), 71)],
}


@pytest.fixture
def block_small_systems(monkeypatch):
    for name, size in {
        "BLOCK_LEAF_SIZE": 20,
        "_BLOCK_MIN_MATRIX_SIZE": 40,
        "_BLOCK_MIN_RHS_COUNT": 1,
        "_BLOCK_MIN_BATCH_SIZE": 2,
    }.items():
        monkeypatch.setattr(heuristics, name, size)


def make_triangular(batch, size, upper):
    dense = torch.randn(*batch, size, size, dtype=torch.float64) + max(4, size) * torch.eye(size)
    return dense.triu() if upper else dense.tril()


def make_random_solve(rng, batches):
    """Returns a function, its inputs, and a mask of the matrix entries that it must not read."""
    matrix_batch, batch, size = batches
    upper, unit, left, transpose = (rng.random() < 0.5 for _ in range(4))
    operator = rng.choice(["linalg", "linalg", "legacy", "cholesky"])
    function = {
        "linalg": lambda a, b: solve_triangular(a, b, upper=upper, left=left, unitriangular=unit),
        "legacy": lambda a, b: torch.triangular_solve(b, a, upper, transpose, unit).solution,
        "cholesky": lambda a, b: torch.cholesky_solve(b, a, upper),
    }[operator]
    shape = (2, size) if operator == "linalg" and not left else (size, 2)
    unread = torch.ones(size, size, dtype=torch.bool).tril(0 if unit and operator != "cholesky" else -1)
    inputs = make_triangular(matrix_batch, size, upper), torch.randn(*batch, *shape, dtype=torch.float64)
    return function, inputs, unread if upper else unread.T


@pytest.mark.usefixtures("block_small_systems")
@pytest.mark.parametrize("seed", range(14))
@pytest.mark.parametrize("rule", CASES)
def test_random_solves_match_eager(rule, seed):
    rng = random.Random(seed)
    function, (a, b), unread = make_random_solve(rng, rng.choice(CASES[rule]))
    recorder = Recorder(batch_solves="block")
    compiled = recorder.compile(function, dynamic=False)
    assert_close(run_forward_backward(compiled, a, b), run_forward_backward(function, a, b))
    assert any(d.reason.startswith(rule) for d in recorder.report.rewrites if d.pass_name == "batch_solves")
    if rule == "fused":
        assert not any(node.target in SOLVES for node in recorder.graphs[0].nodes)
    actual = compiled(a.masked_fill(unread, torch.nan).requires_grad_(), b.requires_grad_())
    expected = function(a, b)
    assert_close(actual, expected)
    assert actual.squeeze().stride() == expected.squeeze().stride()


def solve_expanded(a, b):
    return solve_lower(a.expand(b.shape[0], -1, -1), b)


@pytest.mark.parametrize(
    ("function", "size", "rule"), [(solve_lower, 4, "fused"), (solve_expanded, 12, "folded")]
)
def test_generated_code_with_a_symbolic_batch(function, size, rule):
    compiled = torch.compile(function, backend="inductor_ext")
    for index, count in enumerate((80, 3, 201)):
        a = make_triangular([count] if rule == "fused" else [], size, upper=False)
        b = torch.randn(count, size, 1, dtype=torch.float64)
        if not index:
            (decision,) = inductor_ext.explain(function)(a, b).rewrites
            assert decision.reason.startswith(rule)
        for tensor in (a, b):
            if tensor.ndim == 3:
                torch._dynamo.mark_dynamic(tensor, 0)
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            assert_close(compiled(a, b), function(a, b))


@pytest.mark.parametrize(("matrix_batch", "size"), [((64,), 2), ((), 9)])
def test_gradcheck(matrix_batch, size):
    inputs = make_triangular(matrix_batch, size, upper=False), torch.randn(64, size, 1, dtype=torch.float64)
    recorder = Recorder()
    with torch._functorch.config.patch(donated_buffer=False):
        assert torch.autograd.gradcheck(
            recorder.compile(solve_lower), [t.requires_grad_() for t in inputs], fast_mode=True
        )
    assert len(recorder.report.rewrites) >= 2


@pytest.mark.usefixtures("block_small_systems")
@pytest.mark.parametrize(("matrix_batch", "size"), [((200,), 8), ((), 24), ((200,), 64)])
def test_residuals_are_close_to_eager_at_condition_1e6(matrix_batch, size):
    basis = torch.linalg.qr(torch.randn(*matrix_batch, size, size)).Q
    a = torch.linalg.qr(torch.logspace(0, -6, size).unsqueeze(-1) * basis).R.mT
    b, recorder = torch.randn(200, size, 1), Recorder(batch_solves="block")

    def compute_residual(x):
        return ((a.double() @ x.double() - b).norm(dim=-2) / x.norm(dim=-2)).max()

    assert compute_residual(recorder.compile(solve_lower)(a, b)) < 4 * compute_residual(solve_lower(a, b))
    assert recorder.report.rewrites


@pytest.mark.parametrize(("count", "is_folded"), [(1000, True), (600_000, False)])
def test_cuda_folds_only_up_to_max_rhs_count(count, is_folded):
    _, report = run_passes_on_fake_cuda(solve_lower, torch.empty(16, 16), torch.empty(count, 16, 1))
    assert bool(report.rewrites) == is_folded


REPETITIONS = {
    "broadcast": lambda a: a,
    "expand": lambda a: a.expand(7, -1, -1),
    "contiguous": lambda a: a.expand(7, -1, -1).contiguous(),
    "repeat": lambda a: a.repeat(7, 1, 1),
    "stack": lambda a: torch.stack([a] * 7),
    "transposed": lambda a: a.T.repeat(7, 1, 1).mT,
}


def get_max_dense_numel(graphs):
    values = (node.meta.get("val") for graph in graphs for node in graph.nodes)
    return max(v.numel() for v in values if isinstance(v, torch.Tensor) and 0 not in v.stride())


@pytest.mark.parametrize(
    "solve",
    [solve_lower, lambda a, b: torch.cholesky_solve(b, a), lambda a, b: torch.cholesky_solve(b, a.mT, True)],
)
@pytest.mark.parametrize("repetition", REPETITIONS)
def test_shared_matrix_is_not_copied_in_forward_or_backward(repetition, solve):
    def function(a, b):
        return solve(REPETITIONS[repetition](a), b)

    recorder, inputs = Recorder(), (make_triangular([], 10, upper=False).float(), torch.randn(7, 10, 1))
    assert_close(*(run_forward_backward(f, *inputs) for f in (recorder.compile(function), function)))
    assert get_max_dense_numel(recorder.graphs) == 10 * 10


def test_repeated_matrix_is_factorized_once():
    def function(a, b):
        return torch.cholesky_solve(b, torch.linalg.cholesky(a.expand(7, -1, -1)))

    a, b, recorder = (
        make_triangular([], 10, upper=False),
        torch.randn(7, 10, 1, dtype=torch.float64),
        Recorder(),
    )
    assert_close(recorder.compile(function)(a @ a.T, b), function(a @ a.T, b))
    assert get_max_dense_numel(recorder.graphs) == 10 * 10
    assert_close(*(run_forward_backward(f, a @ a.T, b) for f in (recorder.compile(function), function)))


@pytest.mark.parametrize(("size", "upper"), [(1, False), (3, True), (5, False)])
def test_fused_factorizations_match_lapack(size, upper):
    def function(a):
        return torch.linalg.cholesky_ex(a, upper=upper)

    a, recorder = make_triangular([8, 9], size, upper=False), Recorder()
    a = a @ a.mT
    compiled = recorder.compile(function)
    unread = torch.ones(size, size, dtype=torch.bool).triu(1)
    assert_close(compiled(a.masked_fill(unread.T if upper else unread, torch.nan)), function(a))
    assert recorder.count(torch.ops.aten.linalg_cholesky_ex.default) == 0
    a[0, 0, 0, 0], a[0, 1, -1, -1], a[0, 2] = -1, 0, 0
    assert torch.equal(compiled(a).info, function(a).info)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(("size", "upper"), [(2, True), (3, False), (6, True)])
def test_failed_factorizations_match_eager(size, upper, dtype, device):
    def function(a):
        return torch.linalg.cholesky_ex(a, upper=upper)

    values = (-1, 0, 9, math.inf, -math.inf, math.nan)
    failures = list(itertools.product(values, *[range(size)] * 2)) * 3
    a = make_triangular([len(failures)], size, upper=False) / size
    a = (a @ a.mT).to(device, dtype)
    for matrix, (value, row, column) in zip(a, failures, strict=True):
        matrix[row, column] = matrix[column, row] = value
    recorder = Recorder()
    actual, expected = recorder.compile(function)(a), function(a)
    assert recorder.count(torch.ops.aten.linalg_cholesky_ex.default) == 0
    assert torch.equal(actual.info, expected.info)
    assert actual.L[expected.L.isfinite().flatten(1).all(1)].isfinite().all()
    if device == "cpu":
        assert_close(actual.L, expected.L, equal_nan=True, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(
    "combine",
    [
        lambda x, y: x @ x.mT - y @ y.mT,
        lambda x, y: x @ x.mT + y @ -y.mT,
        lambda x, y: x @ (x + 1e-5 * y.flip(0)).mT - (x @ y.mT).mT,
        lambda x, y: (x @ torch.cat([x, y], 1).mT) @ torch.cat([torch.eye(12), -torch.eye(12)]).to(x),
    ],
)
@pytest.mark.parametrize(("dtype", "is_moved"), [(torch.float32, True), (torch.float64, False)])
def test_moving_a_batch_sum_introduces_no_cancellation(combine, dtype, is_moved):
    def function(factor, old, new):
        return combine(solve_lower(factor, old), solve_lower(factor, new)).sum(0)

    old = torch.randn(4096, 12, 2)
    inputs, recorder = (torch.eye(12), old, old + 1e-5 * torch.randn_like(old)), Recorder()
    exact = function(*(tensor.double() for tensor in inputs))
    actual, eager = (f(*(t.to(dtype) for t in inputs)) for f in (recorder.compile(function), function))
    assert (actual - exact).norm() <= 2 * (eager - exact).norm() + 1e-9 * exact.norm()
    assert any(d.pass_name == "share_matrices" for d in recorder.report.rewrites) == is_moved


@pytest.mark.parametrize("consumer", [lambda x: x * 2, lambda x: x.as_strided((5, 3), (2, 1)) * 2])
def test_fused_solve_with_many_rhs_keeps_observable_strides(consumer):
    def function(a, b):
        return consumer(solve_lower(a, b))

    inputs = make_triangular([], 3, upper=False), torch.randn(3, 5000, dtype=torch.float64)
    assert_close(
        torch.compile(function, backend="inductor_ext")(*inputs), function(*inputs), check_stride=True
    )
    assert inductor_ext.explain(function)(*inputs).rewrites


COMPLEX = {
    "adjoint": lambda a, b: solve_triangular(a[0].mH, b[0], upper=True),
    "conjugate": lambda a, b: solve_triangular(a.conj(), b.mH, upper=False, left=False),
    "plain": solve_lower,
    "shared": lambda a, b: solve_triangular(a[0].mH, b, upper=True),
    "loop": lambda a, b: [solve_triangular(a[i].mH, b[i].conj(), upper=True) for i in range(4)],
    "cholesky": lambda a, b: torch.cholesky_solve(b, a[0].mH, upper=True),
    "legacy": lambda a, b: torch.triangular_solve(b, a[0].mH, transpose=True).solution,
}


@pytest.mark.filterwarnings("ignore:Torchinductor does not support code generation for complex")
@pytest.mark.parametrize("name", COMPLEX)
def test_complex_solves_with_generated_code(name):
    a = (torch.randn(5, 6, 6, dtype=torch.cdouble) + 4 * torch.eye(6)).tril()
    function, b = COMPLEX[name], torch.randn(5, 6, 2, dtype=torch.cdouble)
    compiled = torch.compile(function, backend="inductor_ext")
    assert_close(run_forward_backward(compiled, a, b), run_forward_backward(function, a, b))
    assert_close(compiled(a, b), function(a, b))


@pytest.mark.parametrize("shapes", [((0, 3, 3), (0, 3, 1)), ((3, 3), (70, 3, 0)), ((0, 0), (70, 0, 2))])
def test_empty_operands(shapes):
    inputs = [torch.ones(shape) for shape in shapes]
    assert_close(*(run_forward_backward(f, *inputs) for f in (Recorder().compile(solve_lower), solve_lower)))


def test_shared_matrix_gradient_supports_symbolic_batch():
    compiled = Recorder().compile(lambda a, b: torch.cholesky_solve(b, a), dynamic=True)
    for index, count in enumerate((7, 20)):
        inputs = make_triangular([3], 10, upper=False), torch.randn(count, 3, 10, 2, dtype=torch.float64)
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            actual = run_forward_backward(compiled, *inputs)
        assert_close(actual, run_forward_backward(lambda a, b: torch.cholesky_solve(b, a), *inputs))


@pytest.mark.parametrize(("precision", "is_blocked"), [("ieee", True), ("tf32", False)])
def test_cuda_blocks_only_with_full_precision_matmuls(cuda_matmul, precision, is_blocked):
    cuda_matmul.fp32_precision = precision
    _, report = run_passes_on_fake_cuda(
        solve_lower, *(torch.empty(96, 768, 768) for _ in range(2)), batch_solves="block"
    )
    assert bool(report.rewrites) == is_blocked
