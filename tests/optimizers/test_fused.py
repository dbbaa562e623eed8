"""The fused step, on a GPU where there is one, and on the CPU under Triton's interpreter."""

import copy
import gc
from unittest import mock

import pytest
import torch

import optim
from examples.gpt import CONTEXT, GPT
from examples.training import train
from optim._execution import dispatch, fused, packing, triton_kernels
from optim._execution.compiler import Compiler
from optim._execution.workspace import Workspace
from tests.gpu import INTERPRETED, needs_gpu, needs_interpreter, run_interpreted
from tests.optimizers.harness import (
    EigendecomposedConfig,
    MuonConfig,
    RootInvConfig,
    SoapConfig,
    clone_params,
    compute_reference_error,
    compute_relative_error,
    draw_grads,
    make_params,
    run_steps,
    save_and_load,
    step_with_grads,
    take_snapshot,
)

# Whole and partitioned, aligned and not, of one tile and of two.
SHAPES = [(48, 48), (96, 48), (48, 3, 4, 4), (9,), (9,)]
UNEVEN = [(67, 35), (67, 35), (), (1, 5)]
EXACT = RootInvConfig(inv_factor_matrix_dtype=torch.float32)


@pytest.fixture
def kernel_device(monkeypatch):
    """Also checks that the kernels ran."""
    if INTERPRETED:
        monkeypatch.setattr(fused, "DEVICE_TYPES", ("cpu",))
        monkeypatch.setattr(Compiler, "run", lambda _, bucket, function, *args: function(*args))
    elif not torch.cuda.is_available():
        pytest.skip("needs a GPU, or the interpreter")
    kernel = triton_kernels.update_moments
    with mock.patch.object(kernel, "run", wraps=kernel.run) as launches:
        yield "cpu" if INTERPRETED else "cuda"
    assert launches.called


def create_fused(params, **options):
    defaults = {"max_preconditioner_dim": 48, "precondition_frequency": 2, "preconditioner_config": EXACT}
    return optim.Shampoo(params, **{"fused": True} | defaults | options)


def create_batched(params, **options):
    return create_fused(params, compile=False, fused=False, **options)


@needs_interpreter
def test_this_file_in_the_interpreter():
    run_interpreted(__file__)


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        ({}, 1e-3),
        ({"grafting": "sgd", "nesterov": True, "maximize": True, "weight_decay": 0.1}, 1e-3),
        ({"grafting": "adagrad", "betas": (0.5, 1.0), "nesterov": True}, 1e-3),
        ({"grafting": "rms"}, 1e-3),
        ({"precondition": False, "eps": 1e-8, "weight_decay": 0.1}, 1e-4),
        ({"preconditioner_config": RootInvConfig()}, 0.1),
        ({"preconditioner_config": EigendecomposedConfig(sides="right")}, 0.05),
        ({"preconditioner_config": SoapConfig(), "grafting": None, "eps": 1e-8}, 0.15),
        ({"preconditioner_config": MuonConfig(), "grafting": None}, 0.05),
    ],
)
def test_steps_follow_the_reference(kernel_device, options, tolerance):
    optimizer = create_fused(
        make_params(SHAPES, device=kernel_device), start_preconditioning_step=2, **options
    )
    assert compute_reference_error(optimizer, 5) < tolerance


@pytest.mark.parametrize("scale", [1e-20, 1.0, 1e15])
def test_uneven_blocks_in_several_chunks_at_any_scale(kernel_device, scale, monkeypatch):
    for name in ("_CPU_CHUNK_NUMEL", "_GPU_CHUNK_NUMEL"):
        monkeypatch.setattr(packing, name, 35 * 35)
    params = [torch.zeros(shape, device=kernel_device, requires_grad=True) for shape in UNEVEN]
    assert compute_reference_error(create_fused(params), 4, scale) < 1e-3


