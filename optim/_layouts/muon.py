"""The format of Muon's state. It is Shampoo's without factors, and the groups hold torch's option names."""

import sys
from collections.abc import Mapping
from typing import Self

import torch
from torch import Tensor

from optim import _checkpoint
from optim._algorithm.scaled_tensor import compute_amax, normalize_blocks
from optim._distributed.distributor import Distributor
from optim._layouts.matrix_view import MATRIX_VIEW_DEFAULTS
from optim._layouts.shampoo import ShampooLayout
from optim._state.bucket import StateDict
from optim._state.sharded_state import is_dtensor
from optim._validation import Options, describe_param
from optim.configs import TorchMuonConfig

# The options that determine the state, besides those of the matrix view.
_FORMAT_OPTIONS = ("precondition", "max_preconditioner_dim")


class MuonLayout(ShampooLayout):
    @classmethod
    def from_options(
        cls, options: Options, group_index: int, distributor: Distributor, defaults: Options
    ) -> Self:
        config = TorchMuonConfig(
            newton_schulz_steps=options["ns_steps"],
            coefficients=tuple(options["ns_coefficients"]),
            adjust_lr_fn=options["adjust_lr_fn"],
        )
        shampoo_options = options | {
            "preconditioner_config": config,
            "max_preconditioner_dim": options["max_preconditioner_dim"] or sys.maxsize,
            "grafting": None,
            "decoupled_weight_decay": True,
            "maximize": False,
            "precondition_frequency": 1,
        }
        return super().from_options(shampoo_options, group_index, distributor, defaults)

    def encode_group(self, saved: Options, entries: Mapping[Tensor, StateDict]) -> None:
        pass

    def decode_group(self, saved: Options, entries: Mapping[Tensor, StateDict], current: Options) -> Options:
        if "format_version" not in saved and "ns_steps" in saved:  # torch.optim.Muon wrote it
            names = "format_version", "max_preconditioner_dim", *MATRIX_VIEW_DEFAULTS
            saved = saved | {name: current[name] for name in names if name in current}
            saved["precondition"] = True
            self._check_saved_value(current, 0, "precondition", True, current["precondition"])
            for index, param in enumerate(current["params"]):
                if "momentum_buffer" in entries.get(param, {}):
                    entries[param] |= self._convert_momentum(
                        current, index, entries[param].pop("momentum_buffer")
                    )
        _checkpoint.check_format_version(saved)
        _checkpoint.check_required_keys(saved, self.defaults.keys() - MATRIX_VIEW_DEFAULTS.keys(), "Muon")
        for name in _FORMAT_OPTIONS:
            self._check_saved_value(current, 0, name, saved[name], current[name])
        self._check_saved_views(saved, current)
        return saved

    def _convert_momentum(self, options: Options, param_index: int, momentum: Tensor) -> StateDict:
        """Returns the state that corresponds to torch's `momentum_buffer`."""
        param = options["params"][param_index]
        if is_dtensor(momentum) or momentum.shape != param.shape:
            raise ValueError(
                f"The state of {describe_param(options, self.group_index, param_index)} does not match: "
                "momentum_buffer must be an unsharded tensor of that shape, "
                f"but is a {type(momentum).__name__} of shape {tuple(momentum.shape)}"
            )
        matrix = momentum.to(torch.promote_types(momentum.dtype, torch.float32))
        state: StateDict = {}
        for grid in self.partition_param(options, param_index):
            blocks = torch.stack([block.rect.read(matrix) for block in grid.blocks])
            data, scale = normalize_blocks(blocks, compute_amax(blocks))
            views = {"momentum": data, "momentum_scale": scale, "step": torch.ones_like(scale).long()}
            state |= self.wrap_state(param, grid, {}, views)
        return state
