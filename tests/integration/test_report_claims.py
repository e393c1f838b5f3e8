"""A report claims only what its runs show, and says nothing of the machine."""

import base64
import getpass
import json
import re
import shutil
import socket
from dataclasses import replace
from unittest.mock import patch

import polars as pl
import pytest
import torch

from sweeper import Searcher, open_run
from sweeper.core.errors import Failure
from sweeper.experiments.stages import ClimbStage
from sweeper.report import compression, study
from sweeper.report.names import name_subjects
from sweeper.report.page import write_report
from sweeper.report.views import show_witnesses
from sweeper.report.wording.compression import format_compression
from sweeper.report.wording.universal import format_universal, tabulate_universal
from sweeper.results.compression import judge_texts
from sweeper.results.paired import compare_runs, join_by_text
from sweeper.results.study import Study
from sweeper.store.columns import make_nulls
from sweeper.store.study import StudyMember
from tests.support import models
from tests.support.reports import FIXTURE, brief_report, imported, with_manifest

SAID = [40, 41, 42, 43, 44, 45]
"""All that the model says."""
UNSAID = [{"y_ids": [60, 61, 62]}, {"y_ids": list(range(60, 72))}]
ALLOWED = [100, 101, 102]
ALONE = {"prompt": {"placement": "alone", "allow": ALLOWED}, "controls": 0, "progress": False}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("claims")


@pytest.fixture(scope="module")
def model(home):
    return models.save_steerable(home / "model", SAID)


@pytest.fixture(scope="module")
def searcher(model):
    return Searcher(model)


def failing(target, message):
    """Makes the pairs with this target fail, after their first searches."""
    finish = ClimbStage.finish

    def finish_or_fail(sweep, key, attempt):
        if sweep._open[key].given.target == target and attempt.k > 1:
            return sweep.fail(key, Failure(message))
        return finish(sweep, key, attempt)

    return patch.object(ClimbStage, "finish", finish_or_fail)


@pytest.fixture(scope="module")
def texts(model):
    """The first is the two tokens that the model says after one that is allowed."""
    weights, ids = models.load(model), [ALLOWED[0]]
    for _ in range(2):
        ids.append(int(weights(torch.tensor([ids])).logits[0, -1].argmax()))
    return [{"y_ids": ids[1:]}, *UNSAID]


@pytest.fixture(scope="module")
def thorough(searcher, texts, home):
    return searcher.sweep(texts, out=home / "thorough", max_k=11, budget=5000, **ALONE)


@pytest.fixture(scope="module")
def short(searcher, texts, home):
    return searcher.sweep(texts, out=home / "short", max_k=4, budget=5000, **ALONE)


def test_a_text_does_not_compress_only_if_a_length_that_could_show_it_was_tried(thorough, short):
    assert judge_texts(thorough)["compresses", "ratio"].rows() == [(True, 2), *[(False, 0)] * 2]
    assert judge_texts(short)["compresses", "ratio"].rows() == [(True, 2), (False, 0), (None, None)]
    words = " ".join(format_compression(short))
    for phrase in (
        "1 of 3 texts compress, having a prompt shorter than themselves, and 1 does not",
        "the run cannot tell: for 1, max_k is too small",
        "between 33.3% and 66.7% (95% interval 0.8% to 99.2%)",
        "only the 2 texts for which the run can tell, the mean compression ratio is 1.00",
        "Over all 3, it is at least 0.67",
    ):
        assert phrase in words
    assert "cannot tell" not in " ".join(format_compression(thorough))


@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        ({"max_k": 11, "budget": 60}, "the budget ran out"),
        ({"ladder": [{"method": "random", "k": 12}], "budget": 500}, "the ladder has no rung"),
        ({"max_k": 11, "budget": 5000}, "the search failed"),
    ],
)
def test_a_run_says_why_it_cannot_tell(searcher, tmp_path, keys, reason):
    with failing(tuple(UNSAID[1]["y_ids"]) if "failed" in reason else (), "RuntimeError: no"):
        run = searcher.sweep(UNSAID[1:], out=tmp_path, **keys, **ALONE)
    (verdict,) = format_compression(run)[:1]
    assert verdict.startswith(
        f"The run cannot tell whether any of its texts compress: for 1, {reason}"
    )
    assert "mean" not in " ".join(format_compression(run))


