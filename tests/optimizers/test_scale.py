from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import optim
from optim._execution import packing
from optim._state.blocks import partition_into_blocks
from tests.optimizers.harness import (
    RootInvConfig,
    compute_reference_error,
    make_params,
    run_steps,
    step_with_grads,
)


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.matmul_count = self.max_allocated_numel = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.matmul_count += "mm" in func.__name__
        if isinstance(result, torch.Tensor) and not func._schema.returns[0].alias_info:
            self.max_allocated_numel = max(self.max_allocated_numel, result.numel())
        return result


def record_step(count):
    optimizer = optim.Shampoo(make_params([(8, 8)] * count), precondition_frequency=1, compile=False)
    run_steps(optimizer, 1)
    with Recorder() as recorder:
        optimizer.step()
    return recorder


def test_more_blocks_take_no_more_matmuls():
    assert 0 < record_step(2).matmul_count == record_step(200).matmul_count


def test_temporaries_do_not_grow_with_the_model(monkeypatch):
    monkeypatch.setattr(packing, "_CPU_CHUNK_NUMEL", 8 * 8 * 10)
    assert record_step(10).max_allocated_numel == record_step(100).max_allocated_numel


def test_chunks_do_not_change_the_result(monkeypatch):
    monkeypatch.setattr(packing, "_CPU_CHUNK_NUMEL", 100)
    params = make_params([(21, 11), (5, 4), (5, 4), (10, 2, 2), (200,), (3,), (3,)], torch.float64)
    optimizer = optim.Shampoo(params, max_preconditioner_dim=5, precondition_frequency=3, compile=False)

    def drop(step, grads):
        return [None if (step + index) % 3 == 0 else grad for index, grad in enumerate(grads)]

    assert compute_reference_error(optimizer, transform_grads=drop) < 1e-7


@pytest.mark.parametrize(
    "optimizer_type", [optim.AdamW, optim.Shampoo, pytest.param(optim.SOAP, marks=pytest.mark.slow)]
)
def test_a_gpt2_embedding_moves_only_the_rows_with_gradients(optimizer_type):
    embedding, grad = torch.zeros(50_257, 768, requires_grad=True), torch.zeros(50_257, 768)
    rows = [0, 1006, 50_256]
    grad[rows] = torch.randn(3, 768)
    # Small blocks keep this quick on processors without bf16.
    step_with_grads(
        optimizer_type([{"params": [embedding], "max_preconditioner_dim": 96}], compile=False), [grad]
    )
    assert embedding.any(1).nonzero().flatten().tolist() == rows
    assert ((embedding[rows] * grad[rows]).sum(1) < 0).all()


def test_blocks_are_few_and_near_equal():
    grids = partition_into_blocks(torch.empty(50_257, 768, device="meta"), 0, 1024)
    assert [(grid.block_shape, grid.shape) for grid in grids] == [
        ((1006, 768), (7, 1)),
        ((1005, 768), (43, 1)),
    ]


def test_a_huge_block_raises_at_construction():
    embedding = torch.empty(50_257, 768).requires_grad_()
    with pytest.raises(ValueError, match=r"size 50257, whose block would need 14\.4 GiB.*limit is 16384"):
        optim.Shampoo(
            [embedding], max_preconditioner_dim=10**6, preconditioner_config=RootInvConfig(sides="both")
        )
    optim.Shampoo([embedding], max_preconditioner_dim=10**6)


@pytest.mark.parametrize(
    "options",
    [
        {"max_preconditioner_dim": 0},
        {"precondition_frequency": 2.5},
        {"start_preconditioning_step": -1},
        {"grafting": "rmsprop"},
        {"nesterov": "yes"},
        {"preconditioner_config": RootInvConfig},
    ],
)
def test_a_bad_option_is_named(options):
    with pytest.raises((ValueError, TypeError), match=f"{next(iter(options))} must be"):
        optim.Shampoo(make_params(), **options)


@pytest.mark.slow
def test_large_blocks_on_a_cpu_use_row_panels():
    config = RootInvConfig(inv_factor_matrix_dtype=torch.float32)
    first, optimizer = (
        optim.Shampoo(make_params([(650, 640)] * 2), preconditioner_config=config) for _ in range(2)
    )
    run_steps(first, 1)  # Inductor cannot compile under the mock
    with mock.patch.object(torch, "addmm", wraps=torch.addmm) as addmm:
        assert compute_reference_error(optimizer, steps=2) < 1e-3
    assert addmm.call_count > 100
