"""What a report gives to a paper: warnings, the LaTeX table, and figures that can be compared."""

import polars as pl
import pytest

from sweeper import InputError, open_run
from sweeper.config.record import read_identity
from sweeper.report import aggregates
from sweeper.report.breakdowns import make_column_section
from sweeper.report.charts import CHARTS
from sweeper.report.comparison import describe_widest_gap, list_differences
from sweeper.report.names import name_subjects
from sweeper.report.ranking import format_answer
from sweeper.report.summary import format_share
from sweeper.report.wording.prompts import offer_prompt
from sweeper.results.paired import compare_runs, correct_for_many
from tests.support.reports import FIXTURE, altered, imported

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


def make_imports(folder, *lengths):
    """A run for each list of its pairs' k."""
    return [
        imported(
            folder / f"{number}.csv", [("x", [n], "y", [1], [2] * k) for n, k in enumerate(ks)]
        )
        for number, ks in enumerate(lengths)
    ]


def test_the_widest_gap_names_the_run_that_reaches_more(tmp_path):
    runs = make_imports(tmp_path, [3] * 30 + [1] * 10, [2] * 20 + [1] * 20, [3] * 29 + [1] * 11)
    slow, quick, alike = name_subjects(runs, labels=["slow", "quick", "alike"])
    for couple in ((slow, quick), (quick, slow)):
        line = describe_widest_gap(*couple, compare_runs([couple]))
        assert "k ≤ 2: quick reaches 75.0 points more than slow (95% interval 5" in line
    assert "at no k beyond noise" in describe_widest_gap(slow, alike, compare_runs([(slow, alike)]))


def test_holms_correction_steps_down_and_skips_nulls():
    corrected = correct_for_many(pl.Series([0.04, None, 0.01, 0.03, 0.6]))
    assert corrected.to_list() == pytest.approx([0.09, None, 0.04, 0.09, 0.6])


@pytest.mark.parametrize(
    ("beyond_noise", "ending"),
    [
        ([False, True, False], "The other 2 differences are within noise."),
        ([True, True, False], "The other difference is within noise."),
        ([True, True, True], "b is easier to steer than c: beyond noise, and beyond the audits."),
    ],
)
def test_a_studys_answer_counts_the_differences_within_noise(beyond_noise, ending):
    couples = pl.DataFrame({"easier": [*"aab"], "harder": [*"bcc"], "beyond_noise": beyond_noise})
    comparisons = couples.with_columns(pairs=30, beyond_audits="beyond_noise")
    assert format_answer({"a": 1, "b": 2, "c": 3}, comparisons)[-1] == ending


@pytest.mark.parametrize("labels", [["a"], ["a", "a"], ["a", ""], ["a", "b", "c"]])
def test_each_run_needs_a_label_of_its_own(tmp_path, labels):
    with pytest.raises(InputError, match="a different --label for each run"):
        name_subjects(make_imports(tmp_path, [1], [2]), labels=labels)


def test_a_split_curve_names_ties_and_doubts_few_pairs(tmp_path):
    (answer,) = make_column_section(name_subjects(make_imports(tmp_path, [1, 1, 3])), "row").answer
    assert "“0”, “1” (mean k 1.00, 2 pairs), and the hardest “2” (mean k 3.00, 1 pair)" in answer
    assert answer.endswith("may be chance.")


def test_copying_a_prompt_that_cannot_be_typed_gives_its_ids():
    row = {"prompt": " a", "prompt_ids": [3, 4]}
    copied = [offer_prompt(row | {"typeable": verdict}).exact for verdict in (True, False)]
    assert copied == [" a", "[3, 4]"]
