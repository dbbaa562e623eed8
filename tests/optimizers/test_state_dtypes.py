import pytest
import torch

import optim
from examples.training import COMPACT
from optim._algorithm.stochastic_rounding import round_stochastically
from tests.optimizers.harness import (
    EigendecomposedConfig,
    KLConfig,
    RootInvConfig,
    SoapConfig,
    compute_reference_error,
    make_params,
    run_steps,
    step_with_grads,
)

FIELDS = [
    (RootInvConfig, "momentum_dtype", "momentum"),
    (RootInvConfig, "grafting_dtype", "grafting"),
    (RootInvConfig, "factor_matrix_dtype", "left_factor"),
    (RootInvConfig, "inv_factor_matrix_dtype", "right_root"),
    (KLConfig, "momentum_dtype", "momentum"),
    (KLConfig, "factor_matrix_dtype", "left_factor"),
    (KLConfig, "inv_factor_matrix_dtype", "right_root"),
    (EigendecomposedConfig, "factor_matrix_dtype", "right_factor"),
    (EigendecomposedConfig, "factor_matrix_eigenvectors_dtype", "left_eigenvectors"),
    (EigendecomposedConfig, "factor_matrix_eigenvalues_dtype", "left_eigenvalues"),
    (SoapConfig, "factor_matrix_dtype", "left_factor"),
    (SoapConfig, "factor_matrix_eigenvectors_dtype", "right_eigenvectors"),
    (SoapConfig, "corrected_eigenvalues_dtype", "corrected_eigenvalues"),
]
FLOATS = [torch.float64, torch.float32, torch.bfloat16, torch.float16]
FLOAT8 = [torch.float8_e4m3fn, torch.float8_e5m2]
CASES = [
    (config, field, key, dtype)
    for config, field, key in FIELDS
    for dtype in FLOATS + (FLOAT8 if key.endswith(("root", "eigenvectors")) else [])
]


def get_state_dtypes(optimizer):
    return {name: tensor.dtype for name, tensor in optimizer.state_dict()["state"][0].items()}


@pytest.mark.parametrize("param_dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize(("config", "field", "key", "dtype"), CASES)
def test_each_dtype_field_works_on_its_own(config, field, key, dtype, param_dtype):
    # In a factor's null space SOAP scales rounding noise up to unit size, so start at full rank.
    schedule = {"start_preconditioning_step": 3, "precondition_frequency": 3}

    def build(**fields):
        params = make_params([(12, 10)], param_dtype)
        chosen = config(damping=0.01, **fields)
        return optim.Shampoo(params, 0.05, preconditioner_config=chosen, **schedule, compile=False)

    optimizer, default = build(**{field: dtype}), build()
    tolerance = 0.08 if config is SoapConfig else 0.06  # with bf16 matmuls, SOAP reaches 0.066
    # Tiny gradients, whose squares no 16-bit type holds unscaled.
    assert compute_reference_error(optimizer, scale=1e-5) < (0.3 if dtype in FLOAT8 else tolerance)
    run_steps(default, 1)
    stored, default_dtypes = get_state_dtypes(optimizer), get_state_dtypes(default)
    assert stored[key] == dtype
    changed = {
        name.removeprefix("left_").removeprefix("right_")
        for name in default_dtypes
        if default_dtypes[name] != stored[name]
    }
    assert changed <= {key.removeprefix("left_").removeprefix("right_")}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_low_precision_averages_do_not_stall(dtype):
    """With these betas an increment is below half of bf16's spacing."""
    low_precision = RootInvConfig(momentum_dtype=dtype, grafting_dtype=dtype, factor_matrix_dtype=dtype)
    states = []
    for config in (low_precision, RootInvConfig()):
        params = make_params([(16, 16)])
        optimizer = optim.Shampoo(
            params,
            0.0,
            (0.999, 0.999),
            preconditioner_config=config,
            start_preconditioning_step=9999,
            compile=False,
        )
        grad = torch.ones(16, 16)
        for step in range(900):
            grad[8:] = step < 600
            step_with_grads(optimizer, [grad])
        states.append(optimizer.state[params[0]])
    for name in ("momentum", "grafting", "left_factor"):
        actual, expected = (s[name][..., 8:, :].double().mean() * s[f"{name}_scale"] for s in states)
        torch.testing.assert_close(actual, expected, rtol=0.02, atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("value", [1.0001, -3.3, 1e-6, 3e-8, 60001.0])
def test_rounding_is_unbiased_and_picks_a_neighbour(dtype, value):
    rounded = round_stochastically(
        torch.full((1, 400, 400), value), dtype, torch.tensor(7), torch.tensor(1), "weights"
    )
    low, high = rounded.unique()
    assert low.item() < value < high.item()
    assert torch.nextafter(low, high) == high
    assert abs(rounded.double().mean() - value) < 0.005 * (high.double() - low.double())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_rounding_keeps_what_the_dtype_holds(dtype):
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype).view(1, 256, 256)
    values = values.masked_fill(values.abs() < 1e-35, 0)
    rounded = round_stochastically(values.float(), dtype, torch.tensor(7), torch.tensor(1), "weights")
    torch.testing.assert_close(rounded, values, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(("config", "limit"), [(RootInvConfig(), 20), (COMPACT, 12)])
def test_bytes_of_state_for_each_parameter(config, limit):
    params = make_params([(128, 128)] * 2)
    optimizer = optim.Shampoo(params, preconditioner_config=config, compile=False)
    run_steps(optimizer, 1)
    scalars_of_a_block = 100
    assert optimizer.explain().state_bytes <= sum(limit * p.numel() + scalars_of_a_block for p in params)
