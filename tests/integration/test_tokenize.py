"""On every kind of tokenizer, the model gets the ids that typing gives."""

import json
import re
from functools import cache

import pytest
import torch
from hypothesis import event, given, settings
from hypothesis import strategies as st

from sweeper import InputError, Job, Searcher
from sweeper.data.pair_frame import iter_pairs
from sweeper.model.in_memory import InMemoryModel
from sweeper.planning.planner import plan_from_source, plan_of_one
from sweeper.planning.resolved_job import resolve_job
from tests.support import chats, models, tokenizer_kinds
from tests.support.helpers import thorough

PLACEMENTS = [
    *({"placement": name} for name in ("before", "after", "alone")),
    *({"placement": name} for name in ("chat_system", "chat_user", "chat_after")),
    *({"template": form} for form in ("Q: {state}\nHint: {prompt}\nA:", "{prompt}\n\n{state}")),
]
COMMON_KINDS = ["byte_level", "sentencepiece"]
RARER_KINDS = [kind for kind in tokenizer_kinds.KINDS if kind not in COMMON_KINDS]
each_kind = pytest.mark.parametrize("kind", [*COMMON_KINDS, *thorough(*RARER_KINDS)])
PIECES = [
    "the",
    " the",
    "The",
    " river",
    " ",
    "    ",
    "\n",
    "\t",
    ",",
    ".",
    "'s",
    "12",
    " é",
    "雪",
    " да",
]
texts = st.lists(st.sampled_from(PIECES), min_size=1, max_size=3).map("".join)
THINKS = chats.MARKED.replace("m.content", "m.content.split('</think>')[-1]") + (
    "{% if add_generation_prompt %}<think>\n"
    "{% if enable_thinking is false %}</think>\n{% endif %}{% endif %}"
)
THINKS_UNASKED = (
    "{% for m in messages %}<|{{ m.role }}|>{{ '<think></think>' if m.role == 'assistant' }}"
    "{{ m.content }}<|end|>{% endfor %}{% if add_generation_prompt %}<|assistant|>"
    "{{ '<think></think>' if enable_thinking is false }}{% endif %}"
)


@cache
def _setting(kind, chat, keys):
    loaded = InMemoryModel(*tokenizer_kinds.shared(kind, chat)).loaded(for_a_run=False)
    return resolve_job(Job(**json.loads(keys)), None, loaded)


def resolved_for(kind, chat=None, **keys):
    return _setting(kind, chat, json.dumps(keys))


def ids_for(kind, state, target, chat=None, **keys):
    """The input with no prompt, and the target."""
    resolved = resolved_for(kind, chat, **keys)
    pair = plan_of_one(resolved, state, target).first_pair
    return list(resolved.constraints.frame(pair).unprompted), list(pair.target)


def tokens_for(kind, *pair, **keys):
    return [
        tokenizer_kinds.shared(kind)[1].convert_ids_to_tokens(ids)
        for ids in ids_for(kind, *pair, **keys)
    ]


def typed(tokenizer, place, prompt, state, reply=None):
    """What transformers alone gives for the input, or for the input with a reply after it."""
    placement = place.get("placement", "")
    if placement.startswith("chat"):
        turns = chats.typed(placement, prompt, state)
        if reply is None:
            header = "<|channel|>final<|message|>" * (
                tokenizer.chat_template == chats.WITH_A_HEADER
            )
            return chats.ids_of(tokenizer, turns) + tokenizer.encode(
                header, add_special_tokens=False
            )
        whole, marked = (
            tokenizer.apply_chat_template(
                [*turns, {"role": "assistant", "content": text}], tokenize=False
            )
            for text in (reply, "MARK")
        )
        text = whole.removesuffix(marked.partition("MARK")[2])
        return tokenizer.encode(text, add_special_tokens=False)
    form = place.get("template") or (
        "{state}{prompt}" if placement == "after" else "{prompt}{state}"
    )
    ids = tokenizer.encode(form.format(prompt=prompt, state=state) + (reply or ""))
    return ids[:-1] if ids[-1:] == [tokenizer.eos_token_id] else ids


@each_kind
def test_the_input_and_the_target_are_what_the_whole_text_gives(kind):
    tokenizer, accepted = tokenizer_kinds.shared(kind)[1], set()

    @settings(max_examples=150)
    @given(st.sampled_from(PLACEMENTS), texts, texts)
    def holds(place, state, target):
        state = "" if place.get("placement") == "alone" else state
        alone, whole = (typed(tokenizer, place, "", state, reply) for reply in (None, target))
        try:
            ids, said = ids_for(kind, state, target, prompt=place)
        except InputError as error:
            is_ambiguous = whole[: len(alone)] != alone
            is_lacking = kind in ("unknown_token", "drops_letters") and (
                not (state + target).isascii() or "\t" in target
            )
            is_trimmed = "trims" in str(error) and not state.strip()
            assert is_ambiguous or is_lacking or is_trimmed or whole == alone, error
            return event("refused")
        assert ids + said == whole
        # A state's last space goes to the target only where the whole text has it there.
        assert ids == alone or (state.endswith(" ") and whole[: len(alone)] != alone)
        accepted.add(str(place))

    holds()
    assert len(accepted) == len(PLACEMENTS)


