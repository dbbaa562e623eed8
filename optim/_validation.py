"""Checks of options, parameters and gradients, with errors that name the argument and its value."""

import math
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor

# A parameter group, as in `optimizer.param_groups`.
type Options = dict[str, Any]

FLOAT_DTYPES = (torch.float64, torch.float32, torch.bfloat16, torch.float16)


def describe_param(options: Options, group_index: int, param_index: int) -> str:
    shape = tuple(options["params"][param_index].shape)
    if "param_names" in options:
        return f"parameter {options['param_names'][param_index]!r} {shape}"
    return f"parameter {param_index} of group {group_index} {shape}"


def check_choice(name: str, value: object, choices: tuple[object, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, but got {value!r}")


def check_integer(name: str, value: Any, minimum: int = 1, maximum: float = math.inf) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or not minimum <= int(value) <= maximum:
        upper = "" if maximum == math.inf else f" and at most {maximum}"
        raise ValueError(f"{name} must be an integer of at least {minimum}{upper}, but got {value!r}")


def check_number(name: str, value: Any, *, positive: bool = False, below: float = math.inf) -> None:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, but got {value!r}")
    if not 0 <= float(value) < below or (positive and value == 0):
        lower = "above 0" if positive else "at least 0"
        upper = "finite" if below == math.inf else f"{'at most' if below > 1 else 'below'} {below:g}"
        raise ValueError(f"{name} must be {lower} and {upper}, but got {value!r}")


def check_hyperparameters(options: Options, *, allow_beta2_of_1: bool, allow_sync: bool) -> None:
    """Checks the options that schedulers change. Tensors on a GPU are read only with `allow_sync`."""
    betas = options["betas"]
    if not isinstance(betas, tuple | list) or len(betas) != 2:
        raise TypeError(f"betas must be a pair of numbers, but got {betas!r}")
    for name, value, below in (
        ("lr", options["lr"], math.inf),
        ("betas[0]", betas[0], 1.0),
        ("betas[1]", betas[1], math.nextafter(1, 2) if allow_beta2_of_1 else 1.0),
        ("eps", options["eps"], math.inf),
        ("weight_decay", options["weight_decay"], math.inf),
    ):
        if isinstance(value, Tensor):
            if value.numel() != 1:
                raise ValueError(f"a tensor {name} must have one element, but has {value.numel()}")
            if not (value.is_cpu or allow_sync):
                continue
            value = value.item()
        check_number(name, value, below=below)


def check_params(options: Options, group_index: int) -> None:
    for index, param in enumerate(options["params"]):
        if param.requires_grad and param.dtype.to_real() not in FLOAT_DTYPES:
            raise TypeError(
                f"{describe_param(options, group_index, index)} is {param.dtype}, which cannot be optimized"
            )
        if hasattr(param, "_is_flat_param") or hasattr(param, "_fsdp_flattened"):
            raise TypeError(
                f"{describe_param(options, group_index, index)} belongs to FullyShardedDataParallel, "
                "whose flat parameters lose their shapes. Use torch.distributed.fsdp.fully_shard."
            )


def check_grads(options: Options, group_index: int) -> None:
    for index, param in enumerate(options["params"]):
        if (grad := param.grad) is None:
            continue
        if grad.layout is not torch.strided:
            raise RuntimeError(
                "This optimizer does not support sparse gradients, "
                f"but {describe_param(options, group_index, index)} has one. "
                "For an embedding, pass sparse=False or use torch.optim.SparseAdam."
            )
        if grad.shape != param.shape or grad.device != param.device:
            raise RuntimeError(
                f"The gradient of {describe_param(options, group_index, index)} on {param.device} "
                f"has shape {tuple(grad.shape)} and is on {grad.device}"
            )


def check_cuda_graph_capture(optimizer: torch.optim.Optimizer) -> None:
    if not (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()):
        return
    name = type(optimizer).__name__
    if "capturable" not in optimizer.defaults:
        raise RuntimeError(
            f"{name}.step() cannot be captured in a CUDA graph, since the graph would replay one step of the "
            "refresh schedule forever. Call step() outside the capture."
        )
    if not all(options["capturable"] for options in optimizer.param_groups):
        raise RuntimeError(f"{name}.step() requires capturable=True to be captured in a CUDA graph")
