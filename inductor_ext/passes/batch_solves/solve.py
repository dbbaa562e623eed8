"""A uniform view of the three solve operators, and accessors that also accept a Cholesky factorization."""

import math
import operator
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
from torch import fx

from inductor_ext._fx.graph import Builder, get_arguments, get_fake_tensor, replace_node
from inductor_ext._fx.shapes import Size, statically_known_true

aten = torch.ops.aten

SOLVES = (aten.linalg_solve_triangular.default, aten.triangular_solve.default, aten.cholesky_solve.default)
CHOLESKY = aten.linalg_cholesky_ex.default


class Substitution(NamedTuple):
    """A forward or back substitution that solves `T X = B`.

    T is the matrix operand, or its transpose if `transposed`. `upper` and `unitriangular` describe T.
    """

    transposed: bool
    upper: bool
    unitriangular: bool = False


@dataclass(frozen=True)
class SolveNode:
    """A call of `solve_triangular`, `triangular_solve` or `cholesky_solve`, as substitutions in sequence."""

    node: fx.Node
    matrix: fx.Node
    rhs: fx.Node
    """The right-hand sides."""
    substitutions: tuple[Substitution, ...]
    left: bool = True
    """False for `X A = B`, whose right-hand sides are rows. The substitutions then solve `A^T X^T = B^T`."""

    @classmethod
    def from_node(cls, node: fx.Node) -> Self:
        arguments = get_arguments(node)
        upper = arguments["upper"]
        if node.target is aten.linalg_solve_triangular.default:
            left = arguments["left"]
            substitution = Substitution(not left, upper == left, arguments["unitriangular"])
            return cls(node, arguments["input"], arguments["B"], (substitution,), left)
        if node.target is aten.triangular_solve.default:
            transposed = arguments["transpose"]
            substitution = Substitution(transposed, upper != transposed, arguments["unitriangular"])
            return cls(node, arguments["A"], arguments["input"], (substitution,))
        substitutions = (
            Substitution(transposed=upper, upper=False),
            Substitution(transposed=not upper, upper=True),
        )
        return cls(node, arguments["input2"], arguments["input"], substitutions)

    @property
    def result(self) -> torch.Tensor:
        return get_result(self.node)

    @property
    def matrix_size(self) -> Size:
        return self.result.shape[-2 if self.left else -1]

    @property
    def rhs_count(self) -> Size:
        """The number of right-hand sides of each system, LAPACK's `nrhs`."""
        return self.result.shape[-1 if self.left else -2]

    @property
    def returns_tuple(self) -> bool:
        """`triangular_solve` returns the solution and a copy of the matrix."""
        return self.node.target is aten.triangular_solve.default

    @property
    def shared_dims(self) -> list[int]:
        """The batch dimensions along which the matrix is broadcast or expanded, as negative indices."""
        matrix = get_fake_tensor(self.matrix)
        return [
            dim
            for dim in range(-self.result.ndim, -2)
            if dim < -matrix.ndim
            or statically_known_true(matrix.shape[dim] == 1)
            or statically_known_true(matrix.stride(dim) == 0)
        ]

    @property
    def items_per_matrix(self) -> Size:
        """The number of batch items that share each matrix."""
        return math.prod(self.result.shape[dim] for dim in self.shared_dims)

    def build_call(self, build: Builder, matrix: fx.Node, rhs: fx.Node) -> fx.Node:
        """Builds the same call with other operands, and returns its solution."""
        operands = (
            (matrix, rhs) if self.node.target is aten.linalg_solve_triangular.default else (rhs, matrix)
        )
        assert callable(self.node.target)
        result = build(self.node.target, *operands, *self.node.args[2:], **self.node.kwargs)
        return build(operator.getitem, result, 0) if self.returns_tuple else result

    def replace_with(self, solution: fx.Node, *, keep_strides: bool = True) -> None:
        if keep_strides:
            solution = Builder(self.node).match_strides(solution, self.result)
        for user in list(self.node.users) if self.returns_tuple else ():
            replace_node(user, solution)
        replace_node(self.node, solution)


def get_operands(node: fx.Node) -> list[Any]:
    """Returns the tensor arguments, in the operator's order."""
    return list(node.args[: 1 if node.target is CHOLESKY else 2])


def get_matrix(node: fx.Node) -> fx.Node:
    return node.all_input_nodes[0] if node.target is CHOLESKY else SolveNode.from_node(node).matrix


def get_result(node: fx.Node) -> torch.Tensor:
    """Returns the fake tensor of the solution or the factor."""
    value = node.meta["val"]
    return value if isinstance(value, torch.Tensor) else value[0]


def get_matrix_size(node: fx.Node) -> Size:
    return get_result(node).shape[-1] if node.target is CHOLESKY else SolveNode.from_node(node).matrix_size


def get_batch_size(matrices: torch.Tensor) -> Size:
    return math.prod(matrices.shape[:-2])


def count_operand_elements(node: fx.Node) -> Size:
    return sum(get_fake_tensor(operand).numel() for operand in get_operands(node))
