"""The record of what the passes rewrote and declined, and its printed form."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import fx

from inductor_ext._fx.formatting import format_tensor
from inductor_ext._fx.provenance import get_source_location, is_backward


@dataclass(frozen=True)
class Decision:
    """One rewrite, or one candidate that a pass declined.

    Attributes:
        pass_name: The pass that made the decision.
        applied: True for a rewrite, and False for a declined candidate.
        subject: The operator, with the dtypes and shapes of its inputs.
        reason: What the pass did, or why it declined.
        source: `path:line` of the user's code, or "" if that is unknown.
        backward: Whether the operator is part of the backward computation.
    """

    pass_name: str
    applied: bool
    subject: str
    reason: str
    source: str = ""
    backward: bool = False

    def __str__(self) -> str:
        action = "rewrote " if self.applied else "declined"
        direction = " in backward" if self.backward else ""
        location = f" at {Path(self.source).name}" if self.source else ""
        return f"{action} {self.subject}{direction}{location}: {self.reason}"


@dataclass(repr=False)
class Report:
    """The decisions of every pass that ran. Print it, or read `rewrites` and `declined`.

    Attributes:
        decisions: All decisions, in the order in which they were made.
        graphs: The number of graphs that each pass ran on, by the name of the pass.
    """

    decisions: list[Decision] = field(default_factory=list)
    graphs: Counter[str] = field(default_factory=Counter)

    @property
    def rewrites(self) -> list[Decision]:
        """The decisions that changed a graph."""
        return [decision for decision in self.decisions if decision.applied]

    @property
    def declined(self) -> list[Decision]:
        """The decisions that left a candidate unchanged."""
        return [decision for decision in self.decisions if not decision.applied]

    def __repr__(self) -> str:
        return "\n".join(line for name in self.graphs for line in self._format_pass(name)) or "No pass ran."

    def _format_pass(self, name: str) -> list[str]:
        rewrites = [decision for decision in self.rewrites if decision.pass_name == name]
        declined = [decision for decision in self.declined if decision.pass_name == name]
        if not rewrites and not declined:
            return [f"{name}: nothing to do"]
        counts = Counter(rewrites + declined)
        return [
            f"{name}: {len(rewrites)} rewritten, {len(declined)} declined",
            *(f"  {line}" + (f" ({count} times)" if count > 1 else "") for line, count in counts.items()),
        ]


def make_decision(node: fx.Node, pass_name: str, applied: bool, reason: str) -> Decision:
    operands: list[fx.Node] = []
    fx.map_arg((node.args, node.kwargs), operands.append)
    values = (operand.meta.get("val", operand.meta.get("example_value")) for operand in operands)
    tensors = ", ".join(format_tensor(value) for value in values if isinstance(value, torch.Tensor))
    operator = getattr(node.target, "__name__", str(node.target)).partition(".")[0]
    subject = f"{operator}({tensors})"
    return Decision(pass_name, applied, subject, reason, get_source_location(node), is_backward(node))
