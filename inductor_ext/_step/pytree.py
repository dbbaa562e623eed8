"""Traverses the nested arguments and results of a compiled step. torch's pytrees are too slow per call."""

from collections.abc import Callable, Iterable
from typing import Any

import torch

_END_OF_CONTAINER = object()


def flatten_tree(items: Iterable[Any], key: list[Any], tensors: list[torch.Tensor]) -> None:
    """Appends the tensors in `items` to `tensors`, and everything that compiled code depends on to `key`."""
    for item in items:
        cls = type(item)
        if item is None:
            key.append(None)
        elif issubclass(cls, torch.Tensor):  # faster than `isinstance`, which calls Tensor's metaclass
            if item.layout is not torch.strided:
                raise TypeError(f"a compiled step takes dense tensors, but got the layout {item.layout}")
            if cls is not torch.Tensor and cls.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
                raise TypeError(f"a compiled step takes plain tensors, but got a {cls.__name__}")
            key.append((item.dtype, item.shape, item.stride(), item.device, item.is_neg()))
            tensors.append(item)
        elif cls is list or isinstance(item, tuple):
            key.append(cls)
            flatten_tree(item, key, tensors)
            key.append(_END_OF_CONTAINER)
        elif cls is dict:
            key += (cls, tuple(item))
            flatten_tree(item.values(), key, tensors)
            key.append(_END_OF_CONTAINER)
        else:
            # As text, -0.0 differs from 0.0 and NaN equals itself.
            key.append((cls, item.hex() if cls is float else item))


def map_leaves(tree: Any, leaf_type: type, function: Callable[[Any], Any]) -> Any:
    """Returns a copy of `tree` with `function` applied to each `leaf_type`, in `flatten_tree`'s order."""
    cls = type(tree)
    if cls is dict:
        return {name: map_leaves(item, leaf_type, function) for name, item in tree.items()}
    if cls is list or isinstance(tree, tuple):
        items = [map_leaves(item, leaf_type, function) for item in tree]
        return cls(*items) if hasattr(cls, "_fields") else cls(items)
    return function(tree) if isinstance(tree, leaf_type) else tree
