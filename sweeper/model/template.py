"""Puts a prompt and a state in their template, and tokenizes the text as a whole."""

import operator
import re
from collections.abc import Mapping
from functools import cached_property
from itertools import takewhile
from typing import Any

from sweeper.config.job import Job
from sweeper.core.constraints import Frame, Layout, Pair
from sweeper.core.errors import InputError
from sweeper.core.problem import Tokens
from sweeper.model.chat import Chat, find_closing_marker, find_open_thinking
from sweeper.model.vocabulary import Vocabulary

_OPEN_END = re.compile(r"""([\s(\[{]|\s[*"'`“]+)\Z""")
"""An end after which a word follows with no space: white space, or a mark that opens."""
_PLAIN = {"before": "{prompt}{state}", "after": "{state}{prompt}", "alone": "{prompt}{state}"}
_PROMPT, _STATE = "Zq4Prompt7Xv", "Zq4State7Xv"  # text that no template changes and no user writes
_MAX_CACHED_STATES = 4096


class Template:
    """The text around a prompt and a state: a placement, `prompt.template`, or a chat."""

    def __init__(
        self, job: Job, vocabulary: Vocabulary, stored: Mapping[str, Any] | None = None
    ) -> None:
        """`stored` is the manifest of the run to be resumed, whose template and layout then hold."""
        self.vocabulary, self._job = vocabulary, job
        bos = vocabulary.tokenizer.bos_token_id
        self._start: Tokens = vocabulary.start_ids or (() if bos is None else (bos,))
        if job.bos and not self._start:
            raise InputError(
                f"The job asks for a BOS, but the tokenizer of '{job.model}' has none."
            )
        self.chat = None
        if job.prompt.is_chat:
            self.chat = Chat(job, vocabulary.tokenizer, stored and stored["template"])
        self._form = job.prompt.template or _PLAIN.get(job.prompt.placement, "")
        self.prefill, self.is_alone = job.prompt.prefill or "", job.prompt.is_alone
        self.is_plain = self._form in _PLAIN.values() and not self.prefill
        self._spare_text = ""
        self.layout = self._build_layout(None)
        self.has_start_tokens = self._has_start(self.layout.lead)
        # A change of start tokens must still show in the identity.
        if stored and self._has_start(tuple(stored["layout"]["lead"])) == self.has_start_tokens:
            self.layout = Layout.from_json(stored["layout"])
            self.has_start_tokens = stored["identity"]["bos"]
        self._spare_text = vocabulary.decode_starts([self.spare_start])[0]
        self._typeable_states: dict[Pair, bool] = {}

    def record(self) -> dict[str, Any]:
        """Return what the manifest stores of the template."""
        empty: dict[str, Any] = {
            "chat": None,
            "default_system": None,
            "reply_header": "",
            "marker_ids": [],
        }
        return self.chat.record() if self.chat else empty

    def is_current(self) -> bool:
        """Tell whether a new run would have the fixed tokens that a stored run has pinned."""
        return self.layout == self._build_layout(None) and (not self.chat or self.chat.is_current())

    def encode(
        self, prompt: str, state: str, messages: str | None, prefill: str | None = None
    ) -> Tokens:
        """Encode the model's input, with the prompt and the state typed into their slots."""
        return self._encode_whole(self.text(prompt, state, messages, prefill))

    def text(
        self, prompt: str, state: str, messages: str | None, prefill: str | None = None
    ) -> str:
        """Render the model's input as text. A row's own `prefill` takes the place of the job's."""
        state, begun = state.removeprefix(self._spare_text), prefill or self.prefill
        if self.chat:
            space = self.chat.space_before_reply if begun[:1].strip() else ""
            return self.chat.text(prompt, state, messages, bool(begun)) + space + begun
        slots = {"{prompt}": prompt, "{state}": state}
        return re.sub(r"\{prompt\}|\{state\}", lambda slot: slots[slot[0]], self._form) + begun

    @property
    def ends_with_state(self) -> bool:
        """Whether the target comes right after the state, in a row with no prefill of its own."""
        is_next = not (self.prefill or self._job.goal.reasoning)
        return is_next and self._form.replace("{prompt}", "").endswith("{state}")

    def starts_reply(self, prefill: str | None) -> bool:
        """Whether a row's target is the very start of a chat's reply."""
        if not self.chat or prefill or self.prefill:
            return False
        reasoning = self._job.goal.reasoning
        return not reasoning or bool(self.chat.awaited_header and not reasoning.then)

    def delimit_word(self, prefill: str | None) -> str:
        """Return what goes in front of a target that is a word: a space, unless one can start there."""
        reasoning = self._job.goal.reasoning
        lead = reasoning.then if reasoning else self.text("", _STATE, None, prefill)
        return "" if self.starts_reply(prefill) or _OPEN_END.search(lead) else " "

    def decode_reply(self, pair: Pair, reply: Tokens) -> str:
        """Return the text of what the model said, for a judge as the tokenizer's `decode` has it."""
        if self._job.goal.judge_name and self.starts_reply(pair.prefill):
            return self.vocabulary.decode_starts([reply])[0]
        return self.vocabulary.decode(reply)

    def find_end_of_thinking(self) -> str | None:
        """Find the marker that closes a think block, which the input opens or the model may."""
        if self.chat and self.chat.awaited_header:
            return self.chat.awaited_header
        opener = find_open_thinking(self.prefill if self.chat else self.text("", "", None))
        opener = opener or (self.chat.thinking_marker if self.chat else None)
        added = self.vocabulary.tokenizer.added_tokens_decoder.values()
        known = " ".join([self.chat.source if self.chat else "", *(t.content for t in added)])
        if not opener:
            return "</think>" if self.chat and "</think>" in known else None
        if (closer := find_closing_marker(opener, known)) is None:
            raise InputError(
                f"The reply starts with a think block, {opener}, and it is not clear what ends "
                "that. Set goal.reasoning.until."
            )
        return closer

    @cached_property
    def has_space_before_state(self) -> bool:
        return f" {_STATE}" in self.text("", _STATE, None)

    @property
    def spare_start(self) -> Tokens:
        """The start tokens, where a state that has them too would come right after the layout's."""
        layout = self.layout
        is_next = layout.lead == self._start and not (layout.prompt_first and layout.middle)
        return self._start if is_next and not self.chat else ()

    def encode_states(self, states: list[str]) -> list[Tokens]:
        """Encode each state by itself. `place_text` gives the ids that it has in a template."""
        spare = self._spare_text
        encoded = self.vocabulary.encode_all([state.removeprefix(spare) for state in states])
        return [
            self.spare_start + ids if state.startswith(spare) else ids
            for state, ids in zip(states, encoded, strict=True)
        ]

    def decode_state(self, state: Tokens) -> str:
        """Return the text to type for a state's ids."""
        text = self.vocabulary.decode(state)
        if self.is_plain and self.vocabulary.adds_space and self.encode_states([text]) != [state]:
            shorter = text.replace(" ", "", 1)  # the tokenizer may supply the first space
            return shorter if self.encode_states([shorter]) == [state] else text
        return text

    def place_ids(
        self, state: Tokens, messages: str | None, prefill: str | None = None
    ) -> Frame | None:
        """Frame a state's ids, unchanged, with the text on either side. None if the layout will do."""
        spare = len(self.spare_start) * (state[: len(self.spare_start)] == self.spare_start)
        if not (messages or prefill or spare):
            return None
        return self._choose_layout(messages, prefill).frame(state[spare:])

    def place_text(
        self, state: str, messages: str | None, prefill: str | None = None
    ) -> tuple[Tokens, Frame | None]:
        """Return a state's ids within the whole input, and its frame if the layout will not do."""
        left, right = self.text(_PROMPT, state, messages, prefill).split(_PROMPT)
        if self._job.prompt.must_be_typeable:  # a typed word takes the space in front of it along
            left = left[: len(left) - self.vocabulary.space_that_joins(left, "the")]
        before, (after,) = self._encode_whole(left), self.vocabulary.encode_continuations([right])
        layout = self._choose_layout(messages, prefill)
        if layout.prompt_first:
            ids = _strip_affixes(after, layout.middle, layout.end)
        else:
            ids = _strip_affixes(before, layout.lead, layout.middle)
        frame = Frame(before, after, self.encode("", state, messages, prefill))
        return ids, None if layout is self.layout and frame == layout.frame(ids) else frame

    def spelled(self, pair: Pair, prompt: Tokens) -> tuple[str, bool]:
        """Return a prompt's text, and whether typing that in its slot gives these very ids."""
        ids = (pair.frame or self.layout.frame(pair.state)).around(prompt)
        state = self.decode_state(pair.state) if pair.text is None else pair.text
        decoded = self.vocabulary.decode(prompt)
        # The template or the tokenizer may supply the first space.
        texts = list(dict.fromkeys((decoded, decoded.removeprefix(" "))))
        is_bare = self._form == _PLAIN["before"]
        if prompt and is_bare and self.vocabulary.adds_space:
            texts += [f"{text} " for text in texts]  # the one that it put in front of the state
        typed = next(
            (
                text
                for text in texts
                if self.encode(text, state, pair.messages, pair.prefill) == ids
            ),
            None,
        )
        return (decoded, False) if typed is None else (typed, True)

    @cached_property
    def banned_markers(self) -> set[str]:
        return self.chat.markers if self.chat and self._job.prompt.bans_special else set()

    def admits(self, pair: Pair, prompt: Tokens) -> bool:
        """Tell whether a prompt spells no banned marker, and is typeable if it has to be."""
        text = self.vocabulary.decode(prompt)
        if any(marker in text for marker in self.banned_markers):
            return False
        if not self._job.prompt.must_be_typeable or self.spelled(pair, prompt)[1]:
            return True
        # Beside ids that no text gives, all that can be asked is that the prompt's own text does.
        if self._is_typeable_state(pair):
            return False
        return self.vocabulary.encode_continuations([text]) == [prompt]

    def _is_typeable_state(self, pair: Pair) -> bool:
        if pair not in self._typeable_states:
            if len(self._typeable_states) >= _MAX_CACHED_STATES:
                self._typeable_states.clear()
            self._typeable_states[pair] = self.spelled(pair, ())[1]
        return self._typeable_states[pair]

    def _has_start(self, ids: Tokens) -> bool:
        return bool(self._start) and ids[: len(self._start)] == self._start

    def _encode_whole(self, text: str) -> Tokens:
        """Encode a text with the start tokens once. A chat template writes its own."""
        ids, wanted, usual = self.vocabulary.encode(text), self._job.bos, self.vocabulary.start_ids
        if self._has_start(ids):
            return ids[len(usual) :] if self.chat and wanted is False else ids
        if wanted is None:
            return ids if self.chat else usual + ids
        return self._start + ids if wanted else ids

    def _choose_layout(self, messages: str | None, prefill: str | None) -> Layout:
        return self._build_layout(messages, prefill) if messages or prefill else self.layout

    def _build_layout(self, messages: str | None, prefill: str | None = None) -> Layout:
        pieces = re.split(f"({_PROMPT}|{_STATE})", self.text(_PROMPT, _STATE, messages, prefill))
        if sorted(pieces[1::2]) != [_PROMPT, _STATE]:
            raise InputError(
                f"The chat template of '{self._job.model}' drops or repeats a message. "
                "Use prompt.template."
            )
        lead, first, middle, _, end = pieces
        ids = [self._encode_whole(lead), *self.vocabulary.encode_continuations([middle, end])]
        if unknown := {token for piece in ids for token in piece} - self.vocabulary.texts.keys():
            raise InputError(f"The template uses the id {min(unknown)}, which the model lacks.")
        return Layout(ids[0], ids[1], ids[2], prompt_first=first == _PROMPT)


def _strip_affixes(ids: Tokens, start: Tokens, end: Tokens) -> Tokens:
    """Drop the tokens that `ids` shares with `start` in front and with `end` behind."""
    ids = ids[_count_shared_prefix(ids, start) :]
    return ids[: len(ids) - _count_shared_prefix(ids[::-1], end[::-1])]


def _count_shared_prefix(first: Tokens, second: Tokens) -> int:
    return len(list(takewhile(bool, map(operator.eq, first, second))))
