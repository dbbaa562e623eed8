"""Merges independent solves, or factorizations, into one batched call."""

import operator
from collections.abc import Sequence

import torch
from torch import fx

from inductor_ext._fx.graph import Builder, get_fake_tensor, get_getitem_users, replace_node
from inductor_ext._fx.shapes import get_static_size
from inductor_ext.passes.batch_solves.solve import get_operands

aten = torch.ops.aten


def rewrite(calls: Sequence[fx.Node]) -> None:
    """`calls` must have equal shapes and flags. The graph must be sorted afterwards."""
    last = calls[-1]  # All operands exist by the last call.
    build, ndim = Builder(last), max(get_fake_tensor(operand).ndim for operand in get_operands(last))
    operands = [_build_stack(build, items, ndim + 1) for items in zip(*map(get_operands, calls), strict=True)]
    assert callable(last.target)
    merged = build(last.target, *operands, *last.args[len(operands) :], **last.kwargs)
    returns_tuple = isinstance(merged.meta["val"], tuple)
    results = [build(operator.getitem, merged, index) for index in range(2)] if returns_tuple else [merged]
    replacements = {}
    for batch_index, call in enumerate(calls):
        for original, index in get_getitem_users(call) if returns_tuple else [(call, 0)]:
            # Each result gets its own storage, as in `fold.rewrite_calls`.
            item = build(aten.clone.default, build(aten.select.int, results[index], 0, batch_index))
            replacements[original] = build.match_strides(item, get_fake_tensor(original))
    for original, item in replacements.items():
        replace_node(original, item)


def _build_stack(build: Builder, items: Sequence[fx.Node], ndim: int) -> fx.Node:
    """Stacks `items`, and inserts dimensions of size 1 after the first until there are `ndim`."""
    stack = _find_existing_stack(items) or build(
        aten.cat.default, [build(aten.unsqueeze.default, item, 0) for item in items]
    )
    while get_fake_tensor(stack).ndim < ndim:
        stack = build(aten.unsqueeze.default, stack, 1)
    return stack


def _find_existing_stack(items: Sequence[fx.Node]) -> fx.Node | None:
    """Returns `x` if `items` is `x[0], x[1], ...`, covering all of `x`."""
    if items[0].target is not aten.select.int:
        return None
    source = items[0].all_input_nodes[0]
    is_complete = get_static_size(get_fake_tensor(source).shape[0]) == len(items) and all(
        item.target is aten.select.int and item.args == (source, 0, index) for index, item in enumerate(items)
    )
    return source if is_complete else None
