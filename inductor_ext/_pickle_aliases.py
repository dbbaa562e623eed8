"""Lets `pickle` find classes and functions under the paths that version 0.1.0 wrote.

`torch.save(torch.compile(module, backend="inductor_ext"))`, for example, stores the path of each pass.
Pickles also store attribute names, so those of the classes below are part of the format.
"""

import sys
from types import ModuleType

from inductor_ext import _config, _options, _pass_manager, _registry, _report, passes
from inductor_ext._fx import matmul
from inductor_ext._ops import float8, symmetric
from inductor_ext._step import compiled_step


def install_aliases() -> None:
    aliases = {
        "_products": _get_members(matmul, "Product"),
        "cast": _get_members(float8, "to_float8"),
        "options": _get_members(_options, "options"),
        "pipeline": _get_members(_pass_manager, "PassContext", "PassError", Pipeline="PassManager"),
        "registry": _get_members(_registry, "Pass", "register_pass", "unregister_pass"),
        "report": _get_members(_report, "Decision", "Report"),
        "settings": _get_members(_config, Settings="PassConfig"),
        "step": _get_members(compiled_step, "CompiledStep", "CompilerNotFoundError", "compile_step"),
        "symmetric": _get_members(symmetric, "accumulate_gram_", "symmetric_baddbmm"),
        "passes.float8": _get_members(passes.float8, float8="convert_matmuls"),
        "passes.float8_cast": _get_members(passes.float8_cast, float8_cast="lower_casts"),
        "passes.pad_matmul.attention": _get_members(passes.pad_matmul, "pad_attention"),
        "passes.symmetric": _get_members(passes.symmetric, symmetric="rewrite_symmetric_matmuls"),
    }
    for name, members in aliases.items():
        path = f"inductor_ext.{name}"
        vars(sys.modules.setdefault(path, ModuleType(path))).update(members)


def _get_members(module: ModuleType, *names: str, **renamed: str) -> dict[str, object]:
    """Returns members of `module` by their old names. `renamed` maps an old name to the current one."""
    return {old: getattr(module, new) for old, new in (*zip(names, names, strict=True), *renamed.items())}
