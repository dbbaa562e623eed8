"""Runs each page's Python blocks in order, with the names that a reader is assumed to have."""

import re
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch._inductor.config
import torch.distributed as dist

import inductor_ext
import optim
from inductor_ext import _registry
from inductor_ext._pass_manager import PassManager

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
CODE_BLOCK = re.compile(r"^```python\n(.*?)^```\n(?:\n```text\n(.*?)^```)?", re.DOTALL | re.MULTILINE)


class Model(torch.nn.Sequential):
    def forward(self, x):  # Under DDP, Dynamo would skip `Sequential.forward` and compile nothing.
        return self[1](self[0](x))


def find_code_blocks(page):
    """Returns each Python block, and its output if a `text` block follows it."""
    return CODE_BLOCK.findall(page.read_text())


def remove_source_locations(report):
    return re.sub(r" at [^:\n]+:\d+:", ":", report)


@pytest.fixture
def isolated_process_state(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    # Passes do not run on a cache hit.
    with torch._inductor.config.patch(post_grad_custom_post_pass=None, fx_graph_cache=False):
        yield
    dist.destroy_process_group()
    torch.compiler.reset()
    for graph_pass in _registry.get_passes():
        if not graph_pass.builtin:
            inductor_ext.unregister_pass(graph_pass.name)


def assert_runs_passes_and_matches_eager(compiled, model):
    torch.compiler.reset()
    x = torch.randn(4, 8)
    with mock.patch.object(PassManager, "__call__", autospec=True, side_effect=PassManager.__call__) as spy:
        actual = compiled(x)
    assert spy.called
    torch.testing.assert_close(actual, x @ model[0].weight.T @ model[1].weight.T)


@pytest.mark.usefixtures("isolated_process_state")
@pytest.mark.parametrize("page", list(filter(find_code_blocks, PAGES)), ids=lambda page: page.name)
def test_code_blocks_run(page, tmp_path, capsys):
    namespace = {"torch": torch, "inductor_ext": inductor_ext, "optim": optim, "lr": 0.01}
    namespace |= {"output_directory": tmp_path}
    for number, (code, expected_output) in enumerate(find_code_blocks(page), start=1):
        # Two layers of one shape, so that the optimizer shares its graphs with other tests.
        model = Model(*(torch.nn.Linear(8, 8, bias=False) for _ in range(2)))
        namespace |= {"model": model, "matrices": list(model.parameters()), "x": torch.randn(4, 8)}
        namespace["optimizer"] = optim.Shampoo(model.parameters(), compile=False)
        exec(compile(code, f"{page.name}, block {number}", "exec"), namespace)
        output = capsys.readouterr().out
        if expected_output:
            assert remove_source_locations(output) == remove_source_locations(expected_output)
        if "model = torch.compile(" in code:
            assert_runs_passes_and_matches_eager(namespace["model"], model)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_link_targets_exist(page):
    for file, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
            ]
