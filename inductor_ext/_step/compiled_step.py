"""Compiles a function of tensors with the passes, for any number of shapes."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from inductor_ext import _compat, _registry
from inductor_ext._config import PassConfig, parse_options
from inductor_ext._options import build_inductor_options
from inductor_ext._registry import Pass
from inductor_ext._report import Report
from inductor_ext._step.aliasing import OverlapCheck
from inductor_ext._step.pytree import flatten_tree, map_leaves
from inductor_ext._step.symbolic import Dynamic, SizeMatcher, erase_dynamic_sizes
from inductor_ext._step.tensor_spec import TensorSpec
from inductor_ext._step.tracing import OutputIndex, trace_function


class CompilerNotFoundError(RuntimeError):
    """Inductor needs a C++ compiler for this step and found none."""


class _CompileRequest(NamedTuple):
    """All that is needed to trace and compile one call. It holds no tensor."""

    arguments: Any  # (args, kwargs) with a `TensorSpec` in place of each tensor
    specs: Sequence[TensorSpec]
    passes: tuple[Pass, ...]


@dataclass
class _CompiledGraph:
    request: _CompileRequest
    match_sizes: SizeMatcher
    mutated_inputs: set[int]
    run: Callable[..., Sequence[torch.Tensor]]
    result_template: Any
    report: Report | None = None


class _BoundGraph(NamedTuple):
    """A compiled graph, with its size inputs and its overlap check for one set of shapes."""

    graph: _CompiledGraph
    sizes: list[int]
    check_overlap: OverlapCheck


class CompiledStep[**P, R]:
    """The result of `compile_step`. Call it like the original function."""

    def __init__(self, function: Callable[P, R], settings: PassConfig, dynamic: Dynamic) -> None:
        self._function = function
        self._settings = settings
        self._dynamic = dynamic
        # Keyed without the dynamic sizes. The graphs under one key differ in their guards.
        self._graphs: dict[tuple[Any, ...], list[_CompiledGraph]] = {}
        # Keyed with all sizes, so that a repeated call needs one lookup and evaluates no guard.
        self._calls: dict[tuple[Any, ...], _BoundGraph] = {}

    @property
    def compilations(self) -> int:
        """The number of graphs compiled, or loaded from Inductor's cache."""
        return sum(map(len, self._graphs.values()))

    @property
    def has_user_passes(self) -> bool:
        """Whether a pass from `register_pass` would run on the next graph."""
        passes = _registry.get_passes()
        return any(not each.builtin and self._settings.is_pass_enabled(each) for each in passes)

    @_compat.disable_dynamo
    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        tensors: list[torch.Tensor] = []
        key = _compute_key((args, kwargs) if kwargs else (args,), tensors)
        try:
            bound = self._calls.get(key)
        except TypeError as error:
            raise TypeError(
                "a compiled step takes tensors, hashable constants, and tuples, lists and dicts of them: "
                f"{error}"
            ) from None
        if bound is None:
            bound = self._calls[key] = self._bind_graph(_make_request(args, kwargs))
        bound.check_overlap(tensors)
        with torch.set_grad_enabled(False), _compat.disable_autocast():
            outputs = bound.graph.run(*bound.sizes, *tensors)
        return map_leaves(bound.graph.result_template, OutputIndex, lambda output: outputs[output.index])

    @_compat.disable_dynamo
    def explain(self) -> Report:
        """Reports on the graphs compiled so far. It runs the passes again and generates no code."""
        report = Report()
        # Of the graphs that differ only in the registry version or in global settings, take the latest.
        latest_graphs = {signature: graphs for (signature, *_), graphs in self._graphs.items()}
        for graphs in latest_graphs.values():
            for graph in graphs:
                self._run_passes(graph.request, report)
        return report

    @_compat.disable_dynamo
    def explain_call(self, *args: P.args, **kwargs: P.kwargs) -> Report:
        """Reports on the graph for one call, without running that call.

        Args:
            *args: The positional arguments of the call.
            **kwargs: Its keyword arguments.

        Returns:
            The report. Calls that share a compiled graph get the same object.
        """
        request = _make_request(args, kwargs)
        graph = self._find_graph(request)
        if graph is None:
            return self._run_passes(request, Report())
        if graph.report is None:
            graph.report = self._run_passes(graph.request, Report())
        return graph.report

    def _run_passes(self, request: _CompileRequest, report: Report) -> Report:
        arguments, specs, passes = request
        with trace_function(self._function, arguments, specs, self._dynamic, record_sources=True) as trace:
            options = build_inductor_options(self._settings, passes, report)
            _compat.run_passes_only(trace.module, trace.example_inputs, options)
        return report

    def _get_candidates(self, request: _CompileRequest) -> list[_CompiledGraph]:
        erased = map_leaves(
            request.arguments, TensorSpec, lambda spec: erase_dynamic_sizes(spec, self._dynamic)
        )
        return self._graphs.setdefault(_compute_key(erased, []), [])

    def _find_graph(self, request: _CompileRequest) -> _CompiledGraph | None:
        candidates = self._get_candidates(request)
        return next((graph for graph in candidates if graph.match_sizes(request.specs) is not None), None)

    def _bind_graph(self, request: _CompileRequest) -> _BoundGraph:
        with _compat.get_compile_lock():
            graph = self._find_graph(request)
            if graph is None:
                graph = self._compile_graph(request)
                self._get_candidates(request).append(graph)
            sizes = graph.match_sizes(request.specs)
        assert sizes is not None
        return _BoundGraph(graph, sizes, OverlapCheck(request.specs, graph.mutated_inputs))

    def _compile_graph(self, request: _CompileRequest) -> _CompiledGraph:
        with trace_function(self._function, request.arguments, request.specs, self._dynamic) as trace:
            mutated_inputs = trace.find_mutated_inputs()
            # AOTAutograd's cache key omits the values of constant tensors. Inductor's includes them.
            has_constants = bool(trace.module.graph.find_nodes(op="get_attr"))
            try:
                with _compat.disable_autograd_cache() if has_constants else contextlib.nullcontext():
                    options = build_inductor_options(self._settings, request.passes)
                    run = _compat.compile_graph(trace.module, trace.example_inputs, options)
            except Exception as error:
                if cause := _compat.find_missing_compiler_error(error):
                    raise CompilerNotFoundError(str(cause)) from error
                raise
        match_sizes = trace.symbolic_inputs.build_matcher()
        return _CompiledGraph(request, match_sizes, mutated_inputs, run, trace.result_template)


