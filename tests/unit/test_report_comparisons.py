"""What a report gives to a paper: warnings, the LaTeX table, and figures that can be compared."""

import polars as pl
import pytest

from sweeper import open_run
from sweeper.config.record import read_identity
from sweeper.report import aggregates
from sweeper.report.comparison import list_differences
from sweeper.report.figures import CHARTS
from sweeper.report.names import name_subjects
from sweeper.report.summary import format_share
from tests.support.reports import FIXTURE, altered

OTHER_VALUES = {
    "min_margin": 0.5,
    "prompt.allow": [1, 2],
    "prompt.forbid": [3],
    "goal.temperature": 0.5,
    "pairs": "12 rows with hash 0",
    "seed": 1,
    "max_k": 5,
    "bos": True,
    "tries": {"budget": 40_000, "count": 950},
    "a later key": 1,
}


@pytest.mark.parametrize("key", OTHER_VALUES)
def test_each_part_of_the_identity_gets_its_own_warning(tmp_path, key):
    other = altered(
        tmp_path / "b", lambda manifest: manifest["identity"].update({key: OTHER_VALUES[key]})
    )
    (line,) = list_differences(name_subjects([open_run(FIXTURE), other]))
    assert line.startswith(f"These runs differ in {key}: ")


def test_weights_are_compared_and_not_their_names_or_the_age_of_a_folder(tmp_path):
    def renamed(manifest):
        identity = read_identity(open_run(FIXTURE).stored.manifest)
        manifest["identity"] = identity | {"model": "a-copy at 607a30d783df"}
        manifest["model"]["name"] = "a-copy"

    def retrained(manifest):
        manifest["model"]["revision"] = "0" * 40

    same, other = altered(tmp_path / "a", renamed), altered(tmp_path / "b", retrained)
    assert list_differences(subjects := name_subjects([open_run(FIXTURE), same])) == []
    assert [subject.title for subject in subjects] == ["gpt2", "a-copy"]
    assert (
        "differ in model"
        in list_differences(subjects := name_subjects([open_run(FIXTURE), other]))[0]
    )
    assert [subject.title for subject in subjects] == ["format-1 (gpt2)", "b (gpt2)"]


def test_rounding_hides_no_exception():
    shares = (0, 0.0004, 0.5, 0.9996, 1)
    assert [format_share(share, ".1%") for share in shares] == [
        "0.0%",
        "<0.1%",
        "50.0%",
        ">99.9%",
        "100.0%",
    ]


def test_panels_share_their_axes():
    (subject,) = name_subjects([open_run(FIXTURE)])
    for name, column in (("k_by_base_rank", "base_rank"), ("epsilon_by_budget", "model_tokens")):
        chart = next(chart for chart in CHARTS if chart.name == name)
        numbers = aggregates.stack_numbers([subject], chart.numbers)
        larger = numbers.with_columns(pl.col(column) * 100, run=pl.lit("larger"))
        first, other = chart.draw(pl.concat([larger, numbers])).axes
        assert (first.get_xlim(), first.get_ylim()) == (other.get_xlim(), other.get_ylim())
        assert first.get_xlim()[1] >= larger[column].max()
