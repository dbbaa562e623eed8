"""Padding that propagates between matmuls, and padding of symbolic sizes, float8 and attention."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._inductor import config
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import inductor_ext
from inductor_ext.passes.pad_matmul import heuristics
from tests.plugin.harness import Recorder, make_integer_tensor, run_forward_backward, run_passes_on_fake_cuda

aten = torch.ops.aten
MATMULS = (aten.mm.default, aten.addmm.default, aten.bmm.default)
COPIES = (aten.constant_pad_nd.default, aten.slice.Tensor)


@pytest.fixture
def pad_float64(monkeypatch):
    """Allows a much tighter comparison with eager than 16-bit dtypes do."""
    monkeypatch.setattr(heuristics, "get_alignment", lambda operand: 8)


def find_copies_between_matmuls(graph):
    after, before = set(), set()
    for nodes, found, neighbours in (
        (graph.nodes, after, lambda node: node.all_input_nodes),
        (reversed(graph.nodes), before, lambda node: node.users),
    ):
        for node in nodes:
            if any(other.target in MATMULS or other in found for other in neighbours(node)):
                found.add(node)
    return [node for node in after & before if node.target in COPIES]


def assert_matmuls_aligned(graph, dims=(-2, -1)):
    matmuls = [node for node in graph.nodes if node.target in MATMULS]
    assert matmuls
    for node in matmuls:
        for operand in (node, *node.args[-2:]):
            assert all(operand.meta["val"].shape[dim] % 8 == 0 for dim in dims), node


def run_swiglu(x, gate, up, down):
    return F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down)


def compute_head_loss(x, weight, labels):
    return F.cross_entropy(F.linear(x, weight).flatten(0, 1).float(), labels)


def make_inputs(*shapes):
    return [torch.empty(shape, dtype=torch.bfloat16, requires_grad=True) for shape in shapes]


def test_swiglu_block_stays_padded():
    graph, report = run_passes_on_fake_cuda(
        run_swiglu, *make_inputs((4, 1024, 1024), (2730, 1024), (2730, 1024), (1024, 2730))
    )
    assert len(report.rewrites) == 9
    assert_matmuls_aligned(graph)
    assert not find_copies_between_matmuls(graph)
    assert len(graph.find_nodes(op="call_function", target=COPIES[0])) == 3  # one for each weight


def test_output_head_and_loss_stay_padded():
    labels = torch.zeros(4096, dtype=torch.int64)
    graph, report = run_passes_on_fake_cuda(
        compute_head_loss, *make_inputs((4, 1024, 768), (50_257, 768)), labels
    )
    assert len(report.rewrites) == 3
    assert_matmuls_aligned(graph)
    assert not find_copies_between_matmuls(graph)


def test_norms_and_softmax_stay_padded():
    def run_normalized_stream(x, first, second, scale):
        hidden = F.layer_norm(x @ first, scale.shape, scale, scale)
        return F.rms_norm(hidden.softmax(-1) + hidden, scale.shape, scale) @ second

    graph, _ = run_passes_on_fake_cuda(
        run_normalized_stream, *make_inputs((4096, 1024), (1024, 1001), (1001, 1024), (1001,))
    )
    assert_matmuls_aligned(graph)
    assert not find_copies_between_matmuls(graph)


STEPS = [
    lambda x, make: x @ make(x.shape[-1], 5),
    lambda x, make: F.linear(x, make(11, x.shape[-1]), make(11)),
    lambda x, make: x @ x.mT,
    lambda x, make: x.mT @ x.sigmoid(),
    lambda x, make: x.sigmoid(),
    lambda x, make: x.abs().log(),
    lambda x, make: 1 / x,
    lambda x, make: F.gelu(x) * make(x.shape[-1]),
    lambda x, make: x + make(x.shape[-2], 1),
    lambda x, make: torch.where(x > 0, x, make(*x.shape)),
    lambda x, make: x.softmax(-1),
    lambda x, make: x.log_softmax(-2),
    lambda x, make: F.layer_norm(x, x.shape[-1:], make(x.shape[-1])),
    lambda x, make: F.rms_norm(x, x.shape[-2:]),
    lambda x, make: x - x.amin(-1, keepdim=True),
    lambda x, make: x * x.mean(),
    lambda x, make: x + x.var(-1).unsqueeze(-1),
    lambda x, make: x + x.mean(-2).unsqueeze(-2).expand_as(x),
    lambda x, make: x + x.sum((0, -1), keepdim=True),
    lambda x, make: x.mT,
    lambda x, make: x.transpose(0, -2),
    lambda x, make: x.flatten(0, -2),
    lambda x, make: x.reshape(1, x.shape[-1], -1),
    lambda x, make: x.cumsum(-1),
    lambda x, make: torch.cat([x, x[..., :2]], -1),
]


def make_random_program(seed):
    """Returns a function and its inputs. One of its results is a view of an intermediate."""
    rng = random.Random(seed)
    steps = [step for _ in range(3) for step in (rng.choice(STEPS[:4]), *rng.choices(STEPS[4:], k=2))]
    steps.append(STEPS[0])
    inputs = [torch.randn(rng.choice([(3, 7), (8, 9), (2, 3, 5), (2, 8, 3)]), dtype=torch.float64)]
    if seed % 4 == 0:
        inputs[0].view(-1)[1] = rng.choice([torch.inf, -torch.inf, torch.nan, 0.0])

    def apply(x, make):
        results = []
        for step in steps:
            results.append(x := step(x, make))
        return results[-1], results[3].mT

    def add_input(*shape):
        inputs.append(torch.randn(shape, dtype=torch.float64) * 0.5)
        return inputs[-1]

    def program(x, *rest):
        remaining = iter(rest)
        return apply(x, lambda *shape: next(remaining))

    apply(inputs[0], add_input)
    return program, inputs


@pytest.mark.parametrize("seed", range(40))
def test_random_graphs_match_eager(pad_float64, seed):
    program, inputs = make_random_program(seed)
    function = (lambda *args: checkpoint(program, *args, use_reentrant=False)) if seed % 3 == 0 else program
    recorder = Recorder(pad_matmul="always")
    actual = run_forward_backward(recorder.compile(function, dynamic=False), *inputs)
    expected = run_forward_backward(program, *inputs)
    assert recorder.report.rewrites
    for value, reference in zip(actual, expected, strict=True):
        amax = reference.nan_to_num(0, 0, 0).abs().max().item()
        assert_close(value, reference, rtol=1e-6, atol=1e-7 * max(1, amax), equal_nan=True)
    for value, reference in zip(actual[:2], expected[:2], strict=True):
        assert value.squeeze().stride() == reference.squeeze().stride()


def run_language_model(x, gate, up, down, head, labels):
    return compute_head_loss(F.layer_norm(x + run_swiglu(x, gate, up, down), x.shape[-1:]), head, labels)


@pytest.mark.slow
def test_generated_code_for_symbolic_sizes_compiles_once(pad_float64):
    compiled = torch.compile(
        run_language_model, backend="inductor_ext", dynamic=True, options={"pad_matmul": "always"}
    )
    for index, (tokens, width, hidden, vocabulary_size) in enumerate(
        [(3, 5, 7, 11), (8, 16, 24, 32), (17, 9, 8, 15)]
    ):
        shapes = (
            (2, tokens, width),
            (hidden, width),
            (hidden, width),
            (width, hidden),
            (vocabulary_size, width),
        )
        inputs = [torch.randn(shape, dtype=torch.float64) for shape in shapes]
        labels = torch.randint(vocabulary_size, (2 * tokens,)).index_fill(0, torch.tensor(1), -100)
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            actual, expected = (
                run_forward_backward(lambda *args, f=f, labels=labels: f(*args, labels), *inputs)
                for f in (compiled, run_language_model)
            )
        assert_close(actual, expected, rtol=1e-4, atol=1e-5)
    report = inductor_ext.explain(run_language_model, pad_matmul="always", dynamic=True)(*inputs, labels)
    assert len(report.rewrites) == 4 and "a multiple of 8" in report.rewrites[0].reason


def test_aligned_symbolic_size_is_not_padded():
    def repeat_and_multiply(x, weight):
        return x.repeat(8, 1) @ weight

    x = make_integer_tensor(3, 8)
    torch._dynamo.mark_dynamic(x, 0)
    assert not inductor_ext.explain(repeat_and_multiply, pad_matmul="always")(
        x, make_integer_tensor(8, 8)
    ).decisions


def test_label_in_the_padding_range_raises():
    x, weight = make_integer_tensor(1, 8, 8).requires_grad_(), make_integer_tensor(5, 8)
    with pytest.raises((RuntimeError, IndexError), match="out of bounds"):
        Recorder(pad_matmul="always").compile(compute_head_loss)(x, weight, torch.full((8,), 6))


@pytest.mark.parametrize(
    "shape", [(0, 3, 5), (3, 0, 5), (3, 5, 0), (1, 3, 5), (3, 1, 5), (3, 5, 1), (1, 1, 1)]
)
def test_sizes_zero_and_one(shape):
    m, k, n = shape

    def multiply_twice(bias, a, b):
        return torch.addmm(bias, a, b).relu() @ b.T

    inputs = make_integer_tensor(n), make_integer_tensor(m, k), make_integer_tensor(k, n)
    actual = run_forward_backward(Recorder(pad_matmul="always").compile(multiply_twice), *inputs)
    assert_close(actual, run_forward_backward(multiply_twice, *inputs), rtol=0, atol=0)


def test_aliased_results_stay_aliased():
    def return_aliases(a, b):
        result = a @ b
        return result, result.T, result.T @ a

    first, second, _ = Recorder(pad_matmul="always").compile(return_aliases)(
        make_integer_tensor(3, 5), make_integer_tensor(5, 7)
    )
    assert first.data_ptr() == second.data_ptr()


@pytest.mark.parametrize("rowwise", [False, True])
def test_scaled_mm_is_padded(rowwise):
    if rowwise and torch.__version__ < "2.16":
        pytest.skip("torch 2.11 has no rowwise float8 matmul on the CPU")

    def scaled_mm(a, b, a_scale, b_scale, bias):
        return torch._scaled_mm(a, b.T, a_scale, b_scale, bias, out_dtype=torch.bfloat16)

    a, b = (make_integer_tensor(*shape).to(torch.float8_e4m3fn) for shape in [(3, 5), (7, 5)])
    scales = [2.0 ** torch.randint(3, shape if rowwise else ()) for shape in [(3, 1), (1, 7)]]
    inputs = a, b, *scales, make_integer_tensor(7)
    (decision,) = inductor_ext.explain(scaled_mm, pad_matmul="always")(*inputs).rewrites
    assert "M 3 -> 16, K 5 -> 16, N 7 -> 16" in decision.reason
    actual = torch.compile(scaled_mm, backend="inductor_ext", options={"pad_matmul": "always"})(*inputs)
    assert_close(actual.double(), a.double() @ b.double().T * scales[0] * scales[1] + inputs[-1])


@pytest.mark.parametrize("keywords", [{}, {"is_causal": True}, {"scale": 0.9}])
def test_attention_keeps_scale_of_unpadded_head_size(keywords):
    def attend(q, k, v):
        heads = (tensor.transpose(1, 2) for tensor in (q, k, v))
        return F.scaled_dot_product_attention(*heads, **keywords)

    inputs = [torch.randn(2, 6, 3, 2).half() for _ in range(3)]
    recorder = Recorder(pad_matmul="always")
    actual = run_forward_backward(recorder.compile(attend), *inputs)
    expected = run_forward_backward(attend, *(tensor.double() for tensor in inputs))
    assert_close(actual, expected, rtol=0, atol=0.02, check_dtype=False)
    assert actual[0].stride() == attend(*inputs).stride()
    (kernel,) = (node for node in recorder.graphs[0].nodes if "flash_attention" in str(node.target))
    assert kernel.args[0].meta["val"].shape[-1] == 8
    assert not inductor_ext.explain(attend)(*inputs).rewrites


@pytest.mark.parametrize("freezing", [False, True])
def test_frozen_weight_is_padded_at_compile_time(monkeypatch, freezing):
    monkeypatch.setattr(heuristics, "_PROFITABLE_DEVICE_TYPES", ("cpu",))
    monkeypatch.setattr(heuristics, "_MIN_MULTIPLY_ADDS", 0)
    layer, x = nn.Linear(256, 101, bias=False).bfloat16().eval(), torch.randn(8, 256).bfloat16()
    recorder = Recorder()
    with torch.no_grad(), config.patch(freezing=freezing), torch.backends.mkldnn.flags(enabled=False):
        assert_close(recorder.compile(layer)(x), layer(x))
    # Eight tokens cannot amortize a copy of the weight on every call.
    assert len(recorder.report.rewrites) == freezing
    assert recorder.count(COPIES[0]) == 0


def test_updated_weight_is_padded_again():
    layer, x = nn.Linear(5, 3).bfloat16(), make_integer_tensor(8, 5)
    compiled = Recorder(pad_matmul="always").compile(layer)
    for _ in range(2):
        layer.weight.data.copy_(make_integer_tensor(3, 5))
        assert_close(compiled(x), layer(x))


def test_shape_padding_with_pad_matmul_raises():
    with pytest.raises(ValueError, match="a second time"):
        inductor_ext.options(shape_padding=True)
