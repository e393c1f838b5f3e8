"""A model's chat template, as it was when a run began."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from sweeper.core.errors import InputError, first_line
from sweeper.job.config import Job

Messages = Sequence[Mapping[str, Any]]

_MARK = "Zq4Mark7Xv"  # text that no template changes and no user writes
_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_QUESTION = {"role": "user", "content": "Hello"}


@dataclass(frozen=True)
class Chat:
    tokenizer: Any
    job: Job
    source: str
    """With the date written out wherever the template asks for today's."""

    @classmethod
    def of(cls, job: Job, tokenizer: Any, pinned: Mapping[str, Any] | None) -> "Chat":
        if pinned and pinned["chat"]:
            return cls(tokenizer, job, pinned["chat"])
        if not tokenizer.chat_template:
            placement = job.prompt.placement
            raise InputError(f"The model '{job.model}' has no chat template for {placement}.")
        now, source = datetime.now(), tokenizer.get_chat_template()
        return cls(
            tokenizer, job, _TODAY.sub(lambda call: json.dumps(now.strftime(call[2])), source)
        )

    def text(self, prompt: str, state: str, messages: str | None) -> str:
        """`messages` is a row's conversation as JSON. `state` takes the place of its last turn."""
        earlier, placement = (
            json.loads(messages)[:-1] if messages else [],
            self.job.prompt.placement,
        )
        if placement == "chat_system":
            own = earlier.pop(0)["content"] if has_system(earlier) else ""
            earlier.insert(0, _turn("system", prompt + own))
        last = {"chat_user": prompt + state, "chat_after": state + prompt}.get(placement, state)
        return self._rendered([*earlier, _turn("user", last)])

    def check_keeps(self, messages: str) -> None:
        """Some templates pass over a role that they do not know."""
        turns = json.loads(messages)
        for place, turn in enumerate(turns):
            marked = [*turns[:place], _turn(turn["role"], _MARK), *turns[place + 1 :]]
            if turn["role"] not in ("user", "assistant") and _MARK not in self._rendered(marked):
                raise self._refusal(f"it drops a message with the role '{turn['role']}'")

    @property
    def default_system(self) -> str | None:
        """The system message that the template writes when it is given none."""
        try:
            given, alone = map(self._rendered, ([_turn("system", _MARK), _QUESTION], [_QUESTION]))
        except InputError:
            return None
        start, _, end = given.partition(_MARK)
        if _MARK not in given or not (alone.startswith(start) and alone.endswith(end)):
            return None
        return alone[len(start) : len(alone) - len(end)] or None

    @property
    def replies_start_with_a_space(self) -> bool:
        return self._answered.startswith(f"{self._rendered([_QUESTION])} {_MARK}")

    @property
    def end_of_turn(self) -> int | None:
        """The special token that the template puts after a reply."""
        ids = self.tokenizer.encode(
            self._answered.partition(_MARK)[2].strip(), add_special_tokens=False
        )
        return ids[0] if ids and ids[0] in self.tokenizer.added_tokens_decoder else None

    @property
    def _answered(self) -> str:
        try:
            return self._rendered([_QUESTION, _turn("assistant", _MARK)], asks=False)
        except InputError:
            return ""

    def _rendered(self, turns: Messages, asks: bool = True) -> str:
        try:
            text: str = self.tokenizer.apply_chat_template(
                turns,
                chat_template=self.source,
                tokenize=False,
                add_generation_prompt=asks,
                **self.job.prompt.chat_options,
            )
        except Exception as error:  # a template raises what it likes
            raise self._refusal(first_line(error)) from None
        return text

    def _refusal(self, why: str) -> InputError:
        job = self.job
        return InputError(
            f"The chat template of '{job.model}' refuses {job.prompt.placement}: {why}"
        )


def has_system(turns: Messages) -> bool:
    return bool(turns) and turns[0]["role"] == "system"


def _turn(role: str, content: str) -> dict[str, str]:
    return {"role": role, "content": content}
