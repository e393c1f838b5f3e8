"""The model gets the ids that the library gives for the text as a whole."""

import copy
import json
from dataclasses import replace
from functools import cache

import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from sweeper import InputError, Job
from sweeper.core.constraints import Pair, PromptConstraints
from sweeper.core.problem import Alphabet
from sweeper.data.pair_frame import iter_pairs
from sweeper.engines.torch_engine import TorchEngine
from sweeper.model.template import Template
from sweeper.model.vocabulary import Vocabulary
from sweeper.planning.planner import plan_from_source, plan_of_one
from sweeper.planning.resolved_job import resolve_job
from sweeper.search.climb import climb
from sweeper.search.fast_ladder import FastLadder
from sweeper.search.ladders import shortest_witness
from tests.support import chats, models
from tests.support.helpers import thorough

TOKENIZERS = ["spaced", *thorough(models.GPT2, models.SMOL)]
CHATS = [
    *(
        (chat, place)
        for chat in ("TRIMS", "DATED")
        for place in ("chat_system", "chat_user", "chat_after")
    ),
    *(("NO_SYSTEM", place) for place in ("chat_user", "chat_after")),
]
TEMPLATES = ["Q: {state}\nHint:{prompt}\nA:", "Say {prompt}\n\n{state}", "{prompt}the{state}s. "]
PIECES = ["the", " sea", "What", " ", "  ", "\n", "?", ".", "'s", "12", "{prompt}"]
texts = st.lists(st.sampled_from(PIECES), min_size=1, max_size=5).map("".join).filter(str.strip)


@cache
def tokenizer_of(name):
    if name == "spaced":
        return copy.deepcopy(models.spaced_tokenizer())
    return transformers.AutoTokenizer.from_pretrained(name)


@cache
def vocabulary_of(name):
    return Vocabulary(tokenizer_of(name), 10**6)


@cache
def engine_of(name):
    return TorchEngine(models.tiny_model("llama", rows=len(tokenizer_of(name)), hidden_size=32))


def chat_template(name, chat, placement):
    tokenizer_of(name).chat_template = getattr(chats, chat)
    return Template(Job(prompt={"placement": placement, "typeable": True}), vocabulary_of(name))


def placed(template, state, earlier=()):
    messages = json.dumps([*earlier, {"role": "user", "content": state}]) if earlier else None
    ids, frame = template.place_text(state, messages)
    return Pair(ids, (1,), frame, text=state, messages=messages), frame or template.layout.frame(
        ids
    )


@pytest.mark.parametrize("name", TOKENIZERS)
@given(st.sampled_from(TEMPLATES), texts)
def test_a_template_with_no_prompt_is_encoded_whole(name, form, state):
    template = Template(Job(prompt={"template": form}, bos=False), vocabulary_of(name))
    whole = form.replace("{prompt}", "").replace("{state}", state)
    expected = tokenizer_of(name).encode(whole, add_special_tokens=False)
    assert list(placed(template, state)[1].unprompted) == expected


@pytest.mark.parametrize("name", TOKENIZERS)
@given(st.sampled_from(CHATS), texts, st.lists(texts, max_size=1), st.booleans())
def test_a_chat_with_no_prompt_is_encoded_whole(name, chat, state, said, has_system):
    earlier = [{"role": role, "content": text} for text in said for role in ("user", "assistant")]
    if has_system and chat[0] != "NO_SYSTEM":
        earlier.insert(0, {"role": "system", "content": state})
    _, frame = placed(chat_template(name, *chat), state, earlier)
    messages = chats.typed(chat[1], "", state, earlier)
    assert list(frame.unprompted) == chats.ids_of(tokenizer_of(name), messages)


@pytest.mark.parametrize("name", TOKENIZERS)
def test_each_typeable_witness_holds_through_the_chat_template_and_generate(name):
    engine, ids, held = engine_of(name), vocabulary_of(name).ids, []

    @settings(max_examples=12)
    @given(st.sampled_from(CHATS), texts)
    def holds(chat, state):
        template = chat_template(name, *chat)
        pair, frame = placed(template, state)
        second = int(engine.likeliest([(frame.unprompted, 2)])[0][0][1])
        pair = replace(pair, target=(second,))
        constraints = PromptConstraints(
            Alphabet(ids[3:]), ids, template.layout, fits_template=template.admits
        )
        (attempts,) = climb(
            engine, constraints, FastLadder(len(ids)), {"a": pair}, budget=3000
        ).values()
        if witness := shortest_witness(attempts):
            text, typeable = template.spelled(pair, witness.prompt)
            whole = chats.ids_of(tokenizer_of(name), chats.typed(chat[1], text, state))
            assert typeable
            assert models.generates(engine.model, whole, [second])
            held.append(chat)

    holds()
    assert len(held) >= 6


