"""The `torch.optim.Optimizer` protocol over bucketed state, which all optimizers share."""

import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from optim._algorithm.precision import get_float32_matmul_dtype
from optim._algorithm.state import Hyperparameters
from optim._checkpoint import VERSION_1_ADVICE, Checkpoint, match_param_groups
from optim._distributed.distributor import Distributor, ProcessGroupDistributor
from optim._execution.compiler import CompileOption, Compiler
from optim._execution.executor import Executor
from optim._execution.packing import ParamsAndGrads
from optim._execution.status import StatusMonitor
from optim._execution.workspace import Workspace
from optim._explain import Explanation, explain_optimizer
from optim._state.group import GroupState, Layout
from optim._state.sharded_state import is_dtensor
from optim._validation import Options, check_cuda_graph_capture, check_grads, check_params

_GRAFTING_EPS = 1e-8


class BucketedOptimizer(torch.optim.Optimizer):
    """A subclass implements `_check_options`, `_create_layout` and `_create_executors`.

    If it has a schedule, it also extends `_step_group`.
    """

    # Whether ranks divide the blocks. If not, each rank updates its own shard or replica.
    _divides_blocks = False
    # Pickles hold the next four attributes by name. Older pickles lack some of them.
    _compile: CompileOption
    _compile_by_group: dict[int, CompileOption]
    _fused = False
    _process_group: Any = None

    def __init__(self, params: ParamsT, defaults: Options, compile: CompileOption) -> None:
        self._compile, self._compile_by_group = compile, {}
        Compiler(compile, self._fused)  # validates the option
        self._check_options({**defaults, "params": []}, allow_sync=True)
        self._distributor = Distributor()
        self._reset_execution()
        super().__init__(params, defaults)

    def _check_options(self, options: Options, *, allow_sync: bool) -> None:
        """Raises for an invalid option. Tensors on a GPU are read only with `allow_sync`."""
        raise NotImplementedError

    def _create_layout(self, options: Options, group_index: int) -> Layout:
        raise NotImplementedError

    def _create_executors(self, group: GroupState, compiler: Compiler) -> list[Executor]:
        raise NotImplementedError

    def _get_hyperparameters(self, options: Options) -> Hyperparameters:
        beta1, beta2 = options["betas"]
        # A group that is not preconditioned is AdamW, whose `eps` is that of the second moment.
        grafting_eps: Any = _GRAFTING_EPS if options.get("precondition") else options["eps"]
        return Hyperparameters(
            lr=options["lr"],
            beta1=beta1,
            beta2=beta2,
            eps=options["eps"],
            weight_decay=options["weight_decay"],
            grafting_eps=grafting_eps,
        )

    # Groups

    def add_param_group(self, param_group: Options) -> None:
        super().add_param_group(param_group)
        index = len(self.param_groups) - 1
        try:
            self._check_options(param_group, allow_sync=True)
            check_params(param_group, index)
            self._create_layout(param_group, index).check_params(param_group)
            self._register_params()
            self._get_group(index)
        except BaseException:
            self.param_groups.pop()
            self._compile_by_group.pop(index, None)
            self._register_params()
            raise

    def _register_params(self) -> None:
        self._has_dtensors = any(
            is_dtensor(param) for options in self.param_groups for param in options["params"]
        )
        is_distributed = self._divides_blocks and (self._has_dtensors or self._process_group is not None)
        if is_distributed and not isinstance(self._distributor, ProcessGroupDistributor):
            self._distributor = ProcessGroupDistributor(self._process_group)
        self._distributor.register_params(self.param_groups)

    def _get_group(self, index: int) -> tuple[GroupState, Compiler]:
        while len(self._groups) <= index:
            new_index = len(self._groups)
            # It leaves the group, since a flattened checkpoint must hold every key of a live group.
            if "compile" in self.param_groups[new_index]:
                self._compile_by_group[new_index] = self.param_groups[new_index].pop("compile")
            compiler = Compiler(self._compile_by_group.get(new_index, self._compile), self._fused)
            self._groups.append((GroupState(new_index), compiler))
        return self._groups[index]

    def _reset_execution(self) -> None:
        """Drops all that is derived from `param_groups` and `state`. Blocks keep their owners."""
        self._groups: list[tuple[GroupState, Compiler]] = []
        self._executors: dict[int, tuple[object, list[Executor]]] = {}
        self._workspace = Workspace()
        self._status_monitor = StatusMonitor()
        self._step_outside_dynamo = torch.compiler.disable(torch.no_grad()(BucketedOptimizer._step))

    # The step

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates the parameters that have a gradient, and returns the result of `closure`."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._step_outside_dynamo(self)
        return loss

    def _step(self) -> None:
        all_tensors = self._collect_checked_tensors()
        for index, tensors in enumerate(all_tensors):
            self._update_buckets(index, tensors.grads)
        buckets = [bucket for group, _ in self._groups for bucket in group.buckets]
        for index, tensors in enumerate(all_tensors):
            params = self.param_groups[index]["params"]
            if written := [
                param for param, grad in zip(params, tensors.grads, strict=True) if grad is not None
            ]:
                written += (
                    tensor for bucket in self._groups[index][0].buckets for tensor in bucket.state.values()
                )
                # Fused kernels, and writes to a DTensor's local shard, do not do this themselves.
                torch.autograd.graph.increment_version(written)
                self._step_group(index, tensors)
        self._status_monitor.poll(buckets, self.param_groups)

    def _collect_checked_tensors(self) -> list[ParamsAndGrads]:
        """Raises, on all ranks, for anything that would make the step fail after it has changed state."""
        check_cuda_graph_capture(self)
        with self._distributor.broadcast_errors():
            for index, options in enumerate(self.param_groups):
                self._check_options(options, allow_sync=False)
                check_grads(options, index)
            all_tensors = [
                ParamsAndGrads.from_params(each["params"], self._has_dtensors) for each in self.param_groups
            ]
        if self._distributor.process_groups:
            skipped = self._distributor.check_step(self, [each.grads for each in all_tensors])
            for index, param_index in skipped:
                all_tensors[index].grads[param_index] = None
            self._status_monitor.record_missing_grads(skipped, self.param_groups)
        return all_tensors

    def _update_buckets(self, index: int, grads: list[Any]) -> None:
        options = self.param_groups[index]
        self._get_group(index)[0].update_buckets(
            self._create_layout(options, index), options, self.state, grads
        )

    def _step_group(self, index: int, tensors: ParamsAndGrads, is_refresh_step: bool = False) -> None:
        hyper = self._get_hyperparameters(self.param_groups[index])
        for executor in self._get_executors(index):
            executor.step(tensors, hyper, is_refresh_step)

    def _get_executors(self, index: int) -> list[Executor]:
        group, compiler = self._get_group(index)
        key = (
            group.layout,
            group.buckets,
            [get_float32_matmul_dtype(device) for device in {bucket.key.device for bucket in group.buckets}],
            compiler.allows_custom_kernels(),
            self._distributor.process_groups,
        )
        if index not in self._executors or self._executors[index][0] != key:
            self._executors.pop(index, None)  # frees the old buckets first
            self._executors[index] = key, self._create_executors(group, compiler) if group.buckets else []
        return self._executors[index][1]

    # Diagnostics

    def explain(self) -> Explanation:
        """Describes the parameters' blocks and state, and after a step, the buckets and their graphs."""
        groups, buckets = [], []
        for index, options in enumerate(self.param_groups):
            group, compiler = self._get_group(index)
            executors = {bucket: each for each in self._get_executors(index) for bucket in each.buckets}
            groups.append((options, self._create_layout(options, index)))
            buckets += [
                (bucket, executors[bucket], compiler, self._get_hyperparameters(options))
                for bucket in group.buckets
            ]
        return explain_optimizer(groups, buckets)

    def get_metrics(self) -> dict[str, float]:
        """Returns numbers to log, for the blocks of this rank. It waits for the device.

        The keys are:
            skipped_update_count: Parameter updates that were skipped since construction or loading.
            failed_refresh_count: Refreshes of one side of one block that failed in that time.
            update_rms: The root mean square of the latest update, without `lr` and weight decay.
        """
        self._status_monitor.flush(self.param_groups)
        square_sum, element_count = 0.0, 0
        for group, _ in self._groups:
            values = self._get_hyperparameters(self.param_groups[group.index])
            for bucket in group.buckets:
                hyper = Hyperparameters(
                    *self._workspace.pack_hyperparameters(group.index, values, bucket.key.device)
                )
                square_sum += group.layout.compute_update_norms(bucket, hyper).square().sum().item()
                element_count += len(bucket.blocks) * math.prod(bucket.key.shape)
        return {
            "skipped_update_count": self._status_monitor.skipped_update_count,
            "failed_refresh_count": self._status_monitor.failed_refresh_count,
            "update_rms": math.sqrt(square_sum / max(1, element_count)),
        }

    # Checkpoints and pickles

    def state_dict(self) -> Checkpoint:
        def encode(_: object, checkpoint: Checkpoint) -> Checkpoint:
            state = {key: dict(entry) for key, entry in checkpoint["state"].items() if entry}
            for index, (saved, options) in enumerate(
                zip(checkpoint["param_groups"], self.param_groups, strict=True)
            ):
                self._create_layout(options, index).encode_group(
                    saved, _select_entries(state, saved, options)
                )
            return checkpoint | {"state": state}

        # As the first hook, so that users' hooks see the finished checkpoint.
        with self.register_state_dict_post_hook(encode, prepend=True):
            return super().state_dict()

    def load_state_dict(self, state_dict: Checkpoint) -> None:
        # The state bypasses torch's loading, which would cast it to the parameter's dtype. Hooks do that
        # after users' pre-hooks and before their post-hooks.
        state: defaultdict[Tensor, Any] = defaultdict(dict)
        previous = [(self.param_groups, self.state)]  # emptied once the checkpoint is installed

        def decode(_: object, checkpoint: Checkpoint) -> Checkpoint:
            param_groups = match_param_groups(checkpoint, self.param_groups, self.defaults)
            saved_state = {key: dict(entry) for key, entry in checkpoint["state"].items()}
            groups = []
            for index, (saved, options) in enumerate(
                zip(checkpoint["param_groups"], param_groups, strict=True)
            ):
                entries = _select_entries(saved_state, saved, options)
                groups.append(self._create_layout(options, index).decode_group(saved, entries, options))
                loaded = groups[-1] | {"params": options["params"]}
                self._check_options(loaded, allow_sync=True)
                try:
                    GroupState(index).check_state(self._create_layout(loaded, index), loaded, entries)
                except ValueError as error:
                    if loaded.get("format_version") != options.get("format_version"):
                        error.add_note(VERSION_1_ADVICE)
                    raise
                state.update(entries)
            self.param_groups = param_groups
            return {"state": {}, "param_groups": groups}

        def install_state(_: object) -> None:
            self.state = state
            del previous[0]
            with torch.no_grad():
                for index, options in enumerate(self.param_groups):
                    self._update_buckets(index, [None] * len(options["params"]))

        try:
            with (
                self.register_load_state_dict_pre_hook(decode),
                self.register_load_state_dict_post_hook(install_state, prepend=True),
            ):
                super().load_state_dict(state_dict)
        finally:
            # After an exception, the options and the state are both the old ones or both the loaded ones.
            if previous and self.param_groups is not previous[0][0]:
                self.param_groups, self.state = previous[0]
                self._reset_execution()

    def __getstate__(self) -> dict[str, Any]:
        # Pickle would write a whole bucket for each of its views.
        state = {
            param: {
                name: value.clone() if isinstance(value, Tensor) else value for name, value in entry.items()
            }
            for param, entry in self.state.items()
        }
        attributes = {
            name: getattr(self, name)
            for name in ("_compile", "_compile_by_group", "_fused", "_process_group")
        }
        return {**super().__getstate__(), "state": defaultdict(dict, state), **attributes}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Called by pickle, and by torch's `load_state_dict`."""
        defaults = dict(state.get("defaults") or self.defaults)
        try:
            super().__setstate__(state)
        finally:
            self.defaults = defaults  # torch adds an option of its own
        vars(self).setdefault("_compile_by_group", {})
        vars(self).setdefault("_distributor", Distributor())
        self._register_params()
        self._reset_execution()
        self._get_group(len(self.param_groups) - 1)


def _select_entries(saved_state: dict[Any, Any], saved: Options, options: Options) -> dict[Tensor, Any]:
    """The entries of one saved group, by live parameter."""
    pairs = zip(saved["params"], options["params"], strict=True)
    return {param: saved_state[key] for key, param in pairs if key in saved_state}
