"""The ordered list of built-in and user-defined passes."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

from inductor_ext import _compat

Stage = Literal["pre_grad", "joint", "post_grad"]
STAGES: tuple[Stage, ...] = get_args(Stage)

type CacheKey = str | bytes | int | float | tuple[CacheKey, ...]

# The keyword options that are not also the name of a built-in pass.
_RESERVED_NAMES = ("mode", "dynamic", "float8_filter", "symmetric_products")


@dataclass(frozen=True)
class Pass:
    """An entry of the registry. The defaults are those of a built-in pass.

    Attributes:
        name: The name in reports, errors and `options`.
        function: Edits a graph in place.
        stage: The Inductor hook from which the pass runs.
        option: The `PassConfig` field that enables the pass. With None, it runs unless disabled by name.
        cache_key: The pass's part of the cache key. None disables Inductor's graph caches. A built-in pass
            needs no text here, since the key covers this package's source.
        takes_context: Whether `function` takes a `PassContext` after the graph.
        builtin: Whether the pass reports its own decisions and updates `node.meta["val"]` itself.
    """

    name: str
    function: Callable[..., Any]
    stage: Stage
    option: str | None = None
    cache_key: str | None = ""
    takes_context: bool = True
    builtin: bool = True

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A built-in pass that another version pickled takes this version's declaration.
        vars(self).update(vars(get_pass(state["name"])) if state["builtin"] else state)


_passes: tuple[Pass, ...] = ()
_version = 0
_listeners: list[Callable[[], None]] = []


def register_pass[F: Callable[..., Any]](
    name: str,
    *,
    stage: Stage = "post_grad",
    after: str | Sequence[str] = (),
    before: str | Sequence[str] = (),
    cache_key: CacheKey | None = None,
) -> Callable[[F], F]:
    """Returns a decorator that adds a function to every later compile as a pass.

    The function edits a `torch.fx.Graph` in place. It takes `(graph)` or `(graph, context)`, where
    `context` is a `PassContext`.

    Args:
        name: The name in reports and errors. `options={name: False}` disables the pass.
        stage: "pre_grad", "joint" or "post_grad".
        after: The names of registered passes that must run earlier.
        before: The names of registered passes that must run later. By default the pass runs last in its
            stage.
        cache_key: A value that changes whenever the pass's behaviour does. Without one, compiled graphs
            are not cached on disk.
    """
    if not isinstance(name, str) or not name:
        raise TypeError(f'a pass needs a name, as in @register_pass("my_pass"), but got {name!r}')
    if name in _RESERVED_NAMES or _compat.is_inductor_option(name):
        raise ValueError(f"{name!r} is the name of an option, so it cannot name a pass")
    if stage not in STAGES:
        raise ValueError(f"stage must be one of {STAGES}, but got {stage!r}")
    if cache_key is not None and not _is_cache_key(cache_key):
        raise TypeError(f"cache_key must be a str, bytes, a number or a tuple of them, but got {cache_key!r}")

    def register(function: F) -> F:
        key = None if cache_key is None else repr((cache_key, _get_source(function)))
        new_pass = Pass(
            name, function, stage, cache_key=key, takes_context=_takes_context(function), builtin=False
        )
        add_pass(new_pass, _normalize_names(after), _normalize_names(before))
        return function

    return register


def unregister_pass(name: str) -> None:
    """Removes a pass from every later compile.

    Args:
        name: The name that was given to `register_pass`. Built-in passes cannot be removed.
    """
    removed = get_pass(name)
    if removed.builtin:
        raise ValueError(f"{name!r} is built in: turn it off with options instead")
    _set_passes(tuple(other for other in _passes if other is not removed))


def add_pass(new_pass: Pass, after: Sequence[str] = (), before: Sequence[str] = ()) -> None:
    """Inserts `new_pass` as late in its stage as `before` allows. Raises if the order is unsatisfiable."""
    if any(existing.name == new_pass.name for existing in _passes):
        raise ValueError(f"a pass named {new_pass.name!r} is already registered")
    stage_index = STAGES.index(new_pass.stage)
    limits = [_passes.index(other) for other in map(get_pass, before) if other.stage == new_pass.stage]
    index = min(limits, default=len(_passes))
    for relation, names in (("after", after), ("before", before)):
        for other in map(get_pass, names):
            runs_earlier = (STAGES.index(other.stage), _passes.index(other)) < (stage_index, index)
            if runs_earlier != (relation == "after"):
                order = ", ".join(f"{p.name} ({s})" for s in STAGES for p in _passes if p.stage == s)
                raise ValueError(
                    f"pass {new_pass.name!r} ({new_pass.stage}) cannot run {relation} {other.name!r}. "
                    f"The order is: {order}"
                )
    _set_passes((*_passes[:index], new_pass, *_passes[index:]))


def get_passes() -> tuple[Pass, ...]:
    """Returns the registered passes. Those of one stage run in this order."""
    return _passes


def get_pass(name: str) -> Pass:
    for candidate in _passes:
        if candidate.name == name:
            return candidate
    raise ValueError(f"no pass is named {name!r}. Registered: {', '.join(p.name for p in _passes)}")


def get_version() -> int:
    """Returns a counter that increases with every change to the registry."""
    return _version


def add_listener(listener: Callable[[], None]) -> None:
    """Calls `listener` after every change to the registry."""
    _listeners.append(listener)


def _set_passes(passes: tuple[Pass, ...]) -> None:
    global _passes, _version
    _passes = passes
    _version += 1
    for listener in _listeners:
        listener()


def _normalize_names(names: str | Sequence[str] | None) -> Sequence[str]:
    return (names,) if isinstance(names, str) else tuple(names or ())


def _is_cache_key(value: object) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_cache_key, value))
    return isinstance(value, str | bytes | int | float)


def _get_source(function: Callable[..., Any]) -> str:
    try:
        return inspect.getsource(function)
    except (OSError, TypeError):
        return ""


def _takes_context(function: Callable[..., Any]) -> bool:
    signature = inspect.signature(function)
    for argument_count in (1, 2):
        try:
            signature.bind(*[None] * argument_count)
        except TypeError:
            continue
        return argument_count == 2
    raise TypeError(f"a pass takes (graph) or (graph, context), but {function!r} takes {signature}")
