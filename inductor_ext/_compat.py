"""Wrappers for torch's private APIs, and the differences between torch 2.11 and 2.16.

Dynamo and Inductor take seconds to import, so each function imports what it needs.
"""

import contextlib
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import fx

OpOverload = torch._ops.OpOverload
OpOverloadPacket = torch._ops.OpOverloadPacket
HigherOrderOperator = torch._ops.HigherOrderOperator
disable_autocast = torch._C._DisableAutocast


# Dynamo


def disable_dynamo[F: Callable[..., Any]](function: F) -> F:
    """Like `torch.compiler.disable`, but imports Dynamo only on the first call."""
    return torch._disable_dynamo(function)  # type: ignore[return-value]


def register_backend(name: str, backend: Callable[..., Any]) -> None:
    from torch._dynamo.backends import registry

    if name not in registry._COMPILER_FNS:
        registry.register_backend(backend, name=name)


def replace_backend(name: str, backend: Callable[..., Any]) -> None:
    """Rebinds `name` to `backend`, if Dynamo has already resolved that name."""
    registry = sys.modules.get("torch._dynamo.backends.registry")
    if registry is not None and name in registry._COMPILER_FNS:
        del registry._COMPILER_FNS[name]
        register_backend(name, backend)


def disable_graph_reordering() -> None:
    """Makes Dynamo try a function's graphs in the order of their compilation, in the whole process.

    Activation checkpointing needs the recomputation to save the same tensors as the forward. By default
    Dynamo tries the most recently used graph first, which may be a newer, symbolic one with other padding.
    """
    torch._C._dynamo.eval_frame._set_lru_cache(False)


def call_isolated(
    function: Callable[..., Any],
    backend: Callable[..., Any],
    dynamic: bool | None,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
) -> Any:
    """Calls `function` through Dynamo without affecting the user's own compiles of it."""
    from torch._dynamo import config, pgo

    isolation: dict[str, Any] = {}
    if "isolate_recompiles" in inspect.signature(torch.compile).parameters:
        isolation["isolate_recompiles"] = True
    # Dynamo records the sizes of each call, and makes those that change symbolic.
    recorded_sizes, pgo._CODE_STATE = pgo._CODE_STATE, None
    try:
        with config.patch(recompile_limit=sys.maxsize, accumulated_recompile_limit=sys.maxsize):
            return torch.compile(function, backend=backend, dynamic=dynamic, **isolation)(*args, **kwargs)
    finally:
        pgo._CODE_STATE = recorded_sizes


def get_compile_lock() -> contextlib.AbstractContextManager[Any]:
    """Returns Dynamo's reentrant lock. Tracing patches `nn.Module`, so only one thread may trace at once."""
    from torch._dynamo.convert_frame import compile_lock

    return compile_lock


def get_traced_tensors() -> Iterable[torch.Tensor]:
    """Returns the real tensors that Dynamo has seen in the current compile."""
    from torch._guards import TracingContext

    context = TracingContext.try_get()
    return context.tensor_to_context if context else ()


# Inductor's options and hooks


def is_inductor_option(key: str) -> bool:
    try:
        torch._TorchCompileInductorWrapper(None, {key: None}, None)
    except RuntimeError as error:
        return "Unexpected optimization option" not in str(error)
    return True


def expand_inductor_options(mode: str | None, options: dict[str, Any]) -> dict[str, Any]:
    """Returns the options that `mode` implies, overridden by `options`. Validates both as Inductor does."""
    try:
        return torch._TorchCompileInductorWrapper(mode, options, None).config
    except RuntimeError as error:
        raise ValueError(str(error)) from None


def get_custom_passes(hook: str, options: Mapping[str, Any]) -> tuple[Callable[..., Any], ...]:
    """Returns the custom passes that the user set for `hook`, in `options` or else in Inductor's config."""
    from torch._inductor import config

    value = options.get(hook, getattr(config, hook))
    if value is None:
        return ()
    return tuple(value) if isinstance(value, list | tuple) else (value,)


