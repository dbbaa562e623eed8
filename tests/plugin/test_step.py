import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import pytest
import torch
from torch._inductor import config, cpp_builder, exc
from torch.testing import assert_close

import inductor_ext
from inductor_ext import _compat, compile_step


class State(NamedTuple):
    average: torch.Tensor
    unused: torch.Tensor | None = None


def accumulate(state, gradient):
    state.average.copy_(0.5 * state.average + gradient)


def mm(a, b):
    return a @ b


def test_nested_arguments_and_results():
    def function(pair, named, *, flip):
        result = named["b"] @ pair[0] if flip else pair[0] @ named["b"]
        return State(result), {
            "list": [None, result.T],
            "size": result.shape,
            "qr": torch.linalg.qr(result),
        }

    a, b = torch.randn(2, 3, 3)
    step = compile_step(function)
    for flip in (False, True):
        actual, expected = (call([a, None], {"b": b}, flip=flip) for call in (step, function))
        assert_close(actual, expected)
        assert type(actual[0]) is State
        assert type(actual[1]["qr"]) is type(expected[1]["qr"])


def test_views_at_any_offset_share_one_compile():
    step = compile_step(accumulate)
    stack = torch.randn(9, 3)
    expected = stack.clone()
    for start in (4, 1, 0):
        step(State(stack[start : start + 2]), stack[7:])
        accumulate(State(expected[start : start + 2]), expected[7:])
    assert_close(stack, expected)
    assert step.compilations == 1


def test_overlapping_views_raise_but_interleaved_views_do_not():
    step = compile_step(accumulate)
    table = torch.randn(3, 6)
    expected = table.clone()
    step(State(table[:, 1:3]), table[:, 3:5])
    accumulate(State(expected[:, 1:3]), expected[:, 3:5])
    for start in (0, 1, 2):
        with pytest.raises(ValueError, match="overlap"):
            step(State(table[:, 1:3]), table[:, start : start + 2])
    assert_close(table, expected)


def test_read_only_arguments_may_alias():
    step, (a, b) = compile_step(mm), torch.randn(2, 3, 3)
    assert_close([step(a, a), step(a, b)], [a @ a, a @ b])


def test_returned_view_of_an_input_is_a_copy():
    step, stack = compile_step(lambda x: x[1]), torch.randn(6, 2)
    for start in (0, 3):
        row = step(stack[start : start + 2])
        assert_close(row, stack[start + 1])
        assert row.data_ptr() != stack[start + 1].data_ptr()


def test_each_variant_compiles_once_with_no_limit(cuda_matmul):
    step, a = compile_step(lambda a, constant: a @ a), torch.randn(2, 2)
    calls = [(a, constant) for constant in (1, True, 1.0, 0.0, -0.0, (1,), [1], torch.float32)]
    calls += [(a.T, 1), (a.double(), 1), (torch.randn(3, 3), 1)]
    for x, constant in calls * 2:
        assert_close(step(x, constant), x @ x)
    assert step.compilations == len(calls)
    cuda_matmul.fp32_precision = "tf32"
    step(a, 1)
    assert step.compilations == len(calls) + 1


def test_constant_tensors_are_in_the_cache_key():
    step = compile_step(lambda a, value: a @ torch.tensor([[value] * 9] * 2))
    with config.patch(fx_graph_cache=True):
        for value in (1.0, 2.0):
            assert_close(step(torch.ones(2, 2), value), torch.full((2, 9), 2 * value))


@pytest.mark.parametrize("context", [lambda: torch.autocast("cpu"), torch.inference_mode, torch.enable_grad])
def test_ignores_autograd_and_autocast(context):
    a = torch.nn.Parameter(torch.randn(3, 3))
    with context():
        result = compile_step(mm)(a, a)
    assert not result.requires_grad
    assert_close(result, a @ a)


def test_called_under_dynamo():
    step, a = compile_step(mm), torch.randn(3, 3)
    for inner in (step, torch.compiler.disable(lambda a, b: step(a, b))):
        assert_close(torch.compile(lambda a, inner=inner: inner(a + 1, a), backend="eager")(a), (a + 1) @ a)
    assert step.compilations == 1


