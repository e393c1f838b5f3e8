import subprocess
import sys
from pathlib import Path

import pytest

from tests.integration.engines.support import DEVICE, skip_if_older


@pytest.mark.thorough
@pytest.mark.skipif(DEVICE == "cuda", reason="torch takes only one kind of device")
def test_the_engine_keeps_its_contract_on_pretend_devices():
    pytest.importorskip("accelerate")
    skip_if_older("some of its families take the general path")
    cases = Path(__file__).with_name("pretend_cases.py")
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "--confcutdir", cases.parent]
    done = subprocess.run([*command, cases], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "skipped" not in done.stdout
