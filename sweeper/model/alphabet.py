"""A job's bans as token ids, and with them its rules."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from sweeper.core.errors import InputError
from sweeper.core.problem import Alphabet
from sweeper.core.rules import Rules
from sweeper.job.config import Job, Prompt
from sweeper.model.template import Template
from sweeper.model.vocabulary import Vocabulary


def make_rules(job: Job, template: Template) -> Rules:
    prompt, vocabulary = job.prompt, template.vocabulary
    end = vocabulary.tokenizer.eos_token_id
    words = defaultdict(list)
    for token, text in vocabulary.texts.items():
        if "\ufffd" not in text:  # pieces of different characters all decode to this
            words[text.strip().casefold() or text].append(token)
    groups = [tuple(group) for group in words.values() if len(group) > 1]
    bracket, stop, newline = (
        ids[-1:] for ids in vocabulary.encode_continuations([" (", ".", "\n"])
    )
    return Rules(
        alphabet=Alphabet(_alphabet(prompt, vocabulary)),
        vocabulary=vocabulary.ids,
        layout=template.layout,
        min_margin=job.min_margin or 0.0,
        forbid_target=prompt.resolved()["forbid_target"],
        forbid_spellings=prompt.forbid_spellings,
        separators=(*bracket, *stop, *(() if end is None else (end,)), *newline),
        spellings={token: group for group in groups for token in group},
        typeable=template.is_typeable if prompt.typeable else None,
    )


def _alphabet(prompt: Prompt, vocabulary: Vocabulary) -> Any:
    allowed = set(vocabulary.texts)
    if prompt.allow is not None:
        allowed &= _listed(prompt.allow, "prompt.allow", vocabulary)
    allowed -= _listed(prompt.forbid, "prompt.forbid", vocabulary)
    if prompt.resolved()["forbid_special"]:
        allowed -= vocabulary.special
    if prompt.ascii_only:
        allowed = {token for token in allowed if re.fullmatch("[ -~]+", vocabulary.texts[token])}
    if not allowed:
        raise InputError("The job's bans leave no token for a prompt.")
    return np.array(sorted(allowed), dtype=np.int64)


def _listed(entries: Sequence[int | str], key: str, vocabulary: Vocabulary) -> set[int]:
    tokens = set()
    for entry in entries:
        ids = (entry,) if isinstance(entry, int) else vocabulary.encode_continuations([entry])[0]
        if len(ids) != 1:
            raise InputError(f"{key}: {entry!r} is {len(ids)} tokens {list(ids)}, not one.")
        if ids[0] not in vocabulary.texts:
            raise InputError(f"{key}: the id {ids[0]} is outside the model's vocabulary.")
        tokens.add(ids[0])
    return tokens
