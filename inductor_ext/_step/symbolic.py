"""Gives a step's arguments symbolic sizes, so that one graph supports many shapes."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
from torch import fx

from inductor_ext import _compat
from inductor_ext._step.tensor_spec import TensorSpec

type Dynamic = bool | Literal["batch"]
# Returns the size inputs of a graph for some arguments, or None if they fail the graph's guards.
type SizeMatcher = Callable[[Sequence[TensorSpec]], list[int] | None]

# Code is tuned for a few large tensors, not for the shape of the first call. Otherwise a small first call
# would leave all later ones on one thread, and the order of summation would depend on the order of calls.
_BATCH_SIZE_HINT = 3
_NUMEL_HINT = 2**20


def get_dynamic_dims(spec: TensorSpec, dynamic: Dynamic) -> list[int]:
    """Sizes 0 and 1 broadcast differently, so they stay static, as do all of a non-contiguous tensor's."""
    if not dynamic or not spec.is_contiguous:
        return []
    sizes = spec.shape[:1] if dynamic == "batch" else spec.shape
    return [dim for dim, size in enumerate(sizes) if size > 1]


def erase_dynamic_sizes(spec: TensorSpec, dynamic: Dynamic) -> TensorSpec:
    """Returns a spec that is equal for all tensors that may share a graph."""
    if not (dims := get_dynamic_dims(spec, dynamic)):
        return spec
    shape = tuple(-1 if dim in dims else size for dim, size in enumerate(spec.shape))
    return dataclasses.replace(spec, shape=shape, strides=())


class SymbolicInputs:
    """Fake tensors with one symbol for each dynamic size. Tracing determines which symbols are equal."""

    def __init__(self, specs: Sequence[TensorSpec], dynamic: Dynamic, fake_mode: Any) -> None:
        self._fake_mode = fake_mode
        # A size is identified by (tensor index, dimension).
        self._sizes = {
            (index, dim): _compat.create_symbolic_size(fake_mode, f"tensor{index}_{dim}", spec.shape[dim])
            for index, spec in enumerate(specs)
            for dim in get_dynamic_dims(spec, dynamic)
        }
        self._input_dims: list[tuple[int, int]] = []
        with fake_mode:
            self.tensors = [self._create_tensor(index, spec) for index, spec in enumerate(specs)]

    def add_size_inputs(self, module: fx.GraphModule) -> list[torch.SymInt]:
        """Makes the free symbols the graph's first inputs, since Inductor's cache keeps only their guards."""
        free_symbols: dict[Any, tuple[int, int]] = {}
        for key, size in self._sizes.items():
            if size.node.expr.is_Symbol:
                free_symbols.setdefault(size.node.expr, key)
        self._input_dims = list(free_symbols.values())
        sizes = [self._sizes[key] for key in self._input_dims]
        is_batch = [dim == 0 and self.tensors[index].ndim > 1 for index, dim in self._input_dims]
        size_hint = round(_NUMEL_HINT ** (1 / max(1, is_batch.count(False))))
        first_node = next(iter(module.graph.nodes))
        for index, size in enumerate(sizes):
            with module.graph.inserting_before(first_node):
                module.graph.placeholder(f"size_{index}").meta["val"] = size
            _compat.override_size_hint(size, _BATCH_SIZE_HINT if is_batch[index] else size_hint)
        module.recompile()
        return sizes

    def build_matcher(self) -> SizeMatcher:
        """Call it after compiling, which may add guards."""
        dynamic_dims, input_dims = list(self._sizes), self._input_dims
        check_guards = _compat.build_guard_check(self._fake_mode, list(self._sizes.values()))

        def match_sizes(specs: Sequence[TensorSpec]) -> list[int] | None:
            if not check_guards([specs[index].shape[dim] for index, dim in dynamic_dims]):
                return None
            return [specs[index].shape[dim] for index, dim in input_dims]

        return match_sizes

    def _create_tensor(self, index: int, spec: TensorSpec) -> torch.Tensor:
        shape = [self._sizes.get((index, dim), size) for dim, size in enumerate(spec.shape)]
        if not any(isinstance(size, torch.SymInt) for size in shape):
            return spec.create_empty()
        return torch.empty(shape, dtype=spec.dtype, device=spec.device)
