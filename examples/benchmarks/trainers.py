"""Whole training steps of the two trainer examples, with and without this project."""

import itertools
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from examples.benchmarks.harness import Run
from examples.benchmarks.scheduler import Row
from examples.gpt import GPT, Text

# The backend, and whether the optimizer is ours.
SETUPS = {
    "stock, fused AdamW": ("inductor", False),
    "inductor_ext, fused AdamW": ("inductor_ext", False),
    "inductor_ext, Shampoo": ("inductor_ext", True),
}
_WARM_UP_STEPS = 2
_PERIOD = 10


def _train_hugging_face(backend: str, is_ours: bool, directory: Path, steps: int) -> None:
    from examples import huggingface_trainer as example

    model = example.AutoModelForCausalLM.from_pretrained(example.MODEL)
    optimizer = None if is_ours else torch.optim.AdamW(model.parameters(), example.LEARNING_RATE, fused=True)
    settings = {"torch_compile_backend": backend, "save_strategy": "no", "optimizer": optimizer}
    example.build_trainer(model, example.read_rows(example.MODEL), directory, steps, **settings).train()


def _train_lightning(backend: str, is_ours: bool, directory: Path, steps: int) -> None:
    from examples import lightning_trainer as example

    class Stock(example.Learner):
        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.AdamW(self.parameters(), example.LEARNING_RATE, fused=True)

    learner = (example.Learner if is_ours else Stock)(GPT(), backend)
    example.fit(learner, Text.read(None, torch.device("cpu")).training, directory, steps)


TRAINERS = {
    "huggingface": (_train_hugging_face, 2),
    "lightning": (_train_lightning, 9),
}  # with the periods to time


def measure(device: torch.device, trainer: str, setup: str) -> Row:
    train, periods = TRAINERS[trainer]
    times = [time.perf_counter()]

    def record_time(*_: object) -> None:
        torch.get_device_module(device).synchronize()
        times.append(time.perf_counter())

    with register_optimizer_step_post_hook(record_time), tempfile.TemporaryDirectory() as directory:
        train(*SETUPS[setup], Path(directory), _WARM_UP_STEPS + periods * _PERIOD)
    lengths = [end - start for start, end in itertools.pairwise(times[_WARM_UP_STEPS::_PERIOD])]
    return {
        "ms a step": statistics.median(lengths) / _PERIOD * 1e3,
        "start-up s": times[_WARM_UP_STEPS] - times[0],
    }


def run(job: Run) -> Iterator[Row]:
    for trainer, setup in itertools.product(*job.select(TRAINERS), SETUPS):
        yield {"trainer": trainer, "with": setup, **job.run_isolated(measure, trainer, setup)}