def test_tensors_may_have_any_address_and_strides(kernel_device):
    def misalign(tensor):
        return torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view_as(tensor)

    params = [
        *make_params(SHAPES, device=kernel_device),
        *make_params([(48, 24)], torch.complex64, kernel_device),
    ]
    starts, batched_params = clone_params(params), clone_params(params)
    params[0].data = misalign(params[0].data)
    params[1].data = params[1].data.T.contiguous().T
    params[2].data = params[2].data.to(memory_format=torch.channels_last)
    params[3].grad_dtype = None
    optimizer, batched = create_fused(params), create_batched(batched_params)
    for step in range(4):
        grads = draw_grads(batched_params, step)
        grads[3], grads[4] = grads[3].bfloat16().float(), grads[4][:1].expand(9)
        step_with_grads(batched, grads)
        grads[step % 2], grads[3] = misalign(grads[step % 2]), grads[3].bfloat16()
        step_with_grads(optimizer, grads)
    assert compute_relative_error(params, batched_params, starts) < 1e-3


@pytest.mark.parametrize("bad", [None, torch.nan, -torch.inf, 1e30])
def test_a_missing_or_bad_gradient_skips_its_whole_parameter(kernel_device, bad, recwarn):
    params = make_params(SHAPES, device=kernel_device)
    starts, batched_params = clone_params(params), clone_params(params)
    optimizer, batched = create_fused(params), create_batched(batched_params)
    for step in range(10):
        grads = draw_grads(params, step)
        corrupted = (1, 3) if step in (0, 2) else ()
        step_with_grads(batched, [None if index in corrupted else grad for index, grad in enumerate(grads)])
        for index in corrupted:
            grads[index].view(-1)[-1] = bad or 0
            grads[index] = grads[index] if bad else None
        before = params[1].detach().clone()
        step_with_grads(optimizer, grads)
        assert torch.equal(params[1], before) == bool(corrupted)
    assert compute_relative_error(params, batched_params, starts) < 1e-3
    assert any("parameter 1 " in str(warning.message) for warning in recwarn) == bool(bad)


def test_a_checkpoint_resumes_exactly_and_opens_without_the_kernels(kernel_device):
    optimizer = create_fused(make_params(SHAPES, device=kernel_device))
    starts = clone_params(run_steps(optimizer, 3))
    resumed, batched = create_fused(clone_params(starts)), create_batched(clone_params(starts))
    for other in (resumed, batched):
        other.load_state_dict(save_and_load(optimizer.state_dict()))
    params, _, batched_params = (run_steps(each, range(3, 6)) for each in (optimizer, resumed, batched))
    assert take_snapshot(resumed) == take_snapshot(optimizer)
    assert compute_relative_error(batched_params, params, starts) < 1e-3


def test_other_dtypes_in_the_group_use_the_batched_step(kernel_device):
    params = [
        *make_params([(48, 48), (48, 48)], device=kernel_device),
        *make_params([(9,), (9,)], torch.float64, kernel_device),
    ]
    optimizer = create_fused(params)
    assert compute_reference_error(optimizer, 3) < 1e-3
    float32_bucket, float64_bucket = optimizer.explain().buckets
    assert float32_bucket.endswith("; fused") and float64_bucket.endswith("but got torch.float64")


def test_a_copy_stays_fused_and_explains_its_graphs(kernel_device):
    optimizer = copy.deepcopy(create_fused(make_params([(48, 48), (48, 48)], device=kernel_device)))
    run_steps(optimizer, 1)
    assert "compute_direction of bucket 1" in optimizer.explain().reports


def test_experts_and_split_weights(kernel_device):
    params = make_params([(3, 20, 16), (20, 3)], device=kernel_device)
    starts, batched_params = clone_params(params), clone_params(params)
    view_options = {"batch_dims": [1, 0], "split_sizes": (12, 8)}
    optimizer, batched = create_fused(params, **view_options), create_batched(batched_params, **view_options)
    assert compute_relative_error(run_steps(optimizer, 3), run_steps(batched, 3), starts) < 1e-3
    assert optimizer.get_metrics() == pytest.approx(batched.get_metrics(), rel=1e-3)


