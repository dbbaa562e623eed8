"""Converts matmuls, and the two matmuls of their gradients, to float8."""

from torch import fx

from inductor_ext._fx.formatting import format_dtype
from inductor_ext._fx.graph import find_descendants, get_fake_tensor
from inductor_ext._fx.matmul import MatmulNode, find_matmuls
from inductor_ext._fx.provenance import get_autograd_sequence_number, is_tangent
from inductor_ext._fx.size_nodes import SizeNodes
from inductor_ext._ops.devices import warn_if_float8_unsupported
from inductor_ext._pass_manager import PassContext
from inductor_ext.passes.float8 import heuristics, legality, recipes, rewrite
from inductor_ext.passes.float8.operands import OperandCaster
from inductor_ext.passes.float8.recipes import RECIPES


def convert_matmuls(graph: fx.Graph, context: PassContext) -> None:
    if not (matmuls := find_matmuls(graph)):
        return
    settings = context.settings
    assert settings.float8
    # Analyze the graph first, since a rewrite hides which operands are weights and which are gradients.
    gradients = find_descendants(graph, is_tangent)
    forward_matmuls = [matmul for matmul in matmuls if matmul.node not in gradients]
    weights = recipes.find_weights(graph, forward_matmuls)
    all_casts = [
        recipes.select_casts(RECIPES[settings.float8], matmul, gradients, weights) for matmul in matmuls
    ]
    output_heads = heuristics.find_output_heads(graph, forward_matmuls, gradients)
    sizes, caster = SizeNodes(graph), OperandCaster(graph)
    forward_reasons: dict[int, str | None] = {}

    def get_decline_reason(matmul: MatmulNode) -> str | None:
        """The heuristics decide on a forward matmul, and its gradient matmuls inherit the decision."""
        is_forward, sequence_number = matmul.node not in gradients, get_autograd_sequence_number(matmul.node)
        reason = legality.get_unsupported_reason(matmul, sizes, can_pad=bool(settings.pad_matmul))
        if not is_forward and sequence_number in forward_reasons:
            return reason or forward_reasons[sequence_number]
        reason = reason or heuristics.get_skip_reason(matmul, settings.float8_filter, output_heads)
        if is_forward and sequence_number is not None:
            forward_reasons[sequence_number] = reason
        return reason

    for matmul, casts in zip(matmuls, all_casts, strict=True):
        node = matmul.node
        warn_if_float8_unsupported(get_fake_tensor(node).device, settings.float8_filter)
        if casts is None:
            context.declined(node, "the recipe keeps weight gradients in high precision")
        elif reason := get_decline_reason(matmul) or legality.get_unsupported_operand_reason(matmul, casts):
            context.declined(node, reason)
        else:
            operands = caster.build_operands(matmul, casts)
            dtypes = " x ".join(format_dtype(get_fake_tensor(operand.data).dtype) for operand in operands)
            context.rewrote(node, f"{settings.float8} {dtypes}")
            rewrite.rewrite_matmul(matmul, *operands, sizes, is_forward=node not in gradients)
    graph.eliminate_dead_code()
