"""All that needs the tokenizer: text to ids and back, and a job's prompt settings as ids."""

import logging
import operator
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl

from sweeper.core.errors import InputError, first_line
from sweeper.core.problem import Alphabet, Tokens
from sweeper.core.rules import Layout, Rules
from sweeper.job.config import Job, Prompt

log = logging.getLogger(__name__)

_SLOTS = re.compile(r"(\{prompt\}|\{state\})")
_CHAT = {
    "chat_system": [
        {"role": "system", "content": "{prompt}"},
        {"role": "user", "content": "{state}"},
    ],
    "chat_user": [{"role": "user", "content": "{prompt}{state}"}],
}


class Vocabulary:
    """The tokens that both the tokenizer and the model's embedding have."""

    def __init__(self, tokenizer: Any, embedding_rows: int, prompt: Prompt | None = None) -> None:
        self.tokenizer = tokenizer
        template = (prompt and prompt.template) or "{state}"
        self._state_follows_text = bool(prompt and prompt.is_chat) or not re.match(
            r"(\{prompt\})?\{state\}", template
        )
        ids = np.unique(np.fromiter(tokenizer.get_vocab().values(), dtype=np.int64))
        self.ids = ids[ids < embedding_rows]

    def encode(self, text: str) -> Tokens:
        return self.encode_all([text])[0]

    def encode_all(self, texts: list[str]) -> list[Tokens]:
        encoded = self.tokenizer(texts, add_special_tokens=False)["input_ids"] if texts else []
        return [tuple(ids) for ids in encoded]

    def encode_continuations(self, texts: list[str]) -> list[Tokens]:
        """Texts that follow other text, where a tokenizer must not add a space of its own."""
        if not self._adds_space:
            return self.encode_all(texts)
        lead = self.encode("\n")
        return [
            whole[len(lead) :] if whole[: len(lead)] == lead else self.encode(text)
            for text, whole in zip(texts, self.encode_all(["\n" + t for t in texts]), strict=True)
        ]

    def encode_states(self, texts: list[str]) -> list[Tokens]:
        """Where the tokenizer adds a leading space, one that is written does not count twice."""
        if self._state_follows_text:
            return self.encode_continuations(texts)
        if self._adds_space:
            texts = [text if text == " " else text.removeprefix(" ") for text in texts]
        return self.encode_all(texts)

    def checked(
        self, given: str | Sequence[int], what: str, encode: Callable[[list[str]], list[Tokens]]
    ) -> Tokens:
        if isinstance(given, str) and re.search("[\ud800-\udfff]", given):
            raise InputError(f"{what} is not valid text.")
        ids = encode([given])[0] if isinstance(given, str) else tuple(map(operator.index, given))
        if not ids:
            raise InputError(f"{what} is empty.")
        if unknown := np.setdiff1d(ids, self.ids).tolist():
            raise InputError(f"{what} has the id {unknown[0]}, outside the model's vocabulary.")
        return ids

    def decode_column(self, ids: pl.Series) -> pl.Series:
        chunks = (ids.slice(start, 50_000).to_list() for start in range(0, len(ids), 50_000))
        return pl.concat(pl.Series(self.decode_all(chunk), dtype=pl.String) for chunk in chunks)

    def decode(self, ids: Sequence[int]) -> str:
        return self.decode_all([ids])[0]

    def decode_all(self, rows: Sequence[Sequence[int]]) -> list[str]:
        """Text for display. It keeps the leading space that some tokenizers drop."""
        if not self._adds_space:
            return self._decode(rows)
        anchor = self.encode("a")
        skipped = len(self._decode([anchor])[0])
        return [text[skipped:] for text in self._decode([[*anchor, *row] for row in rows])]

    def round_trips(self, ids: Sequence[int]) -> bool:
        """Whether typing the decoded text gives the model these very ids."""
        start = 1 if ids and ids[0] == self.tokenizer.bos_token_id and self._adds_space else 0
        return self.encode(self._decode([ids[start:]])[0]) == tuple(ids[start:])

    @cached_property
    def texts(self) -> dict[int, str]:
        ids = self.ids.tolist()
        return dict(zip(ids, self.decode_all([[token] for token in ids]), strict=True))

    @cached_property
    def special(self) -> set[int]:
        added = self.tokenizer.added_tokens_decoder.items()
        return {*self.tokenizer.all_special_ids, *(i for i, token in added if token.special)}

    @property
    def expects_bos(self) -> bool:
        return bool(self.tokenizer("a")["input_ids"][:1] == [self.tokenizer.bos_token_id])

    @cached_property
    def _adds_space(self) -> bool:
        """SentencePiece tokenizers put a space in front of a text, and take it off again."""
        word = self.encode("a a")[-1:]
        return self._decode([word]) == ["a"] and word == self.encode("a")[-1:]

    def _decode(self, rows: Sequence[Sequence[int]]) -> list[str]:
        lists = [list(row) for row in rows]
        if backend := getattr(self.tokenizer, "backend_tokenizer", None):
            return list(backend.decode_batch(lists, skip_special_tokens=False))
        return [self.tokenizer.decode(row, clean_up_tokenization_spaces=False) for row in lists]


