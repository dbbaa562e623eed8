"""Replaces a batch of copies of a matrix by an expanded view of that matrix."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from inductor_ext._fx.graph import Builder, get_fake_tensor, get_getitem_users, replace_node, strip_transposes
from inductor_ext._fx.shapes import Size, is_same_shape, statically_known_true
from inductor_ext._fx.size_nodes import SizeNodes
from inductor_ext._fx.snapshots import build_snapshot, is_snapshot
from inductor_ext.passes.batch_solves.solve import CHOLESKY, get_matrix

aten = torch.ops.aten

_COPIES = (aten.repeat.default, aten.clone.default)


def rewrite(node: fx.Node, source: fx.Node, sizes: SizeNodes) -> None:
    """Makes a solve or a factorization read `source`, which broadcasts to its matrix."""
    build = Builder(node)

    def expand_as(value: fx.Node, original: fx.Node) -> fx.Node:
        return build(aten.expand.default, value, sizes.materialize_shape(get_fake_tensor(original).shape))

    if node.target is CHOLESKY:
        factorization = build(CHOLESKY, source, **node.kwargs)
        for user, index in get_getitem_users(node):
            expanded = expand_as(build(operator.getitem, factorization, index), user)
            replace_node(user, build.match_strides(expanded, get_fake_tensor(user)))
        node.graph.erase_node(node)
    else:
        matrix = get_matrix(node)
        node.replace_input_with(matrix, expand_as(source, matrix))


def build_broadcast_source(build: Builder, node: fx.Node, sizes: SizeNodes) -> fx.Node:
    """Returns a smaller batch that broadcasts to the values of `node`, or `node` if none is found."""
    if is_shared_mask(node):
        args: Any = node.args
        condition, masked, zero = args
        result = build_broadcast_source(build, masked, sizes)
        return node if result is masked else build(aten.where.self, condition, result, zero)
    if node.target not in (*_COPIES, aten.expand.default, aten._conj.default):
        source, is_transposed = strip_transposes(node)
        if source is node or (result := build_broadcast_source(build, source, sizes)) is source:
            return node
        return build.transpose(result) if is_transposed else result

    source = node.all_input_nodes[0]
    source_shape = get_fake_tensor(source).shape
    if not _is_batch_broadcast(source_shape, get_fake_tensor(node).shape) or not sizes.can_materialize(
        *source_shape
    ):
        return node
    is_copy = node.target in _COPIES
    build = Builder(node) if is_copy else build
    result = build_broadcast_source(build, source, sizes)
    if statically_known_true(get_fake_tensor(result).numel() == get_fake_tensor(node).numel()):
        return node
    if is_copy and not is_snapshot(result):
        # The caller may overwrite the source before backward. The copy reads the snapshot too, which puts
        # the snapshot in the forward graph and lets later calls of this function find the same one.
        result = build_snapshot(build, result)
        node.replace_input_with(
            source, build(aten.expand.default, result, sizes.materialize_shape(source_shape))
        )
    return build(aten._conj.default, result) if node.target is aten._conj.default else result


def is_shared_mask(node: fx.Node) -> bool:
    """Returns whether `node` zeroes the same entries of every matrix, as a decomposed `tril` does."""
    if node.target is not aten.where.self:
        return False
    args: Any = node.args
    condition, masked, other = args
    return (
        other.target is aten.full.default
        and other.args[:2] == ([], 0)
        and get_fake_tensor(condition).ndim <= 2
        and has_same_shape_and_dtype(masked, node)
    )


def has_same_shape_and_dtype(operand: object, node: fx.Node) -> bool:
    if not isinstance(operand, fx.Node) or not isinstance(value := operand.meta.get("val"), torch.Tensor):
        return False
    like = get_fake_tensor(node)
    return value.dtype == like.dtype and is_same_shape(value.shape, like.shape)


def _is_batch_broadcast(source_shape: Sequence[Size], shape: Sequence[Size]) -> bool:
    """Returns whether `source_shape` broadcasts to `shape` along batch dimensions only."""
    return len(source_shape) >= 2 and all(
        statically_known_true(old == new) or (index >= 2 and statically_known_true(old == 1))
        for index, (old, new) in enumerate(zip(source_shape[::-1], shape[::-1], strict=False))
    )
