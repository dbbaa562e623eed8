"""Shampoo, KLShampoo and SOAP with extreme and non-finite values."""

import copy
import functools

import pytest
import torch

import optim
from optim._algorithm import preconditioners
from tests.optimizers.harness import (
    EigendecomposedConfig,
    RootInvConfig,
    SoapConfig,
    clone_params,
    compute_reference_error,
    draw_grads,
    get_params,
    make_params,
    run_steps,
    step_with_grads,
)


@pytest.fixture(params=[optim.Shampoo, optim.KLShampoo, optim.SOAP])
def eager(request):
    return functools.partial(request.param, compile=False)


@pytest.fixture(
    params=[
        (optim.Shampoo, False),
        (optim.KLShampoo, False),
        (optim.SOAP, False),
        (optim.Shampoo, True),
        pytest.param((optim.KLShampoo, True), marks=pytest.mark.slow),
        pytest.param((optim.SOAP, True), marks=pytest.mark.slow),
    ],
    ids=lambda pair: f"{pair[0].__name__}-{'compiled' if pair[1] else 'eager'}",
)
def build(request):
    optimizer_type, compile = request.param
    return functools.partial(optimizer_type, compile=compile)


def test_updates_too_small_for_bf16_accumulate(build):
    shapes = [(100, 100), (9999,)] * 2
    low_precision, high_precision = (
        [torch.ones(s, dtype=d, requires_grad=True) for s in shapes] for d in (torch.bfloat16, torch.float32)
    )
    grads = draw_grads(low_precision, 0)
    for optimizer in (build(low_precision, 3e-4), build(high_precision, 3e-4)):
        for _ in range(100):
            step_with_grads(
                optimizer, [grad.to(optimizer.param_groups[0]["params"][0].dtype) for grad in grads]
            )
    for param, exact in zip(low_precision, high_precision, strict=True):
        moved, expected = param.float() - 1, exact - 1
        assert ((moved * expected).sum() / expected.square().sum()).item() == pytest.approx(1, abs=0.03)


@pytest.mark.parametrize("bad_value", [torch.nan, torch.inf, -torch.inf, 1e25])
@pytest.mark.parametrize("bad_step", [0, 3, 9])
@pytest.mark.parametrize("block_size", [5, 1024])
def test_a_bad_gradient_counts_as_a_missing_one(build, bad_value, bad_step, block_size):
    corrupted, missing = (
        build(make_params(), weight_decay=0.1, max_preconditioner_dim=block_size) for _ in range(2)
    )
    for optimizer in (corrupted, missing):
        run_steps(optimizer, bad_step)
    grads = draw_grads(make_params(), bad_step)
    step_with_grads(missing, [None, grads[1], grads[2], None])
    grads[0][-1, -1] = grads[3][0] = bad_value
    with pytest.warns(optim.NumericalWarning, match=r"Skipped.*parameter 0 of.*parameter 3 of"):
        step_with_grads(corrupted, grads)
    for optimizer in (corrupted, missing):
        run_steps(optimizer, range(bad_step + 1, 12))
    torch.testing.assert_close(get_params(corrupted), get_params(missing), rtol=0, atol=0)
    # A first gradient that is missing makes a smaller bucket, whose matmuls torch 2.11 rounds differently.
    is_exact = bad_step > 0 or torch.__version__ >= "2.16"
    states = (optimizer.state_dict()["state"] for optimizer in (corrupted, missing))
    torch.testing.assert_close(*states, rtol=0 if is_exact else 1e-5, atol=0)


@pytest.mark.parametrize("scale", [1e-20, 1e-13, 1.0, 1e9, 1e15])
def test_gradient_scale_with_defaults(build, scale):
    params = [torch.zeros_like(param, requires_grad=True) for param in make_params()]
    # bf16 matmuls, and for SOAP a first basis whose null space rounding decides.
    assert compute_reference_error(build(params), scale=scale) < (0.2 if build.func is optim.SOAP else 0.15)


@pytest.mark.parametrize("scale", [1e-20, 1e-13, 1.0, 1e9, 1e15])
@pytest.mark.parametrize("grafting", ["adam", "sgd", "rms", None])
@pytest.mark.parametrize("eps", [0.0, 1e-12])
@pytest.mark.parametrize(
    "config",
    [
        RootInvConfig(inv_factor_matrix_dtype=torch.float32),
        RootInvConfig(inv_factor_matrix_dtype=torch.float32, factor_update="kl"),
        EigendecomposedConfig(factor_matrix_eigenvectors_dtype=torch.float32),
        SoapConfig(factor_matrix_eigenvectors_dtype=torch.float32),
    ],
)
def test_gradient_scale_in_float32(config, eps, grafting, scale):
    params = [torch.zeros_like(param, requires_grad=True) for param in make_params()]
    optimizer = optim.Shampoo(params, eps=eps, grafting=grafting, preconditioner_config=config, compile=False)
    assert compute_reference_error(optimizer, scale=scale) < 1e-3


