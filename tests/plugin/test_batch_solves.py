import pytest
import torch
from expecttest import assert_expected_inline
from torch.linalg import solve_triangular
from torch.testing import assert_close

import inductor_ext
from tests.plugin.harness import (
    Recorder,
    format_graph,
    run_forward_backward,
    run_passes_on_fake_cuda,
    solve_lower,
)

SOLVE = torch.ops.aten.linalg_solve_triangular.default


def make_matrix(*batch, size=3):
    return torch.randn(*batch, size, size, dtype=torch.float64) + 4 * torch.eye(size)


def make_rhs(*batch):
    return torch.randn(*batch, 3, 2, dtype=torch.float64)


def solve_pair(a, b, c, d):
    return solve_lower(a, b), solve_lower(c, d)


def test_merged_graph():
    recorder = Recorder()
    inputs = make_matrix(), make_rhs(), make_matrix(), make_rhs()
    assert_close(recorder.compile(solve_pair)(*inputs), solve_pair(*inputs), check_stride=True)
    assert_expected_inline(
        format_graph(recorder.graphs[0]),
        """\
t0: float64[1, 3, 3] = unsqueeze(in0)
t1: float64[1, 3, 3] = unsqueeze(in2)
t2: float64[2, 3, 3] = cat(t0, t1)
t3: float64[1, 3, 2] = unsqueeze(in1)
t4: float64[1, 3, 2] = unsqueeze(in3)
t5: float64[2, 3, 2] = cat(t3, t4)
t6: float64[2, 3, 2] = linalg_solve_triangular(t2, t5)
t7: float64[3, 2] = select(t6)
t8: float64[3, 2] = clone(t7)
t9: float64[3, 2] = select(t6)
t10: float64[3, 2] = clone(t9)""",
    )


@pytest.mark.parametrize("flags", [{"upper": True}, {"upper": False, "left": False, "unitriangular": True}])
def test_forward_and_backward_are_merged(flags):
    def solve_in_loop(a, b):
        return [solve_triangular(a[i], b[i], **flags) for i in range(3)]

    recorder = Recorder()
    inputs = make_matrix(3), make_matrix(3)
    assert_close(
        run_forward_backward(recorder.compile(solve_in_loop), *inputs),
        run_forward_backward(solve_in_loop, *inputs),
    )
    assert [len(graph.find_nodes(op="call_function", target=SOLVE)) for graph in recorder.graphs] == [1, 1]


def test_generated_code_gives_each_output_its_own_storage():
    unused_triangle = torch.full((3, 3), torch.nan).triu(1)
    inputs = make_matrix() + unused_triangle, make_rhs(), make_matrix() + unused_triangle, make_rhs()
    first, second = torch.compile(solve_pair, backend="inductor_ext")(*inputs)
    assert_close((first, second), solve_pair(*inputs), check_stride=True)
    assert first.untyped_storage().data_ptr() != second.untyped_storage().data_ptr()


def test_crosswise_dependencies_create_no_cycle():
    def solve_crosswise(a, b, c):
        first, second = solve_lower(a, b), solve_triangular(a, c, upper=True)
        return solve_triangular(a, first, upper=True), solve_lower(a, second)

    recorder = Recorder()
    inputs = make_matrix(), make_rhs(), make_rhs()
    assert_close(recorder.compile(solve_crosswise)(*inputs), solve_crosswise(*inputs))
    assert recorder.count(SOLVE) == 4


def test_chains_are_merged_by_depth():
    def solve_chains(a, b, c, d):
        return solve_lower(a, solve_lower(a, b).sin()), solve_lower(c, solve_lower(c, d).cos())

    recorder = Recorder()
    inputs = make_matrix(), make_rhs(), make_matrix(), make_rhs()
    assert_close(recorder.compile(solve_chains)(*inputs), solve_chains(*inputs))
    assert recorder.count(SOLVE) == 2


def test_symbolic_sizes_add_no_guard():
    def solve_two(a, b):
        return solve_lower(a[0], b[0]), solve_lower(a[1], b[1])

    recorder = Recorder()
    compiled = recorder.compile(solve_two, dynamic=True)
    for size, rhs_count in ((3, 4), (6, 5)):
        inputs = make_matrix(2, size=size), torch.randn(2, size, rhs_count, dtype=torch.float64)
        assert_close(compiled(*inputs), solve_two(*inputs))
    assert recorder.count(SOLVE) == 1


@pytest.mark.parametrize(
    ("inputs", "reason"),
    [
        ([make_matrix(), make_rhs(), make_matrix(), make_matrix()], "no matching call to merge"),
        ([make_matrix(), torch.empty(3, 0, dtype=torch.float64)] * 2, "empty"),
        ([torch.eye(1024), torch.ones(1024, 1)] * 2, "too large"),
    ],
)
def test_decline_reasons(inputs, reason):
    report = inductor_ext.explain(solve_pair)(*(tensor.clone() for tensor in inputs))
    assert not report.rewrites
    assert [reason in decision.reason for decision in report.declined] == [True, True]


