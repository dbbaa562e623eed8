"""The matmul solvers against eigh and QR in float64."""

from unittest import mock

import pytest
import torch

import optim
from examples.gpt import BATCH, GPT, Text
from examples.training import train
from optim._algorithm.matrix_functions import compute_root_coefficients
from tests.optimizers.harness import RootInvConfig, SoapConfig, make_params, step_with_grads


@pytest.fixture(scope="module")
def training_gradients():
    """Of every matrix of a small GPT, for its first 10 steps."""
    torch.manual_seed(0)
    model, recorded = GPT(width=48, depth=1), []
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    matrices = [param for param in model.parameters() if param.ndim == 2]
    optimizer.register_step_pre_hook(lambda *_: recorded.append([param.grad.clone() for param in matrices]))
    list(train(model, [optimizer], (Text.read(None, torch.device("cpu")).training,), BATCH // 8, 10, seed=0))
    return recorded


def get_unscaled(state, name):
    return state[name].double() * state[f"{name}_scale"]


@pytest.mark.parametrize("steps", [1, 10])
@pytest.mark.parametrize(
    ("config", "tolerance"),
    [
        (RootInvConfig(), 0.15),
        (RootInvConfig(exponent=0.25), 0.06),
        (RootInvConfig(inv_factor_matrix_dtype=torch.float32), 1e-4),
        (RootInvConfig(inv_factor_matrix_dtype=torch.float32, damping=1e-5, exponent=0.25), 2e-3),
        (
            RootInvConfig(
                inv_factor_matrix_dtype=torch.float64, factor_matrix_dtype=torch.float64, damping=1e-8
            ),
            1e-6,
        ),
    ],
)
def test_roots_agree_with_eigh_on_real_factors(training_gradients, config, tolerance, steps):
    params = [torch.zeros_like(grad, requires_grad=True) for grad in training_gradients[0]]
    options = {"max_preconditioner_dim": 256, "start_preconditioning_step": steps, "compile": False}
    optimizer = optim.Shampoo(params, betas=(0.9, 1.0), eps=0.0, preconditioner_config=config, **options)
    for grads in training_gradients[:steps]:
        step_with_grads(optimizer, grads)
    assert config.uses_matmul_solver
    for state in optimizer.state.values():
        for side in ("left", "right"):
            values, vectors = torch.linalg.eigh(get_unscaled(state, f"{side}_factor"))
            damped = values + config.damping * values.norm(dim=-1, keepdim=True)
            expected = vectors * damped.unsqueeze(-2) ** -config.exponent @ vectors.mT
            assert (get_unscaled(state, f"{side}_root") - expected).norm() < tolerance * expected.norm()


@pytest.mark.parametrize("size", [2, 4, 13, 64])
def test_no_rank_one_factor_fails_with_the_default_damping(size):
    params = make_params([(size, 2)] * 300)
    optimizer = optim.Shampoo(params, preconditioner_config=RootInvConfig(sides="both"), compile=False)
    step_with_grads(
        optimizer, [torch.randn(size, 1) * torch.randn(size, 1).exp() * torch.randn(2) for _ in params]
    )
    assert all(state["left_ready"] and state["right_ready"] for state in optimizer.state.values())


@pytest.mark.parametrize("degree", range(1, 9))
@pytest.mark.parametrize("low", [0.5, 1e-3, 1e-9])
def test_root_coefficients_take_every_eigenvalue_to_one(degree, low):
    values = torch.logspace(0, 1, 2000, base=low, dtype=torch.float64)
    for a, b in compute_root_coefficients(degree, low, 1e-6):
        values = values * (a - b * values) ** degree
    assert (values - 1).abs().max() <= 1e-6


@pytest.mark.parametrize("rank", [0, 1, 3, 40])
@pytest.mark.parametrize("damping", [2e-3, 1e-9])
def test_the_soap_basis_stays_orthonormal(rank, damping):
    (param,) = make_params([(40, 50)])
    config = SoapConfig(factor_matrix_eigenvectors_dtype=torch.float32, damping=damping)
    optimizer = optim.SOAP([param], precondition_frequency=1, preconditioner_config=config, compile=False)
    grad = torch.randn(40, rank) @ torch.randn(rank, 50)
    for _ in range(12):
        step_with_grads(optimizer, [grad])
        for side in ("left", "right"):
            basis = optimizer.state[param][f"{side}_eigenvectors"][0, 0]
            torch.testing.assert_close(basis.mT @ basis, torch.eye(len(basis)), rtol=0, atol=1e-3)
    leading = basis[:, :rank]
    assert (grad - grad @ leading @ leading.mT).norm() <= 0.05 * grad.norm()


def test_a_default_root_takes_eleven_matmuls():
    optimizer = optim.Shampoo(make_params([(12, 7)]), compile=False)
    with mock.patch.object(torch, "baddbmm", wraps=torch.baddbmm) as baddbmm:
        step_with_grads(optimizer, [torch.randn(12, 7)])
    assert baddbmm.call_count == 2 * 11
