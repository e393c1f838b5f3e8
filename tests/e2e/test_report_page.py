"""The report's page in a real browser."""

import json
import shlex
import shutil
from pathlib import Path
from unittest.mock import patch

import polars as pl
import pytest
import torch

from sweeper import Searcher, open_run
from sweeper.core.errors import Failure
from sweeper.experiments.stages import ClimbStage
from sweeper.experiments.verify import load_decoder
from sweeper.planning.request import make_request
from sweeper.report import pair_table, section
from tests.support import models
from tests.support.browser import (
    LAPTOP,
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
from tests.support.reports import FIXTURE, HOSTILE, brief_report, imported

LETTERS = "abcdef"
"""All that the model says."""
STATES = ["The sea is", " a long road", "We went home,\nand", "Rain fell on"]
TARGETS = ["a", "b", "c", "ad", "fe", "zzz"]


def ids_of(text):
    return models.tiny_tokenizer().encode(text, add_special_tokens=False)


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("page")


@pytest.fixture(scope="module")
def model(home):
    folder = home / "it's-a-model"
    models.save_steerable(folder, [0, *(ids_of(letter)[0] for letter in LETTERS)])
    # A replay must not follow this, as the search did not.
    (folder / "generation_config.json").write_text('{"eos_token_id": 0, "suppress_tokens": [65]}')
    return str(folder)


@pytest.fixture(scope="module")
def run(browser, home, model):
    """It takes the browser so as not to search for tests that will be skipped."""
    by_name = Searcher(model)

    def run(name, pairs=None, searcher=by_name, **keys):
        pairs = pairs or [(x0, y) for x0 in STATES for y in TARGETS]
        keys = {"budget": 1500, "max_k": 4, **keys}
        return searcher.sweep(pairs, out=home / name, progress=False, **keys)

    return run


@pytest.fixture(scope="module")
def first(run):
    return run("first")


@pytest.fixture(scope="module")
def alone(first, home):
    return brief_report([first], home / "alone", figures=["epsilon"]) / "index.html"


@pytest.fixture(scope="module")
def several(run, first, home):
    """A finished run, one with failures, an unfinished one, and an imported table."""
    finish = ClimbStage.finish

    def failing(sweep, key, attempt):
        if sweep._open[key].given.target == tuple(ids_of("zzz")):
            return sweep.fail(key, Failure(f"RuntimeError: {HOSTILE[0]}"))
        return finish(sweep, key, attempt)

    def stopping(sweep, key, attempt):
        if sweep.remaining == 2:
            raise KeyboardInterrupt
        finish(sweep, key, attempt)

    with patch.object(ClimbStage, "finish", stopping), pytest.raises(KeyboardInterrupt):
        run("unfinished")
    with patch.object(ClimbStage, "finish", failing):
        broken = run("broken", min_margin=0.5, prompt={"allow": list(range(100, 200))})
    unfinished = open_run(home / "unfinished")
    table = [(text, [5 + n], text, [9], [7] * n or None) for n, text in enumerate(HOSTILE)]
    runs = [first, broken, unfinished, imported(home / "<b>&$\\x$.csv", table)]
    figures = ("epsilon", "epsilon_by_target_length")
    return runs, brief_report(runs, home / "several", figures=figures) / "index.html"


def replayed(code, capsys, **variables):
    """The variables that the lines leave, and what they print."""
    capsys.readouterr()
    exec(code, variables)
    return variables, capsys.readouterr().out.split()


@pytest.fixture(autouse=True)
def beside_the_model(model, tmp_path, monkeypatch):
    """A report calls a local model ./name."""
    (tmp_path / Path(model).name).symlink_to(model)
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("screen", [LAPTOP, PHONE], ids=["laptop", "phone"])
def test_the_first_screen_has_the_model_its_reach_and_the_figure(browser, first, alone, screen):
    reached = first.results()["k"].count()
    assert 0 < reached < 24
    with opened(browser, alone, screen) as page:
        assert page.inner_text("h1") == "How far prompts can steer it's-a-model"
        assert page.inner_text(".share") == f"{reached / 24:.1%}"
        assert f"{reached} of 24" in page.inner_text("#headline")
        assert all(is_on_screen(page, part) for part in ("h1", "#headline", "img"))


def test_what_is_copied_of_a_witness_replays_it(browser, first, alone, model, capsys):
    results, weights = first.results(), models.load(model)
    witnesses = results.filter(pl.col("k") > 0)
    kinds = witnesses.unique(["typeable", pl.col("y_ids").list.len()], keep="first")
    assert (kinds["typeable"].n_unique(), kinds["y_ids"].list.len().max()) == (2, 2)
    with opened(browser, alone) as page:
        marked = [row for row, text in enumerate(column(page, "prompt")) if "ids only" in text]
        assert marked == [
            pair["row"]
            for pair in witnesses.to_dicts()
            if ids_of(pair["prompt"] + pair["x0"]) != pair["input_ids"]
        ]
        for pair in kinds.to_dicts():
            cell = page.locator("#rows td.prompt").nth(pair["row"])
            assert (str(pair["prompt_ids"]) in cell.inner_text()) != pair["typeable"]
            boxes = cell.locator(".token")
            pieces = (models.tiny_tokenizer().decode([token]) for token in pair["prompt_ids"])
            assert boxes.all_text_contents() == [
                f"#{token}" if "\ufffd" in piece else piece
                for token, piece in zip(pair["prompt_ids"], pieces, strict=True)
            ]
            with pair_dialog(page, pair["row"]) as dialog:
                text, ids = copied(page, "Copy text"), json.loads(copied(page, "Copy ids"))
                assert (text, ids) == (pair["prompt"], pair["prompt_ids"])
                assert ("gives the model other tokens" in dialog.inner_text()) != pair["typeable"]
                whole = json.loads(copied(page, "Copy input ids"))
                variables, printed = replayed(copied(page, "Copy Python"), capsys)
            assert whole == ids + pair["x0_ids"]
            assert weights(torch.tensor([whole])).logits[0, -1].argmax() == pair["y_ids"][0]
            assert (variables["said"], printed[-1]) == (pair["y_ids"], "True")


@pytest.mark.parametrize(
    "keys",
    [
        {"goal": {"avoid": True, "probability": 0.99}},
        {"goal": {"probability": 0.5, "temperature": 0.7}, "prompt": {"placement": "chat_after"}},
        {"goal": {"distance": 0.4, "temperature": 2}},
        {"goal": {"within": 2, "then_stop": True}},
    ],
    ids=lambda keys: "+".join(keys["goal"]),
)
def test_the_copied_lines_check_the_runs_own_goal(browser, run, tmp_path, capsys, keys):
    goal = keys["goal"]
    targets = {"y_any": ["a", "b"], "y_weights": [3, 1]} if "distance" in goal else {}
    pairs = [{"x0": x0, **(targets or {"y_any": ["a", "ab", "cd", "e"]})} for x0 in STATES]
    done = run("+".join(goal), pairs, budget=4000, **keys)
    pair = done.results().filter(pl.col("k") > 0).row(0, named=True)
    file = brief_report([done], tmp_path) / "index.html"
    with opened(browser, file) as page, pair_dialog(page, pair["row"]):
        code = copied(page, "Copy Python")
    variables, printed = replayed(code, capsys)
    assert printed[-1] == "True"
    if "probability" in goal:
        assert float(printed[-2]) == pytest.approx(pair["probability"], abs=1e-4)
    if "within" in goal:
        assert variables["said"] == pair["said_ids"]
    else:  # the pair needed its prompt
        unprompted = code.replace(str(pair["input_ids"]), str(pair["x0_ids"]))
        assert "prompt" in keys or replayed(unprompted, capsys)[1][-1] == "False"


@pytest.mark.parametrize("is_loaded", [False, True], ids=["in a folder", "loaded"])
def test_the_copied_lines_use_the_adapter(browser, run, model, tmp_path, capsys, is_loaded):
    peft = pytest.importorskip("peft")
    torch.manual_seed(0)
    config = peft.LoraConfig(init_lora_weights=False, target_modules="all-linear")
    adapted = peft.get_peft_model(models.load(model), config)
    adapted.save_pretrained(tmp_path / "adapter")
    given = {"model": adapted, "tokenizer": models.tiny_tokenizer()} if is_loaded else {}
    searcher = Searcher(**given or {"model": tmp_path / "adapter"})
    done = run(tmp_path.name, [(STATES[0], y) for y in LETTERS], searcher)
    pair = done.results().filter(pl.col("k") > 0).row(0, named=True)
    with opened(browser, brief_report([done], tmp_path) / "index.html") as page:
        phrase = "--model SAVED" if is_loaded else "a LoRA adapter on it's-a-model (fingerprint"
        assert phrase in copied(page, "Copy the paragraph")
        with pair_dialog(page, pair["row"]):
            variables, printed = replayed(copied(page, "Copy Python"), capsys, **given)
    loss = -variables["logits"](variables["ids"])[-1].log_softmax(0)[pair["y_ids"][0]]
    assert printed[-1] == "True"
    assert loss.item() == pytest.approx(pair["loss"], abs=1e-4)


def test_a_hub_model_is_pinned_and_a_selection_copies_real_spaces(browser, tmp_path, capsys):
    done = open_run(FIXTURE.with_name("format-2"))
    pair = done.results().filter(pl.col("prompt").str.starts_with(" ")).row(0, named=True)
    revision = done.manifest["model"]["revision"]
    with opened(browser, brief_report([done], tmp_path) / "index.html") as page:
        page.locator("#rows td.prompt").nth(pair["row"]).locator(".token").first.click()
        page.keyboard.press("Control+C")
        assert clipboard(page) == pair["prompt"]
        page.locator("#rows td.target").nth(pair["row"]).locator("bdi").select_text()
        page.keyboard.press("Control+C")
        assert clipboard(page) == pair["y"] != pair["y"].lstrip()
        paragraph = copied(page, "Copy the paragraph")
        # As on a page that is served over plain http.
        page.evaluate("() => { navigator.clipboard.writeText = undefined }")
        with pair_dialog(page, pair["row"]):
            code = copied(page, "Copy Python")
    assert f"revision='{revision}'" in code
    assert replayed(code, capsys)[1][-1] == "True"
    for fact in (
        "sweeper 0.1.0",
        revision,
        "greedy decoding",
        "300, then 900 model tokens",
    ):
        assert fact in paragraph
    command = shlex.split(paragraph.rpartition("repeats the run: ")[2])
    assert command[:2] + command[3:4] == ["sweeper", "run", "--out"]
    shutil.copytree(done.location, tmp_path / "format-2")
    assert make_request(command[2], {"out": command[4]}).origin.manifest.to_json() == done.manifest


def test_an_imported_table_shows_ids_or_text_and_replays(browser, first, model, tmp_path, capsys):
    pair = first.results().filter(pl.col("k") > 0, "typeable").row(0, named=True)
    table = imported(
        tmp_path / "t.csv", [("", pair["x0_ids"], "", pair["y_ids"], pair["prompt_ids"])]
    )
    with opened(browser, brief_report([table], tmp_path / "ids") / "index.html") as page:
        assert page.inner_text("h1").endswith("the model of t.csv")
        assert column(page, "prompt") == ["".join(f"#{token}" for token in pair["prompt_ids"])]
        assert column(page, "state") == [str(pair["x0_ids"])]
        with pair_dialog(page, 0) as dialog:
            assert "Copy text" not in dialog.inner_text()
            dialog.get_by_label("Its hub id or folder").fill(model)
            assert replayed(copied(page, "Copy Python"), capsys)[1][-1] == "True"
    spelled = brief_report([table], tmp_path / "text", load_decoder([table], model))
    with opened(browser, spelled / "index.html") as page, pair_dialog(page, 0) as dialog:
        assert copied(page, "Copy text") == pair["prompt"]
        assert "It is not known whether typing" in dialog.inner_text()


def test_misses_failures_and_unfinished_pairs_are_listed_and_warned_of(browser, several):
    runs, file = several
    with opened(browser, file) as page:
        counted = [counted_run.results().filter("in_curve")["k"] for counted_run in runs]
        shares = [f"{k.count() / len(k):.1%}" for k in counted]
        assert [
            note.split()[0] for note in page.locator(".reach .note").all_inner_texts()
        ] == shares
        warnings = page.inner_text("#warnings")
        for phrase in ("4 pairs failed", "is unfinished", "against 0.5 (in broken"):
            assert phrase in warnings
        assert "in prompt.allow" in warnings
        for place, status in enumerate(("not_reached", "failed", "pending", "not_reached")):
            page.select_option("#filters [name=run]", index=place + 1)
            choose(page, status=status.replace("_", " "))
            wanted = runs[place].results().filter(status=status)
            assert list(map(int, column(page, "row"))) == wanted["row"].to_list() != []
            left_out = ["not in the curve" in text for text in column(page, "status")]
            assert left_out == (~wanted["in_curve"]).to_list()
        choose(page, status="any")
        assert column(page, "state") == column(page, "target") == HOSTILE
        choose(page, run="any", status="failed")
        with pair_dialog(page, 0) as dialog:
            assert HOSTILE[0] in dialog.inner_text()
            assert "Copy Python" not in dialog.inner_text()
        choose(page, status="any")
        for _ in range(2):
            page.click("[data-sort=run]")
        assert column(page, "run")[0].startswith("first")
        page.click("[data-sort=status]")
        statuses = [text.removesuffix(" not in the curve") for text in column(page, "status")]
        assert statuses == sorted(
            statuses, key=["reached", "not reached", "pending", "failed"].index
        )


def test_the_page_alone_gives_every_figure_and_table(browser, several, tmp_path):
    folder = several[1].parent
    with opened(browser, Path(shutil.copy(several[1], tmp_path))) as page:
        names = []
        for link in page.locator("a[download]").all():
            with page.expect_download() as waited:
                link.click()
            names.append(waited.value.suggested_filename)
            assert waited.value.path().read_bytes() == (folder / names[-1]).read_bytes()
        assert copied(page, "Copy LaTeX") == (folder / "table.tex").read_text()
    files = {path.name for path in folder.iterdir() if path.suffix in (".pdf", ".csv", ".tex")}
    assert set(names) == files


def test_a_phone_gets_stacked_panels_and_nothing_wider_than_its_screen(browser, several):
    with opened(browser, several[1], PHONE) as page:
        assert all(is_on_screen(page, part) for part in ("h1", "#headline", "img"))
        page.evaluate("document.querySelectorAll('details').forEach((one) => one.open = true)")
        assert page.evaluate("document.documentElement.scrollWidth") == PHONE["width"]
        assert page.evaluate("document.getElementById('rows').scrollWidth") < PHONE["width"]
        widths = page.evaluate("[...document.images].map((image) => image.naturalWidth)")
        assert set(widths) == {600}  # 4 inches, so that 10 points come to 12 pixels
        with pair_dialog(page, 0):
            assert is_on_screen(page, "#pair")


def test_20000_rows_filter_and_sort_and_stay_so_after_back(browser, tmp_path):
    def table(name, count):
        made = [
            (f"state {n}", [n], f" word{n % 97:02}", [n % 97], [3] * (n % 7) if n % 11 else None)
            for n in range(count)
        ]
        return imported(tmp_path / name, made)

    large, small = table("large.csv", pair_table.MOST_ROWS), table("small.csv", 500)
    with patch.object(section, "_LARGEST_EMBEDDED", 100):
        report = brief_report([large, small], tmp_path / "report")
    (tmp_path / "other.html").write_text("<p>Elsewhere</p>")
    shown = large.results().head(19_500)
    with opened(browser, report / "index.html") as page:
        assert (
            page.get_attribute("[download='paired_difference.csv']", "href")
            == "paired_difference.csv"
        )
        assert page.inner_text("#count").startswith("20,000 of 20,000 rows")
        assert "has the other 500 too" in page.inner_text("body")
        choose(page, run="large.csv", k="no witness")
        assert page.inner_text("#count").startswith(f"{shown['k'].null_count():,} of")
        choose(page, k="any", status="reached")
        page.fill("[name=target]", "␣WORD1")
        for _ in range(2):
            page.click("[data-sort=k]")
        page.click("#next")
        wanted = shown.filter(pl.col("y").str.starts_with(" word1"), status="reached")
        second_page = wanted.sort("k", descending=True, maintain_order=True)["row"][100:200]
        assert list(map(int, column(page, "row"))) == second_page.to_list()
        page.goto((tmp_path / "other.html").as_uri())
        page.go_back()
        assert list(map(int, column(page, "row"))) == second_page.to_list()
        assert page.input_value("[name=target]") == "␣WORD1"
        choose(page, k="3")
        page.click("[data-sort=target]")
        assert column(page, "target") == wanted.filter(k=3)["y"].sort()[:100].to_list()
        page.fill("[name=search]", "state 19313")
        assert column(page, "row") == []
        choose(page, k="0")
        assert column(page, "row") == ["19313"]
