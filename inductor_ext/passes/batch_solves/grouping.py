"""Finds the groups of calls that one call can replace."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence

from torch import fx

from inductor_ext._fx.effects import is_collective, is_linalg_error_check
from inductor_ext._fx.graph import get_arguments, get_fake_tensor, strip_transposes
from inductor_ext._fx.shapes import get_shape_key
from inductor_ext.passes.batch_solves.solve import CHOLESKY, SolveNode, get_operands


def group_independent_calls(graph: fx.Graph, calls: set[fx.Node]) -> list[list[fx.Node]]:
    """Partitions `calls` into groups whose members can run at the same time.

    The members of a group have the same depth: the number of `calls` on the longest path to them. Depth
    increases along every dependency, so no choice of merges within the groups creates a cycle. They also
    follow the same number of side effects, since merging delays nodes, and no node may move across a
    mutation, a random draw or a collective.
    """
    depths: dict[fx.Node, int] = {}
    groups = defaultdict(list)
    side_effect_count = 0
    for node in graph.nodes:
        depths[node] = max((depths[source] for source in node.all_input_nodes), default=0) + (node in calls)
        is_impure = node.op == "call_function" and node.is_impure() and not is_linalg_error_check(node)
        side_effect_count += is_impure or is_collective(node)
        if node in calls:
            groups[side_effect_count, depths[node]].append(node)
    return list(groups.values())


def group_by_matrix(calls: Sequence[fx.Node]) -> list[list[fx.Node]]:
    """Groups the solves with the same matrix, flags and batch shape. Each factorization stays alone."""

    def get_key(call: fx.Node) -> Hashable:
        if call.target is CHOLESKY:
            return call
        solve = SolveNode.from_node(call)
        return (
            _get_flags(call),
            strip_transposes(solve.matrix),
            get_shape_key(get_fake_tensor(solve.rhs).shape[:-2]),
        )

    return _group_by(calls, get_key)


def group_by_shape(calls: Sequence[fx.Node]) -> list[list[fx.Node]]:
    """Groups the calls with the same operator, flags, dtype, device and operand shapes."""

    def get_key(call: fx.Node) -> Hashable:
        tensors = list(map(get_fake_tensor, get_operands(call)))
        shapes = (get_shape_key(tensor.shape) for tensor in tensors)
        return _get_flags(call), tensors[0].dtype, tensors[0].device, *shapes

    return _group_by(calls, get_key)


def _group_by(calls: Sequence[fx.Node], get_key: Callable[[fx.Node], Hashable]) -> list[list[fx.Node]]:
    groups = defaultdict(list)
    for call in calls:
        groups[get_key(call)].append(call)
    return list(groups.values())


def _get_flags(call: fx.Node) -> Hashable:
    """Returns the operator and its boolean arguments."""
    return call.target, *(value for value in get_arguments(call).values() if not isinstance(value, fx.Node))
