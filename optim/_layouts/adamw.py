"""The format of AdamW's state."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from optim import _checkpoint
from optim._algorithm.adamw import AdamWState, compute_update_norms
from optim._algorithm.state import Hyperparameters, StateSpec, TensorSpec
from optim._state.blocks import BlockGrid, create_flat_grid, view_as_real
from optim._state.bucket import Bucket, BucketKey, StateDict
from optim._state.sharded_state import distribute_like, to_local
from optim._validation import Options


@dataclass(frozen=True)
class AdamWLayout:
    """torch's format: moments with the shape, dtype and placement of their parameter."""

    amsgrad: bool
    maximize: bool
    defaults: Options = field(compare=False)

    def check_params(self, options: Options) -> None:
        pass

    def partition_param(self, options: Options, param_index: int) -> list[BlockGrid]:
        return [create_flat_grid(to_local(options["params"][param_index]), param_index)]

    def assign_blocks(self, params: Sequence[Tensor], grids: list[BlockGrid]) -> list[BlockGrid]:
        return grids

    def describe_method(self, key: BucketKey) -> str:
        return "AdamW"

    def compute_update_norms(self, bucket: Bucket, hyper: Hyperparameters) -> Tensor:
        return compute_update_norms(AdamWState(**bucket.state), hyper)

    def get_state_spec(self, key: BucketKey) -> StateSpec:
        names = ("exp_avg", "exp_avg_sq", *(("max_exp_avg_sq",) if self.amsgrad else ()))
        moment_spec = TensorSpec(key.shape, key.dtype, is_elementwise=True)
        return {"step": TensorSpec((1, 1), torch.float32), **dict.fromkeys(names, moment_spec)}

    def wrap_state(self, param: Tensor, grid: BlockGrid, spec: StateSpec, views: StateDict) -> StateDict:
        def view_like_param(view: Tensor) -> Tensor:
            view = view.view(view_as_real(to_local(param)).shape)
            return distribute_like(torch.view_as_complex(view) if param.is_complex() else view, param)

        return {
            name: view_like_param(view) if spec[name].is_elementwise else view.view(())
            for name, view in views.items()
        }

    def encode_group(self, saved: Options, entries: Mapping[Tensor, StateDict]) -> None:
        # torch's kernels expect `step` on the host, and the moments in the parameter's memory format.
        for param, entry in entries.items():
            for name, value in entry.items():
                if name == "step":
                    entry[name] = value.cpu()
                elif not param.is_contiguous() and value.shape == param.shape:
                    entry[name] = torch.empty_like(param, requires_grad=False).copy_(value)

    def decode_group(self, saved: Options, entries: Mapping[Tensor, StateDict], current: Options) -> Options:
        _checkpoint.check_required_keys(saved, ("lr", "betas", "eps", "weight_decay", "amsgrad"), "AdamW")
        for entry in entries.values():
            if "step" in entry:
                entry["step"] = torch.as_tensor(entry["step"])
        return {**self.defaults, **saved, "decoupled_weight_decay": True}
