"""`optim.Muon` against `torch.optim.Muon`, whose iterations are in bf16."""

import pytest
import torch

import optim
from tests.optimizers.harness import (
    clone_params,
    compute_relative_error,
    draw_grads,
    make_params,
    run_steps,
    save_and_load,
    step_with_grads,
)

SHAPES = [(24, 10), (10, 24), (1100, 6), (1, 5)]
BF16_TOLERANCE = 0.03


def assert_matches_torch(ours, theirs, steps=8, scale=1.0):
    starts = clone_params(theirs.param_groups[0]["params"])
    actual, expected = (run_steps(optimizer, steps, scale) for optimizer in (ours, theirs))
    assert compute_relative_error(actual, expected, starts) < BF16_TOLERANCE


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"lr": 0.02, "weight_decay": 5.0},
        {"lr": torch.tensor(0.02)},
        {"momentum": 0.5, "nesterov": False},
        {"ns_coefficients": (1.5, -0.5, 0.0), "ns_steps": 3},
        {"adjust_lr_fn": "original"},
        {"adjust_lr_fn": "match_rms_adamw"},
        pytest.param(
            {"adjust_lr_fn": "spectral_unclamped"},
            marks=pytest.mark.skipif(torch.__version__ < "2.16", reason="torch lacks this value"),
        ),
        {"eps": 1e4},
        {"eps": 1e4, "nesterov": False},
    ],
    ids=str,
)
def test_results_match_torch(options):
    ours = optim.Muon(make_params(SHAPES), **options, compile=False)
    assert_matches_torch(ours, torch.optim.Muon(make_params(SHAPES), **options))


def test_defaults_match_torch():
    expected = torch.optim.Muon(make_params(SHAPES)).defaults
    assert expected.items() <= optim.Muon(make_params(SHAPES)).defaults.items()


def test_compiled_step_matches_torch():
    shapes = [(12, 7)] * 2
    ours = optim.Muon(make_params(shapes))
    assert_matches_torch(ours, torch.optim.Muon(make_params(shapes)))
    assert list(ours.explain().reports) == ["step_without_factors of bucket 1"]


def test_one_cycle_schedules_the_momentum_as_in_torch():
    optimizers = optim.Muon(make_params(SHAPES), compile=False), torch.optim.Muon(make_params(SHAPES))
    for optimizer in optimizers:
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, total_steps=12, base_momentum=0.1)
        optimizer.register_step_post_hook(lambda *_, scheduler=scheduler: scheduler.step())
    assert_matches_torch(*optimizers)


def test_experts_convolutions_and_fused_weights_step_like_their_matrices():
    experts, convolution, fused = params = make_params([(3, 40, 32), (6, 4, 3, 3), (12, 5)])

    def split_matrices(experts, convolution, fused):
        return [*experts, convolution.flatten(1), *fused.split((8, 4))]

    starts = clone_params(split_matrices(*params))
    ours = optim.Muon(
        [{"params": [experts, convolution]}, {"params": [fused], "split_sizes": (8, 4)}], compile=False
    )
    theirs = torch.optim.Muon(expected := clone_params(starts))
    for step in range(4):
        step_with_grads(ours, grads := draw_grads(params, step))
        step_with_grads(theirs, split_matrices(*grads))
    assert compute_relative_error(split_matrices(*params), expected, starts) < BF16_TOLERANCE


@pytest.mark.parametrize(("group", "betas"), [({}, (0.7, 0.95)), ({"betas": (0.5, 0.6)}, (0.5, 0.6))])
def test_a_group_without_preconditioning_is_adamw(group, betas):
    ours = optim.Muon(
        [{"params": make_params(), "precondition": False, **group}], momentum=0.7, compile=False
    )
    theirs = torch.optim.AdamW(make_params(), 1e-3, betas, eps=1e-7, weight_decay=0.1)
    torch.testing.assert_close(run_steps(ours, 8), run_steps(theirs, 8))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_checkpoint_of_torch_resumes(dtype):
    theirs = torch.optim.Muon(make_params(SHAPES, dtype), 0.02, momentum=0.9)
    ours = optim.Muon(clone_params(run_steps(theirs, 5)), compile=False)
    ours.load_state_dict(save_and_load(theirs.state_dict()))
    assert_matches_torch(ours, theirs, range(5, 8))


def test_checkpoints_of_other_layouts_raise():
    source = torch.optim.Muon(make_params(SHAPES))
    run_steps(source, 1)
    with pytest.raises(ValueError, match=r"momentum_buffer must be.*\(24, 10\)"):
        optim.Muon(make_params(SHAPES[::-1])).load_state_dict(source.state_dict())
    with pytest.raises(ValueError, match="saved with precondition=True"):
        optim.Muon(make_params(SHAPES), precondition=False).load_state_dict(source.state_dict())
    with pytest.raises(ValueError, match="not Muon's"):
        optim.Muon(make_params()).load_state_dict(optim.Shampoo(make_params()).state_dict())
    with pytest.raises(ValueError, match="not Shampoo's"):
        optim.Shampoo(make_params()).load_state_dict(optim.Muon(make_params()).state_dict())
    with pytest.raises(ValueError, match="saved with max_preconditioner_dim=4"):
        saved = optim.Muon(make_params(), max_preconditioner_dim=4).state_dict()
        optim.Muon(make_params()).load_state_dict(saved)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"momentum": 1.0}, "momentum must be at least 0 and below 1"),
        ({"ns_steps": 100}, "ns_steps must be an integer of at least 1 and at most 99"),
        ({"ns_coefficients": (1.0, 2.0)}, "ns_coefficients must be a tuple of 3"),
        ({"adjust_lr_fn": "rms"}, "adjust_lr_fn must be one of"),
        ({"betas": (0.9, 0.9)}, "Use 'momentum'"),
        ({"newton_schulz_steps": 3}, "Use 'ns_steps'"),
        ({"maximize": True}, "Muon has no such option"),
    ],
)
def test_invalid_options_raise(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        optim.Muon([{"params": make_params(), **options}])