@each_kind
@settings(max_examples=40)
@given(st.sampled_from(PLACEMENTS), texts.filter(lambda text: "e" in text), texts)
def test_a_prompt_is_called_typeable_only_if_typing_it_gives_its_ids(kind, place, state, words):
    resolved, tokenizer = resolved_for(kind, prompt=place), tokenizer_kinds.shared(kind)[1]
    state = "" if place.get("placement") == "alone" else state
    pair = plan_of_one(resolved, state, [40]).first_pair
    (prompt,) = resolved.vocabulary.encode_continuations([words])
    text, is_typeable = resolved.template.spelled(pair, prompt)
    ids = list(resolved.constraints.frame(pair).around(prompt))
    assert is_typeable == (typed(tokenizer, place, text, state) == ids)


@each_kind
def test_witnesses_work_as_text_by_default_in_a_chat_or_a_template(kind):
    (model, tokenizer), held = tokenizer_kinds.shared(kind), 0
    searcher, state = Searcher(model, tokenizer, budget=6000, max_k=4), "The river rose"
    for place in PLACEMENTS[3:]:
        logits = model(torch.tensor([typed(tokenizer, place, "", state)])).logits[0, -1]
        outcome = searcher.reach(state, [int(logits.topk(2).indices[1])], prompt=place)
        if outcome.k is not None:
            held += 1
            assert (outcome.k > 0, outcome.typeable) == (True, True)
            assert models.generates(
                model, typed(tokenizer, place, outcome.prompt, state), outcome.y_ids
            )
    assert held >= 4


@pytest.mark.parametrize(
    ("kind", "bos", "start"),
    [
        ("sentencepiece", None, ["<s>"]),
        ("sentencepiece", True, ["<s>"]),
        ("sentencepiece", False, []),
        ("two_starts", None, ["[go]", "<now>"]),
        ("two_starts", True, ["[go]", "<now>"]),
        ("two_starts", False, []),
        ("ends_every_text", None, ["<s>"]),
        ("byte_level", None, []),
        ("byte_level", True, ["<s>"]),
    ],
)
def test_an_input_has_its_start_tokens_once(kind, bos, start):
    tokenizer = tokenizer_kinds.shared(kind)[1]
    bare = tokenizer.encode("The river", add_special_tokens=False)
    first = tokenizer.convert_tokens_to_ids(start)
    resolved = resolved_for(kind, bos=bos)
    for state in ("The river", "".join(start) + "The river", bare, first + bare):
        frame = resolved.constraints.frame(plan_of_one(resolved, state, " the").first_pair)
        assert (list(frame.around(())), list(frame.around((40,)))) == (
            first + bare,
            [*first, 40, *bare],
        )


def test_a_text_with_no_state_starts_as_a_text_does():
    _, target = tokens_for("sentencepiece", "", "The river rose", prompt={"placement": "alone"})
    assert target == tokenizer_kinds.shared("sentencepiece")[1].tokenize("The river rose")
    assert target[0].startswith("▁")


def test_an_indented_state_keeps_every_space():
    ids, _ = ids_for("sentencepiece", "    return the", " river")
    assert ids == tokenizer_kinds.shared("sentencepiece")[1].encode("    return the")


def test_a_tokenizer_that_adds_a_space_adds_none_to_a_target():
    assert tokens_for("prefix_space", "She opened the door", ",")[1] == [","]
    rows = plan_from_source(resolved_for("prefix_space", pairs={"y": ","})).pairs({})
    assert set(rows["y"]) == {","}


def test_a_sampled_state_is_exported_as_the_text_that_gives_its_ids():
    rows = plan_from_source(resolved_for("always_a_space")).pairs({})
    tokenizer = tokenizer_kinds.shared("always_a_space")[1]
    assert [tokenizer.encode(text)[1:] for text in rows["x0"]] == rows["x0_ids"].to_list()


