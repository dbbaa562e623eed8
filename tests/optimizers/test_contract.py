"""The contract of every optimizer. All tests run eagerly, and those with the default graphs compiled too."""

import copy
import functools
import pickle
import random
from unittest import mock

import pytest
import torch
from torch.optim import lr_scheduler

import optim
from optim._algorithm import precision
from tests.optimizers.harness import (
    SHAPES,
    EigendecomposedConfig,
    MuonConfig,
    SoapConfig,
    clone_params,
    compute_relative_error,
    count_compilations,
    draw_grads,
    get_params,
    make_params,
    run_steps,
    save_and_load,
    step_with_grads,
    take_snapshot,
)

CLASSES = [optim.AdamW, optim.Shampoo, optim.KLShampoo, optim.SOAP, optim.Muon]


@pytest.fixture(params=CLASSES)
def eager(request):
    return functools.partial(request.param, lr=0.01, compile=False)


def get_compiled_marks(optimizer_type):
    return [] if optimizer_type in (optim.AdamW, optim.Shampoo) else [pytest.mark.slow]


@pytest.fixture(
    params=[
        *((each, False) for each in CLASSES),
        *(pytest.param((each, True), marks=get_compiled_marks(each)) for each in CLASSES),
    ],
    ids=lambda pair: f"{pair[0].__name__}-{'compiled' if pair[1] else 'eager'}",
)
def build(request):
    optimizer_type, compile = request.param
    return functools.partial(optimizer_type, lr=0.01, compile=compile)


@pytest.fixture(params=[pytest.param(each, marks=get_compiled_marks(each)) for each in CLASSES])
def compiled(request):
    return functools.partial(request.param, lr=0.01)


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def assert_similar(actual, expected, starts):
    assert compute_relative_error(actual, expected, starts) < 0.02


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("save_step", [0, 1, 9, 10])
def test_resuming_is_bit_exact(build, dtype, save_step):
    first = build(make_params(dtype=dtype))
    second = build(clone_params(run_steps(first, save_step)), lr=0.5)
    second.load_state_dict(save_and_load(first.state_dict()))
    for optimizer in (first, second):
        run_steps(optimizer, range(save_step, 13))
    assert take_snapshot(first) == take_snapshot(second)


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda optimizer: pickle.loads(pickle.dumps(optimizer))]
)
def test_a_copy_continues_independently(build, duplicate):
    original = build(make_params())
    run_steps(original, 3)
    duplicate_optimizer = duplicate(original)
    for optimizer in (original, duplicate_optimizer):
        run_steps(optimizer, range(3, 12))
    assert take_snapshot(original) == take_snapshot(duplicate_optimizer)


def test_pickle_does_not_repeat_buckets(eager):
    optimizer = eager(make_params([(32, 32)] * 40))
    run_steps(optimizer, 1)
    assert len(pickle.dumps(optimizer)) < 3 * optimizer.explain().state_bytes


def test_a_loaded_checkpoint_is_not_aliased(eager):
    source = eager(make_params())
    target = eager(clone_params(run_steps(source, 2)))
    target.load_state_dict(source.state_dict())
    before = take_snapshot(source)
    run_steps(target, 2)
    assert take_snapshot(source) == before


def test_one_parameters_state_does_not_depend_on_its_bucket(eager):
    alone, stacked = eager(make_params(SHAPES[:1])), eager(make_params())
    run_steps(alone, 11), run_steps(stacked, 11)
    torch.testing.assert_close(alone.state_dict()["state"][0], stacked.state_dict()["state"][0])


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda saved: saved["state"][1].pop("step"), r"parameter 1 of group 0 \(12, 7\).*no tensor 'step'"),
        (lambda saved: saved["state"].update({1: saved["state"][2]}), r"parameter 1 of group 0.*has shape"),
        (lambda saved: saved["param_groups"][0]["params"].pop(), "3 parameters in the checkpoint and 4"),
        (lambda saved: saved["param_groups"].append({}), "2 parameter groups"),
        (lambda saved: saved["param_groups"][0].update(lr=-1.0), "lr must be"),
        (lambda saved: saved.pop("state"), "not an optimizer checkpoint"),
        (
            lambda saved: saved.update(torch.optim.SGD(make_params()).state_dict()),
            "format version|not AdamW's",
        ),
    ],
)
def test_a_checkpoint_that_does_not_match_changes_nothing(eager, corrupt, message):
    source, target = eager(make_params(), lr=0.5), eager(make_params())
    run_steps(source, 1), run_steps(target, 2)
    saved, before = save_and_load(source.state_dict()), take_snapshot(target)
    corrupt(saved)
    with pytest.raises(ValueError, match=message):
        target.load_state_dict(saved)
    assert take_snapshot(target) == before
    assert target.param_groups[0]["lr"] == 0.01