def make_rules(job: Job, vocabulary: Vocabulary) -> Rules:
    prompt, end = job.prompt, vocabulary.tokenizer.eos_token_id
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
        layout=_layout(job, vocabulary),
        min_margin=job.min_margin or 0.0,
        forbid_target=prompt.resolved()["forbid_target"],
        forbid_spellings=prompt.forbid_spellings,
        separators=(*bracket, *stop, *(() if end is None else (end,)), *newline),
        spellings={token: group for group in groups for token in group},
        typeable=vocabulary.round_trips if prompt.typeable else None,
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


def _layout(job: Job, vocabulary: Vocabulary) -> Layout:
    lead, first, middle, _, end = _SLOTS.split(_template(job, vocabulary.tokenizer))
    ids, bos = vocabulary.encode(lead), vocabulary.tokenizer.bos_token_id
    if job.bos and bos is None:
        raise InputError(f"The job asks for a BOS, but the tokenizer of '{job.model}' has none.")
    if job.bos and ids[:1] != (bos,):
        ids = (bos, *ids)
    elif job.bos is False and job.prompt.is_chat and vocabulary.expects_bos:
        ids = ids[1:] if ids[:1] == (bos,) else ids
    elif (
        job.bos is None and vocabulary.expects_bos and ids[:1] != (bos,) and not job.prompt.is_chat
    ):
        log.warning(
            "This tokenizer expects a BOS, and none is added. Set bos: true to add one, "
            "or bos: false to go without, as the paper did."
        )
    middle_ids, end_ids = vocabulary.encode_continuations([middle, end])
    if unknown := set(ids + middle_ids + end_ids) - vocabulary.texts.keys():
        raise InputError(f"The template uses the id {min(unknown)}, which the model lacks.")
    return Layout(ids, middle_ids, end_ids, prompt_first=first == "{prompt}")


def _template(job: Job, tokenizer: Any) -> str:
    prompt = job.prompt
    if not prompt.is_chat:
        plain = "{prompt}{state}" if prompt.placement == "before" else "{state}{prompt}"
        return prompt.template or plain
    if not tokenizer.chat_template:
        raise InputError(f"The model '{job.model}' has no chat template for {prompt.placement}.")
    try:
        text: str = tokenizer.apply_chat_template(
            _CHAT[prompt.placement], tokenize=False, add_generation_prompt=True
        )
    except Exception as error:  # a template raises what it likes
        raise InputError(
            f"The chat template of '{job.model}' refuses {prompt.placement}: {first_line(error)}"
        ) from None
    if sorted(_SLOTS.findall(text)) != ["{prompt}", "{state}"]:
        raise InputError(
            f"The chat template of '{job.model}' drops or repeats a message. Use prompt.template."
        )
    return text
