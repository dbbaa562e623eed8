import os

import pytest
import torch

# The test graphs are tiny: a pool of compile workers takes longer to start than it saves.
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def pytest_configure(config):
    # Workers that each spin on all cores slow one another tenfold.
    if hasattr(config, "workerinput"):
        torch.set_num_threads(1)
        os.environ["OMP_NUM_THREADS"] = "1"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))
        if "kernel_device" in item.fixturenames and torch.cuda.is_available():
            item.add_marker(pytest.mark.gpu)
        # On one worker, so that the ranks start once.
        if "on_ranks" in item.fixturenames:
            item.add_marker(pytest.mark.xdist_group("ranks"))
