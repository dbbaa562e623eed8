"""Every method against the float64 reference, and limiting cases against torch.optim."""

import dataclasses

import pytest
import torch

import optim
from tests.optimizers.harness import (
    EigendecomposedConfig,
    KLConfig,
    MuonConfig,
    RootInvConfig,
    SoapConfig,
    compute_reference_error,
    compute_relative_error,
    make_params,
    run_steps,
)

SHAPES = [(6, 6), (7, 5), (3, 9), (17, 10), (4, 3, 2, 2), (1, 5), (5,), ()]
CONFIGS = [
    RootInvConfig(),
    RootInvConfig(solver="eigh", damping=0.0, exponent=0.25),
    RootInvConfig(exponent=0.25, damping=1e-6),
    RootInvConfig(exponent=1.0),
    RootInvConfig(exponent=1 / 3),
    RootInvConfig(exponent=0.4),
    RootInvConfig(pseudo_inverse=True, damping=0.0),
    KLConfig(),
    RootInvConfig(factor_update="kl", sides="left"),
    RootInvConfig(sides="right"),
    RootInvConfig(sides="smaller"),
    EigendecomposedConfig(),
    EigendecomposedConfig(pseudo_inverse=True, exponent=0.3),
    EigendecomposedConfig(factor_update="kl"),
    SoapConfig(),
    SoapConfig(sides="smaller"),
    MuonConfig(),
]
OPTIONS = [
    {"grafting": None},
    {"grafting": "sgd"},
    {"grafting": "adagrad"},
    {"grafting": "rms"},
    {"grafting": "rms", "start_preconditioning_step": 5},
    {"nesterov": True},
    {"weight_decay": 0.5},
    {"weight_decay": 0.5, "decoupled_weight_decay": False},
    {"maximize": True},
    {"betas": (0.0, 1.0)},
    {"start_preconditioning_step": 5},
    {"start_preconditioning_step": 5, "grafting": None},
    {"precondition": False},
]


def create_shampoo(params, config, **options):
    options = {"max_preconditioner_dim": 8, "precondition_frequency": 3, "compile": False, **options}
    return optim.Shampoo(params, 0.01, eps=1e-6, preconditioner_config=config, **options)


def describe_config(config):
    changed = (f"{k}={v}" for k, v in vars(config).items() if v != getattr(type(config), k))
    return " ".join((type(config).__name__.removesuffix("PreconditionerConfig"), *changed))


@pytest.mark.parametrize("grafting", ["adam", None])
@pytest.mark.parametrize("config", CONFIGS, ids=describe_config)
def test_config_follows_the_formulas(config, grafting):
    assert (
        compute_reference_error(create_shampoo(make_params(SHAPES, torch.float64), config, grafting=grafting))
        < 1e-7
    )


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize(
    "config", [RootInvConfig(), KLConfig(), SoapConfig(), MuonConfig()], ids=describe_config
)
def test_option_follows_the_formulas(config, options):
    assert (
        compute_reference_error(create_shampoo(make_params(SHAPES, torch.float64), config, **options)) < 1e-7
    )


def test_soap_with_eigh_follows_the_formulas():
    # A square block has full rank at once, so its eigenvectors are unique.
    optimizer = create_shampoo(
        make_params([(6, 6)], torch.float64), SoapConfig(solver="eigh", damping=0.0), grafting=None
    )
    assert compute_reference_error(optimizer) < 1e-7


@pytest.mark.parametrize(
    "config",
    [
        RootInvConfig(),
        SoapConfig(),
        *(
            pytest.param(config, marks=pytest.mark.slow)
            for config in (
                RootInvConfig(factor_update="kl", inv_factor_matrix_dtype=torch.float32),
                RootInvConfig(pseudo_inverse=True, inv_factor_matrix_dtype=torch.float32),
                RootInvConfig(inv_factor_matrix_dtype=torch.float8_e4m3fn, factor_matrix_dtype=torch.float16),
                EigendecomposedConfig(),
                MuonConfig(),
            )
        ),
    ],
    ids=describe_config,
)
def test_compiled_agrees_with_eager(config):
    compiled, eager = (
        optim.Shampoo(make_params(), preconditioner_config=config, compile=c) for c in (True, False)
    )
    exact = getattr(config, "inv_factor_matrix_dtype", None) == torch.float32
    assert compute_relative_error(run_steps(compiled, 12), run_steps(eager, 12), make_params()) < (
        1e-4 if exact else 0.02
    )
    assert all(report.graphs for report in compiled.explain().reports.values())


def test_groups_are_independent():
    groups = [
        {"preconditioner_config": SoapConfig(), "grafting": None, "lr": 0.02, "precondition_frequency": 2},
        {"preconditioner_config": MuonConfig(), "nesterov": True, "weight_decay": 0.1, "maximize": True},
        {"max_preconditioner_dim": 4, "start_preconditioning_step": 3, "betas": (0.5, 0.6), "eps": 1e-3},
    ]
    together = optim.Shampoo([{"params": make_params(), **group, "compile": False} for group in groups])
    apart = [optim.Shampoo(make_params(), **group, compile=False) for group in groups]
    for step in range(5):
        for group, single in zip(together.param_groups, apart, strict=True):
            for param, other_param in zip(group["params"], run_steps(single, [step]), strict=True):
                param.grad = other_param.grad
        together.step()
    for group, single in zip(together.param_groups, apart, strict=True):
        torch.testing.assert_close(group["params"], single.param_groups[0]["params"], rtol=0, atol=0)


