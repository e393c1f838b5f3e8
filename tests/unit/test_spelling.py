"""Whether a prompt spells its target, and the ban on that."""

import polars as pl
import pytest

from benchmarks.stand_in import StandIn
from sweeper import RunError
from sweeper.config.job import Job
from sweeper.core.constraints import Pair
from sweeper.core.spelling import spells
from sweeper.report.wording.prompts import format_leakage
from sweeper.results.derived import spells_target
from sweeper.search import Score
from sweeper.search.climb import climb
from sweeper.search.ladders import ListedLadder, Rung
from tests.support import models
from tests.support.helpers import thorough
from tests.support.vocabularies import allowed_texts, constraints_of, vocabulary


@pytest.mark.parametrize(
    ("prompt", "target", "expected"),
    [
        (" landed", " land", True),
        ("LAND", " land", True),
        (" bowl", " bowls", True),
        (" agreeing", " agreed", True),
        (" other", " there", False),
        (" England", " land", True),
        (" bow", " bowls", False),
        (" new york", " New York", True),
        (" New", " New York", False),
        (" 1913", " 19130", False),
        (" cat", " a", False),
        ("(A)", " a", True),
        (" inn in", " in", True),
        (" 2011", " 2", False),
        ("日本語", "日本", True),
        ("so,on", ",", True),
        (".\n", "\n", True),
        (" word", "\n", False),
        (" word", " ", False),
        ("word ", " ", True),
        ("\ufffd", "\ufffd", False),
        ("", " land", False),
    ],
)
def test_what_counts_as_spelling(prompt, target, expected):
    assert spells(prompt, [target]) is expected


@pytest.mark.parametrize("target", [" land", "\n", *thorough(" a", " established", " ", ",")])
def test_the_ban_takes_out_just_the_tokens_that_spell_the_target(target):
    everything = allowed_texts()
    banned = everything - allowed_texts(target, forbid_text=True)
    assert target in banned
    assert banned == {text for text in everything if spells(text, [target])}


def given_prompts(context, *, prompts):
    yield Score(prompts)
    return prompts[-1]


def test_a_target_spelt_in_pieces_is_no_witness_even_for_a_search_of_ones_own():
    words = vocabulary(models.GPT2)
    pair, engine = Pair((1,), words.encode(" land")), StandIn(free=0, steering=1)

    def attempt(pieces, **prompt):
        ids = [token for piece in pieces for token in words.encode(piece)]
        ladder = ListedLadder((Rung(f"{__name__}:given_prompts", 2, {"prompts": [ids]}),))
        constraints = constraints_of(Job(prompt=prompt), words)
        return climb(engine, constraints, ladder, {"a": pair}, budget=None)["a"][-1]

    assert attempt([" la", "nd"], forbid_spellings=True).reached
    assert not attempt([" la", "nd"], forbid_text=True).reached
    assert attempt([" la", " n"], forbid_text=True).reached
    with pytest.raises(RunError, match="is not allowed"):
        attempt([" England", "."], forbid_text=True)


def test_the_column_covers_every_target_and_is_null_without_a_text():
    rows = pl.DataFrame(
        [
            (1, " landed", [1], " land", [2], None, None),
            (1, " yes", [1], "No", [2], ["No", "Yes"], [[2], [3]]),
            (1, "\ufffd", [2], "\ufffd", [2], None, None),
            (1, "\ufffd", [1], "\ufffd", [2], None, None),
            (0, "", [], " land", [2], None, None),
            (None, None, None, " land", [2], None, None),
        ],
        schema=["k", "prompt", "prompt_ids", "y", "y_ids", "y_any", "y_any_ids"],
        orient="row",
    )
    spelt = spells_target(rows)
    assert spelt.to_list() == [True, True, True, False, False, None]
    (line,) = format_leakage(rows.with_columns(spells_target=spelt, contains_target=False))
    assert line.startswith("75.0% of the witnesses with k ≥ 1 spell the target")
