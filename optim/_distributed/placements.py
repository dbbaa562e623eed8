"""Which part of a DTensor parameter each rank holds."""

import math
from typing import Any

from torch import Tensor

from optim._state.blocks import Rect, get_matrix_shape
from optim._state.sharded_state import is_dtensor


def get_sharding(param: Any) -> tuple[Any, int] | None:
    """The process group and the dimension over which `param` is sharded, or None if it is not.

    Raises for placements other than those of `fully_shard`.
    """
    if not is_dtensor(param):
        return None
    from torch.distributed.tensor import Shard

    mesh, placements = param.device_mesh, param.placements
    mesh_dims = [dim for dim, each in enumerate(placements) if not each.is_replicate() and mesh.size(dim) > 1]
    if not mesh_dims:
        return None
    placement = placements[mesh_dims[0]]
    if len(mesh_dims) > 1 or type(placement) is not Shard or placement.dim > 1:
        raise TypeError(
            f"its placements are {placements}, but only one Shard(0) or Shard(1) is supported, "
            "as fully_shard creates. optim.AdamW supports any placement."
        )
    return mesh.get_group(mesh_dims[0]), placement.dim


def intersect_with_shard(
    rect: Rect, param: Tensor, batch_dims: int, dim: int, rank: int, rank_count: int
) -> tuple[Rect, Rect] | None:
    """Returns the part of `rect` that `rank` holds, in the matrix views of `param` and of the local shard.

    `rect` lies within one matrix of the batch. Shards are those of `torch.chunk` along `dim`.
    """
    (row_count, column_count), size = get_matrix_shape(param, batch_dims), param.shape[dim]
    start, stop = (min(index * math.ceil(size / rank_count), size) for index in (rank, rank + 1))
    if dim > batch_dims:
        stride = column_count // size
        shard, local_top = Rect(0, row_count, start * stride, stop * stride), 0
    else:
        # A shard of dimension 1 has one range of rows for each index of dimension 0.
        stride = math.prod(param.shape[dim + 1 : batch_dims + 1])
        outer_index = rect.top // (size * stride)
        first_row, local_top = outer_index * size * stride, outer_index * (stop - start) * stride
        shard = Rect(first_row + start * stride, first_row + stop * stride, 0, column_count)
    if (part := rect.intersect(shard)) is None:
        return None
    return part, part.relative_to(shard._replace(top=shard.top - local_top))
