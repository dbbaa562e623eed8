"""Reports what the passes do to a function."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import fx

from inductor_ext import _compat, _registry
from inductor_ext._config import parse_options
from inductor_ext._options import build_inductor_options
from inductor_ext._report import Report


def explain(
    function: Callable[..., Any], /, *, dynamic: bool | None = None, **options: Any
) -> Callable[..., Report]:
    """Reports each rewrite and each declined candidate, as in `explain(function, **options)(*args)`.

    Args:
        function: A function or module.
        dynamic: As for `torch.compile`.
        **options: The backend's options.

    Returns:
        A function that takes the arguments of `function` and returns a `Report`. It calls `function` once,
        eagerly, and runs the passes on its forward and backward graphs. It reads no cache and generates no
        code.
    """
    settings = parse_options(options, _registry.get_passes())

    def explain_call(*args: Any, **kwargs: Any) -> Report:
        report = Report()
        inductor_options = build_inductor_options(settings, _registry.get_passes(), report)

        def run_passes(module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
            _compat.run_passes_only(module, inputs, inductor_options)
            return module.forward

        _compat.call_isolated(function, run_passes, dynamic, args, kwargs)
        return report

    return explain_call
