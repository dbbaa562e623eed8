import contextlib
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.testing import assert_close

import optim
from examples.benchmarks import sharding
from examples.benchmarks.workloads import WORKLOADS
from optim._distributed import collectives
from optim._execution import packing
from optim._execution.batched import BatchedExecutor
from optim._state.sharded_state import ShardedState
from tests.distributed.harness import THIN_OPTIONS, create_mesh, create_optimizer, take_step, train_steps

TOLERANCES = {"rtol": 0, "atol": 1e-9}


def check_matches_one_process(group, optimizer_type, mode, options):
    with mock.patch.object(collectives, "_BYTES_PER_ROUND", 1000):
        actual = train_steps(create_optimizer(optimizer_type, mode, group, **options)[1], range(5))
    assert_close(actual, train_steps(create_optimizer(optimizer_type, **options)[1], range(5)), **TOLERANCES)


@pytest.mark.parametrize("ranks", [1, 2, 3])
@pytest.mark.parametrize("mode", ["ddp", "fsdp", "columns"])
@pytest.mark.parametrize("optimizer_type", ["Shampoo", "KLShampoo", "SOAP", "Muon", "AdamW"])
def test_ranks_match_one_process(on_ranks, optimizer_type, mode, ranks):
    on_ranks(ranks, check_matches_one_process, optimizer_type, mode, {})


@pytest.mark.parametrize("mode", ["ddp", "fsdp"])
@pytest.mark.parametrize(
    "options",
    [
        {"decoupled_weight_decay": False},
        {"preconditioner_config": optim.MuonPreconditionerConfig(), "grafting": None},
        {"dtype": torch.complex128},
    ],
)
def test_variants_match_one_process(on_ranks, mode, options):
    on_ranks(3, check_matches_one_process, "Shampoo", mode, options)


@pytest.mark.parametrize("mode", ["ddp", "fsdp", "columns"])
def test_batches_and_split_weights_match_one_process(on_ranks, mode):
    shapes = [(4, 7, 5), (2, 7, 14), (1, 7, 3, 2), (3, 7, 2)]
    options = {"shapes": shapes, "batch_dims": 1, "split_sizes": (5, 2), "max_preconditioner_dim": 4}
    on_ranks(3, check_matches_one_process, "Shampoo", mode, options)


def check_thin_matrices(group, mode, options):
    with mock.patch.object(packing, "_CPU_CHUNK_NUMEL", 1000):  # a run spans several chunks
        check_matches_one_process(group, "Shampoo", mode, THIN_OPTIONS | options)


@pytest.mark.parametrize("mode", ["ddp", "fsdp", "columns"])
@pytest.mark.parametrize(
    "options",
    [{}, {"shapes": [(3, 140, 4), (2, 140, 5), (3,)], "batch_dims": 1, "split_sizes": (50, 45, 45)}],
)
def test_thin_matrices_match_one_process(on_ranks, mode, options):
    on_ranks(3, check_thin_matrices, mode, options)


def check_thin_matrix_is_one_shard_and_one_transfer(group):
    optimizer = create_optimizer(
        "Shampoo", "ddp", group, [(8, 1024), (1024, 8), (3,)], max_preconditioner_dim=1024
    )[1]
    with mock.patch.object(
        collectives, "split_into_rounds", side_effect=collectives.split_into_rounds
    ) as spy:
        train_steps(optimizer, [0])
    assert [transfer.rect.shape for transfer in spy.call_args.args[0]] == [(8, 1024), (1024, 8)]
    momenta = [entry["momentum"] for entry in optimizer.state.values()][:2]
    shapes = [shard.shape for momentum in momenta for shard in momentum.local_shards.values()]
    assert shapes == [[(1, 32, 8, 32), (32, 1, 32, 8)][group.rank()]]


def test_the_blocks_of_a_thin_matrix_are_sent_and_saved_together(on_ranks):
    on_ranks(2, check_thin_matrix_is_one_shard_and_one_transfer)


def check_mixed_placements(group):
    # On rank 0 alone, the vector's shard has the shape of the last matrix.
    shapes = [(13,), (6, 4), (30, 9), (1, 5), (25, 8), (4, 4)]
    (sharded, _), (plain, _), (single, _) = (
        create_optimizer("Shampoo", mode, group, shapes) for mode in ("fsdp", None, None)
    )
    options = {"max_preconditioner_dim": 5, "compile": False}
    with mock.patch.object(collectives, "_BYTES_PER_ROUND", 500):
        actual = train_steps(
            optim.Shampoo([*sharded[:4], *plain[4:]], process_group=group, **options), range(3)
        )
    assert_close(actual, train_steps(optim.Shampoo(single.parameters(), **options), range(3)), **TOLERANCES)


