import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import inductor_ext
from tests.plugin.harness import (
    Recorder,
    format_graph,
    make_integer_tensor,
    run_forward_backward,
    run_passes_on_fake_cuda,
)


def mm(a, b):
    return a @ b


def assert_matches_float64(compiled, function, *inputs):
    expected = run_forward_backward(function, *(tensor.double() for tensor in inputs))
    actual = run_forward_backward(compiled, *inputs)
    assert_close(actual, expected, rtol=0, atol=0, check_dtype=False)
    assert actual[0].stride() == expected[0].stride()


def test_forward_and_backward_share_padded_copies():
    recorder = Recorder(pad_matmul="always")
    assert_matches_float64(
        recorder.compile(F.linear), F.linear, make_integer_tensor(8, 5), make_integer_tensor(3, 5)
    )
    # Versions of torch differ in where they put the transposes.
    calls = [
        [line for line in format_graph(graph).splitlines() if "permute" not in line]
        for graph in recorder.graphs
    ]
    assert_expected_inline(
        "\n\n".join(map("\n".join, calls)),
        """\
t0: bfloat16[8, 8] = constant_pad_nd(in0)
t1: bfloat16[8, 8] = constant_pad_nd(in1)
t3: bfloat16[8, 8] = mm(t0, t2)
t4: bfloat16[8, 3] = slice(t3)
t5: bfloat16[8, 3] = clone(t4)

t0: bfloat16[8, 8] = constant_pad_nd(in2)
t2: bfloat16[8, 8] = mm(t1, in0)
t3: bfloat16[3, 8] = slice(t2)
t4: bfloat16[3, 5] = slice(t3)
t5: bfloat16[3, 5] = clone(t4)
t6: bfloat16[8, 8] = mm(t0, in1)
t7: bfloat16[8, 5] = slice(t6)
t8: bfloat16[8, 5] = clone(t7)""",
    )


@pytest.mark.parametrize(
    ("function", "shapes", "dtype"),
    [
        (mm, [(3, 5), (5, 7)], torch.float16),
        (lambda a, b: (a.T @ b.T).view(-1), [(5, 3), (7, 5)], torch.bfloat16),
        (torch.bmm, [(2, 3, 5), (2, 5, 7)], torch.bfloat16),
        (torch.baddbmm, [(2, 1, 7), (2, 3, 5), (2, 5, 7)], torch.bfloat16),
        (lambda c, a, b: torch.addmm(c, a, b, beta=2, alpha=-1), [(3, 7), (3, 5), (5, 7)], torch.float16),
        (torch.addmm, [(7,), (3, 5), (5, 7)], torch.bfloat16),
        (torch.addmm, [(3, 1), (3, 5), (5, 7)], torch.bfloat16),
        (torch.addmm, [(), (3, 5), (5, 7)], torch.bfloat16),
        (
            lambda a, b: checkpoint(lambda: (a @ b).relu(), use_reentrant=False),
            [(3, 5), (5, 7)],
            torch.float16,
        ),
    ],
)
def test_every_matmul_is_padded_and_exact(function, shapes, dtype):
    recorder = Recorder(pad_matmul="always")
    inputs = [make_integer_tensor(*shape, dtype=dtype) for shape in shapes]
    assert_matches_float64(recorder.compile(function), function, *inputs)
    assert len(recorder.report.rewrites) >= 3
    assert not recorder.report.declined


def test_generated_code_under_autocast():
    def layer(x, weight, bias):
        with torch.autocast("cpu", torch.bfloat16):
            return F.linear(x, weight, bias)

    inputs = [make_integer_tensor(*shape, dtype=torch.float32) for shape in [(2, 3, 5), (7, 5), (7,)]]
    assert len(inductor_ext.explain(layer, pad_matmul="always")(*inputs).rewrites) == 1
    compiled = torch.compile(layer, backend="inductor_ext", options={"pad_matmul": "always"})
    assert_matches_float64(compiled, F.linear, *inputs)


def test_infinities_stay_in_their_row():
    a, b = torch.ones(3, 5).bfloat16(), torch.ones(5, 7).bfloat16()
    a[1, 4] = torch.inf
    assert_close(Recorder(pad_matmul="always").compile(mm)(a, b), a @ b)


def test_symbolic_sizes_add_no_guard():
    recorder = Recorder(pad_matmul="always")
    compiled, weight = recorder.compile(mm), make_integer_tensor(5, 7)
    for rows in (3, 8, 17):
        x = make_integer_tensor(rows, 5)
        torch._dynamo.mark_dynamic(x, 0)
        assert_close(compiled(x, weight), x @ weight, check_stride=True)
    (decision,) = recorder.report.rewrites
    assert decision.reason.endswith("-> a multiple of 8, K 5 -> 8, N 7 -> 8 for 16-byte alignment")


def test_unpadded_cases_and_their_reasons():
    a, b = make_integer_tensor(3, 5), make_integer_tensor(5, 7)

    def get_decline_reasons(*inputs, **options):
        report = inductor_ext.explain(mm, **options)(*inputs)
        assert not report.rewrites
        return [decision.reason for decision in report.declined]

    assert get_decline_reasons(a, b) == ["padding is not profitable on cpu"]
    assert get_decline_reasons(a, b, pad_matmul=False) == []
    assert get_decline_reasons(a.float(), b.float(), pad_matmul="always") == []
    assert (
        get_decline_reasons(make_integer_tensor(8, 16), make_integer_tensor(16, 8), pad_matmul="always") == []
    )
    assert get_decline_reasons(make_integer_tensor(1, 8), make_integer_tensor(8, 8), pad_matmul="always") == [
        "each misaligned size is 1 or depends on data"
    ]


@pytest.mark.parametrize(
    ("m", "k", "n", "reason"),
    [
        (4096, 768, 50257, "padded N 50257 -> 50264 for 16-byte alignment"),
        (4095, 2730, 1024, "padded K 2730 -> 2736 for 16-byte alignment"),
        (4095, 1024, 1024, "no misaligned size is contiguous in memory"),
        (16, 768, 50257, "too small to amortize the copies"),
        (65, 65, 65, "too small to amortize the copies"),
    ],
)
def test_default_decides_from_shapes_on_cuda(m, k, n, reason):
    x, weight = torch.empty(m, k, dtype=torch.bfloat16), torch.empty(n, k, dtype=torch.bfloat16)
    _, report = run_passes_on_fake_cuda(F.linear, x, weight)
    assert [decision.reason for decision in report.decisions] == [reason]


@pytest.mark.parametrize(("precision", "rewrite_count"), [("ieee", 0), ("tf32", 1)])
def test_float32_is_padded_only_under_tf32(cuda_matmul, precision, rewrite_count):
    cuda_matmul.fp32_precision = precision
    _, report = run_passes_on_fake_cuda(mm, torch.empty(2048, 2047), torch.empty(2047, 2048))
    assert len(report.rewrites) == rewrite_count


def test_stock_padding_is_off_while_ours_is_on():
    assert inductor_ext.options()["shape_padding"] is False
    assert "shape_padding" not in inductor_ext.options(pad_matmul=False)