def test_runs_are_compared_on_the_texts_for_which_both_can_tell(thorough, short, tmp_path):
    brief_report([thorough, short], tmp_path)
    ratios = pl.read_csv(tmp_path / "compression.csv").filter(run="short")
    assert ratios["compresses", "ratio", "cannot_tell"].row(2) == (None, None, "max_k is too small")
    assert pl.read_csv(tmp_path / "compression_by_text.csv")["change"].to_list() == [0, 0, None]
    page = (tmp_path / "index.html").read_text()
    assert "<td>max_k is too small</td>" in page
    assert "of the 2 texts for which both can tell" in page
    assert "(95% interval +0.00 to +0.00)" not in page


def test_ratios_of_two_tokenizers_are_not_subtracted(thorough, short):
    _, by_text = compression.make_sections(
        name_subjects([thorough, with_manifest(short, tokenizer="another")])
    )
    assert "mean ratio" not in by_text.answer[0]
    assert by_text.exhibits[0].numbers["change"].count() == 0


def study_of(folder, results, longest=lambda model: 10):
    """`results` has each run's ks by its model and seed, or None if it was never started."""
    members, job = [], {"pairs": {"states": 10}, "limit": None}
    runs = {}
    for (model, seed), ks in results.items():
        members.append(StudyMember(name := f"{model}{seed}", {"model": model, "seed": seed}, job))
        if ks is not None:
            rows = [("", [seed, n], "", [1], k and [2] * k) for n, k in enumerate(ks)]
            table, lengths = imported(folder / f"{name}.csv", rows), range(longest(model) + 1)
            runs[name] = run = with_manifest(
                table,
                job=job,
                lengths=list(lengths),
                identity=table.manifest["identity"] | {"seed": seed},
            )
            status = run.status() | {"model_tokens": 1}
            run.status = lambda status=status: status
    made = Study(str(folder), members)
    vars(made)["runs"] = runs
    return made


def numbers_of(section, name):
    return next(exhibit.numbers for exhibit in section.exhibits if exhibit.name == name)


HARD, EASY = [1] * 2 + [None] * 8, [1] * 9 + [None]


@pytest.mark.parametrize("fault", ["missing", "unfinished", "refused", "not yet grown"])
def test_means_over_seeds_are_over_the_same_pairs(tmp_path, fault):
    results = {("a", 0): HARD, ("a", 1): EASY, ("b", 0): HARD, ("b", 1): EASY}
    made = study_of(tmp_path, results | ({("b", 1): None} if fault == "missing" else {}))
    if fault == "unfinished":
        made.runs["b1"].status()["pending"] = 5
    elif fault == "refused":
        made.members[-1].error = "It holds a different job."
    elif fault == "not yet grown":
        made.members[-1].job = {"pairs": {"states": 20}, "limit": None}
    section = study.make_section(made, [1])
    spread, plot = (numbers_of(section, name) for name in ("study_over_seeds", "study_by_model"))
    assert spread["model", "seeds"].rows() == [("a", 1), ("b", 1)]
    assert spread["reach_1"].to_list() == plot["reach_1"].to_list() == pytest.approx([0.2, 0.2])
    assert "leave out seed 1" in " ".join(section.lines)


def test_seeds_that_agree_are_not_taken_for_certainty(tmp_path):
    results = {("a", 0): EASY, ("a", 1): EASY, ("b", 0): HARD, ("b", 1): EASY}
    _, agreeing, differing = study.make_section(study_of(tmp_path, results), [1]).tables[-1].cells
    assert agreeing[2:4] == ["90.0% (68.3% to 98.8%)", "2.00"]
    assert differing[2].startswith("55.0% ± 49.5% (")


@pytest.mark.parametrize(
    ("slack", "is_beyond", "phrase"),
    [
        (None, None, "with no audit"),
        (0.1, True, "and beyond the audits"),
        (0.9, False, "within what the audits"),
    ],
)
def test_a_study_says_which_gaps_are_beyond_noise_and_the_audits(
    tmp_path, slack, is_beyond, phrase
):
    nearly = [1] * 8 + [None] * 2
    ks = {"hard": HARD, "easy": EASY, "nearly": nearly}
    made = study_of(tmp_path, {(name, seed): ks[name] for name in ks for seed in (0, 1)})
    for run in made.runs.values() if slack else ():
        points = [
            p | {"audited": p["epsilon"], "low": p["epsilon"] - slack}
            for p in run.status()["curve"]
        ]
        run.status()["audit"] = {"curve": points, "sampled": 5}
    section = study.make_section(made)
    assert "easy (2.00), nearly (3.00), hard (9.00)" in section.answer[0]
    assert phrase in section.answer[1]
    assert numbers_of(section, "study_comparisons")[
        "easier", "harder", "beyond_noise", "beyond_audits"
    ].rows() == [
        ("easy", "nearly", False, False),
        ("easy", "hard", True, is_beyond),
        ("nearly", "hard", True, is_beyond),
    ]
    assert numbers_of(section, "study_comparisons")["p_corrected"].to_list() == pytest.approx(
        [0.5, 3 / 2**13, 2 / 2**11]
    )


