"""`parameter_groups` on Hugging Face and PEFT models."""

import pytest
import torch

import optim
from tests.integration import models

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")

SIZES = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 12, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "pad_token_id": 0, "eos_token_id": 0}


def get_options(model):
    """For each parameter's name, the options that it does not share with the defaults."""
    result = {}
    for group in optim.parameter_groups(model):
        for index, (name, _) in enumerate(group["params"]):
            values = {k: v[index] if isinstance(v, list) else v for k, v in group.items() if k != "params"}
            result[name] = {key: value for key, value in values.items() if value not in (None, "auto")}
    assert len(result) == len(list(model.parameters()))
    return lambda suffix: next(options for name, options in result.items() if name.endswith(suffix))


def assert_loss_decreases(model):
    optimizer = optim.Shampoo(optim.parameter_groups(model), 0.01, compile=False)
    tokens, losses = torch.randint(1, 50, (4, 9)), []
    for _ in range(4):
        losses.append(model(input_ids=tokens, labels=tokens).loss)
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    assert losses[-1] < losses[0]
    assert set(optimizer.state) == {param for param in model.parameters() if param.requires_grad}


def test_mixtral():
    model = transformers.MixtralForCausalLM(transformers.MixtralConfig(num_local_experts=3, **SIZES))
    options = get_options(model)
    assert options("experts.gate_up_proj") == {"batch_dims": 1, "split_sizes": (12, 12)}
    assert options("experts.down_proj") == {"batch_dims": 1}
    assert options("gate.weight") == options("lm_head.weight") == {"precondition": False}
    assert options("q_proj.weight") == {}
    assert_loss_decreases(model)


def test_interleaved_and_transposed_experts():
    config = transformers.GptOssConfig(num_local_experts=4, head_dim=4, **SIZES)
    options = get_options(transformers.GptOssForCausalLM(config))
    assert options("experts.gate_up_proj") == {"batch_dims": 1}
    assert options("gate_up_proj_bias") == {"precondition": False, "weight_decay": 0.0}
    config = transformers.Llama4TextConfig(num_local_experts=2, head_dim=4, intermediate_size_mlp=12, **SIZES)
    options = get_options(transformers.Llama4ForCausalLM(config))
    assert options("experts.gate_up_proj") == {"batch_dims": 1, "column_split_sizes": (12, 12)}
    assert options("router.weight") == {"precondition": False} and options("gate_proj.weight") == {}


def test_fused_weights_with_grouped_queries():
    options = get_options(transformers.Phi3ForCausalLM(transformers.Phi3Config(**SIZES)))
    assert options("qkv_proj.weight") == {"split_sizes": (16, 8, 8)}
    assert options("gate_up_proj.weight") == {"split_sizes": (12, 12)}


def test_gpt2_with_tied_weights_and_lora():
    model = models.build_gpt2()
    assert get_options(model)("c_attn.weight") == {"column_split_sizes": (45, 45, 45)}
    assert get_options(model)("wte.weight") == {"precondition": False}
    config = peft.LoraConfig(r=4, target_modules=["c_attn", "wpe"], fan_in_fan_out=True)
    model = peft.get_peft_model(model, config)
    options = get_options(model)
    assert options("c_attn.lora_A.default.weight") == {}
    assert options("c_attn.lora_B.default.weight") == {"split_sizes": (45, 45, 45)}
    assert options("lora_embedding_A.default") == {"precondition": False}
    assert_loss_decreases(model)
