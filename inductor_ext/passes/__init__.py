"""The built-in passes.

The `__init__.py` of each package holds its passes, which find candidates and report decisions. They call:

- `legality.py`, for whether a rewrite is correct and can be expressed;
- `heuristics.py`, for whether it is expected to be faster;
- `rewrite.py`, or a module for each rule, whose `rewrite*` functions edit the graph.

A check whose result is reported returns a reason or None: `get_unsupported_reason` in `legality.py` and
`get_skip_reason` in `heuristics.py`. A check that only selects among rules is a `can_*` or a `should_*`.
"""

from inductor_ext._registry import Pass, add_pass
from inductor_ext.passes import batch_solves, float8, float8_cast, pad_matmul, symmetric

# In the order in which they run. In the joint graph, forward and backward can share casts and padded copies.
_BUILTIN_PASSES = (
    # torch selects an attention kernel while it traces the joint graph.
    Pass("pad_attention", pad_matmul.pad_attention, stage="pre_grad", option="pad_matmul"),
    # Before the partitioner, which would save the copies of a matrix for backward.
    Pass("share_matrices", batch_solves.share_matrices, stage="joint", option="batch_solves"),
    # It lowers `symmetric_baddbmm` even if "symmetric_products" is off.
    Pass("symmetric", symmetric.rewrite_symmetric_matmuls, stage="joint", option=None),
    # It emits casts for `float8_cast` to lower, and misaligned float8 matmuls for `pad_matmul` to pad.
    Pass("float8", float8.convert_matmuls, stage="joint", option="float8"),
    Pass("float8_cast", float8_cast.lower_casts, stage="joint", option=None),
    Pass("pad_matmul", pad_matmul.pad_matmul, stage="joint", option="pad_matmul"),
    # After the partitioner, so that a merged call never combines forward and backward solves.
    Pass("batch_solves", batch_solves.batch_solves, stage="post_grad", option="batch_solves"),
)


def register_builtin_passes() -> None:
    for graph_pass in _BUILTIN_PASSES:
        add_pass(graph_pass)
