"""What the library imports and how much memory it takes, seen in a fresh process."""

import subprocess
import sys

import openpyxl

from tests.support import models


def test_no_kind_of_run_imports_ray(tiny):
    code = f"""
import sys, sweeper
searcher, pairs = sweeper.Searcher({tiny!r}, budget=300, max_k=1), [("a", " b"), ("b", " b")]
searcher.audit(searcher.sweep(pairs)), searcher.universal(pairs), searcher.explore("a", 1)
assert "ray" not in sys.modules
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_a_named_model_is_loaded_once_and_ray_is_never_imported(tiny):
    code = f"""
import sys, sweeper
from unittest.mock import patch
from sweeper.model import loading
with patch.object(loading, "load_model", wraps=loading.load_model) as load:
    searcher = sweeper.Searcher({tiny!r}, budget=300)
    searcher.reach("a", " b"), searcher.sweep([("a longer state", " b")])
assert load.call_count == 1 and "ray" not in sys.modules
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "1/1" in done.stderr


def test_memory_follows_what_is_kept(tmp_path):
    words = models.corpus().split()
    page = "".join(f"{' '.join(words[i : i + 12])}\n" for i in range(0, len(words), 12))
    (tmp_path / "c.txt").write_text(page * (100_000_000 // len(page)))
    book = openpyxl.Workbook()
    book.active.append(("x0", "y"))
    book.active.append(("a", " b"))
    for line in range(3, 30_000):
        book.active[f"XFD{line}"].number_format = "0"
    book.save(tmp_path / "p.xlsx")
    program = f"""
import re
from sweeper import Job
from sweeper.planning.planner import make_plan
for pairs, rows in (
    ({{"corpus": "{tmp_path}/c.txt", "wrapped": True}}, 10),
    ({{"file": "{tmp_path}/p.xlsx"}}, 1),
    ({{"states": 200, "targets": "uniform", "per_state": 50000}}, 10),
):
    assert make_plan(Job(pairs=pairs, limit=10)).pair_count == rows
    print(re.search("VmHWM:(.*)kB", open("/proc/self/status").read())[1])
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    after_corpus, _, at_the_end = (1024 * int(line) for line in done.stdout.split())
    assert after_corpus < 1e9
    assert at_the_end < 1.5e9
