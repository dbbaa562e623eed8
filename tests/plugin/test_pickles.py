"""Pickles written by version 0.1.0 still load. They name modules that have since moved."""

import pickle
from pathlib import Path

import pytest
import torch

import inductor_ext

PICKLE_V1 = Path(__file__).with_name("pickle_v1.pkl")


@pytest.fixture(params=["v1", "current"])
def unpickled_objects(request):
    objects = pickle.loads(PICKLE_V1.read_bytes())
    return objects if request.param == "v1" else pickle.loads(pickle.dumps(objects))


def test_backend_and_options_equal_new_ones(unpickled_objects):
    """A pickle of `torch.compile(module, ...)` contains one of these two."""
    assert unpickled_objects["backend"] == inductor_ext.backend.backend
    assert unpickled_objects["options"] == inductor_ext.options(pad_matmul="always")


def test_step_keeps_its_options(unpickled_objects):
    x = torch.ones(3, 3).bfloat16()
    assert [decision.pass_name for decision in unpickled_objects["step"].explain_call(x, x).rewrites] == [
        "pad_matmul"
    ]


def test_report_keeps_its_decisions(unpickled_objects):
    assert (
        str(unpickled_objects["report"])
        == "pad_matmul: 1 rewritten, 0 declined\n  rewrote  mm() at model.py:1: padded"
    )


def test_public_names_resolve(unpickled_objects):
    assert all(
        value is getattr(inductor_ext, name) for name, value in unpickled_objects["public_names"].items()
    )
