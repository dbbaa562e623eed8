import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import inductor_ext
from inductor_ext._ops import devices
from tests.plugin.harness import Recorder, make_output_gradient, run_forward_backward, run_passes_on_fake_cuda

SCALED_MM = torch.ops.aten._scaled_mm.default
CONVERT_ALL = {"float8": "tensorwise", "float8_filter": "all"}
RECIPES = ["tensorwise", "rowwise", "rowwise_with_gw_hp"]
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def quantize(x, dtype=E4M3, dim=(0, 1), power_of_two=False):
    scale = (torch.finfo(dtype).max / x.abs().amax(dim, keepdim=True).double().clamp(min=1e-12)).float()
    if power_of_two:
        scale = 2.0 ** (torch.frexp(scale).exponent - 1)
    return (x.float() * scale).to(dtype).double() / scale


def compute_reference(x, weight, bias, recipe="tensorwise"):
    """Returns the recipe's output and gradients, from float64 matmuls of quantized operands."""
    gradient = make_output_gradient(x @ weight.T).double()
    if recipe == "tensorwise":
        e5m2_gradient = quantize(gradient, E5M2)
        matmuls = (
            quantize(x) @ quantize(weight).T,
            e5m2_gradient @ quantize(weight),
            e5m2_gradient.T @ quantize(x),
        )
    else:

        def quantize_along(tensor, dim):
            return quantize(tensor, dim=dim, power_of_two=True)

        matmuls = (
            quantize_along(x, 1) @ quantize_along(weight, 1).T,
            quantize_along(gradient, 1) @ quantize_along(weight, 0 if recipe == "rowwise" else (0, 1)),
            quantize_along(gradient, 0).T @ quantize_along(x, 0)
            if recipe == "rowwise"
            else gradient.T @ x.double(),
        )
    return [result.to(x.dtype) for result in (matmuls[0] + bias, *matmuls[1:], gradient.sum(0))]


def make_operands(dtype=torch.float32, token_count=16, in_features=32, out_features=48):
    """Rows and columns differ in magnitude, so a scale along the wrong dimension causes a large error."""
    shapes = [(token_count, in_features), (out_features, in_features)]
    matrices = [torch.randn(shape) * torch.logspace(-5, 0, shape[0])[:, None] for shape in shapes]
    return [
        tensor.to(dtype)
        for tensor in (
            *(m * torch.logspace(-5, 0, in_features) for m in matrices),
            torch.randn(out_features) * 1e-6,
        )
    ]


def assert_matches_recipe(recipe, function, inputs, tolerance=1e-5):
    pairs = zip(run_forward_backward(function, *inputs), compute_reference(*inputs, recipe), strict=True)
    for actual, expected in pairs:
        row_amax = expected.abs().amax(-1, keepdim=True)
        assert actual.dtype == expected.dtype and ((actual - expected).abs() <= tolerance * row_amax).all()


def count_casts(report):
    return sum(decision.pass_name == "float8_cast" for decision in report.rewrites)


@pytest.mark.parametrize("recipe", RECIPES[:2])
def test_generated_code_matches_recipe(recipe):
    compiled = torch.compile(
        lambda *args: F.linear(*args), backend="inductor_ext", options=CONVERT_ALL | {"float8": recipe}
    )
    assert_matches_recipe(recipe, compiled, make_operands(token_count=17, in_features=29))


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize(
    "layer",
    [
        F.linear,
        lambda x, weight, bias: x @ weight.T + bias,
        lambda x, *args: F.linear(x.unflatten(0, (2, -1)), *args).flatten(0, 1),
        lambda *args: checkpoint(F.linear, *args, use_reentrant=False),
    ],
)
def test_output_and_both_gradients(layer, recipe):
    recorder = Recorder(**CONVERT_ALL | {"float8": recipe})
    assert_matches_recipe(recipe, recorder.compile(layer), make_operands(torch.bfloat16), 0.01)
    assert recorder.count(SCALED_MM) == 3 - recipe.endswith("hp")


@pytest.mark.parametrize("recipe", RECIPES)
def test_odd_and_changing_sizes_through_padding(recipe):
    recorder = Recorder(**CONVERT_ALL | {"float8": recipe}, pad_matmul="always")
    compiled = recorder.compile(F.linear, dynamic=True)
    for token_count in (17, 32, 5, 1):
        x, weight, bias = make_operands(token_count=token_count, in_features=29, out_features=21)
        if token_count > 1:
            assert_matches_recipe(recipe, compiled, (x, weight, bias))
    assert len(recorder.graphs) == 2
    matmuls = [node for graph in recorder.graphs for node in graph.nodes if node.target is SCALED_MM]
    assert matmuls and all(size % 16 == 0 for node in matmuls for size in node.args[1].meta["val"].shape)
    for token_count in (1, 0):
        inputs = x[:token_count], weight, bias
        for pair in zip(*(run_forward_backward(f, *inputs) for f in (compiled, F.linear)), strict=True):
            assert (pair[0] - pair[1]).norm() <= 0.1 * pair[1].norm()


