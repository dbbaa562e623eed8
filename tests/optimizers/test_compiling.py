"""The optimizers as users of the plugin."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import inductor_ext
import optim
from optim._algorithm import precision
from tests.optimizers.harness import RootInvConfig, compute_relative_error, make_params, run_steps


def get_decisions(optimizer, pass_name):
    reports = optimizer.explain().reports.items()
    return [(title, d) for title, report in reports for d in report.decisions if d.pass_name == pass_name]


def create_with_state(optimizer_type, **options):
    """Takes no compiled step, so that `explain` is tested without generating code."""
    source, optimizer = (
        optimizer_type(make_params(), compile=compile, **options) for compile in (False, True)
    )
    run_steps(source, 1)
    optimizer.load_state_dict(source.state_dict())
    return optimizer


@pytest.mark.parametrize("optimizer_type", [optim.AdamW, optim.Shampoo])
def test_a_users_pass_acts_on_the_step(optimizer_type):
    expected = run_steps(optimizer_type(make_params(), 0.01, maximize=False, compile=False), 2)
    removed = []

    @inductor_ext.register_pass("remove_negations")
    def remove_negations(graph):
        for node in graph.find_nodes(op="call_function", target=torch.ops.aten.neg.default):
            node.replace_all_uses_with(node.args[0])
            removed.append(node)

    try:
        # The pass undoes `maximize`, so the values show that it acted.
        actual = run_steps(optimizer_type(make_params(), 0.01, maximize=True), 2)
    finally:
        inductor_ext.unregister_pass("remove_negations")
    assert removed
    assert compute_relative_error(actual, expected, make_params()) < 0.01


def test_explain_shows_buckets_bytes_and_whole_graphs():
    optimizer = optim.Shampoo(make_params())
    run_steps(optimizer, 1)
    explanation = optimizer.explain()
    assert list(explanation.reports) == [
        "update_factor_matrices of bucket 1",
        "update_preconditioner of bucket 1",
        "update_params of bucket 1",
        "step_without_factors of bucket 2",
    ]
    assert all(report.graphs["pad_matmul"] == 1 for report in explanation.reports.values())
    assert "2 blocks of 12 x 7, torch.float32 on cpu" in str(explanation)
    assert f"{explanation.state_bytes / 1000:.1f} kB of state" in str(explanation)
    assert "4 compiled graphs" in str(explanation) and "nothing to do" not in str(explanation)


def test_explain_shows_the_float8_cast_of_the_roots():
    config = RootInvConfig(inv_factor_matrix_dtype=torch.float8_e4m3fn, factor_matrix_dtype=torch.float16)
    optimizer = create_with_state(optim.Shampoo, preconditioner_config=config)
    (title, cast), *_ = get_decisions(optimizer, "float8_cast")
    assert "update_preconditioner" in title and cast.applied and "e4m3" in cast.reason


@pytest.mark.slow
def test_odd_blocks_are_padded_on_request(monkeypatch):
    monkeypatch.setattr(precision, "get_fast_dtypes", lambda device: (torch.bfloat16,))
    shapes = [(7, 7)] * 2
    optimizer = optim.Shampoo(make_params(shapes), compile={"pad_matmul": "always"})
    expected = run_steps(optim.Shampoo(make_params(shapes), compile=False), 3)
    assert compute_relative_error(run_steps(optimizer, 3), expected, make_params(shapes)) < 0.02
    padded = {
        title.split()[0] for title, decision in get_decisions(optimizer, "pad_matmul") if decision.applied
    }
    assert padded == {"update_factor_matrices", "update_preconditioner", "update_params"}


def test_explain_shows_soaps_solves():
    optimizer = create_with_state(optim.SOAP)
    titles, calls = zip(*get_decisions(optimizer, "batch_solves"), strict=True)
    assert all("update_preconditioner" in title for title in titles)
    assert [call.subject.partition("(")[0] for call in calls] == [
        "linalg_cholesky_ex",
        "linalg_solve_triangular",
    ] * 2


def test_without_a_compiler_the_error_names_compile_false(tmp_path):
    program = """
import torch, optim
param = torch.ones(3, requires_grad=True)
param.grad = torch.ones(3)
try:
    optim.AdamW([param]).step()
except RuntimeError as error:
    print(error, param.tolist())
optim.AdamW([param], compile=False).step()
"""
    environment = {**os.environ, "CXX": str(tmp_path / "none"), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    root = Path(__file__).parents[2]
    output = subprocess.check_output([sys.executable, "-c", program], env=environment, cwd=root, text=True)
    assert "compile=False" in output and "[1.0, 1.0, 1.0]" in output