@pytest.mark.parametrize("prefixes", [("", ""), ("_orig_mod.", ""), ("", "module._orig_mod.")])
def test_reordered_named_parameters_raise(eager, prefixes):
    def build_named(prefix, names):
        return eager([(prefix + name, param) for name, param in zip(names, make_params(), strict=True)])

    source = build_named(prefixes[0], "abcd")
    run_steps(source, 1)
    build_named(prefixes[1], "abcd").load_state_dict(source.state_dict())
    with pytest.raises(ValueError, match=f"a' at the index of parameter '{prefixes[1]}b'"):
        build_named(prefixes[1], "bacd").load_state_dict(source.state_dict())


def test_checkpoint_hooks_see_the_whole_checkpoint(eager):
    optimizer, seen = eager(make_params()), []
    run_steps(optimizer, 1)
    optimizer.register_state_dict_post_hook(lambda _, saved: {"wrapped": save_and_load(saved)})
    optimizer.register_load_state_dict_pre_hook(lambda _, saved: saved["wrapped"])
    optimizer.register_load_state_dict_post_hook(lambda loaded: seen.append(len(loaded.state)))
    optimizer.load_state_dict(optimizer.state_dict())
    assert seen == [4]


def test_a_parameter_without_gradient_stays_as_it_is(build):
    optimizer = build(make_params(), weight_decay=0.1)
    params = run_steps(optimizer, 2)
    before = copy.deepcopy((params[0], optimizer.state[params[0]])), params[1].detach().clone()
    step_with_grads(optimizer, [None, *draw_grads(params, 2)[1:]])
    assert_identical((params[0], optimizer.state[params[0]]), before[0])
    assert not torch.equal(params[1], before[1])


def test_frozen_parameters_get_no_state_until_they_are_unfrozen(eager):
    optimizer = eager(make_params())
    params = get_params(optimizer)
    params[1].requires_grad_(False)
    for step in range(3):
        step_with_grads(
            optimizer, [None if index == 1 else grad for index, grad in enumerate(draw_grads(params, step))]
        )
    assert sorted(optimizer.state_dict()["state"]) == [0, 2, 3]
    assert_identical(params[1], make_params()[1])
    params[1].requires_grad_()
    run_steps(optimizer, range(3, 12))
    assert_similar(params[:1], run_steps(eager(make_params()), 12)[:1], make_params()[:1])
    assert optimizer.state[params[1]]["step"].item() == 9


def test_a_tied_parameter_is_updated_once(eager):
    (param,), (expected,) = make_params(SHAPES[:1]), run_steps(eager(make_params(SHAPES[:1])), 3)
    with pytest.warns(UserWarning, match="duplicate"):
        optimizer = eager([param, param])
    for step in range(3):
        step_with_grads(optimizer, draw_grads([param], step) * 2)
    assert_identical(param, expected)
    optimizer.load_state_dict(save_and_load(optimizer.state_dict()))


def test_parameters_that_share_memory_both_update_it(eager):
    first, second = make_params(SHAPES[:2])
    second.data = first.data
    starts, apart = make_params(SHAPES[:2]), run_steps(eager(make_params(SHAPES[:2]), weight_decay=0.0), 3)
    run_steps(eager([first, second], weight_decay=0.0), 3)
    torch.testing.assert_close(first, apart[0] + apart[1] - starts[1])


def test_add_param_group(build):
    optimizer, late = build(make_params()), make_params()
    run_steps(optimizer, 3)
    optimizer.add_param_group({"params": late, "lr": 0.02})
    for step in range(11):
        step_with_grads(optimizer, [None] * 4 + draw_grads(late, step))
    assert_identical(late, run_steps(build(make_params(), lr=0.02), 11))


