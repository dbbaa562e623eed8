import copy
import io

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.testing import assert_close

from tests.distributed.harness import THIN_OPTIONS, create_optimizer, train_steps
from tests.optimizers.harness import save_and_load

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)")


def get_checkpoint(model, optimizer):
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


def save_checkpoint(group, optimizer_type, mode, directory, options, asynchronous=False):
    model, optimizer = create_optimizer(optimizer_type, mode, group, **options)
    train_steps(optimizer, range(3))
    if asynchronous:
        saved = dcp.async_save(get_checkpoint(model, optimizer), checkpoint_id=directory, process_group=group)
        saved.result()
    else:
        dcp.save(get_checkpoint(model, optimizer), checkpoint_id=directory, process_group=group)


def check_resume(group, optimizer_type, mode, directory, options):
    model, optimizer = create_optimizer(optimizer_type, mode, group, lr=0.7, **options)
    checkpoint = get_checkpoint(model, optimizer)
    dcp.load(checkpoint, checkpoint_id=directory, process_group=group)
    set_state_dict(
        model, optimizer, model_state_dict=checkpoint["model"], optim_state_dict=checkpoint["optimizer"]
    )
    assert_close(
        train_steps(optimizer, range(3, 6)),
        train_steps(create_optimizer(optimizer_type, **options)[1], range(6)),
        rtol=0,
        atol=1e-9,
    )


@pytest.mark.parametrize(
    ("optimizer_type", "mode", "options"),
    [
        ("Shampoo", "ddp", {}),
        ("Shampoo", "fsdp", {"decoupled_weight_decay": False}),
        ("Shampoo", "fsdp", THIN_OPTIONS),
        ("SOAP", "columns", {}),
        ("KLShampoo", "fsdp", {}),
        ("Muon", "ddp", {}),
        ("AdamW", "fsdp", {"amsgrad": True}),
    ],
)
@pytest.mark.parametrize(("saving", "loading"), [(3, 2), (2, 3)])
def test_resuming_on_another_rank_count(on_ranks, tmp_path, optimizer_type, mode, options, saving, loading):
    on_ranks(saving, save_checkpoint, optimizer_type, mode, tmp_path, options)
    on_ranks(loading, check_resume, optimizer_type, mode, tmp_path, options)
    on_ranks(loading, check_resume, optimizer_type, "fsdp" if mode == "ddp" else "ddp", tmp_path, options)
    check_resume(None, optimizer_type, None, tmp_path, options)


def test_one_process_saves_for_many(on_ranks, tmp_path):
    save_checkpoint(None, "Shampoo", None, tmp_path, {})
    on_ranks(3, check_resume, "Shampoo", "fsdp", tmp_path, {})


def test_an_asynchronous_save(on_ranks, tmp_path):
    on_ranks(2, save_checkpoint, "Shampoo", "fsdp", tmp_path, {}, True)
    check_resume(None, "Shampoo", None, tmp_path, {})


def check_sharded_and_full_checkpoints(group, mode):
    model, optimizer = create_optimizer("Shampoo", mode, group)
    train_steps(optimizer, range(3))
    sharded, (single_model, single) = copy.deepcopy(optimizer.state_dict()), create_optimizer("Shampoo")
    with pytest.raises(RuntimeError, match="only one rank's shards"):
        torch.save(sharded, io.BytesIO())
    with pytest.raises(ValueError, match="only one rank's"):
        single.load_state_dict(sharded)
    assert not single.state

    full = save_and_load(optimizer.full_state_dict())
    weights = train_steps(optimizer, [])
    expected = train_steps(create_optimizer("Shampoo")[1], range(5))
    single_model.load_state_dict({str(index): weight for index, weight in enumerate(weights)})
    single.load_state_dict(full)
    assert_close(train_steps(single, [3, 4]), expected, rtol=0, atol=1e-9)
    for checkpoint in (sharded, full):
        other_model, other = create_optimizer("Shampoo", mode, group)
        other_model.load_state_dict(model.state_dict())
        other.load_state_dict(checkpoint)
        assert_close(train_steps(other, [3, 4]), expected, rtol=0, atol=1e-9)


@pytest.mark.parametrize("mode", ["ddp", "fsdp"])
def test_sharded_state_is_never_loaded_as_full_state(on_ranks, mode):
    on_ranks(3, check_sharded_and_full_checkpoints, mode)
