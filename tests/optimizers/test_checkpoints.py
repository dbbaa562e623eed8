"""Shampoo's own format. `test_contract` has what holds for all optimizers."""

from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

import optim
from examples.training import COMPACT
from tests.optimizers.harness import (
    EigendecomposedConfig,
    MuonConfig,
    RootInvConfig,
    SoapConfig,
    clone_params,
    compute_relative_error,
    make_params,
    run_steps,
    save_and_load,
    take_snapshot,
)
from tests.optimizers.models import create_moe_model, set_grads

# Never write this file again: it stands for the checkpoints that users already have.
VERSION_1 = Path(__file__).with_name("checkpoint_v1.pt")
FLATTENED = StateDictOptions(flatten_optimizer_state_dict=True)


def create_optimizer_with_every_layout():
    configs = [RootInvConfig(), COMPACT, EigendecomposedConfig(), SoapConfig(), MuonConfig()]
    groups = [{"params": make_params([(7, 5), (3,)]), "preconditioner_config": config} for config in configs]
    groups.append({"params": make_params([(4, 3)], torch.bfloat16), "precondition": False})
    return optim.Shampoo(groups, 0.02, max_preconditioner_dim=4, precondition_frequency=3, compile=False)


def test_a_version_1_checkpoint_loads_completely_and_resumes():
    saved, optimizer = torch.load(VERSION_1, weights_only=True), create_optimizer_with_every_layout()
    params = run_steps(optimizer, 0)
    torch._foreach_copy_([param.data for param in params], saved["weights"])
    optimizer.load_state_dict(saved["optimizer"])
    loaded = optimizer.state_dict()
    torch.testing.assert_close(loaded["state"], saved["optimizer"]["state"], rtol=0, atol=0)
    assert loaded["param_groups"] == saved["optimizer"]["param_groups"]
    # Matmuls round differently on other processors.
    assert (
        compute_relative_error(run_steps(optimizer, range(4, 8)), saved["weights_after_8"], saved["weights"])
        < 0.1
    )


@pytest.mark.parametrize(
    "config", [COMPACT, SoapConfig(factor_matrix_eigenvectors_dtype=torch.float8_e4m3fn)]
)
@pytest.mark.parametrize("save_step", [1, 2, 3])
def test_resuming_low_precision_state_is_bit_exact(config, save_step):
    options = {"preconditioner_config": config, "precondition_frequency": 3, "max_preconditioner_dim": 5}
    first = optim.Shampoo(make_params(dtype=torch.bfloat16), **options, compile=False)
    second = optim.Shampoo(clone_params(run_steps(first, save_step)), **options, compile=False)
    second.load_state_dict(save_and_load(first.state_dict()))
    run_steps(first, range(save_step, 8)), run_steps(second, range(save_step, 8))
    assert take_snapshot(first) == take_snapshot(second)


@pytest.mark.parametrize(
    "options",
    [
        {"max_preconditioner_dim": 4},
        {"grafting": None},
        {"split_sizes": (6, 6)},
        {"precondition": False},
        {"preconditioner_config": SoapConfig()},
        {"preconditioner_config": RootInvConfig(inv_factor_matrix_dtype=torch.float32)},
    ],
)
def test_a_checkpoint_of_another_layout_raises(options):
    source, target = optim.Shampoo(make_params(), compile=False), optim.Shampoo(make_params(), **options)
    run_steps(source, 1)
    with pytest.raises(
        ValueError, match=r"parameter 0 of group 0 \(12, 7\) does not match: it was saved with"
    ):
        target.load_state_dict(source.state_dict())
    assert not target.state


def test_a_transposed_parameter_with_the_same_blocks_raises():
    source, target = (
        optim.Shampoo(make_params([s]), max_preconditioner_dim=4, compile=False) for s in ((8, 4), (4, 8))
    )
    run_steps(source, 1)
    with pytest.raises(ValueError, match="has shape"):
        target.load_state_dict(source.state_dict())


def test_a_newer_format_raises():
    optimizer = optim.Shampoo(make_params())
    saved = optimizer.state_dict()
    saved["param_groups"][0]["format_version"] += 1
    with pytest.raises(ValueError, match=r"format version 3.*Upgrade"):
        optimizer.load_state_dict(saved)


