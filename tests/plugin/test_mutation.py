"""Backward reads the values that forward read, whatever is overwritten or recompiled in between."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from tests.plugin.harness import Recorder, make_integer_tensor


@pytest.mark.parametrize("is_inside_graph", [True, False])
@pytest.mark.parametrize("repeat", [lambda a: a.repeat(6, 1, 1), lambda a: torch.stack([a.T] * 6).mT])
def test_repeated_matrix_is_independent_of_its_source(repeat, is_inside_graph):
    def whiten(factor, x):
        y = torch.linalg.solve_triangular(repeat(factor), x, upper=False)
        if is_inside_graph:
            factor.mul_(2)
        return y.sum()

    recorder, factor, x = Recorder(), torch.eye(12), torch.ones(6, 12, 2, requires_grad=True)
    loss = recorder.compile(whiten)(factor, x)
    if not is_inside_graph:
        factor.mul_(2)
    loss.backward()
    assert_close(x.grad, torch.ones_like(x))
    assert any(decision.reason.startswith("folded") for decision in recorder.report.rewrites)


@pytest.mark.parametrize(
    "options",
    [
        {"pad_matmul": "always"},
        *(
            {"float8": recipe, "float8_filter": "all"}
            for recipe in ("tensorwise", "rowwise", "rowwise_with_gw_hp")
        ),
    ],
)
@pytest.mark.parametrize("copy_weight", [lambda w: w.bfloat16(), lambda w: (w * 1).bfloat16().T])
def test_weight_updated_in_forward_keeps_the_input_gradient(copy_weight, options):
    def function(weight, x):
        y = F.linear(x, copy_weight(weight))
        with torch.no_grad():
            weight.mul_(2)
        return y.float().sum()

    recorder, weight = Recorder(**options), torch.nn.Parameter(torch.ones(21, 21))
    x = torch.ones(40, 21, dtype=torch.bfloat16, requires_grad=True)
    recorder.compile(function)(weight, x).backward()
    assert_close((x.grad, weight.data), (torch.full_like(x, 21), torch.full_like(weight, 2)))
    assert recorder.report.rewrites


@pytest.mark.parametrize("row_counts", [(16, 21), pytest.param((21, 16), marks=pytest.mark.slow)])
def test_padding_under_activation_checkpointing_with_a_recompile(row_counts):
    block = torch.nn.Sequential(torch.nn.Linear(13, 27), torch.nn.GELU(), torch.nn.Linear(27, 13)).bfloat16()
    exact = copy.deepcopy(block).double()
    compiled = torch.compile(block, backend="inductor_ext", options={"pad_matmul": "always"})
    batches = [make_integer_tensor(row_count, 13).requires_grad_() for row_count in row_counts]
    saved_shapes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved_shapes.append(t.shape) or t, lambda t: t):
        compiled(batches[0])
    assert any(32 in shape for shape in saved_shapes)
    sum(checkpoint(compiled, x, use_reentrant=False).float().square().sum() for x in batches).backward()
    sum(exact(x.double()).square().sum() for x in batches).backward()
    for actual, expected in zip(block.parameters(), exact.parameters(), strict=True):
        assert (actual.grad - expected.grad).norm() < 0.03 * expected.grad.norm()