def test_compiling_preserves_rng_state():
    draws = []

    # It draws while it is traced. AOTAutograd itself restores torch's generator around the passes.
    def draw_random_numbers(x):
        with _compat.use_real_tensors():  # A fake `torch.rand` would not advance the generator.
            draws.append((random.random(), torch.rand(()).item()))
        return x @ x

    python_state, torch_state = random.getstate(), torch.get_rng_state()
    compile_step(draw_random_numbers)(torch.eye(2))
    assert draws
    assert random.getstate() == python_state
    assert torch.equal(torch.get_rng_state(), torch_state)


def test_explain_covers_every_variant():
    step = compile_step(mm)
    assert str(step.explain()) == "No pass ran."
    for size in (2, 3):
        step(*torch.ones(2, size, size).bfloat16())
    declined = step.explain().declined
    assert [d.subject for d in declined] == [f"mm(bfloat16[{n}, {n}], bfloat16[{n}, {n}])" for n in (2, 3)]
    assert declined[0].source == f"{__file__}:{mm.__code__.co_firstlineno + 1}"
    assert step.compilations == 2


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        (torch.ones(2, dtype=torch.complex64), "view_as_real"),
        (torch.ones(2, dtype=torch.complex64).conj().imag, "resolve_conj"),
        (torch.eye(2).to_sparse(), "dense"),
        ({1, 2}, "hashable"),
        (object(), "returns tensors"),
    ],
)
def test_invalid_arguments_raise(argument, message):
    with pytest.raises(TypeError, match=message):
        compile_step(lambda x: x)(argument)


def test_writing_to_expanded_tensor_raises():
    with pytest.raises((ValueError, RuntimeError), match=r"expanded|more than one element"):
        compile_step(accumulate)(State(torch.ones(1).expand(3)), torch.ones(3))


def test_missing_compiler(monkeypatch):
    def find_no_compiler(search):
        raise exc.InvalidCxxCompiler

    monkeypatch.setattr(cpp_builder, "cpp_compiler_search", find_no_compiler)
    with pytest.raises(inductor_ext.CompilerNotFoundError, match=r"C\+\+ compiler"):
        compile_step(lambda x: x.sinh() * 12345)(torch.ones(3))


def add_scaled_matmul(out, left, right):
    out.add_(left @ right / left.shape[-1])


@pytest.mark.parametrize(("dynamic", "graph_count"), [(True, 2), ("batch", 3), (False, 5)])
def test_dynamic_sizes_share_a_graph(dynamic, graph_count):
    step = inductor_ext.compile_step(add_scaled_matmul, dynamic=dynamic)
    # The first call's sizes are equal by chance, and a size of 1 needs its own graph.
    for batch, m, k, n in [(4, 4, 4, 4), (9, 4, 4, 4), (2, 70, 30, 5), (3, 70, 30, 5), (1, 6, 7, 8)]:
        out, left, right = torch.ones(batch, m, n), torch.randn(batch, m, k), torch.randn(batch, k, n)
        step(out, left, right)
        torch.testing.assert_close(out, 1 + left @ right / k)
    assert step.compilations == graph_count


def test_failed_guard_compiles_another_dynamic_graph():
    step = inductor_ext.compile_step(lambda x, y: x + 1 if x.numel() > y.numel() else x - 1, dynamic=True)
    for size, expected in [(5, 1), (2, -1), (9, 1), (3, -1)]:
        assert step(torch.zeros(size), torch.zeros(3)).tolist() == [expected] * size
    assert step.compilations == 2
    report = step.explain_call(torch.zeros(7), torch.zeros(4))
    assert report is step.explain_call(torch.zeros(8), torch.zeros(2))
    assert report is not step.explain_call(torch.zeros(2), torch.zeros(8))


def test_threads_compile_concurrently():
    barrier, module_methods = threading.Barrier(2), (torch.nn.Module.__call__, torch.nn.Module.__getattr__)

    def multiply(a, b):
        time.sleep(0.2)  # the other thread starts to trace meanwhile
        return a @ b

    step = compile_step(multiply)

    def run(size):
        barrier.wait()
        return step(torch.ones(size, size), torch.ones(size, size))

    with ThreadPoolExecutor(2) as pool:
        assert_close(list(pool.map(run, (2, 3))), [torch.full((size, size), float(size)) for size in (2, 3)])
    assert (torch.nn.Module.__call__, torch.nn.Module.__getattr__) == module_methods
