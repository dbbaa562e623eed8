"""The `torch.compile` backend."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib import metadata
from typing import Any

from torch import Tensor, fx

from inductor_ext import _compat, _registry
from inductor_ext._accelerate import register_with_accelerate
from inductor_ext._config import parse_options
from inductor_ext._ops.devices import warn_if_float8_unsupported
from inductor_ext._options import build_inductor_options
from inductor_ext._registry import Pass

NAME = "inductor_ext"


@dataclass(unsafe_hash=True)  # Not frozen: Dynamo sets attributes on a backend.
class Backend:
    """Inductor plus the `passes` that were registered when this instance was created.

    Dynamo reuses a function's compiled code while the backend compares equal. Each change to the registry
    therefore binds a new instance to the backend's name.
    """

    passes: tuple[Pass, ...]
    __name__ = NAME

    def __call__(
        self,
        module: fx.GraphModule,
        inputs: Sequence[Any],
        *,
        mode: str | None = None,
        options: dict[str, Any] | None = None,
        name: str | None = None,
    ) -> Callable[..., Any]:
        """Compiles Dynamo's graph `module`. `mode`, `options` and `name` come from `torch.compile`."""
        settings = parse_options({"mode": mode, **(options or {})}, self.passes)
        tensors = [value for value in inputs if isinstance(value, Tensor)]
        if settings.float8:
            # The pass warns too, but does not run on a cache hit. A GPU model may have scalars on the CPU.
            for tensor in tensors:
                if tensor.is_floating_point() and tensor.ndim > 1:
                    warn_if_float8_unsupported(tensor.device, settings.float8_filter)
        if any(tensor.requires_grad for tensor in tensors):
            _compat.disable_graph_reordering()
        return _compat.compile_graph(module, inputs, build_inductor_options(settings, self.passes), name)

    def reset(self) -> None:
        """Called by `torch.compiler.reset()`."""
        _compat.reset_cuda_graphs()


backend = Backend(_registry.get_passes())


def install_backend() -> None:
    """Makes the backend's name known to Dynamo and Accelerate, and keeps it bound to the current passes."""
    _update_backend()
    _registry.add_listener(_update_backend)
    register_with_accelerate(NAME)
    # An installed package has an entry point. Dynamo then registers the name itself, and fails if it exists.
    if not metadata.entry_points(group="torch_dynamo_backends", name=NAME):
        _compat.register_backend(NAME, backend)


def _update_backend() -> None:
    global backend
    backend = Backend(_registry.get_passes())
    _compat.replace_backend(NAME, backend)
