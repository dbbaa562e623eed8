"""The group options that say which matrices a parameter holds: `batch_dims` and the split sizes.

Each option is one value for the whole group, or a list with one entry per parameter.
"""

import math
from collections.abc import Sequence
from typing import Any

from optim._validation import Options, check_integer, describe_param

# A group holds these keys only if they are set. `torch.distributed.checkpoint` requires every key of the live
# group, so this lets it load checkpoints of format version 1 that have the same layout.
MATRIX_VIEW_DEFAULTS: Options = {"batch_dims": "auto", "split_sizes": None, "column_split_sizes": None}
# With `batch_dims="auto"`, two last dimensions of at least this size are not a convolution kernel.
_MIN_MATRIX_SIZE = 32

# The number of batch dimensions, and the row counts and column counts of each matrix's parts.
type MatrixView = tuple[int, tuple[int, ...], tuple[int, ...]]


def infer_batch_dims(shape: Sequence[int]) -> int:
    return len(shape) - 2 if len(shape) > 2 and min(shape[-2:]) >= _MIN_MATRIX_SIZE else 0


def get_matrix_view(options: Options, group_index: int, param_index: int) -> MatrixView | None:
    """Returns None for a parameter that is not preconditioned. Raises for an invalid option."""
    shape = options["params"][param_index].shape
    batch_dims = _select_value(options, "batch_dims", param_index)
    if batch_dims == "auto":
        batch_dims = 0 if options["format_version"] == 1 else infer_batch_dims(shape)
    check_integer('batch_dims, if it is not "auto",', batch_dims, minimum=0)
    if not options["precondition"] or len(shape) - batch_dims < 2:
        return None

    def get_sizes(name: str, total: int, unit: str) -> tuple[int, ...]:
        if (sizes := _select_value(options, name, param_index)) is None:
            return (total,)
        if not isinstance(sizes, list | tuple):
            raise TypeError(f"{name} must be a tuple of integers or None, but got {sizes!r}")
        for size in sizes:
            check_integer(f"each of {name}", size)
        if sum(sizes) != total:
            param = describe_param(options, group_index, param_index)
            raise ValueError(f"{name}={sizes!r} sums to {sum(sizes)}, but {param} has {total} {unit}")
        return tuple(sizes)

    row_sizes = get_sizes("split_sizes", shape[batch_dims], "rows")
    return (
        batch_dims,
        row_sizes,
        get_sizes("column_split_sizes", math.prod(shape[batch_dims + 1 :]), "columns"),
    )


def _select_value(options: Options, name: str, param_index: int) -> Any:
    value = options.get(name, MATRIX_VIEW_DEFAULTS[name])
    # A sequence of integers is one value of a split option.
    if not isinstance(value, list | tuple) or (name != "batch_dims" and value and isinstance(value[0], int)):
        return value
    if len(value) != len(options["params"]):
        raise ValueError(
            f"{name} has {len(value)} entries, but its group has {len(options['params'])} parameters"
        )
    return value[param_index]
