import pytest
import torch
from expecttest import assert_expected_inline
from torch._dynamo.exc import BackendCompilerFailed
from torch._inductor import config, custom_graph_pass
from torch.testing import assert_close

import inductor_ext
from inductor_ext import PassError, register_pass, unregister_pass

aten = torch.ops.aten
A, B = torch.tensor([[[1.0, 2], [3, 4]], [[0, 1], [5, 7]]]).unbind()


# Matmuls are library calls, so these graphs cost no C++ compile.
def mm(a, b):
    return a @ b


def swap_operands(graph):
    for node in graph.find_nodes(op="call_function", target=aten.mm.default):
        node.args = node.args[::-1]


def compile_with_backend(function=mm, **kwargs):
    return torch.compile(function, backend="inductor_ext", **kwargs)


def test_user_pass_runs_on_forward_backward_and_steps():
    register_pass("swap")(swap_operands)
    a = A.clone().requires_grad_()
    output = compile_with_backend()(a, B)
    output.backward(A)
    assert_close(output, B @ A)
    assert_close(a.grad, B.T @ A)
    assert_close(inductor_ext.compile_step(mm)(A, B), B @ A)


def test_registry_change_applies_to_next_compile():
    before, step = compile_with_backend(), inductor_ext.compile_step(mm)
    assert_close([before(A, B), step(A, B)], [A @ B] * 2)
    register_pass("swap")(swap_operands)
    assert_close([compile_with_backend()(A, B), step(A, B)], [B @ A] * 2)
    assert_close([before(A, B), compile_with_backend(options={"swap": False})(A, B)], [A @ B] * 2)
    unregister_pass("swap")
    assert "inductor_ext" in torch.compiler.list_backends()
    assert_close([compile_with_backend()(A, B), step(A, B)], [A @ B] * 2)


def test_stock_backend_runs_passes_only_with_our_options():
    register_pass("swap")(swap_operands)
    assert_close(compile_with_backend()(A, B), B @ A)
    assert_close(torch.compile(mm)(A, B), A @ B)
    assert_close(torch.compile(mm, options=inductor_ext.options())(A, B), B @ A)
    with config.patch(inductor_ext.options()):
        assert_close(compile_with_backend(options={"batch_solves": False})(A, B), B @ A)


def test_equal_options_do_not_recompile():
    graphs = []
    register_pass("count")(graphs.append)
    for _ in range(2):
        compile_with_backend(options={"pad_matmul": "always"})(A, B)
        torch.compile(mm, options=inductor_ext.options(pad_matmul="always"))(A, B)
    assert len(graphs) == 2


@pytest.mark.parametrize(
    "arguments",
    [{"mode": "reduce-overhead"}, {"options": {"mode": "reduce-overhead", "batch_solves": False}}],
)
def test_mode_reaches_the_lazily_compiled_backward(arguments):
    seen = []
    register_pass("read_config")(lambda graph: seen.append(config.triton.cudagraphs))
    compile_with_backend(**arguments)(A.clone().requires_grad_(), B).backward(A)
    assert seen == [True, True]


def test_name_is_accepted():
    if torch.__version__ < "2.16":
        pytest.skip("torch.compile takes no name")
    assert_close(compile_with_backend(name="region")(A, B), A @ B)


def test_compiler_reset_resets_cuda_graphs(monkeypatch):
    from torch._inductor import cudagraph_trees

    resets = []
    monkeypatch.setattr(cudagraph_trees, "reset_cudagraph_trees", lambda: resets.append(True))
    reset_counts = {}
    for backend in ("eager", "inductor_ext"):
        torch.compiler.reset()
        resets.clear()
        torch.compile(mm, backend=backend)(A, B)
        torch.compiler.reset()
        reset_counts[backend] = len(resets)
    # torch 2.16 also resets them itself, whereas torch 2.11 leaves that to the backend.
    assert reset_counts["inductor_ext"] == reset_counts["eager"] + 1


def test_stages_and_order():
    order = []
    for name, ordering in {
        "last": {},
        "first": {"before": "batch_solves"},
        "between": {"after": ["pad_matmul", "batch_solves"], "before": "last"},
        "joint": {"stage": "joint"},
        "early": {"stage": "pre_grad"},
    }.items():
        register_pass(name, **ordering)(lambda graph, context: order.append(context.name))
    with config.patch(post_grad_custom_post_pass=lambda graph: order.append("configured")):
        compile_with_backend(options={"joint_custom_post_pass": lambda graph: order.append("given")})(A, B)
    assert order == ["early", "given", "joint", "configured", "first", "between", "last"]


def test_chained_passes_receive_is_inference():
    if not hasattr(custom_graph_pass, "get_custom_graph_passes"):
        pytest.skip("a hook holds one pass")
    seen = []

    class Aware(custom_graph_pass.CustomInferenceAwareGraphPass):
        def __call__(self, graph, is_inference):
            seen.append(is_inference)

        def uuid(self):
            return "aware"

    with config.patch(post_grad_custom_post_pass=[Aware(), swap_operands]):
        assert_close(compile_with_backend()(A, B), B @ A)
    assert seen == [True]


def find_matmul(graph):
    return graph.find_nodes(op="call_function", target=aten.mm.default)[0]


def raise_error(graph):
    raise KeyError("oops")


