"""Builds small models and runs optimizers over seeded gradients."""

import io

import torch

import optim
from optim._execution import compiler
from tests.optimizers.reference import Reference, view_as_real

RootInvConfig = optim.RootInvShampooPreconditionerConfig
EigendecomposedConfig = optim.EigendecomposedShampooPreconditionerConfig
KLConfig = optim.KLShampooPreconditionerConfig
SoapConfig = optim.EigenvalueCorrectedShampooPreconditionerConfig
MuonConfig = optim.MuonPreconditionerConfig

# Two of each, so that the compiled tests share the graphs for buckets of several blocks.
SHAPES = [(12, 7), (12, 7), (9,), (9,)]


def make_params(shapes=SHAPES, dtype=torch.float32, device="cpu"):
    generator = torch.Generator().manual_seed(1)
    values = (
        torch.randn(shape, generator=generator, dtype=get_double_dtype(dtype)) * 0.1 for shape in shapes
    )
    return [value.to(device, dtype).requires_grad_() for value in values]


def get_double_dtype(dtype):
    return torch.complex128 if dtype.is_complex else torch.float64


def draw_grads(params, step, scale=1.0):
    generator = torch.Generator().manual_seed(1000 + step)
    return [
        (torch.randn(p.shape, generator=generator, dtype=get_double_dtype(p.dtype)) * scale).to(p)
        for p in params
    ]


def get_params(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def step_with_grads(optimizer, grads):
    for param, grad in zip(get_params(optimizer), grads, strict=True):
        param.grad = grad
    optimizer.step()


def run_steps(optimizer, steps, scale=1.0):
    for step in range(steps) if isinstance(steps, int) else steps:
        step_with_grads(optimizer, draw_grads(get_params(optimizer), step, scale))
    return get_params(optimizer)


def compute_reference_error(optimizer, steps=12, scale=1.0, transform_grads=lambda step, grads: grads):
    """The worst parameter's distance from the reference, relative to how far the reference moved it."""
    params = get_params(optimizer)
    reference = Reference([param.cpu() for param in params], optimizer.param_groups[0])
    starts = [weight.clone() for weight in reference.weights]
    for step in range(steps):
        grads = transform_grads(step, draw_grads(params, step, scale))
        step_with_grads(optimizer, grads)
        reference.step([None if grad is None else grad.cpu() for grad in grads])
    return compute_relative_error(params, reference.weights, starts)


def compute_relative_error(actual, expected, starts):
    triples = (
        (view_as_real(t).cpu().double() for t in triple)
        for triple in zip(actual, expected, starts, strict=True)
    )
    errors = [(a - e).norm() / (e - s).norm().clamp(min=1e-300) for a, e, s in triples]
    return torch.stack(errors).max().item()


def take_snapshot(optimizer):
    """Weights and state, as bytes."""
    state = optimizer.state_dict()["state"]
    tensors = [
        *get_params(optimizer),
        *(value for key in sorted(state) for _, value in sorted(state[key].items())),
    ]
    return [
        view_as_real(tensor).cpu().reshape(-1).contiguous().view(torch.uint8).tolist() for tensor in tensors
    ]


def save_and_load(checkpoint):
    file = io.BytesIO()
    torch.save(checkpoint, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def clone_params(params):
    return [param.detach().clone().requires_grad_() for param in params]


def count_compilations():
    return sum(step.compilations for steps in compiler._SHARED_STEPS.values() for _, step in steps)
