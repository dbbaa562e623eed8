"""Shampoo's arguments, defaults and refresh schedule. The formulas are in `_algorithm/update.py`."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from optim._block_optimizer import BlockOptimizer
from optim._checkpoint import FORMAT_VERSION, FORMAT_VERSIONS
from optim._execution.batched import compute_tensor_amax
from optim._execution.compiler import CompileOption
from optim._execution.packing import ParamsAndGrads
from optim._layouts.shampoo import ShampooLayout
from optim._misplaced_options import check_misplaced_options, remove_misplaced_options
from optim._validation import Options, check_choice, check_hyperparameters, check_integer
from optim.configs import CONFIG_TYPES, Grafting, PreconditionerConfig, RootInvShampooPreconditionerConfig


class Shampoo(BlockOptimizer):
    """Shampoo (Gupta, Koren and Singer, ICML 2018) over batches of blocks, compiled through inductor_ext.

    Args:
        params: Parameters, named parameters or parameter groups.
        lr: The learning rate.
        betas: The decay rate of the momentum, and that of the factors and second moments. `betas[1]=1`
            accumulates without decay, as AdaGrad does.
        eps: Added to each factor's eigenvalues. For SOAP and `precondition=False`, it is also Adam's eps.
            For the Muon config, it is a lower bound on the momentum's norm.
        weight_decay: The weight decay, which is multiplied by `lr` if it is decoupled.
        max_preconditioner_dim: Matrices are partitioned into blocks with at most this many rows and columns.
        precondition_frequency: The number of steps between refreshes of the inverse roots or eigenvectors.
        start_preconditioning_step: The step of the first refresh. Earlier steps take the grafting direction.
        grafting: The method whose step determines the norm of each block's step. "rms" gives each block a
            root mean square of 0.2, and needs no state.
        preconditioner_config: The variant of the method, with its solver, damping and state dtypes.
        precondition: False gives plain AdamW. It is meant for parameter groups.
        batch_dims: How many leading dimensions index independent matrices. "auto" takes the last two
            dimensions as the matrix if both are at least 32, and otherwise 0, as for a convolution.
        split_sizes: The row counts of a fused weight's parts, which get separate blocks. In a group, this
            option, `batch_dims` and `column_split_sizes` can be lists with one entry per parameter.
        column_split_sizes: The same for columns.
        nesterov: Uses Nesterov's momentum.
        decoupled_weight_decay: False adds `weight_decay * W` to the gradient instead.
        maximize: Maximizes the objective.
        compile: False runs the same functions eagerly. A dict holds options of the inductor_ext backend.
        fused: On a GPU, updates float32 parameters with Triton kernels inside a CUDA graph.
        process_group: Ranks with equal parameters and gradients, as under DDP, that divide the blocks.
        format_version: 1 gives the state layout of a distributed checkpoint of that version.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 3e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.8, 0.9),
        eps: float = 1e-12,
        weight_decay: float = 0.0,
        *,
        max_preconditioner_dim: int = 1024,
        precondition_frequency: int = 10,
        start_preconditioning_step: int = 1,
        grafting: Grafting = "adam",
        preconditioner_config: PreconditionerConfig = RootInvShampooPreconditionerConfig(),
        precondition: bool = True,
        batch_dims: int | Literal["auto"] = "auto",
        split_sizes: Sequence[int] | None = None,
        column_split_sizes: Sequence[int] | None = None,
        nesterov: bool = False,
        decoupled_weight_decay: bool = True,
        maximize: bool = False,
        compile: CompileOption = True,
        fused: bool = False,
        process_group: "torch.distributed.ProcessGroup | None" = None,
        format_version: int = FORMAT_VERSION,
    ) -> None:
        defaults: Options = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "max_preconditioner_dim": max_preconditioner_dim,
            "precondition_frequency": precondition_frequency,
            "start_preconditioning_step": start_preconditioning_step,
            "grafting": grafting,
            "preconditioner_config": preconditioner_config,
            "precondition": precondition,
            "batch_dims": batch_dims,
            "split_sizes": split_sizes,
            "column_split_sizes": column_split_sizes,
            "nesterov": nesterov,
            "decoupled_weight_decay": decoupled_weight_decay,
            "maximize": maximize,
            "step": 0,
            # Not only in the saved form, since torch restores a flattened checkpoint by the live keys.
            "format_version": format_version,
        }
        super().__init__(params, defaults, compile, fused, process_group)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for options in (self.defaults, *self.param_groups):  # updates older pickles
            options.setdefault("format_version", 1)
            remove_misplaced_options(options)

    def _check_options(self, options: Options, *, allow_sync: bool) -> None:
        check_misplaced_options(options)
        check_hyperparameters(options, allow_beta2_of_1=True, allow_sync=allow_sync)
        check_choice("format_version", options["format_version"], FORMAT_VERSIONS)
        check_integer("step", options["step"], minimum=0)
        for name in ("max_preconditioner_dim", "precondition_frequency", "start_preconditioning_step"):
            check_integer(name, options[name])
        check_choice("grafting", options["grafting"], ("adam", "adagrad", "sgd", "rms", None))
        for name in ("precondition", "nesterov", "decoupled_weight_decay", "maximize"):
            check_choice(name, options[name], (False, True))
        if type(config := options["preconditioner_config"]) not in CONFIG_TYPES:
            names = ", ".join(each.__name__ for each in CONFIG_TYPES)
            raise TypeError(
                f"preconditioner_config must be an instance of one of {names}, but got {config!r}"
            )

    def _create_layout(self, options: Options, group_index: int) -> ShampooLayout:
        return ShampooLayout.from_options(options, group_index, self._distributor, self.defaults)

    def _step_group(self, index: int, tensors: ParamsAndGrads, is_refresh_step: bool = False) -> None:
        options = self.param_groups[index]
        if self._is_allocation_step(options, tensors):
            return
        step, start = options["step"] + 1, options["start_preconditioning_step"]
        is_refresh_step = step == start or (step > start and step % options["precondition_frequency"] == 0)
        super()._step_group(index, tensors, is_refresh_step)
        options["step"] = step

    def _is_allocation_step(self, options: Options, tensors: ParamsAndGrads) -> bool:
        """Whether this is the step with which `get_state_dict` creates the state of a new optimizer.

        Counting it would spend the first refresh on factors that are zero.
        """
        lr = options["lr"]
        if options["step"] or (torch.is_tensor(lr) and not lr.is_cpu) or lr != 0:
            return False
        return not self._distributor.reduce_max(
            compute_tensor_amax(tensors.grads, tensors.params[0].device)
        ).any()
