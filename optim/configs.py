"""What Shampoo stores for each block, how it computes that, and in which dtypes."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Literal, cast

import torch

from optim._validation import FLOAT_DTYPES, check_choice, check_integer, check_number

type Grafting = Literal["adam", "adagrad", "sgd", "rms"] | None

FLOAT8 = (torch.float8_e4m3fn, torch.float8_e5m2)
# The fields for inverse roots and eigenvectors, which are recomputed instead of averaged.
MATRIX_DTYPE_FIELDS = ("inv_factor_matrix_dtype", "factor_matrix_eigenvectors_dtype")
# Of a block with both factors under `sides="auto"`. It keeps the default state below 40 bytes per element.
MAX_ASPECT_RATIO = 4
ADJUST_LR_FUNCTIONS = (None, "original", "match_rms_adamw", "spectral_unclamped")
_MAX_ROOT_DEGREE = 8


@dataclass(frozen=True, kw_only=True)
class PreconditionerConfig:
    """The fields that every config has. A dtype of None is chosen for each parameter.

    Attributes:
        momentum_dtype: The dtype of the stored momentum.
        grafting_dtype: The dtype of the stored second moment of Adam or AdaGrad grafting.
    """

    momentum_dtype: torch.dtype | None = None
    grafting_dtype: torch.dtype | None = None

    def __post_init__(self) -> None:
        for name, dtype in self.dtypes().items():
            if dtype in FLOAT8 and name not in MATRIX_DTYPE_FIELDS:
                raise ValueError(
                    f"{name} cannot be {dtype}: the 2 or 3 mantissa bits of float8 are too few for "
                    "running averages and eigenvalues. Only roots and eigenvectors can be float8."
                )
            check_choice(name, dtype, (None, *FLOAT_DTYPES, *(FLOAT8 if name in MATRIX_DTYPE_FIELDS else ())))

    def dtypes(self) -> dict[str, torch.dtype | None]:
        """Returns the dtype fields by name."""
        fields = dataclasses.fields(self)
        return {field.name: getattr(self, field.name) for field in fields if field.type == torch.dtype | None}


@dataclass(frozen=True, kw_only=True)
class FactoredPreconditionerConfig(PreconditionerConfig):
    """The fields of the configs that average the factors `L = G G'` and `R = G' G`.

    Attributes:
        factor_matrix_dtype: The dtype of the stored factors.
        solver: "matmul" iterates with matmuls and never synchronizes with the host. "eigh" supports all
            other fields. "auto" is "matmul" where the other fields allow it.
        damping: Added to a factor's eigenvalues, as a fraction of its Frobenius norm.
        sides: Which factors a block has. "smaller" keeps the smaller one. "auto" keeps both, and divides a
            thin matrix into blocks with an aspect ratio of at most 4. If the short side is below 4, it drops
            the long side's factor instead.
    """

    factor_matrix_dtype: torch.dtype | None = None
    solver: Literal["auto", "eigh", "matmul"] = "auto"
    damping: float = 2e-3
    sides: Literal["auto", "both", "left", "right", "smaller"] = "auto"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("solver", self.solver, ("auto", "eigh", "matmul"))
        check_choice("sides", self.sides, ("auto", "both", "left", "right", "smaller"))
        check_number("damping", self.damping)
        if self.solver == "matmul" and (reason := self._get_matmul_unsupported_reason()):
            raise ValueError(f'solver="matmul" {reason}. Use "auto" or "eigh".')

    @property
    def uses_matmul_solver(self) -> bool:
        return self.solver != "eigh" and self._get_matmul_unsupported_reason() is None

    def _get_matmul_unsupported_reason(self) -> str | None:
        return None if self.damping > 0 else "requires a damping above 0 to bound the condition number"


@dataclass(frozen=True, kw_only=True)
class PoweredPreconditionerConfig(FactoredPreconditionerConfig):
    """The fields of the configs that multiply by a negative power of each factor.

    Attributes:
        exponent: The negated power. Classic Shampoo has 0.25.
        pseudo_inverse: Drops the eigenvalues that are as small as the rounding errors.
        factor_update: "kl" whitens the gradient with the other side's root before it enters a factor, as in
            KL-Shampoo (Lin et al., arXiv:2509.03378).
    """

    exponent: float = 0.5
    pseudo_inverse: bool = False
    factor_update: Literal["shampoo", "kl"] = "shampoo"

    def __post_init__(self) -> None:
        check_number("exponent", self.exponent, positive=True)
        check_choice("pseudo_inverse", self.pseudo_inverse, (False, True))
        check_choice("factor_update", self.factor_update, ("shampoo", "kl"))
        if self.factor_update == "kl" and self.exponent != 0.5:
            raise ValueError(
                'factor_update="kl" whitens with inverse square roots, so exponent must be 0.5, '
                f"but got {self.exponent}"
            )
        super().__post_init__()


@dataclass(frozen=True, kw_only=True)
class RootInvShampooPreconditionerConfig(PoweredPreconditionerConfig):
    """Shampoo that stores each factor's inverse root. See the base classes for the other fields.

    Attributes:
        inv_factor_matrix_dtype: The dtype of the stored inverse roots. It can be float8.
    """

    inv_factor_matrix_dtype: torch.dtype | None = None

    def _get_matmul_unsupported_reason(self) -> str | None:
        if self.pseudo_inverse:
            return "computes no eigenvalues, which pseudo_inverse=True requires"
        degree = round(1 / self.exponent)
        if degree > _MAX_ROOT_DEGREE or not math.isclose(degree * self.exponent, 1):
            return (
                f"requires exponent = 1/n for an integer n from 1 to {_MAX_ROOT_DEGREE}, "
                f"but got exponent={self.exponent}"
            )
        return super()._get_matmul_unsupported_reason()


@dataclass(frozen=True, kw_only=True)
class KLShampooPreconditionerConfig(RootInvShampooPreconditionerConfig):
    """`KLShampoo`'s default. It has the fields of its base class, with other defaults for two."""

    damping: float = 1e-4
    factor_update: Literal["shampoo", "kl"] = "kl"


