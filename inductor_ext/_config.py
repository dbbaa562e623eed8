"""Validates a user's options, and separates those of the passes from Inductor's."""

import difflib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from inductor_ext import _compat
from inductor_ext._fx.matmul import Product
from inductor_ext._registry import Pass

_BOOLEANS = (True, False)
_OPTION_VALUES: dict[str, tuple[Any, ...]] = {
    "pad_matmul": (True, False, "always"),
    "batch_solves": (True, False, "block"),
    "symmetric_products": _BOOLEANS,
    "float8": (None, "tensorwise", "rowwise", "rowwise_with_gw_hp"),
    "float8_filter": ("auto", "all"),
}

type Float8Filter = Literal["auto", "all"] | Callable[[Product], bool]


@dataclass(frozen=True)
class PassConfig:
    """The validated options of one compile. A pass reads them from `context.settings`.

    Attributes:
        pad_matmul: Whether to pad misaligned matmuls and attention heads where that is estimated to be
            profitable. "always" pads all of them, on any device.
        batch_solves: Whether to fuse, fold and merge triangular solves. "block" also blocks large ones.
        symmetric_products: Whether to compute only one triangle of a symmetric matmul.
        float8: The float8 scaling recipe, or None to convert no matmul.
        float8_filter: Which matmuls to convert: "auto" for those estimated to be profitable, "all", or a
            predicate.
        disabled_passes: The passes that `options={name: False}` turned off.
        inductor: Inductor's own options, with `mode` expanded.
    """

    pad_matmul: bool | Literal["always"] = True
    batch_solves: bool | Literal["block"] = True
    symmetric_products: bool = False
    float8: Literal["tensorwise", "rowwise", "rowwise_with_gw_hp"] | None = None
    float8_filter: Float8Filter = "auto"
    disabled_passes: tuple[str, ...] = ()
    # Not in `repr`, and so not in our cache key: Inductor adds its options to the key itself.
    inductor: Mapping[str, Any] = field(default_factory=dict, repr=False, compare=False)

    def is_pass_enabled(self, graph_pass: Pass) -> bool:
        is_option_set = graph_pass.option is None or bool(getattr(self, graph_pass.option))
        return is_option_set and graph_pass.name not in self.disabled_passes

    def get_cache_key(self) -> str | None:
        """Returns None for a `float8_filter` predicate, since a change in its results cannot be detected."""
        return None if self.float8 and callable(self.float8_filter) else repr(self)


def parse_options(options: Mapping[str, Any], passes: Sequence[Pass]) -> PassConfig:
    """Raises `ValueError` for an unknown key or an invalid value."""
    pass_names = [graph_pass.name for graph_pass in passes]
    pass_options: dict[str, Any] = {}
    inductor_options: dict[str, Any] = {}
    disabled_passes = []
    for key, value in options.items():
        if key in _OPTION_VALUES:
            _check_value(key, value, _OPTION_VALUES[key])
            pass_options[key] = value
        elif key in pass_names:
            _check_value(key, value, _BOOLEANS)
            if not value:
                disabled_passes.append(key)
        elif key != "mode":
            if not (isinstance(key, str) and _compat.is_inductor_option(key)):
                raise ValueError(_format_unknown_key_error(key, pass_names))
            inductor_options[key] = value
    mode = options.get("mode")
    if inductor_options or mode is not None:
        inductor_options = _compat.expand_inductor_options(mode, inductor_options)
    return PassConfig(
        **pass_options, disabled_passes=tuple(sorted(disabled_passes)), inductor=inductor_options
    )


def _check_value(key: str, value: Any, choices: tuple[Any, ...]) -> None:
    # Compare types too, since 0 == False and 1 == True.
    if any(type(value) is type(choice) and value == choice for choice in choices):
        return
    expected = " or ".join(map(repr, choices))
    if key == "float8_filter":
        if callable(value):
            return
        expected += " or a function of a Product"
    raise ValueError(f"option {key!r} must be {expected}, but got {value!r}")


def _format_unknown_key_error(key: object, pass_names: Sequence[str]) -> str:
    valid_keys = list(dict.fromkeys([*_OPTION_VALUES, "mode", *pass_names]))
    matches = difflib.get_close_matches(str(key), valid_keys, 1)
    suggestion = f" Did you mean {matches[0]!r}?" if matches else ""
    return (
        f"unknown option {key!r}.{suggestion} The options of inductor_ext are {', '.join(valid_keys)}. "
        "Inductor's own options are accepted too."
    )
