"""How each recipe casts the operands of a layer's three matmuls, and which of the three a matmul is."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch
from torch import fx

from inductor_ext._fx.graph import strip_transposes
from inductor_ext._fx.matmul import MatmulNode
from inductor_ext._fx.provenance import find_parameters
from inductor_ext.passes.float8.copies import get_value_key, strip_copies


class Cast(NamedTuple):
    dtype: torch.dtype
    is_rowwise: bool = False
    """Whether the amax is taken over the contracted dimension only, and not over the whole tensor."""
    power_of_two: bool = False
    """Whether the scale is rounded down to a power of two."""


type CastPair = tuple[Cast, Cast]


class Recipe(NamedTuple):
    """In the two backward pairs, the first cast is the output gradient's. None keeps high precision."""

    output: CastPair
    input_gradient: CastPair
    weight_gradient: CastPair | None


_E4M3 = Cast(torch.float8_e4m3fn)
_E5M2 = Cast(torch.float8_e5m2)
_ROWWISE = Cast(torch.float8_e4m3fn, is_rowwise=True, power_of_two=True)

RECIPES = {
    "tensorwise": Recipe((_E4M3, _E4M3), (_E5M2, _E4M3), (_E5M2, _E4M3)),
    "rowwise": Recipe((_ROWWISE, _ROWWISE), (_ROWWISE, _ROWWISE), (_ROWWISE, _ROWWISE)),
    "rowwise_with_gw_hp": Recipe((_ROWWISE, _ROWWISE), (_ROWWISE, _ROWWISE._replace(is_rowwise=False)), None),
}


def find_weights(graph: fx.Graph, forward_matmuls: Sequence[MatmulNode]) -> set[Hashable]:
    """Returns the key of each weight: the right operand, unless only the left one is a parameter."""
    parameters = find_parameters(graph)

    def select_weight(matmul: MatmulNode) -> fx.Node:
        is_left = strip_copies(matmul.left) in parameters and strip_copies(matmul.right) not in parameters
        return matmul.left if is_left else matmul.right

    return {_get_matrix_key(select_weight(matmul)) for matmul in forward_matmuls}


def select_casts(
    recipe: Recipe, matmul: MatmulNode, gradients: set[fx.Node], weights: set[Hashable]
) -> CastPair | None:
    """Returns the casts of the left and the right operand, or None to keep high precision."""
    if matmul.node not in gradients:
        return recipe.output
    is_gradient_left = matmul.left in gradients
    other = matmul.right if is_gradient_left else matmul.left
    casts = recipe.input_gradient if _get_matrix_key(other) in weights else recipe.weight_gradient
    if casts is None:
        return None
    gradient_cast, other_cast = casts
    if other in gradients:
        return gradient_cast, gradient_cast
    return casts if is_gradient_left else (other_cast, gradient_cast)


def _get_matrix_key(operand: fx.Node) -> Hashable:
    """Returns a key that is equal for a matrix and its transpose."""
    return get_value_key(strip_transposes(operand)[0])
