"""Turns a job's limits on the prompt into token ids."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from sweeper.config.job import Job, Prompt
from sweeper.core.constraints import PromptConstraints
from sweeper.core.errors import InputError
from sweeper.core.problem import Alphabet, Tokens
from sweeper.core.spelling import BROKEN, find_spellings, spells
from sweeper.model.template import Template
from sweeper.model.vocabulary import Vocabulary


def make_constraints(job: Job, template: Template) -> PromptConstraints:
    """Build the constraints that every prompt of the job must meet."""
    prompt, vocabulary = job.prompt, template.vocabulary
    end = vocabulary.tokenizer.eos_token_id
    bracket, stop, newline = (
        ids[-1:] for ids in vocabulary.encode_continuations([" (", ".", "\n"])
    )
    starts = (*vocabulary.start_ids[:1], vocabulary.tokenizer.bos_token_id, end)
    start = [token for token in starts if token in vocabulary.texts][:1]
    if prompt.max_surprisal and not start:
        raise InputError(
            f"prompt.max_surprisal needs a start or end-of-text token, and '{job.model}' has none."
        )
    return PromptConstraints(
        start=tuple(start),
        max_surprisal=prompt.max_surprisal,
        alphabet=Alphabet(_list_allowed_tokens(prompt, template)),
        vocabulary=vocabulary.ids,
        layout=template.layout,
        min_margin=job.min_margin or 0.0,
        forbid_target=prompt.resolved()["forbid_target"],
        forbid_spellings=prompt.forbid_spellings,
        separators=(*bracket, *stop, *(() if end is None else (end,)), *newline),
        spellings=_group_spellings(vocabulary.texts),
        fits_template=template.admits
        if prompt.must_be_typeable or template.banned_markers
        else None,
        text_ban=TargetTextBan(vocabulary) if prompt.forbid_text else None,
    )


def _group_spellings(texts: Mapping[int, str]) -> dict[int, Tokens]:
    """Map each token to the others that differ from it only in case or in spaces."""
    words = defaultdict(list)
    for token, text in texts.items():
        if BROKEN not in text:
            words[text.strip().casefold() or text].append(token)

    def rank(token: int, group: list[int]) -> Tokens:
        # In an echo, the same letters without their space do best, and capitals next.
        letters = texts[token].strip()
        ranked = sorted(group, key=lambda t: (texts[t].strip() != letters, not texts[t].isupper()))
        return tuple(other for other in ranked if other != token)

    return {token: rank(token, group) for group in words.values() if group[1:] for token in group}


def _list_allowed_tokens(prompt: Prompt, template: Template) -> Any:
    vocabulary = template.vocabulary
    allowed = set(vocabulary.texts)
    if prompt.allow is not None:
        allowed &= _resolve_tokens(prompt.allow, "prompt.allow", vocabulary)
    allowed -= _resolve_tokens(prompt.forbid, "prompt.forbid", vocabulary)
    if prompt.bans_special:
        allowed -= vocabulary.special.union(template.chat.marker_ids if template.chat else ())
    if prompt.ascii_only:
        allowed = {token for token in allowed if re.fullmatch("[ -~]+", vocabulary.texts[token])}
    if not allowed:
        raise InputError("The job's bans leave no token for a prompt.")
    return np.array(sorted(allowed), dtype=np.int64)


def _resolve_tokens(entries: Sequence[int | str], key: str, vocabulary: Vocabulary) -> set[int]:
    """Convert the ids and one-token texts of a job key to ids."""
    tokens = set()
    for entry in entries:
        ids = (entry,) if isinstance(entry, int) else vocabulary.encode_continuations([entry])[0]
        if len(ids) != 1:
            raise InputError(f"{key}: {entry!r} is {len(ids)} tokens {list(ids)}, not one.")
        if ids[0] not in vocabulary.texts:
            raise InputError(f"{key}: the id {ids[0]} is outside the model's vocabulary.")
        tokens.add(ids[0])
    return tokens


class TargetTextBan:
    """Enforces `prompt.forbid_text`: no prompt may spell a target, in whatever tokens."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        folded = [text.casefold() + "\0" for text in vocabulary.texts.values()]
        self._all_tokens, self._ends = "".join(folded), np.cumsum([len(text) for text in folded])

    def tokens(self, target: Tokens) -> Tokens:
        """List the tokens that hold the target's text by themselves."""
        if BROKEN in (text := self._vocabulary.decode(target)) or "\0" in text:
            return target
        indices = np.searchsorted(
            self._ends, list(find_spellings(self._all_tokens, text)), side="right"
        )
        return tuple(self._vocabulary.ids[np.unique(indices)].tolist())

    def is_broken_by(self, prompt: Tokens, targets: Sequence[Tokens]) -> bool:
        text, *wanted = self._vocabulary.decode_all([prompt, *targets])
        return spells(text, wanted)
