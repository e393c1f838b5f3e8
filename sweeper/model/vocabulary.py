"""Text to ids and back."""

import operator
import re
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl

from sweeper.core.errors import InputError
from sweeper.core.problem import Tokens
from sweeper.job.config import Prompt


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
        if unknown := np.extract(~np.isin(ids, self.ids), ids).tolist():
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

    def space_that_joins(self, text: str, following: str) -> int:
        """How many of a text's last spaces the tokenizer makes part of the next text's first token."""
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
