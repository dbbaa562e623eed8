"""Keeps a parameter group's buckets consistent with `optimizer.state`.

`optimizer.state` is the source of truth, and holds views of the buckets. When it holds anything else, or a
parameter changes its dtype or device, the affected buckets are rebuilt from it.
"""

from collections import defaultdict
from collections.abc import Mapping, MutableMapping, Sequence
from itertools import chain
from typing import Any, Protocol

import torch
from torch import Tensor

from optim._algorithm.state import Hyperparameters, StateSpec
from optim._state.blocks import BlockGrid
from optim._state.bucket import Bucket, BucketKey, StateDict
from optim._state.sharded_state import get_local_shards, match_shards, to_local
from optim._validation import Options, describe_param


class Layout(Protocol):
    """The format of one group's state. Layouts that compare equal give the same buckets."""

    def check_params(self, options: Options) -> None:
        """Raises for a parameter whose state would exceed a limit."""

    def partition_param(self, options: Options, param_index: int) -> list[BlockGrid]:
        """Before ranks divide the blocks."""

    def assign_blocks(self, params: Sequence[Tensor], grids: list[BlockGrid]) -> list[BlockGrid]:
        """Returns the grids with the blocks that this rank updates."""

    def describe_method(self, key: BucketKey) -> str: ...

    def compute_update_norms(self, bucket: Bucket, hyper: Hyperparameters) -> Tensor:
        """The Frobenius norm of each block's latest update, without `lr` and weight decay."""

    def get_state_spec(self, key: BucketKey) -> StateSpec: ...

    def wrap_state(self, param: Tensor, grid: BlockGrid, spec: StateSpec, views: StateDict) -> StateDict:
        """Gives a grid's part of a bucket the keys and shapes that it has in `optimizer.state`."""

    def encode_group(self, saved: Options, entries: Mapping[Tensor, StateDict]) -> None:
        """Converts a group's options and its parameters' state to their saved form, in place."""

    def decode_group(self, saved: Options, entries: Mapping[Tensor, StateDict], current: Options) -> Options:
        """Returns a saved group's options in their live form, and converts `entries` in place."""


