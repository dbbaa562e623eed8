"""CUDA's choice of precision, with fake tensors everywhere and with real ones where there is a GPU."""

import functools
import operator
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import optim
from examples.training import COMPACT
from optim._algorithm import precision
from optim._algorithm.update import step_shampoo
from optim._execution.packing import compute_chunk_spans
from optim._state.bucket import BucketKey
from tests.gpu import needs_gpu
from tests.optimizers.harness import (
    KLConfig,
    MuonConfig,
    RootInvConfig,
    SoapConfig,
    clone_params,
    compute_reference_error,
    compute_relative_error,
    draw_grads,
    get_params,
    make_params,
    run_steps,
    step_with_grads,
)

CUDA = torch.device("cuda", 0)


def create_fake_step_arguments(config, shape):
    """The arguments of `step_shampoo` between `run` and `is_refresh_step`, as on an H100."""
    optimizer = optim.Shampoo(make_params(), preconditioner_config=config)
    with mock.patch.object(torch.cuda, "get_device_capability", lambda _: (9, 0)):
        layout = optimizer._create_layout(optimizer.param_groups[0], 0)
        update_config = layout.get_update_config(BucketKey(shape[1:], True, torch.float32, CUDA))
    with FakeTensorMode():
        empty = functools.partial(torch.empty, device=CUDA)
        specs = update_config.get_state_spec(shape[1:]).items()
        state = update_config.view_state(
            {name: empty(shape[0], *spec.shape, dtype=spec.dtype) for name, spec in specs}
        )
        has_grad = empty(shape[0], 1, 1, dtype=torch.bool)
        return update_config, state, empty(shape), empty(shape), has_grad, empty(6, dtype=torch.float64)


def get_matmul_dtypes_on_fake_cuda(config):
    """Each matmul's (operand, result) dtypes in a refresh step. Tracing fails on a host sync."""
    update_config, *arguments = create_fake_step_arguments(config, (3, 64, 48))
    with arguments[-1].fake_mode:
        graph = make_fx(lambda *args: step_shampoo(operator.call, update_config, *args, True))(
            *arguments
        ).graph
    assert not graph.find_nodes(op="call_function", target=torch.ops.aten._local_scalar_dense.default)
    matmuls = (node for node in graph.nodes if "bmm" in str(node.target))
    return {(node.args[1].meta["val"].dtype, node.meta["val"].dtype) for node in matmuls}


@pytest.mark.parametrize(
    ("damping", "gram", "solve"),
    [
        (2e-3, torch.bfloat16, torch.float16),
        (1e-4, torch.bfloat16, torch.float16),
        (1e-6, torch.float32, torch.float32),
    ],
)
def test_cuda_matmuls_take_the_fastest_type_that_the_damping_allows(damping, gram, solve):
    config = RootInvConfig(damping=damping, inv_factor_matrix_dtype=torch.bfloat16)
    assert get_matmul_dtypes_on_fake_cuda(config) == {
        (gram, torch.float32),
        (solve, solve),
        (torch.bfloat16, torch.bfloat16),
    }


@pytest.mark.parametrize(
    ("block_count", "size", "expected"), [(5, 768, [5]), (150, 768, [48, 48, 32, 22]), (19, 2048, [7, 6, 6])]
)
def test_cuda_chunks_start_aligned_where_they_hold_enough_blocks(block_count, size, expected):
    key, blocks = BucketKey((size, size), True, torch.float32, CUDA), list(range(block_count))
    spans = compute_chunk_spans(SimpleNamespace(key=key, blocks=blocks, max_block_numel=size * size))
    assert [len(blocks[span]) for span in spans] == expected
    assert [block for span in spans for block in blocks[span]] == blocks


@needs_gpu
@pytest.mark.parametrize("config", [RootInvConfig(), KLConfig(), COMPACT, SoapConfig(), MuonConfig()])
def test_compiled_steps_on_a_gpu(config):
    params = make_params([(72, 40), (72, 40), (130, 33), (9,), (9,)], device="cuda")
    options = {"max_preconditioner_dim": 72, "start_preconditioning_step": 3}
    assert compute_reference_error(optim.Shampoo(params, preconditioner_config=config, **options)) < 0.15


@needs_gpu
def test_adamw_on_a_gpu():
    torch.testing.assert_close(
        *(
            run_steps(optimizer_type(make_params(device="cuda")), 5)
            for optimizer_type in (optim.AdamW, torch.optim.AdamW)
        )
    )


@needs_gpu
def test_a_bad_gradient_on_a_gpu_is_skipped_without_a_sync():
    optimizer = optim.Shampoo(make_params(device="cuda"))
    params = run_steps(optimizer, 2)
    before, grads = params[0].detach().clone(), draw_grads(params, 2)
    grads[0][0, 0] = torch.nan
    with pytest.warns(optim.NumericalWarning, match="Skipped"):
        for _ in range(10):
            torch.cuda.synchronize()
            torch.cuda.set_sync_debug_mode("error")
            try:
                step_with_grads(optimizer, grads)
            finally:
                torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(params[0], before)


@needs_gpu
def test_state_follows_a_move_to_the_gpu():
    optimizer = optim.Shampoo(make_params(), compile=False)
    for param in run_steps(optimizer, 2):
        param.grad, param.data = None, param.data.cuda()
    expected = run_steps(optim.Shampoo(make_params(), compile=False), 4)
    torch.testing.assert_close(run_steps(optimizer, [2, 3]), expected, rtol=0, atol=1e-3, check_device=False)


@needs_gpu
def test_only_capturable_adamw_can_be_captured():
    pair = [
        optimizer_type(make_params(device="cuda"), capturable=True)
        for optimizer_type in (optim.AdamW, torch.optim.AdamW)
    ]
    shampoo = optim.Shampoo(make_params(device="cuda"), compile=False)
    run_steps(shampoo, 1)
    for optimizer in pair:
        run_steps(optimizer, 1)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            optimizer.step()
            with pytest.raises(RuntimeError, match="cannot be captured"):
                shampoo.step()
        for _ in range(3):
            graph.replay()
    torch.testing.assert_close(*map(get_params, pair))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_device_without_bf16_resumes_with_fp16_roots_and_compiles_no_bf16(dtype):
    source = optim.Shampoo(make_params(dtype=dtype), compile=False)
    starts = clone_params(run_steps(source, 2))
    with (
        mock.patch.object(precision, "can_compile_bf16", lambda _: False),
        mock.patch(
            "optim._execution.compiler._get_shared_step", side_effect=lambda function, _: function
        ) as get_step,
    ):
        target = optim.Shampoo(clone_params(starts))
        target.load_state_dict(source.state_dict())
        assert target.state_dict()["state"][0]["left_root"].dtype == torch.float16
        actual = run_steps(target, range(2, 12))
    assert get_step.called == (dtype == torch.float32)
    assert compute_relative_error(actual, run_steps(source, range(2, 12)), starts) < 0.1