def break_topological_order(graph):
    find_matmul(graph).append(find_matmul(graph).args[0])


def break_shape(graph):
    find_matmul(graph).target = aten.bmm.default


def change_output_dtype(graph):
    find_matmul(graph).target = aten.eq.Tensor


def call_python_function(graph):
    find_matmul(graph).target = torch.matmul


def return_new_graph(graph):
    return torch.fx.Graph()


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (raise_error, "raised KeyError: 'oops'"),
        (break_topological_order, "left an invalid graph"),
        (break_shape, "left an invalid graph"),
        (change_output_dtype, r"output 0 changed from float32\[2, 2\] to bool\[2, 2\]"),
        (call_python_function, "must call an operator overload"),
        (return_new_graph, "in place"),
    ],
)
def test_pass_error_names_the_pass(function, message):
    register_pass("faulty")(function)
    with pytest.raises(Exception, match=f"pass 'faulty' .*{message}") as caught:
        compile_with_backend()(A, B)
    assert isinstance(caught.value.inner_exception, PassError)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pad_matmuls": True}, "Did you mean 'pad_matmul'.*batch_solves, .*float8_filter, mode"),
        ({"pad_matmul": 1}, "must be True or False or 'always'"),
        ({"float8": "blockwise"}, "'rowwise_with_gw_hp', but got 'blockwise'"),
        ({"float8_filter": "some"}, "a function of a Product"),
        ({"float8_cast": "no"}, "must be True or False"),
        ({"mode": "fastest"}, "fastest"),
        ({"max_autotune": "yes"}, "max_autotune"),
    ],
)
def test_invalid_options_raise(options, message):
    for entry in (inductor_ext.compile_step, inductor_ext.explain):
        with pytest.raises(ValueError, match=message):
            entry(mm, **options)
    with pytest.raises(ValueError, match=message):
        inductor_ext.options(**options)
    with pytest.raises(BackendCompilerFailed, match=message):
        compile_with_backend(options=options)(A, B)


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("pad_matmul", {}, "already registered"),
        ("max_autotune", {}, "name of an option"),
        (swap_operands, {}, "needs a name"),
        ("new", {"stage": "late"}, "stage must be"),
        ("new", {"after": "missing"}, "no pass is named 'missing'"),
        ("new", {"before": "pad_matmul"}, "cannot run before 'pad_matmul'"),
        ("new", {"stage": "joint", "after": "pad_matmul", "before": "float8"}, "cannot run after"),
        ("new", {"cache_key": object()}, "cache_key must be"),
    ],
)
def test_invalid_registration_leaves_registry_unchanged(name, arguments, message):
    before = inductor_ext._registry.get_passes()
    with pytest.raises((ValueError, TypeError), match=message):
        register_pass(name, **arguments)(swap_operands)
    assert inductor_ext._registry.get_passes() == before


@pytest.mark.parametrize(("name", "message"), [("missing", "no pass is named"), ("float8", "built in")])
def test_invalid_unregistration_raises(name, message):
    with pytest.raises(ValueError, match=message):
        unregister_pass(name)


def test_report():
    def model(x, weight):
        hidden = x @ weight
        return torch.linalg.solve_triangular(A, hidden.float(), upper=True)

    @register_pass("scale")
    def scale(graph):
        for node in graph.find_nodes(op="call_function", target=aten.linalg_solve_triangular.default):
            with graph.inserting_before(node):
                node.update_arg(1, graph.call_function(aten.mul.Tensor, (node.args[1], 2)))

    x, weight = torch.ones(2, 8).bfloat16(), torch.ones(8, 3).bfloat16().requires_grad_()
    text = str(inductor_ext.explain(model, pad_matmul="always")(x, weight))
    for offset in (1, 2):
        text = text.replace(f"test_backend.py:{model.__code__.co_firstlineno + offset}", f"line {offset}")
    assert_expected_inline(
        text,
        """\
pad_attention: nothing to do
share_matrices: nothing to do
symmetric: nothing to do
float8_cast: nothing to do
pad_matmul: 2 rewritten, 0 declined
  rewrote  mm(bfloat16[2, 8], bfloat16[8, 3]) at line 1: padded M 2 -> 8, N 3 -> 8 for 16-byte alignment
  rewrote  mm(bfloat16[8, 2], bfloat16[2, 3]) in backward at line 1: padded K 2 -> 8, N 3 -> 8 for 16-byte alignment
batch_solves: 0 rewritten, 2 declined
  declined linalg_solve_triangular(float32[2, 2], float32[2, 3]) at line 2: no small systems to fuse, no shared matrix to fold, and no matching call to merge
  declined linalg_solve_triangular(float32[2, 2], float32[2, 3]) in backward at line 2: no small systems to fuse, no shared matrix to fold, and no matching call to merge
scale: 2 rewritten, 0 declined
  rewrote  mul(float32[2, 3]): 2 nodes added or edited, 0 removed (2 times)""",  # noqa: E501
    )


def test_explain_does_not_affect_later_compiles():
    for rows in range(2, 12):
        report = inductor_ext.explain(mm)(torch.ones(rows, 3).half(), torch.ones(3, 3).half())
        assert report.declined[0].subject == f"mm(float16[{rows}, 3], float16[3, 3])"
    if torch.__version__ >= "2.16":
        assert_close(compile_with_backend(fullgraph=True)(A, B), A @ B)
