"""What is particular to KLShampoo. `test_methods` and `test_contract` cover the rest."""

import pytest
import torch

import optim
from tests.optimizers.harness import (
    KLConfig,
    RootInvConfig,
    SoapConfig,
    clone_params,
    compute_reference_error,
    make_params,
    run_steps,
    step_with_grads,
)


def test_defaults_follow_the_formulas():
    optimizer = optim.KLShampoo(make_params([(12, 7), (5, 9), (9,)], torch.float64), compile=False)
    assert compute_reference_error(optimizer, 25) < 1e-6


def test_compiled_step_follows_the_formulas():
    config = KLConfig(inv_factor_matrix_dtype=torch.float32)
    optimizer = optim.KLShampoo(make_params([(12, 7)] * 2), preconditioner_config=config)
    assert compute_reference_error(optimizer) < 0.01
    assert len(optimizer.explain().reports) == 3


def draw_kronecker_gradient(row_std, column_std):
    return row_std[:, None] * torch.randn(len(row_std), len(column_std)) * column_std


@pytest.mark.parametrize("scale", [1e-6, 1.0, 1e6])
@pytest.mark.parametrize("first_scale", [1e-3, 1.0])
def test_factors_estimate_the_covariance_within_30_steps_at_any_scale(scale, first_scale):
    row_std, column_std = torch.logspace(0, -0.7, 48) * scale, torch.logspace(0, -0.7, 32)
    param = torch.zeros(48, 32, requires_grad=True)
    optimizer = optim.KLShampoo([param], compile=False)
    for step in range(30):
        step_with_grads(
            optimizer, [draw_kronecker_gradient(row_std, column_std) * (1 if step else first_scale)]
        )
    state = optimizer.state[param]
    left, right = (
        (state[f"{side}_factor"] * state[f"{side}_factor_scale"])[0, 0].diag() / (1 - 0.9**30)
        for side in ("left", "right")
    )
    ratios = left.outer(right) / row_std.double().outer(column_std.double()).square()
    assert 0.6 < ratios.min() < ratios.max() < 1.6


def test_each_block_steps_by_an_rms_of_a_fifth_of_lr():
    optimizer = optim.KLShampoo(make_params([(16, 8)]), lr=0.5, max_preconditioner_dim=8, compile=False)
    (before,) = clone_params(run_steps(optimizer, 11))
    (after,) = run_steps(optimizer, [11])
    torch.testing.assert_close((after - before).view(2, -1).square().mean(1).sqrt(), torch.full((2,), 0.1))


@pytest.mark.parametrize("optimizer_type", [optim.KLShampoo, optim.Muon])
def test_a_parameter_stops_moving_once_its_gradients_are_zero(optimizer_type):
    optimizer = optimizer_type(make_params([(8, 8)]), lr=1.0, weight_decay=0.0, compile=False)
    run_steps(optimizer, 3, scale=1e-3)
    (before,) = clone_params(run_steps(optimizer, 500, scale=0.0))
    assert (run_steps(optimizer, 1, scale=0.0)[0] - before).abs().max() < 1e-3


def test_square_blocks_have_16_bytes_of_state_per_parameter():
    state_bytes = optim.KLShampoo(make_params([(128, 128)])).explain().state_bytes
    assert 0 <= state_bytes - 16 * 128**2 < 100


@pytest.mark.parametrize("config", [RootInvConfig(momentum_dtype=torch.bfloat16), SoapConfig()])
def test_a_config_without_kl_factors_raises(config):
    with pytest.raises(ValueError, match=r'factor_update="kl", such as KLShampooPreconditionerConfig'):
        optim.KLShampoo(make_params(), preconditioner_config=config)