def test_generated_code_for_one_token():
    options = CONVERT_ALL | {"float8": "rowwise", "pad_matmul": "always"}
    compiled = torch.compile(lambda *args: F.linear(*args), backend="inductor_ext", options=options)
    x, weight, bias = make_operands(token_count=1, in_features=29, out_features=21)
    output, _, weight_gradient, _ = run_forward_backward(compiled, x, weight, bias)
    assert_close(output, compute_reference(x, weight, bias, "rowwise")[0], rtol=1e-5, atol=1e-12)
    assert_close(weight_gradient, make_output_gradient(output).T @ x)


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_non_finite_input_propagates(recipe, value):
    x, weight, bias = make_operands()
    x[3, 5] = value
    compiled = Recorder(**CONVERT_ALL | {"float8": recipe}).compile(F.linear)
    output, _, weight_gradient, _ = run_forward_backward(compiled, x, weight, bias)
    assert not output[3].isfinite().any() and not weight_gradient[:, 5].isfinite().any()


class Projections(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(32, 48) for _ in range(3))

    def forward(self, x):
        hidden = x.cumsum(-1)
        return [layer(hidden) for layer in self.layers]


@pytest.mark.parametrize(("recipe", "count"), [("tensorwise", 1 + 3 + 3), ("rowwise", 2 * 7)])
def test_shared_input_is_cast_once_and_saved_as_float8(recipe, count):
    recorder = Recorder(**CONVERT_ALL | {"float8": recipe})
    with torch.autocast("cpu", torch.bfloat16):
        run_forward_backward(recorder.compile(Projections()), torch.randn(2, 40, 32))
    assert count_casts(recorder.report) == count
    saved = [node.meta["val"] for node in recorder.graphs[1].find_nodes(op="placeholder")]
    (kept,) = (value for value in saved if value.shape in ((80, 32), (32, 80)))
    assert kept.dtype == E4M3 and kept.stride(kept.shape.index(80)) == 1


def test_left_parameter_is_treated_as_weight():
    layer, recorder = nn.Linear(32, 48), Recorder(**CONVERT_ALL | {"float8": "rowwise_with_gw_hp"})
    x = torch.randn(32, 16, requires_grad=True)
    recorder.compile(lambda x: layer.weight @ x)(x).backward(gradient := torch.randn(48, 16))
    assert_close(layer.weight.grad, gradient @ x.T)
    assert recorder.count(SCALED_MM) == 2


@pytest.mark.parametrize(
    "dequantize",
    [
        lambda data, scale: data.float(),
        lambda data, scale: data.float() * 0.5,
        lambda data, scale: data.float() / scale,
        lambda data, scale: (scale * data.half()).float(),
        lambda data, scale: (data.unflatten(0, (4, -1)).float() * scale.view(4, -1, 1)).flatten(0, 1),
    ],
)
def test_dequantized_operand_is_not_cast_again(dequantize):
    def layer(x, data, scale):
        return x @ dequantize(data, scale).T

    x, recorder = torch.randn(16, 32), Recorder(**CONVERT_ALL)
    data, scale = torch.randn(48, 32).to(E5M2), torch.rand(48, 1) + 0.5
    assert_close(recorder.compile(layer)(x, data, scale), layer(quantize(x).float(), data, scale))
    assert (count_casts(recorder.report), recorder.count(SCALED_MM)) == (1, 1)


def test_float8_data_converted_to_integers_is_cast_again():
    data = torch.full((8, 8), 1.5).to(E4M3)
    assert Recorder(**CONVERT_ALL).compile(lambda x: x @ data.int().float())(
        torch.ones(8, 8)
    ).max().item() == pytest.approx(8)


def test_scales_that_vary_along_k_are_declined():
    def layer(x, data, scale):
        return x @ (data.float() * scale)

    report = inductor_ext.explain(layer, **CONVERT_ALL)(
        torch.ones(4, 8), torch.ones(8, 6).to(E4M3), torch.ones(8, 1)
    )
    assert ["already float8" in decision.reason for decision in report.decisions] == [True]


def test_user_cast_is_reused_and_user_scaled_mm_is_unchanged():
    def layer(x, weight):
        data, scale = inductor_ext.to_float8(x, E4M3)
        return torch._scaled_mm(data, data.T, 1 / scale, 1 / scale, out_dtype=torch.float32), x @ weight.T

    recorder, (x, weight, _) = Recorder(**CONVERT_ALL), make_operands()
    assert_close(recorder.compile(layer)(x, weight)[0], layer(x, weight)[0])
    assert (count_casts(recorder.report), recorder.count(SCALED_MM)) == (2, 2)


def test_unsupported_device_warns_once(monkeypatch):
    warnings = []
    devices._warn_once.cache_clear()
    monkeypatch.setattr(devices._log, "warning", lambda *args: warnings.append(args[0] % args[1:]))
    for size in (16, 32):
        assert not inductor_ext.explain(torch.mm, float8="rowwise")(*torch.ones(2, size, size)).rewrites
    assert warnings == ["cpu has no float8 matmul, so the float8 option converts nothing there"]


