"""Format-2 folders whose model has a tokenizer on which that release gave other ids."""

import json
import shutil
import textwrap

import polars as pl
import pytest

from benchmarks.stand_in import StandIn
from sweeper import InputError, Searcher, open_run
from sweeper.config.job import Job
from sweeper.model.fingerprint import hash_folder, model_files
from sweeper.model.pretrained import inspect_model
from sweeper.model.source import ModelSource
from sweeper.planning.resolved_job import resolve_job
from sweeper.planning.sources import has_revision
from sweeper.store.folder import open_folder
from sweeper.store.migrations import hash_samples
from sweeper.store.study import read_members
from tests.support import chats, models, tokenizer_kinds
from tests.support.helpers import ROOT, thorough
from tests.support.sweeps import attempts_of, files_of, sweeping

pytestmark = pytest.mark.usefixtures("blank_figures")

JOBS = {
    "plain": {"pairs": "pairs.jsonl", "dtype": "bfloat16"},
    "indented": {"pairs": "indented.jsonl", "budget": 600},
    "chat": {"pairs": "pairs.jsonl", "budget": 3000, "prompt": {"placement": "chat_user"}},
}
"""What made each folder. None says anything of `bos`, `min_margin` or `typeable`."""


@pytest.fixture(scope="module")
def run():
    with sweeping(StandIn()) as run:
        yield run


@pytest.fixture(autouse=True)
def folders(tmp_path, monkeypatch):
    copy = shutil.copytree(ROOT / "tests/fixtures/format-2-spaced", tmp_path / "copy")
    monkeypatch.chdir(copy)
    return copy


def sweep(name, **keys):
    job = {"max_k": 3, **JOBS[name], **keys}
    return Searcher("./model").sweep(job.pop("pairs"), out=name, progress=False, **job)


def unfinished(folder):
    max((folder / "attempts").iterdir()).unlink()
    opened = open_run(folder)
    assert opened.status()["pending"]
    return opened


def with_a_row_more(file):
    file.write_text(file.read_text() + '{"x0": "The sea", "y": " is"}\n')


@pytest.mark.parametrize("name", JOBS)
def test_it_exports_as_it_did(name, folders, cli):
    before = files_of(folders / name)
    assert cli("export", name, "--to", "now.jsonl").code == 0
    then = pl.read_ndjson(f"{name}-export.jsonl")
    assert pl.read_ndjson("now.jsonl")[then.columns].equals(then)
    assert files_of(folders / name) == before


@pytest.mark.parametrize(
    ("name", "by"),
    [
        *((name, "folder") for name in JOBS),
        ("indented", "job"),
        ("chat", "job"),
        *thorough(("plain", "job")),
    ],
)
def test_it_resumes_with_the_settings_and_ids_that_it_had(name, by, folders, run):
    before = unfinished(folders / name)
    after = sweep(name) if by == "job" else run(name, model="./model")
    assert (after.status()["pending"], after.manifest["format_version"]) == (0, 3)
    assert attempts_of(before) < attempts_of(after)
    assert after.pairs().equals(before.pairs())
    newer_keys = dict.fromkeys(after.manifest["identity"])
    assert after.manifest["identity"] == newer_keys | before.manifest["identity"]
    for key in ("layout", "budgets"):
        assert after.manifest[key] == before.manifest[key]
    identity = after.manifest["identity"]
    assert (identity["bos"], identity["prompt.typeable"]) == (name == "chat", False)
    assert "/tmp/" not in (folders / name / "manifest.json").read_text()
    assert sweep(name).results().equals(after.results())  # it still knows its old defaults


@pytest.mark.thorough
def test_it_grows_and_is_repeated_where_its_ids_are_right(folders, run):
    moved = {"model": "./model", "pairs.file": "pairs.jsonl"}
    again = run("plain", "again", **moved)
    assert again.pairs()["x0_ids", "y_ids"].equals(open_run("plain").pairs()["x0_ids", "y_ids"])
    with_a_row_more(folders / "pairs.jsonl")
    grown = sweep("plain")
    assert (grown.status()["pairs"], grown.manifest["layout"]["lead"]) == (5, [])
    with pytest.raises(InputError, match="bos was false and is now true"):
        sweep("plain", bos=True)


@pytest.mark.parametrize(
    ("name", "why"), [("indented", "other ids for 1 of its rows"), ("chat", "fixed tokens")]
)
def test_it_neither_grows_nor_is_repeated_with_other_ids(name, why, folders, run):
    before, file = files_of(folders / name), JOBS[name]["pairs"]
    refusal = f"{why}.*resumed, but not grow or be repeated"
    with pytest.raises(InputError, match=refusal):
        run(name, "again", **{"model": "./model", "pairs.file": file})
    with pytest.raises(InputError, match="earlier release"):
        run(name, "again", model="./model")
    with_a_row_more(folders / file)
    with pytest.raises(InputError, match=refusal):
        sweep(name)
    assert (files_of(folders / name), (folders / "again").exists()) == (before, False)