def test_a_space_that_the_template_trims_away_is_not_typeable():
    template, words = chat_template(models.GPT2, "TRIMS", "chat_system"), vocabulary_of(models.GPT2)
    pair, _ = placed(template, "Why?")
    assert template.spelled(pair, words.encode("red")) == ("red", True)
    assert template.spelled(pair, words.encode(" red")) == (" red", False)


def test_a_space_that_the_template_supplies_is_not_typed_again():
    template, words = chat_template(models.GPT2, "DATED", "chat_system"), vocabulary_of(models.GPT2)
    assert template.spelled(placed(template, "Why?")[0], words.encode(" red")) == ("red", True)


@cache
def pythia(**keys):
    prompt = {key: value for key, value in keys.items() if key != "bos"}
    return resolve_job(Job(model=models.PYTHIA, prompt=prompt, bos=keys.get("bos")))


@pytest.mark.parametrize(
    ("keys", "state", "target", "expected"),
    [
        ({"placement": "after"}, "States of ", "America", ("States of", " America")),
        ({"template": "{prompt}Q: {state}"}, "States of ", "America", ("Q: States of", " America")),
        ({"template": "{prompt}{state}:"}, "States of ", "America", ("States of :", "America")),
        ({}, "States of ", "\n", ("States of", " \n")),
        ({}, "States of  ", "America", ("States of  ", "America")),  # two spaces are one token
        ({}, "States of\n", "America", ("States of\n", "America")),
        ({}, [209], "America", (" ", "America")),
        ({}, "States of ", [21875], ("States of ", None)),
    ],
)
def test_it_moves_only_where_the_tokenizer_joins_text_to_text(keys, state, target, expected):
    resolved = pythia(**keys)
    pair, decode = plan_of_one(resolved, state, target).first_pair, resolved.vocabulary.decode
    said = decode(pair.target) if isinstance(target, str) else None
    assert (decode(resolved.constraints.frame(pair).unprompted), said) == expected


@pytest.mark.parametrize(
    "keys", [{}, {"placement": "after"}, {"template": "<|endoftext|>{prompt}{state}:"}], ids=str
)
@pytest.mark.parametrize("state", ["<|endoftext|>The sky", [0, 510, 8467]], ids=["text", "ids"])
def test_there_is_one_bos(keys, state):
    resolved = pythia(bos=True, **keys)
    frame = resolved.constraints.frame(plan_of_one(resolved, state, " blue").first_pair)
    for ids in (frame.around(()), frame.around((7,))):
        assert (ids[0], ids.count(0)) == (0, 1)
        assert {510, 8467} < set(ids)


def test_given_ids_stay_as_they_are_in_a_template():
    resolved = pythia(template=TEMPLATES[0])
    given = resolved.vocabulary.encode("What is")
    ids = resolved.constraints.frame(plan_of_one(resolved, given, " blue").first_pair).unprompted
    assert ids[:5] == (*resolved.vocabulary.encode("Q: "), *given)


def test_a_target_may_end_with_the_end_of_text_but_not_go_on():
    assert plan_of_one(pythia(), "The sky", " blue<|endoftext|>").first_pair.target[-1] == 0
    with pytest.raises(InputError, match="end-of-text token before its end"):
        plan_of_one(pythia(), "The sky", "<|endoftext|> blue")


def test_a_sampled_state_keeps_its_length_and_its_id_in_a_template():
    plain, resolved = plan_from_source(pythia()).pairs({}), pythia(template=TEMPLATES[0])
    plan = plan_from_source(resolved)
    assert plan.pairs({})["x0_ids", "pair_id"].equals(plain["x0_ids", "pair_id"])
    for pair, text in zip(iter_pairs(plan.rows), plain["x0"], strict=True):
        whole = f"Q: {text.removeprefix(' ')}\nHint:\nA:"
        assert resolved.constraints.frame(pair).unprompted == resolved.vocabulary.encode(whole)
