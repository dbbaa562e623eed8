"""Runs the passes of one stage from an Inductor hook, and computes their cache key."""

import hashlib
import logging
import pickle
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from torch import fx

from inductor_ext import _compat
from inductor_ext._config import PassConfig
from inductor_ext._fx.provenance import PACKAGE_DIRECTORY
from inductor_ext._fx.snapshots import snapshot_mutated_inputs
from inductor_ext._fx.validation import ChangeTracker
from inductor_ext._registry import Pass, Stage
from inductor_ext._report import Decision, Report, make_decision

_log = logging.getLogger(__name__)


def hash_sources(directory: Path) -> bytes:
    """Returns a digest of every Python file under `directory`."""
    return hashlib.sha256(b"\0".join(path.read_bytes() for path in sorted(directory.rglob("*.py")))).digest()


# Computed at import, since a file that is edited later is not the code that this process runs.
_SOURCE_DIGEST = hash_sources(PACKAGE_DIRECTORY)


class PassError(RuntimeError):
    """A pass raised an exception or left an invalid graph. The message names the pass."""


@dataclass(frozen=True)
class PassContext:
    """The second argument of a pass. It records decisions for `explain` and for `TORCH_LOGS`.

    Attributes:
        name: The name of the running pass.
        settings: The options of the compile, as attributes.
    """

    name: str
    settings: PassConfig
    _report: Report | None = None

    def rewrote(self, node: fx.Node, reason: str) -> None:
        """Records a rewrite.

        Args:
            node: The node that is about to be edited or erased. Call this method first.
            reason: A description of the rewrite.
        """
        self._record_decision(node, True, reason)

    def declined(self, node: fx.Node, reason: str) -> None:
        """Records that a candidate is left unchanged.

        Args:
            node: The candidate.
            reason: Why it is not rewritten.
        """
        self._record_decision(node, False, reason)

    def _record_decision(self, node: fx.Node, applied: bool, reason: str) -> None:
        level = logging.INFO if applied else logging.DEBUG
        if self._report is not None or _log.isEnabledFor(level):
            decision = make_decision(node, self.name, applied, reason)
            _log.log(level, "%s: %s", self.name, decision)
            if self._report is not None:
                self._report.decisions.append(decision)


@dataclass(frozen=True)
class PassManager:
    """An Inductor custom pass that runs the registered passes of one stage.

    It compares by value, since Dynamo would otherwise recompile for equal options.

    Attributes:
        stage: The stage whose passes it runs.
        passes: The enabled passes of all stages, so that the cache key of each hook covers all of them.
        settings: The options of the compile.
        chained: The custom passes that the user had set for the same hook. They run first.
        report: Collects the decisions, if given.
    """

    stage: Stage
    passes: tuple[Pass, ...]
    settings: PassConfig
    chained: tuple[Callable[..., Any], ...]
    report: Report | None = field(default=None, compare=False, repr=False)

    def __call__(self, graph: fx.Graph, is_inference: bool | None = None) -> None:
        for custom_pass in self.chained:
            _compat.run_custom_pass(custom_pass, graph, is_inference)
        if self.chained:
            # Inductor allows its custom passes to leave nodes out of order.
            _compat.sort_topologically(graph)
        for graph_pass in self.passes:
            if graph_pass.stage == self.stage:
                self._run_pass(graph_pass, graph)
        if self.stage == "joint":
            snapshot_mutated_inputs(graph)

    def uuid(self) -> str | None:
        """Returns the cache key for Inductor, or None, which disables its caches, if any part has no key."""
        keys = [
            self.settings.get_cache_key(),
            *(graph_pass.cache_key for graph_pass in self.passes),
            *map(_compat.get_custom_pass_key, self.chained),
        ]
        if any(key is None for key in keys):
            return None
        order = repr([(graph_pass.name, graph_pass.stage) for graph_pass in self.passes])
        parts = (pickle.dumps(part) for part in (order, *keys))
        return hashlib.sha256(b"".join([_SOURCE_DIGEST, *parts])).hexdigest()

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        # Inductor copies its config. A copy would not share the report, or the state of a user's pass.
        return self

    def _run_pass(self, graph_pass: Pass, graph: fx.Graph) -> None:
        context = PassContext(graph_pass.name, self.settings, self.report)
        changes = None if graph_pass.builtin else ChangeTracker(graph)
        decision_count = len(self.report.decisions) if self.report else 0
        label = f"pass {graph_pass.name!r} ({self.stage})"
        try:
            result = graph_pass.function(graph, *([context] if graph_pass.takes_context else []))
        except Exception as error:
            raise PassError(f"{label} raised {type(error).__name__}: {error}") from error
        if isinstance(result, fx.Graph) and result is not graph:
            raise PassError(f"{label} returned a new graph, but a pass must edit its argument in place")
        try:
            graph.lint()
            if changes and self.stage != "pre_grad":
                changes.validate_aten_graph()
        except Exception as error:
            raise PassError(f"{label} left an invalid graph: {error}") from error
        if self.report:
            self.report.graphs[graph_pass.name] += 1
            if changes and len(self.report.decisions) == decision_count:
                self.report.decisions += _summarize_changes(graph_pass.name, changes)


def _summarize_changes(pass_name: str, changes: ChangeTracker) -> list[Decision]:
    """Returns one decision for a pass that changed the graph but reported nothing."""
    changed, removed_count = changes.find_changed_nodes(), changes.count_removed_nodes()
    reason = f"{len(changed)} nodes added or edited, {removed_count} removed"
    if changed and changed[0].op != "output":
        return [make_decision(changed[0], pass_name, True, reason)]
    return [Decision(pass_name, True, "the graph", reason)] if changed or removed_count else []
