"""Short descriptions of dtypes and tensors, for reports and error messages."""

import torch


def format_dtype(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def format_tensor(tensor: torch.Tensor) -> str:
    """Returns a string such as `float32[2, 3]`."""
    return f"{format_dtype(tensor.dtype)}[{', '.join(map(str, tensor.shape))}]"
