"""Batches of matrices, fused weights and thin matrices."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import optim
from optim._state.bucket import BucketKey
from tests.optimizers.harness import (
    EigendecomposedConfig,
    MuonConfig,
    RootInvConfig,
    SoapConfig,
    clone_params,
    compute_reference_error,
    draw_grads,
    make_params,
    run_steps,
    step_with_grads,
)

CONFIGS = [
    RootInvConfig(),
    RootInvConfig(factor_update="kl"),
    EigendecomposedConfig(),
    SoapConfig(),
    MuonConfig(),
]


def assert_steps_like_parts(param, split, options, view_options):
    """`split` maps a tensor of the parameter's shape to the matrices that should be independent."""
    options = {"precondition_frequency": 2, "weight_decay": 0.1, "compile": False, **options}
    parts = clone_params(part.contiguous() for part in split(param))
    whole, separate = optim.Shampoo([param], **options, **view_options), optim.Shampoo(parts, **options)
    for step in range(5):
        (grad,) = draw_grads([param], step)
        step_with_grads(whole, [grad])
        step_with_grads(separate, [part.contiguous() for part in split(grad)])
    assert_close(list(split(param)), parts, rtol=0, atol=1e-12)


@pytest.mark.parametrize("config", CONFIGS, ids=lambda config: type(config).__name__[:12])
@pytest.mark.parametrize("max_size", [1024, 17])
@pytest.mark.parametrize("grafting", ["adam", None])
def test_experts_step_like_separate_matrices(config, max_size, grafting):
    options = {"preconditioner_config": config, "max_preconditioner_dim": max_size, "grafting": grafting}
    assert_steps_like_parts(*make_params([(3, 35, 32)], torch.float64), torch.unbind, options, {})


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize(("shape", "batch_dims"), [((2, 3, 7, 5), 2), ((3, 6, 2, 2), 1), ((4, 5), 1)])
def test_explicit_batch_dims(shape, batch_dims, is_transposed, dtype):
    (param,) = make_params([shape], dtype)
    if is_transposed:
        param.data = param.data.transpose(0, -1).contiguous().transpose(0, -1)
    options, view_options = {"max_preconditioner_dim": 4}, {"batch_dims": batch_dims}
    assert_steps_like_parts(param, lambda t: t.flatten(0, batch_dims - 1).unbind(), options, view_options)


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
@pytest.mark.parametrize("max_size", [1024, 4])
def test_split_sizes_give_each_part_its_own_blocks(max_size, dtype):
    def split(tensor):
        return [
            part for expert in tensor for rows in expert.split((7, 3, 3)) for part in rows.split((5, 4), 1)
        ]

    view_options = {"batch_dims": 1, "split_sizes": (7, 3, 3), "column_split_sizes": [5, 4]}
    assert_steps_like_parts(
        *make_params([(2, 13, 9)], dtype), split, {"max_preconditioner_dim": max_size}, view_options
    )


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        ((8, 48, 32), (8, 1, 48, 32)),
        ((1, 197, 192), (1, 1, 197, 192)),
        ((8, 48, 31), (1, 31, 8, 32)),
        ((64, 32, 3, 3), (1, 2, 64, 144)),
    ],
)
def test_auto_batch_dims_keeps_the_view_of_convolutions(shape, expected):
    optimizer = optim.Shampoo(make_params([shape]), compile=False)
    assert optimizer.state[run_steps(optimizer, 1)[0]]["momentum"].shape == expected


def test_options_can_differ_between_the_parameters_of_a_group():
    params = make_params([(6, 4), (2, 3, 4), (6,)])
    group = {"params": params, "split_sizes": [(4, 2), None, None], "batch_dims": ["auto", 1, "auto"]}
    optimizer = optim.Shampoo([group], compile=False)
    run_steps(optimizer, 1)
    first, second, _ = optimizer.state.values()
    assert (first["momentum"].shape, first["momentum_part1"].shape) == ((1, 1, 4, 4), (1, 1, 2, 4))
    assert second["momentum"].shape == (2, 1, 3, 4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_dims": -1}, "batch_dims.* must be an integer of at least 0"),
        ({"batch_dims": "all"}, "batch_dims"),
        ({"batch_dims": [0, 0]}, "2 entries, but its group has 1 parameters"),
        ({"split_sizes": (4, 4)}, r"sums to 8, but parameter 0 of group 0 \(6, 4\) has 6 rows"),
        ({"column_split_sizes": (3, 3)}, "has 4 columns"),
        ({"split_sizes": (6, 0)}, "each of split_sizes must be"),
        ({"split_sizes": 3}, "split_sizes must be a tuple"),
        ({"split_sizes": (3, 3), "format_version": 1}, "format_version=1 does not support split_sizes"),
    ],
)
def test_invalid_options_raise_at_construction(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        optim.Shampoo(make_params([(6, 4)]), **options)


@pytest.mark.parametrize("config_type", [RootInvConfig, SoapConfig])
@pytest.mark.parametrize(
    ("shape", "expected", "sides"),
    [
        ((16, 4), (1, 1, 16, 4), {"left", "right"}),
        ((51, 4), (3, 1, 13, 4), {"left", "right"}),
        ((8, 96), (1, 3, 8, 32), {"left", "right"}),
        ((3, 12), (1, 1, 3, 12), {"left", "right"}),
        ((13, 3), (1, 1, 13, 3), {"right"}),
        ((2, 30), (1, 1, 2, 30), {"left"}),
    ],
)
def test_auto_sides_divide_a_thin_matrix_or_drop_its_long_side(shape, expected, sides, config_type):
    optimizer = optim.Shampoo(
        make_params([shape], torch.float64), preconditioner_config=config_type(), compile=False
    )
    assert compute_reference_error(optimizer) < 1e-7
    (state,) = optimizer.state.values()
    assert state["momentum"].shape == expected
    assert {side for side in ("left", "right") if f"{side}_factor" in state} == sides


SIZES = st.one_of(st.integers(1, 8), st.integers(1, 64), st.integers(1, 300), st.integers(1, 60_000))


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(
    shape=st.lists(SIZES, min_size=1, max_size=5).filter(lambda shape: math.prod(shape) < 2**25),
    optimizer_type=st.sampled_from([optim.Shampoo, optim.KLShampoo, optim.SOAP]),
)
def test_default_state_and_work_are_proportional_to_the_parameter_count(shape, optimizer_type):
    shape[-1] *= math.ceil(4096 / math.prod(shape))
    param = torch.empty(shape, device="meta", requires_grad=True)
    optimizer = optimizer_type([param])
    assert optimizer.explain().state_bytes <= 40 * param.numel()
    layout = optimizer._create_layout(optimizer.param_groups[0], 0)
    grids = layout.partition_param(optimizer.param_groups[0], 0)
    assert sum(len(grid.blocks) * math.prod(grid.block_shape) for grid in grids) == param.numel()
    for grid in grids:
        # A square block takes 6.2 multiply-adds per element and row. KLShampoo refreshes more often.
        multiply_add_count = layout.count_multiply_adds(BucketKey.from_grid(grid, param))
        assert multiply_add_count <= (60 if optimizer_type is optim.KLShampoo else 40) * min(
            grid.block_shape
        ) * math.prod(grid.block_shape)
