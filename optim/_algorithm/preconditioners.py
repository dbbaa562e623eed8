"""One class per config: the state that it adds, how it recomputes that state, and how it applies it.

The methods are pure functions of batches of blocks.
"""

import math
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from inductor_ext import to_float8
from optim import configs
from optim._algorithm.matrix_functions import (
    compute_cholesky_qr,
    compute_inverse_root,
    get_diagonal,
    identity_like,
    orthogonalize,
)
from optim._algorithm.precision import Precision
from optim._algorithm.scaled_tensor import (
    MATRIX_DIMS,
    MAX_MAGNITUDE,
    ScaledTensor,
    cast_per_block,
    compute_amax,
    compute_bias_correction,
    compute_frobenius_norm,
    divide_by_rms,
    normalize_blocks,
    update_rms,
)
from optim._algorithm.state import (
    Hyperparameters,
    ShampooState,
    Side,
    SideState,
    StateSpec,
    TensorSpec,
    get_scaled_spec,
)

# The typical root mean square of Adam's update (Liu et al., arXiv:2502.16982).
ADAM_UPDATE_RMS = 0.2
# For beta1 <= beta2, Adam's quotient is at most the root of the number of samples in its second moment.
# SOAP clips its quotient at this multiple of that bound.
_SOAP_CLIP_MARGIN = 2
# The rounding error of a dominant row, in eps. With 1, no rank-one factor of size 2 to 512 failed its check.
_DOMINANT_ROW_ERROR = 1.5
# The range of the distance from 1 at which an inverse root may leave the whitened factor's eigenvalues.
_MIN_TOLERANCE = 1e-10
_MAX_TOLERANCE = 0.25
# The damping, in eps, that matmuls of one triangle require. Full matmuls require about a quarter of it.
_MIN_TRIANGLE_DAMPING = 1.0


class DampedFactor(NamedTuple):
    """Represents `(matrix + shift I) * scale`. The eigenvalues of the sum are at most 1."""

    matrix: Tensor
    shift: Tensor
    scale: Tensor

    def add_shift(self) -> Tensor:
        return self.matrix + identity_like(self.matrix) * self.shift.to(self.matrix.dtype)


def _store_matrix(state: SideState, matrix: Tensor) -> SideState:
    if state.float8_scale is None:
        return state._replace(matrix=matrix.to(state.matrix.dtype))
    data, float8_scale = to_float8(matrix.float(), state.matrix.dtype, dim=MATRIX_DIMS)
    return state._replace(matrix=data, float8_scale=float8_scale)


def _load_matrix(state: SideState, dtype: torch.dtype) -> Tensor:
    return (state.matrix if state.float8_scale is None else state.matrix.float() / state.float8_scale).to(
        dtype
    )


def _rotate_into(side: Side, basis: Tensor, blocks: Tensor) -> Tensor:
    blocks = blocks.to(basis.dtype)
    return basis.mT @ blocks if side == "left" else blocks @ basis


def _rotate_out_of(side: Side, basis: Tensor, blocks: Tensor) -> Tensor:
    blocks = blocks.to(basis.dtype)
    return basis @ blocks if side == "left" else blocks @ basis.mT