class GroupState:
    def __init__(self, index: int) -> None:
        self.index = index
        self.layout: Any = None  # of the buckets
        self.grids: list[BlockGrid] = []
        self.buckets: list[Bucket] = []
        # For each grid of a bucket, the views that were put into `optimizer.state`.
        self._views: dict[Bucket, list[StateDict]] = {}
        self._fingerprint: object = None
        self._stateless_indices: list[int] = []
        self._probes: list[Tensor] = []

    def update_buckets(
        self,
        layout: Layout,
        options: Options,
        state: MutableMapping[Tensor, Any],
        grads: Sequence[Tensor | None],
    ) -> None:
        """Also creates the state of parameters with a first gradient. An interrupted call can be repeated."""
        params = options["params"]
        has_first_grad = any(grads[index] is not None for index in self._stateless_indices)
        if not has_first_grad and self._fingerprint == self._compute_fingerprint(layout, params, state):
            return
        indices = [
            index for index, param in enumerate(params) if grads[index] is not None or state.get(param)
        ]
        grids = _partition_unique_params(layout, options, indices)
        self._check_grids(layout, options, state, grids)

        old_buckets = {bucket.key: bucket for bucket in self._views}
        views: dict[Bucket, list[StateDict]] = {}
        new_entries: defaultdict[Tensor, StateDict] = defaultdict(dict)
        for key, bucket_grids in _group_by_bucket(params, grids).items():
            spec, bucket = layout.get_state_spec(key), old_buckets.get(key)
            if (
                bucket
                and (bucket.spec, bucket.grids) == (spec, bucket_grids)
                and self._is_in_use(bucket, params, state)
            ):
                views[bucket] = self._views[bucket]
                continue
            bucket = Bucket(key, spec, bucket_grids, self.index)
            views[bucket] = []
            for grid, tensors in zip(bucket_grids, bucket.split_saved_state(), strict=True):
                param = params[grid.param_index]
                views[bucket].append(entry := layout.wrap_state(param, grid, spec, tensors))
                _copy_existing_state(entry, state.get(param) or {})
                new_entries[param] |= entry

        # Nothing has changed so far. One update per parameter keeps each entry of `state` complete.
        self._fingerprint = None
        for param, entry in new_entries.items():
            state[param] |= entry
        self.layout, self.grids, self.buckets, self._views = layout, grids, list(views), views
        self._stateless_indices = [
            i for i, param in enumerate(params) if param.numel() and not state.get(param)
        ]
        # One view per grid detects code that moves all state with `tensor.data = ...`.
        largest_views = (max(entry.values(), key=Tensor.numel) for entry in chain(*views.values()))
        self._probes = [shard for view in largest_views for shard in get_local_shards(view).values()]
        self._fingerprint = self._compute_fingerprint(layout, params, state)

    def check_state(self, layout: Layout, options: Options, state: Mapping[Tensor, Any]) -> None:
        """Raises unless `state` matches the group's parameters and `layout`."""
        indices = [index for index, param in enumerate(options["params"]) if state.get(param)]
        self._check_grids(layout, options, state, _partition_unique_params(layout, options, indices))

    def _check_grids(
        self, layout: Layout, options: Options, state: Mapping[Tensor, Any], grids: list[BlockGrid]
    ) -> None:
        for grid in grids:
            param = options["params"][grid.param_index]
            if not state.get(param):
                continue
            spec = layout.get_state_spec(BucketKey.from_grid(grid, param))
            tensors = {
                name: torch.empty((len(grid.local_blocks), *each.shape), dtype=each.dtype, device="meta")
                for name, each in spec.items()
                if each.is_saved
            }
            if mismatch := _describe_mismatch(state[param], layout.wrap_state(param, grid, spec, tensors)):
                name = describe_param(options, self.index, grid.param_index)
                raise ValueError(f"The state of {name} does not match: {mismatch}")

    def _compute_fingerprint(
        self, layout: Layout, params: Sequence[Tensor], state: Mapping[Tensor, Any]
    ) -> object:
        entries = filter(None, map(state.get, params))
        return (
            layout,
            [(id(param), to_local(param).data_ptr(), param.shape, param.dtype) for param in params],
            list(map(id, chain.from_iterable(map(dict.values, entries)))),
            list(map(Tensor.data_ptr, self._probes)),
        )

    def _is_in_use(self, bucket: Bucket, params: Sequence[Tensor], state: Mapping[Tensor, Any]) -> bool:
        """Whether `state` still holds the bucket's views, and they still refer to its memory."""
        storages = {tensor.untyped_storage().data_ptr() for tensor in bucket.state.values()}
        return all(
            state[params[grid.param_index]].get(name) is view
            and all(
                shard.untyped_storage().data_ptr() in storages for shard in get_local_shards(view).values()
            )
            for grid, entry in zip(bucket.grids, self._views[bucket], strict=True)
            for name, view in entry.items()
        )


def _partition_unique_params(layout: Layout, options: Options, indices: list[int]) -> list[BlockGrid]:
    """Skips empty parameters, and repeated occurrences of a parameter."""
    params = options["params"]
    first_indices: dict[Tensor, int] = {}
    for index in indices:
        if params[index].numel():
            first_indices.setdefault(params[index], index)
    grids = [grid for index in first_indices.values() for grid in layout.partition_param(options, index)]
    return layout.assign_blocks(params, grids)


def _group_by_bucket(params: Sequence[Tensor], grids: list[BlockGrid]) -> dict[BucketKey, list[BlockGrid]]:
    grids_by_key = defaultdict(list)
    indices_by_address: defaultdict[int, list[int]] = defaultdict(list)
    for grid in grids:
        param = to_local(params[grid.param_index])
        aliases = indices_by_address[param.data_ptr()] if param.numel() else []
        if grid.param_index not in aliases:
            aliases.append(grid.param_index)
        grids_by_key[BucketKey.from_grid(grid, param, len(aliases) - 1)].append(grid)
    return grids_by_key


def _copy_existing_state(entry: StateDict, existing: Mapping[str, Tensor]) -> None:
    for name in entry.keys() & existing.keys():
        for target, source in match_shards(entry[name], existing[name]) or ():
            target.copy_(source)


def _describe_mismatch(actual: Mapping[str, Any], expected: StateDict) -> str | None:
    for name, like in expected.items():
        if not isinstance(tensor := actual.get(name), Tensor):
            return f"it has no tensor {name!r}"
        if tensor.shape != like.shape:
            return f"{name!r} has shape {tuple(tensor.shape)}, but {tuple(like.shape)} is expected"
        if tensor.is_complex() != like.is_complex():
            return f"{name!r} is {tensor.dtype}, but {like.dtype} is expected"
        if match_shards(like, tensor) is None:
            return (
                f"{name!r} holds only one rank's shards, and not those that are needed here. Load it with "
                "torch.distributed.checkpoint, or save optimizer.full_state_dict()"
            )
    return None