@pytest.mark.parametrize(
    ("options", "torch_optimizer"),
    [
        ({"precondition": False, "eps": 1e-3}, lambda p: torch.optim.AdamW(p, 0.01, (0.8, 0.9), 1e-3, 0.1)),
        ({}, lambda p: torch.optim.AdamW(p, 0.01, (0.8, 0.9), weight_decay=0.1)),
        (
            {"decoupled_weight_decay": False},
            lambda p: torch.optim.Adam(p, 0.01, (0.8, 0.9), weight_decay=0.1),
        ),
        ({"grafting": "sgd", "betas": (0, 0.9)}, lambda p: torch.optim.SGD(p, 0.01, weight_decay=0.1)),
        (
            {"grafting": "adagrad", "betas": (0, 0.9), "decoupled_weight_decay": False},
            lambda p: torch.optim.Adagrad(p, 0.01, weight_decay=0.1, eps=1e-8),
        ),
    ],
)
def test_before_its_start_shampoo_is_the_grafted_method(options, torch_optimizer):
    ours = optim.Shampoo(
        make_params(), 0.01, weight_decay=0.1, start_preconditioning_step=99, compile=False, **options
    )
    torch.testing.assert_close(run_steps(ours, 8), run_steps(torch_optimizer(make_params()), 8))


def test_muon_config_matches_torch_muon():
    shapes = [(24, 10), (10, 24)]
    ours = optim.Shampoo(
        make_params(shapes),
        0.01,
        (0.95, 0.95),
        grafting=None,
        nesterov=True,
        preconditioner_config=MuonConfig(),
        compile=False,
    )
    theirs = torch.optim.Muon(make_params(shapes), 0.01, weight_decay=0.0)
    assert compute_relative_error(run_steps(ours, 8), run_steps(theirs, 8), make_params(shapes)) < 0.03


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda: EigendecomposedConfig(solver="matmul"), "no eigenpairs"),
        (lambda: RootInvConfig(solver="matmul", pseudo_inverse=True), "pseudo_inverse=True"),
        (lambda: RootInvConfig(solver="matmul", damping=0.0), "damping above 0"),
        (lambda: SoapConfig(solver="matmul", damping=0.0), "damping above 0"),
        (lambda: RootInvConfig(solver="matmul", exponent=0.4), "but got exponent=0.4"),
        (lambda: RootInvConfig(solver="newton"), "solver must be one of"),
        (lambda: RootInvConfig(exponent=0), "exponent must be above 0"),
        (lambda: RootInvConfig(damping=-1.0), "damping must be at least 0"),
        (lambda: RootInvConfig(factor_update="kl", exponent=0.25), "exponent must be 0.5"),
        (lambda: RootInvConfig(factor_matrix_dtype=torch.float8_e4m3fn), "Only roots and eigenvectors"),
        (lambda: SoapConfig(corrected_eigenvalues_dtype=torch.float8_e5m2), "Only roots and eigenvectors"),
        (lambda: RootInvConfig(inv_factor_matrix_dtype=torch.int8), "inv_factor_matrix_dtype must be one of"),
        (lambda: MuonConfig(newton_schulz_steps=0), "newton_schulz_steps"),
    ],
)
def test_a_config_that_cannot_work_raises_with_the_reason(build, reason):
    with pytest.raises(ValueError, match=reason):
        build()


def test_configs_are_frozen():
    with pytest.raises(dataclasses.FrozenInstanceError):
        RootInvConfig().damping = 1.0


@pytest.mark.parametrize("solver", ["matmul", "eigh"])
@pytest.mark.parametrize("shape", [(4, 4), (6, 4)])
def test_soap_is_adam_on_the_singular_values_when_they_cross(solver, shape):
    left, right = (torch.linalg.qr(torch.randn(size, 4, dtype=torch.float64)).Q for size in shape)
    weight = torch.zeros(shape, dtype=torch.float64, requires_grad=True)
    values = torch.zeros(4, dtype=torch.float64, requires_grad=True)
    soap = optim.SOAP([weight], 1.0, preconditioner_config=SoapConfig(solver=solver), compile=False)
    adam = torch.optim.Adam([values], 1.0, (0.8, 0.9))
    for step in range(140):
        weight.detach().zero_(), values.detach().zero_()
        values.grad = torch.tensor([8.0, 4, 2, 1] if step < 103 else [0.5, 4, 2, 16]).double()
        weight.grad = left * values.grad @ right.T
        soap.step(), adam.step()
        if step >= 100:
            assert ((left.T @ weight @ right).diag() - values).norm() < 0.01 * values.norm()


@pytest.mark.parametrize(
    ("key", "advice"),
    [
        ("damping", r"preconditioner_config=RootInvShampooPreconditionerConfig\(damping="),
        ("sides", r"preconditioner_config=.*\(sides="),
        ("newton_schulz_steps", "MuonPreconditionerConfig"),
        ("epsilon", "Use 'eps'"),
        ("fused", "constructor"),
    ],
)
def test_misplaced_group_options_raise(key, advice):
    with pytest.raises(ValueError, match=f"'{key}' is not an option.*{advice}"):
        optim.Shampoo([{"params": make_params(), key: 1}])
    optimizer = optim.Shampoo([{"params": make_params(), "name": "other keys are allowed"}])
    optimizer.param_groups[0][key] = 1
    with pytest.raises(ValueError, match=advice):
        run_steps(optimizer, 1)