@dataclass(frozen=True)
class Preconditioner:
    """The base class applies a negative power of each side's factor: `D = PL M PR`."""

    config: Any
    precision: Precision
    sides: tuple[Side, ...]

    method_name: ClassVar[str] = "Shampoo"
    # The checkpoint key of `SideState.matrix`, after the side's prefix.
    matrix_key: ClassVar[str] = "eigenvectors"
    # Whether the search direction is meaningful before the first refresh.
    is_usable_before_refresh: ClassVar[bool] = False

    @property
    def can_capture_refresh(self) -> bool:
        """Whether a CUDA graph can hold the refresh. Factorizations may synchronize with the host."""
        return False

    @property
    def uses_kl_factors(self) -> bool:
        return getattr(self.config, "factor_update", None) == "kl"

    def get_block_spec(self, shape: tuple[int, int]) -> StateSpec:
        return {}

    def get_side_spec(self, size: int) -> StateSpec:
        """The state of one side, apart from its factor and its counters."""
        return self._get_matrix_spec(size, self.config.factor_matrix_eigenvectors_dtype)

    def recompute_side(self, state: SideState, factor: DampedFactor) -> tuple[SideState, Tensor]:
        """Returns a side's new state, and for which blocks it is valid."""
        raise NotImplementedError

    def apply_side(self, side: Side, state: SideState, blocks: ScaledTensor) -> ScaledTensor:
        raise NotImplementedError

    def compute_search_direction(
        self, state: ShampooState, hyper: Hyperparameters, gradient: ScaledTensor, momentum: ScaledTensor
    ) -> tuple[ScaledTensor, ScaledTensor | None]:
        """Returns the direction and the new `state.eigenbasis_rms`."""
        for side in self.sides:
            momentum = self.apply_side(side, state.sides[side], momentum)
        return momentum, None

    def _get_matrix_spec(self, size: int, dtype: torch.dtype) -> StateSpec:
        spec = {self.matrix_key: TensorSpec((size, size), dtype, "identity")}
        if dtype in configs.FLOAT8:
            spec[f"{self.matrix_key}_float8_scale"] = TensorSpec((1, 1), torch.float32, "ones")
        return spec

    def _compute_eigenpairs(self, factor: DampedFactor) -> tuple[Tensor, Tensor]:
        """Returns the damped eigenvalues as a row, 0 where a pseudo-inverse drops them, and eigenvectors."""
        # float32 eigh fails to converge on some low-rank factors.
        eigenvalues, eigenvectors = torch.linalg.eigh(factor.matrix.double())
        eigenvalues = eigenvalues.unsqueeze(-2).clamp(min=0)
        damped = eigenvalues + factor.shift
        if getattr(self.config, "pseudo_inverse", False):
            # A bound on the rounding errors in the factor, whatever the dtype of eigh itself.
            noise = self.precision.rounding_error * (2 if self.precision.rounding_error > 1e-4 else 32)
            is_kept = eigenvalues > noise * compute_frobenius_norm(eigenvalues)
            return torch.where(is_kept, damped, 0.0), eigenvectors
        return damped.clamp(min=torch.finfo(torch.float64).tiny), eigenvectors

    def _compute_negative_power(self, eigenvalues: Tensor) -> ScaledTensor:
        """The result's data is at most 1."""
        smallest = torch.where(eigenvalues > 0, eigenvalues, torch.inf).amin(-1, keepdim=True)
        powers = torch.where(eigenvalues > 0, (smallest / eigenvalues) ** self.config.exponent, 0.0)
        return ScaledTensor(powers, smallest.double() ** -self.config.exponent)


class InverseRootPreconditioner(Preconditioner):
    """Shampoo (Gupta, Koren and Singer, ICML 2018) with stored `P = (L + shift I)^(-exponent)`."""

    matrix_key = "root"

    @property
    def can_capture_refresh(self) -> bool:
        return self.config.uses_matmul_solver

    def get_side_spec(self, size: int) -> StateSpec:
        spec = self._get_matrix_spec(size, self.config.inv_factor_matrix_dtype)
        return spec | get_scaled_spec("root", spec["root"])

    def recompute_side(self, state: SideState, factor: DampedFactor) -> tuple[SideState, Tensor]:
        solve = self._solve_by_matmuls if self.config.uses_matmul_solver else self._solve_by_eigh
        root, is_valid = solve(factor)
        scale = root.scale * factor.scale**-self.config.exponent
        return _store_matrix(state, root.data)._replace(root_scale=scale), is_valid & scale.isfinite()

    def apply_side(self, side: Side, state: SideState, blocks: ScaledTensor) -> ScaledTensor:
        assert state.root_scale is not None
        root = _load_matrix(state, self.precision.apply)
        return ScaledTensor(_rotate_out_of(side, root, blocks.data), blocks.scale * state.root_scale)

    def _solve_by_matmuls(self, factor: DampedFactor) -> tuple[ScaledTensor, Tensor]:
        precision, exponent = self.precision, self.config.exponent
        # Rounding errors cancel over many rows, but not where a few rows dominate. Those rows get a shift
        # that covers their error, which keeps the matrix positive definite.
        row_error = _DOMINANT_ROW_ERROR * precision.rounding_error
        diagonal = get_diagonal(factor.matrix).clamp(min=0)
        shifts = torch.maximum(factor.shift, row_error * (diagonal * (1 - factor.shift)).sqrt())
        matrices = factor._replace(shift=shifts).add_shift() / (1 + row_error)
        lower_bound = precision.damping / (1 + precision.damping) / (1 + row_error)

        # The iteration stops where it would gain less accuracy than storing the root loses.
        storage_error = (
            torch.finfo(self.config.inv_factor_matrix_dtype).eps * lower_bound**-exponent / exponent
        )
        solve_error = max(2 * torch.finfo(precision.solve).eps, _MIN_TOLERANCE)
        tolerance = max(solve_error, min(storage_error, _MAX_TOLERANCE))
        use_triangle = precision.damping >= _MIN_TRIANGLE_DAMPING * torch.finfo(precision.solve).eps
        root, residual = compute_inverse_root(
            matrices, round(1 / exponent), lower_bound, tolerance, precision.solve, use_triangle
        )

        # Every eigenvalue may be off by half the tolerance, and a few by what rounding took from the damping.
        eigenvalue_error = tolerance / (2 - tolerance) + 2 * solve_error
        outlier_error = min(0.75, 0.01 + precision.rounding_error / precision.damping)
        is_valid = residual < compute_frobenius_norm(identity_like(root)) * eigenvalue_error + outlier_error
        bound = 2.0 ** math.ceil(1 - exponent * math.log2(lower_bound))
        scale = torch.full_like(residual, bound * (1 + row_error) ** -exponent)
        return ScaledTensor(root / bound, scale), is_valid

    def _solve_by_eigh(self, factor: DampedFactor) -> tuple[ScaledTensor, Tensor]:
        eigenvalues, eigenvectors = self._compute_eigenpairs(factor)
        powers = self._compute_negative_power(eigenvalues)
        root = (eigenvectors * powers.data) @ eigenvectors.mT
        return ScaledTensor(root, powers.scale), compute_amax(root).isfinite()


