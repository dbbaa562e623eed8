"""A `torch.compile` backend: Inductor plus passes for padding, triangular solves and float8."""

from inductor_ext import _pickle_aliases, backend, passes
from inductor_ext._explain import explain
from inductor_ext._fx.matmul import Product
from inductor_ext._ops.float8 import to_float8
from inductor_ext._ops.symmetric import accumulate_gram_, symmetric_baddbmm
from inductor_ext._options import options
from inductor_ext._pass_manager import PassContext, PassError
from inductor_ext._registry import register_pass, unregister_pass
from inductor_ext._report import Decision, Report
from inductor_ext._step.compiled_step import CompiledStep, CompilerNotFoundError, compile_step

__all__ = [
    "CompiledStep",
    "CompilerNotFoundError",
    "Decision",
    "PassContext",
    "PassError",
    "Product",
    "Report",
    "accumulate_gram_",
    "compile_step",
    "explain",
    "options",
    "register_pass",
    "symmetric_baddbmm",
    "to_float8",
    "unregister_pass",
]

passes.register_builtin_passes()
backend.install_backend()
_pickle_aliases.install_aliases()
