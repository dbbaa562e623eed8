"""Keys of a parameter group that look like options of Shampoo or Muon, but would have no effect."""

import dataclasses
from typing import Any

from optim.configs import CONFIG_TYPES

_ADVICE_BY_KEY = {
    **{
        field.name: f"Use preconditioner_config={config_type.__name__}({field.name}=...)."
        for config_type in reversed(CONFIG_TYPES)
        for field in dataclasses.fields(config_type)
    },
    "fused": "Pass it to the optimizer's constructor.",
    "process_group": "Pass it to the optimizer's constructor.",
    # The options of Meta's DistributedShampoo.
    "epsilon": "Use 'eps'.",
    "grafting_config": "Use 'grafting'.",
    "weight_decay_type": "Use 'decoupled_weight_decay'.",
    "use_decoupled_weight_decay": "Use 'decoupled_weight_decay'.",
    "use_nesterov": "Use 'nesterov'.",
    "beta3": "Use 'betas'. 'nesterov' corresponds to beta3 = betas[0] ** 2.",
    "shampoo_pt2_compile_config": "Use 'compile'.",
    "distributed_config": "Pass process_group to the optimizer's constructor.",
    "use_bias_correction": "Remove it: bias correction is always applied.",
    **dict.fromkeys(
        (
            "iterate_averaging_config",
            "use_pin_memory",
            "use_eager_init_step",
            "shampoo_runtime_config",
            "concurrency_config",
        ),
        "Remove it: this option of Meta's DistributedShampoo has no equivalent.",
    ),
}
_MUON_ADVICE_BY_KEY = {
    **dict.fromkeys(
        (
            *_ADVICE_BY_KEY,
            "preconditioner_config",
            "precondition_frequency",
            "start_preconditioning_step",
            "grafting",
            "decoupled_weight_decay",
            "maximize",
        ),
        "Muon has no such option.",
    ),
    "newton_schulz_steps": "Use 'ns_steps'.",
    **{key: _ADVICE_BY_KEY[key] for key in ("fused", "process_group", "epsilon", "use_nesterov")},
}


def check_misplaced_options(options: dict[str, Any], advice_by_key: dict[str, str] = _ADVICE_BY_KEY) -> None:
    for key in sorted(options.keys() & advice_by_key.keys()):
        raise ValueError(f"{key!r} is not an option of a parameter group. {advice_by_key[key]}")


def check_misplaced_muon_options(options: dict[str, Any]) -> None:
    check_misplaced_options(options, _MUON_ADVICE_BY_KEY)
    if options["precondition"] and "betas" in options:
        raise ValueError(
            "'betas' is an option only of Muon's groups with precondition=False. Use 'momentum'."
        )


def remove_misplaced_options(options: dict[str, Any]) -> None:
    """For checkpoints and pickles of format version 1, which may hold such keys."""
    for key in options.keys() & _ADVICE_BY_KEY.keys():
        del options[key]
