"""Whether each rule preserves the results and the errors of a call, and can be expressed in the graph."""

from collections.abc import Sequence

import torch
from torch import fx

from inductor_ext._fx.graph import get_fake_tensor
from inductor_ext._fx.shapes import (
    Size,
    get_size_hint,
    get_static_size,
    is_empty,
    is_same_shape,
    statically_known_true,
)
from inductor_ext._fx.size_nodes import SizeNodes
from inductor_ext._ops.devices import has_full_precision_matmul
from inductor_ext.passes.batch_solves.solve import (
    CHOLESKY,
    SolveNode,
    count_operand_elements,
    get_matrix,
    get_matrix_size,
    get_result,
)

# With more right-hand sides, some versions of cuBLAS return wrong values from a batched solve.
_CUDA_MAX_RHS_COUNT = 524_280


def get_unsupported_reason(solve: SolveNode) -> str | None:
    """Returns why no rule of `batch_solves` can rewrite `solve`."""
    if is_empty(solve.result.shape):
        return "the system is empty"
    if get_size_hint(solve.result.numel()) is None:
        return "a size depends on data"
    if solve.returns_tuple and any(user.args[1:] != (0,) for user in solve.node.users):
        return "its copy of the matrix is used"
    return None


def can_reshape(node: fx.Node, sizes: SizeNodes) -> bool:
    shape = get_fake_tensor(node).shape
    return not is_empty(shape) and sizes.can_materialize(*shape)


def can_deduplicate(node: fx.Node, sizes: SizeNodes) -> bool:
    return can_reshape(get_matrix(node), sizes) and not _checks_errors(node)


def can_fuse(node: fx.Node, sizes: SizeNodes) -> bool:
    result = get_result(node)
    return (
        not result.is_complex()  # Inductor generates no code for complex tensors.
        and bool(get_static_size(get_matrix_size(node)))
        and sizes.can_materialize(*result.shape)
        and not _checks_errors(node)
    )


def can_fuse_matmul(node: fx.Node) -> bool:
    """Excludes 16-bit dtypes, for which `bmm` accumulates in a higher precision."""
    left = get_fake_tensor(node.all_input_nodes[0])
    return left.dtype in (torch.float32, torch.float64) and bool(get_static_size(left.shape[-1]))


def can_fold(solve: SolveNode, sizes: SizeNodes) -> bool:
    rhs_count = solve.items_per_matrix * solve.rhs_count
    return _supports_rhs_count(solve, rhs_count) and sizes.can_materialize(*solve.result.shape)


def can_fold_calls(solves: Sequence[SolveNode], sizes: SizeNodes) -> bool:
    rhs_counts = [solve.rhs_count for solve in solves]
    return _supports_rhs_count(solves[0], sum(rhs_counts)) and sizes.can_materialize(*rhs_counts)


def can_block(solve: SolveNode) -> bool:
    result = solve.result
    return (
        not result.is_complex()
        and has_full_precision_matmul(result)  # TF32 or bf16 matmuls are less accurate than the solve.
        and result.ndim == 3
        and is_same_shape(get_fake_tensor(solve.matrix).shape[:-2], get_fake_tensor(solve.rhs).shape[:-2])
        and get_static_size(solve.matrix_size) is not None
        and statically_known_true(solve.rhs_count <= _CUDA_MAX_RHS_COUNT)
    )


def get_merge_unsupported_reason(node: fx.Node) -> str | None:
    if not get_size_hint(count_operand_elements(node)):
        return "the operands are empty, or a size depends on data"
    if _checks_errors(node):
        return "with check_errors=True, the error message would name an item of the merged batch"
    solve = None if node.target is CHOLESKY else SolveNode.from_node(node)
    if solve and not _supports_rhs_count(solve, solve.rhs_count):
        return f"a batched solve on CUDA may be wrong with more than {_CUDA_MAX_RHS_COUNT:,} right-hand sides"
    return None


def _checks_errors(node: fx.Node) -> bool:
    """Such a factorization raises an error that names the batch item, so its batch must not change."""
    return bool(node.kwargs.get("check_errors"))


def _supports_rhs_count(solve: SolveNode, rhs_count: Size) -> bool:
    return not solve.result.is_cuda or statically_known_true(rhs_count <= _CUDA_MAX_RHS_COUNT)
