"""Checks that ranks agree on a step, before they start collectives whose sizes depend on it."""

import hashlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

_OPTIONAL_KEYS = ("betas", "batch_dims", "split_sizes", "column_split_sizes")


class RankMetadata(NamedTuple):
    """Describes the step that one rank is about to take."""

    config: dict[str, str]  # must be equal on all ranks
    missing_grads: list[list[int]]  # for each group, the indices of the parameters without a gradient
    error: str | None = None


def describe_config(optimizer: torch.optim.Optimizer) -> dict[str, str]:
    config = {}
    for group_index, options in enumerate(optimizer.param_groups):
        for name in dict.fromkeys([*optimizer.defaults, *_OPTIONAL_KEYS]):
            value = options.get(name)
            config[f"{name} of group {group_index}"] = repr(value.item() if torch.is_tensor(value) else value)
        for param_index, param in enumerate(options["params"]):
            suffix = " with state" if optimizer.state.get(param) else ""
            config[f"parameter {param_index} of group {group_index}"] = (
                f"{param.dtype} {tuple(param.shape)}{suffix}"
            )
    return config


def check_rank_consistency(
    metadata: RankMetadata, process_groups: Sequence[Any], device: torch.device
) -> list[list[int]]:
    """Returns the union of all ranks' `missing_grads`. Raises on all ranks, or on none."""
    metadata_by_rank = _gather_if_different(metadata, process_groups, device)
    for rank, other in metadata_by_rank.items():
        if other.error:
            raise RuntimeError(f"Rank {rank} cannot take the step: {other.error}")
    (first_rank, first), *others = metadata_by_rank.items()
    for rank, other in others:
        for name in first.config | other.config:
            expected, actual = first.config.get(name, "absent"), other.config.get(name, "absent")
            if actual != expected:
                raise RuntimeError(
                    "Ranks must have the same model and optimizer settings, but "
                    f"{name} is {expected} on rank {first_rank} and {actual} on rank {rank}"
                )
    by_group = zip(*(other.missing_grads for other in metadata_by_rank.values()), strict=True)
    return [sorted(set().union(*indices)) for indices in by_group]


def _gather_if_different(
    metadata: RankMetadata, process_groups: Sequence[Any], device: torch.device
) -> dict[int, RankMetadata]:
    """Compares digests first, and returns only this rank's metadata if all are equal."""
    digest = int.from_bytes(hashlib.blake2b(repr(metadata).encode(), digest_size=7).digest())
    extremes = torch.tensor([digest, -digest], device=device)
    for process_group in process_groups:
        dist.all_reduce(extremes, dist.ReduceOp.MAX, process_group)
    maximum, negated_minimum = extremes.tolist()
    metadata_by_rank = {dist.get_rank(): metadata}
    for process_group in process_groups if maximum != -negated_minimum else ():
        gathered: list[Any] = [None] * process_group.size()
        dist.all_gather_object(gathered, metadata_by_rank, process_group)
        metadata_by_rank = dict(sorted(item for part in gathered for item in part.items()))
    return metadata_by_rank
