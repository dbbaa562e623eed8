import pytest
import torch

import inductor_ext
import optim
from tests.optimizers.harness import (
    SHAPES,
    clone_params,
    draw_grads,
    get_params,
    make_params,
    run_steps,
    save_and_load,
    step_with_grads,
)

CASES = {
    "plain": (torch.float32, {}),
    "float64": (torch.float64, {"betas": (0.8, 0.9), "eps": 1e-3, "weight_decay": 0.3}),
    "complex amsgrad": (torch.complex64, {"amsgrad": True, "betas": (0.9, 0.5)}),
    "maximize": (torch.float32, {"maximize": True}),
    "tensor lr": (torch.float32, {"lr": torch.tensor(0.02)}),
    "zero lr": (torch.float32, {"lr": 0.0}),
}


@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize("case", CASES)
def test_matches_torch(case, compile):
    dtype, options = CASES[case]
    ours = optim.AdamW(make_params(dtype=dtype), **{"lr": 0.02, **options}, compile=compile)
    torch_optimizer = torch.optim.AdamW(make_params(dtype=dtype), **{"lr": 0.02, **options})
    torch.testing.assert_close(run_steps(ours, 12), run_steps(torch_optimizer, 12))
    torch.testing.assert_close(ours.state_dict()["state"], torch_optimizer.state_dict()["state"])
    assert bool(ours.explain().reports) == compile


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_low_precision_parameters_match_fused_torch(dtype):
    ours = optim.AdamW(make_params(dtype=dtype), 0.02, eps=1e-4, compile=False)
    torch_optimizer = torch.optim.AdamW(make_params(dtype=dtype), 0.02, eps=1e-4, fused=True)
    torch.testing.assert_close(
        run_steps(ours, 5), run_steps(torch_optimizer, 5), rtol=0, atol=torch.finfo(dtype).eps / 2
    )


def test_each_parameter_counts_its_own_steps():
    pair = optim.AdamW(make_params(), 0.02), torch.optim.AdamW(make_params(), 0.02)
    for optimizer in pair:
        for step in range(8):
            grads = draw_grads(make_params(), step)
            step_with_grads(
                optimizer, [grad if step % (index + 1) == index else None for index, grad in enumerate(grads)]
            )
    torch.testing.assert_close(*(optimizer.param_groups[0]["params"] for optimizer in pair))


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
@pytest.mark.parametrize("order", [(optim.AdamW, torch.optim.AdamW), (torch.optim.AdamW, optim.AdamW)])
def test_each_loads_the_others_checkpoint(order, dtype):
    first = order[0](make_params([*SHAPES, (0, 3), ()], dtype), 0.02, amsgrad=True)
    second = order[1](clone_params(run_steps(first, 4)))
    second.load_state_dict(save_and_load(first.state_dict()))
    torch.testing.assert_close(run_steps(second, range(4, 8)), run_steps(first, range(4, 8)))


def test_fused_torch_resumes_a_channels_last_checkpoint():
    params = [torch.randn(4, 3, 2, 2).to(memory_format=torch.channels_last).requires_grad_()]
    ours = optim.AdamW(params, 0.02, fused=True, compile=False)
    torch_optimizer = torch.optim.AdamW(clone_params(run_steps(ours, 3)))
    torch_optimizer.load_state_dict(save_and_load(ours.state_dict()))
    for optimizer in (ours, torch_optimizer):
        step_with_grads(optimizer, [torch.empty_like(params[0]).copy_(draw_grads(params, 3)[0])])
    torch.testing.assert_close(params, torch_optimizer.param_groups[0]["params"])


def test_state_that_the_user_replaces_is_used():
    pair = optim.AdamW(make_params(), 0.02, compile=False), torch.optim.AdamW(make_params(), 0.02)
    for optimizer in pair:
        first, second, third, _ = run_steps(optimizer, 3)
        optimizer.state[first]["exp_avg"] = torch.ones_like(first)
        run_steps(optimizer, 2)
        del optimizer.state[second]
        run_steps(optimizer, 2)
        for value in optimizer.state[third].values():
            value.data = value.data * 2
    torch.testing.assert_close(*(run_steps(optimizer, 3) for optimizer in pair))


def test_differentiable_raises():
    with pytest.raises(ValueError, match="differentiable"):
        optim.AdamW(make_params(), differentiable=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
def test_large_tensors_take_torchs_kernel_and_give_its_results(dtype):
    options = {"amsgrad": True, "maximize": True, "lr": torch.tensor(0.01)}
    ours, stock = (
        optimizer_type(make_params([(300, 200)] * 2, dtype), **options)
        for optimizer_type in (optim.AdamW, torch.optim.AdamW)
    )
    for step in range(4):
        grads = draw_grads(get_params(ours), step)
        for optimizer in (ours, stock):
            step_with_grads(optimizer, [grads[0], None if step == 1 else grads[1]])
    torch.testing.assert_close(get_params(ours), get_params(stock))
    torch.testing.assert_close(ours.state_dict()["state"], stock.state_dict()["state"])
    assert not ours.explain().reports


def test_a_users_pass_sees_the_step_of_large_tensors():
    optimizer = optim.AdamW(make_params([(300, 200)]))
    run_steps(optimizer, 1)
    inductor_ext.register_pass("watch")(lambda graph: None)
    try:
        assert [report.graphs["watch"] for report in optimizer.explain().reports.values()] == [1]
    finally:
        inductor_ext.unregister_pass("watch")
