import json
import math
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from examples import gaussian_mixture, gpt, kalman_filter
from examples.benchmarks import tuning, workloads
from examples.training import has_fast_bf16
from tests.plugin.harness import Recorder

ROOT = Path(__file__).parents[1]


def run_python(*arguments):
    return subprocess.run([sys.executable, *map(str, arguments)], cwd=ROOT, capture_output=True, text=True)


def test_the_gpt_example_trains_explains_and_plots(tmp_path):
    plot = tmp_path / "plot.png"
    result = run_python("examples/train_gpt.py", "--steps", 20, "--device", "cpu", "--plot", plot)
    assert result.returncode == 0, result.stderr
    assert ("declined mm(" in result.stdout) == has_fast_bf16(torch.device("cpu"))
    assert "compiled graphs" in result.stdout
    assert float(re.search(r"validation loss ([\d.]+)", result.stdout)[1]) < 6  # chance is 6.9
    assert plot.read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("content", "message"), [(b"short", "tokens, and 1300 are needed"), (None, "No such file")]
)
def test_the_gpt_example_rejects_invalid_data(tmp_path, content, message):
    if content:
        (tmp_path / "data").write_bytes(content)
    result = run_python("examples/train_gpt.py", "--data", tmp_path / "data")
    assert result.returncode == 2 and message in result.stderr


@pytest.mark.slow
def test_the_gpt_example_resumes_on_other_ranks(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    losses = []
    for ranks, how, last in ((2, "ddp", 6), (3, "fsdp", 20)):
        launch = "-m", "torch.distributed.run", "--master-addr", "127.0.0.1", "--nproc-per-node", ranks
        options = "--parallel", how, "--steps", 20, "--stop-after", last, "--checkpoint", tmp_path
        result = run_python(
            *launch, "examples/train_gpt.py", "--device", "cpu", "--optimizer", "adamw", *options
        )
        assert result.returncode == 0, result.stderr
        losses.append(float(re.search(r"validation loss ([\d.]+)", result.stdout)[1]))
    assert "Resuming after step 6" in result.stdout and losses[1] < losses[0]


def test_any_bytes_can_be_tokenized():
    assert gpt.tokenize([b"if x if\r\n\xff", b""]) == [257, 258, 259, 13, 10, 255, 256, 256]


def test_the_resnet_workload_has_resnet50s_size():
    assert sum(math.prod(shape) for shape in workloads.WORKLOADS["resnet50"].shapes) == 25_557_032


@pytest.mark.slow
def test_the_benchmark_compares_with_a_peer(tmp_path):
    file = tmp_path / "results.json"
    result = run_python("-m", "examples.benchmarks", "step", "--only", "adamw", "1000-small", "--json", file)
    ours, peer = json.loads(file.read_text())["step"]
    assert "| fused AdamW" in result.stdout
    assert peer["times ours"] == peer["ms a step"] / ours["ms a step"]


def test_the_mixture_matches_eager_with_no_solve_left():
    points = gaussian_mixture.sample(5000, 3, 2, torch.device("cpu"))
    models, recorder = [gaussian_mixture.Mixture(points[:3]) for _ in range(2)], Recorder()
    models[0].compile(backend=recorder)
    ours, eager = (gaussian_mixture.fit(model, points, 20) for model in models)
    assert ours == pytest.approx(eager, rel=1e-4)
    assert eager < gaussian_mixture.Mixture(points[:3])(points)
    assert recorder.graphs and not recorder.count(torch.ops.aten.linalg_solve_triangular.default)


def test_the_kalman_filter_matches_eager_and_beats_its_sensor():
    model = kalman_filter.Model.constant_velocity(torch.device("cpu"))
    truth, measurements = kalman_filter.simulate(model, 200, 30)
    compiled = torch.compile(kalman_filter.step, backend="inductor_ext")
    ours, eager = (kalman_filter.track(step, model, measurements) for step in (compiled, kalman_filter.step))
    torch.testing.assert_close(ours, eager, atol=1e-4, rtol=0)
    assert (ours - truth)[:, :2].norm() < (measurements[-1] - truth[:, :2]).norm() / 2


@pytest.mark.parametrize(
    ("optimum", "expected"), [(1.0, [0.5, 1, 2]), (4.0, [1, 2, 4, 8]), (0.25, [0.125, 0.25, 0.5, 1, 2])]
)
def test_learning_rate_search_brackets_the_optimum(optimum, expected):
    losses = tuning.search_learning_rate(
        lambda lr: abs(math.log(lr / optimum)) if lr < 8 else math.nan, 1.0, 2
    )
    assert list(losses) == expected and min(losses, key=losses.get) == optimum
