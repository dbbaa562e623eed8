"""Checks that a checkpoint matches an optimizer, and converts Shampoo's configs to and from plain values."""

import dataclasses
from collections.abc import Iterable
from itertools import chain
from typing import Any

import torch

from optim._validation import Options, describe_param
from optim.configs import CONFIG_TYPES, PreconditionerConfig

type Checkpoint = dict[str, Any]

FORMAT_VERSION = 2
FORMAT_VERSIONS = (1, 2)
VERSION_1_ADVICE = (
    "To load a checkpoint of format version 1 with torch.distributed.checkpoint, pass format_version=1 to "
    "parameter_groups, or to the optimizer if you do not use that function."
)
# What torch.compile, DDP and activation checkpointing add to a parameter's name.
_WRAPPER_ATTRIBUTES = ("_orig_mod", "module", "_checkpoint_wrapped_module")


def match_param_groups(
    checkpoint: Checkpoint, param_groups: list[Options], defaults: Options
) -> list[Options]:
    """Returns the live group that corresponds to each saved one, or raises.

    `parameter_groups` assigned some parameters to other groups in format version 1. A checkpoint of that
    version keeps its own grouping, so that it continues as before.
    """
    if missing := {"state", "param_groups"} - checkpoint.keys():
        raise ValueError(f"This is not an optimizer checkpoint: it has no {min(missing)!r}")
    saved_groups = checkpoint["param_groups"]
    saved_names, names = (
        [list(map(_strip_wrappers, options.get("param_names", ()))) for options in groups]
        for groups in (saved_groups, param_groups)
    )
    params = chain.from_iterable(options["params"] for options in param_groups)
    params_by_name = dict(zip(chain(*names), params, strict=False))
    if (
        "format_version" in defaults
        and all(saved.get("format_version") == 1 for saved in saved_groups)
        and list(map(set, saved_names)) != list(map(set, names))
        and params_by_name
        and sorted(chain(*saved_names)) == sorted(params_by_name)
    ):
        templates = {options["precondition"]: options for options in reversed(param_groups)}
        param_groups = [
            templates.get(saved["precondition"], defaults | {"precondition": saved["precondition"]})
            | {"params": [params_by_name[name] for name in group_names], "param_names": group_names}
            for saved, group_names in zip(saved_groups, saved_names, strict=True)
        ]
    _check_param_groups(checkpoint, param_groups)
    return param_groups


def _check_param_groups(checkpoint: Checkpoint, param_groups: list[Options]) -> None:
    """Raises unless the checkpoint has the same numbers of groups and parameters, in the same order."""
    if (count := len(checkpoint["param_groups"])) != len(param_groups):
        raise ValueError(
            f"The checkpoint has {count} parameter groups, but the optimizer has {len(param_groups)}"
        )
    for group_index, (saved, options) in enumerate(
        zip(checkpoint["param_groups"], param_groups, strict=True)
    ):
        if len(saved["params"]) != len(options["params"]):
            raise ValueError(
                f"Group {group_index} has {len(saved['params'])} parameters in the checkpoint "
                f"and {len(options['params'])} in the optimizer"
            )
        names = list(map(_strip_wrappers, options.get("param_names", ())))
        for index, (saved_name, name) in enumerate(zip(saved.get("param_names", ()), names, strict=False)):
            if _strip_wrappers(saved_name) != name and _strip_wrappers(saved_name) in names:
                raise ValueError(
                    f"The checkpoint has {saved_name!r} at the index of "
                    + describe_param(options, group_index, index)
                )


def _strip_wrappers(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPER_ATTRIBUTES)


def check_format_version(saved: Options) -> None:
    version = saved.get("format_version")
    if version is None:
        raise ValueError("The checkpoint has no format version, so another type of optimizer wrote it")
    if version not in FORMAT_VERSIONS:
        raise ValueError(
            f"The checkpoint has format version {version}, and this release reads versions "
            f"up to {FORMAT_VERSION}. "
            "Upgrade inductor-ext."
        )


def check_required_keys(saved: Options, keys: Iterable[str], optimizer_name: str) -> None:
    if missing := sorted(set(keys) - saved.keys()):
        listed = ", ".join(map(repr, missing))
        raise ValueError(f"A parameter group of the checkpoint is not {optimizer_name}'s: it has no {listed}")


def encode_config(config: PreconditionerConfig) -> dict[str, Any]:
    dtype_names = {
        name: str(dtype).removeprefix("torch.") for name, dtype in config.dtypes().items() if dtype
    }
    return {"type": type(config).__name__, **dataclasses.asdict(config), **dtype_names}


def decode_config(saved: dict[str, Any]) -> PreconditionerConfig:
    fields = dict(saved)
    config_type = {each.__name__: each for each in CONFIG_TYPES}[fields.pop("type")]
    dtypes = {name: getattr(torch, fields[name]) for name in config_type().dtypes() if fields.get(name)}
    return config_type(**fields | dtypes)
