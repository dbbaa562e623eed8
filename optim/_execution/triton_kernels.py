"""Triton kernels that read gradients and write parameters in place, through a table of pointers.

Each program handles one tile of `BLOCK_SIZE` elements of one block, with the formulas of `update_params` in
`_algorithm/update.py`. The kernels share these arguments:

    pointers: One row per parameter: its address, and its gradient's or 0.
    block_table: One row per block: its row in `pointers`, its first element's offset, and its row stride.
    coefficients: One row per field of `UpdateCoefficients` and a last row for the update mask, with one
        column per block.
"""

import triton
import triton.language as tl

from optim._algorithm.update import UpdateCoefficients


def _get_row(field: str) -> tl.constexpr:
    return tl.constexpr(UpdateCoefficients._fields.index(field))


_GRADIENT_GAIN = _get_row("gradient_gain")
_MOMENTUM_OLD_WEIGHT = _get_row("momentum_old_weight")
_MOMENTUM_NEW_WEIGHT = _get_row("momentum_new_weight")
_NESTEROV_OLD_WEIGHT = _get_row("nesterov_old_weight")
_NESTEROV_NEW_WEIGHT = _get_row("nesterov_new_weight")
_SQUARE_OLD_WEIGHT = _get_row("square_old_weight")
_SQUARE_NEW_WEIGHT = _get_row("square_new_weight")
_RMS_GAIN = _get_row("rms_gain")
_RMS_OFFSET = _get_row("rms_offset")
_PARAM_DECAY = _get_row("param_decay")
_GRAFT_STEP_SIZE = _get_row("graft_step_size")
_UPDATE_MASK = tl.constexpr(len(UpdateCoefficients._fields))


