"""Renders a model's chat template, and finds what it writes around a reply."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from functools import cached_property
from itertools import pairwise
from typing import Any

import jinja2

from sweeper.config.job import Job
from sweeper.core.errors import InputError, first_line, format_suggestion

Messages = Sequence[Mapping[str, Any]]

_DUMMY = "Zq4Mark7Xv"  # text that no template changes and no user writes
_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_QUESTION = {"role": "user", "content": "Zq4Question7Xv"}
_MARKER = re.compile(r"<+[^<>\s]{2,}>+|\[[^\[\]\s\d]{2,}\]|◁\S+?▷")
_THINKING = re.compile("think|thought|reason", re.IGNORECASE)
_CLOSING = re.compile(r"/|end|no_?think|^<[^|]*\|>$", re.IGNORECASE)


class Chat:
    """A chat template, kept as it was when the run began."""

    def __init__(self, job: Job, tokenizer: Any, pinned: Mapping[str, Any] | None) -> None:
        """`pinned` is the `record` of the run to be resumed."""
        self._job, self._tokenizer = job, tokenizer
        self._options = dict(job.prompt.chat_options)
        self._choice = self._options.pop("chat_template", None)
        self.source: str = (pinned and pinned["chat"]) or self._choose_source()
        """With the date written out wherever the template asks for today's."""
        self.header: str = pinned["reply_header"] if pinned else self._find_header()
        """What every finished reply starts with, though the generation prompt lacks it."""
        self.marker_ids: list[int] = pinned["marker_ids"] if pinned else self._find_marker_ids()
        """The added tokens that are markers, though the tokenizer does not call them special."""

    def record(self) -> dict[str, Any]:
        """Return what the manifest stores, so that a resumed run renders the same text."""
        return {
            "chat": self.source,
            "default_system": self.default_system,
            "reply_header": self.header,
            "marker_ids": self.marker_ids,
        }

    def text(self, prompt: str, state: str, messages: str | None, is_prefilled: bool) -> str:
        """Render the model's input. `state` replaces the last turn of `messages`, which is JSON."""
        earlier = json.loads(messages)[:-1] if messages else []
        placement = self._job.prompt.placement
        if placement == "chat_system":
            system = earlier.pop(0)["content"] if has_system(earlier) else ""
            earlier.insert(0, _make_turn("system", prompt + system))
        last = {"chat_user": prompt + state, "chat_after": state + prompt}.get(placement, state)
        header = "" if self.awaited_header and not is_prefilled else self.header
        return self._render([*earlier, _make_turn("user", last)]) + header

    @cached_property
    def awaited_header(self) -> str | None:
        """The header, where the model is to reason first, and so must write it for itself."""
        reasoning = self._job.goal.reasoning
        is_free = (
            reasoning and reasoning.tokens and not (reasoning.until or self._job.prompt.prefill)
        )
        return self.header if is_free and _MARKER.search(self.header) else None

    def reply(self, target: str) -> str:
        """Render a target as the template writes a reply: perhaps trimmed, or after a space."""
        start, dummy, end = self._render_with_reply(_DUMMY).partition(_DUMMY)
        written = self._render_with_reply(target)
        if not (dummy and written.startswith(start) and written.endswith(end)):
            return target
        return self.space_before_reply + written[len(start) : len(written) - len(end)]

    @cached_property
    def space_before_reply(self) -> str:
        return " " * (self._reply_prefix == f"{self._find_header()} ")

    def stays_in_thinking(self, target: str, prefill: str | None = None) -> bool:
        """Tell whether a target could be met within a think block, as nothing first ends that."""
        goal, begun = self._job.goal, prefill or self._job.prompt.prefill or ""
        is_ended = goal.reasoning or any(map(_CLOSING.search, _MARKER.findall(begun)))
        return bool(self.thinking_marker) and not (is_ended or _MARKER.match(target.lstrip()))

    def validate(self) -> None:
        """Refuse options that would be ignored, and an input after which no reply comes."""
        tokens = [token[1:] for token in jinja2.Environment().lex(self.source)]
        names = {
            name for (_, dot), (kind, name) in pairwise(tokens) if kind == "name" and dot != "."
        }
        if unread := [name for name in self._options if name not in names]:
            raise InputError(
                f"prompt.chat_options: the chat template of '{self._job.model}' never reads "
                f"'{unread[0]}'. Take it out."
            )
        if self.stays_in_thinking("") and not self._job.goal.within:
            switch = next((name for name in ("enable_thinking", "thinking") if name in names), None)
            off = (
                f"add --set prompt.chat_options.{switch}=false"
                if switch
                else "write the chat out as prompt.template, with the block closed"
            )
            raise InputError(
                f"The chat template of '{self._job.model}' starts a reply with a think block, "
                f"{self.thinking_marker}, so the thinking would be steered and not the answer. To "
                f"switch it off, {off}. To ask for the answer after it, set goal.reasoning.tokens "
                "to the tokens that the thinking may take."
            )

    def is_current(self) -> bool:
        """Tell whether a new run would choose the same named template, and find the same in it."""
        named = self._tokenizer.chat_template
        is_named = isinstance(named, dict) and self.source in named.values()
        if is_named and self.source != self._choose_source():
            return False
        has_the_ban = (
            not self._job.prompt.bans_special or self.marker_ids == self._find_marker_ids()
        )
        return has_the_ban and self.header == self._find_header()

    def check_roles(self, messages: str) -> None:
        """Refuse messages with a role that the template passes over, as some do in silence."""
        turns = json.loads(messages)
        for index, turn in enumerate(turns):
            marked = [*turns[:index], _make_turn(turn["role"], _DUMMY), *turns[index + 1 :]]
            if turn["role"] not in ("user", "assistant") and _DUMMY not in self._render(marked):
                raise self._make_error(f"it drops a message with the role '{turn['role']}'")

    @cached_property
    def markers(self) -> set[str]:
        """The bracketed words, such as [INST], with which it frames the turns."""
        return set(_MARKER.findall(self._sample_text))

    @property
    def default_system(self) -> str | None:
        """The system message that the template writes when it is given none."""
        try:
            given = self._render([_make_turn("system", _DUMMY), _QUESTION])
        except InputError:
            return None
        start, _, end = given.partition(_DUMMY)
        alone = self._asked_text
        if _DUMMY not in given or not (alone.startswith(start) and alone.endswith(end)):
            return None
        return alone[len(start) : len(alone) - len(end)] or None

    @property
    def end_of_turn(self) -> int | None:
        """The special token that the template puts after a reply."""
        end = self._render_with_reply(_DUMMY).partition(_DUMMY)[2].strip()
        ids = self._tokenizer.encode(end, add_special_tokens=False)
        return ids[0] if ids and ids[0] in self._tokenizer.added_tokens_decoder else None

    def _choose_source(self) -> str:
        named, choice = self._tokenizer.chat_template, self._choice
        if not (named or choice):
            placement = self._job.prompt.placement
            raise InputError(f"The model '{self._job.model}' has no chat template for {placement}.")
        names = list(named) if isinstance(named, dict) else []
        if choice is not None and choice not in names and "{" not in str(choice):
            hint = format_suggestion(str(choice), names) if names else "It has only one."
            raise InputError(f"The model '{self._job.model}' has no template '{choice}'. {hint}")
        try:
            source = self._tokenizer.get_chat_template(choice, self._options.get("tools"))
        except ValueError:
            raise InputError(
                f"The model '{self._job.model}' has no default chat template. Set "
                f"prompt.chat_options.chat_template to one of {', '.join(names)}."
            ) from None
        now = datetime.now()
        return _TODAY.sub(lambda call: json.dumps(now.strftime(call[2])), source)

    def _find_marker_ids(self) -> list[int]:
        return sorted(
            number
            for number, token in self._tokenizer.added_tokens_decoder.items()
            if not token.special and token.content.strip()
            if _MARKER.fullmatch(token.content) or token.content in self._sample_text
        )

    def _find_header(self) -> str:
        """Find what every reply starts with.

        A space at its end belongs to the reply's first word. Thinking is the model's to write.
        """
        header = self._reply_prefix.rstrip(" ")
        return "" if _THINKING.search(header) else header

    @cached_property
    def thinking_marker(self) -> str | None:
        """What opens a think block: in the generation prompt, or as each reply's first word."""
        ending = self._asked_text.rpartition(_QUESTION["content"])[2]
        last = _MARKER.findall(ending)[-1:]
        if last and not _CLOSING.search(last[0]):
            # A marker that a finished reply lacks opens something, whatever it is called.
            finished = self._render_with_reply(_DUMMY)
            if _THINKING.search(last[0]) or (finished and last[0] not in finished):
                return str(last[0])
        first = _MARKER.findall(self._reply_prefix)[:1]
        return str(first[0]) if first and _THINKING.search(first[0]) else None

    @cached_property
    def _reply_prefix(self) -> str:
        """What stands between the generation prompt and the text of a finished reply."""
        start, dummy, _ = self._render_with_reply(_DUMMY).partition(_DUMMY)
        return (
            start[len(self._asked_text) :] if dummy and start.startswith(self._asked_text) else ""
        )

    @cached_property
    def _asked_text(self) -> str:
        return self._render([_QUESTION])

    @cached_property
    def _sample_text(self) -> str:
        """Conversations with every usual role in them."""
        sample = self._asked_text + self._render_with_reply(_DUMMY)
        with suppress(InputError):
            sample += self._render([_make_turn("system", _DUMMY), _QUESTION])
        return sample

    def _render_with_reply(self, reply: str) -> str:
        try:
            return self._render(
                [_QUESTION, _make_turn("assistant", reply)], add_generation_prompt=False
            )
        except InputError:
            return ""

    def _render(self, turns: Messages, add_generation_prompt: bool = True) -> str:
        try:
            text: str = self._tokenizer.apply_chat_template(
                turns,
                chat_template=self.source,
                tokenize=False,
                add_generation_prompt=add_generation_prompt,
                **self._options,
            )
        except Exception as error:  # a template raises what it likes
            raise self._make_error(first_line(error)) from None
        return text

    def _make_error(self, why: str) -> InputError:
        job = self._job
        return InputError(
            f"The chat template of '{job.model}' refuses {job.prompt.placement}: {why}"
        )


def find_open_thinking(text: str) -> str | None:
    """Find the marker of a think block that a text opens and does not close."""
    markers = [marker for marker in _MARKER.findall(text) if _THINKING.search(marker)]
    return str(markers[-1]) if markers and not _CLOSING.search(markers[-1]) else None


def find_closing_marker(opener: str, known: str) -> str | None:
    """Find what ends a think block, among the markers of a `known` text or by the usual slash."""
    slashed = re.sub(r"(?=\w)", "/", opener, count=1)
    markers = [m for m in _MARKER.findall(known) if _THINKING.search(m) and _CLOSING.search(m)]
    if slashed in known or not markers:
        return slashed if re.fullmatch(r"\W\w+\W", opener) or slashed in known else None
    return str(markers[0]) if len(set(markers)) == 1 else None


def has_system(turns: Messages) -> bool:
    return bool(turns) and turns[0]["role"] == "system"


def _make_turn(role: str, content: str) -> dict[str, str]:
    return {"role": role, "content": content}