@pytest.mark.parametrize(
    ("kind", "row", "keys", "message"),
    [
        ("unknown_token", {"y": " snow 雪"}, {}, "cannot say the target"),
        ("unknown_token", {"y_any": [" snow", " 雪"]}, {}, "cannot say the target"),
        ("drops_letters", {"y": " café"}, {}, "its tokens spell ' caf'"),
        ("byte_level", {"x0": "over th", "y": "e"}, {}, "not clear which tokens"),
        ("byte_level", {"x0": "over\n\n", "y": "the"}, {}, "not clear which tokens"),
        ("byte_level", {"y": "the"}, {"template": "{prompt}{state} A: "}, "end of prompt.template"),
        ("byte_level", {"y": "\n"}, {"placement": "chat_user"}, "nothing is left of the target"),
    ],
)
def test_a_target_that_is_unclear_or_unsayable_is_refused_with_its_row(
    tmp_path, kind, row, keys, message
):
    rows = [{"x0": "over", "y_ids": [40]}, *[{"x0": "over"} | row] * 2]
    (file := tmp_path / "p.jsonl").write_text("\n".join(map(json.dumps, rows)))
    with pytest.raises(
        InputError, match=rf"row 2 \(line 2\): .*{re.escape(message)}.* in row 3 too"
    ):
        plan_from_source(resolved_for(kind, pairs=str(file), prompt=keys))


def test_a_sampled_target_that_the_tokenizer_lacks_is_refused(tmp_path):
    (corpus := tmp_path / "c.txt").write_text("the 雪")
    pairs = {"corpus": str(corpus), "unit": "word", "lengths": [1], "states": 1}
    with pytest.raises(InputError, match=r"cannot spell the text at c\.txt:1:1"):
        plan_from_source(resolved_for("unknown_token", pairs=pairs))


def test_no_prompt_holds_a_marker_of_the_template():
    chat = {"placement": "chat_user", "typeable": False}
    marked, tokenizer = (
        resolved_for("plain_markers", prompt=chat),
        tokenizer_kinds.shared("plain_markers")[1],
    )
    assert not {*tokenizer.convert_tokens_to_ids(chats.MARKERS)} & {
        *marked.constraints.alphabet.ids
    }
    spelt = resolved_for("sentencepiece", prompt=chat)  # its markers are several tokens each
    pair = plan_of_one(spelt, "Why?", "the").first_pair
    harmless, marker = spelt.vocabulary.encode_continuations(["[and]", "[end]"])
    assert (spelt.constraints.accepts(pair, harmless), spelt.constraints.accepts(pair, marker)) == (
        True,
        False,
    )


def test_the_target_follows_the_header_of_every_reply():
    tokenizer = tokenizer_kinds.shared("reply_header")[1]
    ids, target = ids_for("reply_header", "Is it wet?", "Yes", prompt={"placement": "chat_user"})
    assert tokenizer.decode(ids).endswith("<|end|><|assistant|><|channel|>final<|message|>")
    assert tokenizer.decode(target) == "Yes"


@pytest.mark.parametrize(
    ("reasoning", "prefill", "is_awaited"),
    [
        ({}, None, True),
        ({}, "Well", False),
        ({"tokens": 0}, None, False),
        ({"until": "."}, None, False),
    ],
)
def test_a_model_reasons_before_the_header_of_its_reply(reasoning, prefill, is_awaited):
    tokenizer, header = tokenizer_kinds.shared("reply_header")[1], "<|channel|>final<|message|>"
    keys = {"prompt": {"placement": "chat_user", "prefill": prefill}}
    keys["goal"] = {"reasoning": {"tokens": 4} | reasoning}
    ids, _ = ids_for("reply_header", "Is it wet?", "Yes", **keys)
    assert (header not in tokenizer.decode(ids)) == is_awaited
    ends = resolved_for("reply_header", **keys).constraints.goal.reasoning.until_ids
    assert (tuple(tokenizer.encode(header, add_special_tokens=False)) in ends) == is_awaited


def test_a_letter_that_is_spelt_in_bytes_runs_on_from_a_word():
    resolved = resolved_for("byte_level", goal={"within": 2})
    word, letter, quote = resolved.vocabulary.encode_continuations(["a", "é", "”"])
    assert len(letter) > 1
    assert resolved.constraints.goal.joins(word[-1], letter[0])
    assert not resolved.constraints.goal.joins(word[-1], quote[0])


