"""Which kinds of matmul a device supports."""

import functools
import logging

import torch

_MIN_FLOAT8_CAPABILITY = (8, 9)

_log = logging.getLogger(__name__)


def has_cuda_capability(device: torch.device, capability: tuple[int, int]) -> bool:
    """On a machine without a GPU, a CUDA device holds fake tensors and is assumed to be recent."""
    return device.type == "cuda" and (
        not torch.cuda.is_available() or torch.cuda.get_device_capability(device) >= capability
    )


def has_full_precision_matmul(tensor: torch.Tensor) -> bool:
    """Returns False if the user has allowed TF32 or bf16 in matmuls of `tensor`'s dtype on its device."""
    backend = torch.backends.cuda if tensor.is_cuda else torch.backends.mkldnn
    return tensor.dtype.to_real() != torch.float32 or backend.matmul.fp32_precision not in ("tf32", "bf16")


def has_float8_matmul(device: torch.device) -> bool:
    """Returns whether `device` has float8 matmuls in hardware. A CPU only emulates them."""
    return not torch.version.hip and has_cuda_capability(device, _MIN_FLOAT8_CAPABILITY)


def warn_if_float8_unsupported(device: torch.device, float8_filter: object) -> None:
    """Logs once per device if the `float8` option will have no effect on it."""
    is_emulated = device.type == "cpu" and float8_filter != "auto"
    if not (is_emulated or has_float8_matmul(device)):
        _warn_once(device)


@functools.cache
def _warn_once(device: torch.device) -> None:
    _log.warning("%s has no float8 matmul, so the float8 option converts nothing there", device)
