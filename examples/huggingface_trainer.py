"""Fine-tunes a causal language model with Hugging Face's Trainer. Run it again to resume.

python -m examples.huggingface_trainer
"""

import argparse
import sysconfig
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint

import optim
from examples.training import get_default_device, has_fast_bf16

MODEL = "distilbert/distilgpt2"
LEARNING_RATE = 1e-4
_BATCH, _LENGTH = 4, 128
_TEXT = Path(sysconfig.get_path("stdlib")) / "argparse.py"


def read_rows(name: str, file: Path = _TEXT) -> Tensor:
    tokens = AutoTokenizer.from_pretrained(name)(
        file.read_text(), return_tensors="pt", verbose=False
    ).input_ids[0]
    return tokens[: len(tokens) // _LENGTH * _LENGTH].view(-1, _LENGTH)


def build_trainer(model: nn.Module, rows: Tensor, directory: Path, steps: int, **overrides: Any) -> Trainer:
    optimizer = overrides.pop("optimizer", None) or optim.Shampoo(
        optim.parameter_groups(model), LEARNING_RATE
    )
    device = get_default_device()
    settings: dict[str, Any] = {
        "torch_compile_backend": "inductor_ext",
        "max_steps": steps,
        "per_device_train_batch_size": _BATCH,
        "dataloader_drop_last": True,
        "bf16": has_fast_bf16(device),
        "use_cpu": device.type == "cpu",
        "logging_steps": 10,
        "save_steps": 50,
        "save_total_limit": 2,
    }
    dataset: Any = [{"input_ids": row, "labels": row} for row in rows]
    arguments = TrainingArguments(str(directory), **settings | overrides)
    return Trainer(model, arguments, train_dataset=dataset, optimizers=(optimizer, None))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL, help="a name on the Hub, or a directory")
    parser.add_argument("--data", type=Path, default=_TEXT, help="a text file")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--output", type=Path, default=Path("out/huggingface"))
    args = parser.parse_args()
    if len(rows := read_rows(args.model, args.data)) < _BATCH:
        parser.error(f"{args.data} is too short: a batch needs {_BATCH * _LENGTH} tokens")
    args.output.mkdir(parents=True, exist_ok=True)
    model = AutoModelForCausalLM.from_pretrained(args.model)
    trainer = build_trainer(model, rows, args.output, args.steps)
    trainer.train(resume_from_checkpoint=get_last_checkpoint(args.output))


if __name__ == "__main__":
    main()
