"""Installation, AOTInductor, torch's logging and torch's repro scripts, each in a subprocess."""

import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import inductor_ext

ROOT = Path(__file__).parents[2]

TRAINING = """
import sys, torch
model = torch.compile(torch.nn.Linear(5, 3, bias=False), backend="inductor_ext")
x = torch.randn(8, 5)
first = model(x).square().mean()
import optim
assert optim.__file__.startswith(sys.argv[1]) and sys.modules["inductor_ext"].__file__.startswith(sys.argv[1])
optimizer = optim.Shampoo(model.parameters(), 0.02, compile=False)
for _ in range(20):
    optimizer.zero_grad()
    (loss := model(x).square().mean()).backward()
    optimizer.step()
assert loss < first / 2
"""


def run_command(*command, cwd, **environment):
    result = subprocess.run(
        list(map(str, command)), cwd=cwd, env=os.environ | environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    return result


@pytest.mark.skipif(sys.version_info < (3, 15), reason="the package requires Python 3.15")
@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.slow)])
def test_installed_package_trains_a_model(tmp_path, source):
    checkout, site, pip = tmp_path / "checkout", tmp_path / "site", (sys.executable, "-m", "pip")
    for package in ("inductor_ext", "optim"):
        shutil.copytree(ROOT / package, checkout / package, ignore=shutil.ignore_patterns("__pycache__"))
    for file in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / file, checkout)
    if source == "wheel":
        run_command(*pip, "wheel", "--no-deps", checkout, cwd=tmp_path)
        (requirement,) = tmp_path.glob("*.whl")
        assert {"optim/py.typed", "inductor_ext/py.typed"} <= set(zipfile.ZipFile(requirement).namelist())
    else:
        for command in ("init", "add .", "-c user.name=test -c user.email= commit -m test"):
            run_command("git", *command.split(), cwd=checkout)
        requirement = f"git+{checkout.as_uri()}"
    run_command(*pip, "install", "--no-deps", "--target", site, requirement, cwd=tmp_path)
    run_command(sys.executable, "-c", TRAINING, site, cwd=tmp_path, PYTHONPATH=str(site))


class Network(torch.nn.Module):
    def forward(self, x, weight, triangle, columns):
        return F.linear(x, weight), torch.linalg.solve_triangular(triangle, columns, upper=True)


@pytest.mark.slow
def test_aotinductor_package_runs_without_the_plugin(tmp_path, caplog):
    caplog.set_level("INFO", "inductor_ext")
    inputs = (
        torch.randn(5, 13),
        torch.randn(11, 13),
        torch.randn(64, 2, 2) + 4 * torch.eye(2),
        torch.randn(64, 2, 1),
    )
    inputs = *(tensor.bfloat16() for tensor in inputs[:2]), *inputs[2:]
    torch._inductor.aoti_compile_and_package(
        torch.export.export(Network(), inputs),
        package_path=str(tmp_path / "network.pt2"),
        inductor_configs=inductor_ext.options(pad_matmul="always", fx_graph_cache=False),
    )
    assert [record.args[0] for record in caplog.records if "inductor_ext" in record.name] == [
        "pad_matmul",
        "batch_solves",
    ]
    torch.save((inputs, Network()(*inputs)), tmp_path / "expected.pt")
    program = (
        "import sys, torch; sys.modules['inductor_ext'] = None; inputs, expected = torch.load('expected.pt');"
        "torch.testing.assert_close(torch._inductor.aoti_load_package('network.pt2')(*inputs), expected)"
    )
    run_command(sys.executable, "-c", program, cwd=tmp_path)


@pytest.mark.slow
def test_torch_logs_shows_rewrites_and_the_repro_script_runs(tmp_path):
    program = (
        "import torch, inductor_ext; solve = lambda a, b: torch.linalg.solve_triangular(a, b, upper=True);"
        "torch.compile(solve, backend='inductor_ext')(torch.eye(9), torch.ones(6, 9, 1))"
    )
    debugging = {
        "TORCH_LOGS": "inductor_ext",
        "TORCH_COMPILE_DEBUG": "1",
        "TORCHINDUCTOR_FX_GRAPH_CACHE": "0",
    }
    log = run_command(sys.executable, "-c", program, cwd=tmp_path, PYTHONPATH=str(ROOT), **debugging).stderr
    assert re.search(r"_pass_manager.py:\d+\] .*batch_solves: rewrote  linalg_solve_triangular", log)
    (script,) = tmp_path.rglob("fx_graph_runnable.py")
    run_command(sys.executable, script, cwd=tmp_path)
