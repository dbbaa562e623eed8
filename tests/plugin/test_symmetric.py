"""The pass's decisions with fake CUDA tensors, and its kernel under Triton's interpreter and compiler."""

from unittest import mock

import pytest
import torch
from torch.testing import assert_close

import inductor_ext
from inductor_ext import accumulate_gram_, symmetric_baddbmm
from inductor_ext._ops import symmetric, triangle_kernel
from inductor_ext._ops.symmetric import TRIANGLE_MATMUL
from tests.gpu import INTERPRETED, needs_gpu, needs_interpreter, run_interpreted
from tests.plugin.harness import Recorder, make_integer_tensor, run_passes_on_fake_cuda

ENABLED = {"symmetric_products": True}


def compute_bf16_gram(x):
    return x.bfloat16() @ x.mT.bfloat16()


@pytest.mark.parametrize(
    ("function", "shape", "kernel_count"),
    [
        (lambda x: x @ x.mT, (16, 512, 64), 1),
        (lambda x: x.mT @ x, (2, 8, 64, 512), 1),
        (lambda x: x @ x.T, (2048, 64), 1),
        (compute_bf16_gram, (16, 512, 64), 1),
        (lambda x: symmetric_baddbmm(x, x, x), (16, 512, 512), 1),
        (lambda x: x @ x, (16, 512, 512), 0),
        (lambda x: x @ x.flip(0).mT, (16, 512, 64), 0),
        (lambda x: x @ x.mT, (512, 64), 0),
        (lambda x: x @ x.mT, (16, 520, 64), 0),
    ],
)
def test_large_symmetric_matmuls_use_the_kernel(function, shape, kernel_count):
    x = torch.empty(shape, dtype=torch.float16)
    for options, expected in ((ENABLED, kernel_count), ({}, 0)):
        graph, _ = run_passes_on_fake_cuda(function, x, **options)
        assert len(graph.find_nodes(op="call_function", target=TRIANGLE_MATMUL)) == expected


def test_unsupported_symmetric_baddbmm_lowers_to_baddbmm():
    x, recorder = make_integer_tensor(2, 5, 5), Recorder(**ENABLED)
    for function in (symmetric_baddbmm, recorder.compile(symmetric_baddbmm)):
        assert torch.equal(function(x, x, x.mT, beta=2, alpha=-1), 2 * x - x @ x.mT)
    assert recorder.count(torch.ops.aten.baddbmm.default) == 1
    assert (
        recorder.report.declined[0].reason
        == "the kernels require 16-bit operands on CUDA, or float32 or float64 on a CPU"
    )
    with pytest.raises(ValueError, match="needs shapes"):
        symmetric_baddbmm(x, x, x[:, :, :2])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_cpu_uses_row_panels_only_for_large_sizes(dtype):
    def function(x, addend):
        return x @ x.mT, symmetric_baddbmm(addend, x, x.mT, beta=2, alpha=-3)

    compiled = inductor_ext.compile_step(function, dynamic=True, **ENABLED)
    for n, k, panel_count in [(515, 700, 16), (20, 700, 0), (600, 9, 0)]:
        x, addend = make_integer_tensor(2, n, k, dtype=dtype), make_integer_tensor(2, n, n, dtype=dtype)
        addend, gram = addend + addend.mT, x @ x.mT
        compiled(x, addend)
        with mock.patch.object(torch, "addmm", wraps=torch.addmm) as addmm:
            assert_close(compiled(x, addend), (gram, 2 * addend - 3 * gram), rtol=0, atol=0)
        assert addmm.call_count == panel_count
    assert compiled.compilations == 1


