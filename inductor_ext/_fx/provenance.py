"""Where a node comes from: the user's source line and module, and its role in autograd."""

import re
from pathlib import Path
from typing import Any

import torch
from torch import fx

from inductor_ext import _compat

PACKAGE_DIRECTORY = Path(__file__).parents[1]
_LIBRARY_DIRECTORIES = (Path(torch.__file__).parent, PACKAGE_DIRECTORY)
_STACK_FRAME = re.compile(r'File "([^"]+)", line (\d+)')


def is_library_file(path: str) -> bool:
    """Returns whether `path` belongs to torch or to this package."""
    return any(Path(path).is_relative_to(directory) for directory in _LIBRARY_DIRECTORIES)


def get_source_location(node: fx.Node) -> str:
    """Returns `path:line` of the user's code that created `node`, or "" if that is unknown."""
    frames = _STACK_FRAME.findall(node.meta.get("stack_trace") or "")
    frames = [frame for frame in frames if not is_library_file(frame[0])] or frames
    return ":".join(frames[-1]) if frames else ""


def get_module_path(node: fx.Node) -> str:
    """Returns a path such as `blocks.0.mlp`, relative to the outermost module."""
    stack = list((node.meta.get("nn_module_stack") or {}).values())
    if not stack:
        return ""
    # Dynamo stores the expression that reaches the module, such as L['self'].blocks[0].mlp.
    names = re.findall(r"\w+", re.sub(r"^[LG]\['\w+'\]", "", stack[-1][0]))
    return ".".join(name for name in names if name != "_modules")


def get_provenance_meta(node: fx.Node) -> dict[str, Any]:
    """Returns the metadata that a replacement inherits: the source, and checkpoint and partitioner tags."""
    fields = (*_compat.get_copied_meta_fields(), "stack_trace", "seq_nr", "fwd_nn_module_stack")
    return {field: node.meta[field] for field in fields if field in node.meta}


def is_tangent(node: fx.Node) -> bool:
    """Returns whether `node` is an incoming gradient of a joint graph."""
    return node.op == "placeholder" and "tangents" in str(node.target)


def is_backward(node: fx.Node) -> bool:
    return node.meta.get("partitioner_tag") in ("is_backward", "must_be_in_backward")


def get_autograd_sequence_number(node: fx.Node) -> int | None:
    """Returns a number that a forward node shares with the nodes of its gradient formula."""
    return node.meta.get("seq_nr")


def find_parameters(graph: fx.Graph) -> set[fx.Node]:
    """Returns the inputs with the shape of a traced parameter. The joint graph records no exact mapping."""
    tensors = _compat.get_traced_tensors()
    shapes = {str(tensor.shape) for tensor in tensors if isinstance(tensor, torch.nn.Parameter)}
    inputs = graph.find_nodes(op="placeholder")
    return {node for node in inputs if str(getattr(node.meta.get("val"), "shape", None)) in shapes}


def find_frozen_inputs(graph: fx.Graph) -> set[fx.Node]:
    """Returns the parameters that Inductor's `freezing` is about to turn into constants."""
    inputs = graph.find_nodes(op="placeholder")
    return set() if any(map(is_tangent, inputs)) else set(inputs[: _compat.get_frozen_parameter_count()])
