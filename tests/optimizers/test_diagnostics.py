"""`explain()` and `get_metrics()`."""

import warnings

import pytest
import torch
from torch import nn

import optim
from tests.gpu import needs_gpu
from tests.optimizers.harness import (
    MuonConfig,
    clone_params,
    draw_grads,
    get_params,
    make_params,
    run_steps,
    step_with_grads,
)

DEVICES = ["cpu", pytest.param("cuda", marks=needs_gpu)]


def test_explain_works_before_the_first_step_and_predicts_the_state():
    model = nn.Sequential(*(nn.Linear(64, 8) for _ in range(3)), nn.Linear(8, 2).requires_grad_(False))
    optimizer = optim.Shampoo(optim.parameter_groups(model), compile=False)
    explanation = optimizer.explain()
    assert not optimizer.state and not explanation.buckets
    assert "  *.weight (8, 64): 2 x [8, 32] Shampoo; 17.3 kB each, 3 times" in explanation.params
    assert "1 frozen ones without state" in str(explanation) and "will create 52.3 kB" in str(explanation)
    for param in model[:3].parameters():
        param.grad = torch.ones_like(param)
    optimizer.step()
    assert optimizer.explain().state_bytes == explanation.state_bytes


@pytest.mark.parametrize(
    ("optimizer_type", "options"),
    [
        (optim.AdamW, {"amsgrad": True}),
        (optim.Shampoo, {}),
        (optim.Shampoo, {"start_preconditioning_step": 9, "grafting": "adagrad"}),
        (optim.Shampoo, {"precondition": False}),
        (optim.Shampoo, {"preconditioner_config": MuonConfig(), "grafting": None}),
        (optim.SOAP, {"grafting": "sgd"}),
        (optim.SOAP, {}),
        (optim.KLShampoo, {"nesterov": False}),
        (optim.Muon, {"nesterov": False, "adjust_lr_fn": "match_rms_adamw"}),
    ],
)
def test_update_rms_is_that_of_the_latest_step(optimizer_type, options):
    optimizer = optimizer_type(make_params(), 0.5, weight_decay=0.0, compile=False, **options)
    assert optimizer.get_metrics() == {
        "skipped_update_count": 0,
        "failed_refresh_count": 0,
        "update_rms": 0.0,
    }
    before = clone_params(run_steps(optimizer, 3))
    update = torch.cat(
        [(new - old).flatten() for new, old in zip(run_steps(optimizer, [3]), before, strict=True)]
    )
    expected = update.square().mean().sqrt().item() / 0.5
    assert optimizer.get_metrics()["update_rms"] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("device", DEVICES)
def test_a_parameter_that_stays_skipped_is_counted_and_warns_at_growing_intervals(device):
    optimizer = optim.Shampoo(make_params(device=device), max_preconditioner_dim=5, compile=False)
    grads = draw_grads(get_params(optimizer), 0)
    grads[1][0, 0] = torch.nan
    with warnings.catch_warnings(record=True, action="default") as caught:
        for _ in range(102):
            step_with_grads(optimizer, grads)
        assert optimizer.get_metrics()["skipped_update_count"] == 102
    messages = [str(warning.message) for warning in caught if warning.category is optim.NumericalWarning]
    assert len(messages) == 3 and all("parameter 1 of group 0" in message for message in messages)
    assert "at least 10 times" in messages[1] and "at least 100 times" in messages[2]


def test_failed_refreshes_are_counted():
    optimizer = optim.Shampoo(make_params(), precondition_frequency=1, betas=(0.9, 1.0), compile=False)
    state = optimizer.state[run_steps(optimizer, 1)[0]]
    state["left_factor"].copy_(torch.tensor([1.0] * 11 + [-0.05]).diag())
    with pytest.warns(optim.NumericalWarning):
        run_steps(optimizer, 2, scale=0.0)
    assert state["left_failures"] == 2
    metrics = optimizer.get_metrics()
    assert (metrics["failed_refresh_count"], metrics["skipped_update_count"]) == (2, 0)