@pytest.mark.parametrize(("n", "k"), [(1, 5), (40, 1), (64, 48), (300, 70), (384, 128)])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
def test_accumulate_gram_matches_float64(device, n, k, transposed, monkeypatch):
    blocks = make_integer_tensor(2, k, n, dtype=torch.float16).to(device).mT
    blocks = blocks if transposed else blocks.contiguous()
    total = make_integer_tensor(2, n, n, dtype=torch.float32).to(device)
    total = total + total.mT
    beta, alpha = torch.tensor([[0.5, 1], [2, -3]], device=device).view(2, 2, 1, 1)
    expected = beta * total + alpha * (blocks.double() @ blocks.double().mT)
    if INTERPRETED:
        monkeypatch.setattr(symmetric, "_can_accumulate_with_kernel", lambda *_: True)
    with mock.patch.object(triangle_kernel, "launch_kernel", wraps=triangle_kernel.launch_kernel) as launches:
        assert accumulate_gram_(total, blocks, beta=beta, alpha=alpha) is total
    assert launches.called == (INTERPRETED or device == "cuda")
    assert torch.equal(total.double(), expected)
    with pytest.raises(ValueError, match="needs shapes"):
        accumulate_gram_(total, blocks, beta=beta[:1], alpha=alpha)


@pytest.mark.skipif(not INTERPRETED, reason="runs in test_kernel_in_interpreter")
def test_kernel_symmetrizes_the_lower_triangle():
    for n, k, has_addend in [(16, 16, False), (300, 70, True), (512, 128, False)]:
        left, right = make_integer_tensor(2, 2, n, k, dtype=torch.float16)
        addend = make_integer_tensor(2, n, n, dtype=torch.float16) if has_addend else None
        full = -2 * left.double() @ right.mT.double() + (3 * addend if has_addend else 0)
        result = TRIANGLE_MATMUL(addend, left, right.mT, 3.0, -2.0, torch.float32)
        assert torch.equal(result.double(), full.tril() + full.tril(-1).mT)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
@pytest.mark.parametrize("strides", [(2**27 + 2**24, 1), (1, 2**27 + 2**24)])
def test_kernel_supports_offsets_beyond_int32(strides, device):
    if device == "cpu" and not INTERPRETED:
        pytest.skip("runs in test_kernel_in_interpreter")
    # Only the pages that are written take host memory.
    storage = torch.empty(16 * max(strides), dtype=torch.float16, device=device)
    left = storage.as_strided((1, 16, 16), (0, *strides)).copy_(make_integer_tensor(1, 16, 16))
    assert torch.equal(
        TRIANGLE_MATMUL(None, left, left.mT, 0.0, 1.0, torch.float32), left.float() @ left.float().mT
    )


@needs_interpreter
def test_kernel_in_interpreter():
    run_interpreted(__file__, "-k", "kernel_symmetrizes or int32 or accumulate_gram")


def test_kernel_compiles_to_wgmma_for_sm90():
    import triton
    from triton.backends.compiler import GPUTarget

    names = triangle_kernel.triangle_kernel.arg_names
    options = dict(triangle_kernel.LARGE_CONFIG)
    constants = {
        "left_stride_k": 1,
        "right_stride_k": 1,
        "PER_MATRIX_COEFFICIENTS": False,
        "INDEX_DTYPE": triton.language.int32,
    }
    constants |= {name: options.pop(name) for name in ("BLOCK_SIZE", "BLOCK_K")}
    types = (
        dict.fromkeys(names, "i32") | dict.fromkeys(names[:4], "*fp16") | {"alpha": "fp32", "beta": "fp32"}
    )
    aligned = {
        (index,): [["tt.divisibility", 16]] for index, name in enumerate(names[:12]) if name not in constants
    }
    source = triton.compiler.ASTSource(
        triangle_kernel.triangle_kernel, types | dict.fromkeys(constants, "constexpr"), constants, aligned
    )
    ptx = triton.compile(source, GPUTarget("cuda", 90, 32), options | {"enable_fp_fusion": True}).asm["ptx"]
    assert "wgmma.mma_async" in ptx and "cp.async" in ptx and "st.local" not in ptx


@needs_gpu
def test_kernel_on_gpu():
    def function(x):
        gram = x @ x.mT
        return gram, x.mT @ x, symmetric_baddbmm(gram, gram, gram, beta=2, alpha=-0.5)

    x = torch.randn(16, 784, 528, device="cuda").half() / 16
    assert len(inductor_ext.explain(function, **ENABLED)(x).rewrites) == 3
    results = torch.compile(function, backend="inductor_ext", options=ENABLED)(x)
    assert_close(results, function(x.double()), check_dtype=False, rtol=0.01, atol=0.01)
