"""Runs each benchmark case in its own process. Cases compile in parallel and are timed one at a time.

A process per case gives a true peak of memory, and isolates crashes and peers' global settings.
"""

import contextlib
import math
import multiprocessing
import os
import signal
import sys
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.connection import Connection, wait
from typing import Any, Literal, NamedTuple

import torch
import torch._inductor.config

Row = dict[str, Any]

_POLL_SECONDS = 1.0


class Case(NamedTuple):
    """`function(device, *args)` returns a row of results, which is reported together with `labels`."""

    labels: Row
    function: Callable[..., Row]
    args: tuple[Any, ...]


class _Message(NamedTuple):
    kind: Literal["turn_request", "partial_result", "result"]
    row: Row


_parent: Connection | None = None


def wait_for_turn() -> None:
    """Blocks until no other case is running. Call it after compiling and before timing."""
    if _parent:
        _parent.send(_Message("turn_request", {}))
        _parent.recv()


def report_partial_result(row: Row) -> None:
    """Sends a row at once, so that it survives a later crash or timeout of the calling case."""
    assert _parent
    _parent.send(_Message("partial_result", row))


def run_cases(
    cases: Iterable[Case],
    device: torch.device,
    *,
    job_count: int,
    deadline: float = math.inf,
    turn_timeout: float = math.inf,
    interleave: bool = False,
) -> Iterator[tuple[int, Row]]:
    """Starts the cases in order, and yields each row with its case's index as soon as it arrives.

    A case that fails, or does not finish in time, yields a row with an `"error"`.

    Args:
        job_count: The largest number of processes.
        deadline: The `time.monotonic()` at which all unfinished cases are terminated.
        turn_timeout: Seconds after which a case that is being timed is terminated.
        interleave: If true, timing starts when every process has compiled, and the cases take turns, which
            cancels drift in the machine's speed. If false, a case is timed as soon as it has compiled,
            while the other processes are suspended.
    """
    pending = deque(enumerate(cases))
    workers: list[_Worker] = []
    waiting: deque[_Worker] = deque()
    timed: _Worker | None = None
    turn_deadline = math.inf
    try:
        while (pending or workers) and time.monotonic() < deadline:
            if not timed:
                if not (interleave and workers):
                    while pending and len(workers) < job_count:
                        workers.append(_Worker(*pending.popleft(), device))
                if waiting and (not interleave or len(waiting) == len(workers)):
                    timed, turn_deadline = waiting.popleft(), time.monotonic() + turn_timeout
                for worker in workers:
                    worker.send_signal(signal.SIGSTOP if timed and worker is not timed else signal.SIGCONT)
                if timed:
                    timed.start_turn()
            # A suspended process may be in the middle of a message.
            readable = [timed] if timed else workers
            ready = wait([worker.connection for worker in readable], _POLL_SECONDS)
            messages = [(worker, worker.receive()) for worker in readable if worker.connection in ready]
            if timed and not messages and time.monotonic() > turn_deadline:
                messages = [(timed, _Message("result", {"error": f"timed out after {turn_timeout:g} s"}))]
            for worker, (kind, row) in messages:
                if worker is timed and kind != "partial_result":
                    timed = None
                if kind == "turn_request":
                    waiting.append(worker)
                    continue
                if kind == "result":
                    worker.terminate()
                    workers.remove(worker)
                    waiting = deque(other for other in waiting if other is not worker)
                yield worker.index, worker.case.labels | row
    finally:
        for worker in workers:
            worker.terminate()
    for index, case in (*((worker.index, worker.case) for worker in workers), *pending):
        yield index, case.labels | {"error": "not finished at the time limit"}


class _Worker:
    def __init__(self, index: int, case: Case, device: torch.device) -> None:
        self.index, self.case = index, case
        context = multiprocessing.get_context("spawn")
        self.connection, child_connection = context.Pipe()
        self._process = context.Process(target=_run_case, args=(child_connection, case, device))
        self._process.start()
        child_connection.close()

    def start_turn(self) -> None:
        with contextlib.suppress(ConnectionError):  # `receive` reports a process that has died
            self.connection.send(None)

    def receive(self) -> _Message:
        try:
            return self.connection.recv()
        except (EOFError, ConnectionError):
            return _Message("result", {"error": "the process died"})

    def send_signal(self, number: signal.Signals) -> None:
        """Signals the process and, once it leads a process group, the compilers that it started."""
        assert self._process.pid
        for send in (os.kill, os.killpg):
            with contextlib.suppress(ProcessLookupError):
                send(self._process.pid, number)

    def terminate(self) -> None:
        self.send_signal(signal.SIGKILL)
        self._process.join()


def _run_case(parent: Connection, case: Case, device: torch.device) -> None:
    global _parent
    _parent = parent
    os.setpgrp()
    sys.stdout = sys.stderr  # peers print
    # A pool of compile workers would compete with the other cases for cores.
    torch._inductor.config.compile_threads = 1
    try:
        row = case.function(device, *case.args)
    except ModuleNotFoundError as error:
        row = {"note": f"not installed: {error.name}"}
    except Exception as error:
        traceback.print_exc()
        row = {"error": f"{type(error).__name__}: {str(error).partition('\n')[0][:200]}"}
    parent.send(_Message("result", row))
