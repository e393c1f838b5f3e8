"""The benchmarks that start Ray, run as commands. No test looks at a speed or a size."""

import json
import sys

from sweeper import open_run
from tests.integration.test_benchmarks import parse_table, write_table
from tests.support import models

_FAKE_TROPT = """#!{python}
import json, sys
request = json.load(sys.stdin)
open(__file__ + ".json", "w").write(json.dumps(request))
print(json.dumps({{"k": [request["k"], None, 0], "tokens": request["tokens"], "seconds": 6}}))
"""


def run_benchmark(family, name, *arguments):
    finished = family.run(sys.executable, "-m", f"benchmarks.{name}", *arguments)
    assert finished.returncode == 0, finished.stderr
    return finished.stdout


def test_the_sweep_table_says_what_its_run_holds_and_a_rival_gets_its_tokens(
    family, tiny, tmp_path
):
    (tropt := tmp_path / "python").write_text(_FAKE_TROPT.format(python=sys.executable))
    tropt.chmod(0o755)
    options = ["--model", tiny, "--targets", "top75", "--keep", tmp_path / "kept"]
    options += ["--tropt", tropt, "--methods", "mac", "--widths", 2]
    rows = parse_table(run_benchmark(family, "search", "sweep", write_table(tmp_path), *options))
    fast, rival = rows["fast"], rows["MAC, k = 4, width 2"]
    status = (run := open_run(tmp_path / "kept/fast")).status()
    assert run.results()["base_rank"].to_list() == [0, 37, 74]
    assert fast["mean k"] == f"{run.results()['k'].fill_null(11).mean():.2f}"
    assert fast["10"] == f"{100 * status['reached'] / 3:.1f}"
    assert fast["tokens a pair"] == rival["tokens a pair"] == f"{status['model_tokens'] / 3:,.0f}"
    assert (rival["3"], rival["4"], rival["seconds a pair"]) == ("", "66.7", "2.00")
    sent_pairs = json.loads(tropt.with_suffix(".json").read_text())["pairs"]
    assert sent_pairs == list(map(list, run.results()["x0_ids", "y_ids"].rows()))


def test_the_speed_table_has_a_whole_sweep(family, tmp_path):
    model = models.save_tiny(tmp_path / "model", max_position_embeddings=128)
    printed = run_benchmark(family, "engine", "speed", write_table(tmp_path), "--model", model)
    assert parse_table(printed)["a whole sweep of 3 pairs"]["tokens a second"] != "0"