def test_a_gpt_trains_to_the_loss_of_the_batched_step(kernel_device):
    # Each token determines the next one.
    text = (torch.arange(CONTEXT + 1) + torch.arange(4)[:, None]).remainder(16).to(kernel_device)
    losses = []
    for options in ({"fused": True}, {"fused": False, "compile": False}):
        torch.manual_seed(0)
        model = GPT(width=16, depth=1, heads=2).to(kernel_device)
        optimizer = optim.Shampoo(optim.parameter_groups(model), 0.05, precondition_frequency=4, **options)
        *_, last = train(model, [optimizer], (text,), 4, 12, 0)
        losses.append(last.loss.item())
        executors = [executor for index in range(3) for executor in optimizer._get_executors(index)]
        assert {isinstance(each, fused.FusedExecutor) for each in executors if each.buckets} == {
            options["fused"]
        }
    assert losses[0] == pytest.approx(losses[1], rel=0.02) and losses[0] < 3  # chance is 6.9


def test_a_fallback_is_logged_once_and_explained(caplog):
    dispatch._log_fallback_once.cache_clear()
    optimizer = optim.Shampoo(make_params(), fused=True, compile=False)
    run_steps(optimizer, 3)
    (message,) = caplog.messages
    assert message.startswith("fused=True falls back to the batched step: compile is not True")
    assert str(optimizer.explain()).count("not fused: compile is not True") == 2


def test_fused_takes_only_a_flag():
    with pytest.raises(ValueError, match="fused"):
        optim.SOAP(make_params(), fused="yes")


def test_each_kind_of_step_is_captured_once_and_its_replay_sees_new_hyperparameters_and_gradients(
    kernel_device,
):
    replays = []

    def capture(first, large, small):
        replays.append(mock.Mock(side_effect=lambda: [job() for job in (first, *large, *small)]))
        return replays[-1]

    params = make_params(SHAPES, device=kernel_device)
    starts, batched_params = clone_params(params), clone_params(params)
    optimizer, batched = create_fused(params), create_batched(batched_params)
    optimizer._workspace.get_graph_runner = lambda _: mock.Mock(capture=capture)
    for step in range(6):
        for each in (optimizer, batched):
            each.param_groups[0]["lr"] = 0.01 / (1 + step)
            run_steps(each, [step])
    assert [replay.call_count for replay in replays] == [3, 1]
    assert compute_relative_error(params, batched_params, starts) < 1e-3


def test_step_increments_version_counters(kernel_device):
    params = make_params([(9,), (9,)], device=kernel_device)
    loss = params[0].square().sum()
    run_steps(create_fused(params), 1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@needs_gpu
def test_replayed_steps_follow_the_hyperparameters_the_gradients_and_a_load():
    def run_trajectory():
        params = make_params([(72, 40), (72, 40), (136, 32), (136, 32), (9,), (9,)], device="cuda")
        optimizer, retained_grads = optim.Shampoo(params, precondition_frequency=3, fused=True), []
        for step in range(30):
            optimizer.param_groups[0]["lr"] = 0.01 / (1 + step)
            grads = draw_grads(params, step)
            if step % 7 == 6:
                grads[step % len(grads)] = None
            if step % 5 == 4:
                retained_grads.append(params[2].grad)  # so that the next one has another address
            if step == 15:
                optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
            step_with_grads(optimizer, grads)
        return take_snapshot(optimizer)

    graph = torch.cuda.CUDAGraph
    with mock.patch.object(graph, "replay", autospec=True, side_effect=graph.replay) as replays:
        replayed = run_trajectory()
    assert replays.call_count == 26
    with mock.patch.object(Workspace, "get_graph_runner", lambda *_: None):
        assert replayed == run_trajectory()


@needs_gpu
def test_steps_beside_a_model_in_cuda_graphs_and_after_another_optimizer_is_collected():
    def train_model(build):
        torch.manual_seed(0)
        model = torch.nn.Sequential(*(torch.nn.Linear(48, 48) for _ in range(2))).cuda()
        compiled = torch.compile(model, backend="inductor_ext", mode="reduce-overhead")
        starts, optimizer = clone_params(model.parameters()), build(model.parameters())
        for _ in range(8):
            optimizer.zero_grad()
            compiled(torch.randn(256, 48, device="cuda")).square().mean().backward()
            optimizer.step()
            run_steps(create_fused(make_params(SHAPES, device="cuda")), 1)
            gc.collect()
            torch.cuda.empty_cache()
        return list(model.parameters()), starts

    assert compute_relative_error(train_model(create_fused)[0], *train_model(create_batched)) < 1e-2
