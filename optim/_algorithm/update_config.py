"""The constants of a Shampoo step for one shape, dtype and device, and the state that such a step needs."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from optim._algorithm.preconditioners import Preconditioner
from optim._algorithm.state import ShampooState, Side, SideState, StateSpec, TensorSpec, get_scaled_spec


class UpdateConfig(NamedTuple):
    """Compiled functions take it as a constant, so it holds no sizes: blocks of all shapes share a graph."""

    preconditioner: Preconditioner | None  # None for vectors, and with `precondition=False`
    dtype: torch.dtype  # of the elementwise arithmetic
    momentum_dtype: torch.dtype
    grafting_dtype: torch.dtype
    grafting: str | None
    nesterov: bool
    decoupled_weight_decay: bool
    maximize: bool

    @property
    def sides(self) -> tuple[Side, ...]:
        return self.preconditioner.sides if self.preconditioner else ()

    def get_factor_sizes(self, shape: tuple[int, int]) -> dict[Side, int]:
        return {side: shape[side == "right"] for side in self.sides}

    def get_state_spec(self, shape: tuple[int, int]) -> StateSpec:
        spec = {
            "step": TensorSpec((1, 1), torch.int64),
            "seed": TensorSpec((1, 1), torch.int64, "block_seed", is_saved=False),
            "status": TensorSpec((1, 1), torch.int64, is_saved=False),
            "param_amax": TensorSpec((1, 1), self.dtype, is_saved=False),
        }
        spec |= get_scaled_spec("momentum", TensorSpec(shape, self.momentum_dtype, is_elementwise=True))
        if self.grafting in ("adam", "adagrad"):
            spec |= get_scaled_spec("grafting", TensorSpec(shape, self.grafting_dtype, is_elementwise=True))
        if preconditioner := self.preconditioner:
            spec["update_norm"] = TensorSpec((1, 1), torch.float64, is_saved=False)
            spec |= preconditioner.get_block_spec(shape)
            for side, size in self.get_factor_sizes(shape).items():
                side_spec = {
                    **get_scaled_spec(
                        "factor", TensorSpec((size, size), preconditioner.config.factor_matrix_dtype)
                    ),
                    **preconditioner.get_side_spec(size),
                    "ready": TensorSpec((1, 1), torch.bool),
                    "failures": TensorSpec((1, 1), torch.int32),
                }
                spec |= {f"{side}_{key}": tensor_spec for key, tensor_spec in side_spec.items()}
        return spec

    def view_state(self, tensors: Mapping[str, Tensor]) -> ShampooState:
        """`tensors` has the keys of `get_state_spec`."""
        matrix_key = self.preconditioner.matrix_key if self.preconditioner else ""
        sides = {side: SideState.from_tensors(tensors, side, matrix_key) for side in self.sides}
        return ShampooState.from_tensors(tensors, sides)
