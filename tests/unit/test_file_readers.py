"""Files as people really save them: the same pairs, or a message that names the cause."""

import csv
import gzip
import io
import json
import logging
import re
from pathlib import Path

import datasets
import openpyxl
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sweeper import InputError, Job
from sweeper.config.job import Pairs
from sweeper.config.job_file import load_job
from sweeper.core.files import read_text
from sweeper.data import corpus, hf_datasets
from sweeper.data.corpus import sample_corpus
from sweeper.data.reader import COLUMNS
from sweeper.data.records import IN_MEMORY_NAME, to_records
from sweeper.data.tables import read_table
from sweeper.planning.planner import make_plan
from sweeper.results.export import to_csv
from sweeper.results.published import read_published
from tests.support import chats, models
from tests.support.helpers import data
from tests.support.pair_files import ROWS, delimited, expected, read
from tests.support.vocabularies import vocabulary

RECORDS = [{"x0": x0, "y": y} for x0, y in ROWS]
SWAPPED = delimited(("Y", "X0"), [row[::-1] for row in ROWS[2:]], quoting=csv.QUOTE_ALL)
JSON_LINES = "\n".join(map(json.dumps, RECORDS))


def as_text(path, **keys):
    return [tuple(map(vocabulary().decode, pair)) for pair in read(path, **keys)]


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
        ("P.CSV.GZ", gzip.compress(delimited().encode("utf-32"))),
        (
            "p.csv",
            b"".join(delimited(rows=part).encode("utf-8-sig") for part in (ROWS[:2], ROWS[2:])),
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


@given(
    st.text("aÀÉÎé½©™±×…$, \u200b", min_size=1),
    st.sampled_from(["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]),
    st.sampled_from([None, "cp1251"]),
)
def test_a_byte_order_mark_settles_the_encoding(tmp_path_factory, text, encoding, named):
    (path := tmp_path_factory.getbasetemp() / "odd.csv").write_bytes(
        f"\ufeff{text}".encode(encoding)
    )
    assert read_text(path, 1000, named) == text


RUSSIAN = "x0,y\nThe sky is, blue\nНебо, синее\n"


@pytest.mark.parametrize(
    ("content", "line", "encoding"),
    [
        (RUSSIAN.encode("cp1251"), 3, "windows-1251"),
        (RUSSIAN.replace("\n", "\r").encode("koi8-r"), 3, "koi8-r"),
        (RUSSIAN.encode("utf-16-le"), 1, "utf-16-le"),
        (RUSSIAN.encode("utf-16-be"), 1, "utf-16-be"),
        (RUSSIAN.encode() + b"Caf\xe9, noir\n", 4, None),
        (RUSSIAN.encode("utf-8-sig") + b"Caf\xc3, noir\n", 4, None),
        (RUSSIAN.encode("utf-16") + b"a", 4, None),
        ("Небо\nсинее\n".encode("utf-16-le"), 1, None),  # this is valid UTF-8
    ],
    ids=["cp1251", "CR", "LE", "BE", "damaged", "marked and damaged", "cut short", "no ASCII"],
)
def test_an_encoding_is_never_guessed(tmp_path, content, line, encoding):
    for name in ("p.csv", "c.txt"):
        (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=rf"p.csv, line {line}: .*pairs\.encoding"):
        read(tmp_path / "p.csv")
    with pytest.raises(InputError, match=rf"c.txt, line {line}: .*pairs\.encoding"):
        sample_corpus(Pairs(corpus=str(tmp_path / "c.txt")), vocabulary(), 0)
    if encoding:
        assert as_text(tmp_path / "p.csv", encoding=encoding)[1] == ("Небо", " синее")


def test_the_encoding_key_is_offered_only_where_it_applies(tmp_path):
    (tmp_path / "job.yaml").write_bytes("seed: 1\n# café\n".encode("cp1252"))
    (tmp_path / "t.csv").write_bytes("question,answer\ncafé, noir\n".encode("cp1252"))
    for reader, name in ((load_job, "job.yaml"), (read_published, "t.csv")):
        with pytest.raises(InputError, match=r"line 2: the byte 0xe9 .* Save it as UTF-8\.$"):
            reader(tmp_path / name)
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
        ("p.tsv", b'x0\ty\n"Stop," he said, "now"\t or\n', "row 1 (line 2): its quotes do not"),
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
        (
            "p.csv",
            b'x0,y\nA, b\n"We left, early\nIt is 12", long\n',
            "row 2 (line 3): a quote joins 2",
        ),
        ("p.csv", b'x0,y\r\nA," b\r\n,\r\nC, d"\r\n', "a quote joins 3"),
        ("p.csv", b'x0,y,system\n"We left, early\nIt is 12", long,Be brief\n', "a quote joins 2"),
        ("p.csv", b'x0,y,note\n"We left, early\nIt is 12", long,"a, b"\n', "a quote joins 2"),
        ("p.csv", b'n,x0,y\n1,"We left, early\n2,It is 12", long\n', "a quote joins 2"),
        ("p.csv", b'x0,y,note\n"We left, early,\nIt is 12", long,"a"\n', "a quote joins 2"),
        ("p.csv", b'x0,y,note\n"We left, early,a\nIt is 12", long,7\n', "a quote joins 2"),
        ("p.csv", b'n,x0,y\n1,"We left, early\n2,It is 12"," long"\n', "a quote joins 2"),
        ("p.csv", b"x0, y\nThe sky is,  green\n", "row 1 (line 2): the header has spaces"),
        ("p.csv", b"x0; y\nThe sky is; green\n", "the header has spaces around ' y'"),
        ("p.csv", b"x0         ,y\nThe sky is , green\n", "the header has spaces"),
        ("p.csv", b"y_ids, x0\n5, The sky is\n", "the header has spaces around ' x0'"),
        ("p.csv", b'x0_ids, y_ids\n"[1, 2]", "[3, 4]"\n', "remove the spaces after each ','"),
        ("p.csv", b'"x0", "y"\n"The sky is", " green"\n', "remove the spaces after each ','"),
        ("p.xlsx", workbook([("x0", " y"), ("a", "  b")]), "the header has spaces"),
        (
            "p.jsonl",
            rb'{"x0": "a", "y": " b\ud83d"}',
            r"row 1 (line 1): y holds the lone surrogate '\ud83d'",
        ),
        (
            "p.json",
            rb'[{"x0": "a", "y": "b"}, {"x0": "a", "y_any": ["\udc00"]}]',
            "row 2: y_any holds",
        ),
        (
            "p.jsonl",
            rb'{"messages": [{"role": "user", "content": "\ud800"}], "y": "b"}',
            "messages holds",
        ),
        ("p.csv", b'x0,y_any\na,"[""\\ud800""]"\n', "row 1 (line 2): a list holds the lone"),
        ("p.xlsx", workbook([("x0", "y"), ("a", "_xD800_")]), "row 1 (line 2): y holds the lone"),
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


@pytest.mark.parametrize(
    ("content", "pairs"),
    [
        (
            b'x0,y\n"Roses are red,\nviolets, too, are", blue\n',
            [("Roses are red,\nviolets, too, are", " blue")],
        ),
        (b'x0,y,n\n"Roses, red\nviolets", blue,7\n', [("Roses, red\nviolets", " blue")]),
        (b'x0, y\nThe sky is," green"\nAgent,007\n', [("The sky is", " green"), ("Agent", "007")]),
        (b"x0; y_ids\n a; [275]\n", [(" a", " b")]),
        (b'x0,y\nIt is 12", long\nSo, it\n', [('It is 12"', " long"), ("So", " it")]),
        (b'x0,y\n"a\r\nb", c\nd, e\r\n', [("a\r\nb", " c"), ("d", " e")]),
        (b'x0,y\ra, b\r"c\nd", e\r', [("a", " b"), ("c\nd", " e")]),
        (b"x0,y\nquestion, answer\nX0,Y\nA, b\n", [("question", " answer"), ("A", " b")]),
    ],
    ids=["verse", "numbered", "spaced", "padded ids", "inches", "CRLF", "CR", "like a header"],
)
def test_cells_that_leave_no_doubt_are_read_as_written(tmp_path, content, pairs):
    (tmp_path / "p.csv").write_bytes(content)
    assert as_text(tmp_path / "p.csv") == pairs


@given(st.lists(st.tuples(*[st.text('a,;"\n\r ', max_size=8).map("a{}".format)] * 2), min_size=1))
def test_the_csv_export_reads_back(tmp_path_factory, rows):
    frame = pl.DataFrame(rows, ["x0", "y"], orient="row")
    (path := tmp_path_factory.getbasetemp() / "export.csv").write_bytes(
        to_csv(frame.with_row_index("row").with_columns(k=None, verified=True))
    )
    assert read_table(path, {"x0": "x0", "y": "y"}).frame.rows() == rows


def test_the_authors_cells_of_several_lines_are_no_stray_quotes():
    table = read_table(data("magic-words/falcon-7b-top75.csv"), COLUMNS, {})
    assert table.frame["y"].str.contains("\n").any()


@pytest.mark.parametrize(
    "make_frame",
    [
        pl.DataFrame,
        pl.LazyFrame,
        pa.table,
        lambda columns: pd.DataFrame(columns, index=[7, 7]),
        lambda columns: pd.DataFrame(columns).convert_dtypes(),
        lambda columns: pa.table(columns).to_pandas(types_mapper=pd.ArrowDtype),
    ],
    ids=["polars", "lazy", "arrow", "pandas", "pandas with NA", "pandas on arrow"],
)
def test_every_kind_of_data_frame_gives_the_same_records(make_frame):
    columns = {"x0": ["NA", None], "x0_ids": [None, [1, 2]], "y": ["007", None], "y_ids": [None, 5]}
    assert to_records(make_frame(columns)) == [
        {"x0": "NA", "x0_ids": None, "y": "007", "y_ids": None},
        {"x0": None, "x0_ids": [1, 2], "y": None, "y_ids": 5},
    ]


def test_a_data_frame_may_not_name_a_column_twice():
    with pytest.raises(InputError, match="the same name"):
        to_records(pd.DataFrame([["a", " b", " c"]], columns=["x0", "y", "y"]))


def test_a_lone_surrogate_is_refused_in_objects_and_in_a_cell_of_messages(tmp_path):
    with pytest.raises(InputError, match="row 2: x0 holds the lone surrogate"):
        read_table(
            Path(IN_MEMORY_NAME), COLUMNS, records=to_records([("a", " b"), ("\ud800", " b")])
        )
    turns = json.dumps([{"role": "user", "content": "Hi \ud83d"}])
    (tmp_path / "p.csv").write_text(delimited(("messages", "y"), [(turns, "Yes")]))
    model = models.save_tiny(tmp_path / "chat", chat=chats.TRIMS)
    with pytest.raises(InputError, match=r"row 1 \(line 2\): a list holds the lone surrogate"):
        make_plan(
            Job(model=model, pairs=str(tmp_path / "p.csv"), prompt={"placement": "chat_user"})
        )


@pytest.mark.parametrize("name", ["c.txt", "c.csv", "c.json", "set/train.parquet"])
def test_a_state_lies_within_one_row(tmp_path, name, warnings):
    rows = [sentence for line in models.corpus().splitlines() for sentence in line.split(". ")]
    (tmp_path / "set").mkdir()
    (tmp_path / "c.txt").write_text("\n".join(rows))
    (tmp_path / "c.json").write_text(json.dumps(rows))
    pl.DataFrame({"text": rows}).write_csv(tmp_path / "c.csv")
    pl.DataFrame({"text": rows}).write_parquet(tmp_path / "set/train.parquet")
    source = (
        {"dataset": {"path": str(tmp_path / "set")}}
        if "/" in name
        else {"corpus": str(tmp_path / name)}
    )
    longest = sorted(len(row.split()) for row in rows)[-12] - 1
    pairs = sample_corpus(Pairs(**source, states=20, lengths=(4, longest)), vocabulary(), 0)
    for state, target, place in pairs.rows():
        assert vocabulary().decode(state + target) in rows[int(place.split(":")[1]) - 1]
    assert "To sample more of it" in warnings()[0]
    with pytest.raises(InputError, match=r"within one row.*shorter pairs\.lengths") as refusal:
        sample_corpus(Pairs(**source, lengths=(80,)), vocabulary(), 0)
    assert ("pairs.wrapped" in str(refusal.value)) == (name == "c.txt")
    if name != "c.txt":
        with pytest.raises(InputError, match="never joined"):
            sample_corpus(load_job({"pairs": {**source, "wrapped": True}}).pairs, vocabulary(), 0)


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
    monkeypatch.setattr(corpus, "_PIECE", corpus._PIECE.replace("4000000", "300"))
    count = len(words) - 8  # every span there is
    first, *others = (
        sample_corpus(
            Pairs(corpus=str(tmp_path / name), states=count, lengths=(8,), wrapped="wrap" in name),
            vocabulary(),
            0,
        )
        for name in ("line.txt", "array.json", "wrapped.txt.gz")
    )
    assert all(first.drop("source").equals(other.drop("source")) for other in others)
    for state, _, source in first.rows():
        start = int(source.split(":")[2]) - 1
        assert " ".join(words[start : start + 8]).startswith(vocabulary().decode(state).lstrip())


def test_a_data_set_is_streamed_whole_unless_it_is_sliced(tmp_path, monkeypatch, caplog):
    lines, asked, load = models.corpus().splitlines() * 100, [], datasets.load_dataset
    pl.DataFrame({"text": lines}).write_parquet(tmp_path / "train.parquet")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / ".cache")
    monkeypatch.setattr(logging.getLogger("sweeper"), "propagate", True)
    monkeypatch.setattr(hf_datasets, "PROGRESS_BYTES", 1000)
    caplog.set_level(logging.INFO, "sweeper")
    monkeypatch.setattr(datasets, "load_dataset", lambda *a, **k: asked.append(k) or load(*a, **k))

    def last_line(split):
        rows = sample_corpus(
            Pairs(dataset={"path": str(tmp_path), "split": split}), vocabulary(), 0
        )
        return max(int(source.split(":")[1]) for source in rows["source"])

    assert (last_line("train") > 2000, asked[-1]["streaming"]) == (True, True)
    assert f"Read {len(lines):,} rows" in caplog.text
    assert last_line("train[:10]") <= 10


def test_a_limit_keeps_the_targets_that_the_whole_job_has(tiny):
    pairs = {"states": 5, "targets": "uniform", "per_state": 40}
    whole, some = (make_plan(Job(model=tiny, pairs=pairs, limit=n)).rows for n in (None, 7))
    assert some.equals(whole[some["row"]])
    with pytest.raises(InputError, match="GiB or more"):
        make_plan(Job(model=tiny, pairs={**pairs, "states": 10**9}))
