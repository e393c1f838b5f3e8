"""Pairs from files, corpora and data sets."""

import copy
import json
import re

import openpyxl
import polars as pl
import pytest
import transformers
from tokenizers import SentencePieceBPETokenizer

from sweeper import InputError
from sweeper.config.job import Job, Pairs, Prompt
from sweeper.data.corpus import sample_corpus
from sweeper.data.pair_frame import add_pair_ids, sample_rows
from sweeper.data.reader import read_pairs_file
from sweeper.model.template import Template
from sweeper.model.vocabulary import Vocabulary
from sweeper.planning.planner import make_plan
from tests.support import chats, models
from tests.support.helpers import data
from tests.support.pair_files import ROWS, delimited, expected, read
from tests.support.vocabularies import vocabulary


@pytest.mark.parametrize(
    "content",
    [
        delimited().encode(),
        delimited().encode("utf-8-sig"),
        delimited().replace("\n", "\r\n").encode(),
        delimited(delimiter="\t").encode("utf-16"),
        delimited(delimiter=";").encode(),
        delimited(header=(" Question", "ANSWER")).encode(),
        b"My pairs, 2nd try\n\n" + delimited().encode() + b"\n,\n",
        delimited(("n", "x0", "note", "y"), [(1, x0, "", y) for x0, y in ROWS]).encode(),
    ],
    ids=["plain", "bom", "crlf", "utf-16", "semicolons", "authors", "title", "extra"],
)
def test_a_table_reads_the_same_however_it_is_saved(tmp_path, content):
    (tmp_path / "p.csv").write_bytes(content)
    assert read(tmp_path / "p.csv") == expected()


def test_json_lines_parquet_and_workbooks(tmp_path):
    (tmp_path / "p.jsonl").write_text("\n\n".join(json.dumps({"X0": x0, "y": y}) for x0, y in ROWS))
    pl.DataFrame(expected(), schema=["x0_ids", "y_ids"], orient="row").write_parquet(
        tmp_path / "p.parquet"
    )
    book = openpyxl.Workbook()
    for row in [("Title",), (), ("x0", "Y"), *ROWS]:
        book.active.append(row)
    book.active["A8"].data_type = "s"
    book.save(tmp_path / "p.xlsx")
    assert [read(tmp_path / name) for name in ("p.jsonl", "p.parquet", "p.xlsx")] == [
        expected()
    ] * 3
    book.active["B7"] = 7
    book.save(tmp_path / "p.xlsx")
    with pytest.raises(InputError, match=r"row 4 \(line 7\): y is stored as the number"):
        read(tmp_path / "p.xlsx")


def test_ids_win_over_text_row_by_row(tmp_path):
    (tmp_path / "p.csv").write_text('x0,y,x0_ids,y_ids\nother,text,"[1, 2]",300.0\n a, b,,\n')
    assert read(tmp_path / "p.csv") == [([1, 2], [300]), ([257], [275])]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("x0,y\na,b\n,b\n", "row 2 (line 3): the state x0 is empty"),
        ("x0_ids,y_ids\n[1],[]\n", "row 1 (line 2): the target y is empty"),
        ("x0_ids,y_ids\n[1],[50257]\n", "row 1 (line 2): the id 50257 in the target y is outside"),
        ("x0_ids,y_ids\n[-1],[5]\n", "the id -1 in the state x0 is outside"),
        ("x0_ids,y_ids\n__import__('os').getcwd(),5\n", "should be token ids"),
        ("x0_ids,y_ids\n[1.5],5\n", "should be token ids"),
        ('x0_ids,y_ids\n[1],"1,234"\n', "may be one id or two"),
        ("x0,y\none, two,three\n", "row 1 (line 2): 3 cells under 2 columns"),
        ('x0,y\n"open,b\nc,d\n', "row 1 (line 2): its quotes do not pair up"),
        ('x0,y\nThe sky is, " blue"\n', "a space before the quotes"),
        ('x0\ty\nHe said\t"\nShe said\t"\n', "a lone quote has swallowed"),
        ("x0,y,x0_ids\nThe sky is blue,a,5 6 7 8\n", "another tokenizer"),
        ("x0,y,y_ids\na, Paris,5\nb, Rome,6\nc, Oslo,7\n", "another tokenizer"),
        ("x0,question,y\na,b,c\n", "both mean x0"),
        ("x0,x0_ids\na,1\n", "neither a column y nor y_ids"),
        ("a,b\n1,2\n", "no header"),
        ("x0,y\n", "no rows"),
        ("x0,y\n" + "a" * 2_000_000, "line 2: longer than the limit"),
    ],
    ids=lambda value: value[:30],
)
def test_a_wrong_table_is_explained(tmp_path, content, message):
    (tmp_path / "p.csv").write_text(content)
    with pytest.raises(InputError, match=re.escape(message)):
        read(tmp_path / "p.csv")


