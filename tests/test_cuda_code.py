"""The code that a GPU would run compiles for sm_90 and sm_75, and is of the kind that runs fast there."""

import copy
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._pytree import tree_map_only
from triton import JITFunction

import optim
from examples.benchmarks.padding import MODELS
from inductor_ext import compile_step, to_float8
from optim._algorithm import precision
from optim._algorithm.update import step_shampoo
from optim._execution import fused
from optim._execution.compiler import Compiler
from tests.optimizers.harness import MuonConfig, RootInvConfig, make_params, run_steps
from tests.optimizers.test_cuda import CUDA, create_fake_step_arguments
from tests.plugin.harness import solve_lower
from tests.plugin.test_float8 import RECIPES

FUSED_GRAPHS = {"update_block_scalars", "update_preconditioner", "compute_direction"}


def check_that_float64_is_once_a_block(offline):
    arguments, graphs = create_fake_step_arguments(RootInvConfig(), (48, 768, 768)), {}

    def record(function, *args):
        graphs[function] = args
        return function(*args)

    with arguments[-1].fake_mode:
        step_shampoo(record, *arguments, True)
        x = torch.empty(4096, 4096, device="cuda:0")
    casts = [(to_float8, (x, torch.float8_e4m3fn, 0)), (to_float8, (x, torch.float8_e4m3fn))]
    assert len(graphs) == 3
    for function, args in [*graphs.items(), *casts]:
        kernels = offline.large_kernels(function, args, dynamic=False)
        assert kernels and not any(".f64" in ptx for ptx in kernels), function


def check_that_the_fused_kernels_move_whole_vectors(offline):
    compiled, launch = [], JITFunction.run

    def compile_only(kernel, *args, **options):
        assert options["enable_fp_fusion"]
        compiled.append(launch(kernel, *args, **options | {"warmup": True}))

    with (
        mock.patch.object(JITFunction, "run", compile_only),
        mock.patch.object(fused, "DEVICE_TYPES", ("cpu",)),
        mock.patch.object(precision, "get_fast_dtypes", lambda _: (torch.bfloat16,)),
        mock.patch.object(Compiler, "run", lambda _, bucket, function, *args: function(*args)),
    ):
        for options in ({}, {"preconditioner_config": MuonConfig(), "grafting": None, "nesterov": True}):
            run_steps(optim.Shampoo(make_params([(64, 64), (64,)]), fused=True, **options), 1)
        assert len(compiled) == 10
        for ptx in (kernel.asm["ptx"] for kernel in compiled):
            assert "ld.global.v4" in ptx and ".f64" not in ptx and "st.local" not in ptx
        run_steps(optim.Shampoo(make_params([(1, 1), (5, 3), ()]), fused=True), 1)
        assert len(compiled) == 18


def check_that_each_pass_gives_code_that_compiles(offline):
    def check(function, shapes, dtype, reason, **options):
        with FakeTensorMode():
            inputs = tuple(torch.empty(shape, dtype=dtype, device="cuda:0") for shape in shapes)
        report = compile_step(function, **options).explain_call(*inputs)
        assert any(reason in decision.reason for decision in report.rewrites), report
        assert offline.large_kernels(function, inputs, **options), reason

    for name, size in [("swiglu", 2730), ("head", 50257), ("stream", 1001)]:
        check(MODELS[name].function, MODELS[name].shapes(4096, size), torch.bfloat16, "padded")
    check(solve_lower, [(2**20, 4, 4), (2**20, 4, 2)], torch.float32, "fused")
    check(lambda a: torch.linalg.cholesky_ex(a)[0], [(2**20, 3, 3)], torch.float64, "fused")
    check(solve_lower, [(20, 20), (2**16, 20, 3)], torch.float32, "folded")
    check(solve_lower, [(64, 520, 520), (64, 520, 512)], torch.float32, "blocked", batch_solves="block")
    for recipe in RECIPES:
        options = {"float8": recipe, "float8_filter": "all"}
        check(torch.nn.functional.linear, [(4099, 3001), (1001, 3001)], torch.bfloat16, recipe, **options)


