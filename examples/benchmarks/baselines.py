"""Our optimizers and their peers, with the same block size and refresh period."""

import importlib
import importlib.util
import sys
from collections.abc import Callable
from types import ModuleType

import torch
from torch import Tensor

import optim
from examples.training import Optimizers

LR = 1e-3
BETAS = (0.9, 0.95)


def _configure_ours(
    optimizer: type[optim.Shampoo], **options: object
) -> Callable[[list[Tensor], int, int], Optimizers]:
    def build(params: list[Tensor], block: int, period: int) -> Optimizers:
        settings: dict = {"max_preconditioner_dim": block, "precondition_frequency": period, **options}
        return [optimizer(params, LR, **settings)]

    return build


def _split_by_rank(params: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    return [p for p in params if p.ndim > 1], [p for p in params if p.ndim == 1]


def _add_fused_adamw(
    build: Callable[[list[Tensor], int, int], torch.optim.Optimizer],
) -> Callable[..., Optimizers]:
    """Gives the peer the matrices only, and the vectors to the fastest AdamW."""

    def create_both(params: list[Tensor], block: int, period: int) -> Optimizers:
        matrices, vectors = _split_by_rank(params)
        for matrix in matrices:
            matrix.data = matrix.data.flatten(1)
        return [build(matrices, block, period), torch.optim.AdamW(vectors, LR, fused=True)]

    return create_both


def _configure_meta(kind: str) -> Callable[..., Optimizers]:
    def build(params: list[Tensor], block: int, period: int) -> torch.optim.Optimizer:
        import distributed_shampoo as meta

        newton = meta.RootInvShampooPreconditionerConfig(
            amortized_computation_config=meta.CoupledNewtonConfig()
        )
        config = {"eigh": meta.DefaultShampooConfig, "newton": newton, "soap": meta.DefaultSOAPConfig}[kind]
        return meta.DistributedShampoo(
            params,
            LR,
            BETAS,
            epsilon=1e-8,
            max_preconditioner_dim=block,
            precondition_frequency=period,
            grafting_config=None if kind == "soap" else meta.AdamPreconditionerConfig(beta2=BETAS[1]),
            preconditioner_config=config,
            # By default it would flatten a small matrix into a vector, with a much larger factor.
            distributed_config=meta.SingleDeviceDistributedConfig(target_parameter_dimensionality=2),
        )

    return _add_fused_adamw(build)


@_add_fused_adamw
def _create_dash(params: list[Tensor], block: int, period: int) -> torch.optim.Optimizer:
    # The package's own __init__ loads CUDA extensions, and DASH imports wandb. The step uses neither.
    package = "ista_daslab_optimizers"
    if (spec := importlib.util.find_spec(package)) is None:
        raise ModuleNotFoundError(name=package)
    sys.modules[package] = importlib.util.module_from_spec(spec)
    sys.modules["wandb"] = ModuleType("wandb")
    dash = importlib.import_module(f"{package}.dash")
    config = dash.DashConfig(
        inv_root_method=dash.DashInverseRootMethodType.CN,
        inv_root_freq=period,
        block_size=block,
        matmul_dtype=torch.float16 if params[0].is_cuda else torch.float32,
    )
    return dash.DashGpu(params, LR, 0.0, config)


@_add_fused_adamw
def _create_heavyball(params: list[Tensor], block: int, period: int) -> torch.optim.Optimizer:
    import heavyball

    return heavyball.SOAP(params, LR, precondition_frequency=period, max_precond_dim=block, split=True)


@_add_fused_adamw
def _create_nvidia_soap(params: list[Tensor], block: int, period: int) -> torch.optim.Optimizer:
    from emerging_optimizers.soap.soap import SOAP

    return SOAP(params, LR)  # it has neither blocks nor a period


@_add_fused_adamw
def _create_torch_muon(params: list[Tensor], block: int, period: int) -> torch.optim.Optimizer:
    return torch.optim.Muon(params, LR)


def _configure_muon(fused: bool) -> Callable[[list[Tensor], int, int], Optimizers]:
    return _add_fused_adamw(lambda params, *_: optim.Muon(params, LR, fused=fused))


# Each family's first entry is ours.
FAMILIES: dict[str, dict[str, Callable[[list[Tensor], int, int], Optimizers]]] = {
    "shampoo": {
        "optim.Shampoo": _configure_ours(optim.Shampoo),
        "with compile=False": _configure_ours(optim.Shampoo, compile=False),
        "with fused=True": _configure_ours(optim.Shampoo, fused=True),
        "with symmetric_products": _configure_ours(optim.Shampoo, compile={"symmetric_products": True}),
        "optim.KLShampoo": _configure_ours(optim.KLShampoo),
        "DASH": _create_dash,
        "Meta Shampoo, eigh": _configure_meta("eigh"),
        "Meta Shampoo, Newton": _configure_meta("newton"),
    },
    "adamw": {
        "optim.AdamW": lambda params, *_: [optim.AdamW(params, LR)],
        "fused AdamW": lambda params, *_: [torch.optim.AdamW(params, LR, fused=True)],
    },
    "soap": {
        "optim.SOAP": _configure_ours(optim.SOAP),
        "Meta SOAP": _configure_meta("soap"),
        "HeavyBall SOAP": _create_heavyball,
        "NVIDIA SOAP": _create_nvidia_soap,
        "with fused=True": _configure_ours(optim.SOAP, fused=True),
    },
    "muon": {
        "optim.Muon": _configure_muon(fused=False),
        "torch.optim.Muon": _create_torch_muon,
        "with fused=True": _configure_muon(fused=True),
    },
}
ONLY_ON_GPU = ("with fused=True", "with symmetric_products")
