"""The training loop and the optimizers that the examples share."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim.lr_scheduler import LambdaLR

import optim
from optim._algorithm.precision import get_fast_dtypes

Optimizers = Sequence[torch.optim.Optimizer]
Batch = tuple[Tensor, ...]


# The best of three pairs on the GPT. The usual (0.9, 0.95) is far behind in runs this short.
ADAMW_BETAS = (0.8, 0.99)

# The best of the convergence benchmark's sweep on the GPT.
TUNED_LEARNING_RATES = {
    "adamw": 2.8e-3,
    "shampoo": 5.7e-3,
    "shampoo-compact": 8e-3,
    "soap": 8e-3,
    "kl-shampoo": 16e-3,
    "muon": 11.2e-3,
    "muon-momentum-0.8": 15.8e-3,
}

# 10 bytes of state a parameter.
COMPACT = optim.RootInvShampooPreconditionerConfig(
    momentum_dtype=torch.bfloat16,
    grafting_dtype=torch.bfloat16,
    factor_matrix_dtype=torch.float16,
    inv_factor_matrix_dtype=torch.float8_e4m3fn,
)


class Progress(NamedTuple):
    step: int
    loss: Tensor


def get_default_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def has_fast_bf16(device: torch.device) -> bool:
    """Emulated bf16 matmuls are many times slower than float32 ones."""
    return torch.bfloat16 in get_fast_dtypes(device)


def autocast(device: torch.device) -> torch.autocast:
    return torch.autocast(device.type, torch.bfloat16, enabled=has_fast_bf16(device))


def create_groups(model: nn.Module) -> list[dict[str, Any]]:
    """`optim.parameter_groups`, with the same AdamW for the parameters that are not preconditioned."""
    return [
        group if group.get("precondition", True) else group | {"betas": ADAMW_BETAS, "eps": 1e-8}
        for group in optim.parameter_groups(model)
    ]


def _create_muon(model: nn.Module, lr: float, **options: Any) -> Optimizers:
    return [optim.Muon(create_groups(model), lr, weight_decay=0.0, adjust_lr_fn="match_rms_adamw", **options)]


# AdamW ignores the options.
OPTIMIZERS: dict[str, Callable[..., Optimizers]] = {
    "adamw": lambda model, lr, **_: [optim.AdamW(model.parameters(), lr, ADAMW_BETAS, weight_decay=0.0)],
    "kl-shampoo": lambda model, lr, **options: [optim.KLShampoo(create_groups(model), lr, **options)],
    "shampoo": lambda model, lr, **options: [optim.Shampoo(model.parameters(), lr, **options)],
    "shampoo-compact": lambda model, lr, **options: [
        optim.Shampoo(model.parameters(), lr, preconditioner_config=COMPACT, **options)
    ],
    "soap": lambda model, lr, **options: [optim.SOAP(model.parameters(), lr, **options)],
    "muon": _create_muon,
    "muon-momentum-0.8": partial(_create_muon, momentum=0.8),
}


def train(
    compute_loss: Callable[..., Tensor],
    optimizers: Optimizers,
    data: Batch,
    batch_size: int,
    steps: int,
    seed: int,
    done: int = 0,
) -> Iterator[Progress]:
    """Trains on random rows of `data`, with a short warm-up and a linear decay to zero.

    Ranks divide each batch. `done` steps are skipped, for a run that resumes.
    """
    warm_up = max(1, steps // 20)

    def get_lr_factor(step: int) -> float:
        return min((step + 1) / warm_up, (steps - step) / max(1, steps - warm_up))

    schedulers = [LambdaLR(optimizer, lambda step: get_lr_factor(done + step)) for optimizer in optimizers]
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    generator = torch.Generator().manual_seed(seed)
    batches = torch.randint(len(data[0]), (steps, batch_size), generator=generator).to(data[0].device)
    for step, rows in enumerate(batches[done:, rank::ranks], done + 1):
        with autocast(rows.device):
            loss = compute_loss(*(column[rows] for column in data))
        # Gradients are averaged over ranks, whose numbers of rows may differ.
        (loss if ranks == 1 else loss * len(rows) * ranks / batch_size).backward()
        for optimizer, scheduler in zip(optimizers, schedulers, strict=True):
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
        yield Progress(step, loss.detach())


def evaluate(compute_loss: Callable[..., Tensor], data: Batch, batch_size: int) -> float:
    """The mean loss. Autograd stays on, so that no second graph is compiled."""
    with autocast(data[0].device):
        batches = zip(*(column.split(batch_size) for column in data), strict=True)
        losses = [compute_loss(*(column.clone() for column in batch)).detach() for batch in batches]
    return torch.stack(losses).mean().item()
