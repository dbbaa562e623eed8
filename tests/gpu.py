import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"

needs_gpu = pytest.mark.gpu  # conftest.py skips these tests without a CUDA device
needs_interpreter = pytest.mark.skipif(
    INTERPRETED or torch.__version__ < "2.16",
    reason="already interpreted, or Triton 3.6, whose interpreter fails with numpy 2.5",
)


def run_interpreted(*selection):
    """Runs the selected tests in a subprocess, since Triton chooses its interpreter when it is imported."""
    environment = {**os.environ, "TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *selection]
    subprocess.run(command, env=environment, cwd=Path(__file__).parents[1], check=True)
