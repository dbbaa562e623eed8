import pytest
import torch
from torch._inductor import config

from inductor_ext import _registry, unregister_pass


@pytest.fixture(autouse=True)
def reset_compiler():
    """Passes do not run on a cache hit, so graph caches are off. Compiled kernels stay cached."""
    with config.patch(fx_graph_cache=False):
        yield
    torch.compiler.reset()
    for graph_pass in _registry.get_passes():
        if not graph_pass.builtin:
            unregister_pass(graph_pass.name)


@pytest.fixture
def cuda_matmul():
    """`torch.backends.cuda.matmul`, with its precision restored afterwards."""
    matmul = torch.backends.cuda.matmul
    precision = matmul.fp32_precision
    yield matmul
    matmul.fp32_precision = precision
