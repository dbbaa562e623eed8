"""Traces a step's function into one graph, without Dynamo."""

import contextlib
import random
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch.fx import traceback as fx_traceback
from torch.overrides import TorchFunctionMode

from inductor_ext import _compat
from inductor_ext._fx.effects import get_mutated_arguments
from inductor_ext._fx.provenance import is_library_file
from inductor_ext._step.pytree import map_leaves
from inductor_ext._step.symbolic import Dynamic, SymbolicInputs
from inductor_ext._step.tensor_spec import TensorSpec

# Any other object could contain a fake tensor, or a number that depends on data.
_CONSTANT_RESULT_TYPES = (type(None), int, float, str, torch.dtype, torch.device)


@dataclass(frozen=True)
class OutputIndex:
    """A placeholder for one output of the graph in the function's nested result."""

    index: int


@dataclass(frozen=True)
class Trace:
    module: fx.GraphModule
    example_inputs: list[torch.SymInt | torch.Tensor]
    symbolic_inputs: SymbolicInputs
    result_template: Any
    """The function's result, with an `OutputIndex` for each tensor."""

    def find_mutated_inputs(self) -> set[int]:
        """Returns the indices of the tensor arguments that the graph writes to."""
        targets: list[fx.Node] = []
        for node in self.module.graph.nodes:
            fx.map_arg(get_mutated_arguments(node), targets.append)
        mutated = set(map(_get_storage_id, targets))
        inputs = filter(None, map(_get_storage_id, self.module.graph.find_nodes(op="placeholder")))
        return {index for index, storage_id in enumerate(inputs) if storage_id in mutated}


def _get_storage_id(node: fx.Node) -> int | None:
    value = node.meta.get("val")
    return _compat.get_storage_id(value) if isinstance(value, torch.Tensor) else None


@contextlib.contextmanager
def trace_function(
    function: Callable[..., Any],
    arguments: Any,
    specs: Sequence[TensorSpec],
    dynamic: Dynamic,
    *,
    record_sources: bool = False,
) -> Iterator[Trace]:
    """Yields the trace of `function`, inside the context in which it must be compiled.

    Args:
        function: The function to trace.
        arguments: `(args, kwargs)` with a `TensorSpec` in place of each tensor.
        specs: Those specs, in order.
        dynamic: As for `compile_step`.
        record_sources: Whether to give each node the line of the user's code that created it.
    """
    result_template = None

    def call_with_flat_tensors(*tensors: torch.Tensor) -> list[torch.Tensor]:
        nonlocal result_template
        remaining = iter(tensors)
        args, kwargs = map_leaves(arguments, TensorSpec, lambda _: next(remaining))
        input_storages = set(map(_compat.get_storage_id, tensors))
        outputs: list[torch.Tensor] = []

        def collect_output(output: Any) -> Any:
            if isinstance(output, _CONSTANT_RESULT_TYPES):
                return output
            if not isinstance(output, torch.Tensor):
                raise TypeError(
                    "a compiled step returns tensors, constants, and tuples, lists and dicts of them, "
                    f"but got a {type(output).__name__}"
                )
            # A view of an input would be rebuilt at the traced storage offset, which varies between calls.
            outputs.append(output.clone() if _compat.get_storage_id(output) in input_storages else output)
            return OutputIndex(len(outputs) - 1)

        with _StackTraceMode() if record_sources else contextlib.nullcontext():
            result = function(*args, **kwargs)
        result_template = map_leaves(result, object, collect_output)
        return outputs

    with (
        _compat.get_compile_lock(),
        _preserve_rng_state(specs),
        torch.inference_mode(False),
        torch.no_grad(),
        _compat.disable_autocast(),
        _compat.use_new_fake_mode() as fake_mode,
    ):
        inputs = SymbolicInputs(specs, dynamic, fake_mode)
        with fx_traceback.preserve_node_meta(record_sources):
            module = _compat.trace_to_graph(call_with_flat_tensors, inputs.tensors)
        yield Trace(module, [*inputs.add_size_inputs(module), *inputs.tensors], inputs, result_template)


@contextlib.contextmanager
def _preserve_rng_state(specs: Sequence[TensorSpec]) -> Iterator[None]:
    """Compiling and autotuning may draw random numbers, but a run must not depend on cache hits."""
    python_state = random.getstate()
    cuda_devices = {spec.device for spec in specs if spec.device.type == "cuda"}
    try:
        with torch.random.fork_rng(devices=list(cuda_devices), device_type="cuda"):
            yield
    finally:
        random.setstate(python_state)


class _StackTraceMode(TorchFunctionMode):
    """Gives each traced node the source line that created it, as Dynamo does."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        frames = (frame for frame, _ in traceback.walk_stack(None))
        frame = next(frame for frame in frames if not is_library_file(frame.f_code.co_filename))
        fx_traceback.set_stack_trace(traceback.format_stack(frame, limit=1))
        return func(*args, **(kwargs or {}))
