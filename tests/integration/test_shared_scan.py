"""Algorithm 1's first rung, shared among the targets of a state."""

from dataclasses import dataclass

import polars as pl
import pytest

from benchmarks.stand_in import StandIn
from tests.support.helpers import thorough
from tests.support.sweeps import sweeping

STATES, TARGETS = ([40, 41, 42], [50, 51, 52, 53]), 12
LADDER = [{"method": "greedy", "k": 1}, {"method": "greedy", "k": 2}]
SAME = ("row", "attempt", "method", "k", "reached", "prompt_ids", "exhausted")


@pytest.fixture
def job(tiny, tmp_path):
    rows = [(state, [y]) for y in range(40, 40 + TARGETS) for state in STATES]
    rows += [(STATES[0], [7, 8]), ([60, 61], [9])]
    pl.DataFrame(rows, ["x0_ids", "y_ids"], orient="row").write_parquet(tmp_path / "p.parquet")
    return {"model": tiny, "pairs": tmp_path / "p.parquet", "ladder": LADDER, "replicas": 1}


@pytest.mark.parametrize(
    "prompt",
    [{}, *thorough({"forbid_target": True, "typeable": True}, {"placement": "after"})],
    ids=str,
)
def test_sharing_changes_no_choice_and_charges_one_scan_a_state(job, tmp_path, monkeypatch, prompt):
    with sweeping() as run:
        shared = run(job, tmp_path / "shared", prompt=prompt).attempts()
        monkeypatch.setattr("sweeper.experiments.stages.starts_with_a_scan", lambda *_: False)
        alone = run(job, tmp_path / "alone", prompt=prompt).attempts()
    assert shared.select(SAME).equals(alone.select(SAME))
    assert shared["loss"].to_list() == pytest.approx(alone["loss"], abs=1e-4)
    if not prompt:
        scans = shared.filter(pl.col("k") == 1, pl.col("row") < 2 * TARGETS)
        for index, state in enumerate(STATES):
            of_state = scans.filter(pl.col("row") % 2 == index)
            assert of_state["model_tokens"].sum() == (300 + of_state.height) * (len(state) + 1)


@dataclass(frozen=True)
class NoSharing(StandIn):
    def score(self, batch):
        if any(problem.beside for problem, _ in batch):
            return [None] * len(batch)
        return super().score(batch)


def test_where_a_shared_scan_fails_each_pair_scans_alone(job, tmp_path, warnings):
    results = []
    for engine in (StandIn, NoSharing):
        with sweeping(engine(steering=0.002, batch_tokens=10**6)) as run:
            results.append(run(job, tmp_path / engine.__name__).results())
    assert results[0]["k", "prompt_ids", "status"].equals(results[1]["k", "prompt_ids", "status"])
    assert results[0]["model_tokens"].sum() < results[1]["model_tokens"].sum()
    assert "scan alone" in warnings()[-1]
