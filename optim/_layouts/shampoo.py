"""The format of Shampoo's state, which docs/reliability.md describes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from torch import Tensor

from optim import _checkpoint
from optim._algorithm.precision import choose_precision, fill_dtypes
from optim._algorithm.preconditioners import create_preconditioner
from optim._algorithm.state import Hyperparameters, StateSpec, count_state_bytes
from optim._algorithm.update import compute_update_norms
from optim._algorithm.update_config import UpdateConfig
from optim._distributed.distributor import Distributor
from optim._distributed.load_balancing import count_multiply_adds, estimate_block_cost
from optim._layouts.matrix_view import MATRIX_VIEW_DEFAULTS, get_matrix_view
from optim._misplaced_options import remove_misplaced_options
from optim._state.blocks import BlockGrid, create_flat_grid, partition_into_blocks
from optim._state.bucket import Bucket, BucketKey, StateDict
from optim._state.sharded_state import ShardedState
from optim._validation import Options, describe_param
from optim.configs import PreconditionerConfig

MAX_FACTOR_SIZE = 16_384
_LAYOUT_OPTIONS = (
    "preconditioner_config",
    "precondition",
    "max_preconditioner_dim",
    "grafting",
    "nesterov",
    "decoupled_weight_decay",
    "maximize",
    "format_version",
    "precondition_frequency",
)


@dataclass(frozen=True)
class ShampooLayout:
    """The compared fields are the options that determine the state and the compiled graphs."""

    preconditioner_config: PreconditionerConfig
    precondition: bool
    max_preconditioner_dim: int
    grafting: str | None
    nesterov: bool
    decoupled_weight_decay: bool
    maximize: bool
    format_version: int
    matrix_view_options: list[Any]
    precondition_frequency: int = field(compare=False)
    group_index: int = field(compare=False)
    distributor: Distributor = field(compare=False)
    defaults: Options = field(compare=False)
    _specs: dict[BucketKey, StateSpec] = field(default_factory=dict, compare=False)

    @classmethod
    def from_options(
        cls, options: Options, group_index: int, distributor: Distributor, defaults: Options
    ) -> Self:
        values = {name: options[name] for name in _LAYOUT_OPTIONS}
        values["matrix_view_options"] = list(map(options.get, MATRIX_VIEW_DEFAULTS))
        if (
            options["format_version"] == 1
            and getattr(config := options["preconditioner_config"], "sides", None) == "auto"
        ):
            values["preconditioner_config"] = replace(config, sides="both")
        return cls(**values, group_index=group_index, distributor=distributor, defaults=defaults)

    def partition_param(self, options: Options, param_index: int) -> list[BlockGrid]:
        param = options["params"][param_index]
        if view := get_matrix_view(options, self.group_index, param_index):
            is_auto = getattr(self.preconditioner_config, "sides", None) == "auto"
            return partition_into_blocks(
                param, param_index, self.max_preconditioner_dim, *view, limit_aspect_ratio=is_auto
            )
        return [create_flat_grid(param, param_index)]

    def assign_blocks(self, params: Sequence[Tensor], grids: list[BlockGrid]) -> list[BlockGrid]:
        def get_cost(grid: BlockGrid) -> int:
            key = BucketKey.from_grid(grid, params[grid.param_index])
            return estimate_block_cost(self.get_state_spec(key), self.count_multiply_adds(key))

        return self.distributor.assign_blocks(self.group_index, params, grids, get_cost)

    def check_params(self, options: Options) -> None:
        if self.format_version == 1 and (keys := options.keys() & MATRIX_VIEW_DEFAULTS.keys()):
            raise ValueError(
                f"format_version=1 does not support {min(keys)}. "
                "If the group is from parameter_groups, pass format_version=1 to that too."
            )
        for index, param in enumerate(options["params"]):
            is_matrix = get_matrix_view(options, self.group_index, index) is not None
            if is_matrix and param.requires_grad and self.max_preconditioner_dim > MAX_FACTOR_SIZE:
                for grid in self.partition_param(options, index):
                    self._check_factor_sizes(
                        BucketKey.from_grid(grid, param), describe_param(options, self.group_index, index)
                    )

    def _check_factor_sizes(self, key: BucketKey, param_name: str) -> None:
        size = max(self.get_update_config(key).get_factor_sizes(key.shape).values(), default=0)
        if size > MAX_FACTOR_SIZE:
            raise ValueError(
                f"max_preconditioner_dim={self.max_preconditioner_dim} gives {param_name} a factor of size "
                f"{size}, whose block would need {count_state_bytes(self.get_state_spec(key)) / 2**30:.1f} "
                f"GiB of state. The limit is {MAX_FACTOR_SIZE}."
            )

    def get_update_config(self, key: BucketKey) -> UpdateConfig:
        config = fill_dtypes(self.preconditioner_config, key.dtype, key.device)
        assert config.momentum_dtype and config.grafting_dtype
        precision = choose_precision(config, key.dtype, key.device)
        # A flat block has only the grafting direction, so it needs one.
        flat_grafting = self.grafting if self.precondition and self.grafting in ("adagrad", "sgd") else "adam"
        nesterov = bool(self.nesterov and self.precondition)
        preconditioner = (
            create_preconditioner(config, precision, key.shape, nesterov) if key.is_matrix else None
        )
        return UpdateConfig(
            preconditioner=preconditioner,
            dtype=precision.elementwise,
            momentum_dtype=config.momentum_dtype,
            grafting_dtype=config.grafting_dtype,
            grafting=self.grafting if key.is_matrix else flat_grafting,
            nesterov=nesterov,
            decoupled_weight_decay=bool(self.decoupled_weight_decay),
            maximize=bool(self.maximize),
        )

    def get_state_spec(self, key: BucketKey) -> StateSpec:
        if key not in self._specs:
            self._specs[key] = self.get_update_config(key).get_state_spec(key.shape)
        return self._specs[key]

    def describe_method(self, key: BucketKey) -> str:
        config = self.get_update_config(key)
        if not config.preconditioner:
            return {"adam": "AdamW", "adagrad": "AdaGrad", "sgd": "SGD"}[config.grafting or "adam"]
        suffix = f" ({config.sides[0]} side only)" if len(config.sides) == 1 else ""
        prefix = "KL-" if config.preconditioner.uses_kl_factors else ""
        return prefix + config.preconditioner.method_name + suffix

    def compute_update_norms(self, bucket: Bucket, hyper: Hyperparameters) -> Tensor:
        config = self.get_update_config(bucket.key)
        return compute_update_norms(config, config.view_state(bucket.state), hyper)

    def count_multiply_adds(self, key: BucketKey) -> int:
        factor_sizes = self.get_update_config(key).get_factor_sizes(key.shape).values()
        return count_multiply_adds(key.shape, factor_sizes, self.precondition_frequency)

    def wrap_state(self, param: Tensor, grid: BlockGrid, spec: StateSpec, views: StateDict) -> StateDict:
        suffix = f"_part{grid.grid_index}" if grid.grid_index else ""
        if grid.full_block_shape:
            return {
                name + suffix: ShardedState.from_blocks(grid, view, spec[name].is_elementwise)
                for name, view in views.items()
            }
        return {name + suffix: view.unflatten(0, grid.shape) for name, view in views.items()}

    def encode_group(self, saved: Options, entries: Mapping[Tensor, StateDict]) -> None:
        saved["preconditioner_config"] = _checkpoint.encode_config(self.preconditioner_config)

    def decode_group(self, saved: Options, entries: Mapping[Tensor, StateDict], current: Options) -> Options:
        _checkpoint.check_format_version(saved)
        _checkpoint.check_required_keys(saved, self.defaults.keys() - MATRIX_VIEW_DEFAULTS.keys(), "Shampoo")
        loaded = saved | {"preconditioner_config": _checkpoint.decode_config(saved["preconditioner_config"])}
        remove_misplaced_options(loaded)
        actual, expected = _get_format_options(loaded), _get_format_options(current)
        is_version_1 = loaded["format_version"] == 1
        if is_version_1:  # it keeps its layout, which had other defaults
            loaded = {name: value for name, value in loaded.items() if name not in MATRIX_VIEW_DEFAULTS}
            expected["sides"] = "both" if expected["sides"] == "auto" else expected["sides"]
        first_matrix = next((index for index, param in enumerate(current["params"]) if param.ndim >= 2), 0)
        for name, value in actual.items():
            self._check_saved_value(current, first_matrix, name, value, expected[name])
        if not is_version_1:
            self._check_saved_views(loaded, current)
        return loaded

    def _check_saved_views(self, saved: Options, current: Options) -> None:
        for index in range(len(current["params"])):
            views = (
                get_matrix_view(each | {"params": current["params"]}, self.group_index, index)
                for each in (saved, current)
            )
            self._check_saved_value(current, index, "(batch_dims, split_sizes, column_split_sizes)", *views)

    def _check_saved_value(
        self, options: Options, param_index: int, name: str, saved: Any, current: Any
    ) -> None:
        if saved != current:
            raise ValueError(
                f"The state of {describe_param(options, self.group_index, param_index)} does not match: "
                f"it was saved with {name}={saved!r}, and the optimizer has {name}={current!r}"
            )


def _get_format_options(options: Options) -> dict[str, Any]:
    """The options that determine the keys, shapes and dtypes of the state."""
    config = options["preconditioner_config"]
    return {
        "precondition": options["precondition"],
        "preconditioner_config": type(config).__name__,
        "max_preconditioner_dim": options["max_preconditioner_dim"],
        "grafting": options["grafting"],
        "sides": getattr(config, "sides", None),
        **config.dtypes(),
    }