@triton.jit
def _locate_tile(
    pointers: tl.tensor,
    block_table: tl.tensor,
    block_numel: int,
    column_count: int,
    BLOCK_SIZE: tl.constexpr,
    IS_ALIGNED: tl.constexpr,
) -> tuple:
    """Returns the block's index, the tile's indices in the block, and pointers to its elements."""
    tile_count = tl.cdiv(block_numel, BLOCK_SIZE)
    block = (tl.program_id(0) // tile_count).to(tl.int64)
    index = tl.program_id(0) % tile_count * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    row = pointers + 2 * tl.load(block_table + 3 * block)
    params = tl.load(row).to(tl.pointer_type(tl.float32))
    grads = tl.load(row + 1).to(tl.pointer_type(tl.float32))
    offset, stride = tl.load(block_table + 3 * block + 1), tl.load(block_table + 3 * block + 2)
    if IS_ALIGNED:
        params, grads = tl.multiple_of(params, 16), tl.multiple_of(grads, 16)
        offset, stride = tl.multiple_of(offset, 4), tl.multiple_of(stride, 4)
    offsets = offset + index // column_count * stride + index % column_count
    return block, index, params + offsets, grads + offsets


@triton.jit
def _load_coefficient(coefficients: tl.tensor, block_count: int, row: tl.constexpr) -> tl.tensor:
    return tl.load(coefficients + row * block_count)


@triton.jit
def _compute_mask(index: tl.tensor, block_numel: int, coefficients: tl.tensor, block_count: int) -> tl.tensor:
    """True for the indices inside a block that is updated."""
    return index < tl.where(_load_coefficient(coefficients, block_count, _UPDATE_MASK) > 0, block_numel, 0)


@triton.jit
def _compute_directions(
    gradient: tl.tensor,
    momentum: tl.tensor,
    rms: tl.tensor,
    coefficients: tl.tensor,
    block_count: int,
    NESTEROV: tl.constexpr,
) -> tuple:
    """Returns the momentum to precondition, and the grafting direction."""
    if NESTEROV:
        momentum *= _load_coefficient(coefficients, block_count, _NESTEROV_OLD_WEIGHT)
        momentum += gradient * _load_coefficient(coefficients, block_count, _NESTEROV_NEW_WEIGHT)
    graft = momentum
    if rms is not None:
        graft /= rms * _load_coefficient(coefficients, block_count, _RMS_GAIN) + _load_coefficient(
            coefficients, block_count, _RMS_OFFSET
        )
    return momentum, graft


@triton.jit
def _apply_update(
    params: tl.tensor, mask: tl.tensor, update: tl.tensor, coefficients: tl.tensor, block_count: int
) -> None:
    decay = _load_coefficient(coefficients, block_count, _PARAM_DECAY)
    tl.store(params, tl.load(params, mask) * decay - update, mask)


@triton.jit
def compute_amax(
    pointers: tl.tensor,
    block_table: tl.tensor,
    block_numel: int,
    column_count: int,
    block_amax: tl.tensor,
    param_amax: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
    IS_ALIGNED: tl.constexpr,
) -> None:
    """Accumulates into outputs that start at 0. A missing gradient sets `param_amax` to -1.

    The outputs are float32 viewed as int32, in whose order NaN is above infinity.
    """
    block, index, _, grads = _locate_tile(
        pointers, block_table, block_numel, column_count, BLOCK_SIZE, IS_ALIGNED
    )
    row = tl.load(block_table + 3 * block)
    if tl.load(pointers + 2 * row + 1) == 0:
        tl.store(param_amax + row, tl.full((), -1.0, tl.float32).to(tl.int32, bitcast=True))
    else:
        bits = tl.load(grads, index < block_numel, 0.0).to(tl.int32, bitcast=True)
        amax = tl.max(bits & 0x7FFF_FFFF)
        tl.atomic_max(block_amax + block, amax, sem="relaxed")
        tl.atomic_max(param_amax + row, amax, sem="relaxed")


@triton.jit(do_not_specialize=["block_count"])
def update_moments(
    pointers: tl.tensor,
    block_table: tl.tensor,
    block_numel: int,
    column_count: int,
    coefficients: tl.tensor,
    block_count: int,
    momentum: tl.tensor,
    rms: tl.tensor,
    NESTEROV: tl.constexpr,
    gradient_operand: tl.tensor,
    momentum_operand: tl.tensor,
    graft_square_sums: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
    IS_ALIGNED: tl.constexpr,
) -> None:
    """Also writes the matmuls' operands. Without `momentum_operand`, it updates the parameters itself."""
    block, index, params, grads = _locate_tile(
        pointers, block_table, block_numel, column_count, BLOCK_SIZE, IS_ALIGNED
    )
    coefficients += block
    state_index, is_in_block = block * block_numel + index, index < block_numel
    mask = _compute_mask(index, block_numel, coefficients, block_count)
    gradient = tl.load(grads, mask, 0.0) * _load_coefficient(coefficients, block_count, _GRADIENT_GAIN)
    new_momentum = tl.load(momentum + state_index, mask, 0.0) * _load_coefficient(
        coefficients, block_count, _MOMENTUM_OLD_WEIGHT
    )
    new_momentum += gradient * _load_coefficient(coefficients, block_count, _MOMENTUM_NEW_WEIGHT)
    new_rms = None if rms is None else tl.load(rms + state_index, mask, 0.0)
    if new_rms is not None:
        square = new_rms * new_rms * _load_coefficient(coefficients, block_count, _SQUARE_OLD_WEIGHT)
        new_rms = tl.sqrt(
            square + gradient * gradient * _load_coefficient(coefficients, block_count, _SQUARE_NEW_WEIGHT)
        )
        tl.store(rms + state_index, new_rms, mask)
    search_momentum, graft = _compute_directions(
        gradient, new_momentum, new_rms, coefficients, block_count, NESTEROV
    )
    tl.store(momentum + state_index, new_momentum, mask)
    if momentum_operand is None:
        _apply_update(
            params,
            mask,
            graft * _load_coefficient(coefficients, block_count, _GRAFT_STEP_SIZE),
            coefficients,
            block_count,
        )
    else:
        tl.store(momentum_operand + state_index, tl.where(mask, search_momentum, 0.0), is_in_block)
        tl.store(graft_square_sums + tl.program_id(0), tl.sum(tl.where(mask, graft * graft, 0.0)))
    if gradient_operand is not None:
        tl.store(gradient_operand + state_index, tl.where(mask, gradient, 0.0), is_in_block)


@triton.jit(do_not_specialize=["block_count", "is_ready"])
def update_params(
    pointers: tl.tensor,
    block_table: tl.tensor,
    block_numel: int,
    column_count: int,
    coefficients: tl.tensor,
    block_count: int,
    momentum: tl.tensor,
    rms: tl.tensor,
    NESTEROV: tl.constexpr,
    direction: tl.tensor,
    step_size: tl.tensor,
    is_ready: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
    IS_ALIGNED: tl.constexpr,
) -> None:
    block, index, params, grads = _locate_tile(
        pointers, block_table, block_numel, column_count, BLOCK_SIZE, IS_ALIGNED
    )
    coefficients += block
    state_index = block * block_numel + index
    mask = _compute_mask(index, block_numel, coefficients, block_count)
    if tl.load(is_ready + block) > 0:
        update = tl.load(direction + state_index, mask).to(tl.float32) * tl.load(step_size + block)
        _apply_update(params, mask, update, coefficients, block_count)
    else:
        gradient = tl.load(grads, mask) * _load_coefficient(coefficients, block_count, _GRADIENT_GAIN)
        new_momentum = tl.load(momentum + state_index, mask)
        new_rms = None if rms is None else tl.load(rms + state_index, mask)
        _, graft = _compute_directions(gradient, new_momentum, new_rms, coefficients, block_count, NESTEROV)
        _apply_update(
            params,
            mask,
            graft * _load_coefficient(coefficients, block_count, _GRAFT_STEP_SIZE),
            coefficients,
            block_count,
        )
