"""The text around a prompt and a state, and the ids that the tokenizer gives for all of it."""

import logging
import operator
import re
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from itertools import takewhile
from typing import Any

from sweeper.core.errors import InputError
from sweeper.core.problem import Tokens
from sweeper.core.rules import Frame, Layout, Pair
from sweeper.job.config import Job
from sweeper.model.chat import Chat
from sweeper.model.vocabulary import Vocabulary

log = logging.getLogger(__name__)

_PLAIN = {"before": "{prompt}{state}", "after": "{state}{prompt}", "alone": "{prompt}{state}"}
_PROMPT, _STATE = "Zq4Prompt7Xv", "Zq4State7Xv"  # text that no template changes and no user writes


class Template:
    def __init__(
        self, job: Job, vocabulary: Vocabulary, stored: Mapping[str, Any] | None = None
    ) -> None:
        """`stored` is the manifest of the run to be resumed, whose template and layout then hold."""
        self.vocabulary, self._job, self._bos = vocabulary, job, vocabulary.tokenizer.bos_token_id
        if job.bos and self._bos is None:
            raise InputError(
                f"The job asks for a BOS, but the tokenizer of '{job.model}' has none."
            )
        self.joins = stored is None or stored["template"] is not None
        """False for a run of the first release, which encoded each piece of text by itself."""
        self.chat = None
        if job.prompt.is_chat:
            self.chat = Chat.of(job, vocabulary.tokenizer, stored and stored["template"])
        self._form = job.prompt.template or _PLAIN.get(job.prompt.placement, "")
        self.is_plain, self.is_alone = self._form in _PLAIN.values(), job.prompt.is_alone
        self.layout = self._layout(None)
        # A change of BOS must still show in the identity.
        if stored and stored["identity"]["bos"] == self.starts_with_bos:
            self.layout = Layout.from_json(stored["layout"])
        if job.bos is None and vocabulary.expects_bos and not (self.starts_with_bos or self.chat):
            log.warning(
                "This tokenizer expects a BOS, and none is added. Set bos: true to add one, "
                "or bos: false to go without, as the paper did."
            )

    @property
    def starts_with_bos(self) -> bool:
        return self.layout.lead[:1] == (self._bos,)

    @property
    def ends_with_state(self) -> bool:
        return self._form.replace("{prompt}", "").endswith("{state}")

    @cached_property
    def has_space_before_state(self) -> bool:
        return f" {_STATE}" in self.text("", _STATE, None)

    @property
    def spare_bos(self) -> int | None:
        """The BOS, where a state that starts with one would come right after the layout's."""
        layout = self.layout
        is_next = layout.lead == (self._bos,) and not (layout.prompt_first and layout.middle)
        return self._bos if is_next and not self.chat else None

    def record(self) -> dict[str, Any] | None:
        """For the manifest."""
        chat = self.chat
        record = {"chat": chat and chat.source, "default_system": chat and chat.default_system}
        return record if self.joins else None

    def text(self, prompt: str, state: str, messages: str | None) -> str:
        if self.chat:
            return self.chat.text(prompt, state, messages)
        slots = {"{prompt}": prompt, "{state}": state}
        return re.sub(r"\{prompt\}|\{state\}", lambda slot: slots[slot[0]], self._form)

    def place_ids(self, state: Tokens, messages: str | None) -> Frame | None:
        """The state's ids stay as they are, between the ids of the text on either side."""
        if messages is None and state[0] != self.spare_bos:
            return None
        layout = self.layout if messages is None else self._layout(messages)
        frame = layout.frame(state[state[0] == self.spare_bos :])
        return replace(frame, text=self.vocabulary.decode(state), messages=messages)

    def place_text(self, state: str, messages: str | None) -> tuple[Tokens, Frame | None]:
        """The state's ids as they lie in the whole input, and its frame if the layout will not do."""
        left, right = self.text(_PROMPT, self._without_spare_bos(state), messages).split(_PROMPT)
        if self._job.prompt.typeable:  # a typed word takes the space in front of it along
            left = left[: len(left) - self.vocabulary.space_that_joins(left, "the")]
        before, (after,) = self._from_the_start(left), self.vocabulary.encode_continuations([right])
        whole = self._from_the_start(self.text("", self._without_spare_bos(state), messages))
        layout = self.layout if messages is None else self._layout(messages)
        if layout.prompt_first:
            ids = _between(after, layout.middle, layout.end)
        else:
            ids = _between(before, layout.lead, layout.middle)
        frame = Frame(before, after, whole)
        if messages is None and frame == layout.frame(ids):
            return ids, None
        return ids, replace(frame, text=state, messages=messages)

    def spelled(self, pair: Pair, prompt: Tokens) -> tuple[str, bool]:
        """A prompt's text, and whether typing that in its slot gives the model these very ids."""
        frame, vocabulary = pair.frame or self.layout.frame(pair.state), self.vocabulary
        ids, spelled = frame.around(prompt), vocabulary.decode(prompt)
        if self.is_plain or not self.joins:
            return spelled, vocabulary.round_trips(ids)
        state = self._without_spare_bos(frame.text or vocabulary.decode(pair.state))
        # The template or the tokenizer may supply the first space.
        for text in dict.fromkeys((spelled, spelled.removeprefix(" "))):
            if self._from_the_start(self.text(text, state, frame.messages)) == ids:
                return text, True
        return spelled, False

    def is_typeable(self, pair: Pair, prompt: Tokens) -> bool:
        return self.spelled(pair, prompt)[1]

    def _without_spare_bos(self, state: str) -> str:
        tokenizer = self.vocabulary.tokenizer
        return state if self.spare_bos is None else state.removeprefix(tokenizer.bos_token)

    def _from_the_start(self, text: str) -> Tokens:
        ids, wanted = self.vocabulary.encode(text), self._job.bos
        if ids[:1] != (self._bos,):
            return (self._bos, *ids) if wanted else ids
        return ids[1:] if wanted is False and self.chat and self.vocabulary.expects_bos else ids

    def _layout(self, messages: str | None) -> Layout:
        pieces = re.split(f"({_PROMPT}|{_STATE})", self.text(_PROMPT, _STATE, messages))
        if sorted(pieces[1::2]) != [_PROMPT, _STATE]:
            raise InputError(
                f"The chat template of '{self._job.model}' drops or repeats a message. "
                "Use prompt.template."
            )
        lead, first, middle, _, end = pieces
        ids = [self._from_the_start(lead), *self.vocabulary.encode_continuations([middle, end])]
        if unknown := {token for piece in ids for token in piece} - self.vocabulary.texts.keys():
            raise InputError(f"The template uses the id {min(unknown)}, which the model lacks.")
        return Layout(ids[0], ids[1], ids[2], prompt_first=first == _PROMPT)


def _between(ids: Tokens, start: Tokens, end: Tokens) -> Tokens:
    """What is left without the tokens that `ids` shares with `start` in front and `end` behind."""
    ids = ids[_shared(ids, start) :]
    return ids[: len(ids) - _shared(ids[::-1], end[::-1])]


def _shared(one: Tokens, other: Tokens) -> int:
    return len(list(takewhile(bool, map(operator.eq, one, other))))
