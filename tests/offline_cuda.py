"""Generates and compiles code for a GPU on a machine without one. Importing it patches the process.

The environment variable OFFLINE_CUDA_ARCH selects the compute capability, as in 90 or 75.
"""

import contextlib
import math
import os
import re
from types import SimpleNamespace

import torch
import triton
from torch._dynamo.device_interface import CudaInterface
from torch._inductor import config, scheduler
from torch._inductor.codecache import PyCodeCache
from torch._inductor.compile_fx import _check_triton_bf16_support
from torch._inductor.graph import GraphLowering
from torch._inductor.runtime import triton_helpers
from triton.backends.compiler import GPUTarget

import inductor_ext
from inductor_ext._step import tracing
from inductor_ext._step.compiled_step import _make_request

ARCH = int(os.environ["OFFLINE_CUDA_ARCH"])
CAPABILITY = divmod(ARCH, 10)
TARGET = GPUTarget("cuda", ARCH, 32)
_PROPERTIES = SimpleNamespace(
    name=f"sm_{ARCH}",
    major=CAPABILITY[0],
    minor=CAPABILITY[1],
    multi_processor_count=132,
    regs_per_multiprocessor=2**16,
    max_threads_per_multi_processor=2048,
    max_threads_per_block=1024,
    warp_size=32,
    total_memory=80 * 2**30,
    L2_cache_size=50 * 2**20,
)
_LARGE_NUMEL = 2**20


class _CodeGenerated(BaseException):
    """Stops Inductor before it loads the generated code, which is this exception's argument."""


def _make_stub(value):
    return lambda *args, **kwargs: value


def _generate_code(graph):
    _check_triton_bf16_support(graph)
    raise _CodeGenerated(graph.codegen()[0].value)


triton.runtime.driver.set_active(
    SimpleNamespace(
        get_current_target=_make_stub(TARGET),
        get_current_device=_make_stub(0),
        get_current_stream=_make_stub(0),
    )
)
config.force_disable_caches, config.joint_graph_constant_folding = True, False
CudaInterface.Worker.get_device_properties = CudaInterface.get_device_properties = _make_stub(_PROPERTIES)
torch.cuda.get_device_properties, torch.cuda.get_device_capability = (
    _make_stub(_PROPERTIES),
    _make_stub(CAPABILITY),
)
CudaInterface.get_compute_capability, CudaInterface.is_bf16_supported = (
    _make_stub(ARCH),
    _make_stub(ARCH >= 80),
)
torch.cuda.current_device, scheduler.has_triton = _make_stub(0), _make_stub(True)
CudaInterface.raise_if_triton_unavailable = triton_helpers.set_driver_to_gpu = _make_stub(None)
tracing._preserve_rng_state = _make_stub(contextlib.nullcontext())
GraphLowering.compile_to_module = _generate_code


def large_kernels(function, args, **options):
    return compile_kernels(inductor_ext.compile_step(function, **options), args, _LARGE_NUMEL)


def compile_kernels(compiled_step, args, min_numel=0):
    """Compiles all of Inductor's kernels for fake CUDA arguments, and returns the PTX of the large ones."""
    try:
        compiled_step._compile_graph(_make_request(args, {}))
    except _CodeGenerated as generated:
        code = generated.args[0].partition("async_compile.wait")[0]
    large_ptx = []
    for source in re.findall(r"\nimport os\n.*?(?=# kernel path|\Z)", code, re.DOTALL):
        kernel = getattr(PyCodeCache.load(source), re.findall(r"\ndef (triton_\w+)", source)[-1])
        kernel_config, meta = kernel.configs[0], kernel.triton_meta
        sizes = {name: size for name, size in kernel_config.kwargs.items() if name in kernel.fn.arg_names}
        ast_source = triton.compiler.ASTSource(
            kernel.fn, meta["signature"], meta["constants"] | sizes, *meta["configs"]
        )
        ptx = triton.compile(ast_source, TARGET, {"num_warps": kernel_config.num_warps}).asm["ptx"]
        if math.prod(kernel.size_hints.values()) >= min_numel:
            large_ptx.append(ptx)
    return large_ptx
