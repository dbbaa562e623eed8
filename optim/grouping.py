"""Splits a model into the parameter groups that practitioners use with Shampoo, SOAP and Muon."""

import re
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from optim._checkpoint import FORMAT_VERSION, FORMAT_VERSIONS
from optim._fused_weights import find_split_options
from optim._layouts.matrix_view import MATRIX_VIEW_DEFAULTS, infer_batch_dims
from optim._validation import check_choice

_EMBEDDING_TYPES = (nn.Embedding, nn.EmbeddingBag)
# Bare parameters, such as a vision transformer's class token.
_EMBEDDING_NAME = re.compile("embed|token|(^|_)pos")
_ROUTER_NAMES = ("gate", "router", "shared_expert_gate")


def parameter_groups(
    model: nn.Module,
    *,
    head: nn.Module | Iterable[nn.Module] | None = None,
    format_version: int = FORMAT_VERSION,
) -> list[dict[str, Any]]:
    """Returns up to three groups of named parameters, for `KLShampoo`, `Shampoo`, `SOAP` and `Muon`.

    1. Hidden matrices are preconditioned, with `batch_dims` for experts and split sizes for fused weights.
    2. Embeddings, the output head and mixture-of-experts routers get AdamW.
    3. Norms, biases and other vectors get AdamW without weight decay.

    Args:
        model: The model, which may be wrapped by `torch.compile`, DDP or PEFT.
        head: The output layers, or `()` for none. By default, what `get_output_embeddings()` returns, or else
            the last `nn.Linear` unless it is in a `ModuleList`.
        format_version: 1 gives the groups and the layout of a distributed checkpoint of that version.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"parameter_groups needs the model itself, but got {type(model).__name__}")
    check_choice("format_version", format_version, FORMAT_VERSIONS)
    is_version_1 = format_version == 1
    if head is None:
        heads = _find_heads(model, skip_adapters=not is_version_1)
    else:
        heads = [head] if isinstance(head, nn.Module) else list(head)
    if foreign := [layer for layer in heads if layer not in set(model.modules())]:
        raise ValueError(f"head must be part of the model, and {foreign[0]!r} is not")

    adamw_modules = (
        heads if is_version_1 else [*heads, *_find_routers(model), *_find_adapted_embeddings(model)]
    )
    adamw_params = {param for module in adamw_modules for param in module.parameters()}
    undecayed_params = set()
    for module in model.modules():
        for name, param in module.named_parameters(recurse=False):
            if param.ndim < 2 or "bias" in name or "Norm" in type(module).__name__:
                undecayed_params.add(param)
            elif isinstance(module, _EMBEDDING_TYPES) or _EMBEDDING_NAME.search(name):
                adamw_params.add(param)

    groups: list[dict[str, Any]] = [
        {"params": []},
        {"params": [], "precondition": False},
        {"params": [], "precondition": False, "weight_decay": 0.0},
    ]
    for name, param in model.named_parameters():
        groups[2 if param in undecayed_params else 1 if param in adamw_params else 0]["params"].append(
            (name, param)
        )
    if is_version_1:
        groups = [group | {"format_version": 1} for group in groups]
    else:
        modules = dict(model.named_modules(remove_duplicate=False))
        views = [_find_view_options(name, param, modules) for name, param in groups[0]["params"]]
        for key, default in MATRIX_VIEW_DEFAULTS.items():
            if any(key in view for view in views):
                groups[0][key] = [view.get(key, default) for view in views]
    return [group for group in groups if group["params"]]


def _find_heads(model: nn.Module, skip_adapters: bool) -> list[nn.Module]:
    # Wrappers such as DDP hide the method of the model inside.
    getters = (getattr(module, "get_output_embeddings", None) for module in model.modules())
    if (getter := next(filter(None, getters), None)) and (declared := getter()) is not None:
        return [declared]
    linears = [(name, module) for name, module in model.named_modules() if isinstance(module, nn.Linear)]
    last = [module for name, module in linears if not (skip_adapters and "lora_" in name)][-1:]
    repeated = {
        layer for each in model.modules() if isinstance(each, nn.ModuleList) for layer in each.modules()
    }
    return [layer for layer in last if layer not in repeated]


def _find_routers(model: nn.Module) -> list[nn.Module]:
    """A `gate` is a router only beside experts: SwiGLU layers use the same name."""
    routers = [module for module in model.modules() if type(module).__name__.endswith("Router")]
    for parent in model.modules():
        children = dict(parent.named_children())
        if any("expert" in name for name in (*children, *dict(parent.named_parameters(recurse=False)))):
            routers += (children[name] for name in _ROUTER_NAMES if name in children)
    return routers


def _find_adapted_embeddings(model: nn.Module) -> list[nn.Module]:
    """PEFT's wrappers of embeddings, whose adapters have one column per token."""
    return [
        module
        for module in model.modules()
        if isinstance(getattr(module, "base_layer", None), _EMBEDDING_TYPES)
    ]


def _find_view_options(name: str, param: Tensor, modules_by_name: dict[str, nn.Module]) -> dict[str, Any]:
    path = name.split(".")
    modules = [modules_by_name[".".join(path[:length])] for length in range(len(path))]
    if isinstance(modules[-1], nn.modules.conv._ConvNd):
        batch_dims, options = 0, {}
    else:
        is_expert = "expert" in f"{name} {type(modules[-1]).__name__}".lower()
        batch_dims = param.ndim - 2 if is_expert else infer_batch_dims(param.shape)
        options = find_split_options(path, modules, param) if batch_dims == param.ndim - 2 else {}
    return options if batch_dims == infer_batch_dims(param.shape) else options | {"batch_dims": batch_dims}
