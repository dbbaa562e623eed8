"""A test helper for the authors of passes."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from inductor_ext import _compat, _registry
from inductor_ext._config import parse_options
from inductor_ext._options import build_inductor_options
from inductor_ext._registry import Pass
from inductor_ext._report import Report
from inductor_ext._step.pytree import flatten_tree, map_leaves


class PassRun(NamedTuple):
    """The result of `check_pass`.

    Attributes:
        before: Copies of the graphs before the pass ran, forward first.
        after: Copies of the same graphs after it ran.
        report: The decisions of all passes.
    """

    before: list[fx.Graph]
    after: list[fx.Graph]
    report: Report


def check_pass(
    name: str,
    function: Callable[..., Any],
    *args: Any,
    options: dict[str, Any] | None = None,
    rtol: float | None = None,
    atol: float | None = None,
) -> PassRun:
    """Compiles `function(*args)` with no cache, and compares it with an eager call.

    Args:
        name: The name of a registered pass.
        function: The function or module to compile.
        *args: Its arguments. Each call gets its own copy of the tensors in them.
        options: The backend's options.
        rtol: The relative tolerance, as for `torch.testing.assert_close`.
        atol: The absolute tolerance, likewise.

    Raises:
        AssertionError: The pass changed no graph, or the two calls differ in their results, in their
            arguments after the call, or in their gradients.
    """
    run = PassRun([], [], Report())
    passes = list(_registry.get_passes())
    settings = parse_options(options or {}, passes)
    target = _registry.get_pass(name)
    index = passes.index(target)
    passes[index : index + 1] = (
        _make_recording_pass(run.before, target),
        target,
        _make_recording_pass(run.after, target),
    )
    inductor_options = build_inductor_options(settings, passes, run.report)

    def compile_graph(module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        return _compat.compile_graph(module, inputs, inductor_options)

    def call_compiled(*copies: Any) -> Any:
        return _compat.call_isolated(function, compile_graph, False, copies, {})

    actual = _run_forward_backward(call_compiled, args, function)
    if list(map(str, run.before)) == list(map(str, run.after)):
        raise AssertionError(f"pass {name!r} changed no graph:\n{run.report}")
    expected = _run_forward_backward(function, args, function)
    torch.testing.assert_close(actual, expected, rtol=rtol, atol=atol, equal_nan=True)
    return run


def _make_recording_pass(graphs: list[fx.Graph], target: Pass) -> Pass:
    """Returns a pass that appends a copy of each graph to `graphs`, and is enabled whenever `target` is."""

    def record_graph(graph: fx.Graph) -> None:
        graphs.append(fx.Graph())
        graphs[-1].output(graphs[-1].graph_copy(graph, {}))

    # Having no cache key disables Inductor's caches.
    return Pass(target.name, record_graph, target.stage, target.option, cache_key=None, takes_context=False)


def _run_forward_backward(function: Callable[..., Any], args: Any, original: object) -> dict[str, Any]:
    """Calls `function` on copies of `args`. If `original` is a module, its parameters get gradients too."""
    copies = map_leaves(
        args, Tensor, lambda tensor: tensor.detach().clone().requires_grad_(tensor.requires_grad)
    )
    arguments, results = _collect_tensors(copies), _collect_tensors(function(*copies))
    parameters = original.parameters() if isinstance(original, torch.nn.Module) else ()
    inputs = [tensor for tensor in (*arguments, *parameters) if tensor.requires_grad]
    outputs = [tensor for tensor in results if tensor.requires_grad]
    gradients: Sequence[Tensor] = ()
    if inputs and outputs:
        generator = torch.Generator().manual_seed(0)
        grad_outputs = [torch.randn(output.shape, generator=generator).to(output) for output in outputs]
        gradients = torch.autograd.grad(outputs, inputs, grad_outputs, materialize_grads=True)
    return {"results": results, "arguments": arguments, "gradients": gradients}


def _collect_tensors(tree: Any) -> list[Tensor]:
    tensors: list[Tensor] = []
    flatten_tree([tree], [], tensors)
    return tensors