class EigenpairPreconditioner(Preconditioner):
    """Shampoo with stored eigenpairs: `P = Q diag(eigenvalues)^(-exponent) Q'`."""

    def get_side_spec(self, size: int) -> StateSpec:
        eigenvalues = TensorSpec((1, size), self.config.factor_matrix_eigenvalues_dtype, "ones")
        return super().get_side_spec(size) | get_scaled_spec("eigenvalues", eigenvalues)

    def recompute_side(self, state: SideState, factor: DampedFactor) -> tuple[SideState, Tensor]:
        eigenvalues, eigenvectors = self._compute_eigenpairs(factor)
        dtype = self.config.factor_matrix_eigenvalues_dtype
        data = torch.where(
            eigenvalues > 0, (eigenvalues * MAX_MAGNITUDE).clamp(min=torch.finfo(dtype).tiny), 0.0
        )
        state = state._replace(eigenvalues=ScaledTensor(data.to(dtype), factor.scale / MAX_MAGNITUDE))
        return _store_matrix(state, eigenvectors), compute_amax(eigenvectors).isfinite()

    def apply_side(self, side: Side, state: SideState, blocks: ScaledTensor) -> ScaledTensor:
        assert state.eigenvalues
        basis = _load_matrix(state, self.precision.apply)
        powers = self._compute_negative_power(state.eigenvalues.data.to(self.precision.elementwise))
        rotated = _rotate_into(side, basis, blocks.data) * (powers.data.mT if side == "left" else powers.data)
        scale = blocks.scale * powers.scale * state.eigenvalues.scale**-self.config.exponent
        return ScaledTensor(_rotate_out_of(side, basis, rotated), scale)


class SoapPreconditioner(Preconditioner):
    """SOAP (Vyas et al., arXiv:2409.11321): Adam in the eigenbasis of the factors.

    S = b2 S + (1 - b2) (QL' G QR)^2
    D = QL clip((QL' M QR) / (sqrt(S) + eps)) QR'
    """

    method_name = "SOAP"
    is_usable_before_refresh = True

    def get_block_spec(self, shape: tuple[int, int]) -> StateSpec:
        return get_scaled_spec(
            "corrected_eigenvalues", TensorSpec(shape, self.config.corrected_eigenvalues_dtype)
        )

    def recompute_side(self, state: SideState, factor: DampedFactor) -> tuple[SideState, Tensor]:
        if self.config.uses_matmul_solver:  # one power iteration
            basis = _load_matrix(state, self.precision.elementwise)
            iterate = factor.add_shift().to(self.precision.solve) @ basis.to(self.precision.solve)
            # QR keeps the direction of the first columns, so they must have the largest eigenvalues.
            order = (basis * iterate).sum(-2, keepdim=True).argsort(dim=-1, descending=True, stable=True)
            basis, is_valid = compute_cholesky_qr(iterate.gather(-1, order.expand_as(iterate)))
        else:
            _, basis = self._compute_eigenpairs(factor)
            is_valid = compute_amax(basis).isfinite()
        return _store_matrix(state, basis), is_valid

    def rotate_rms(self, side: Side, rms: Tensor, old_state: SideState, new_state: SideState) -> Tensor:
        """Moves `sqrt(S)` to a new basis.

        The second moment along a new eigenvector is the mean of those along the old ones, weighted by the
        squared cosines. Rounded bases are not orthonormal, so the weights are normalized.
        """
        dtype = self.precision.elementwise
        weights = (_load_matrix(old_state, dtype).mT @ _load_matrix(new_state, dtype)).square()
        weights = weights / weights.sum(-2, keepdim=True)
        return _rotate_into(side, weights, rms.to(dtype).square()).sqrt().to(rms.dtype)

    def compute_search_direction(
        self, state: ShampooState, hyper: Hyperparameters, gradient: ScaledTensor, momentum: ScaledTensor
    ) -> tuple[ScaledTensor, ScaledTensor | None]:
        assert state.eigenbasis_rms
        dtype = self.precision.elementwise
        bases = {side: _load_matrix(state.sides[side], self.precision.apply) for side in self.sides}

        def rotate(rotate_side: Any, blocks: ScaledTensor) -> ScaledTensor:
            data = blocks.data
            for side, basis in bases.items():
                data = rotate_side(side, basis, data)
            return ScaledTensor(data.to(dtype), blocks.scale)

        data, scale = rotate(_rotate_into, gradient)
        sample = normalize_blocks(data, compute_amax(data)).multiply(scale)
        rms = update_rms(state.eigenbasis_rms.cast(dtype), sample, hyper.beta2)
        bias_correction = compute_bias_correction(hyper.beta2, state.step)
        data, scale = divide_by_rms(
            rotate(_rotate_into, momentum), rms.multiply(bias_correction.rsqrt()), hyper.eps
        )
        # In a factor's null space, both operands are rounding errors, whose quotient has no bound.
        sample_count = bias_correction / torch.where(hyper.beta2 == 1, 1.0, 1 - hyper.beta2)
        (limit,) = cast_per_block(dtype, _SOAP_CLIP_MARGIN * sample_count.sqrt() / scale)
        return rotate(_rotate_out_of, ScaledTensor(data.clamp(-limit, limit), scale)), rms