def test_sharded_and_replicated_parameters_in_one_group(on_ranks):
    on_ranks(3, check_mixed_placements)


def check_compiled_step(group, optimizer_type, mode):
    options = {"shapes": [(12, 7)] * 6 + [(9,), (9,), (2,)], "dtype": torch.float32, "weight_decay": 0.0}
    if not group.rank():
        train_steps(
            create_optimizer(optimizer_type, compile=True, **options)[1], range(2)
        )  # one rank fills the cache for all
    dist.barrier(group)
    actual, expected = (
        train_steps(create_optimizer(optimizer_type, m, group, compile=True, **options)[1], range(3))
        for m in (mode, None)
    )
    assert_close(actual, expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("optimizer_type", "mode"),
    [("AdamW", "fsdp"), *(pytest.param("Shampoo", mode, marks=pytest.mark.slow) for mode in ("ddp", "fsdp"))],
)
def test_compiled_ranks_match_one_process(on_ranks, optimizer_type, mode):
    on_ranks(3, check_compiled_step, optimizer_type, mode)


def check_hybrid_sharding(group):
    own, _ = dist.new_subgroups_by_enumeration([[0, 1], [2]])
    assert_close(
        train_steps(create_optimizer("Shampoo", "ddp", own)[1], range(3)),
        train_steps(create_optimizer("Shampoo")[1], range(3)),
        **TOLERANCES,
    )

    mesh = DeviceMesh("cpu", [[0, 1, 2]])
    weight = torch.randn(8, 5, dtype=torch.float64)
    params = [
        nn.Parameter(weight.clone()),
        nn.Parameter(distribute_tensor(weight, mesh, [Replicate(), Shard(0)])),
    ]
    assert_close(
        *(train_steps(optim.Shampoo([param], compile=False), range(3)) for param in params), **TOLERANCES
    )


def test_subgroups_and_replicated_meshes(on_ranks):
    on_ranks(3, check_hybrid_sharding)


def check_bad_gradient_on_one_rank(group, mode, value, bad_rank):
    def corrupt(grads):
        for index in (0, 6, 8) if value != "all" else range(len(grads)):
            if isinstance(value, float):
                grads[index].fill_(value)
            else:
                grads[index] = None
        return grads

    optimizer, single = create_optimizer("Shampoo", mode, group)[1], create_optimizer("Shampoo")[1]
    for step_index in range(4):
        is_bad = step_index in (0, 2)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            take_step(optimizer, step_index, *[corrupt] * (is_bad and group.rank() == bad_rank))
        warned = torch.tensor(sum("Skipped" in str(warning.message) for warning in caught))
        dist.all_reduce(warned, group=group)
        assert bool(warned) == is_bad
        with warnings.catch_warnings(action="ignore"):
            take_step(single, step_index, *[corrupt] * is_bad)
    assert_close(train_steps(optimizer, [4]), train_steps(single, [4]), **TOLERANCES)


@pytest.mark.parametrize("mode", ["ddp", "fsdp"])
@pytest.mark.parametrize(("value", "bad_rank"), [(None, 0), ("all", 1), (torch.nan, 2), (torch.inf, 0)])
def test_a_gradient_that_is_bad_on_one_rank_is_skipped_on_all(on_ranks, mode, value, bad_rank):
    on_ranks(3, check_bad_gradient_on_one_rank, mode, value, bad_rank)


def check_rank_mismatch(group, options, change, message):
    model, optimizer = create_optimizer("Shampoo", "ddp", group, **(options if group.rank() else {}))
    if change:
        train_steps(optimizer, [0])
        optimizer.param_groups[0].update(change if group.rank() else {})
    before = [param.detach().clone() for param in model]
    with pytest.raises(RuntimeError, match=message):
        take_step(optimizer, 1)
    assert_close(list(model), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("options", "change", "message"),
    [
        (
            {"shapes": [(23, 7), (4,)]},
            {},
            r"same model.*parameter 1 of group 0 .*\(12, 7\) on rank 0 and absent",
        ),
        (
            {"max_preconditioner_dim": 5},
            {},
            "max_preconditioner_dim of group 0 is 12 on rank 0 and 5 on rank 1",
        ),
        ({}, {"lr": 0.5}, "lr of group 0 is 0.003 on rank 0 and 0.5 on rank 1"),
        ({}, {"lr": -1.0}, "Rank 1 cannot take the step: .*lr"),
    ],
)
def test_ranks_that_differ_all_get_the_reason(on_ranks, options, change, message):
    on_ranks(2, check_rank_mismatch, options, change, message)


