"""The passes on graphs with collectives, and real DDP and FSDP2 models."""

import copy

import pytest
import torch
import torch.distributed._functional_collectives as collectives
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.linalg import solve_triangular
from torch.testing import assert_close

import optim
from inductor_ext._fx.effects import is_collective
from tests.distributed.harness import create_mesh, get_full_tensor
from tests.plugin.harness import Recorder


def check_collective_order(group):
    def function(a, b, x):
        first = collectives.all_reduce(solve_triangular(a[0], b[0], upper=True), "sum", group)
        between = collectives.all_reduce(x @ x.T, "max", group)
        rest = [solve_triangular(a[i], b[i], upper=True) for i in (1, 2)]
        return first + 0, between @ x, rest

    inputs = (
        torch.randn(3, 4, 4) + 4 * torch.eye(4),
        torch.randn(3, 4, 2),
        torch.randint(2, (5, 3)).bfloat16(),
    )
    recorder = Recorder(pad_matmul="always")
    assert_close(recorder.compile(function)(*inputs), function(*inputs))
    calls = [node for node in recorder.graphs[0].nodes if is_collective(node)]
    assert [node.args[1] for node in calls if len(node.args) > 1] == ["sum", "max"]
    assert [decision.pass_name for decision in recorder.report.rewrites] == ["pad_matmul"] * 2 + [
        "batch_solves"
    ] * 2


def test_passes_never_reorder_collectives(on_ranks):
    on_ranks(2, check_collective_order)


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(7, 11), nn.Linear(11, 2)

    def forward(self, x):
        return self.down(self.up(x).tanh())


def check_training_matches_one_process(group, mode):
    single = Network().double()
    model, recorder = copy.deepcopy(single), Recorder()
    if mode == "ddp":
        parallel = nn.parallel.DistributedDataParallel(model, process_group=group)
    else:
        parallel = fully_shard(model, mesh=create_mesh(group))
    compiled = torch.compile(parallel, backend=recorder)
    options = {"compile": False, "max_preconditioner_dim": 6}
    optimizers = [
        optim.Shampoo(model.parameters(), process_group=group if mode == "ddp" else None, **options),
        optim.Shampoo(single.parameters(), **options),
    ]
    for batch in torch.randn(3, 12, 7, dtype=torch.float64):
        compiled(batch.chunk(group.size())[group.rank()]).square().mean().backward()
        single(batch).square().mean().backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_close([get_full_tensor(param) for param in model.parameters()], list(single.parameters()))
    assert recorder.graphs


@pytest.mark.parametrize("mode", ["ddp", "fsdp"])
def test_wrapped_models_train_like_one_process(on_ranks, mode):
    on_ranks(3, check_training_matches_one_process, mode)
