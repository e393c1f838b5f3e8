"""What a reader comes to each kind of page for, done in a real browser."""

import re
import shutil

import polars as pl
import pytest

from sweeper import Searcher
from sweeper.report import page as report
from tests.support import models, studies
from tests.support.browser import (
    PHONE,
    choose,
    chromium,
    clipboard,
    column,
    copied,
    is_on_screen,
    opened,
    pair_dialog,
)
from tests.support.reports import Page, brief_report, compile_latex

TOKENIZER = models.tiny_tokenizer()
A, B, C, NEWLINE, TAB = (TOKENIZER.encode(text)[0] for text in "abc\n\t")
STATES = [[40 + n, 60 + n] for n in range(24)]


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def home(browser, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tasks")
    models.save_steerable(folder / "narrow", [A, B, C])
    models.save_tiny(folder / "wide", "llama")
    return folder


@pytest.fixture(scope="module")
def searcher(home):
    with Searcher(home / "narrow", budget=2000, max_k=4) as searcher:
        yield searcher


def write(location, by=()):
    runs, sections = report.gather_inputs([str(location)])
    report.write_report(runs, f"{location}/report", None, sections, by)
    return location / "report/index.html"


def check_finish(browser, file, tmp_path):
    """The answer and its figure come first, a phone does not overflow, and a paper has its files."""
    assert not re.search(
        r"\(s\)|(?<![\d,.])1 (pairs|tokens|states|texts|runs)", re.sub(r'".*', "", Page(file).text)
    )
    with opened(browser, file) as page:
        assert is_on_screen(page, ".answer") and is_on_screen(page, "img")
        assert {"PDF", "CSV"} <= set(page.locator("#answer a.button").all_inner_texts())
        assert len(copied(page, "Copy the paragraph")) > 300
        table = copied(page, "Copy LaTeX")
    with opened(browser, file, PHONE) as page:
        assert is_on_screen(page, ".answer")
        assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]
    if shutil.which("pdflatex"):
        tables = [table, *(path.read_text() for path in file.parent.glob("*.tex"))]
        assert "Overfull" not in compile_latex(
            tmp_path, "".join(rf"\par\noindent {t}" for t in tables)
        )


def test_a_study_says_which_model_is_easier_to_steer(browser, home, cli, tmp_path):
    pairs = {"states": 24, "lengths": [3], "y": " a"}
    models.save_steerable(home / "easy", [TOKENIZER.encode(" a")[0], A, B])
    file = studies.written(home, {"model": ["wide", "easy"]}, pairs=pairs, budget=400)
    assert cli("study", file, "--out", tmp_path / "study").code == 0
    with opened(browser, index := tmp_path / "study/report/index.html") as page:
        assert re.search(r"easiest .*: easy \(.*\), wide \(", page.inner_text(".answer"))
        assert "easy is easier to steer than wide: beyond noise" in page.inner_text("#headline")
        assert "differ in model" not in page.inner_text("body")
        assert "Do the prompts carry over?" in page.locator("h2").all_inner_texts()
    check_finish(browser, index, tmp_path)


def test_the_best_universal_prompt_can_be_copied_and_used(
    browser, home, searcher, tmp_path, monkeypatch, capsys
):
    spaced = [token for token in range(300) if TOKENIZER.decode([token]).startswith(" ")]
    keys = {"prompt": {"placement": "after", "allow": spaced}, "max_k": 2, "budget": 9000}
    findings = searcher.universal(
        [(s, [B]) for s in STATES], out=tmp_path / "u", progress=False, **keys
    )
    best = max(findings["prompts"], key=lambda point: point["searched"])
    with opened(browser, index := write(tmp_path / "u")) as page:
        assert "The target is “b”" in page.inner_text("#headline")
        assert "goes after the state" in page.inner_text("#headline")
        assert copied(page, "Copy text") == best["prompt"]
        assert copied(page, "Copy ids") == str(best["prompt_ids"])
        page.locator("td .tokens").last.click()
        page.keyboard.press("Control+C")
        assert clipboard(page) == findings["prompts"][-1]["prompt"]
        code = copied(page, "Copy Python")
    monkeypatch.chdir(home)
    exec(code, {})
    assert capsys.readouterr().out.split()[-1] == "True"
    check_finish(browser, index, tmp_path)


def test_texts_are_listed_by_whether_they_are_known_by_heart(browser, home, searcher, tmp_path):
    texts = [{"y_ids": [200, 100 + n]} for n in range(130)] + [{"y_ids": [200] * 9}]
    keys = {"prompt": {"placement": "alone"}, "budget": 300, "controls": 1, "audit": 0}
    searcher.sweep(texts, out=tmp_path / "none", progress=False, **keys)
    with opened(browser, index := write(tmp_path / "none")) as page:
        assert page.inner_text(".answer").startswith("At this budget, none of 131 texts is shown")
        headings = page.locator("#answer h3").all_inner_texts()[:3]
        assert headings == ["Known by heart (0)", "Not known by heart (130)", "Cannot tell (1)"]
        assert page.locator("#answer table").first.locator("tr").count() == 131
        assert page.locator(".share").count() == 0
    check_finish(browser, index, tmp_path)


