"""Trains the small GPT with Lightning. Run it again to resume: `python -m examples.lightning_trainer`."""

import argparse
from pathlib import Path
from typing import Any

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import Tensor, nn
from torch.utils.data import DataLoader

import optim
from examples.gpt import BATCH, GPT, Text
from examples.training import get_default_device, has_fast_bf16

LEARNING_RATE = 4e-3


class Learner(lightning.LightningModule):
    """Wraps a model that returns its loss."""

    def __init__(self, model: nn.Module, backend: str = "inductor_ext") -> None:
        super().__init__()
        self.model = model
        self.model.compile(backend=backend)

    def training_step(self, batch: Tensor) -> Tensor:
        loss = self.model(batch)
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return optim.Shampoo(optim.parameter_groups(self.model), LEARNING_RATE)


def fit(
    learner: Learner, rows: Any, directory: Path, steps: int, *callbacks: lightning.Callback
) -> lightning.Trainer:
    saving = ModelCheckpoint(directory, save_last=True, every_n_train_steps=min(steps, 100))
    precision: Any = "bf16-mixed" if has_fast_bf16(get_default_device()) else "32-true"
    trainer = lightning.Trainer(
        max_steps=steps, precision=precision, devices=1, logger=False, callbacks=[saving, *callbacks]
    )
    last = directory / "last.ckpt"
    trainer.fit(learner, DataLoader(rows, BATCH, drop_last=True), ckpt_path=last if last.exists() else None)
    return trainer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--output", type=Path, default=Path("out/lightning"))
    args = parser.parse_args()
    torch.manual_seed(0)
    fit(Learner(GPT()), Text.read(None, torch.device("cpu")).training, args.output, args.steps)


if __name__ == "__main__":
    main()
