"""Whether each rule is expected to be faster than the library call."""

from collections.abc import Collection, Hashable, Sequence

from torch import fx

from inductor_ext._fx.graph import get_fake_tensor
from inductor_ext._fx.matmul import MatmulNode
from inductor_ext._fx.shapes import Size, get_shape_key, get_size_hint, get_static_size
from inductor_ext.passes.batch_solves.solve import (
    CHOLESKY,
    SolveNode,
    count_operand_elements,
    get_batch_size,
    get_matrix,
    get_matrix_size,
    get_result,
)

# The unrolled code, and the time to compile it, grow with the square of the matrix size.
_FUSE_MAX_MATRIX_SIZE = 8
# Fusing saves the library's overhead per system, which matters for many systems with few right-hand sides.
_FUSE_MIN_BATCH_SIZE = 64
_FUSE_MAX_RHS_COUNT = 8
# It also saves the library's copies of the right-hand sides, which matter if there are very many.
_FUSE_LARGE_RHS_COUNT = 4096

_FOLD_MIN_ITEMS_PER_MATRIX = 4
# Folding copies the right-hand sides instead of the matrix. Above these numbers of elements the copy costs
# more, and the matrix must be over twice as large as the right-hand sides.
_FOLD_CHEAP_COPY_NUMEL = 2**22
_FOLD_CALLS_CHEAP_COPY_NUMEL = 2**12

BLOCK_LEAF_SIZE = 128
_BLOCK_MIN_MATRIX_SIZE = 256
_BLOCK_MIN_RHS_COUNT = 128
_BLOCK_MIN_BATCH_SIZE = 9

# Merging saves the overhead of a call, and costs a copy of its operands.
_MERGE_MAX_NUMEL = {"cpu": 2**12, "cuda": 2**20}
# On CUDA, torch loops over a small batch of large systems, so merging those saves nothing.
_CUDA_LOOP_MAX_BATCH_SIZE = 8
_CUDA_LOOP_MIN_MATRIX_SIZE = 64

# Up to this K, a float64 matmul costs less than storing each item's result, even at 1/64 of float32's rate.
_FLOAT64_SUM_MAX_K = 8


def should_fuse(node: fx.Node) -> bool:
    if not _is_unrollable(get_matrix_size(node)):
        return False
    is_large_batch = _estimate_size(get_batch_size(get_result(node))) >= _FUSE_MIN_BATCH_SIZE
    if node.target is CHOLESKY:
        return is_large_batch
    rhs_count = _estimate_size(SolveNode.from_node(node).rhs_count)
    return (is_large_batch and rhs_count <= _FUSE_MAX_RHS_COUNT) or rhs_count >= _FUSE_LARGE_RHS_COUNT


def should_store_row_major(solve: SolveNode) -> bool:
    """Later kernels read a fused solution with long rows faster than eager's column-major one."""
    has_readers = any(user.op != "output" for user in solve.node.users)
    return has_readers and _estimate_size(solve.rhs_count) >= _FUSE_LARGE_RHS_COUNT


def should_fuse_matmul(node: fx.Node, fused_batch_sizes: Collection[Hashable]) -> bool:
    """A small `bmm` over the batch of a fused solve would otherwise split the fused kernel."""
    matmul = MatmulNode(node, has_bias=False)
    batch_size = get_shape_key(get_fake_tensor(matmul.left).shape[:1])
    return batch_size in fused_batch_sizes and all(map(_is_unrollable, matmul.sizes))


def should_fold(solve: SolveNode) -> bool:
    is_copy_cheap = _estimate_size(solve.result.numel()) <= _FOLD_CHEAP_COPY_NUMEL
    is_shared = _estimate_size(solve.items_per_matrix) >= _FOLD_MIN_ITEMS_PER_MATRIX
    return is_shared and _has_few_rhs(
        _estimate_size(solve.rhs_count), _estimate_size(solve.matrix_size), is_copy_cheap
    )


def should_fold_calls(solves: Sequence[SolveNode]) -> bool:
    matrix_size = _estimate_size(solves[0].matrix_size)
    rhs_count = max(_estimate_size(solve.rhs_count) for solve in solves)
    return _has_few_rhs(rhs_count, matrix_size, rhs_count * matrix_size <= _FOLD_CALLS_CHEAP_COPY_NUMEL)


def should_block(solve: SolveNode) -> bool:
    return (
        _estimate_size(solve.matrix_size) >= _BLOCK_MIN_MATRIX_SIZE
        and _estimate_size(solve.rhs_count) >= _BLOCK_MIN_RHS_COUNT
        and _estimate_size(get_batch_size(solve.result)) >= _BLOCK_MIN_BATCH_SIZE
    )


def get_merge_skip_reason(group: Sequence[fx.Node]) -> str | None:
    matrix = get_fake_tensor(get_matrix(group[0]))
    if _estimate_size(count_operand_elements(group[0])) > _MERGE_MAX_NUMEL.get(matrix.device.type, 0):
        return "too large to amortize the copy into a batch"
    batch_size = len(group) * _estimate_size(get_batch_size(matrix))
    is_large = _estimate_size(matrix.shape[-1]) >= _CUDA_LOOP_MIN_MATRIX_SIZE
    if matrix.is_cuda and is_large and batch_size <= _CUDA_LOOP_MAX_BATCH_SIZE:
        return f"CUDA would loop over a batch of {batch_size} systems of this size"
    return None


def should_sum_in_float64(k: Size) -> bool:
    """`k` is the contracted size of each item's matmul."""
    return 0 < _estimate_size(k) <= _FLOAT64_SUM_MAX_K


def _estimate_size(size: Size) -> int:
    """Returns the size hint, or 0 for a size that depends on data."""
    return get_size_hint(size) or 0


def _is_unrollable(size: Size) -> bool:
    return 0 < (get_static_size(size) or 0) <= _FUSE_MAX_MATRIX_SIZE


def _has_few_rhs(rhs_count: int, matrix_size: int, is_copy_cheap: bool) -> bool:
    return rhs_count * (1 if is_copy_cheap else 2) < matrix_size
