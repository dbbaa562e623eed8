"""Computes only one triangle of `x @ x.mT` and of `symmetric_baddbmm`."""

from torch import fx

from inductor_ext._fx.graph import find_call_nodes, get_arguments, get_fake_tensor
from inductor_ext._fx.matmul import find_matmuls
from inductor_ext._ops.symmetric import SYMMETRIC_BADDBMM
from inductor_ext._pass_manager import PassContext
from inductor_ext.passes.symmetric import heuristics, legality, rewrite


def rewrite_symmetric_matmuls(graph: fx.Graph, context: PassContext) -> None:
    is_enabled = context.settings.symmetric_products
    for node in find_call_nodes(graph, [SYMMETRIC_BADDBMM]):
        if is_enabled and _decide_rewrite(node, get_arguments(node)["left"], context):
            rewrite.rewrite_baddbmm(node)
        else:
            rewrite.lower_to_baddbmm(node)
    for matmul in find_matmuls(graph) if is_enabled else ():
        if legality.is_gram_matmul(matmul) and _decide_rewrite(matmul.node, matmul.left, context):
            rewrite.rewrite_gram_matmul(matmul)


def _decide_rewrite(node: fx.Node, left_node: fx.Node, context: PassContext) -> bool:
    """Returns whether to compute one triangle of `node`, and reports the decision."""
    left, result = get_fake_tensor(left_node), get_fake_tensor(node)
    if reason := legality.get_unsupported_reason(left) or heuristics.get_skip_reason(left, result):
        context.declined(node, reason)
        return False
    context.rewrote(node, "computes one triangle of a symmetric matmul")
    return True