@dataclass(frozen=True)
class MuonPreconditioner(Preconditioner):
    """Muon (Jordan et al., 2024): `orthogonalize(M / max(|M|, eps))`, times a factor of the block's shape."""

    is_tall: bool
    nesterov: bool

    method_name = "Muon"

    def compute_search_direction(
        self, state: ShampooState, hyper: Hyperparameters, gradient: ScaledTensor, momentum: ScaledTensor
    ) -> tuple[ScaledTensor, ScaledTensor | None]:
        blocks = momentum.data.to(self.precision.elementwise)
        # As in torch, `eps` applies to the momentum without its bias correction.
        scale = momentum.scale * compute_bias_correction(hyper.beta1, state.step + self.nesterov)
        norm = compute_frobenius_norm(blocks)
        (gain,) = cast_per_block(
            blocks.dtype, torch.where(norm > 0, 1 / torch.maximum(norm, hyper.eps / scale), 0.0)
        )
        normalized = (blocks * gain).to(self.precision.apply)
        iterations = self.config.newton_schulz_steps, self.config.coefficients
        if self.is_tall:
            direction = orthogonalize(normalized.mT, *iterations).mT
        else:
            direction = orthogonalize(normalized, *iterations)
        row_count, column_count = (torch.full_like(norm, size) for size in blocks.shape[-2:])
        return ScaledTensor(direction, self._compute_lr_factor(row_count, column_count)), None

    def _compute_lr_factor(self, row_count: Tensor, column_count: Tensor) -> Tensor:
        match self.config.adjust_lr_fn:
            case "match_rms_adamw":
                return ADAM_UPDATE_RMS * torch.maximum(row_count, column_count).sqrt()
            case "spectral_unclamped":
                return (row_count / column_count).sqrt()
            case _:
                return (row_count / column_count).clamp(min=1).sqrt()


_PRECONDITIONER_TYPES = {
    configs.RootInvShampooPreconditionerConfig: InverseRootPreconditioner,
    configs.KLShampooPreconditionerConfig: InverseRootPreconditioner,
    configs.EigendecomposedShampooPreconditionerConfig: EigenpairPreconditioner,
    configs.EigenvalueCorrectedShampooPreconditionerConfig: SoapPreconditioner,
}


def create_preconditioner(
    config: Any, precision: Precision, shape: tuple[int, int], nesterov: bool
) -> Preconditioner:
    is_tall = shape[0] > shape[1]
    if isinstance(config, configs.MuonPreconditionerConfig):
        return MuonPreconditioner(config, precision, (), is_tall, nesterov)
    choice = config.sides
    if choice == "auto":
        choice = "both" if max(shape) <= configs.MAX_ASPECT_RATIO * min(shape) else "smaller"
    sides: Any = {"both": ("left", "right"), "smaller": ("right",) if is_tall else ("left",)}
    return _PRECONDITIONER_TYPES[type(config)](config, precision, sides.get(choice, (choice,)))
