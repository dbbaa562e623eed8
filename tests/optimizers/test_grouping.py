import pytest
import torch
from torch import nn

import optim
from examples.gpt import GPT


def get_names(groups):
    return [[name for name, _ in group["params"]] for group in groups]


def test_a_gpt():
    model = GPT(width=8, depth=1)
    hidden, outer, undecayed = get_names(optim.parameter_groups(model))
    assert hidden == [f"layers.0.{name}.weight" for name in ("qkv", "mix", "up", "down")]
    assert outer == ["positions", "tokens.weight", "head.weight"] and all(
        "norm" in name for name in undecayed
    )
    groups = optim.Shampoo(optim.parameter_groups(model), weight_decay=0.1).param_groups
    assert [(g["precondition"], g["weight_decay"]) for g in groups] == [
        (True, 0.1),
        (False, 0.1),
        (False, 0.0),
    ]


def test_the_head_can_be_named_or_absent():
    model = nn.Sequential(
        nn.Linear(2, 2, bias=False), nn.LayerNorm((2, 2), bias=False), nn.Linear(2, 2, bias=False)
    )
    assert get_names(optim.parameter_groups(model, head=model[0])) == [
        ["2.weight"],
        ["0.weight"],
        ["1.weight"],
    ]
    assert get_names(optim.parameter_groups(model, head=())) == [["0.weight", "2.weight"], ["1.weight"]]
    assert get_names(optim.parameter_groups(nn.ModuleList([model[0]]))) == [["0.weight"]]


def test_a_tied_weight_is_listed_once_as_an_embedding():
    model = nn.Sequential(nn.Linear(2, 3, bias=False), nn.Embedding(3, 2))
    model[0].weight = model[1].weight
    (group,) = optim.parameter_groups(torch.compile(model), head=())
    assert len(group["params"]) == 1 and group["precondition"] is False


def test_bad_input():
    with pytest.raises(TypeError, match="the model itself"):
        optim.parameter_groups(nn.Linear(2, 2).parameters())
    with pytest.raises(ValueError, match="part of the model"):
        optim.parameter_groups(nn.Linear(2, 2), head=nn.Linear(2, 2))


def test_large_convolution_kernels_and_multihead_attention():
    model = nn.Sequential(nn.Conv2d(1, 2, 32, bias=False), nn.MultiheadAttention(4, 2, bias=False))
    (group,) = optim.parameter_groups(model, head=())
    assert group["batch_dims"] == [0, "auto", "auto"] and group["split_sizes"] == [None, (4, 4, 4), None]


def test_a_gate_is_a_router_only_beside_experts():
    swiglu = nn.ModuleDict({"gate": nn.Linear(2, 2, bias=False), "up": nn.Linear(2, 2, bias=False)})
    moe = nn.ModuleDict({"gate": nn.Linear(2, 2, bias=False), "experts": nn.ModuleList([swiglu])})
    assert get_names(optim.parameter_groups(moe)) == [
        ["experts.0.gate.weight", "experts.0.up.weight"],
        ["gate.weight"],
    ]


def test_an_adapter_is_not_the_head_and_a_frozen_layer_can_be_unfrozen():
    layers = {name: nn.Linear(2, 2, bias=False) for name in ("body", "out", "lora_B")}
    model = nn.ModuleDict(layers)
    model.body.requires_grad_(False)
    groups = optim.parameter_groups(model)
    assert get_names(groups) == [["body.weight", "lora_B.weight"], ["out.weight"]]
    optimizer = optim.Shampoo(groups, compile=False)
    model.body.requires_grad_().weight.grad = torch.eye(2)
    optimizer.step()
    assert list(optimizer.state) == [model.body.weight]
