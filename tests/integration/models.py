"""Small models from transformers, with misaligned sizes."""

import pytest
import torch

transformers = pytest.importorskip("transformers")

VOCABULARY_SIZE, SEQUENCE_LENGTH = 101, 13


def build_gpt2():
    dropout = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
    sizes = {"n_embd": 45, "n_head": 3, "n_layer": 1, "n_inner": 67, "n_positions": SEQUENCE_LENGTH}
    config = transformers.GPT2Config(
        vocab_size=VOCABULARY_SIZE, bos_token_id=0, eos_token_id=0, **sizes, **dropout
    )
    return transformers.GPT2LMHeadModel(config)


def _make_encoder_config(config_type, **kwargs):
    sizes = {"hidden_size": 45, "num_attention_heads": 3, "num_hidden_layers": 1, "intermediate_size": 67}
    return config_type(hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0, **sizes, **kwargs)


def build_bert():
    return transformers.BertForMaskedLM(
        _make_encoder_config(transformers.BertConfig, vocab_size=VOCABULARY_SIZE)
    )


def build_t5():
    sizes = {"d_model": 45, "d_kv": 15, "d_ff": 67, "num_layers": 1, "num_heads": 3}
    config = transformers.T5Config(
        vocab_size=VOCABULARY_SIZE, dropout_rate=0.0, decoder_start_token_id=0, **sizes
    )
    return transformers.T5ForConditionalGeneration(config)


def build_vit():
    config = _make_encoder_config(transformers.ViTConfig, image_size=21, patch_size=7, num_labels=11)
    return transformers.ViTForImageClassification(config)


def build_resnet():
    config = transformers.ResNetConfig(embedding_size=7, hidden_sizes=[21, 37], depths=[1, 1], num_labels=11)
    return transformers.ResNetForImageClassification(config)


def make_batch(model):
    if model.main_input_name == "pixel_values":
        return {"pixel_values": torch.randn(5, 3, 21, 21), "labels": torch.randint(11, (5,))}
    tokens = torch.randint(1, VOCABULARY_SIZE, (5, SEQUENCE_LENGTH))
    return {"input_ids": tokens, "labels": tokens}