def test_replaced_data_is_followed(build):
    optimizer = build(make_params())
    for param in run_steps(optimizer, 3):
        param.data = param.data.clone()
    assert_identical(run_steps(optimizer, range(3, 6)), run_steps(build(make_params()), 6))


@pytest.mark.parametrize("dtypes", [(torch.float32, torch.float64), (torch.float64, torch.float32)])
def test_state_follows_a_change_of_dtype(eager, dtypes):
    schedule = {} if eager.func is optim.Muon else {"start_preconditioning_step": 3}
    optimizer = eager([{"params": make_params(dtype=dtypes[0]), **schedule}])
    unmoved = copy.deepcopy(optimizer)
    for param in run_steps(optimizer, 3):
        param.grad = None
        param.data = param.data.to(dtypes[1])
    assert (
        compute_relative_error(run_steps(optimizer, range(3, 9)), run_steps(unmoved, 9), make_params()) < 0.02
    )


def test_a_changed_shape_raises(eager):
    optimizer = eager(make_params())
    params = run_steps(optimizer, 1)
    optimizer.zero_grad()
    params[1].data = torch.zeros(5, 5)
    with pytest.raises(ValueError, match=r"parameter 1 of group 0 \(5, 5\) does not match"):
        run_steps(optimizer, 1)


@pytest.mark.parametrize(
    "dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16, torch.complex64]
)
def test_every_shape_and_dtype_converges(eager, dtype):
    shapes = [(), (0,), (3, 0), (1,), (1, 1), (1, 13), (13, 1), (31, 17), (5, 3, 3, 3), (2, 3, 4)]
    params = make_params(shapes, dtype)
    optimizer = eager(params, lr=0.02, eps=1e-4)
    targets = draw_grads(params, 0)
    for _ in range(40):
        step_with_grads(
            optimizer, [(param - target).detach() for param, target in zip(params, targets, strict=True)]
        )
    for param, start, target in zip(params, make_params(shapes, dtype), targets, strict=True):
        assert (param - target).abs().float().norm() <= 0.9 * (start - target).abs().float().norm()


@pytest.mark.parametrize("side", [4, 1024])
def test_memory_format_does_not_matter(eager, side):
    shapes = [(6, 5, 3, 3), (6, 5, 3, 3), (7, 2, 2, 2), (9, 6)]
    plain, strided = make_params(shapes), make_params(shapes)
    for param in strided:
        param.data = (
            param.data.transpose(1, -1).contiguous().transpose(1, -1)
            if param.ndim == 4
            else param.data.mT.contiguous().mT
        )
    strides = [param.stride() for param in strided]
    optimizer = eager([{"params": strided, "max_preconditioner_dim": side}])
    for step in range(3):
        step_with_grads(
            optimizer,
            [torch.empty_like(p).copy_(g) for p, g in zip(strided, draw_grads(strided, step), strict=True)],
        )
    assert_identical(strided, run_steps(eager([{"params": plain, "max_preconditioner_dim": side}]), 3))
    assert [param.stride() for param in strided] == strides


def test_conjugated_and_higher_precision_gradients(eager):
    params = make_params(dtype=torch.complex64)
    step_with_grads(eager(params), [grad.conj().resolve_conj().conj() for grad in draw_grads(params, 0)])
    assert_identical(params, run_steps(eager(make_params(dtype=torch.complex64)), 1))
    params = make_params()
    params[0].grad_dtype = torch.float64
    step_with_grads(eager(params), [draw_grads(params, 0)[0].double(), *draw_grads(params, 0)[1:]])
    assert_identical(params, run_steps(eager(make_params()), 1))


def test_closure_and_hooks(build):
    params, calls = make_params(), []
    optimizer = build(params)
    optimizer.register_step_pre_hook(lambda *_: calls.append("pre"))
    optimizer.register_step_post_hook(lambda *_: calls.append("post"))

    def closure():
        calls.append("closure")
        sum(
            (param * grad).sum() for param, grad in zip(params, draw_grads(params, 0), strict=True)
        ).backward()
        return 7

    with torch.no_grad():
        assert optimizer.step(closure) == 7
    assert calls == ["pre", "closure", "post"]
    assert_identical(params, run_steps(build(make_params()), 1))