@pytest.mark.parametrize(
    ("size", "rhs_count", "reason"),
    [(8, 2, "merged"), (64, 2, "would loop"), (9, 200_000, "too large"), (9, 600_000, "may be wrong")],
)
def test_cuda_merge_limits(size, rhs_count, reason):
    shapes = [(size, size), (size, rhs_count)] * 2
    _, report = run_passes_on_fake_cuda(solve_pair, *map(torch.empty, shapes))
    assert [reason in decision.reason for decision in report.decisions] == [True, True]


@pytest.mark.filterwarnings("ignore:torch.triangular_solve is deprecated")
@pytest.mark.parametrize("batches", [((), ()), ((2,), ()), ((), (2,)), ((3, 1), (2,))])
@pytest.mark.parametrize("operator", ["cholesky_solve", "triangular_solve"])
def test_legacy_and_cholesky_solves_merge_with_broadcast_batches(operator, batches):
    def solve_in_loop(a, b):
        results = [getattr(torch, operator)(b[i], a[i], upper=True) for i in range(3)]
        return [result if operator == "cholesky_solve" else result.solution for result in results]

    recorder = Recorder()
    inputs = make_matrix(3, *batches[0]).triu(), make_rhs(3, *batches[1])
    assert_close(
        run_forward_backward(recorder.compile(solve_in_loop), *inputs),
        run_forward_backward(solve_in_loop, *inputs),
    )
    assert recorder.count(getattr(torch.ops.aten, operator).default) == 2


def factorize_and_solve(covariances, points):
    return [
        torch.cholesky_solve(x, torch.linalg.cholesky(c)) for c, x in zip(covariances, points, strict=True)
    ]


def test_factorizations_are_merged_and_still_raise():
    a, b = make_matrix(4), make_rhs(4)
    a = a @ a.mT
    recorder = Recorder()
    assert_close(
        *(run_forward_backward(f, a, b) for f in (recorder.compile(factorize_and_solve), factorize_and_solve))
    )
    assert recorder.count(torch.ops.aten.linalg_cholesky_ex.default) == 1
    assert recorder.count(torch.ops.aten.cholesky_solve.default) == 2

    compiled = torch.compile(factorize_and_solve, backend="inductor_ext")
    assert_close(compiled(a, b), factorize_and_solve(a, b))
    a[2, 1, 1] = -1
    if torch.__version__ >= "2.16":  # torch 2.11 drops the check, with the stock backend too
        with pytest.raises(torch.linalg.LinAlgError, match="leading minor of order 2"):
            compiled(a, b)


@pytest.mark.parametrize("left", [True, False])
def test_calls_with_one_matrix_are_folded(left):
    def solve_in_loop(a, *items):
        return [solve_triangular(a, b if left else b.T, upper=False, left=left) for b in items]

    recorder = Recorder()
    inputs = make_matrix(size=6), *(torch.randn(6, count, dtype=torch.float64) for count in (1, 4, 2))
    assert_close(
        run_forward_backward(recorder.compile(solve_in_loop), *inputs),
        run_forward_backward(solve_in_loop, *inputs),
    )
    solves = [node for graph in recorder.graphs for node in graph.nodes if node.target is SOLVE]
    assert [(node.args[0].meta["val"].ndim, node.meta["val"].numel()) for node in solves] == [(2, 42)] * 2


@pytest.mark.parametrize(("rhs_count", "is_folded"), [(100, True), (200, False)])
def test_large_calls_are_folded_only_with_few_rhs(rhs_count, is_folded):
    report = inductor_ext.explain(lambda a, b, c: (solve_lower(a, b), solve_lower(a, c)))
    assert bool(report(torch.eye(256), *(torch.randn(256, rhs_count) for _ in "bc")).rewrites) == is_folded


def test_solves_are_not_merged_across_a_random_draw():
    def solve_and_mutate(a, b, c, d):
        first = solve_lower(a, b)
        return first, solve_lower(c, d + torch.rand_like(d) * 0), b.mul_(2)

    inputs = make_matrix(), make_rhs(), make_matrix(), make_rhs()
    compiled = torch.compile(solve_and_mutate, backend="inductor_ext")
    assert_close(*(f(*(tensor.clone() for tensor in inputs)) for f in (compiled, solve_and_mutate)))
    # By default Inductor draws all seeds at the start, which leaves no side effect between the solves.
    assert inductor_ext.explain(solve_and_mutate)(*inputs).rewrites
    assert not inductor_ext.explain(solve_and_mutate, fallback_random=True)(*inputs).rewrites


def test_option_disables_the_pass():
    recorder = Recorder(batch_solves=False)
    recorder.compile(solve_pair)(make_matrix(), make_rhs(), make_matrix(), make_rhs())
    assert recorder.count(SOLVE) == 2
