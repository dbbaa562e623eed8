"""Generated code on a real GPU, against float64 on the CPU."""

import pytest
import torch
import torch.nn.functional as F
from torch.linalg import cholesky

import inductor_ext
from examples.benchmarks.padding import MODELS
from tests.gpu import needs_gpu
from tests.plugin.harness import run_forward_backward, solve_lower
from tests.plugin.test_cast import E4M3, E5M2, assert_same_bits, reference_to_float8
from tests.plugin.test_float8 import RECIPES, compute_reference, make_operands

pytestmark = needs_gpu


def compute_max_error(function, inputs, reason, **options):
    on_gpu = [tensor.cuda() for tensor in inputs]
    assert any(reason in d.reason for d in inductor_ext.explain(function, **options)(*on_gpu).rewrites)
    compiled = torch.compile(function, backend="inductor_ext", options=options)
    exact = [tensor.to(torch.promote_types(tensor.dtype, torch.float64)) for tensor in inputs]
    pairs = zip(run_forward_backward(compiled, *on_gpu), run_forward_backward(function, *exact), strict=True)
    return max((actual.cpu() - expected).norm() / expected.norm() for actual, expected in pairs)


@pytest.mark.parametrize(("name", "size"), [("swiglu", 171), ("head", 1021), ("stream", 101)])
def test_padded_models(name, size):
    inputs = [(torch.randn(shape) * 0.05).bfloat16() for shape in MODELS[name].shapes(67, size)]
    assert compute_max_error(MODELS[name].function, inputs, "padded", pad_matmul="always") < 0.02


def test_padded_attention():
    def attention(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)

    inputs = [torch.randn(2, 3, 50, 27).bfloat16() for _ in "qkv"]
    reason = "padded the head size 27 to a multiple of 8"
    assert compute_max_error(attention, inputs, reason, pad_matmul="always") < 0.02


def factorize_and_solve(a, b):
    return [torch.cholesky_solve(b[i], cholesky(a[i] @ a[i].mT)) for i in range(len(a))]


@pytest.mark.parametrize(
    ("function", "matrix_shape", "rhs_shape", "dtype", "rule"),
    [
        (solve_lower, (300, 4, 4), (300, 4, 2), torch.float32, "fused"),
        (solve_lower, (2, 3, 3), (2, 3, 600_000), torch.float32, "fused"),
        (lambda a, b: cholesky(a @ a.mT) @ b, (300, 3, 3), (300, 3, 2), torch.float64, "fused"),
        (solve_lower, (20, 20), (500, 20, 3), torch.float32, "folded"),
        (lambda a, b: solve_lower(a.mH.mH, b.conj()), (20, 20), (50, 20, 3), torch.complex64, "folded"),
        (factorize_and_solve, (5, 12, 12), (5, 12, 2), torch.float32, "merged"),
        (solve_lower, (64, 520, 520), (64, 520, 512), torch.float32, "blocked"),
    ],
)
def test_solves(function, matrix_shape, rhs_shape, dtype, rule):
    a = (torch.randn(matrix_shape, dtype=dtype) / matrix_shape[-1] + 2 * torch.eye(matrix_shape[-1])).tril()
    b = torch.randn(rhs_shape, dtype=dtype)
    assert compute_max_error(function, [a, b], rule, batch_solves="block") < 1e-4


@pytest.mark.parametrize("source", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_cast_bits(source):
    variants = [(E4M3, None), (E5M2, None), (E4M3, 0), (E5M2, 1)]
    x = (torch.randn(300, 700) * torch.logspace(-9, 3, 700)).to(source)
    x[0], x[1] = 0, torch.finfo(source).tiny / 4
    compiled = torch.compile(
        lambda x: [inductor_ext.to_float8(x, *v) for v in variants], backend="inductor_ext"
    )
    for (data, scale), variant in zip(compiled(x.cuda()), variants, strict=True):
        assert_same_bits((data.cpu(), scale.cpu()), reference_to_float8(x, *variant))
    for value in (torch.nan, torch.inf):
        x[5, 7] = value
        assert all(data[5, 7].float().isnan() for data, _ in compiled(x.cuda()))


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize(
    ("dtype", "sizes"), [(torch.bfloat16, (320, 256)), (torch.bfloat16, (301, 45)), (torch.float32, (29, 21))]
)
def test_float8_recipes(recipe, dtype, sizes):
    options = {"float8": recipe, "float8_filter": "all"}
    compiled = torch.compile(lambda *args: F.linear(*args), backend="inductor_ext", options=options)
    for token_count in (64, 17, 48, 1, 0):
        inputs = make_operands(dtype, token_count, *sizes)
        results = run_forward_backward(compiled, *(tensor.cuda() for tensor in inputs))
        expected = (
            compute_reference(*inputs, recipe) if token_count > 1 else run_forward_backward(F.linear, *inputs)
        )
        for actual, reference in zip(results, expected, strict=True):
            assert (actual.cpu() - reference).norm() <= (0.006 if token_count > 1 else 0.1) * reference.norm()