def _compute_key(arguments: Any, tensors: list[torch.Tensor]) -> tuple[Any, ...]:
    """Returns the lookup key of a call, and appends its tensor arguments to `tensors`."""
    signature: list[Any] = []
    flatten_tree(arguments, signature, tensors)
    return tuple(signature), _registry.get_version(), _compat.get_codegen_state()


def _make_request(args: tuple[Any, ...], kwargs: dict[str, Any]) -> _CompileRequest:
    specs = []

    def collect_spec(tensor: torch.Tensor) -> TensorSpec:
        if tensor.is_complex() or tensor.is_neg():
            raise TypeError(
                "a compiled step takes a complex tensor only as torch.view_as_real(x.resolve_conj())"
            )
        specs.append(TensorSpec.from_tensor(tensor))
        return specs[-1]

    arguments = map_leaves((args, kwargs), torch.Tensor, collect_spec)
    return _CompileRequest(arguments, specs, _registry.get_passes())


def compile_step[**P, R](
    function: Callable[P, R], /, *, dynamic: Dynamic = False, **options: Any
) -> CompiledStep[P, R]:
    """Compiles a function of tensors with the passes, without Dynamo, autograd or autocast.

    Each new combination of dtypes, shapes, strides, devices and constant arguments is compiled once, as a
    single graph. There is no recompile limit.

    Args:
        function: Takes dense tensors and hashable constants, nested in tuples, lists and dicts. It may
            write to its tensor arguments, but may not branch on their values.
        dynamic: With True, contiguous tensors of different sizes share a graph. With "batch", only those
            that differ in their first dimension do.
        **options: The backend's options.
    """
    if not callable(function):
        raise TypeError(f"compile_step needs a function, but got {type(function).__name__}")
    if dynamic not in (False, True, "batch"):
        raise ValueError(f'dynamic must be False, True or "batch", but got {dynamic!r}')
    return CompiledStep(function, parse_options(options, _registry.get_passes()), dynamic)
