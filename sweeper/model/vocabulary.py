"""Encodes text to token ids, and decodes them back."""

import hashlib
import json
import operator
import re
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import compress
from typing import Any

import numpy as np
import polars as pl

from sweeper.config.job import Prompt
from sweeper.core.errors import InputError
from sweeper.core.problem import Tokens

_ANCHORS = ("\n", "a", ".", "0")
"""Text to put in front of other text. A tokenizer seldom joins all four to what follows."""


def diagnose_surrogates(text: str) -> str | None:
    """Return a complaint if the text holds half of a UTF-16 pair, as JSON and Python allow."""
    half = None if text.isascii() else re.search("[\ud800-\udfff]", text)
    return half and f"holds the lone surrogate {half[0]!a}, which is not text; mend or remove it"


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
        """Encode a whole text, without the tokenizer's start tokens."""
        return self.encode_all([text])[0]

    def encode_all(self, texts: list[str]) -> list[Tokens]:
        encoded = self.tokenizer(texts, add_special_tokens=False)["input_ids"] if texts else []
        return [tuple(ids) for ids in encoded]

    def encode_appended(self, contexts: list[str], texts: list[str]) -> list[Tokens | None]:
        """Return the ids that each text adds to its context; None where it changes the context's."""
        distinct = list(dict.fromkeys(contexts))
        alone = dict(zip(distinct, self.encode_all(distinct), strict=True))
        joined = self.encode_all(list(map(operator.add, contexts, texts)))
        return [
            whole[len(start) :] if whole[: len(start)] == start else None
            for start, whole in zip(map(alone.__getitem__, contexts), joined, strict=True)
        ]

    def encode_continuations(self, texts: list[str]) -> list[Tokens]:
        """Encode texts that follow unknown text, so with no space of the tokenizer's own."""
        encoded: dict[str, Tokens] = {}
        left = list(dict.fromkeys(texts))
        for anchor in _ANCHORS if self.adds_space else ():
            added = zip(left, self.encode_appended([anchor] * len(left), left), strict=True)
            encoded |= {text: ids for text, ids in added if ids is not None}
            left = [text for text in left if text not in encoded]
        encoded.update(zip(left, self.encode_all(left), strict=True))
        return [encoded[text] for text in texts]

    def encode_spans(self, texts: list[str]) -> list[Tokens]:
        """Encode spans of a corpus. One that starts with a space is from within a line."""
        follows = [self._state_follows_text or text.startswith(" ") for text in texts]
        inner = iter(self.encode_continuations(list(compress(texts, follows))))
        return [
            next(inner) if is_inner else self.encode(text)
            for text, is_inner in zip(texts, follows, strict=True)
        ]

    def checked(
        self, given: str | Sequence[int], what: str, encode: Callable[[list[str]], list[Tokens]]
    ) -> Tokens:
        """Return the ids of text or ids, and refuse any that the model lacks. `what` names them."""
        if isinstance(given, str) and (problem := diagnose_surrogates(given)):
            raise InputError(f"{what} {problem}.")
        ids = encode([given])[0] if isinstance(given, str) else tuple(map(operator.index, given))
        if not ids:
            raise InputError(f"{what} is empty.")
        if unknown := np.extract(~np.isin(ids, self.ids), ids).tolist():
            raise InputError(f"{what} has the id {unknown[0]}, outside the model's vocabulary.")
        return ids

    def decode_column(self, ids: pl.Series) -> pl.Series:
        chunks = (ids.slice(start, 50_000).to_list() for start in range(0, len(ids), 50_000))
        return pl.concat(pl.Series(self.decode_all(chunk), dtype=pl.String) for chunk in chunks)

    def decode(self, ids: Sequence[int]) -> str:
        return self.decode_all([ids])[0]

    def decode_all(self, rows: Sequence[Sequence[int]]) -> list[str]:
        """Decode ids as the text that they add to other text, with the space that some drop."""
        if not self.adds_space:
            return self.decode_starts(rows)
        anchor = self.encode("a")
        skipped = len(self.decode_starts([anchor])[0])
        return [text[skipped:] for text in self.decode_starts([[*anchor, *row] for row in rows])]

    def decode_starts(self, rows: Sequence[Sequence[int]]) -> list[str]:
        """Decode ids that start a text, as the tokenizer's own `decode` does."""
        lists = [list(row) for row in rows]
        if backend := getattr(self.tokenizer, "backend_tokenizer", None):
            return list(backend.decode_batch(lists, skip_special_tokens=False))
        return [self.tokenizer.decode(row, clean_up_tokenization_spaces=False) for row in lists]

    def space_that_joins(self, text: str, following: str) -> int:
        """Count a text's last spaces that the tokenizer joins to the next text's first token."""
        spaces = len(text) - len(text.rstrip(" ")) if text.strip() else 0
        whole = self.encode(text + following) if spaces else ()
        for count in range(spaces + 1 if spaces else 0):
            kept = self.encode(text[: len(text) - count])
            if whole[: len(kept)] == kept:
                return count if len(self.decode(whole[len(kept) :][:1])) > count else 0
        return 0

    @cached_property
    def texts(self) -> dict[int, str]:
        ids = self.ids.tolist()
        return dict(zip(ids, self.decode_all([[token] for token in ids]), strict=True))

    @cached_property
    def digest(self) -> str:
        tokens = json.dumps(sorted(self.tokenizer.get_vocab().items()))
        return hashlib.sha256(tokens.encode()).hexdigest()[:16]

    @cached_property
    def special(self) -> set[int]:
        added = self.tokenizer.added_tokens_decoder.items()
        return {*self.tokenizer.all_special_ids, *(i for i, token in added if token.special)}

    @cached_property
    def start_ids(self) -> Tokens:
        """The tokens that the tokenizer puts in front of every text."""
        whole, bare = tuple(self.tokenizer("a")["input_ids"]), self.encode("a")
        return next((whole[:n] for n in range(len(whole)) if whole[n:][: len(bare)] == bare), ())

    @cached_property
    def adds_space(self) -> bool:
        """Whether the tokenizer puts a space in front of a text, or its decoder takes one off."""
        is_added = self.encode("a a") == 2 * self.encode("a")
        return is_added or self.decode_starts([self.encode(" a")]) != [" a"]