@pytest.mark.parametrize("with_loss", [False, True])
def test_auto_skips_output_head_and_converts_residual_layer(with_loss):
    def model(x, hidden, head):
        logits = F.linear(x + F.linear(x, hidden), head)
        return logits.log_softmax(-1).sum() if with_loss else logits

    inputs = [torch.empty(4096, 4096, dtype=torch.bfloat16, requires_grad=True) for _ in range(3)]
    graph, report = run_passes_on_fake_cuda(model, *inputs, float8="rowwise")
    assert len(graph.find_nodes(op="call_function", target=SCALED_MM)) == 3
    assert [d.reason for d in report.declined] == ["the output head stays in high precision"] * 3
    _, report = run_passes_on_fake_cuda(
        lambda x, hidden: x + F.linear(x, hidden), *inputs[:2], float8="rowwise"
    )
    assert not report.declined


def test_chained_matmuls_cast_only_gradients_to_e5m2():
    recorder = Recorder(**CONVERT_ALL)
    with torch.autocast("cpu", torch.bfloat16):
        run_forward_backward(recorder.compile(lambda x, a, b: x @ a @ b), *torch.randn(3, 16, 16))
    matmuls = [decision for decision in recorder.report.rewrites if decision.pass_name == "float8"]
    assert [decision.reason.count("e5m2") for decision in matmuls] == [0, 0, 1, 1, 1, 1]


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("sizes", [(16, 32, 48), (17, 29, 21)])
def test_graph_meets_cuda_requirements(recipe, dtype, sizes):
    inputs = (tensor.requires_grad_() for tensor in make_operands(dtype, *sizes))
    graph, _ = run_passes_on_fake_cuda(F.linear, *inputs, **CONVERT_ALL | {"float8": recipe})
    matmuls = graph.find_nodes(op="call_function", target=SCALED_MM)
    for node in matmuls:
        left, right, *scales = (operand.meta["val"] for operand in node.args[:4])
        assert left.is_cuda and left.is_contiguous() and right.T.is_contiguous()
        assert right.shape[0] % 16 == right.shape[1] % 16 == 0
        assert [scale.shape for scale in scales] in ([(), ()], [(len(left), 1), (1, right.shape[1])])
        assert node.args[4] is None or node.meta["val"].dtype == torch.bfloat16
    assert len(matmuls) == 3 - recipe.endswith("hp")


def test_without_padding_cuda_declines_only_misaligned_matmuls():
    x, weight = torch.empty(17, 32, requires_grad=True), torch.empty(48, 32, requires_grad=True)
    graph, report = run_passes_on_fake_cuda(F.linear, x, weight, **CONVERT_ALL, pad_matmul=False)
    assert len(graph.find_nodes(op="call_function", target=SCALED_MM)) == 2
    assert [d.reason for d in report.declined] == [
        "CUDA requires K to be a multiple of 16, and 17 will not be padded"
    ]


@pytest.mark.parametrize(("size", "converted"), [(256, 0), (4096, 1)])
def test_auto_converts_large_matmuls_on_cuda(size, converted):
    graph, _ = run_passes_on_fake_cuda(
        torch.mm, *torch.empty(2, size, size, dtype=torch.bfloat16), float8="tensorwise"
    )
    assert len(graph.find_nodes(op="call_function", target=SCALED_MM)) == converted


def test_predicate_sees_forward_matmuls_and_gradients_inherit_its_result():
    seen = []

    def is_first_layer(matmul):
        seen.append((matmul.module, matmul.m, matmul.k, matmul.n))
        return matmul.module == "0"

    model = nn.Sequential(nn.Linear(16, 32), nn.Linear(32, 8))
    explained = inductor_ext.explain(model, float8="tensorwise", float8_filter=is_first_layer)
    report = explained(torch.randn(4, 16, requires_grad=True))
    assert seen == [("0", 4, 16, 32), ("1", 4, 32, 8)]
    assert [d.reason for d in report.declined if d.pass_name == "float8"] == ["float8_filter rejected it"] * 3


@pytest.mark.parametrize(
    ("function", "x", "options", "reason"),
    [
        (torch.mm, torch.ones(16, 16), {"float8": "tensorwise"}, "cpu has no fast float8 matmul"),
        (torch.mm, torch.ones(16, 16).double(), CONVERT_ALL, "float64 matmuls are not converted"),
        (torch.bmm, torch.ones(2, 16, 16), CONVERT_ALL, "there is no batched float8 matmul"),
        (
            lambda a, b: torch.addmm(a, a, b, alpha=2),
            torch.ones(16, 16),
            CONVERT_ALL,
            "alpha or beta is not 1",
        ),
    ],
)
def test_decline_reasons(function, x, options, reason):
    report = inductor_ext.explain(function, **options)(x, x)
    assert [decision.reason for decision in report.decisions] == [reason]
