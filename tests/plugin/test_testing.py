import pytest
import torch

from inductor_ext import register_pass
from inductor_ext.testing import check_pass

aten = torch.ops.aten


def swap_operands(graph):
    for node in graph.find_nodes(op="call_function", target=aten.mm.default):
        node.args = node.args[::-1]


def test_check_pass_returns_graphs_before_and_after():
    a, b = torch.eye(9) * 2, torch.randn(6, 9, 1, requires_grad=True)
    run = check_pass("batch_solves", lambda a, b: torch.linalg.solve_triangular(a, b, upper=True), a, b)
    ranks = [
        node.meta["val"].ndim
        for graph in (*run.before, *run.after)
        for node in graph.find_nodes(op="call_function", target=aten.linalg_solve_triangular.default)
    ]
    assert ranks == [3, 3, 2, 2] and len(run.report.rewrites) == 2


def test_check_pass_fails_for_wrong_values_or_unchanged_graphs():
    register_pass("swap")(swap_operands)
    with pytest.raises(AssertionError, match=r"(?s)not close.*results"):
        check_pass("swap", torch.mm, *torch.randn(2, 20, 20))
    with pytest.raises(AssertionError, match="'swap' changed no graph"):
        check_pass("swap", torch.bmm, *torch.randn(2, 2, 20, 20))
    with pytest.raises(ValueError, match="no pass is named"):
        check_pass("absent", torch.mm)


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: {"result": x}, lambda x: x[0, 0]])
def test_check_pass_compares_tensor_dict_and_scalar_results(wrap):
    register_pass("swap")(swap_operands)
    with pytest.raises(AssertionError, match=r"(?s)not close.*results"):
        check_pass("swap", lambda a, b: wrap(a @ b), *torch.randn(2, 20, 20))


def test_check_pass_compares_parameter_gradients_of_a_module():
    @register_pass("swap_in_backward")
    def swap_in_backward(graph):
        if any("tangents" in node.name for node in graph.nodes):
            swap_operands(graph)

    layer, x = torch.nn.Linear(20, 20, bias=False), torch.randn(20, 20)
    with pytest.raises(AssertionError, match=r"(?s)not close.*gradients"):
        check_pass("swap_in_backward", layer, x)

    @register_pass("copy_matmuls")
    def copy_matmuls(graph):
        for node in graph.find_nodes(op="call_function", target=aten.mm.default):
            with graph.inserting_before(node):
                node.replace_all_uses_with(graph.node_copy(node))

    check_pass("copy_matmuls", layer, x, options={"swap_in_backward": False})
