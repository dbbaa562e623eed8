import pytest
import torch
from expecttest import assert_expected_inline

import inductor_ext
from inductor_ext import to_float8
from tests.plugin.harness import Recorder, format_graph

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def reference_to_float8(x, dtype, dim=None):
    dtype_max = torch.finfo(dtype).max
    amax = x.abs().max() if dim is None else x.abs().amax(dim, keepdim=True)
    scale = (torch.tensor(dtype_max, dtype=torch.float64) / amax.double().clamp(min=1e-12)).float()
    return (x.float() * scale).clamp(-dtype_max, dtype_max).to(dtype), scale


def assert_same_bits(actual, expected):
    assert actual[0].dtype == expected[0].dtype
    assert torch.equal(actual[0].view(torch.uint8), expected[0].view(torch.uint8))
    torch.testing.assert_close(actual[1], expected[1], rtol=0, atol=0)


@pytest.mark.parametrize("source", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("dtype", [E4M3, E5M2])
@pytest.mark.parametrize("dim", [None, -1, (0, 2)])
def test_matches_reference(source, dtype, dim):
    x = (torch.randn(3, 4, 5) * torch.logspace(-6, 3, 5)).to(source)
    x[:, 0] = 0
    assert_same_bits(to_float8(x, dtype, dim), reference_to_float8(x, dtype, dim))


def test_compiled_matches_eager_bitwise():
    def cast_all(x):
        return to_float8(x, E4M3), to_float8(x, E5M2, (1, 2))

    x = (torch.randn(3, 9, 7) * torch.logspace(-6, 3, 7)).bfloat16()
    expected = reference_to_float8(x, E4M3), reference_to_float8(x, E5M2, (1, 2))
    step = inductor_ext.compile_step(cast_all)
    for compiled in (
        torch.compile(cast_all, backend="inductor_ext", fullgraph=True),
        torch.compile(cast_all, fullgraph=True),
        step,
    ):
        for actual, reference in zip(compiled(x), expected, strict=True):
            assert_same_bits(actual, reference)
    assert [decision.subject for decision in step.explain().rewrites] == ["to_float8(bfloat16[3, 9, 7])"] * 2


def test_scales_follow_the_indices_of_a_permuted_tensor():
    def cast_all(x):
        return [to_float8(x * 2, E4M3, dim) for dim in (0, 1, (0, 3))]

    x = torch.randn(3, 4, 5, 6).permute(2, 0, 3, 1)
    for function in (cast_all, torch.compile(cast_all, backend="inductor_ext", fullgraph=True)):
        for (data, scale), dim in zip(function(x), (0, 1, (0, 3)), strict=True):
            assert_same_bits((data, scale), reference_to_float8(x * 2, E4M3, dim))


def test_lowering():
    recorder = Recorder()
    recorder.compile(to_float8)(torch.randn(2, 3).bfloat16(), E4M3, 1)
    assert_expected_inline(
        format_graph(recorder.graphs[0]),
        """\
t0: bfloat16[2, 3] = abs(in0)
t1: bfloat16[2, 1] = amax(t0)
t2: float64[2, 1] = convert_element_type(t1)
t3: float64[] = full()
t4: float64[2, 1] = clamp_min(t2)
t5: float64[2, 1] = div(t3, t4)
t6: float32[2, 1] = convert_element_type(t5)
t7: float32[2, 3] = convert_element_type(in0)
t8: float32[2, 3] = mul(t7, t6)
t9: float32[2, 3] = clamp_min(t8)
t10: float32[2, 3] = clamp_max(t9)
t11: float8_e4m3fn[2, 3] = convert_element_type(t10)""",
    )
    assert [decision.subject for decision in recorder.report.rewrites] == ["to_float8(bfloat16[2, 3])"]


@pytest.mark.parametrize(
    ("shape", "dim", "scales"), [((0, 3), None, ()), ((0, 3), 0, (1, 3)), ((), None, ())]
)
def test_empty_and_scalar(shape, dim, scales):
    for cast in (to_float8, Recorder().compile(to_float8)):
        data, scale = cast(torch.zeros(shape), E4M3, dim)
        assert data.shape == shape
        assert torch.equal(scale, torch.full(scales, 448e12))


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_non_finite_input_gives_nan(value):
    data, _ = to_float8(torch.tensor([1.0, value]), E4M3)
    assert data.float()[1].isnan()


def test_results_do_not_require_grad():
    assert not any(result.requires_grad for result in to_float8(torch.ones(2, requires_grad=True), E4M3))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((torch.ones(2).to(E5M2), E4M3), TypeError, "already float8.*high-precision"),
        ((torch.ones(2).int(), E4M3), TypeError, "high-precision"),
        ((1.0, E4M3), TypeError, "needs a tensor"),
        ((torch.ones(2), torch.float16), TypeError, "dtype must be"),
        ((torch.ones(2), E4M3, 1), IndexError, "out of range"),
        ((torch.ones(2), E4M3, (0, -1)), ValueError, "distinct"),
    ],
)
def test_invalid_arguments_raise(arguments, error, message):
    with pytest.raises(error, match=message):
        to_float8(*arguments)