def test_ids_from_another_tokenizer_are_refused():
    assert len(read(data("magic-words/gpt2-ground-truth.csv"))) == 4000
    with pytest.raises(InputError, match="another tokenizer"):
        read(data("magic-words/llama-7b-top75.csv"))


@pytest.mark.parametrize("side", ["x0", "y"])
def test_text_with_a_token_that_the_model_lacks_is_refused(tmp_path, side):
    tokenizer = copy.deepcopy(models.tiny_tokenizer())
    tokenizer.add_tokens(["<new>"])
    tokenizer.save_pretrained(model := models.save_tiny(tmp_path / "model"))
    rows = [{"x0": "the", "y": " sea"}, {"x0": "the", "y": " sea", side: "<new>"}]
    (tmp_path / "p.json").write_text(json.dumps(rows))
    with pytest.raises(InputError, match=f"row 2: the id .* {side} is outside the model's vocab"):
        make_plan(Job(model=model, pairs=str(tmp_path / "p.json")))


@pytest.mark.parametrize("suffix", [".csv", ".jsonl", ".parquet"])
@pytest.mark.parametrize(
    ("placement", "rows"),
    [
        ("before", None),
        ("before", [{"x0": "the sky", "y": " is"}, {"x0": "the", "y_any": [" sea", " hill"]}]),
        ("chat_user", [{"system": "Be brief.", "x0": "Why?", "y": "the"}]),
        ("alone", [{"y": "The river rose."}]),
    ],
    ids=["sampled", "typed", "chat", "texts"],
)
def test_what_the_pairs_command_writes_is_read_back_with_no_warning(
    cli, tmp_path, placement, rows, suffix
):
    model = models.save_tiny(tmp_path / "model", chat=chats.TRIMS)
    flags = ("--model", model, "--set", f"prompt.placement={placement}")
    (tmp_path / "given.json").write_text(json.dumps(rows))
    source = ("--pairs", tmp_path / "given.json") if rows else ()
    first, second = tmp_path / f"first{suffix}", tmp_path / "second.parquet"
    for given, written in ((source, tmp_path / "direct.parquet"), (source, first)):
        assert cli("pairs", *flags, *given, "--to", written).code == 0
    done = cli("pairs", *flags, "--pairs", first, "--to", second)
    assert (done.code, done.err.count("\n"), "Wrote" in done.err) == (0, 1, True), done.err
    direct, again = (pl.read_parquet(path) for path in (tmp_path / "direct.parquet", second))
    assert again.drop("source").equals(direct.drop("source"))


@pytest.mark.parametrize(
    ("content", "placement", "ignored"),
    [
        ("Source,x0,y,note\nwiki,a, b,\n", "before", ["Source", "note"]),
        ("x0_ids,y,source\n[5], b,wiki\n[6], c\n", "before", ["source"]),
        ("x0_ids,y,source\n[5], b,built-in:3:7\n", "before", []),
        ("row,state_id,x0,y\n1,7,a, b\n", "before", ["row", "state_id"]),
        ("y,source\nSome text,John:3:16\n", "alone", ["source"]),
        ("row,pair_id,state_id,x0_ids,x0,y,source\n0,a,b,[5],a, b,\n", "alone", ["x0_ids", "x0"]),
    ],
)
def test_a_column_that_is_not_used_is_listed(tmp_path, content, placement, ignored):
    (tmp_path / "p.csv").write_text(content)
    template = Template(Job(prompt={"placement": placement}), vocabulary())
    assert read_pairs_file(Pairs(file=str(tmp_path / "p.csv")), template)[1].ignored == ignored


