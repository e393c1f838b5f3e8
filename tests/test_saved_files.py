"""Files as people really save them: the same pairs, or a message that names the cause."""

import csv
import gzip
import io
import json
import re
import subprocess
import sys

import datasets
import openpyxl
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sweeper import InputError, Job
from sweeper.core.files import read_text
from sweeper.job.jobfile import load_job
from sweeper.job.pair_keys import Pairs
from sweeper.pairs import texts
from sweeper.pairs.corpus import sample_corpus
from sweeper.planning.plan import make_plan
from tests import models
from tests.test_pairs import ROWS, delimited, expected, read, vocabulary

RECORDS = [{"x0": x0, "y": y} for x0, y in ROWS]
SWAPPED = delimited(("Y", "X0"), [row[::-1] for row in ROWS[2:]], quoting=csv.QUOTE_ALL)
JSON_LINES = "\n".join(map(json.dumps, RECORDS))


def workbook(rows):
    book, saved = openpyxl.Workbook(), io.BytesIO()
    for row in rows:
        book.active.append(row)
    book.save(saved)
    return saved.getvalue()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("p.json", json.dumps(RECORDS).encode()),
        ("p.json", json.dumps(RECORDS, indent=2).encode("utf-16")),
        ("p.jsonl", JSON_LINES.replace("\n", "\n\ufeff").encode("utf-8-sig")),
        ("p.jsonl.gz", gzip.compress(JSON_LINES.encode())),
        ("P.CSV.GZ", gzip.compress(delimited().encode("cp1252"))),
        (
            "p.csv",
            b"".join(delimited(rows=own).encode("utf-8-sig") for own in (ROWS[:2], ROWS[2:])),
        ),
        ("p.csv", delimited(rows=ROWS[:2]).encode() + SWAPPED.encode("utf-8-sig")),
    ],
    ids=["array", "indented", "joined lines", "jsonl.gz", "csv.gz", "joined", "joined and swapped"],
)
def test_more_ways_to_save_the_same_pairs(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert read(tmp_path / name) == expected()


@pytest.mark.parametrize(
    "columns", [{"x0": "Prompt", "y": "completion"}, {"prompt": "x0", "completion": "y"}], ids=str
)
def test_the_job_can_name_the_columns(tmp_path, columns):
    rows = [(*row, "unused") for row in ROWS]
    (tmp_path / "p.csv").write_text(delimited(("prompt", "completion", "answer"), rows))
    assert read(tmp_path / "p.csv", columns=columns) == expected()
    with pytest.raises(
        InputError, match=r"starts with: prompt, completion, answer.*pairs\.columns"
    ):
        read(tmp_path / "p.csv")
    job = load_job({"pairs": {"file": "a.csv", "columns": columns}}, {"pairs.file": "b.csv"})
    assert job.pairs.columns == columns


@given(st.text("aÀÉÎé½©™±×…$, \u200b", min_size=1), st.sampled_from(["utf-8", "utf-16", "cp1252"]))
def test_text_is_read_rightly_however_odd_it_looks(tmp_path_factory, text, encoding):
    text = f"x0,y\né {text}".replace("\u200b", "" if encoding == "cp1252" else "\u200b")
    (path := tmp_path_factory.getbasetemp() / "odd.csv").write_bytes(text.encode(encoding))
    assert read_text(path, 1000) == text


def test_an_assumed_encoding_is_named_and_another_can_be_given(tmp_path, warnings):
    (tmp_path / "p.csv").write_bytes("x0,y\nНебо, синее\n".encode("cp1251"))
    read(tmp_path / "p.csv")
    assert re.search(r"read as cp1252.*pairs\.encoding", warnings()[0])
    ((state, target),) = read(tmp_path / "p.csv", encoding="windows-1251")
    assert (vocabulary().decode(state + target), warnings()) == ("Небо синее", [])
    with pytest.raises(InputError, match="is not text in utf-8"):
        read(tmp_path / "p.csv", encoding="utf-8")
    with pytest.raises(InputError, match="an encoding that Python knows"):
        load_job({"pairs": {"file": "p.csv", "encoding": "ANSI-ish"}})


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (
            "p.tsv",
            b'x0\ty\n"We left\t early\nSo he said."\t Then\n',
            "row 1 (line 2): a quote joins 2",
        ),
        ("p.tsv", b'x0\ty\tn\n"A\t b\t\n""C""\t d\t\nIt is 12"\t long\t\n', "a quote joins 3"),
        ("p.txt", b"|x0|y|\n|A|b|\n", "a Markdown table"),
        ("p.csv", b'x0,y\n"[1, 2]", a\n"[3]", b\n', "token ids belong under x0_ids"),
        ("p.csv", b"x0,y\na,[7 8]\n", "token ids belong under y_ids"),
        ("p.txt", b"x0 | y\n:-- | --:\nA | b\n", "a Markdown table"),
        (
            "p.xlsx",
            workbook([("x0", "y"), ("a", " b"), ("=1+1", "=2")]),
            "row 2 (line 3): x0 is a formula",
        ),
        ("p.json", b'{"x0": {"0": "a"}, "y": {"0": " b"}}', "orient='records'"),
        ("p.json", b'[{"x0": "a", "y": " b"},]', "not one JSON array"),
        ("p.json", b'[["a", " b"]]', "one JSON object"),
        ("p.csv.gz", b"x0,y\na, b\n", "Not a gzipped file"),
        ("p.csv.gz", gzip.compress(delimited().encode())[:-20], "Cannot read"),
        ("p.csv", delimited().encode("utf-16-le"), "is not text in"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "",
)
def test_a_file_that_would_be_misread_is_refused(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=re.escape(message)):
        read(tmp_path / name)


def test_what_only_looks_like_those_faults_is_read(tmp_path):
    rows = [("Roses, red\nViolets, blue\nSugar is", " sweet"), ("[1, 2]", "-"), ("---", "---")]
    (tmp_path / "p.csv").write_text(delimited(rows=rows, quoting=csv.QUOTE_ALL))
    assert len(read(tmp_path / "p.csv")) == 3
    (tmp_path / "p.csv").write_text('x0,y\n"[1, 2]", a\n')
    ((state, _),) = read(tmp_path / "p.csv", columns={"x0": "x0"})
    assert vocabulary().decode(state) == "[1, 2]"


def test_a_doubtful_quote_among_commas_is_read_as_written_with_a_warning(tmp_path, warnings):
    (tmp_path / "p.csv").write_text(
        'x0,y,system\n"Hi, Ann, Bo.\nHo", so,\nquestion, answer\nX0,Y\nA, b\n'
    )
    assert len(read(tmp_path / "p.csv")) == 3
    (warning,) = warnings()
    assert "row 1 (line 2): a quote joins 2 lines" in warning


def test_a_corpus_that_is_not_one_text_a_row_is_refused(tmp_path):
    pl.DataFrame({"text": [["a b"]]}).write_parquet(tmp_path / "c.parquet")
    (tmp_path / "c.json").write_text(json.dumps({"text": {"0": models.corpus()}}))
    for name, message in (("c.parquet", "not one text a row"), ("c.json", "orient='records'")):
        with pytest.raises(InputError, match=message):
            sample_corpus(Pairs(corpus=str(tmp_path / name)), vocabulary(), 0)


def test_a_corpus_gives_the_same_states_wrapped_gzipped_or_in_pieces(tmp_path, monkeypatch):
    words = models.corpus().split()
    wrapped = "\n\n".join(f" {' '.join(words[i : i + 7])} " for i in range(0, len(words), 7))
    (tmp_path / "line.txt").write_text(" ".join(words))
    (tmp_path / "array.json").write_text(json.dumps([" ".join(words)]))
    (tmp_path / "wrapped.txt.gz").write_bytes(gzip.compress(wrapped.encode()))
    monkeypatch.setattr(texts, "_PIECE", texts._PIECE.replace("4000000", "300"))
    count = len(words) - 8  # every span there is
    first, *others = (
        sample_corpus(
            Pairs(corpus=str(tmp_path / name), states=count, lengths=(8,)), vocabulary(), 0
        )
        for name in ("line.txt", "array.json", "wrapped.txt.gz")
    )
    assert all(first.drop("source").equals(other.drop("source")) for other in others)
    for state, _, source in first.rows():
        start = int(source.split(":")[2]) - 1
        assert " ".join(words[start : start + 8]).startswith(vocabulary().decode(state).lstrip())


def test_a_data_set_is_streamed_and_can_still_be_sliced(tmp_path, monkeypatch, warnings):
    lines, asked, load = models.corpus().splitlines() * 100, [], datasets.load_dataset
    pl.DataFrame({"text": lines}).write_parquet(tmp_path / "train.parquet")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / ".cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    monkeypatch.setattr(datasets, "load_dataset", lambda *a, **k: asked.append(k) or load(*a, **k))

    def last_line(split):
        rows = sample_corpus(
            Pairs(dataset={"path": str(tmp_path), "split": split}), vocabulary(), 0
        )
        return max(int(source.split(":")[1]) for source in rows["source"])

    assert (last_line("train") > 1000, asked[-1]["streaming"]) == (True, True)
    assert last_line("train[:10]") <= 10
    monkeypatch.setattr(texts, "MAX_STREAMED_BYTES", 1000)
    assert last_line("train") <= 1000
    assert len([line for line in warnings() if "sampled from the first" in line]) == 1


def test_a_limit_keeps_the_targets_that_the_whole_job_has(tiny):
    pairs = {"states": 5, "targets": "uniform", "per_state": 40}
    whole, some = (make_plan(Job(model=tiny, pairs=pairs, limit=n)).rows for n in (None, 7))
    assert some.equals(whole[some["row"]])
    with pytest.raises(InputError, match="GiB or more"):
        make_plan(Job(model=tiny, pairs={**pairs, "states": 10**9}))


def test_memory_follows_what_is_kept(tmp_path):
    words = models.corpus().split()
    page = "".join(f"{' '.join(words[i : i + 12])}\n" for i in range(0, len(words), 12))
    (tmp_path / "c.txt").write_text(page * (100_000_000 // len(page)))
    book = openpyxl.Workbook()
    book.active.append(("x0", "y"))
    book.active.append(("a", " b"))
    for line in range(3, 30_000):
        book.active[f"XFD{line}"].number_format = "0"
    book.save(tmp_path / "p.xlsx")
    program = f"""
import re
from sweeper import Job
from sweeper.planning.plan import make_plan
for pairs, rows in (
    ({{"corpus": "{tmp_path}/c.txt"}}, 10),
    ({{"file": "{tmp_path}/p.xlsx"}}, 1),
    ({{"states": 200, "targets": "uniform", "per_state": 50000}}, 10),
):
    assert make_plan(Job(pairs=pairs, limit=10)).pair_count == rows
    print(re.search("VmHWM:(.*)kB", open("/proc/self/status").read())[1])
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    corpus, _, at_the_end = (1024 * int(line) for line in done.stdout.split())
    assert corpus < 1e9
    assert at_the_end < 1.5e9