@pytest.mark.parametrize("lr", [0.01, torch.tensor(0.01)])
def test_one_cycle_changes_hyperparameters_and_betas_without_recompiling(compiled, lr):
    pair = [compiled(make_params(), lr=copy.copy(lr) + 0, compile=compile) for compile in (True, False)]
    for optimizer in pair:
        scheduler = lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=101)
        run_steps(optimizer, 1)
        before, betas = count_compilations(), set()
        for step in range(1, 101):
            scheduler.step()
            betas.add(optimizer.param_groups[0].get("betas") or optimizer.param_groups[0]["momentum"])
            run_steps(optimizer, [step])
        assert count_compilations() == before
        assert len(betas) > 50
    assert compute_relative_error(*map(get_params, pair), make_params()) < 0.1


def test_a_scheduled_lr_takes_effect(build):
    optimizer = build(make_params(), weight_decay=0.1)
    scheduler = lr_scheduler.LambdaLR(optimizer, lambda step: float(step == 0))
    after_first = clone_params(run_steps(optimizer, 1))
    scheduler.step()
    assert_identical(run_steps(optimizer, 2), after_first)


def test_intermittent_gradients_do_not_recompile(compiled):
    optimizer = compiled(make_params(SHAPES * 3))
    params = run_steps(optimizer, 1)
    before, draw = count_compilations(), random.Random(0)
    for step in range(20):
        step_with_grads(optimizer, [draw.choice([grad, None]) for grad in draw_grads(params, step)])
    assert count_compilations() == before


def test_forty_shapes_share_their_graphs(compiled):
    shapes = [(4 + index, 50 - index) for index in range(40)] * 2
    run_steps(compiled(make_params()), 1)
    before = count_compilations()
    assert_similar(
        run_steps(compiled(make_params(shapes)), 2),
        run_steps(compiled(make_params(shapes), compile=False), 2),
        make_params(shapes),
    )
    assert count_compilations() <= before + 1


def test_grad_scaler_and_accumulation(build):
    params = make_params()
    optimizer, scaler = build(params), torch.amp.GradScaler("cpu", init_scale=2.0**10)
    for step, factor in ((0, 0.5), (1, torch.inf), (1, 0.5)):
        optimizer.zero_grad()
        for _ in range(2):
            pairs = zip(params, draw_grads(params, step), strict=True)
            scaler.scale(sum((param * grad).sum() for param, grad in pairs) * factor).backward()
        scaler.step(optimizer)
        scaler.update()
    assert_identical(params, run_steps(build(make_params()), 2))


def test_autocast_does_not_reach_the_step(build):
    with torch.autocast("cpu", torch.float16):
        params = run_steps(build(make_params()), 3)
    assert_identical(params, run_steps(build(make_params()), 3))


def test_step_inside_a_compiled_function(build):
    params, graphs = make_params(), []
    optimizer = build(params)

    def backend(graph, _):
        graphs.append(graph)
        return graph

    @torch.compile(backend=backend)
    def train_step(grads):
        sum((param * grad).sum() for param, grad in zip(params, grads, strict=True)).backward()
        optimizer.step()
        optimizer.zero_grad()

    torch.compiler.reset()
    for step in range(12):
        train_step(draw_grads(params, step))
    assert_identical(params, run_steps(build(make_params()), 12))
    assert 1 <= len(graphs) <= 2


def test_the_step_keeps_gradients_and_global_state(build):
    def get_global_state():
        precision = torch.backends.mkldnn.matmul.fp32_precision, torch.backends.cuda.matmul.fp32_precision
        return torch.get_rng_state().tolist(), random.getstate(), precision, torch.is_grad_enabled()

    params = make_params(dtype=torch.bfloat16)
    optimizer, before = build(params), get_global_state()
    run_steps(optimizer, 1)
    assert get_global_state() == before
    assert_identical([param.grad for param in params], draw_grads(params, 0))


@pytest.mark.parametrize("shapes", [SHAPES, pytest.param(SHAPES[:1], marks=pytest.mark.slow), [(40, 40)] * 2])
def test_step_increments_version_counters(build, shapes):
    optimizer = build(make_params(shapes))
    param, *_ = run_steps(optimizer, 1)
    state = max(optimizer.state[param].values(), key=torch.numel)
    losses = param.square().sum(), (torch.ones((), requires_grad=True) * state).sum()
    run_steps(optimizer, 1)
    for stale in losses:
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            stale.backward()


