"""A uniform view of the matmul nodes of a graph."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from inductor_ext._fx.graph import Builder, find_call_nodes, get_fake_tensor
from inductor_ext._fx.provenance import get_module_path
from inductor_ext._fx.shapes import Size, get_size_hint, is_empty

aten = torch.ops.aten

# CUDA's float8 matmul requires K and N to be multiples of this.
CUDA_FLOAT8_ALIGNMENT = 16


@dataclass(frozen=True)
class Product:
    """The description of a matmul that a `float8_filter` predicate receives.

    A symbolic size has its value in the call being compiled.

    Attributes:
        m: The rows of the left operand. For `nn.Linear`, the number of tokens.
        k: The contracted size. For `nn.Linear`, `in_features`.
        n: The columns of the right operand. For `nn.Linear`, `out_features`.
        batch: The number of matrices in each operand.
        dtype: The dtype of the operands.
        device: The device of the operands.
        module: The path of the enclosing module, such as "blocks.0.mlp", or "" if there is none.
    """

    m: int
    k: int
    n: int
    batch: int
    dtype: torch.dtype
    device: torch.device
    module: str


@dataclass(frozen=True)
class MatmulNode:
    """A call of `mm`, `bmm`, `addmm`, `baddbmm` or `_scaled_mm`.

    The operands are read from `node` on each access, so they stay current while a pass replaces them.
    """

    node: fx.Node
    has_bias: bool

    def _get_operand(self, index: int) -> fx.Node:
        operand = self.node.args[index]
        assert isinstance(operand, fx.Node)
        return operand

    @property
    def bias(self) -> fx.Node | None:
        return self._get_operand(0) if self.has_bias else None

    @property
    def left(self) -> fx.Node:
        return self._get_operand(self.has_bias)

    @property
    def right(self) -> fx.Node:
        return self._get_operand(self.has_bias + 1)

    @property
    def sizes(self) -> tuple[Size, Size, Size]:
        """M, K and N."""
        left, right = get_fake_tensor(self.left), get_fake_tensor(self.right)
        return left.shape[-2], left.shape[-1], right.shape[-1]

    @property
    def is_empty(self) -> bool:
        return is_empty((*get_fake_tensor(self.left).shape, *self.sizes))

    @property
    def is_scaled(self) -> bool:
        return self.node.target in _SCALED_MATMULS

    def get_hints(self) -> Product | None:
        """Describes the matmul in the call being compiled. Returns None if a size depends on data."""
        left = get_fake_tensor(self.left)
        m, k, n, batch = map(get_size_hint, (*self.sizes, left.shape[0] if left.ndim == 3 else 1))
        if m is None or k is None or n is None or batch is None:
            return None
        return Product(m, k, n, batch, left.dtype, left.device, get_module_path(self.node))

    def build_call(self, build: Builder, left: fx.Node, right: fx.Node, bias: fx.Node | None) -> fx.Node:
        """Builds the same call with other operands."""
        assert callable(self.node.target)
        operands = (left, right) if bias is None else (bias, left, right)
        return build(self.node.target, *operands, *self.node.args[len(operands) :], **self.node.kwargs)


def unaligned_scaled_mm(left: torch.Tensor, right: torch.Tensor, *rest: Any) -> torch.Tensor:
    """A placeholder for a misaligned CUDA `_scaled_mm`, which raises even on fake tensors.

    The `float8` pass emits it, and `pad_matmul` replaces it by a padded `_scaled_mm`.
    """
    *_, out_dtype, _ = rest
    return left.new_empty((left.shape[0], right.shape[1]), dtype=out_dtype)


_SCALED_MATMULS = (aten._scaled_mm.default, unaligned_scaled_mm)


def find_matmuls(graph: fx.Graph) -> list[MatmulNode]:
    """Returns the calls of `mm`, `bmm`, `addmm` and `baddbmm`, in graph order."""
    has_bias: dict[object, bool] = {
        overload: operator in (aten.addmm, aten.baddbmm)
        for operator in (aten.mm, aten.bmm, aten.addmm, aten.baddbmm)
        for overload in (operator.default, operator.dtype)
    }
    return [MatmulNode(node, has_bias[node.target]) for node in find_call_nodes(graph, has_bias)]


def find_scaled_matmuls(graph: fx.Graph) -> list[MatmulNode]:
    return [MatmulNode(node, has_bias=False) for node in find_call_nodes(graph, _SCALED_MATMULS)]
