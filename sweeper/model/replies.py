"""Puts a job's goal in token ids, and reads what the model writes as text."""

import json
from dataclasses import dataclass
from typing import Any

from sweeper.config.job import Job, ReasoningKeys
from sweeper.core.constraints import Pair
from sweeper.core.errors import InputError
from sweeper.core.goal import ENDS_IN_A_WORD, STARTS_IN_A_WORD, Goal, Reasoning, Tokens
from sweeper.core.spelling import BROKEN, is_word_character
from sweeper.model.judge import Judge
from sweeper.model.template import Template
from sweeper.search.interface import Attempt
from sweeper.store.manifest import Manifest


def make_goal(
    job: Job, template: Template, stop_ids: Tokens, rows: int, stored: Manifest | None
) -> Goal:
    """`rows` is the size of the model's vocabulary. A `stored` run keeps the meaning that it had."""
    keys = job.goal
    if keys.then_stop and not stop_ids:
        raise InputError(f"goal.then_stop needs an end-of-text token, and '{job.model}' has none.")
    reasoning = stored.reasoning if stored and keys.reasoning else None
    if keys.reasoning and not reasoning:
        reasoning = _encode_reasoning(keys.reasoning, template)
    whole_words = keys.within > 0 and (stored is None or stored.whole_words)
    return Goal(
        **keys.model_dump(exclude={"reasoning", "judge", "tokens"}),
        reasoning=reasoning,
        judge=keys.judge_name,
        tokens=keys.tokens or 0,
        stop_ids=stop_ids,
        whole_words=whole_words,
        word_edges=_find_word_edges(template, rows) if whole_words else b"",
    )


def _encode_reasoning(keys: ReasoningKeys, template: Template) -> Reasoning:
    vocabulary, ends = template.vocabulary, list[Tokens]()
    if until := keys.until or template.find_end_of_thinking():
        (typed,) = vocabulary.encode_continuations([until])
        ends = [(token,) for token, text in vocabulary.texts.items() if until in text]
        ends += [typed] * (len(typed) > 1 and until in vocabulary.decode(typed))
    then_ids: Tokens = ()
    if keys.then:
        encode = vocabulary.encode_continuations
        then_ids = vocabulary.checked(keys.then, "goal.reasoning.then", encode)
    return Reasoning(keys.tokens, until, keys.then, tuple(ends), then_ids)


def _find_word_edges(template: Template, rows: int) -> bytes:
    vocabulary = template.vocabulary
    texts = (vocabulary.texts.get(token, "") for token in range(rows))
    edges = bytearray(
        STARTS_IN_A_WORD * is_word_character(text[:1])
        + ENDS_IN_A_WORD * is_word_character(text[-1:])
        for text in texts
    )
    # A letter that is spelt in bytes shows in no token's text. Above these, quotes share a first byte.
    letters = [c for c in map(chr, range(0xC0, 0x2000)) if c.isalpha() and is_word_character(c)]
    for ids in vocabulary.encode_continuations(letters):
        if len(ids) > 1 and vocabulary.texts.get(ids[0], "").startswith(BROKEN):
            edges[ids[0]] |= STARTS_IN_A_WORD
    return bytes(edges)


def spell_writing(template: Template, pair: Pair, attempt: Attempt) -> dict[str, Any]:
    """Return the columns for what the model wrote in an attempt, where it has any."""
    columns: dict[str, Any] = {}
    if (said := attempt.said) is not None:
        columns |= {"said_ids": list(said), "said": template.decode_reply(pair, said)}
    if (ids := attempt.reasoning) is not None:
        columns |= {"reasoning_ids": list(ids), "reasoning": template.vocabulary.decode(ids)}
    return columns


@dataclass(frozen=True)
class PairReader:
    """Reads what the model writes for one pair."""

    template: Template
    test: Judge | None
    pair: Pair

    def spell(self, ids: Tokens) -> str:
        return self.template.vocabulary.decode(ids)

    def judge(self, reply: Tokens) -> float:
        assert self.test is not None
        pair, template = self.pair, self.template
        row = {
            "x0": template.decode_state(pair.state) if pair.text is None else pair.text,
            "y": self.spell(pair.target) if pair.target else None,
            **json.loads(pair.cells or "{}"),
        }
        return self.test.rate(template.decode_reply(pair, reply), row)
