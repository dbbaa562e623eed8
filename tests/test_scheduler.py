"""The benchmark scheduler reports results as they arrive, and isolates cases from each other."""

import os
import time

import torch

from examples.benchmarks.scheduler import Case, report_partial_result, run_cases, wait_for_turn


def write_heartbeats(device, path):
    while True:
        path.write_text(str(time.monotonic()))
        time.sleep(0.01)


def observe_heartbeats(device, path):
    while not path.exists():
        time.sleep(0.01)
    wait_for_turn()
    time.sleep(0.2)  # signals are asynchronous
    before = path.read_text()
    time.sleep(0.3)
    return {"is_alone": path.read_text() == before}


def crash(device):
    report_partial_result({"progress": 1})
    os._exit(1)


def hang_during_turn(device):
    wait_for_turn()
    time.sleep(3600)


def test_slow_and_crashed_cases_lose_no_other_result(tmp_path):
    cases = [
        Case({}, write_heartbeats, (tmp_path / "heartbeat",)),
        Case({"name": "crash"}, crash, ()),
        Case({}, hang_during_turn, ()),
        Case({}, observe_heartbeats, (tmp_path / "heartbeat",)),
    ]
    results = run_cases(
        cases, torch.device("cpu"), job_count=3, turn_timeout=2, deadline=time.monotonic() + 300
    )
    assert sorted((next(results) for _ in range(4)), key=lambda result: result[0]) == [
        (1, {"name": "crash", "progress": 1}),
        (1, {"name": "crash", "error": "the process died"}),
        (2, {"error": "timed out after 2 s"}),
        (3, {"is_alone": True}),
    ]
    results.close()


def test_unfinished_cases_are_reported_at_the_deadline():
    cases = [Case({}, hang_during_turn, ())] * 2
    results = run_cases(cases, torch.device("cpu"), job_count=1, deadline=time.monotonic() + 0.1)
    assert list(results) == [(index, {"error": "not finished at the time limit"}) for index in range(2)]
