"""Hugging Face models with our optimizers' defaults beside AdamW: state, step time and loss.

Only the learning rate is tuned, in the same way for each optimizer.
"""

import functools
import statistics
import sysconfig
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import optim
from examples import gpt
from examples.benchmarks.harness import Run
from examples.benchmarks.scheduler import Row
from examples.benchmarks.tasks import TASKS, Task
from examples.benchmarks.tuning import SEEDS, search_learning_rate
from examples.training import ADAMW_BETAS, Batch, evaluate, train

_FIRST_LEARNING_RATE = 4e-3
_PRETRAINED_MODEL = "distilbert/distilgpt2"
_REFRESH_PERIOD = 20  # a multiple of each optimizer's


class ModelLoss(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model


class LanguageModelLoss(ModelLoss):
    def forward(self, tokens: Tensor) -> Tensor:
        return self.model(input_ids=tokens, labels=tokens, use_cache=False).loss


class ClassifierLoss(ModelLoss):
    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        logits = self.model(pixel_values=images.view(-1, 1, 28, 28)).logits
        return F.cross_entropy(logits.float(), labels, label_smoothing=0.1)


def create_mixtral() -> nn.Module:
    from transformers import MixtralConfig, MixtralForCausalLM

    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = MixtralConfig(vocab_size=gpt.VOCABULARY, num_hidden_layers=2, num_local_experts=8, **sizes)
    return LanguageModelLoss(MixtralForCausalLM(config))


def create_lora() -> nn.Module:
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    config = LoraConfig(r=8, target_modules="all-linear", fan_in_fan_out=True)
    return LanguageModelLoss(
        get_peft_model(AutoModelForCausalLM.from_pretrained(_PRETRAINED_MODEL), config).eval()
    )


def create_vit() -> nn.Module:
    from transformers import ViTConfig, ViTForImageClassification

    sizes = {"hidden_size": 96, "intermediate_size": 384, "num_attention_heads": 3, "num_hidden_layers": 3}
    config = ViTConfig(image_size=28, patch_size=4, num_channels=1, num_labels=10, **sizes)
    return ClassifierLoss(ViTForImageClassification(config))


def create_convnext() -> nn.Module:
    from transformers import ConvNextConfig, ConvNextForImageClassification

    config = ConvNextConfig(
        num_channels=1, num_stages=2, hidden_sizes=[64, 128], depths=[2, 2], num_labels=10
    )
    return ClassifierLoss(ConvNextForImageClassification(config))


@functools.cache
def read_lora_text(device: torch.device) -> tuple[Batch, Batch]:
    """Sequences of 64 tokens from a part of Python's standard library."""
    from transformers import AutoTokenizer

    files = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-d]*.py"))
    # GPT-2 has one token per space, so the indentation would dominate the loss.
    text = "\n".join(line.strip() for file in files for line in file.read_text().splitlines())
    tokens = AutoTokenizer.from_pretrained(_PRETRAINED_MODEL)(
        text, return_tensors="pt", verbose=False
    ).input_ids[0]
    rows = tokens[: len(tokens) // 64 * 64].view(-1, 64)
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))].to(device)
    return (rows[64:],), (rows[:64],)


MODELS = {
    "mixtral": Task(create_mixtral, TASKS["gpt"].data, 16, 300),
    "lora": Task(create_lora, read_lora_text, 4, 80),
    "vit": Task(create_vit, TASKS["classifier"].data, 64, 200),
    "convnext": Task(create_convnext, TASKS["classifier"].data, 64, 200),
}
OPTIMIZERS: dict[str, Callable[[nn.Module, float], torch.optim.Optimizer]] = {
    "adamw": lambda model, lr: torch.optim.AdamW(
        model.parameters(), lr, ADAMW_BETAS, weight_decay=0, fused=True
    ),
    "kl-shampoo": lambda model, lr: optim.KLShampoo(optim.parameter_groups(model), lr),
    "shampoo": lambda model, lr: optim.Shampoo(optim.parameter_groups(model), lr),
    # Both sides of every block, and experts as the rows of one matrix. It is timed, but not trained.
    "shampoo-format-1": lambda model, lr: optim.Shampoo(optim.parameter_groups(model, format_version=1), lr),
}


def train_model(device: torch.device, task: Task, name: str, lr: float, seed: int) -> Row:
    training, validation = task.data(device)
    torch.manual_seed(seed)
    model = task.model().to(device)
    optimizer, timestamps = OPTIMIZERS[name](model, lr), []

    def record_time(*_: Any) -> None:
        torch.get_device_module(device).synchronize()
        timestamps.append(time.perf_counter())

    with optimizer.register_step_pre_hook(record_time), optimizer.register_step_post_hook(record_time):
        for _ in train(model, [optimizer], training, task.batch_size, task.steps, seed):
            pass
    durations = [end - start for start, end in zip(timestamps[::2], timestamps[1::2], strict=True)]
    periods = [
        durations[i : i + _REFRESH_PERIOD] for i in range(_REFRESH_PERIOD, task.steps, _REFRESH_PERIOD)
    ]
    state_bytes = sum(tensor.nbytes for entry in optimizer.state.values() for tensor in entry.values())
    with torch.no_grad():
        loss = evaluate(model, validation, task.batch_size)
    return {
        "state MB": state_bytes / 1e6,
        "bytes a parameter": state_bytes / sum(param.numel() for param in optimizer.state),
        "ms a step": statistics.median(map(statistics.mean, periods)) * 1e3,
        "loss": loss,
    }


def measure(device: torch.device, model_name: str, name: str) -> Row:
    """Doubles or halves the learning rate until both neighbours are worse. The first seed selects it."""
    task = MODELS[model_name]
    if name == "shampoo-format-1":
        row = train_model(
            device, task._replace(steps=2 * _REFRESH_PERIOD), name, _FIRST_LEARNING_RATE, SEEDS[0]
        )
        return {key: value for key, value in row.items() if key != "loss"}
    get_row = functools.cache(lambda lr, seed: train_model(device, task, name, lr, seed))
    sweep = search_learning_rate(lambda lr: get_row(lr, SEEDS[0])["loss"], _FIRST_LEARNING_RATE, 2)
    best = min(sweep, key=sweep.__getitem__)
    losses = [get_row(best, seed)["loss"] for seed in SEEDS]
    summary = {"loss": statistics.mean(losses), "std": statistics.stdev(losses), "best lr": best}
    return get_row(best, SEEDS[0]) | summary | {"_sweep": sweep}


def run(job: Run) -> Iterator[Row]:
    model_names, names = job.select(MODELS, OPTIMIZERS)
    for model_name in model_names:
        for name in names:
            yield {"model": model_name, "optimizer": name, **job.run_isolated(measure, model_name, name)}
