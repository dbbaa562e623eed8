"""Seeded random programs with copies, views, in-place updates and failing inputs, compared with eager."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from torch.linalg import cholesky, cholesky_ex, solve_triangular
from torch.testing import assert_close

import inductor_ext
from tests.plugin.harness import Recorder, make_integer_tensor, make_output_gradient

BATCH_SIZES = (64, 67, 72)


class SolveProgram:
    """One matrix, a batch of matrices and right-hand sides, all in float32."""

    passes = ("share_matrices", "batch_solves")
    tolerance = 2e-4

    def __init__(self, rng):
        self.size, self.rhs_count = rng.choice([2, 3, 10]), rng.choice([1, 2])
        self.select_matrices = rng.choice(
            [
                lambda matrix, matrices: matrix,
                lambda matrix, matrices: matrix.expand(matrices.shape),
                lambda matrix, matrices: matrix.repeat(len(matrices), 1, 1),
                lambda matrix, matrices: matrix.T.expand(matrices.shape).contiguous().mT,
                lambda matrix, matrices: matrices[0].clone().repeat(len(matrices), 1, 1),
                *(
                    [lambda matrix, matrices: matrices, lambda matrix, matrices: matrices.mT.clone()]
                    if self.size < 10
                    else []
                ),
            ]
        )
        self.solve = rng.choice([self.solve_lower, self.solve_twice, self.factorize, self.factorize_or_retry])
        self.invalid_value = rng.choice([-1.0, -1e-3, math.inf, math.nan])
        self.invalid_index = rng.randrange(self.size), rng.randrange(self.size)

    def solve_lower(self, a, b):
        return solve_triangular(a, b, upper=False)

    def solve_twice(self, a, b):
        x, y = self.solve_lower(a, b), self.solve_lower(a, b.flip(0) * 2)
        return (x @ x.mT - y @ y.mT).mean(0) + (x @ y.mT).sum(0)

    def factorize(self, a, b):
        return torch.cholesky_solve(b, cholesky(a))

    def factorize_or_retry(self, a, b):
        factor, info = cholesky_ex(a)
        retried = cholesky_ex(a + 5 * torch.eye(self.size)).L
        return self.solve_lower(torch.where(info[..., None, None] > 0, retried, factor), b)

    def draw_inputs(self, batch_size, is_failing):
        noise = torch.randn(batch_size + 1, self.size, self.size) / self.size
        matrices = 2 * torch.eye(self.size) + noise @ noise.mT
        if is_failing:
            row, column = self.invalid_index
            matrices[:2, row, column] = matrices[:2, column, row] = self.invalid_value
        return matrices[0], matrices[1:], torch.randn(batch_size, self.size, self.rhs_count)

    def __call__(self, matrix, matrices, b):
        return self.solve(self.select_matrices(matrix, matrices), b)


class MatmulProgram:
    """Two misaligned bf16 weights and a batch of inputs. Small integers keep the matmuls exact."""

    passes = ("pad_matmul", "pad_attention", "float8_cast")
    tolerance = 2e-2

    def __init__(self, rng):
        self.size = rng.choice([3, 5, 9])
        copies = [lambda w: w, lambda w: w.clone(), lambda w: w.T, lambda w: w.float().bfloat16(), torch.neg]
        self.prepare = rng.choice(copies), rng.choice(copies)
        self.activate = rng.choice(
            [
                torch.relu,
                lambda h: h.clone().mul_(2),
                lambda h: h - h.amax(-1, keepdim=True).detach(),
                lambda h: h.T.contiguous().T,
                lambda h: (
                    h * inductor_ext.to_float8(h.clamp(-1, 1), torch.float8_e4m3fn)[0].bfloat16().sign()
                ),
                lambda h: h + F.scaled_dot_product_attention(*[h[None, None].detach() * 0] * 3)[0, 0],
            ]
        )
        self.invalid_value = rng.choice([math.inf, math.nan])

    def draw_inputs(self, batch_size, is_failing):
        x = make_integer_tensor(batch_size, self.size)
        if is_failing:
            x[-1, -1] = self.invalid_value
        return make_integer_tensor(self.size, self.size), make_integer_tensor(self.size, self.size), x

    def __call__(self, first, second, x):
        return self.activate(x @ self.prepare[0](first)) @ self.prepare[1](second)


def add_updates(program, rng):
    """Wraps `program` in in-place updates of its inputs, whole or through a view, before and after it."""
    updates = [
        lambda tensor: None,
        lambda tensor: tensor.mul_(2),
        lambda tensor: tensor.diagonal(0, -2, -1).add_(1),
    ]
    before, after = rng.choice(updates), rng.choice(updates)
    first, second = rng.randrange(3), rng.randrange(3)

    def function(*inputs):
        with torch.no_grad():
            before(inputs[first])
        output = program(*inputs)
        with torch.no_grad():
            after(inputs[second])
        return output

    return function


def run_program(function, inputs):
    """Returns the output, the gradients and the final inputs, or the message of a failed factorization."""
    inputs = [tensor.clone().requires_grad_() for tensor in inputs]
    try:
        output = function(*inputs)
    except torch.linalg.LinAlgError as error:
        return str(error)
    gradients = torch.autograd.grad(output, inputs, make_output_gradient(output), materialize_grads=True)
    return [tensor.detach().float() for tensor in (output, *gradients, *inputs)]


def draw_valid_function(program_type, rng):
    """Rejects programs that overwrite a tensor which eager autograd has saved."""
    while True:
        program = program_type(rng)
        function = add_updates(program, rng)
        try:
            run_program(function, program.draw_inputs(2, is_failing=False))
        except RuntimeError as error:
            assert "modified by an inplace operation" in str(error)
        else:
            return program, function


def check_program(program_type, seed, compile_function):
    torch.manual_seed(seed)
    program, function = draw_valid_function(program_type, random.Random(seed))
    compiled = compile_function(function)
    for batch_size, is_failing in zip(BATCH_SIZES, (True, False, True), strict=True):
        inputs = program.draw_inputs(batch_size, is_failing)
        actual, expected = run_program(compiled, inputs), run_program(function, inputs)
        if isinstance(expected, str):
            # torch 2.11 drops the check, with the stock backend too.
            assert actual == expected or torch.__version__ < "2.16"
            continue
        for result, eager in zip(actual, expected, strict=True):
            # With non-finite inputs, whether 0 * inf is evaluated depends on the library's kernel.
            is_finite = eager.isfinite()
            scale = eager.where(is_finite, 0).abs().max().item()
            assert_close(result[is_finite], eager[is_finite], rtol=0, atol=program.tolerance * scale)
            assert result.isfinite().all() == is_finite.all()


@pytest.mark.parametrize(
    "seed", [*range(20, 28), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(28, 60))]
)
@pytest.mark.parametrize("program_type", [SolveProgram, MatmulProgram])
def test_rewritten_graphs_match_eager(program_type, seed):
    recorder = Recorder(pad_matmul="always")  # a CPU is padded only on request
    check_program(program_type, seed, recorder.compile)
    assert {decision.pass_name for decision in recorder.report.rewrites} & set(program_type.passes)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(60, 66))
@pytest.mark.parametrize("program_type", [SolveProgram, MatmulProgram])
def test_generated_code_matches_eager(program_type, seed):
    options = {"pad_matmul": "always"}
    check_program(program_type, seed, lambda f: torch.compile(f, backend="inductor_ext", options=options))
