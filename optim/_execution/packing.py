"""Moves blocks between the parameters and the dense batches on which the algorithm works."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from optim._execution.strided_copies import plan_copies
from optim._execution.workspace import Workspace
from optim._state.blocks import split_evenly, view_as_real
from optim._state.bucket import Bucket
from optim._state.sharded_state import is_dtensor, to_local

# The elements in a chunk's largest tensor. A CPU gains from staying in cache, and a GPU from few launches.
_CPU_CHUNK_NUMEL = 2**20
_GPU_CHUNK_NUMEL = 2**25
# A flat block above this fraction of a chunk is updated alone and in place, which costs less than packing.
_IN_PLACE_FRACTION = 1 / 32
_ALIGNMENT_BYTES = 16


class ParamsAndGrads(NamedTuple):
    """This rank's part of a group's parameters and gradients, as real tensors. A missing gradient is None."""

    params: list[Any]
    grads: list[Any]

    @classmethod
    def from_params(cls, params: Sequence[Any], has_dtensors: bool) -> "ParamsAndGrads":
        grads = [param.grad for param in params]
        if has_dtensors:
            grads = [_get_local_grad(grad, param) for grad, param in zip(grads, params, strict=True)]
            params = list(map(to_local, params))
        if any(map(torch.is_complex, params)):
            grads = [None if grad is None else view_as_real(grad) for grad in grads]
            params = list(map(view_as_real, params))
        return cls(list(params), grads)


def _get_local_grad(grad: Any, param: Any) -> Tensor | None:
    if grad is not None and is_dtensor(grad) and grad.placements != param.placements:
        grad = grad.redistribute(placements=param.placements)
    return None if grad is None else to_local(grad)


@contextlib.contextmanager
def flatten_batch_dims(
    tensors: ParamsAndGrads, batch_dims_by_index: dict[int, int]
) -> Iterator[ParamsAndGrads]:
    """Merges batch dimensions into the rows. A parameter whose strides allow no view is copied back."""
    flat = ParamsAndGrads(list(tensors.params), list(tensors.grads))
    for index, batch_dims in batch_dims_by_index.items():
        flat.params[index] = tensors.params[index].flatten(0, batch_dims)
        if tensors.grads[index] is not None:
            flat.grads[index] = tensors.grads[index].flatten(0, batch_dims)
    yield flat
    for index in batch_dims_by_index:
        param, flat_param = tensors.params[index], flat.params[index]
        if flat_param.data_ptr() != param.data_ptr():
            param.copy_(flat_param.view(param.shape))


def compute_chunk_spans(bucket: Bucket) -> list[slice]:
    """Splits a bucket's blocks into near-equal chunks, which bound the memory of a step's temporaries."""
    key = bucket.key
    max_numel = _CPU_CHUNK_NUMEL if key.device.type == "cpu" else _GPU_CHUNK_NUMEL
    is_in_place = not key.is_matrix and key.shape[1] > max_numel * _IN_PLACE_FRACTION
    max_block_count = 1 if is_in_place else max(1, max_numel // bucket.max_block_numel)
    # On a GPU, Inductor copies a slice that is not aligned, and some state has one byte per block.
    multiple = _ALIGNMENT_BYTES if key.device.type == "cuda" and max_block_count >= _ALIGNMENT_BYTES else 1
    return [
        slice(start * multiple, (start + starts.step) * multiple)
        for starts in split_evenly(math.ceil(len(bucket.blocks) / multiple), max_block_count // multiple)
        for start in starts
    ]


class Chunk:
    """Consecutive blocks of a bucket that are updated together, with views of their state."""

    def __init__(self, bucket: Bucket, span: slice, workspace: Workspace) -> None:
        self.bucket = bucket
        self.blocks = bucket.blocks[span]
        self.shape = torch.Size((len(self.blocks), *bucket.key.shape))
        self.state = {name: tensor[span] for name, tensor in bucket.state.items()}
        self._all_true = torch.ones((len(self.blocks), 1, 1), dtype=torch.bool, device=bucket.key.device)
        self._workspace = workspace
        self._copies = list(plan_copies(self.blocks))
        # For each buffer name and dtype: the batch, and for each copy its part of the batch.
        self._batches: dict[tuple[str, torch.dtype], tuple[Tensor, list[Tensor]]] = {}
        if len(self.blocks) > 1:
            workspace.buffer_numel = max(workspace.buffer_numel, self.shape.numel())

    def pack(self, tensors: ParamsAndGrads) -> tuple[Tensor, Tensor, Tensor] | None:
        """Returns the batches `param`, `grad` and `has_grad`, or None if no block has a gradient.

        Where `has_grad` is false, the other two may hold anything.
        """
        flags = [tensors.grads[copy.tensor_index] is not None for copy in self._copies]
        if not any(flags):
            return None
        has_grad = self._all_true
        if not all(flags):
            flags = [tensors.grads[block.tensor_index] is not None for block in self.blocks]
            has_grad = (
                torch.tensor(flags, device="cpu").view_as(has_grad).to(has_grad.device, non_blocking=True)
            )
        return (
            self._pack_tensors("params", tensors.params),
            self._pack_tensors("grads", tensors.grads),
            has_grad,
        )

    def unpack(self, param: Tensor, tensors: ParamsAndGrads) -> None:
        """Writes the batch `param` back to the parameters that have a gradient."""
        is_single_block = len(self.blocks) == 1
        parts = [param] if is_single_block else self._batches["params", param.dtype][1]
        targets, sources = [], []
        for copy, part in zip(self._copies, parts, strict=True):
            if tensors.grads[copy.tensor_index] is None:
                continue
            tensor = tensors.params[copy.tensor_index]
            if (view := copy.view_blocks(tensor)) is None:
                for rect, block in zip(copy.rects, param[copy.span], strict=True):
                    rect.write(tensor, block)
            elif not is_single_block or view.data_ptr() != part.data_ptr():
                targets.append(view)
                sources.append(part.view(view.shape) if is_single_block else part)
        _copy_tensors(targets, sources)

    def create_example_batch(self) -> tuple[Tensor, Tensor, Tensor]:
        """Uninitialized tensors like the results of `pack`."""
        param = self._all_true.new_empty(self.shape, dtype=self.bucket.key.dtype)
        return param, torch.empty_like(param), self._all_true

    def _pack_tensors(self, name: str, tensors: Sequence[Any]) -> Tensor:
        views = {}
        for index, copy in enumerate(self._copies):
            if (tensor := tensors[copy.tensor_index]) is not None:
                view = copy.view_blocks(tensor)
                if view is None:
                    view = torch.stack([rect.read(tensor) for rect in copy.rects]).unflatten(
                        0, copy.grid_shape
                    )
                views[index] = view
        if len(self.blocks) == 1:
            return views[0].detach().contiguous().view(self.shape)
        # With `grad_dtype`, the gradients of one bucket can differ in dtype.
        dtype = max({view.dtype for view in views.values()}, key=lambda dtype: dtype.itemsize)
        if (name, dtype) not in self._batches:
            batch = self._workspace.get_buffer(name, dtype, self.bucket.key.device)[
                : self.shape.numel()
            ].view(self.shape)
            # Parameters are packed first and none is missing, so they give the shapes for the gradients.
            examples = views.values() if name == "params" else next(iter(self._batches.values()))[1]
            parts = [
                batch[copy.span].view(example.shape)
                for copy, example in zip(self._copies, examples, strict=True)
            ]
            self._batches[name, dtype] = batch, parts
        batch, parts = self._batches[name, dtype]
        _copy_tensors([parts[index] for index in views], list(views.values()))
        return batch


def _copy_tensors(targets: list[Tensor], sources: list[Tensor]) -> None:
    """On a GPU, `_foreach_copy_` takes one launch only if all pairs are dense with equal strides."""
    if targets and targets[0].is_cuda:
        dense_pairs = []
        for target, source in zip(targets, sources, strict=True):
            if not (target.is_contiguous() and source.is_contiguous()):
                target.copy_(source)
            elif target.stride() == source.stride():
                dense_pairs.append((target, source))
            else:
                dense_pairs.append((target.view(-1), source.view(-1)))
        targets, sources = [pair[0] for pair in dense_pairs], [pair[1] for pair in dense_pairs]
    if targets:
        torch._foreach_copy_(targets, sources)
