"""What a node does besides computing values: mutation, communication, errors and reading strides."""

from typing import Any

import torch
from torch import fx

from inductor_ext import _compat

# Prefixes of the operators whose results depend on the strides of their inputs.
_STRIDE_DEPENDENT_OPERATORS = (
    "as_strided",
    "resize",
    "view.dtype",
    "view_as_complex",
    "view_as_real",
    "sym_stride",
    "set",
)
_CORE_NAMESPACES = ("aten", "prims")


def get_mutated_arguments(node: fx.Node) -> list[Any]:
    """Returns the arguments that `node` may write to."""
    if isinstance(node.target, _compat.HigherOrderOperator):
        return list(node.all_input_nodes)
    if not isinstance(node.target, _compat.OpOverload):
        return []
    return [
        node.args[index] if index < len(node.args) else node.kwargs.get(argument.name)
        for index, argument in enumerate(_compat.get_schema(node.target).arguments)
        if argument.alias_info is not None and argument.alias_info.is_write
    ]


def is_pure_pointwise(node: fx.Node) -> bool:
    """Returns whether `node` is elementwise, deterministic and free of mutation."""
    target = node.target
    if target is torch.ops.prims.convert_element_type.default:
        return True
    return (
        isinstance(target, _compat.OpOverload)
        and target.namespace in _CORE_NAMESPACES
        and torch.Tag.pointwise in target.tags
        and torch.Tag.nondeterministic_seeded not in target.tags
        and not _compat.get_schema(target).is_mutable
    )


def is_collective(node: fx.Node) -> bool:
    return isinstance(node.target, _compat.OpOverload) and (
        "c10d" in node.target.namespace or node.target.namespace in ("_dtensor", "symm_mem")
    )


def is_linalg_error_check(node: fx.Node) -> bool:
    """Returns whether `node` raises the error of a failed factorization, or manages an effect token."""
    check = torch.ops.aten._linalg_check_errors.default
    return (
        node.target is check
        or any(argument is check for argument in node.args)
        or "_token" in str(node.target)
    )


def depends_on_strides(graph: fx.Graph) -> bool:
    """Returns whether the strides of an intermediate tensor may affect the results of `graph`.

    The strides of outputs do not count, since Inductor restores them.
    """
    return any(map(_may_read_strides, graph.nodes))


def _may_read_strides(node: fx.Node) -> bool:
    if isinstance(node.target, _compat.OpOverload):
        is_custom = node.target.namespace not in _CORE_NAMESPACES
        return is_custom or node.target.__name__.startswith(_STRIDE_DEPENDENT_OPERATORS)
    return isinstance(node.target, _compat.HigherOrderOperator) and not is_linalg_error_check(node)
