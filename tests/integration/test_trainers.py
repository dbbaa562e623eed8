"""Each example's trainer gives the same result when it is stopped and resumed."""

from unittest import mock

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import optim
from inductor_ext.backend import Backend
from tests.integration import models

pytest.importorskip("accelerate")
pytest.importorskip("lightning")


@pytest.fixture(autouse=True)
def assert_backend_is_called():
    torch.compiler.reset()
    with mock.patch.object(Backend, "__call__", autospec=True, side_effect=Backend.__call__) as calls:
        yield
    assert calls.called


def test_hugging_face(tmp_path):
    from examples.huggingface_trainer import build_trainer

    tokens = torch.randint(1, models.VOCABULARY_SIZE, (8, models.SEQUENCE_LENGTH))

    def train(seed, resume_from=None):
        torch.manual_seed(seed)
        model = models.build_gpt2()
        # The Lightning test covers the compiled optimizer.
        optimizer = optim.Shampoo(optim.parameter_groups(model), 1e-4, compile=False)
        trainer = build_trainer(
            model, tokens, tmp_path, 12, optimizer=optimizer, save_steps=7, logging_steps=1
        )
        trainer.train(resume_from_checkpoint=resume_from)
        return trainer

    uninterrupted, resumed = train(0), train(1, str(tmp_path / "checkpoint-7"))
    assert_close(resumed.model.state_dict(), uninterrupted.model.state_dict(), rtol=0, atol=0)
    assert resumed.optimizer.param_groups[0]["step"] == 12
    losses = [entry["loss"] for entry in uninterrupted.state.log_history if "loss" in entry]
    assert losses[-1] < losses[1]


class Bigrams(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Embedding(11, 7), nn.Linear(7, 9), nn.Linear(9, 11))

    def forward(self, tokens):
        return nn.functional.cross_entropy(self.layers(tokens[:, 0]), tokens[:, 1])


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_lightning(tmp_path):
    from examples.lightning_trainer import Learner, fit

    tokens = torch.randint(11, (32, 1)).repeat(1, 2)

    def train(seed, directory_name, step_count):
        torch.manual_seed(seed)
        learner = Learner(Bigrams())
        return learner, fit(learner, tokens, tmp_path / directory_name, step_count)

    (uninterrupted, _), (_, stopped), (resumed, trainer) = (
        train(0, "a", 12),
        train(0, "b", 7),
        train(1, "b", 12),
    )
    assert_close(resumed.state_dict(), uninterrupted.state_dict(), rtol=0, atol=0)
    assert trainer.optimizers[0].param_groups[0]["step"] == 12
    assert trainer.callback_metrics["loss"] < stopped.callback_metrics["loss"]
