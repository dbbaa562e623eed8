"""Runs the passes without a C++ compile, and inspects their graphs."""

import torch
from torch import fx
from torch._functorch.aot_autograd import make_boxed_func
from torch._inductor import config
from torch._inductor.compile_fx import compile_fx
from torch._inductor.output_code import MockFXGraphCacheOutput
from torch._subclasses.fake_tensor import FakeTensorMode

from inductor_ext import Report, _compat, _registry
from inductor_ext._config import parse_options
from inductor_ext._fx.formatting import format_tensor
from inductor_ext._options import build_inductor_options


def _build_options(options, report):
    passes = _registry.get_passes()
    return build_inductor_options(parse_options(options, passes), passes, report)


class _InterpretedGraph(MockFXGraphCacheOutput):
    def __call__(self, inputs):
        return make_boxed_func(self.gm)(inputs)


class Recorder:
    """A backend that runs Inductor's joint passes, its partitioner and our passes, then interprets."""

    def __init__(self, **options):
        self.report = Report()
        self.graphs = []
        self._options = _build_options(options, self.report)

    def __call__(self, module, inputs):
        return compile_fx(module, inputs, inner_compile=self._interpret, config_patches=self._options)

    def _interpret(self, module, inputs, **kwargs):
        config.post_grad_custom_post_pass(module.graph)
        module.graph.eliminate_dead_code()
        module.recompile()
        self.graphs.append(module.graph)
        return _InterpretedGraph(module)

    def compile(self, function, **kwargs):
        return torch.compile(function, backend=self, fullgraph=True, **kwargs)

    def count(self, target):
        return sum(len(graph.find_nodes(op="call_function", target=target)) for graph in self.graphs)


def run_passes_on_fake_cuda(function, *inputs, **options):
    """Returns the joint graph of `function` after our passes, as it would be on a GPU, and their report.

    Autograd cannot run fake CUDA tensors without a GPU, so the graph is traced on the CPU and moved.
    """
    captured = []

    def capture_graph(graph):
        moved = fx.Graph()
        moved.output(moved.graph_copy(graph, {}))
        captured.append(fx.GraphModule(torch.nn.Module(), moved).graph)

    def backend(module, example_inputs):
        _compat.run_passes_only(module, example_inputs, {"joint_custom_post_pass": capture_graph})
        return lambda *args: [None] * len(module.graph.output_node().args[0])

    _compat.call_isolated(function, backend, False, inputs, {})
    (graph,) = captured
    with FakeTensorMode(), torch.no_grad():
        for node in graph.nodes:
            if node.op == "placeholder":
                like = node.meta["val"]
                node.meta["val"] = torch.empty_strided(
                    like.shape, like.stride(), dtype=like.dtype, device="cuda"
                )
            elif node.op == "call_function":
                if "device" in node.kwargs:
                    node.update_kwarg("device", torch.device("cuda", 0))
                args, kwargs = fx.map_arg((node.args, node.kwargs), lambda source: source.meta["val"])
                node.meta["val"] = node.target(*args, **kwargs)
    report = Report()
    hooks = _build_options(options, report)
    hooks["joint_custom_post_pass"](graph)
    hooks["post_grad_custom_post_pass"](graph)
    return graph, report


def format_graph(graph):
    """Lists the graph's calls, with names that do not depend on the version of torch."""
    names = {node: f"in{i}" for i, node in enumerate(graph.find_nodes(op="placeholder"))}
    lines = []
    for node in graph.nodes:
        if node.op == "call_function":
            names[node] = f"t{len(lines)}"
            operands = []
            fx.map_arg(node.args, operands.append)
            call = f"{node.target.__name__.partition('.')[0]}({', '.join(map(names.get, operands))})"
            lines.append(f"{names[node]}: {format_tensor(node.meta['val'])} = {call}")
    return "\n".join(lines)


def run_forward_backward(function, *inputs):
    """Returns the outputs, then the input gradients for fixed pseudo-random output gradients."""
    inputs = [tensor.detach().requires_grad_() for tensor in inputs]
    outputs = function(*inputs)
    outputs = [outputs] if isinstance(outputs, torch.Tensor) else list(outputs)
    gradients = torch.autograd.grad(outputs, inputs, [make_output_gradient(output) for output in outputs])
    return [*(output.detach() for output in outputs), *gradients]


def make_output_gradient(output):
    generator = torch.Generator().manual_seed(1)
    return torch.randint(-2, 3, output.shape, generator=generator).to(output.dtype)


def make_integer_tensor(*shape, dtype=torch.bfloat16):
    """Small matmuls of these values are exact in every float type, so results can be compared bit for bit."""
    return torch.randint(-2, 3, shape).to(dtype)


def solve_lower(a, b):
    return torch.linalg.solve_triangular(a, b, upper=False)
