"""Adds the backend to Accelerate's `DynamoBackend` enum, which Hugging Face's `Trainer` validates against."""

from typing import Any

import wrapt


def register_with_accelerate(backend_name: str) -> None:
    """Patches Accelerate now if it is imported, and otherwise when it is. Never imports it."""

    def add_enum_member(module: Any) -> None:
        backends, value = module.DynamoBackend, backend_name.upper()
        member: Any = str.__new__(backends, value)
        member._name_ = member._value_ = value
        backends._value2member_map_.setdefault(value, member)

    wrapt.register_post_import_hook(add_enum_member, "accelerate.utils.dataclasses")
