"""Evaluates the scenarios in its arguments, and prints for each whether it hit the on-disk cache."""

import json
import sys
from importlib import metadata

import torch
from torch._dynamo.utils import counters

A, B = torch.tensor([[[1.0, 2], [3, 4]], [[0, 1], [5, 7]]]).bfloat16().unbind()


def mm(a, b):
    return a @ b


def get_cache_outcome(compiled, expected):
    torch.compiler.reset()
    counters.clear()
    assert torch.equal(compiled(A, B), expected)
    hit = counters["aot_autograd"]["autograd_cache_hit"] or counters["inductor"]["fxgraph_cache_hit"]
    return "hit" if hit else "compiled"


def run_backend(expected=A @ B, **options):
    return get_cache_outcome(torch.compile(mm, backend="inductor_ext", options=options), expected)


def run_user_pass(swap, cache_key):
    import inductor_ext

    @inductor_ext.register_pass("maybe_swap", cache_key=cache_key)
    def maybe_swap(graph):
        for node in graph.find_nodes(op="call_function", target=torch.ops.aten.mm.default):
            node.args = node.args[::-1] if swap else node.args

    outcome = run_backend(B @ A if swap else A @ B)
    inductor_ext.unregister_pass("maybe_swap")
    return outcome


def run_step():
    import inductor_ext

    compiled = inductor_ext.compile_step(mm, dynamic=True)
    outcome = get_cache_outcome(compiled, A @ B)
    # A hit in Inductor's cache alone would still trace twice, and double a warm start.
    assert not counters["aot_autograd"]["autograd_cache_bypass"]
    assert len(compiled.explain().declined) == len(inductor_ext.explain(mm)(A, B).declined) == 1
    return outcome


def import_uninstalled():
    entry_points = metadata.entry_points
    metadata.entry_points = lambda **query: metadata.EntryPoints(
        point for point in entry_points(**query) if point.name != "inductor_ext"
    )
    import inductor_ext

    return inductor_ext.__file__


if __name__ == "__main__":
    print(json.dumps([eval(scenario) for scenario in sys.argv[1:]]))
