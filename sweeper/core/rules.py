"""A job's prompt settings as token ids: where the prompt goes, and what it may hold."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

from sweeper.core.problem import Alphabet, Ids, Problem, Tokens


@dataclass(frozen=True)
class Layout:
    """The model's input is `lead`, a slot, `middle`, the other slot, and `end`."""

    lead: Tokens = ()
    middle: Tokens = ()
    end: Tokens = ()
    prompt_first: bool = True

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        lead, middle, end = (tuple(stored[name]) for name in ("lead", "middle", "end"))
        return cls(lead, middle, end, stored["prompt_first"])

    def __len__(self) -> int:
        return len(self.lead) + len(self.middle) + len(self.end)

    def around_prompt(self, state: Tokens) -> tuple[Tokens, Tokens]:
        if self.prompt_first:
            return self.lead, self.middle + state + self.end
        return self.lead + state + self.middle, self.end

    def render(self, state: Tokens, prompt: Tokens) -> Tokens:
        before, after = self.around_prompt(state)
        return before + prompt + after


@dataclass(frozen=True)
class Rules:
    alphabet: Alphabet
    vocabulary: Ids
    """Every token that a target may be, whatever the bans."""
    layout: Layout = Layout()
    min_margin: float = 1e-4
    forbid_target: bool = False
    forbid_spellings: bool = False
    separators: Tokens = ()
    spellings: Mapping[int, Tokens] = field(default_factory=dict)
    """For a token, all that spell the same word, itself among them."""
    typeable: Callable[[Tokens], bool] | None = None
    """Set when a witness must pass it, with the whole input."""

    def with_layout(self, stored: Mapping[str, Any]) -> Self:
        return replace(self, layout=Layout.from_json(stored))

    def problem(self, state: Tokens, target: Tokens) -> Problem:
        banned = set(target) if self.forbid_target else set()
        if self.forbid_spellings:
            banned.update(
                other for token in target for other in self.spellings.get(token, (token,))
            )
        before, after = self.layout.around_prompt(state)
        return Problem(before, after, target, self.alphabet, tuple(sorted(banned)))
