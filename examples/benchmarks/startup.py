"""Time to the end of the first refresh period with a cold and a warm cache, and growth with model size."""

import os
import tempfile
from collections.abc import Iterator

import torch

import optim
from examples.benchmarks.harness import Run, get_peak_mib, measure_seconds
from examples.benchmarks.scheduler import Row
from examples.benchmarks.step import PERIOD, create_params, time_step
from examples.benchmarks.workloads import WORKLOADS, Shapes, Workload, create_small_workload

_FORTY_SHAPES: Shapes = [(16 + 3 * index, 200 - 4 * index) for index in range(40)]
_MODELS = {
    "10-small": create_small_workload(10),
    "1000-small": WORKLOADS["1000-small"],
    "40-shapes": Workload(_FORTY_SHAPES, 1024),
    "resnet50": WORKLOADS["resnet50"],
}


def measure_first_step(device: torch.device, workload: Workload, name: str, directory: str) -> Row:
    """It holds the first refresh too. Inductor's precompiled headers go to `directory` too."""
    os.environ |= {"TORCHINDUCTOR_CACHE_DIR": directory, "TRITON_CACHE_DIR": directory, "TMPDIR": directory}
    tempfile.tempdir = directory
    params = create_params(workload.shapes, device)
    optimizers: list[torch.optim.Optimizer] = []
    setup_seconds = measure_seconds(lambda: optimizers.append(getattr(optim, name)(params)), device)
    return {"s": setup_seconds + time_step(optimizers, params)}


def measure_growth(device: torch.device, shapes: Shapes) -> Row:
    params = create_params(shapes, device)
    optimizer = optim.Shampoo(params)
    time_step([optimizer], params)
    time = sum(time_step([optimizer], params) for _ in range(PERIOD)) / PERIOD
    state = sum(tensor.nbytes for entry in optimizer.state.values() for tensor in entry.values())
    persistent_mib = (state + 2 * sum(param.nbytes for param in params)) / 2**20
    return {
        "ms a step": time * 1e3,
        "state MiB": state / 2**20,
        "other MiB": get_peak_mib(device) - persistent_mib,
    }


def run(job: Run) -> Iterator[Row]:
    models, names = job.select(_MODELS, ("Shampoo", "AdamW"))
    for name in names:
        for model in models:
            with tempfile.TemporaryDirectory() as directory:
                cold, warm = (
                    job.run_isolated(measure_first_step, _MODELS[model], name, directory) for _ in range(2)
                )
            times = {"cold s": cold["s"], "warm s": warm["s"]} if "s" in warm and "s" in cold else cold | warm
            yield {"model": model, "optimizer": f"optim.{name}", **times}


def run_scale(job: Run) -> Iterator[Row]:
    """`other MiB` is the peak beyond weights, gradients and state: temporaries, and on a CPU torch itself."""
    for shape, count in (((64, 64), 1000), ((512, 512), 40)):
        for factor in (1, 10):
            yield {
                "model": f"{count * factor} of {shape}",
                **job.run_isolated(measure_growth, [shape] * (count * factor)),
            }
