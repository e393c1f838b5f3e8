"""A run folder is made to be published, so it says nothing of the machine that made it."""

import getpass
import json
import shutil
import socket

import polars as pl
import pytest

from sweeper import Searcher, open_run
from sweeper.core.privacy import redact
from sweeper.planning.request import make_request
from sweeper.store import local_paths
from sweeper.store.study import shorten_paths
from tests.support.helpers import ROOT, write_pairs

pytestmark = pytest.mark.usefixtures("blank_figures")

FAILS = """
import getpass, socket

def fails(context, words):
    raise OSError(f"{getpass.getuser()} on {socket.gethostname()} cannot read {words}")
    yield
"""


@pytest.fixture
def home(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: "heron-3.example.org")
    monkeypatch.setattr(getpass, "getuser", lambda: "mudlark")
    shutil.copytree(tiny, (home := tmp_path / "mudlark") / "model")
    write_pairs(home / "p.jsonl", 3)
    return home


def assert_tells_nothing(folder, home):
    for path in (path for path in folder.rglob("*") if path.suffix in (".json", ".parquet")):
        text = path.read_text() if path.suffix == ".json" else pl.read_parquet(path).write_json()
        for secret in ("mudlark", "heron", str(home.parent), str(ROOT), '"/'):
            assert secret not in f"{path.relative_to(folder)} {text}", path


def test_a_run_with_failures_names_no_path_host_or_user(home, monkeypatch):
    (home / "faulty_search.py").write_text(FAILS)
    monkeypatch.syspath_prepend(home)
    rung = {"method": "faulty_search:fails", "k": 2, "params": {"words": str(home / "words.txt")}}
    keys = {"ladder": [rung], "search_path": home}
    run = Searcher(home / "model").sweep(home / "p.jsonl", out=home / "run", **keys)
    failure = run.status()["failures"][0]
    assert failure["error"] == "OSError: [user] on [host] cannot read ./words.txt"
    assert 'faulty_search.py", line 5' in failure["traceback"]
    assert_tells_nothing(home / "run", home)
    (rung,) = make_request(home / "run", {"search_path": home}).job.ladder
    assert rung.params == {"words": str(home / "words.txt")}


def test_a_folder_finds_its_model_here_and_asks_for_it_elsewhere(home, cli, monkeypatch):
    Searcher(home / "model").sweep(home / "p.jsonl", out=home / "run", budget=300, limit=2)
    moved = (home / "run").rename(home.parent / "moved")
    assert cli("run", moved, "--limit", 3, "--replicas", 1).code == 0
    assert cli("audit", moved, "--sample", 1, "--factor", 1, "--replicas", 1).code == 0
    assert open_run(moved).status()["pairs"] == 3
    assert_tells_nothing(moved, home)
    monkeypatch.setenv("XDG_STATE_HOME", str(home / "elsewhere"))
    assert "Add --model FOLDER" in cli("run", moved).err
    assert cli("run", moved, "--model", home / "model", "--replicas", 1).code == 0


def test_a_folders_run_id_cannot_choose_where_its_paths_are_noted(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    for run_id in ("0a1b", "../../stray"):
        local_paths.remember_paths(run_id, {"model.name": "/models/tiny"})
    assert [path.name for path in tmp_path.rglob("*.json")] == ["0a1b.json"]


def test_a_study_tells_its_models_apart_without_their_paths(home, cli):
    copies = [str(shutil.copytree(home / "model", home / name / "last")) for name in "ab"]
    vary = {"model": [*copies, str(home / "c" / "absent")]}
    job = {"pairs": str(home / "p.jsonl"), "budget": 200, "replicas": 1, "vary": vary}
    (home / "study.yaml").write_text(json.dumps(job))
    assert cli("study", home / "study.yaml", "--out", home / "out").code == 1
    runs = json.loads(cli("status", home / "out", "--json").out)["runs"]
    assert [run["values"]["model"] for run in runs] == ["./a/last", "./b/last", "./absent"]
    assert "no model folder './absent'" in runs[2]["error"]
    assert_tells_nothing(home / "out", home)


def test_a_path_is_lengthened_only_where_it_clashes_and_never_into_a_home():
    paths = ["/data/heron/base", "/data/a/last", "/data/b/last", "/home/heron/last"]
    shown = [values["model"] for values in shorten_paths([{"model": path} for path in paths])]
    assert shown == ["./base", "./a/last", "./b/last", "./last"]


def test_only_paths_are_cut_from_a_studys_values():
    values = [{"model": "org/name", "pairs": {"file": "/a/b/p.csv", "y": "/"}}]
    assert shorten_paths(values) == [{"model": "org/name", "pairs": {"file": "./p.csv", "y": "/"}}]


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ('File "/a/my files/b.py", line 2', 'File "./b.py", line 2'),
        ("Cannot read ~/a/b.csv: gone.", "Cannot read ./b.csv: gone."),
        ("actor died (ip=10.0.3.7, pid=4)", "actor died (ip=[host], pid=4)"),
        (
            "org/name is 1/2 of s3://bucket/a/b in 2.13.0",
            "org/name is 1/2 of s3://bucket/a/b in 2.13.0",
        ),
    ],
)
def test_an_error_loses_only_what_is_private(message, expected):
    assert redact(message) == expected
