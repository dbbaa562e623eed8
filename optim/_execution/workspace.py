"""Device memory that all executors of one optimizer share."""

from collections.abc import Sequence

import torch
from torch import Tensor

from optim._execution.cuda_graph import CudaGraphRunner


class Workspace:
    def __init__(self) -> None:
        # The elements of the largest chunk that must be packed. All chunks use the same buffers in turn, so
        # their memory does not grow with the model.
        self.buffer_numel = 0
        self._buffers: dict[tuple[str, torch.dtype, torch.device], Tensor] = {}
        self._hyperparameters: dict[tuple[int, torch.device], tuple[list[float], Tensor]] = {}
        self._graph_runners: dict[torch.device, CudaGraphRunner] = {}

    def get_buffer(self, name: str, dtype: torch.dtype, device: torch.device) -> Tensor:
        key = name, dtype, device
        if key not in self._buffers or len(self._buffers[key]) < self.buffer_numel:
            self._buffers[key] = torch.zeros(self.buffer_numel, dtype=dtype, device=device)
        return self._buffers[key]

    def pack_hyperparameters(
        self, group_index: int, values: Sequence[float | Tensor], device: torch.device
    ) -> Tensor:
        """Returns the values as one float64 tensor, at a fixed address and without a host sync."""
        device_values = {
            i: value for i, value in enumerate(values) if isinstance(value, Tensor) and not value.is_cpu
        }
        host_values = [0.0 if index in device_values else float(value) for index, value in enumerate(values)]
        if (key := (group_index, device)) not in self._hyperparameters:
            self._hyperparameters[key] = [], torch.empty(len(values), dtype=torch.float64, device=device)
        uploaded_values, packed = self._hyperparameters[key]
        if uploaded_values != host_values:
            uploaded_values.clear()  # in case the copy is interrupted
            packed.copy_(torch.tensor(host_values, dtype=torch.float64, device="cpu"), non_blocking=True)
            uploaded_values += host_values
        for index, value in device_values.items():
            packed[index].copy_(value.reshape(()), non_blocking=True)
        return packed

    def get_graph_runner(self, device: torch.device) -> CudaGraphRunner | None:
        """None for a device without CUDA graphs."""
        if device.type == "cuda" and device not in self._graph_runners:
            self._graph_runners[device] = CudaGraphRunner(device)
        return self._graph_runners.get(device)
