"""What the optimizers that update blocks of matrices share: Shampoo, its subclasses, and Muon."""

from typing import Any

from torch.optim.optimizer import ParamsT

from optim._checkpoint import Checkpoint
from optim._execution.compiler import CompileOption, Compiler
from optim._execution.dispatch import create_shampoo_executors
from optim._execution.executor import Executor
from optim._layouts.matrix_view import MATRIX_VIEW_DEFAULTS
from optim._optimizer import BucketedOptimizer
from optim._state.group import GroupState
from optim._validation import Options, check_choice


class BlockOptimizer(BucketedOptimizer):
    """A subclass implements `_check_options`, and `_create_layout` with a `ShampooLayout`."""

    _divides_blocks = True

    def __init__(
        self, params: ParamsT, defaults: Options, compile: CompileOption, fused: bool, process_group: Any
    ) -> None:
        check_choice("fused", fused, (False, True))
        self._fused, self._process_group = fused, process_group
        for name, default in MATRIX_VIEW_DEFAULTS.items():
            if defaults[name] == default:
                del defaults[name]
        super().__init__(params, defaults, compile)

    def full_state_dict(self) -> Checkpoint:
        """Returns `state_dict()` with the state of all ranks, for `torch.save`. All ranks must call it."""
        checkpoint = self.state_dict()
        for saved, options in zip(checkpoint["param_groups"], self.param_groups, strict=True):
            for key, param in zip(saved["params"], options["params"], strict=True):
                entry = checkpoint["state"].get(key, {})
                entry |= {
                    name: self._distributor.gather_full_tensor(value, param) for name, value in entry.items()
                }
        return checkpoint

    def _create_executors(self, group: GroupState, compiler: Compiler) -> list[Executor]:
        configs = {bucket: group.layout.get_update_config(bucket.key) for bucket in group.buckets}
        exchanges = self._distributor.create_exchanges(self.param_groups[group.index]["params"], group.grids)
        return create_shampoo_executors(
            configs, self._fused, compiler, self._workspace, self._distributor, exchanges
        )