def check_overlap(group):
    _, optimizer = create_optimizer("Shampoo", "ddp", group, shapes=[(96, 24), (3,)])
    events = []

    def log_calls(owner, name):
        original = getattr(owner, name)
        return mock.patch.object(
            owner, name, lambda *args, **kw: events.append(name) or original(*args, **kw)
        )

    with contextlib.ExitStack() as patches:
        patches.enter_context(mock.patch.object(collectives, "_BYTES_PER_ROUND", 96 * 24 * 8 // 4))
        patches.enter_context(mock.patch.object(packing, "_CPU_CHUNK_NUMEL", 2 * 12 * 12))
        patches.enter_context(log_calls(dist, "all_gather"))
        patches.enter_context(log_calls(BatchedExecutor, "_step_chunk"))
        take_step(optimizer, 0)
    assert events[:8] == ["_step_chunk", "all_gather"] * 4 and events.count("all_gather") == 4
    factor = next(iter(optimizer.state.values()))["left_factor"]
    assert isinstance(factor, ShardedState) and len(factor.local_shards) == 8


def test_each_block_has_one_owner_and_exchanges_overlap_the_work(on_ranks):
    on_ranks(2, check_overlap)


def check_unsupported_params(group):
    flat = FullyShardedDataParallel(nn.Linear(4, 4), group, device_id=torch.device("cpu"))
    views = FullyShardedDataParallel(
        nn.Linear(4, 4), group, device_id=torch.device("cpu"), use_orig_params=True
    )
    for optimizer_type in (optim.AdamW, optim.Shampoo):
        for model in (flat, views):
            with pytest.raises(TypeError, match="fully_shard"):
                optimizer_type(model.parameters())
    deep = nn.Parameter(distribute_tensor(torch.ones(2, 2, 4), create_mesh(group), [Shard(2)]))
    with pytest.raises(TypeError, match=r"parameter 0 .* Shard\(0\) or Shard\(1\)"):
        optim.Shampoo([deep])


def test_unsupported_parameters_raise(on_ranks):
    on_ranks(2, check_unsupported_params)


def check_partial_gradient(group):
    param = nn.Parameter(distribute_tensor(torch.zeros(3), create_mesh(group), [Replicate()]))
    param.grad = type(param.data).from_local(
        torch.full((3,), 2.0 - 5 * group.rank()), create_mesh(group), [Partial()]
    )
    optim.AdamW([param], lr=1.0, compile=False).step()
    assert_close(param.to_local().detach(), torch.ones(3))


def test_a_partial_gradient_is_summed_first(on_ranks):
    on_ranks(2, check_partial_gradient)


@pytest.mark.parametrize("ranks", [2, 3, 8, 16])
def test_a_gpts_state_is_divided_evenly(ranks):
    row = sharding.compute_row(WORKLOADS["gpt2-small"].shapes, ranks)
    assert 0.85 < row["least state over mean"] <= row["most state over mean"] < 1.15


def check_offloaded_state(group):
    model, optimizer = create_optimizer("AdamW", "fsdp", group, [(80, 40), (9,)])
    from_local = DTensor.from_local
    # For a shard that is not on the mesh's device, `from_local` makes a copy.
    with mock.patch.object(DTensor, "from_local", lambda part, *a, **k: from_local(part.clone(), *a, **k)):
        train_steps(optimizer, range(3))
    _, expected = create_optimizer("AdamW", None, None, [(80, 40), (9,)])
    train_steps(expected, range(3))
    for index in range(len(model)):
        actual = optimizer.state_dict()["state"][index]["exp_avg"].full_tensor()
        assert_close(actual, expected.state_dict()["state"][index]["exp_avg"], **TOLERANCES)


def test_state_stays_on_the_device_of_its_shard(on_ranks):
    on_ranks(2, check_offloaded_state)


def check_version_counters(group, optimizer_type, mode):
    model, optimizer = create_optimizer(optimizer_type, mode, group)
    versions = [param._version for param in model]
    take_step(optimizer, 0)
    assert all(param._version > version for param, version in zip(model, versions, strict=True))


@pytest.mark.parametrize(
    ("optimizer_type", "mode"), [("AdamW", "fsdp"), ("Shampoo", "fsdp"), ("Shampoo", "ddp")]
)
def test_a_distributed_step_increments_version_counters(on_ranks, optimizer_type, mode):
    on_ranks(2, check_version_counters, optimizer_type, mode)