def test_a_smaller_max_k_does_not_lower_mean_k(tmp_path):
    results = {("a", 0): [1, None, None], ("b", 0): [1, 8, None]}
    made = study_of(tmp_path, results, {"a": 2, "b": 10}.get)
    assert numbers_of(study.make_section(made), "study")["mean_k"].to_list() == [7 / 3] * 2


def test_models_in_folders_of_one_name_are_not_averaged(tmp_path):
    made = study_of(tmp_path, {("a", 0): HARD, ("b", 0): EASY})
    for member in made.members:
        member.values["model"] = "./final"
    spread = numbers_of(study.make_section(made, [1]), "study_over_seeds")
    assert spread["model", "seeds"].rows() == [("final (1)", 1), ("final (2)", 1)]


def test_a_model_in_memory_is_not_named_as_a_revision_of_its_source(model, tmp_path):
    loaded = models.load(model)
    loaded.name_or_path = "maker/base"
    loaded.lm_head.weight.data *= 2
    searcher = Searcher(loaded, models.tiny_tokenizer(), budget=200)
    run = searcher.sweep([("a", "b")], out=tmp_path / "run", progress=False)
    report = brief_report([open_run(FIXTURE), run], tmp_path / "report")
    table = re.sub(r"(\\allowbreak)?\{\}", "", (report / "table.tex").read_text())
    page = re.sub("<pre>.*?</pre>", "", (report / "index.html").read_text(), flags=re.S)
    assert r"\raggedright an in-memory model loaded from base &" in table
    assert "and an in-memory model loaded from maker/base</h1>" in page
    assert "may have been changed since" in page
    assert "maker/base at" not in table + page


def test_states_that_differ_by_a_leading_space_are_paired_once_across_tokenizers():
    def make_rows(tokenizer, states):
        ids = [f"{tokenizer}{n}" for n in range(len(states))]
        rows = pl.DataFrame({"x0": list(states), "k": list(states.values()), "pair_id": ids})
        nothing = make_nulls("y_any", "y_weights", "messages", "choices", "prefill")
        return rows.with_columns(*nothing, state_id="pair_id", y=pl.lit("."))

    first = make_rows("a", {" sea": 1, "    return": 2, " sky": 1, "sky": 2, "  rain": 1})
    other = make_rows("b", {"sea": 1, "   return": 2, "sky": 2, "rain": 1})
    for sides in ((first, other), (other, first)):
        assert sorted(join_by_text(*sides)["k", "k_right"].rows()) == [(1, 1), (2, 2), (2, 2)]


def test_four_discordant_pairs_do_not_rule_out_no_difference(tmp_path):
    runs = [
        imported(
            tmp_path / name, [("", [n], "", [1], [2] if n >= misses else None) for n in range(25)]
        )
        for name, misses in (("a.csv", 0), ("b.csv", 4))
    ]
    point = compare_runs([name_subjects(runs)[::-1]]).points.filter(k=1).row(0, named=True)
    assert point["low"] < 0 < point["difference"] == 0.16


def test_an_untypeable_prompt_is_printed_with_a_mark_and_its_ids(searcher, tmp_path, capsys):
    broken_bytes = [n for n in range(256) if models.tiny_tokenizer().decode([n]) == "\ufffd"]
    keys = {**ALONE, "prompt": {"placement": "alone", "allow": broken_bytes}, "budget": 5000}
    run = searcher.sweep(
        [{"y_ids": [token]} for token in SAID], out=tmp_path / "run", max_k=1, **keys
    )
    witness = run.results().filter(k=1, typeable=False).row(0, named=True)
    show_witnesses(run)
    report = brief_report([run], tmp_path / "report")
    markdown = (report / "table.md").read_text().replace("\\", "")
    for text in (capsys.readouterr().out, run._repr_html_(), markdown):
        assert re.search(r"\(ids only: \[\d+\]\)", text)
        assert "gives other tokens" in text
    assert f"(ids only: {witness['prompt_ids']})" in markdown
    assert not pl.read_csv(report / "compression.csv")["typeable"].any()


