"""Compiled KL-Shampoo, Shampoo, SOAP, Muon and AdamW."""

from optim._execution.status import NumericalWarning
from optim.adamw import AdamW
from optim.configs import (
    EigendecomposedShampooPreconditionerConfig,
    EigenvalueCorrectedShampooPreconditionerConfig,
    KLShampooPreconditionerConfig,
    MuonPreconditionerConfig,
    RootInvShampooPreconditionerConfig,
)
from optim.grouping import parameter_groups
from optim.kl_shampoo import KLShampoo
from optim.muon import Muon
from optim.shampoo import Shampoo
from optim.soap import SOAP

__all__ = [
    "SOAP",
    "AdamW",
    "EigendecomposedShampooPreconditionerConfig",
    "EigenvalueCorrectedShampooPreconditionerConfig",
    "KLShampoo",
    "KLShampooPreconditionerConfig",
    "Muon",
    "MuonPreconditionerConfig",
    "NumericalWarning",
    "RootInvShampooPreconditionerConfig",
    "Shampoo",
    "parameter_groups",
]
