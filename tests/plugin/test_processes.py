"""Fresh processes that share one on-disk cache."""

import json
import os
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest
import torch

import inductor_ext
from inductor_ext import _pass_manager

PACKAGE = Path(inductor_ext.__file__).parent
CLIENT = Path(__file__).with_name("cache_client.py")


@pytest.fixture(scope="module")
def run_client(tmp_path_factory):
    cache = tmp_path_factory.mktemp("cache")

    def run_client(*scenarios, root=PACKAGE.parent):
        environment = {
            **os.environ,
            "PYTHONPATH": str(root),
            "TORCHINDUCTOR_CACHE_DIR": str(cache),
            # Skips the compiles that probe the CPU. These graphs have no kernels.
            "TORCHINDUCTOR_VEC_ISA_OK": "0",
        }
        command = [sys.executable, CLIENT, *scenarios]
        result = subprocess.run(command, env=environment, cwd=cache, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout.splitlines()[-1])

    # Where the package is installed, the first compile finds the backend with nothing imported but torch.
    installed = metadata.entry_points(group="torch_dynamo_backends", name="inductor_ext")
    first = "'inductor_ext' in sys.modules" if installed else "not import_uninstalled()"
    outcomes = run_client(
        first, "run_backend()", "run_user_pass(False, 'v1')", "run_user_pass(False, None)", "run_step()"
    )
    assert outcomes[:4] == [False, "compiled", "compiled", "compiled"]
    return run_client


def test_cache_hits_only_for_the_same_options_and_passes(run_client):
    expected = {
        "run_step()": "hit",
        "run_backend()": "hit",
        "run_backend(batch_solves=False)": "compiled",
        "run_user_pass(False, 'v1')": "hit",
        "run_user_pass(True, 'v2')": "compiled",
        "run_user_pass(True, None)": "compiled",
    }
    if torch.__version__ < "2.16":
        # With a pre-grad hook set, torch 2.11 misses here. That costs a compile and gives no stale code.
        del expected["run_user_pass(False, 'v1')"]
    assert dict(zip(expected, run_client(*expected), strict=True)) == expected


def test_edited_uninstalled_checkout_misses_the_cache(run_client, tmp_path):
    copy = shutil.copytree(PACKAGE, tmp_path / "inductor_ext")
    with (copy / "passes" / "pad_matmul" / "padded_graph.py").open("a") as source:
        source.write("# edited\n")
    outcomes = run_client("import_uninstalled()", "run_backend()", "run_backend()", root=tmp_path)
    assert outcomes == [str(copy / "__init__.py"), "compiled", "hit"]


def test_source_digest_covers_every_file(tmp_path):
    copy = shutil.copytree(PACKAGE, tmp_path / "inductor_ext", ignore=shutil.ignore_patterns("__pycache__"))
    digests = [_pass_manager.hash_sources(copy)]
    assert digests == [_pass_manager._SOURCE_DIGEST]
    for path in copy.rglob("*.py"):
        path.write_text(path.read_text() + "# edited\n")
        digests.append(_pass_manager.hash_sources(copy))
    assert len(set(digests)) == len(digests)


def test_import_by_unpickling_loads_no_compiler():
    if not metadata.entry_points(group="torch_dynamo_backends", name="inductor_ext"):
        pytest.skip("an uninstalled checkout imports Dynamo to register the backend")
    # Unpickling is what imports the package here, through a path that exists only as an alias.
    code = (
        "import pickle, sys; pickle.loads(b'cinductor_ext.report\\nReport\\n.');"
        "assert not {'torch._dynamo', 'torch._inductor'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], cwd=PACKAGE.parent, check=True)
