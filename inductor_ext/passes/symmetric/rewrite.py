"""Replaces symmetric matmuls by `TRIANGLE_MATMUL`, or by a plain `baddbmm`."""

import torch
from torch import fx

from inductor_ext._fx.graph import Builder, get_fake_tensor, replace_node
from inductor_ext._fx.matmul import MatmulNode
from inductor_ext._ops.symmetric import TRIANGLE_MATMUL

aten = torch.ops.aten


def rewrite_gram_matmul(matmul: MatmulNode) -> None:
    build, like = Builder(matmul.node), get_fake_tensor(matmul.node)
    operands = [matmul.left, matmul.right]
    if like.ndim == 2:
        operands = [build(aten.unsqueeze.default, operand, 0) for operand in operands]
    result = build(TRIANGLE_MATMUL, None, *operands, 0.0, 1.0, like.dtype)
    replace_node(matmul.node, build(aten.squeeze.dim, result, 0) if like.ndim == 2 else result)


def rewrite_baddbmm(node: fx.Node) -> None:
    replace_node(node, Builder(node)(TRIANGLE_MATMUL, *node.args, get_fake_tensor(node).dtype))


def lower_to_baddbmm(node: fx.Node) -> None:
    addend, left, right, beta, alpha = node.args
    replace_node(node, Builder(node)(aten.baddbmm.default, addend, left, right, beta=beta, alpha=alpha))
