"""Captures GPU work as CUDA graphs, whose replay launches all kernels without Python."""

import contextlib
import gc
from collections.abc import Callable, Sequence

import torch

type Job = Callable[[], None]

_SIDE_STREAM_COUNT = 3


class CudaGraphRunner:
    """For one device. No temporary outlives a replay, so all its graphs share one memory pool."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device)
        self._side_streams = [torch.cuda.Stream(device) for _ in range(_SIDE_STREAM_COUNT)]
        self._latest_graph: torch.cuda.CUDAGraph | None = None  # keeps the pool alive

    def capture(self, first_job: Job, large_jobs: Sequence[Job], small_jobs: Sequence[Job]) -> Job:
        """Returns a function that runs `first_job` and then the others. Small jobs overlap the other jobs.

        No job runs now. Each must have run before, since compilation cannot be captured.
        """
        graph, pool = torch.cuda.CUDAGraph(), self._latest_graph.pool() if self._latest_graph else None
        with contextlib.ExitStack() as stack:
            if gc.isenabled():  # destroying another optimizer's graphs would invalidate the capture
                gc.disable()
                stack.callback(gc.enable)
            # "thread_local" lets other threads, such as a data loader's, keep using the device.
            stack.enter_context(
                torch.cuda.graph(graph, pool, self._stream, capture_error_mode="thread_local")
            )
            first_job()
            side_streams = self._side_streams[: len(small_jobs)]
            for stream in side_streams:
                stream.wait_stream(self._stream)
                stack.callback(self._stream.wait_stream, stream)
            for job in large_jobs:
                job()
            for index, job in enumerate(small_jobs):
                with torch.cuda.stream(side_streams[index % len(side_streams)]):
                    job()
        self._latest_graph = graph
        return graph.replay
