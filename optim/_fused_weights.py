"""Recognizes weights that concatenate several matrices, such as Q, K and V."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

# `query_key_value` is not listed, since GPT-NeoX, BLOOM and Falcon interleave it by head.
_QKV_NAMES = ("qkv", "qkv_proj", "to_qkv", "Wqkv", "c_attn", "in_proj_weight")
_GATE_UP_NAMES = ("gate_up_proj",)


def find_split_options(path: Sequence[str], modules: Sequence[nn.Module], param: Tensor) -> dict[str, Any]:
    """Returns `split_sizes` or `column_split_sizes` for a fused weight, and otherwise an empty dict.

    Args:
        path: The parts of the parameter's name.
        modules: The modules on that path, from the model to the parameter's owner.
    """
    owner = modules[-1]
    if not getattr(owner, "is_concatenated", True):  # GPT-OSS interleaves gate and up
        return {}
    config = next((module.config for module in reversed(modules) if hasattr(module, "config")), None)
    # GPT-2's Conv1D and some experts store (in_features, out_features).
    is_transposed = type(owner).__name__ == "Conv1D" or getattr(owner, "is_transposed", False)
    dims = [-1] if is_transposed else [-2, -1] if param.ndim > 2 else [-2]
    candidates = []
    if any(name in _QKV_NAMES for name in path):
        candidates = _list_qkv_sizes(config, param.shape[-2 if is_transposed else -1])
    elif any(name in _GATE_UP_NAMES for name in path):
        sizes = (getattr(config, name, None) for name in ("moe_intermediate_size", "intermediate_size"))
        candidates = [(size, size) for size in sizes if isinstance(size, int)]
    for dim in dims:
        for split_sizes in candidates:
            if sum(split_sizes) == param.shape[dim]:
                return {"split_sizes" if dim == -2 else "column_split_sizes": split_sizes}
    return {}


def _list_qkv_sizes(config: Any, in_features: int) -> list[tuple[int, ...]]:
    width, head_count = getattr(config, "hidden_size", None), getattr(config, "num_attention_heads", None)
    if not (isinstance(width, int) and isinstance(head_count, int)):
        return [(in_features,) * 3]
    head_size = getattr(config, "head_dim", None) or width // head_count
    key_size = (getattr(config, "num_key_value_heads", None) or head_count) * head_size
    # GPT-2's cross-attention fuses only K and V.
    return [(head_count * head_size, key_size, key_size), (key_size, key_size), (in_features,) * 3]