def compile_step_graphs(offline, optimizer_type, is_small, **options):
    """Records the graphs of a step on the CPU, and compiles them as the optimizer would for CUDA."""
    calls, launch, get_fast_dtypes = {}, JITFunction.run, precision.get_fast_dtypes

    def record(compiler, bucket, function, *args):
        calls.setdefault((function, bucket.key.is_matrix), (compiler, copy.copy(bucket), args))
        return function(*args)

    def to_fake_cuda(tensor):
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=CUDA)

    with (
        mock.patch.object(
            JITFunction, "run", lambda *args, **kwargs: launch(*args, **kwargs | {"warmup": True})
        ),
        mock.patch.object(fused, "DEVICE_TYPES", ("cpu",)),
        mock.patch.object(precision, "get_fast_dtypes", lambda _: get_fast_dtypes(CUDA)),
        mock.patch.object(precision, "can_compile_bf16", lambda _: offline.ARCH >= 80),
        mock.patch.object(Compiler, "run", record),
    ):
        run_steps(optimizer_type(make_params([(64, 64), (64, 64), (64,), (64,)]), **options), 1)
    for (function, _), (compiler, bucket, args) in calls.items():
        with FakeTensorMode():
            args = tree_map_only(torch.Tensor, to_fake_cuda, args)
        bucket.key, bucket.max_block_numel = bucket.key._replace(device=CUDA), 1 if is_small else 2**30
        assert offline.compile_kernels(compiler._get_step(bucket, function), args), function
    return {function.__name__ for function, _ in calls}


def check_every_graph_of_the_fused_step(offline):
    assert compile_step_graphs(offline, optim.Shampoo, False, fused=True) == FUSED_GRAPHS


def check_the_fused_steps_of_small_buckets(offline):
    for optimizer_type in (optim.Shampoo, optim.SOAP):
        assert compile_step_graphs(offline, optimizer_type, True, fused=True) == FUSED_GRAPHS


def check_the_default_step(offline):
    assert {"update_preconditioner", "update_params"} <= compile_step_graphs(
        offline, optim.Shampoo, True, fused=False
    )


def check_kl_shampoo_and_muon(offline):
    assert "update_factor_matrices" in compile_step_graphs(offline, optim.KLShampoo, True)
    assert "compute_direction" in compile_step_graphs(offline, optim.Muon, True, fused=True)


def check_soap_and_the_fused_step(offline):
    for optimizer_type, is_fused in ((optim.SOAP, False), (optim.Shampoo, True)):
        assert "update_preconditioner" in compile_step_graphs(offline, optimizer_type, True, fused=is_fused)


@pytest.mark.skipif(
    torch.cuda.is_available() or torch.__version__ < "2.16", reason="it imitates a GPU in 2.16"
)
@pytest.mark.parametrize(
    ("arch", "check"),
    [
        pytest.param(90, check_that_float64_is_once_a_block, marks=pytest.mark.slow),
        (90, check_that_the_fused_kernels_move_whole_vectors),
        (90, check_every_graph_of_the_fused_step),
        (75, check_the_default_step),
        pytest.param(90, check_the_fused_steps_of_small_buckets, marks=pytest.mark.slow),
        pytest.param(90, check_kl_shampoo_and_muon, marks=pytest.mark.slow),
        pytest.param(75, check_soap_and_the_fused_step, marks=pytest.mark.slow),
        pytest.param(90, check_that_each_pass_gives_code_that_compiles, marks=pytest.mark.slow),
    ],
)
def test_offline(arch, check, monkeypatch):
    monkeypatch.setenv("OFFLINE_CUDA_ARCH", str(arch))
    program = f"from tests import offline_cuda, test_cuda_code; test_cuda_code.{check.__name__}(offline_cuda)"
    subprocess.run([sys.executable, "-c", program], cwd=Path(__file__).parents[1], check=True)
