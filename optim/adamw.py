"""AdamW with the arguments, results and checkpoints of `torch.optim.AdamW`."""

from torch import Tensor
from torch.optim.optimizer import ParamsT

from optim._execution.adamw import AdamWExecutor
from optim._execution.compiler import CompileOption, Compiler
from optim._execution.executor import Executor
from optim._layouts.adamw import AdamWLayout
from optim._optimizer import BucketedOptimizer
from optim._state.group import GroupState
from optim._validation import Options, check_hyperparameters


class AdamW(BucketedOptimizer):
    """`torch.optim.AdamW`, compiled through inductor_ext, or with torch's fused kernel where that is faster.

    Args:
        params: Parameters, named parameters or parameter groups.
        lr: The learning rate.
        betas: The decay rates of the first and the second moment.
        eps: Added to the square root of the second moment.
        weight_decay: The decoupled weight decay, which is multiplied by `lr`.
        amsgrad: Divides by the largest second moment so far.
        maximize: Maximizes the objective.
        foreach: Accepted and saved, but ignored.
        capturable: Allows `step()` inside a CUDA graph capture.
        differentiable: Must be False.
        fused: Accepted and saved, but ignored.
        compile: False runs the step eagerly. A dict holds options of the inductor_ext backend.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        compile: CompileOption = True,
    ) -> None:
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "amsgrad": amsgrad,
            "maximize": maximize,
            "foreach": foreach,
            "capturable": capturable,
            "differentiable": differentiable,
            "fused": fused,
            "decoupled_weight_decay": True,
        }
        super().__init__(params, defaults, compile)

    def _check_options(self, options: Options, *, allow_sync: bool) -> None:
        check_hyperparameters(options, allow_beta2_of_1=False, allow_sync=allow_sync)
        if options["differentiable"]:
            raise ValueError("differentiable=True is not supported: use torch.optim.AdamW for that")

    def _create_layout(self, options: Options, group_index: int) -> AdamWLayout:
        return AdamWLayout(bool(options["amsgrad"]), bool(options["maximize"]), self.defaults)

    def _create_executors(self, group: GroupState, compiler: Compiler) -> list[Executor]:
        return [AdamWExecutor(group.buckets, group.layout.maximize, compiler, self._workspace)]
