"""Works around a failure of Inductor on solves with lazily conjugated operands."""

import torch
from torch import fx

from inductor_ext._fx.graph import Builder, find_call_nodes, get_fake_tensor
from inductor_ext.passes.batch_solves.solve import SolveNode

aten = torch.ops.aten


def resolve_conjugates(graph: fx.Graph) -> None:
    """Copies each conjugated operand. Otherwise the result has other strides than Inductor expects."""
    for node in find_call_nodes(graph, [aten.linalg_solve_triangular.default]):
        build = Builder(node)
        conjugated = [operand for operand in node.all_input_nodes if get_fake_tensor(operand).is_conj()]
        if conjugated:
            copies = {operand: build(aten.clone.default, operand) for operand in conjugated}
            solve = SolveNode.from_node(node)
            matrix, rhs = (copies.get(operand, operand) for operand in (solve.matrix, solve.rhs))
            solve.replace_with(solve.build_call(build, matrix, rhs))
