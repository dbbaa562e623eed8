import copy

import pytest
import torch
from torch._dynamo.utils import counters

import optim
from tests.integration import models
from tests.plugin.harness import Recorder

FORCED = {"pad_matmul": "always", "symmetric_products": True}
FLOAT8 = {"float8": "rowwise", "float8_filter": "all"}


def compute_loss_and_gradient(model, batch):
    model.zero_grad()
    with torch.autocast("cpu", torch.bfloat16):
        loss = model(**batch).loss
    loss.backward()
    return loss.detach(), torch.cat([param.grad.flatten() for param in model.parameters()])


def run_and_count_graph_breaks(model, batch):
    torch.compiler.reset()
    counters.clear()
    result = compute_loss_and_gradient(model, batch)
    return sum(counters["graph_break"].values()), result


@pytest.mark.parametrize(
    "build",
    [
        models.build_gpt2,
        models.build_bert,
        pytest.param(models.build_t5, marks=pytest.mark.slow),
        models.build_vit,
        models.build_resnet,
    ],
)
@pytest.mark.parametrize(
    ("generates_code", "options", "tolerance"),
    [
        (False, FORCED | FLOAT8, 0.2),
        pytest.param(True, FORCED, 0.04, marks=pytest.mark.slow),
        pytest.param(True, FORCED | FLOAT8, 0.2, marks=pytest.mark.slow),
    ],
)
def test_transformers_models_train_with_all_passes(build, generates_code, options, tolerance, caplog):
    caplog.set_level("INFO", "inductor_ext")
    model = build().train()
    batch = models.make_batch(model)
    # Dynamo breaks graphs before any backend runs, so the eager backend has the same breaks as the stock one.
    stock_break_count, expected = run_and_count_graph_breaks(
        torch.compile(copy.deepcopy(model), backend="eager"), batch
    )
    if generates_code:  # Passes do not run on a cache hit.
        compiled = torch.compile(model, backend="inductor_ext", options=options | {"fx_graph_cache": False})
    else:
        compiled = torch.compile(model, backend=Recorder(**options))
    break_count, actual = run_and_count_graph_breaks(compiled, batch)
    assert break_count <= stock_break_count
    assert actual[0].item() == pytest.approx(expected[0].item(), rel=tolerance / 10)
    if build is models.build_resnet:
        tolerance = 0.3  # batch norm over five tiny images magnifies each rounding
    assert (actual[1] - expected[1]).norm() < tolerance * expected[1].norm()
    rewriting_passes = {record.args[0] for record in caplog.records if record.name.startswith("inductor_ext")}
    assert {"float8", "pad_matmul"} & options.keys() <= rewriting_passes

    optimizer = optim.Shampoo(optim.parameter_groups(model), compile=False)
    for _ in range(8):
        optimizer.step()
        loss, _ = compute_loss_and_gradient(compiled, batch)
    assert loss < 0.9 * actual[0]


@pytest.mark.parametrize(
    ("build", "adamw_names", "matrix_count"),
    [
        (models.build_gpt2, {"wte", "wpe"}, 4),
        (models.build_bert, {"word_embeddings", "position_embeddings", "token_type_embeddings"}, 7),
        (models.build_t5, {"shared", "relative_attention_bias"}, 16),
        (models.build_vit, {"cls_token", "position_embeddings", "classifier"}, 7),
        (models.build_resnet, {"1"}, 9),
    ],
)
def test_parameter_groups_of_transformers_models(build, adamw_names, matrix_count):
    matrices, adamw, undecayed = optim.parameter_groups(build())
    assert {name.removesuffix(".weight").rpartition(".")[2] for name, _ in adamw["params"]} == adamw_names
    assert len(matrices["params"]) == matrix_count and all(
        param.ndim == 1 for _, param in undecayed["params"]
    )
