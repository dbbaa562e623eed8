"""Builds the Inductor options that install a `PassManager` at each hook."""

from collections.abc import Callable, Sequence
from typing import Any

from inductor_ext import _compat, _registry
from inductor_ext._config import PassConfig, parse_options
from inductor_ext._pass_manager import PassManager
from inductor_ext._registry import Pass, Stage
from inductor_ext._report import Report

# The joint and post-grad hooks run after Inductor's patterns, such as attention's, which would not match
# a graph that our passes have rewritten.
_HOOKS: dict[Stage, str] = {
    "pre_grad": "pre_grad_custom_pass",
    "joint": "joint_custom_post_pass",
    "post_grad": "post_grad_custom_post_pass",
}


def options(settings: dict[str, Any] | None = None, /, **more_settings: Any) -> dict[str, Any]:
    """Converts the backend's options to Inductor options, for the stock backend and AOTInductor.

    Args:
        settings: The options that `torch.compile(backend="inductor_ext", options=...)` would take.
        **more_settings: More options, which override those in `settings`.

    Returns:
        A dict of Inductor options that runs the passes registered at the time of this call.
    """
    passes = _registry.get_passes()
    result = build_inductor_options(parse_options({**(settings or {}), **more_settings}, passes), passes)
    _compat.disable_graph_reordering()
    return result


def build_inductor_options(
    settings: PassConfig, passes: Sequence[Pass], report: Report | None = None
) -> dict[str, Any]:
    """Returns the user's Inductor options plus the hooks that run the enabled `passes`."""
    if any(isinstance(value, PassManager) for value in settings.inductor.values()):
        raise ValueError(
            "the result of inductor_ext.options(...) is for the stock backend: "
            'with backend="inductor_ext", pass the options directly'
        )
    _compat.register_custom_pass_class(PassManager)
    enabled_passes = tuple(filter(settings.is_pass_enabled, passes))
    result = dict(settings.inductor)
    # Inductor's own padding decides by timing, so two compiles of one graph could disagree.
    if settings.pad_matmul and result.setdefault("shape_padding", False):
        raise ValueError('"shape_padding" would pad matmuls a second time: set "pad_matmul" to False with it')
    for stage, hook in _HOOKS.items():
        custom_passes = _compat.get_custom_passes(hook, settings.inductor)
        # Some torch versions omit the pre-grad hook from the cache key, so the other hooks are always set.
        is_needed = stage != "pre_grad" or any(graph_pass.stage == stage for graph_pass in enabled_passes)
        if is_needed or any(isinstance(custom_pass, PassManager) for custom_pass in custom_passes):
            result[hook] = PassManager(
                stage, enabled_passes, settings, _unwrap_pass_managers(custom_passes), report
            )
    return result


def _unwrap_pass_managers(custom_passes: Sequence[Callable[..., Any]]) -> tuple[Callable[..., Any], ...]:
    """Replaces each `PassManager` by its chained passes.

    Otherwise our passes would run twice if Inductor's config was patched with `options(...)`.
    """
    return tuple(
        inner
        for custom_pass in custom_passes
        for inner in (custom_pass.chained if isinstance(custom_pass, PassManager) else (custom_pass,))
    )
