"""An exception at any call inside `step()` or `load_state_dict()` leaves an optimizer that trains."""

import contextlib
import inspect
import itertools
import sys
from pathlib import Path

import pytest
import torch

import optim
from tests.optimizers.harness import (
    clone_params,
    draw_grads,
    get_params,
    make_params,
    run_steps,
    step_with_grads,
    take_snapshot,
)

# The second matrix has blocks of two shapes, and so state in two buckets.
SHAPES = [(3, 2), (5, 2), (2,)]
OPTIM_DIRECTORY = str(Path(optim.__file__).parent)


@contextlib.contextmanager
def interrupt_at_new_call_site(visited):
    """Raises KeyboardInterrupt at the first call that `optim` makes from a line which is not in `visited`."""

    def profile(frame, event, function):
        caller = frame if event == "c_call" else frame.f_back
        name = function.__name__ if event == "c_call" else frame.f_code.co_name
        if event not in ("call", "c_call") or not caller.f_code.co_filename.startswith(OPTIM_DIRECTORY):
            return
        site = caller.f_code, caller.f_lineno
        # A generator's cleanup and `__exit__` cannot be interrupted before they start.
        is_cleanup = name == "__exit__" or (event == "call" and frame.f_code.co_flags & inspect.CO_GENERATOR)
        if site not in visited and not is_cleanup:
            visited.add(site)
            raise KeyboardInterrupt

    sys.setprofile(profile)
    try:
        yield
    finally:
        sys.setprofile(None)


def iterate_interrupted(prepare):
    """Yields the optimizer once for each line of `optim` at which the prepared action can be interrupted."""
    visited = set()
    for count in itertools.count():
        optimizer, action = prepare()
        try:
            with interrupt_at_new_call_site(visited):
                action()
        except KeyboardInterrupt:
            yield optimizer
        else:
            assert count > 50
            return


def build_optimizer(optimizer_type):
    options = {"max_preconditioner_dim": 3, "precondition_frequency": 2}
    return optimizer_type(
        make_params(SHAPES), 0.1, compile=False, **{} if optimizer_type is optim.AdamW else options
    )


def assert_trains(optimizer):
    """Every element moves, and `state_dict()` shows the state that the step uses."""
    before = clone_params(get_params(optimizer))
    counts = {key: entry["step"].clone() for key, entry in optimizer.state_dict()["state"].items()}
    assert all((after != start).all() for after, start in zip(run_steps(optimizer, [7]), before, strict=True))
    state = optimizer.state_dict()["state"]
    assert all((state[key]["step"] == counts.get(key, 0) + 1).all() for key in range(len(SHAPES)))


@pytest.mark.parametrize("optimizer_type", [optim.AdamW, optim.Shampoo, optim.SOAP])
def test_interrupted_step(optimizer_type):
    def prepare():
        optimizer = build_optimizer(optimizer_type)
        first, second, third = draw_grads(get_params(optimizer), 0)
        step_with_grads(optimizer, [first, None, third])
        return optimizer, lambda: step_with_grads(optimizer, [first, second, third])

    for optimizer in iterate_interrupted(prepare):
        assert_trains(optimizer)


@pytest.mark.parametrize("optimizer_type", [optim.AdamW, optim.Shampoo])
def test_interrupted_load_is_all_or_nothing(optimizer_type):
    source, unloaded = build_optimizer(optimizer_type), build_optimizer(optimizer_type)
    source.param_groups[0]["lr"] = 0.2
    run_steps(source, 3), run_steps(unloaded, 1)
    expected = {0.2: take_snapshot(source)[len(SHAPES) :], 0.1: take_snapshot(unloaded)[len(SHAPES) :]}

    def prepare():
        optimizer, checkpoint = build_optimizer(optimizer_type), source.state_dict()
        run_steps(optimizer, 1)
        return optimizer, lambda: optimizer.load_state_dict(checkpoint)

    for optimizer in iterate_interrupted(prepare):
        assert take_snapshot(optimizer)[len(SHAPES) :] == expected[optimizer.param_groups[0]["lr"]]
        assert_trains(optimizer)
    assert take_snapshot(source)[len(SHAPES) :] == expected[0.2]
    assert torch.is_grad_enabled()
