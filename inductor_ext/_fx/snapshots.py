"""Keeps the backward graph from reading a tensor that is overwritten after the forward graph has read it."""

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from inductor_ext._fx.effects import depends_on_strides
from inductor_ext._fx.graph import Builder, find_call_nodes, get_fake_tensor, get_node_after_inputs
from inductor_ext._fx.provenance import is_backward, is_tangent
from inductor_ext._fx.shapes import get_shape_key

aten = torch.ops.aten


def build_snapshot(build: Builder, node: fx.Node) -> fx.Node:
    """Builds a copy that the partitioner may not recompute. Inductor removes it unless backward needs it."""
    snapshot = build(aten.clone.default, node)
    snapshot.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    return snapshot


def is_snapshot(node: fx.Node) -> bool:
    return node.target is aten.clone.default and node.meta.get("recompute") is CheckpointPolicy.MUST_SAVE


def snapshot_mutated_inputs(graph: fx.Graph) -> None:
    """Makes a joint graph read each input that its forward part overwrites through a snapshot.

    The partitioner treats inputs as constant. It would otherwise recompute a cast or a padded copy in
    backward, from the overwritten values.
    """
    inputs = graph.find_nodes(op="placeholder")
    writes = find_call_nodes(graph, [aten.copy_.default])
    if not writes or not any(map(is_tangent, inputs)):
        return
    mutated = {write.args[0] for write in writes if not is_backward(write)}
    build = Builder(get_node_after_inputs(graph), inherit_meta=False)
    for node in filter(mutated.__contains__, inputs):
        readers = [user for user in node.users if user not in writes or user.args[0] is not node]
        snapshot = build_snapshot(build, node)
        if _get_storage_layout(snapshot) != _get_storage_layout(node) and depends_on_strides(graph):
            graph.erase_node(snapshot)  # `as_strided` would address other elements in the copy
            continue
        for reader in readers:
            reader.replace_input_with(node, snapshot)


def _get_storage_layout(node: fx.Node) -> object:
    tensor = get_fake_tensor(node)
    return get_shape_key((*tensor.stride(), tensor.storage_offset()))