def test_a_limit_is_a_seeded_sample_and_equal_pairs_share_their_place():
    pairs = pl.DataFrame({"x0_ids": [[i % 90, 1] for i in range(100)], "y_ids": [[2]] * 100})
    some = sample_rows(pairs.with_row_index(), 10, seed=0)["index"].to_list()
    assert some == sorted(some) != list(range(10))
    assert some != sample_rows(pairs.with_row_index(), 10, seed=1)["index"].to_list()
    order = add_pair_ids(pairs, 0)["order"].to_list()
    assert order[:10] == order[90:]
    assert sorted(order[:90]) == list(range(90)) != order[:90]


def test_the_same_seed_samples_the_same_spans_for_every_tokenizer():
    spec = Pairs(states=50, target_lengths=(1, 3))
    gpt2, smol = (sample_corpus(spec, vocabulary(name), 3) for name in (models.GPT2, models.SMOL))
    assert gpt2["source"].equals(smol["source"])
    assert not gpt2["source"].equals(sample_corpus(spec, vocabulary(), 4)["source"])
    assert set(
        gpt2.group_by(pl.col("x0_ids").list.len(), pl.col("y_ids").list.len()).len()["len"]
    ) == {10}
    for name, frame in ((models.GPT2, gpt2), (models.SMOL, smol)):
        for state, target, source in frame.rows():
            _, line, word = source.split(":")
            text = " ".join(models.corpus().split("\n")[int(line) - 1].split()[int(word) - 1 :])
            assert text.startswith(vocabulary(name).decode(state + target).lstrip())


def test_text_files_and_datasets_give_the_same_pairs(tmp_path):
    lines = models.corpus().splitlines()
    (tmp_path / "text.txt").write_bytes("\r\n\r\n".join(lines).encode("utf-16"))
    (tmp_path / "set").mkdir()
    pl.DataFrame({"body": lines}).write_parquet(tmp_path / "set" / "train.parquet")
    dataset = {"path": str(tmp_path / "set"), "column": "body"}
    pl.DataFrame({"Text": lines}).write_csv(tmp_path / "text.csv")
    specs = [
        Pairs(),
        Pairs(corpus=str(tmp_path / "text.csv")),
        Pairs(corpus=str(tmp_path / "text.txt")),
        Pairs(dataset=dataset),
    ]
    first, *others = (sample_corpus(spec, vocabulary(), 0).drop("source") for spec in specs)
    assert all(first.equals(other) for other in others)
    with pytest.raises(InputError, match=r"no column 'bodi'. Did you mean 'body'"):
        sample_corpus(Pairs(dataset={**dataset, "column": "bodi"}), vocabulary(), 0)
    with pytest.raises(InputError, match="too few for 10,000 states"):
        sample_corpus(Pairs(states=50_000), vocabulary(), 0)


def test_wikitext_gives_the_papers_five_thousand_pairs():
    pairs = sample_corpus(
        Pairs(corpus=str(data("wikitext-2/valid.txt")), states=5000), vocabulary(), 0
    )
    assert dict(pairs["x0_ids"].list.len().value_counts().rows()) == dict.fromkeys(
        (8, 10, 16, 22, 32), 1000
    )


def test_a_tokenizer_that_adds_its_own_space_keeps_the_targets():
    trained = SentencePieceBPETokenizer()
    trained.train_from_iterator([models.corpus()], 400, show_progress=False)
    spaced = Vocabulary(transformers.TokenizersBackend(tokenizer_object=trained._tokenizer), 400)
    texts = [" the", "the", " "]
    assert spaced.decode_all(spaced.encode_continuations(texts)) == texts
    in_template = Vocabulary(spaced.tokenizer, 400, Prompt(template="{prompt}Q:{state}"))
    assert (
        spaced.decode_all([*spaced.encode_spans(["the"]), *in_template.encode_spans(["the"])])
        == texts[:2]
    )
