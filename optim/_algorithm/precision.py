"""Chooses the dtypes that a config leaves open, and the fastest matmuls that its damping allows."""

import dataclasses
import functools
from typing import NamedTuple

import torch

from optim.configs import FLOAT8, MATRIX_DTYPE_FIELDS, FactoredPreconditionerConfig, PreconditionerConfig

# The smallest damping for which matmuls in a dtype keep a damped factor positive definite.
_MIN_MATMUL_DAMPING = {torch.bfloat16: 2e-3, torch.float16: 1e-4, torch.float32: 1e-6, torch.float64: 1e-12}
# A stored factor accumulates the rounding errors of many steps.
_MIN_STORAGE_DAMPING = {**_MIN_MATMUL_DAMPING, torch.bfloat16: 8e-3, torch.float16: 1e-3}
# bf16 represents an inverse root well enough up to this condition number.
_MAX_BF16_CONDITION = 100


class Precision(NamedTuple):
    """The dtypes in which a step computes."""

    elementwise: torch.dtype
    apply: torch.dtype  # of the matmuls with inverse roots and eigenvectors
    gram: torch.dtype = torch.float32  # of the operands of `G G'` and `G' G`
    has_float32_gram_output: bool = False
    solve: torch.dtype = torch.float32  # of the matmuls in a refresh
    damping: float = 0.0  # the config's, raised to what the dtypes require
    rounding_error: float = 0.0  # the eps of the coarsest dtype between a gradient and an inverse root


@functools.cache
def get_fast_dtypes(device: torch.device) -> tuple[torch.dtype, ...]:
    """The 16-bit dtypes whose matmuls are faster than float32's, in order of preference."""
    if device.type == "cuda":
        return (torch.float16, torch.bfloat16) if can_compile_bf16(device) else (torch.float16,)
    features = torch.cpu.get_capabilities()
    return (torch.bfloat16,) if any(map(features.get, ("avx512_bf16", "amx_bf16", "bf16"))) else ()


def can_compile_bf16(device: torch.device) -> bool:
    return device.type != "cuda" or torch.cuda.get_device_capability(device) >= (8, 0)


def get_float32_matmul_dtype(device: torch.device) -> torch.dtype:
    """The dtype with the mantissa of float32 matmuls, in which the user may have allowed TF32 or bf16."""
    backend = torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn
    return {"tf32": torch.float16, "bf16": torch.bfloat16}.get(backend.matmul.fp32_precision, torch.float32)


def fill_dtypes[Config: PreconditionerConfig](
    config: Config, param_dtype: torch.dtype, device: torch.device
) -> Config:
    """Replaces each None. Loading converts a checkpoint from a device with other defaults."""
    damping, exponent = getattr(config, "damping", 0.0), getattr(config, "exponent", 0.5)
    is_well_conditioned = damping**exponent * _MAX_BF16_CONDITION >= 1

    def get_default(name: str) -> torch.dtype:
        if param_dtype == torch.float64:
            return torch.float64
        if is_well_conditioned and name in MATRIX_DTYPE_FIELDS:
            return torch.bfloat16 if can_compile_bf16(device) else torch.float16
        return torch.float32

    dtypes: dict = {name: dtype or get_default(name) for name, dtype in config.dtypes().items()}
    return dataclasses.replace(config, **dtypes)


def choose_precision(
    config: PreconditionerConfig, param_dtype: torch.dtype, device: torch.device
) -> Precision:
    """`config` is a result of `fill_dtypes`."""
    dtypes, fast_dtypes = config.dtypes(), get_fast_dtypes(device)
    elementwise = torch.float64 if torch.float64 in (param_dtype, *dtypes.values()) else torch.float32
    bf16_if_fast = torch.bfloat16 if torch.bfloat16 in fast_dtypes else torch.float32
    if not isinstance(config, FactoredPreconditionerConfig):
        return Precision(elementwise, torch.float64 if elementwise == torch.float64 else bf16_if_fast)

    matrix_dtype = next(dtypes[name] for name in MATRIX_DTYPE_FIELDS if name in dtypes)
    factor_dtype = config.factor_matrix_dtype
    assert matrix_dtype and factor_dtype
    if config.uses_matmul_solver:
        damping = tolerated_damping = max(config.damping, _MIN_STORAGE_DAMPING[factor_dtype])
    else:  # eigh tolerates float32's rounding without any damping
        damping, tolerated_damping = config.damping, max(config.damping, _MIN_MATMUL_DAMPING[torch.float32])

    def get_effective_dtype(dtype: torch.dtype) -> torch.dtype:
        return get_float32_matmul_dtype(device) if dtype == torch.float32 else dtype

    def select_fastest(*candidates: torch.dtype) -> torch.dtype:
        accurate = (d for d in candidates if _MIN_MATMUL_DAMPING[get_effective_dtype(d)] <= tolerated_damping)
        return next(accurate, torch.float64)

    # Use 16-bit matmuls only if the inverse roots or eigenvectors are stored in 16 bits or fewer.
    low_precision = fast_dtypes if matrix_dtype.itemsize <= 2 else ()
    solve = torch.float64 if matrix_dtype == torch.float64 else select_fastest(*low_precision, torch.float32)
    has_float32_gram_output = (
        device.type == "cuda"
        and torch.bfloat16 in low_precision
        and factor_dtype != torch.float64
        and damping >= _MIN_MATMUL_DAMPING[torch.float16]
    )
    if factor_dtype == torch.float64:
        gram = torch.float64
    elif has_float32_gram_output:
        gram = torch.bfloat16
    else:  # float16 would overflow
        gram = select_fastest(*(dtype for dtype in low_precision if dtype == torch.bfloat16), torch.float32)
    is_coarse = matrix_dtype in (torch.bfloat16, *FLOAT8)
    apply = bf16_if_fast if is_coarse else torch.promote_types(matrix_dtype, torch.float32)
    gram_output = torch.float32 if has_float32_gram_output else get_effective_dtype(gram)
    rounding_error = max(torch.finfo(d).eps for d in (factor_dtype, get_effective_dtype(solve), gram_output))
    return Precision(elementwise, apply, gram, has_float32_gram_output, solve, damping, rounding_error)
