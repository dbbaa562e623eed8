"""Rewrites triangular solves and Cholesky factorizations.

Each rule has a module of its own: `deduplicate` and `batch_sum` for `share_matrices`, and `fuse`, `fold`,
`block` and `merge` for `batch_solves`.
"""

from collections.abc import Hashable

import torch
from torch import fx

from inductor_ext import _compat
from inductor_ext._fx.effects import depends_on_strides
from inductor_ext._fx.graph import Builder, find_call_nodes, find_descendants
from inductor_ext._fx.shapes import get_shape_key
from inductor_ext._fx.size_nodes import SizeNodes
from inductor_ext._pass_manager import PassContext
from inductor_ext.passes.batch_solves import (
    batch_sum,
    block,
    deduplicate,
    fold,
    fuse,
    grouping,
    heuristics,
    legality,
    merge,
)
from inductor_ext.passes.batch_solves.conjugates import resolve_conjugates
from inductor_ext.passes.batch_solves.solve import (
    CHOLESKY,
    SOLVES,
    SolveNode,
    get_batch_size,
    get_matrix,
    get_matrix_size,
    get_result,
)

aten = torch.ops.aten


def share_matrices(graph: fx.Graph, context: PassContext) -> None:
    """Removes the per-item copies of a shared matrix, and of its gradient."""
    if not (nodes := find_call_nodes(graph, (*SOLVES, CHOLESKY))):
        return
    sizes = SizeNodes(graph)
    for node in nodes:
        if legality.can_deduplicate(node, sizes):
            matrix = get_matrix(node)
            source = deduplicate.build_broadcast_source(Builder(node), matrix, sizes)
            if source is not matrix:
                if node.target is CHOLESKY:  # A solve is reported later, when `batch_solves` folds it.
                    context.rewrote(node, "folded: a repeated matrix is factorized once")
                deduplicate.rewrite(node, source, sizes)
    solve_descendants = find_descendants(graph, lambda node: node.target in SOLVES)
    for total in batch_sum.find_batch_sums(graph):
        is_candidate = total.terms in solve_descendants and legality.can_reshape(total.terms, sizes)
        if is_candidate and (moved := batch_sum.build_moved_sum(total, sizes)):
            context.rewrote(total.node, "folded the batch sum of a shared matrix's gradient into one matmul")
            batch_sum.rewrite(total, moved, sizes)
    graph.eliminate_dead_code()


def batch_solves(graph: fx.Graph, context: PassContext) -> None:
    """Applies the first rule that is legal and profitable to each call: fuse, fold, block or merge."""
    if not (nodes := find_call_nodes(graph, (*SOLVES, CHOLESKY))):
        return
    sizes, can_change_strides = SizeNodes(graph), not depends_on_strides(graph)
    allow_blocking = context.settings.batch_solves == "block"
    fused_batch_sizes: set[Hashable] = set()
    remaining = []
    for node in nodes:
        solve = None if node.target is CHOLESKY else SolveNode.from_node(node)
        if solve and (reason := legality.get_unsupported_reason(solve)):
            context.declined(node, reason)
        elif legality.can_fuse(node, sizes) and heuristics.should_fuse(node):
            fused_batch_sizes.add(get_shape_key([get_batch_size(get_result(node))]))
            _fuse_call(node, sizes, can_change_strides, context)
        elif solve and legality.can_fold(solve, sizes) and heuristics.should_fold(solve):
            context.rewrote(node, "folded the batch items that share a matrix into its right-hand sides")
            fold.rewrite_batch(solve, sizes)
        elif solve and allow_blocking and legality.can_block(solve) and heuristics.should_block(solve):
            context.rewrote(node, "blocked into matmuls and smaller solves")
            block.rewrite(solve, heuristics.BLOCK_LEAF_SIZE)
        else:
            remaining.append(node)

    for node in find_call_nodes(graph, [aten.bmm.default]):
        if legality.can_fuse_matmul(node) and heuristics.should_fuse_matmul(node, fused_batch_sizes):
            context.rewrote(node, "fused: unrolled small matmuls over the batch of a fused solve")
            fuse.rewrite_matmul(node)
    for calls in grouping.group_independent_calls(graph, set(remaining)):
        unfolded_calls = _fold_calls(calls, sizes, context)
        _merge_calls(unfolded_calls, context)
    _compat.sort_topologically(graph)
    resolve_conjugates(graph)
    graph.eliminate_dead_code()


def _fuse_call(node: fx.Node, sizes: SizeNodes, can_change_strides: bool, context: PassContext) -> None:
    size = get_matrix_size(node)
    if node.target is CHOLESKY:
        context.rewrote(node, f"fused: unrolled factorizations of size {size} into pointwise code")
        fuse.rewrite_cholesky(node, sizes)
    else:
        context.rewrote(node, f"fused: unrolled systems of size {size} into pointwise code")
        solve = SolveNode.from_node(node)
        row_major = can_change_strides and heuristics.should_store_row_major(solve)
        fuse.rewrite_solve(solve, sizes, row_major=row_major)


def _fold_calls(calls: list[fx.Node], sizes: SizeNodes, context: PassContext) -> list[fx.Node]:
    """Folds those of the independent `calls` that share a matrix, and returns the others in graph order."""
    remaining = []
    for group in grouping.group_by_matrix(calls):
        solves = list(map(SolveNode.from_node, group)) if len(group) > 1 else []
        if solves and legality.can_fold_calls(solves, sizes) and heuristics.should_fold_calls(solves):
            for node in group:
                context.rewrote(node, f"folded {len(group)} solves with one matrix into its right-hand sides")
            fold.rewrite_calls(solves, sizes)
        else:
            remaining += group
    return sorted(remaining)


def _merge_calls(calls: list[fx.Node], context: PassContext) -> None:
    """Merges those of the independent `calls` that have equal shapes and flags, and declines the others."""
    for group in grouping.group_by_shape(calls):
        reason = legality.get_merge_unsupported_reason(group[0]) or heuristics.get_merge_skip_reason(group)
        if len(group) == 1:
            reason = "no small systems to fuse, no shared matrix to fold, and no matching call to merge"
        for node in group:
            if reason:
                context.declined(node, reason)
            else:
                context.rewrote(node, f"merged {len(group)} independent calls into one batched call")
        if not reason:
            merge.rewrite(group)