def _get_inference_aware_base() -> type | None:
    from torch._inductor import custom_graph_pass

    return getattr(custom_graph_pass, "CustomInferenceAwareGraphPass", None)


def register_custom_pass_class(cls: type) -> None:
    """Makes Inductor call `uuid()` on instances of `cls`, and pass them `is_inference`."""
    from torch._inductor.custom_graph_pass import CustomGraphPass

    base: Any = _get_inference_aware_base() or CustomGraphPass
    base.register(cls)


def run_custom_pass(custom_pass: Callable[..., Any], graph: fx.Graph, is_inference: bool | None) -> None:
    base = _get_inference_aware_base()
    takes_flag = base is not None and isinstance(custom_pass, base) and is_inference is not None
    custom_pass(graph, **({"is_inference": is_inference} if takes_flag else {}))


def get_custom_pass_key(custom_pass: Callable[..., Any]) -> Any:
    from torch._inductor.custom_graph_pass import CustomGraphPass

    return (custom_pass.uuid() or None) if isinstance(custom_pass, CustomGraphPass) else None


# Compiling


def compile_graph(
    module: fx.GraphModule, inputs: Sequence[Any], options: dict[str, Any], name: str | None = None
) -> Callable[..., Any]:
    # A backend receives a `name` only in the torch versions whose wrapper accepts one.
    kwargs = {"name": name} if name else {}
    return torch._TorchCompileInductorWrapper(None, options, None, **kwargs)(module, inputs)


def run_passes_only(module: fx.GraphModule, inputs: Sequence[Any], options: dict[str, Any]) -> None:
    """Runs every pass on the forward and backward graphs, with no cache and no code generation."""
    from torch._functorch import config as autograd_config
    from torch._inductor import compile_fx
    from torch._inductor.fx_passes.post_grad import view_to_reshape
    from torch._inductor.output_code import MockFXGraphCacheOutput
    from torch._inductor.virtualized import V

    def stop_after_passes(graph_module: fx.GraphModule, graph_inputs: Sequence[Any], **kwargs: Any) -> Any:
        view_to_reshape(graph_module)
        with torch.no_grad():
            fake_mode = compile_fx.fake_tensor_prop(graph_module, graph_inputs)
            with V.set_fake_mode(fake_mode):
                compile_fx._recursive_post_grad_passes(graph_module, kwargs.get("is_inference", False))
        return MockFXGraphCacheOutput(graph_module)

    with disable_autograd_cache(), autograd_config.patch(force_non_lazy_backward_lowering=True):
        compile_fx.compile_fx(module, inputs, inner_compile=stop_after_passes, config_patches=options)


def is_aot_compilation() -> bool:
    """Returns whether the current compile is AOTInductor's."""
    from torch._inductor.virtualized import V

    return V.aot_compilation is True


def get_frozen_parameter_count() -> int:
    """Returns the number of leading inputs of an inference graph that `freezing` turns into constants."""
    from torch._guards import TracingContext
    from torch._inductor import config

    context = TracingContext.try_get()
    return len(context.params_flat or ()) if config.freezing and context else 0


def disable_autograd_cache() -> contextlib.AbstractContextManager[Any]:
    from torch._functorch import config

    return config.patch(enable_autograd_cache=False, enable_remote_autograd_cache=False)


def reset_cuda_graphs() -> None:
    if trees := sys.modules.get("torch._inductor.cudagraph_trees"):
        trees.reset_cudagraph_trees()


def find_missing_compiler_error(error: BaseException | None) -> BaseException | None:
    """Returns the exception in `error`'s chain that reports a missing C++ compiler, if there is one."""
    from torch._inductor.exc import InvalidCxxCompiler

    while error is not None and not isinstance(error, InvalidCxxCompiler):
        error = getattr(error, "inner_exception", None) or error.__cause__ or error.__context__
    return error


