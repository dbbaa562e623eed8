"""The same model and gradients on one process, replicated, and sharded."""

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

import optim
from tests.optimizers.harness import draw_grads, get_params, make_params

# Uneven shards, empty shards, uneven cuts, a convolution and vectors.
SHAPES = [(23, 7), (12, 7), (12, 7), (2, 30), (1, 5), (5, 3, 2, 3), (9,), (1,), (20, 4)]
OPTIONS = {"max_preconditioner_dim": 12, "precondition_frequency": 2, "weight_decay": 0.1}
THIN_OPTIONS = {"shapes": [(4, 150), (131, 5), (2, 70, 32), (4, 40, 2), (3,)], "max_preconditioner_dim": 64}


def create_mesh(group):
    return DeviceMesh.from_group(group, "cpu")


def create_optimizer(
    optimizer_type, mode=None, group=None, shapes=SHAPES, dtype=torch.float64, compile=False, **options
):
    """`mode` is None, "ddp", "fsdp", or "columns" for matrices sharded along their second dimension."""
    params = make_params(shapes, dtype)
    if mode in ("fsdp", "columns"):
        with_placements = ((p.detach(), [Shard(int(mode == "columns" and p.ndim > 1))]) for p in params)
        params = [
            distribute_tensor(p, create_mesh(group), placements, src_data_rank=None)
            for p, placements in with_placements
        ]
    model = nn.ParameterList(params)
    if optimizer_type == "AdamW":
        return model, optim.AdamW(model.parameters(), compile=compile, **options)
    groups = [{"params": list(model)[:-1]}, {"params": list(model)[-1:], "precondition": False}]
    options = {**OPTIONS, "compile": compile, "process_group": group if mode == "ddp" else None, **options}
    if optimizer_type == "Muon":
        del options["precondition_frequency"]
    return model, getattr(optim, optimizer_type)(groups, **options)


def get_full_tensor(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def take_step(optimizer, step_index, transform_grads=lambda grads: grads):
    params = get_params(optimizer)
    like = [torch.empty(param.shape, dtype=param.dtype) for param in params]
    # Rows differ in size, and so do the shards' largest values.
    grads = [
        (grad.T * 4.0 ** -torch.arange(len(grad))).T if grad.ndim == 2 else grad
        for grad in draw_grads(like, step_index)
    ]
    for param, grad in zip(
        params,
        transform_grads([grad.to(p.dtype).contiguous() for grad, p in zip(grads, like, strict=True)]),
        strict=True,
    ):
        if grad is not None and isinstance(param, DTensor):
            grad = distribute_tensor(grad, param.device_mesh, param.placements, src_data_rank=None)
        param.grad = grad
    optimizer.step()
    optimizer.zero_grad()


def train_steps(optimizer, steps):
    for step_index in steps:
        take_step(optimizer, step_index)
    return [get_full_tensor(param.detach()) for param in get_params(optimizer)]
