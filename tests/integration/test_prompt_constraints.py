"""Bans, placements, and the tokens that a prompt may hold."""

import pytest

from sweeper import InputError, Job, reach
from sweeper.planning.resolved_job import resolve_job
from tests.support import models
from tests.support.helpers import thorough
from tests.support.vocabularies import allowed_texts, constraints_of, vocabulary


def test_each_ban_removes_what_it_says():
    everything = allowed_texts()
    assert everything - allowed_texts(forbid_target=True) == {" cat"}
    assert everything - allowed_texts(forbid_spellings=True) == {
        " cat",
        "cat",
        " Cat",
        "Cat",
        " CAT",
    }
    assert everything - allowed_texts(forbid_special=True) == {"<|endoftext|>"}
    assert everything - allowed_texts(forbid=[" dog", 198]) == {" dog", "\n"}
    assert allowed_texts(allow=[" dog", " cat"], forbid_target=True) == {" dog"}
    assert all(text.isascii() and text.isprintable() for text in allowed_texts(ascii_only=True))
    with pytest.raises(InputError, match="is 2 tokens"):
        allowed_texts(forbid=[" hot dog"])


def test_a_chat_has_its_bos_once():
    chat = constraints_of(
        Job(bos=True, prompt={"placement": "chat_user"}), vocabulary(models.SMOL_INSTRUCT)
    )
    assert chat.layout.lead[0] == 1 != chat.layout.lead[1]
    assert not {0, 1, 2} & set(chat.alphabet.ids)


@pytest.mark.parametrize("strategy", ["fast", *thorough("paper")])
@pytest.mark.parametrize(
    ("prompt", "pieces"),
    [
        ({"placement": "after"}, ["the sea", None]),
        ({"template": "Q{prompt}:{state}!"}, ["Q", None, ":", "the sea", "!"]),
    ],
)
def test_the_prompt_goes_where_the_job_says(tiny, strategy, prompt, pieces):
    prompt = prompt | {"forbid_target": True, "typeable": False}
    outcome = reach(tiny, "the sea", [77], strategy=strategy, prompt=prompt, bos=True)
    encode = models.tiny_tokenizer().encode
    ids = [
        0,
        *(i for piece in pieces for i in (outcome.prompt_ids if piece is None else encode(piece))),
    ]
    assert outcome.k > 0
    assert not outcome.contains_target
    assert models.generates(models.tiny_model(), ids, [77])


def test_only_typeable_witnesses_are_accepted_when_asked(tiny):
    free, typed = (
        reach(tiny, " the sea", [200], prompt={"typeable": flag}) for flag in (False, True)
    )
    tokenizer = models.tiny_tokenizer()
    for outcome, expected in ((free, False), (typed, True)):
        ids = outcome.prompt_ids + outcome.x0_ids
        assert outcome.typeable == (tokenizer.encode(tokenizer.decode(ids)) == ids) == expected


@pytest.mark.parametrize("rows", [280, 320])
def test_only_tokens_that_both_tokenizer_and_embedding_have_are_searched(tmp_path, rows):
    folder = models.save_tiny(tmp_path, rows=rows)
    assert resolve_job(Job(model=folder)).constraints.alphabet.ids.tolist() == list(
        range(min(rows, 300))
    )
    assert max(reach(folder, [40, 41], [77]).prompt_ids) < min(rows, 300)
    with pytest.raises(InputError, match="outside the model's vocabulary"):
        reach(folder, [40], [min(rows, 300)])


def test_remote_code_runs_only_when_the_job_says_so(tmp_path):
    folder, witness = models.save_tiny(tmp_path / "model"), tmp_path / "ran"
    (tmp_path / "model" / "own.py").write_text(
        f"open({str(witness)!r}, 'w').close()\n"
        "from transformers import GPT2Config, GPT2LMHeadModel\n"
        "class OwnConfig(GPT2Config):\n    model_type = 'own'\n"
        "class OwnModel(GPT2LMHeadModel):\n    config_class = OwnConfig\n"
    )
    config = tmp_path / "model" / "config.json"
    by_rules = (
        '"own", "auto_map": {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}'
    )
    config.write_text(config.read_text().replace('"gpt2"', by_rules))
    with pytest.raises(InputError, match="trust_remote_code: true"):
        reach(folder, [40, 41], [77])
    assert not witness.exists()
    assert reach(folder, [40, 41], [77], trust_remote_code=True).status == "reached"
    assert witness.exists()
