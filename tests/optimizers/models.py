"""The model of the stored checkpoints with parameter groups. Changing it invalidates them."""

import torch
from torch import nn


def create_moe_model():
    """Its fused weight, router, experts and thin matrix have other layouts in format version 1."""
    torch.manual_seed(0)
    block = nn.Module()
    block.qkv, block.gate, block.thin = (
        nn.Linear(3, 9),
        nn.Linear(3, 2, bias=False),
        nn.Linear(7, 1, bias=False),
    )
    block.experts = nn.Parameter(torch.randn(2, 4, 3))
    return nn.ModuleDict({"embed": nn.Embedding(5, 3), "blocks": nn.ModuleList([block])}).double()


def set_grads(model, step):
    generator = torch.Generator().manual_seed(step)
    for param in model.parameters():
        param.grad = torch.randn(param.shape, generator=generator, dtype=param.dtype)
