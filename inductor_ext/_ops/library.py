"""The `torch.ops.inductor_ext` namespace.

A custom operator stays one node through tracing, so passes can find, deduplicate and report it.
"""

from collections.abc import Callable
from typing import Any

import torch

_LIBRARY = torch.library.Library("inductor_ext", "DEF")


def define_operator(
    schema: str, implementation: Callable[..., Any], fake_implementation: Callable[..., Any] | None = None
) -> Any:
    """Returns the new overload. `fake_implementation` is needed if `implementation` needs real tensors."""
    name = _LIBRARY.define(schema, tags=[torch.Tag.pt2_compliant_tag])
    _LIBRARY.impl(name, implementation, "CompositeExplicitAutograd")
    torch.library.register_fake(f"inductor_ext::{name}", fake_implementation or implementation, lib=_LIBRARY)
    return getattr(torch.ops.inductor_ext, name).default