@dataclass(frozen=True, kw_only=True)
class EigendecomposedShampooPreconditionerConfig(PoweredPreconditionerConfig):
    """Shampoo that stores each factor's eigenpairs. See the base classes for the other fields.

    Attributes:
        factor_matrix_eigenvectors_dtype: The dtype of the stored eigenvectors. It can be float8.
        factor_matrix_eigenvalues_dtype: The dtype of the stored eigenvalues.
    """

    factor_matrix_eigenvectors_dtype: torch.dtype | None = None
    factor_matrix_eigenvalues_dtype: torch.dtype | None = None

    def _get_matmul_unsupported_reason(self) -> str | None:
        return "computes no eigenpairs"


@dataclass(frozen=True, kw_only=True)
class EigenvalueCorrectedShampooPreconditionerConfig(FactoredPreconditionerConfig):
    """SOAP: Adam in the eigenbasis of the factors. See the base classes for the other fields.

    Attributes:
        factor_matrix_eigenvectors_dtype: The dtype of the stored eigenvectors. It can be float8.
        corrected_eigenvalues_dtype: The dtype of Adam's stored second moment in the eigenbasis.
    """

    factor_matrix_eigenvectors_dtype: torch.dtype | None = None
    corrected_eigenvalues_dtype: torch.dtype | None = None


@dataclass(frozen=True, kw_only=True)
class MuonPreconditionerConfig(PreconditionerConfig):
    """Muon: the orthogonalized momentum, with no factors. See the base class for the other fields.

    Attributes:
        newton_schulz_steps: The number of Newton-Schulz iterations.
    """

    # Constants, not fields: torch.distributed.checkpoint cannot load a checkpoint that lacks a field.
    coefficients = (3.4445, -4.7750, 2.0315)  # Keller Jordan's quintic
    adjust_lr_fn = cast(str | None, None)

    newton_schulz_steps: int = 5

    def __post_init__(self) -> None:
        super().__post_init__()
        check_integer("newton_schulz_steps", self.newton_schulz_steps)


@dataclass(frozen=True, kw_only=True)
class TorchMuonConfig(MuonPreconditionerConfig):
    """Internal. `optim.Muon` derives it from a group's options, so it is never saved."""

    coefficients: tuple[float, float, float]
    adjust_lr_fn: str | None


CONFIG_TYPES: tuple[type[PreconditionerConfig], ...] = (
    RootInvShampooPreconditionerConfig,
    KLShampooPreconditionerConfig,
    EigendecomposedShampooPreconditionerConfig,
    EigenvalueCorrectedShampooPreconditionerConfig,
    MuonPreconditionerConfig,
)