def test_a_jump_in_gradient_scale(eager):
    def jump(step, grads):
        return [grad * (1e-15, 1e12, 1.0)[step // 4] for grad in grads]

    assert compute_reference_error(eager(make_params(dtype=torch.float64)), transform_grads=jump) < 1e-4


@pytest.mark.parametrize("eps", [0.0, 1e-12])
def test_zero_gradients_change_no_parameter_and_keep_state_valid(build, eps):
    optimizer = build(make_params(), eps=eps, grafting="rms" if build.func is optim.KLShampoo else None)
    torch.testing.assert_close(run_steps(optimizer, 11, scale=0.0), make_params(), rtol=0, atol=0)
    for param, start in zip(run_steps(optimizer, 12, scale=0.1), make_params(), strict=True):
        assert 0 < (param - start).abs().max() < 1


@pytest.mark.parametrize("optimizer_type", [optim.Shampoo, optim.KLShampoo, optim.SOAP, optim.Muon])
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16])
def test_a_first_gradient_of_zero_leaves_the_state_finite(optimizer_type, dtype):
    optimizer = optimizer_type(make_params(dtype=dtype), compile=False)
    run_steps(optimizer, 1, scale=0.0)
    assert all(value.isfinite().all() for entry in optimizer.state.values() for value in entry.values())


def test_zero_grads_keep_state_finite(eager):
    optimizer = eager(make_params(), betas=(0.1, 0.1), precondition_frequency=100)
    run_steps(optimizer, 1), run_steps(optimizer, 400, scale=0.0)
    assert all(param.isfinite().all() for param in run_steps(optimizer, 3))


@pytest.mark.parametrize(
    ("config", "solver", "stored"),
    [
        (RootInvConfig(), "compute_inverse_root", "left_root"),
        (SoapConfig(), "compute_cholesky_qr", "left_eigenvectors"),
    ],
)
def test_a_failed_refresh_keeps_the_old_result_and_is_tried_again(monkeypatch, config, solver, stored):
    optimizer = optim.Shampoo(
        make_params(), preconditioner_config=config, precondition_frequency=2, compile=False
    )
    state = optimizer.state[run_steps(optimizer, 3)[0]]
    old = state[stored].clone()
    solve = getattr(preconditioners, solver)
    with monkeypatch.context() as patch, pytest.warns(optim.NumericalWarning, match="failed its check"):
        # Finite but wrong: negative for a root, singular for a basis.
        corrupt = (
            torch.neg
            if solver == "compute_inverse_root"
            else lambda matrices: matrices[..., :1].expand_as(matrices)
        )
        patch.setattr(preconditioners, solver, lambda matrices, *rest: solve(corrupt(matrices), *rest))
        run_steps(optimizer, [3])
    assert torch.equal(state[stored], old)
    assert all(param.isfinite().all() for param in run_steps(optimizer, [4, 5]))
    assert not torch.equal(state[stored], old)


def test_an_indefinite_factor_warns_and_is_retried_with_more_damping():
    optimizer = optim.Shampoo(make_params(), precondition_frequency=1, betas=(0.9, 1.0))
    params = run_steps(optimizer, 1)
    state = optimizer.state[params[0]]
    state["left_factor"].copy_(torch.tensor([1.0] * 11 + [-0.05]).diag())
    old = state["left_root"].clone()
    with pytest.warns(optim.NumericalWarning, match=r"parameter 0 of group 0 \(12, 7\) failed"):
        run_steps(optimizer, 2, scale=0.0)
    assert torch.equal(state["left_root"], old)
    run_steps(optimizer, 1, scale=0.0)
    assert not torch.equal(state["left_root"], old)


def test_eigh_that_raises_warns_and_the_step_continues(monkeypatch):
    def fail(_):
        raise torch.linalg.LinAlgError("did not converge")

    optimizer = optim.Shampoo(make_params(), preconditioner_config=EigendecomposedConfig(), compile=False)
    grafted = copy.deepcopy(optimizer)
    grafted.param_groups[0]["start_preconditioning_step"] = 99
    monkeypatch.setattr(torch.linalg, "eigh", fail)
    with pytest.warns(optim.NumericalWarning, match="failed its check"):
        params = clone_params(run_steps(optimizer, 1))
    torch.testing.assert_close(params, run_steps(grafted, 1))


def test_reduced_float32_precision_does_not_reach_a_small_damping():
    config = RootInvConfig(damping=1e-6)
    previous = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("medium")
    try:
        optimizer = optim.Shampoo(make_params([(96, 40)]), preconditioner_config=config, compile=False)
        assert compute_reference_error(optimizer) < 0.05
    finally:
        torch.set_float32_matmul_precision(previous)
