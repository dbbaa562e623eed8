"""What the GPT example needs to run under torchrun, and to save and resume on any number of ranks."""

from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from examples.gpt import GPT
from examples.training import Optimizers


def start(device: torch.device) -> torch.device:
    """Joins the ranks that torchrun started, and returns this one's device."""
    dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
    if device.type == "cuda":
        device = torch.device("cuda", dist.get_node_local_rank())
        torch.cuda.set_device(device)
    return device


def wrap(model: GPT, how: str) -> nn.Module:
    if how == "ddp":
        return nn.parallel.DistributedDataParallel(model)
    mesh = init_device_mesh(model.positions.device.type, (dist.get_world_size(),))
    for module in (*model.layers, model):
        fully_shard(module, mesh=mesh)
    return model


def _collect_state(model: nn.Module, optimizers: Optimizers, step: int) -> dict[str, Any]:
    weights, state = get_state_dict(model, optimizers)
    return {"model": weights, "optimizer": state, "step": step}


def save(directory: Path, model: nn.Module, optimizers: Optimizers, step: int) -> None:
    """Each save has its own directory, so that an interrupted one corrupts no other."""
    dcp.save(_collect_state(model, optimizers, step), checkpoint_id=directory / f"step-{step:09}")


def resume(directory: Path, model: nn.Module, optimizers: Optimizers) -> int:
    """Loads the last complete save, if there is one, and returns its step."""
    if not (complete := sorted(directory.glob("step-*/.metadata"))):
        return 0
    state = _collect_state(model, optimizers, 0)
    dcp.load(state, checkpoint_id=complete[-1].parent)
    set_state_dict(model, optimizers, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    return state["step"]