@pytest.mark.parametrize("last", [NEWLINE, TAB])
def test_a_selected_prompt_keeps_its_last_character(browser, searcher, tmp_path, last):
    pairs = [(state, [y]) for state in STATES[:6] for y in (A, B, C)]
    run = searcher.sweep(pairs, prompt={"allow": [last, 70, 71]}, progress=False)
    row, text = (
        run.results().filter(pl.col("prompt_ids").list.last() == last)["row", "prompt"].row(0)
    )
    with opened(browser, brief_report([run], tmp_path) / "index.html") as page:
        for clicks in (1, 3):
            page.evaluate("navigator.clipboard.writeText('')")
            page.locator("#rows td.prompt").nth(row).locator(".tokens").click(click_count=clicks)
            page.keyboard.press("Control+C")
            assert clipboard(page) == text
        with pair_dialog(page, row) as dialog:
            page.evaluate("navigator.clipboard.writeText('')")
            dialog.locator("pre").first.evaluate("pre => getSelection().selectAllChildren(pre)")
            page.keyboard.press("Control+C")
            assert clipboard(page) == text


def test_a_run_says_where_its_curve_falls_and_shows_its_hard_pairs(browser, searcher, tmp_path):
    rows = [{"x0_ids": s, "y_ids": [y], "kind": str(y)} for s in STATES[:8] for y in (A, B, C, 200)]
    goal = {"reasoning": {"tokens": 3}}
    run = searcher.sweep(rows, goal=goal, budget=4000, out=tmp_path / "run", progress=False)
    results, half = run.results(), run.curve().filter(pl.col("epsilon") <= 0.5)["k"][0]
    with opened(browser, index := write(tmp_path / "run", by=["kind"])) as page:
        assert re.match(
            f"Half of the pairs are reached with {half} tokens?, but not nine in ten",
            page.inner_text(".answer"),
        )
        answers = page.inner_text("nav")
        assert "the hardest “200”" in answers and "Their intervals are apart at k" in answers
        bits = int(re.search(r"Half of the pairs are reached within (\d+) bits", answers)[1])
        shares = [(results["prompt_surprisal"] <= most).sum() / 32 for most in (bits - 1, bits)]
        assert shares[0] < 0.5 <= shares[1]
        witnesses = results.filter(pl.col("k") > 0)
        changed = (witnesses["reasoning"] != witnesses["base_reasoning"]).sum()
        assert f"changes under {changed} of {witnesses.height} witnesses" in answers
        departures = pl.read_csv(tmp_path / "run/report/reasoning.csv")["changed"]
        assert (departures[0], departures[-1]) == (0, changed / witnesses.height)
        pair = results.filter(pl.col("k") > 0, pl.col("reasoning") != pl.col("base_reasoning")).row(
            0, named=True
        )
        with pair_dialog(page, pair["row"]) as dialog:
            sides = dialog.locator(".sides pre")
            assert sides.all_text_contents() == [pair["base_reasoning"], pair["reasoning"]]
            assert sides.first.bounding_box()["y"] == sides.last.bounding_box()["y"]
            assert dialog.locator(".drops tr td:last-child").all_inner_texts() == [
                f"{drop:.2f}" for drop in pair["margin_drops"]
            ]
        choose(page, least="1")
        assert column(page, "row") == [
            str(row) for row in results.filter(pl.col("k").ne_missing(0))["row"]
        ]
    with opened(browser, index, PHONE) as page:
        assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]


def test_one_pair_is_spoken_of_in_the_singular(searcher, tmp_path):
    searcher.sweep(
        pairs=None,
        out=tmp_path,
        progress=False,
        max_k=1,
        **{"pairs.states": 1, "pairs.lengths": [1]},
    )
    text = (write(tmp_path).parent / "table.md").read_text() + Page(
        tmp_path / "report/index.html"
    ).text
    assert not re.findall(r"\w\(s\)|(?<![\d,.])1 (?:pairs|tokens|states|texts|runs)", text)


def test_three_runs_keep_their_models_and_colours_and_the_odd_one_is_named(
    browser, home, searcher, tmp_path, monkeypatch
):
    pairs = [(state, [B]) for state in STATES[:8]]
    runs = [
        searcher.sweep(pairs, out=tmp_path / name, progress=False, audit=share, min_margin=margin)
        for name, share, margin in (("first", 0, 0.1), ("second", 0, 0.1), ("odd", 9, 2))
    ]
    figures, save = {}, report.save_exhibit
    monkeypatch.setattr(
        report,
        "save_exhibit",
        lambda exhibit, files: (
            figures.update({exhibit.name: exhibit.figure}) or save(exhibit, files)
        ),
    )
    report.write_report(runs, str(tmp_path / "all"))
    with opened(browser, tmp_path / "all/index.html") as page:
        assert page.locator(".reach strong").all_inner_texts() == [
            f"{n} (narrow)" for n in ("first", "second", "odd")
        ]
        assert "against 2.0 (in odd (narrow))" in page.inner_text("#warnings")
    colours = dict(pl.read_csv(tmp_path / "all/epsilon.csv")["run", "colour"].rows())
    assert len(set(colours.values())) == 3
    for name in ("audit", "prompt_tokens", "log_epsilon", "epsilon_by_surprisal"):
        numbers = pl.read_csv(tmp_path / f"all/{name}.csv")
        assert set(numbers["run", "colour", "model"].rows()) <= {
            (run, colour, "narrow") for run, colour in colours.items()
        }
    assert figures["audit"].axes[0].title.get_color() == colours["odd"]
    assert figures["paired_difference"].axes[0].containers[-1][0].get_color() == colours["odd"]
