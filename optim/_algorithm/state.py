"""The state and the hyperparameters of a batch of blocks, and the keys under which the state is saved."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from optim._algorithm.scaled_tensor import ScaledTensor
from optim.configs import FLOAT8

type Side = Literal["left", "right"]
type StateSpec = dict[str, TensorSpec]

# What each event adds to `ShampooState.status`, which holds both counts in one int64.
SKIPPED_GRADIENT = 1
FAILED_REFRESH = 2**32


class Hyperparameters(NamedTuple):
    """The options that a compiled step takes as one tensor, so that a new value compiles nothing."""

    lr: Tensor
    beta1: Tensor
    beta2: Tensor
    eps: Tensor
    weight_decay: Tensor
    grafting_eps: Tensor


class TensorSpec(NamedTuple):
    """One state tensor of one block."""

    shape: tuple[int, int]
    dtype: torch.dtype
    initial_value: Literal["zeros", "ones", "identity", "block_seed"] = "zeros"
    is_saved: bool = True
    is_elementwise: bool = False  # if so, it can be sharded like the parameter


def count_state_bytes(spec: StateSpec) -> int:
    """Of one block."""
    return sum(each.shape[0] * each.shape[1] * each.dtype.itemsize for each in spec.values())


def get_scaled_spec(key: str, data_spec: TensorSpec) -> StateSpec:
    """The scale starts at 0 if the data does, and at 1 otherwise."""
    scale_spec = TensorSpec((1, 1), torch.float64, "zeros" if data_spec.initial_value == "zeros" else "ones")
    return {key: data_spec, f"{key}_scale": scale_spec}


def _get_scaled(tensors: Mapping[str, Tensor], key: str) -> Any:
    return ScaledTensor(tensors[key], tensors[f"{key}_scale"]) if key in tensors else None


class SideState(NamedTuple):
    """The state for the rows ("left") or the columns ("right") of the blocks."""

    factor: ScaledTensor  # the moving average of `G G'` or `G' G`
    matrix: Tensor  # the inverse root or the eigenvectors, with entries of at most 1
    float8_scale: Tensor | None  # a float8 `matrix` must be divided by it
    root_scale: Tensor | None
    eigenvalues: ScaledTensor | None
    is_ready: Tensor  # whether a refresh has succeeded
    failure_count: Tensor  # consecutive failed refreshes

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor], side: Side, matrix_key: str) -> "SideState":
        return cls(
            factor=_get_scaled(tensors, f"{side}_factor"),
            matrix=tensors[f"{side}_{matrix_key}"],
            float8_scale=tensors.get(f"{side}_{matrix_key}_float8_scale"),
            root_scale=tensors.get(f"{side}_root_scale"),
            eigenvalues=_get_scaled(tensors, f"{side}_eigenvalues"),
            is_ready=tensors[f"{side}_ready"],
            failure_count=tensors[f"{side}_failures"],
        )


class ShampooState(NamedTuple):
    """Each tensor has the shape (block count, rows, columns)."""

    step: Tensor
    seed: Tensor  # of stochastic rounding
    status: Tensor  # counts events until the host reads and resets it
    param_amax: Tensor  # of the whole gradient that a block is a part of; set by the executor
    update_norm: Tensor | None  # of the latest preconditioned update, without `lr`
    momentum: ScaledTensor
    grafting_rms: ScaledTensor | None  # the root of Adam's or AdaGrad's second moment
    eigenbasis_rms: ScaledTensor | None  # the root of SOAP's second moment
    sides: dict[Side, SideState]

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor], sides: dict[Side, SideState]) -> "ShampooState":
        return cls(
            step=tensors["step"],
            seed=tensors["seed"],
            status=tensors["status"],
            param_amax=tensors["param_amax"],
            update_norm=tensors.get("update_norm"),
            momentum=_get_scaled(tensors, "momentum"),
            grafting_rms=_get_scaled(tensors, "grafting"),
            eigenbasis_rms=_get_scaled(tensors, "corrected_eigenvalues"),
            sides=sides,
        )


def masked_update_state_(state: Any, new_state: Any, mask: Tensor) -> None:
    """Writes the blocks in `mask`. The states are tensors, or tuples of the same structure."""
    if new_state is state:
        return
    if isinstance(state, tuple):
        for field, new_field in zip(state, new_state, strict=True):
            masked_update_state_(field, new_field, mask)
    elif state.dtype in FLOAT8:  # Inductor cannot select between float8 values
        state.copy_(torch.where(mask, new_state.float(), state.float()))
    else:
        state.copy_(torch.where(mask, new_state, state))


def count_event_(status: Tensor, event: int, mask: Tensor) -> None:
    masked_update_state_(status, status + event, mask)