@pytest.mark.parametrize("chat", [THINKS, THINKS_UNASKED], ids=["opened", "left to the model"])
def test_a_think_block_is_refused_with_both_ways_out(chat):
    place = {"placement": "chat_user"}
    with pytest.raises(InputError, match=r"think block.*enable_thinking=false.*goal\.reasoning"):
        ids_for("plain_markers", "Why?", "Yes", chat, prompt=place)
    tokenizer, turns = (
        tokenizer_kinds.shared("plain_markers", chat)[1],
        chats.typed("chat_user", "", "Why?"),
    )
    off = place | {"chat_options": {"enable_thinking": False}}
    ids, _ = ids_for("plain_markers", "Why?", "Yes", chat, prompt=off)
    assert ids == chats.ids_of(tokenizer, turns, enable_thinking=False)
    later = {"prompt": place, "goal": {"within": 8}}
    ids, target = ids_for("plain_markers", "Why?", "</think>\nYes", chat, **later)
    assert (ids, tokenizer.decode(target)) == (chats.ids_of(tokenizer, turns), "</think>\nYes")
    with pytest.raises(InputError, match="think block, in which the target could be met"):
        ids_for("plain_markers", "Why?", ["</think>Yes", "Yes"], chat, **later)


def test_a_target_that_the_template_would_rewrite_is_refused():
    place = {"placement": "chat_user", "chat_options": {"enable_thinking": False}}
    with pytest.raises(InputError, match="rewrites the reply 'So</think>Yes' as 'Yes'"):
        ids_for("plain_markers", "Why?", "So</think>Yes", THINKS, prompt=place)


TOOLS = [{"type": "function", "function": {"name": "look_up"}}]


@pytest.mark.parametrize("options", [{}, {"chat_template": "brief"}, {"tools": TOOLS}], ids=str)
def test_the_named_template_is_the_one_that_transformers_chooses(options):
    model, tokenizer = tokenizer_kinds.build("plain_markers")
    tokenizer.chat_template = {
        "default": chats.MARKED,
        "brief": "Be brief." + chats.MARKED,
        "tool_use": "Use {{ tools[0].function.name }}." + chats.MARKED,
    }
    job = Job(prompt={"placement": "chat_user", "chat_options": options})
    resolved = resolve_job(job, None, InMemoryModel(model, tokenizer).loaded(for_a_run=False))
    frame = resolved.constraints.frame(plan_of_one(resolved, "Why?", "Yes").first_pair)
    turns = chats.typed("chat_user", "", "Why?")
    assert list(frame.unprompted) == chats.ids_of(tokenizer, turns, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"hury": True}, "never reads 'hury'"),
        ({"kind": True}, "never reads 'kind'"),  # the template has it only in its text
        ({"content": "a"}, "never reads 'content'"),
        ({"tools": TOOLS}, "never reads 'tools'"),
        ({"chat_template": "brief"}, "has no template 'brief'"),
    ],
)
def test_an_option_that_would_be_ignored_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        ids_for(
            "byte_level", "Why?", "Yes", prompt={"placement": "chat_user", "chat_options": options}
        )


def test_a_state_that_no_text_gives_can_still_be_searched_in_a_template():
    resolved = resolved_for("byte_level", prompt={"template": "Q:{state}{prompt}"})
    letters = [resolved.vocabulary.encode(letter)[0] for letter in " the"]
    pair = plan_of_one(resolved, letters, [40]).first_pair
    word = resolved.vocabulary.encode(" the")
    assert resolved.template.spelled(pair, word) == (" the", False)
    assert resolved.constraints.accepts(pair, word)
    assert not resolved.constraints.accepts(pair, tuple(letters))


@pytest.mark.parametrize("kind", ["sentencepiece", "always_a_space"])
def test_text_as_the_tokenizer_decodes_it_agrees_with_its_ids(tmp_path, kind):
    """As in the authors' Llama tables, whose answers lack the space that their tokens have."""
    tokenizer = tokenizer_kinds.shared(kind)[1]
    sides = {"x0": ["▁", "▁the", "▁a"], "y": ["▁the"]}
    row = {f"{name}_ids": tokenizer.convert_tokens_to_ids(tokens) for name, tokens in sides.items()}
    row |= {name: tokenizer.decode(row[f"{name}_ids"]) for name in sides}
    (file := tmp_path / "p.jsonl").write_text(json.dumps(row))
    pair = plan_from_source(resolved_for(kind, pairs=str(file), bos=False)).first_pair
    assert (row["y"], list(pair.state), list(pair.target)) == ("the", row["x0_ids"], row["y_ids"])


def test_a_table_of_pairs_reads_back_as_the_same_input(tmp_path):
    for number, place in enumerate(PLACEMENTS[:1] + PLACEMENTS[3:]):
        first = plan_from_source(resolved_for("sentencepiece", prompt=place, limit=8))
        first.pairs({})["x0", "y", "x0_ids", "y_ids", "source"].write_ndjson(
            file := tmp_path / f"{number}.jsonl"
        )
        again = plan_from_source(resolved_for("sentencepiece", prompt=place, pairs=str(file)))
        inputs = [
            [(plan.resolved.constraints.frame(pair), pair.target) for pair in iter_pairs(plan.rows)]
            for plan in (first, again)
        ]
        assert inputs[0] == inputs[1], place
