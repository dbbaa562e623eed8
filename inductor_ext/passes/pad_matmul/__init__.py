"""Pads matmuls and attention heads to the alignment that tensor cores require."""

from torch import fx

from inductor_ext._fx.graph import get_fake_tensor
from inductor_ext._fx.matmul import MatmulNode, find_matmuls, find_scaled_matmuls
from inductor_ext._fx.shapes import get_static_size, is_multiple
from inductor_ext._pass_manager import PassContext
from inductor_ext.passes.pad_matmul import attention, heuristics, legality, propagation, rewrite
from inductor_ext.passes.pad_matmul.padded_graph import PaddedGraph
from inductor_ext.passes.pad_matmul.padding import MatmulPadding


def pad_matmul(graph: fx.Graph, context: PassContext) -> None:
    """Pads misaligned matmuls, and keeps the tensors between them padded."""
    matmuls = (*find_matmuls(graph), *find_scaled_matmuls(graph))
    candidates = {matmul.node: matmul for matmul in matmuls if heuristics.is_misaligned(matmul)}
    if not candidates:
        return
    padded_graph = PaddedGraph(graph)
    cost_model = None if context.settings.pad_matmul == "always" else heuristics.CostModel(padded_graph)
    propagating_nodes = propagation.find_propagating_nodes(graph, candidates.keys())
    for node in list(graph.nodes):
        if matmul := candidates.get(node):
            alignment = heuristics.get_alignment(get_fake_tensor(matmul.left))
            padding = legality.get_legal_padding(matmul, alignment, padded_graph.sizes)
            reason = legality.get_unsupported_reason(matmul, padding)
            if cost_model and not reason:
                padding = cost_model.select_padding(matmul, padding)
                reason = cost_model.get_skip_reason(matmul, padding)
            if reason:
                context.declined(node, reason)
            else:
                context.rewrote(node, _describe_padding(matmul, padding))
                rewrite.rewrite_matmul(padded_graph, matmul, padding)
        elif node in propagating_nodes and any(map(padded_graph.get_padding, node.all_input_nodes)):
            propagation.propagate_padding(padded_graph, node)
    padded_graph.finalize()


def pad_attention(graph: fx.Graph, context: PassContext) -> None:
    """Pads the head size of `scaled_dot_product_attention` in Dynamo's graph."""
    for call in attention.find_attention_calls(graph):
        # Under autocast the operands may still be float32, so only the result shows the compute dtype.
        alignment = heuristics.get_alignment(call.result)
        if (
            alignment == 1
            or call.result.is_nested
            or all(is_multiple(size, alignment) for size in call.head_sizes)
        ):
            continue
        reason = legality.get_attention_unsupported_reason(call.head_sizes)
        if context.settings.pad_matmul != "always":
            reason = reason or heuristics.get_device_skip_reason(call.result.device)
        if reason:
            context.declined(call.node, reason)
        else:
            summary = f"padded the head size {call.head_sizes[0]} to a multiple of {alignment}"
            context.rewrote(call.node, f"{summary}, keeping the original scale")
            attention.rewrite_attention(call, alignment)


def _describe_padding(matmul: MatmulNode, padding: MatmulPadding) -> str:
    changes = []
    for name, size, multiple in zip("MKN", matmul.sizes, padding, strict=True):
        if multiple:
            static_size = get_static_size(size)
            padded = (
                f"a multiple of {multiple}" if static_size is None else static_size + -static_size % multiple
            )
            changes.append(f"{name} {size} -> {padded}")
    return f"padded {', '.join(changes)} for {heuristics.ALIGNMENT_BYTES}-byte alignment"