@pytest.mark.parametrize("key", ["step", "lr", "preconditioner_config", "nesterov"])
def test_a_saved_group_without_an_option_raises(key):
    optimizer = optim.Shampoo(make_params())
    saved = optimizer.state_dict()
    del saved["param_groups"][0][key]
    with pytest.raises(ValueError, match=f"has no '{key}'"):
        optimizer.load_state_dict(saved)


def test_a_saved_group_with_a_misplaced_option_loads():
    optimizer = optim.Shampoo(make_params(), compile=False)
    saved = optimizer.state_dict()
    saved["param_groups"][0] |= {"damping": 0.1, "name": "body"}
    optimizer.load_state_dict(saved)
    run_steps(optimizer, 1)
    assert optimizer.param_groups[0]["name"] == "body"


def build_model_and_optimizer(optimizer_type):
    model = torch.nn.ParameterList(make_params([(7, 5), (3,)]))
    groups = [{"params": [model[0]], "compile": False}, {"params": [model[1]], "lr": 0.01}]
    return model, optimizer_type(groups, compile=False)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize(
    "optimizer_type", [optim.AdamW, optim.Shampoo, optim.KLShampoo, optim.SOAP, optim.Muon]
)
def test_a_flattened_checkpoint_resumes_exactly(optimizer_type, tmp_path):
    source, target = (build_model_and_optimizer(optimizer_type) for _ in range(2))
    run_steps(source[1], 4)
    dcp.save(get_optimizer_state_dict(*source, options=FLATTENED), checkpoint_id=tmp_path)
    target[0].load_state_dict(source[0].state_dict())
    loaded = get_optimizer_state_dict(*target, options=FLATTENED)
    dcp.load(loaded, checkpoint_id=tmp_path)
    set_optimizer_state_dict(*target, loaded, options=FLATTENED)
    for _, optimizer in (source, target):
        run_steps(optimizer, range(4, 12))
    assert take_snapshot(target[1]) == take_snapshot(source[1])


def test_a_flattened_version_1_checkpoint_loads_completely():
    saved = torch.load(VERSION_1.with_name("checkpoint_v1_flattened.pt"), weights_only=True)
    model, optimizer = build_model_and_optimizer(optim.Shampoo)
    # torch.distributed.checkpoint loads by the keys of the new optimizer.
    assert get_optimizer_state_dict(model, optimizer, options=FLATTENED).keys() == saved.keys()
    set_optimizer_state_dict(model, optimizer, saved, options=FLATTENED)
    for key, value in get_optimizer_state_dict(model, optimizer, options=FLATTENED).items():
        assert torch.equal(value, saved[key]) if torch.is_tensor(value) else value == saved[key]


@pytest.mark.parametrize("optimizer_type", [optim.Shampoo, optim.KLShampoo, optim.SOAP])
def test_get_state_dict_before_training_does_not_change_the_run(optimizer_type):
    (model, asked), (_, expected) = (build_model_and_optimizer(optimizer_type) for _ in range(2))
    assert get_optimizer_state_dict(model, asked)["state"]
    run_steps(asked, 1), run_steps(expected, 1)
    assert asked.state[model[0]]["left_ready"].all()
    assert take_snapshot(asked) == take_snapshot(expected)


def test_a_first_step_with_zero_lr_counts_if_it_has_gradients():
    optimizer = optim.Shampoo(make_params(), lr=0.0, compile=False)
    assert optimizer.state[run_steps(optimizer, 1)[0]]["left_ready"].all()


def test_pickled_version_1_optimizers_resume():
    for optimizer in torch.load(VERSION_1.with_name("pickle_v1.pt"), weights_only=False):
        resumed = type(optimizer)(
            [{"params": clone_params(group["params"])} for group in optimizer.param_groups], compile=False
        )
        resumed.load_state_dict(save_and_load(optimizer.state_dict()))
        run_steps(optimizer, range(4, 11)), run_steps(resumed, range(4, 11))
        assert take_snapshot(optimizer) == take_snapshot(resumed)
        assert all(entry["step"] == 11 for entry in optimizer.state.values())