def get_codegen_state() -> tuple[Any, ...]:
    """Returns the global settings that generated code depends on. Runs on every call of a compiled step."""
    state = torch._C
    return (
        state._get_fp32_precision_getter("cuda", "matmul"),
        state._get_fp32_precision_getter("mkldnn", "matmul"),
        state._get_cublas_allow_bf16_reduced_precision_reduction(),
        state._get_cublas_allow_fp16_reduced_precision_reduction(),
        state._get_deterministic_algorithms(),
        torch.get_default_dtype(),
        torch.get_num_threads(),
    )


# Fake tensors and symbolic sizes


@contextlib.contextmanager
def use_new_fake_mode() -> Iterator[Any]:
    """Enters a tracing context like Dynamo's, which Inductor's caches need, and yields its fake mode."""
    from torch._guards import TracingContext, tracing
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    mode = FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True)
    with tracing(TracingContext(mode)):
        yield mode


@contextlib.contextmanager
def use_graph_fake_mode(graph: fx.Graph) -> Iterator[None]:
    """Enters the fake mode of `graph`'s nodes, in which operators compute only metadata."""
    from torch._dispatch.python import enable_python_dispatcher
    from torch._guards import detect_fake_mode

    values = (node.meta.get("val") for node in graph.nodes)
    mode = detect_fake_mode(next((value for value in values if isinstance(value, torch.Tensor)), None))
    with mode or contextlib.nullcontext(), enable_python_dispatcher(), disable_autocast(), torch.no_grad():
        yield


@contextlib.contextmanager
def use_real_tensors() -> Iterator[None]:
    """Suspends fake tensor mode and tracing inside a pass."""
    from torch.utils._python_dispatch import _disable_current_modes

    with _disable_current_modes():
        yield


def create_symbolic_size(fake_mode: Any, name: str, hint: int) -> torch.SymInt:
    from torch._dynamo.source import LocalSource
    from torch.fx.experimental.symbolic_shapes import DimDynamic

    source, shape_env = LocalSource(name), fake_mode.shape_env
    symbol = shape_env.create_symbol(hint, source, DimDynamic.DYNAMIC)
    return shape_env.create_symintnode(symbol, hint=hint, source=source)


def override_size_hint(size: torch.SymInt, hint: int) -> None:
    """Sets the value that Inductor's heuristics assume. It is part of the cache key and adds no guard."""
    node: Any = size.node
    node.shape_env.var_to_hint_override[node.expr] = hint


def build_guard_check(fake_mode: Any, sizes: Sequence[torch.SymInt]) -> Callable[[Sequence[int]], bool]:
    """Returns a function that evaluates the guards recorded so far for concrete values of `sizes`."""
    shape_env = fake_mode.shape_env
    code = shape_env.produce_guards_expression(sizes)
    return lambda values: code is None or shape_env.evaluate_guards_expression(code, values)


def trace_to_graph(function: Callable[..., Any], fake_tensors: Sequence[torch.Tensor]) -> fx.GraphModule:
    from torch.fx.experimental.proxy_tensor import make_fx

    module = make_fx(function, tracing_mode="symbolic")(*fake_tensors)
    # AOTAutograd's cache cannot hash a module with a `shape_env`, and would retrace it in every process.
    del module.shape_env
    return module


def get_storage_id(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata


# Operators and graphs


def get_schema(operator: OpOverload) -> torch.FunctionSchema:
    return operator._schema


def has_inductor_lowering(target: Any) -> bool:
    from torch._inductor.lowering import lowerings

    return target in lowerings or hasattr(target, "_inductor_lowering_function")


def get_copied_meta_fields() -> Sequence[str]:
    """Returns the keys of `node.meta` that torch preserves when it retraces a node."""
    from torch.fx.proxy import _COPY_META_FIELDS

    return _COPY_META_FIELDS


def sort_topologically(graph: fx.Graph) -> None:
    """Moves each node after its inputs, and otherwise keeps the order."""
    from torch._inductor.pattern_matcher import stable_topological_sort

    stable_topological_sort(graph)
