"""Three processes on the loopback interface that serve all tests, since starting them is slow."""

import datetime
import multiprocessing.connection
import os
import traceback
import warnings

import pytest
import torch
import torch.distributed as dist

WORLD_SIZE = 3
_TIMEOUT_SECONDS = 400


def _serve(rank, store, connection):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=_TIMEOUT_SECONDS)
    dist.init_process_group("gloo", f"file://{store}", timeout, WORLD_SIZE, rank)
    groups = {1: dist.new_subgroups(1)[0], 2: dist.new_group([0, 1], timeout), 3: dist.group.WORLD}
    warnings.simplefilter("error", RuntimeWarning)
    while True:
        ranks, function, args = connection.recv()
        try:
            torch.manual_seed(0)
            function(groups[ranks], *args)
            connection.send(None)
        except BaseException:
            connection.send(f"On rank {rank}:\n{traceback.format_exc()}")


class Cluster:
    def __init__(self, directory_factory):
        self._directory_factory = directory_factory
        self._workers = []

    def __call__(self, ranks, function, *args):
        """Calls `function(process_group, *args)` on that many ranks."""
        if not self._workers:
            self._start()
        waiting = [connection for _, connection in self._workers[:ranks]]
        for connection in waiting:
            connection.send((ranks, function, args))
        while waiting:
            ready = multiprocessing.connection.wait(waiting, _TIMEOUT_SECONDS)
            if failure := ready[0].recv() if ready else "The ranks hang.":
                self.stop()
                pytest.fail(failure, pytrace=False)
            waiting.remove(ready[0])

    def _start(self):
        context, store = (
            multiprocessing.get_context("spawn"),
            self._directory_factory.mktemp("ranks") / "store",
        )
        for rank in range(WORLD_SIZE):
            connection, child_connection = context.Pipe()
            process = context.Process(target=_serve, args=(rank, store, child_connection))
            process.start()
            self._workers.append((process, connection))

    def stop(self):
        while self._workers:
            self._workers.pop()[0].kill()


@pytest.fixture(scope="session")
def on_ranks(tmp_path_factory):
    cluster = Cluster(tmp_path_factory)
    yield cluster
    cluster.stop()