@pytest.mark.parametrize(
    ("state", "target", "is_right"), [("over", " the", True), ("over ", "the", False)]
)
def test_format_1_resumes_only_where_its_encoding_was_right(
    tiny, folders, run, state, target, is_right
):
    def write(**row):
        (folders / "p.jsonl").write_text(json.dumps(row))

    encode = models.tiny_tokenizer().encode
    write(x0_ids=encode(state), y_ids=encode(target))  # as it encoded them, each by itself
    Searcher(tiny).sweep("p.jsonl", out="run", budget=400, progress=False)
    manifest = json.loads((path := folders / "run/manifest.json").read_text())
    manifest["job"] |= {"model": tiny, "pairs": manifest["job"]["pairs"] | {"file": "p.jsonl"}}
    path.write_text(json.dumps(manifest | {"format_version": 2, "template": None}))
    write(x0=state, y=target)
    if is_right:
        assert run("run").manifest["encoding"] == 3
    else:
        with pytest.raises(
            InputError, match=r"other ids for 1 of its rows\. It can be read, but not"
        ):
            run("run")
        assert open_run("run").status()["pending"] == 0


def test_a_chat_run_resumes_with_the_tokens_that_it_could_use_and_does_not_grow(folders):
    tokenizer_kinds.save(folders / "marked", "plain_markers")
    searcher = Searcher("./marked", prompt={"placement": "chat_user", "typeable": True}, budget=300)
    pairs = [("Why?", "the"), ("How?", "the")]
    banned = searcher.sweep(pairs[:1], out="run").manifest["alphabet"]
    manifest = json.loads((path := folders / "run/manifest.json").read_text())
    path.write_text(json.dumps(manifest | {"format_version": 2}))
    assert searcher.sweep(pairs[:1], out="run").manifest["alphabet"] == banned + len(chats.MARKERS)
    with pytest.raises(InputError, match=r"markers.*not grow"):
        searcher.sweep(pairs, out="run")


def test_a_run_whose_corpus_was_joined_unasked_still_grows(tiny, folders):
    (folders / "prose.txt").write_text(textwrap.fill(models.corpus(), 40))
    pairs = {"corpus": "prose.txt", "lengths": [16], "states": 2}
    before = Searcher(tiny, pairs=pairs | {"wrapped": True}, budget=100).sweep(out="run")
    manifest = json.loads((path := folders / "run/manifest.json").read_text())
    del manifest["job"]["pairs"]["wrapped"]
    path.write_text(json.dumps(manifest | {"format_version": 2}))
    after = Searcher(tiny, pairs=pairs | {"states": 3}, budget=100).sweep(out="run")
    assert after.pairs().head(2).equals(before.pairs())
    assert after.manifest["job"]["pairs"]["wrapped"] is True


@pytest.mark.thorough
def test_a_study_an_exploration_and_a_universal_search_go_on(folders, cli):
    runs = sorted(path.name for path in (folders / "study").glob("model=*"))
    assert cli("study", "study.yaml", "--out", "study", "--replicas", 1).code == 0
    assert sorted(path.name for path in (folders / "study").glob("model=*")) == runs
    assert "/tmp/" not in (folders / "study/study.json").read_text()
    (file := folders / "study.yaml").write_text(file.read_text().replace("[0, 1]", "[0, 1, 2]"))
    for _ in range(2):
        assert cli("study", file, "--out", "study", "--replicas", 1).code == 0
    assert open_run("study/model=model,seed=2").manifest["identity"]["bos"] is False
    before = json.loads(cli("status", "universal", "--json").out)
    assert json.loads(cli("universal", "universal", "--model", "./model", "--json").out) == before
    task_files = files_of(folders / "explore/found")
    flags = ["--x0", "The river", "--k", 2, "--budget", 500, "--out", "explore"]
    assert cli("explore", "--model", "./model", *flags).code == 0
    assert files_of(folders / "explore/found") == task_files


def test_a_studys_old_error_loses_the_host_that_it_named(folders):
    listed = json.loads((path := folders / "study/study.json").read_text())
    listed["runs"][0]["error"] = "/data/runs/a is in use by a running driver (process 5 on heron)."
    path.write_text(json.dumps(listed))
    error = read_members(open_folder("study"))[0].error
    assert error == "./a is in use by a running driver (process 5 on [host])."


def test_an_edit_anywhere_in_large_weights_is_another_model(folders):
    (large := folders / "model" / "more.bin").write_bytes(bytes(40 << 20))
    sampled, whole = hash_samples(model_files(large.parent)), hash_folder(large.parent)
    assert has_revision(inspect_model(ModelSource("./model")), sampled)
    stored = resolve_job(Job(model="./model")).make_manifest_fields()
    with large.open("r+b") as file:
        file.seek(100_000)
        file.write(b"\1")
    assert hash_samples(model_files(large.parent)) == sampled  # which the release would resume
    assert stored["model"].revision == whole
    assert not has_revision(inspect_model(ModelSource("./model")), whole)