def draw_rare_rows(step):
    rows = torch.multinomial(1 / torch.arange(1.0, 201), 4)
    return torch.zeros(200, 24).index_copy_(0, rows, torch.randn(4, 24))


GRADIENT_SEQUENCES = {
    "rare rows": draw_rare_rows,
    "batch of 1": lambda step: torch.randn(200, 1) * torch.randn(24),
    "spikes": lambda step: draw_rare_rows(step) * (1e6 if step % 10 in (0, 8) else 1),
    "zeros": lambda step: draw_rare_rows(step) * (step < 3 or step > 127),
}


@pytest.mark.parametrize("sequence", GRADIENT_SEQUENCES)
@pytest.mark.parametrize(
    ("optimizer_type", "options"),
    [
        *((optimizer_type, {}) for optimizer_type in CLASSES),
        (optim.SOAP, {"preconditioner_config": SoapConfig(solver="eigh")}),
        (optim.SOAP, {"start_preconditioning_step": 5}),
        (optim.Shampoo, {"preconditioner_config": EigendecomposedConfig()}),
        (optim.Shampoo, {"preconditioner_config": MuonConfig(), "grafting": None}),
    ],
)
@pytest.mark.parametrize("fast_dtypes", [(), (torch.bfloat16,)], ids=["float32", "bf16"])
def test_step_size_is_bounded(optimizer_type, options, sequence, fast_dtypes, monkeypatch):
    monkeypatch.setattr(precision, "get_fast_dtypes", lambda device: fast_dtypes)
    param = torch.zeros(200, 24, requires_grad=True)
    optimizer = optimizer_type([param], lr=1.0, weight_decay=0.0, compile=False, **options)
    for step in range(142 if sequence == "zeros" else 42):
        param.detach().zero_()
        step_with_grads(optimizer, [GRADIENT_SEQUENCES[sequence](step)])
        assert param.square().mean().sqrt() < 2 and param.abs().max() < 30, step


def test_step_raises_during_cuda_graph_capture(eager):
    optimizer = eager(make_params())
    run_steps(optimizer, 1)
    before = take_snapshot(optimizer)
    with (
        mock.patch.multiple(
            torch.cuda, is_initialized=lambda: True, is_current_stream_capturing=lambda: True
        ),
        pytest.raises(RuntimeError, match="captured in a CUDA graph"),
    ):
        run_steps(optimizer, 1)
    assert take_snapshot(optimizer) == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lr": -1.0}, "lr must be at least 0"),
        ({"lr": float("nan")}, "lr must be"),
        ({"lr": "0.1"}, "lr must be a number"),
        ({"lr": torch.ones(2)}, "one element"),
        ({"betas": (1.0, 0.9)}, r"betas\[0\] must be at least 0 and below 1"),
        ({"betas": (0.9, 1.5)}, r"betas\[1\]"),
        ({"betas": 0.9}, "pair"),
        ({"eps": -1e-8}, "eps must be"),
        ({"weight_decay": -0.1}, "weight_decay must be"),
        ({"compile": {"pad_matmull": True}}, "pad_matmull.*pad_matmul"),
        ({"compile": "yes"}, "compile must be"),
    ],
)
def test_bad_options_raise(eager, options, message):
    if eager.func is optim.Muon and "betas" in options:
        message = "'betas'"
    with pytest.raises((ValueError, TypeError), match=message):
        eager(make_params(), **options)
    optimizer = eager(make_params())
    with pytest.raises((ValueError, TypeError), match=message):
        optimizer.add_param_group({"params": make_params(), **options})
    assert len(optimizer.param_groups) == 1


@pytest.mark.parametrize("fault", ["sparse", "lr"])
def test_a_rejected_step_changes_nothing_in_any_group(eager, fault):
    optimizer = eager([{"params": make_params()}, {"params": make_params()}])
    params = run_steps(optimizer, 1)
    before, grads = take_snapshot(optimizer), draw_grads(params, 1)
    if fault == "sparse":
        grads[5] = grads[5].to_sparse()
    else:
        optimizer.param_groups[1]["lr"] = float("nan")
    with pytest.raises((RuntimeError, ValueError), match=r"sparse gradients.*parameter 1 of group 1|lr must"):
        step_with_grads(optimizer, grads)
    assert take_snapshot(optimizer) == before
