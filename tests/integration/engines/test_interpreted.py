"""Triton chooses its interpreter when it is imported, so these cases need a process of their own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.integration.engines.support import DEVICE


@pytest.mark.skipif(DEVICE == "cuda", reason="on a GPU these cases run as they are")
def test_the_attention_kernel_and_padded_passes_are_right_in_tritons_interpreter():
    pytest.importorskip("triton")
    here = Path(__file__).parent
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "--confcutdir", here]
    command += [here / "test_attention.py", here / "test_graphs.py", "-k", "tiled or test_graphs"]
    environment = {**os.environ, "TRITON_INTERPRET": "1"}
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "test_interpreted.py runs it" not in done.stdout