@pytest.mark.parametrize("typeable", [True, False, None])
def test_a_universal_prompt_is_marked_unless_it_can_be_typed(typeable):
    point = {"k": 2, "prompt": "ab", "prompt_ids": [64, 65], "typeable": typeable, "searched": 1}
    findings = {"prompts": [point | {"held_out": None, "per_pair": None}], "held_out_rows": []}
    findings |= {"goal": "it is said", "pairs": 1, "lengths_left": 0, "model_tokens": 1}
    prompt = "ab (ids only)" if typeable is False else "ab"
    assert tabulate_universal(findings)[1][-2:] == [prompt, "[64, 65]"]
    assert ("ids." in " ".join(format_universal(findings))) == (not typeable)


def published_text(report):
    """Every file, and every file that the page holds. Compressed streams could match by chance."""
    files = [path.read_bytes() for path in report.iterdir()]
    page = (report / "index.html").read_bytes()
    files += map(base64.b64decode, re.findall(rb'base64,([^"]*)"', page))
    opaque = rb'base64,[^"]*|stream\n.*?endstream|IDAT.*IEND'
    return "\n".join(re.sub(opaque, b"", data, flags=re.S).decode("latin-1") for data in files)


@pytest.fixture
def private(monkeypatch, home):
    """What must not be published."""
    monkeypatch.setattr(getpass, "getuser", lambda: "mrowan")
    monkeypatch.setattr(socket, "gethostname", lambda: "node17.lab.example")
    return re.compile(f"{re.escape(str(home.parent))}|mrowan|node17|Traceback|in my_hook")


def error_text(folder):
    return (
        f"OSError: mrowan@node17 cannot read '{folder}/a b/scores.bin'\n"
        f'Traceback (most recent call last):\n  File "{folder}/m.py", line 3, in my_hook\n    f()\n'
    )


OWN_SEARCH = """
from sweeper.search.methods.registry import find_method

def search(context, table):
    yield from find_method("random")(context)
"""


def test_a_report_holds_no_path_host_user_or_traceback(searcher, tmp_path, private):
    (pairs := tmp_path / "pairs.jsonl").write_text('{"x0": "/usr/share/my state", "y": "z"}')
    (tmp_path / "published_search.py").write_text(OWN_SEARCH)
    rung = {"method": "published_search:search", "k": 2, "params": {"table": str(pairs)}}
    keys = {"budget": 200, "progress": False}
    with failing(tuple(models.tiny_tokenizer().encode("z")), error_text(tmp_path)):
        failed = searcher.sweep(
            str(pairs), out=tmp_path / "a" / "run", ladder=[rung], search_path=str(tmp_path), **keys
        )
    other = searcher.sweep(str(pairs), out=tmp_path / "mrowan" / "run", **keys)
    # As a folder was written before its paths were cut.
    path = shutil.copytree(other.location, tmp_path / "old") / "manifest.json"
    manifest = json.loads(path.read_text())
    manifest["job"] |= {"model": str(tmp_path / "model"), "out": str(tmp_path / "old")}
    manifest["model"]["name"] = str(tmp_path / "model")
    path.write_text(json.dumps(manifest | {"format_version": 2}))
    runs = [failed, other, open_run(path.parent)]
    report = brief_report(runs, tmp_path / "report", figures=["epsilon"])
    text = published_text(report)
    assert not re.findall(f".{{0,40}}(?:{private.pattern}).{{0,60}}", text)
    for kept in ("cannot read \\u0027./scores.bin", "/usr/share/my state", "search_path=FOLDER"):
        assert kept in text
    assert set(pl.read_csv(report / "epsilon.csv")["run"]) == {"a/run", "[user]/run", "old"}


def test_a_studys_errors_are_published_without_the_machine(tmp_path, private):
    member = StudyMember("seed=0", {"seed": 0}, {}, error_text(tmp_path))
    made = Study(str(tmp_path), [member, replace(member, name="seed=1")])
    (tmp_path / "seed=1").mkdir()
    (tmp_path / "seed=1" / "manifest.json").write_text("damaged")
    write_report([], str(report := tmp_path / "report"), more=[study.make_section(made)])
    assert not private.findall(text := published_text(report))
    assert "./scores.bin" in text
    assert "cannot be read" in text