def create_moe_run(weights, **group_options):
    model = create_moe_model()
    model.load_state_dict(weights)
    groups = optim.parameter_groups(model, **group_options)
    return model, optim.Shampoo(groups, max_preconditioner_dim=8, compile=False)


def assert_continues_as_saved(model, optimizer, saved):
    for step in range(4, 8):
        set_grads(model, step)
        optimizer.step()
    torch.testing.assert_close(model.state_dict(), saved["model_after_8"], rtol=0, atol=1e-10)


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_checkpoint_keeps_its_groups_and_layout(version):
    saved = torch.load(VERSION_1.with_name(f"checkpoint_v{version}_groups.pt"), weights_only=True)
    model, optimizer = create_moe_run(saved["model"])
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1.0)
    optimizer.load_state_dict(saved["optimizer"])
    loaded = optimizer.state_dict()
    torch.testing.assert_close(loaded["state"], saved["optimizer"]["state"], rtol=0, atol=0)
    assert loaded["param_groups"] == saved["optimizer"]["param_groups"]
    assert len(scheduler.base_lrs) == len(optimizer.param_groups)
    assert_continues_as_saved(model, optimizer, saved)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("is_flattened", [False, True])
@pytest.mark.parametrize("version", [1, 2])
def test_a_distributed_checkpoint_of_each_version_resumes(version, is_flattened, tmp_path):
    saved = torch.load(VERSION_1.with_name(f"checkpoint_v{version}_groups.pt"), weights_only=True)
    options = StateDictOptions(flatten_optimizer_state_dict=is_flattened)
    model, optimizer = create_moe_run(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    dcp.save(get_optimizer_state_dict(model, optimizer, options=options), checkpoint_id=tmp_path)
    model, optimizer = create_moe_run(saved["model"], format_version=version)
    loaded = get_optimizer_state_dict(model, optimizer, options=options)
    dcp.load(loaded, checkpoint_id=tmp_path)
    set_optimizer_state_dict(model, optimizer, loaded, options=options)
    assert_continues_as_saved(model, optimizer, saved)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_partly_read_version_1_checkpoint_raises_with_the_upgrade_step(tmp_path):
    models = [torch.nn.ParameterList(make_params([(2, 30)])) for _ in range(2)]
    source = optim.Shampoo(models[0].parameters(), compile=False, format_version=1)
    target = optim.Shampoo(models[1].parameters(), compile=False)
    run_steps(source, 1)
    dcp.save(get_optimizer_state_dict(models[0], source), checkpoint_id=tmp_path)
    loaded = get_optimizer_state_dict(models[1], target)
    dcp.load(loaded, checkpoint_id=tmp_path)
    with pytest.raises(ValueError, match=r"(?s)no tensor 'right_factor'.*format_version=1"):
        set_optimizer_state_dict(models[1], target, loaded)


def create_grouped_optimizer(optimizer_type):
    matrices, vectors = (make_params(shapes, torch.float64) for shapes in ([(7, 5), (3,)], [(4, 3)]))
    return optimizer_type([{"params": matrices}, {"params": vectors, "precondition": False}], compile=False)


@pytest.mark.parametrize("optimizer_type", [optim.KLShampoo, optim.Muon])
def test_a_stored_checkpoint_of_kl_shampoo_or_muon_resumes(optimizer_type):
    file = VERSION_1.with_name("checkpoint_v2_kl_shampoo_and_muon.pt")
    saved = torch.load(file, weights_only=True)[optimizer_type.__name__]
    optimizer = create_grouped_optimizer(optimizer_type)
    torch._foreach_copy_([param.data for param in run_steps(optimizer, 0)], saved["weights"])
    # torch.distributed.checkpoint loads by the keys of the new optimizer.
    assert optimizer.state_dict()["param_groups"][0].keys() == saved["optimizer"]["param_groups"][0].keys()
    optimizer.load_state_dict(saved["optimizer"])
    torch.testing.assert_close(
        run_steps(optimizer, range(5, 10)), saved["weights_after_10"], rtol=0, atol=1e-9
    )
