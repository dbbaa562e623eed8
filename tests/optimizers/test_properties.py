"""Random shapes, dtypes, options, missing gradients and save points, against the float64 reference."""

import dataclasses
import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import optim
from optim._execution.strided_copies import plan_copies
from optim._state.blocks import partition_into_blocks
from tests.optimizers.harness import (
    EigendecomposedConfig,
    MuonConfig,
    RootInvConfig,
    SoapConfig,
    clone_params,
    compute_relative_error,
    draw_grads,
    make_params,
    save_and_load,
    step_with_grads,
    take_snapshot,
)
from tests.optimizers.reference import Reference

STEPS = 7
SIDES = st.sampled_from(["auto", "both", "left", "right", "smaller"])
DAMPINGS = st.sampled_from([2e-3, 0.1])
CONFIGS = st.one_of(
    st.builds(RootInvConfig, sides=SIDES, damping=DAMPINGS, exponent=st.sampled_from([0.5, 0.25, 0.3])),
    st.builds(
        RootInvConfig, sides=SIDES, factor_update=st.just("kl"), solver=st.sampled_from(["auto", "eigh"])
    ),
    st.builds(EigendecomposedConfig, sides=SIDES, damping=DAMPINGS),
    st.builds(SoapConfig, sides=SIDES, damping=DAMPINGS),
    st.builds(MuonConfig),
)
OPTIONS = st.fixed_dictionaries(
    {
        "betas": st.tuples(st.sampled_from([0.0, 0.9]), st.sampled_from([0.8, 0.999, 1.0])),
        "weight_decay": st.sampled_from([0.0, 0.2]),
        "max_preconditioner_dim": st.integers(3, 12),
        "precondition_frequency": st.integers(1, 4),
        "start_preconditioning_step": st.integers(1, 4),
        "grafting": st.sampled_from(["adam", "adagrad", "sgd", "rms", None]),
        "precondition": st.sampled_from([True, True, True, False]),
        **dict.fromkeys(("nesterov", "maximize", "decoupled_weight_decay"), st.booleans()),
    }
)
TOLERANCES = {
    torch.float64: 1e-7,
    torch.complex128: 1e-7,
    torch.float32: 2e-3,
    torch.complex64: 2e-3,
    torch.float16: 0.05,
    torch.bfloat16: 0.25,
}


@settings(max_examples=80, derandomize=True, deadline=None, database=None)
@given(
    shapes=st.lists(st.lists(st.integers(0, 7), max_size=3).map(tuple), min_size=1, max_size=4),
    dtype=st.sampled_from(list(TOLERANCES)),
    config=CONFIGS,
    options=OPTIONS,
    missing=st.sets(st.tuples(st.integers(0, STEPS - 1), st.integers(0, 3)), max_size=6),
    save_step=st.integers(0, STEPS - 1),
)
def test_a_resumed_run_follows_the_reference(shapes, dtype, config, options, missing, save_step):
    if dtype.to_real() != torch.float64:
        config = dataclasses.replace(config, **dict.fromkeys(config.dtypes(), torch.float32))
    is_bf16_muon = isinstance(config, MuonConfig) and dtype.to_real() != torch.float64

    def build(params):
        return optim.Shampoo(params, 0.05, eps=1e-2, preconditioner_config=config, compile=False, **options)

    params = make_params(shapes, dtype)
    runs = [build(params)]
    reference = Reference(params, runs[0].param_groups[0])
    for step in range(STEPS):
        if step == save_step:
            runs.append(build(clone_params(params)))
            runs[1].load_state_dict(save_and_load(runs[0].state_dict()))
        grads = [
            None if (step, index) in missing else grad for index, grad in enumerate(draw_grads(params, step))
        ]
        for optimizer in runs:
            step_with_grads(optimizer, grads)
        reference.step(grads)
    assert take_snapshot(runs[0]) == take_snapshot(runs[1])
    error = compute_relative_error(params, reference.weights, make_params(shapes, dtype))
    assert error < max(TOLERANCES[dtype], 0.1 * is_bf16_muon)


@pytest.mark.parametrize("seed", range(30))
def test_strided_copies_read_each_block_of_any_subset_and_layout(seed):
    draw = random.Random(seed)
    shape = draw.choice([(12, 12), (11, 17), (9, 4, 3), (20, 4)])
    tensor = torch.randn(2, *shape)[1] if len(shape) > 2 or seed % 2 else torch.randn(shape[::-1]).T
    blocks = draw.choice(partition_into_blocks(tensor, 0, 4)).blocks
    blocks = [block for block in blocks if seed % 3 == 0 or draw.random() < 0.7] or blocks
    copies = list(plan_copies(blocks))
    assert torch.equal(
        torch.cat([copy.view_blocks(tensor).flatten(0, 1) for copy in copies]),
        torch.stack([tensor.flatten(1)[block.rect.slices] for block in blocks]),
    )
    assert seed % 3 or len(copies) == 1


@pytest.mark.parametrize(
    ("shape", "row_sizes"), [((5, 1000, 8), (1000,)), ((1, 200, 6), (70, 60, 70)), ((1, 9, 40), (5, 4))]
)
def test_strided_copies_read_the_unevenly_spaced_blocks_of_thin_matrices(shape, row_sizes):
    tensor = torch.randn(shape)
    grids = partition_into_blocks(tensor, 0, 1024, 1, row_sizes, limit_aspect_ratio=True)
    for block_shape in {grid.block_shape for grid in grids}:
        blocks = [block for grid in grids if grid.block_shape == block_shape for block in grid.blocks]
        matrix, copies = tensor.flatten(0, 1), list(plan_copies(blocks))
        assert torch.equal(
            torch.cat([copy.view_blocks(matrix).flatten(0, 1) for copy in copies]),
            torch.stack([matrix[block.rect.slices] for block in blocks]),
        )
        assert len(copies) <= len(row_sizes) * len(tensor)
