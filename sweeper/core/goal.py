"""What it takes for a pair to count as reached. See docs/goals.md.

A new goal is a field here and in `config/job.py`, a clause in `describe`, and a loss and a margin.
One on the next tokens has those in `engines/losses.py`, and one on text that the model first has to
write in `search/generation.py`. Searches follow any loss, and look at the goal only to start better.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

Tokens = tuple[int, ...]

STARTS_IN_A_WORD, ENDS_IN_A_WORD = 1, 2


@dataclass(frozen=True)
class Reasoning:
    """What the model may write before its answer, and the text that is then put after that."""

    tokens: int
    until: str | None = None
    then: str = ""
    until_ids: tuple[Tokens, ...] = ()
    """Ways to write `until` at which an engine can stop. The text decides, as there are others."""
    then_ids: Tokens = ()

    def describe(self) -> str:
        until = f", or until it writes {self.until!r}" if self.until else ""
        then = f", and {self.then!r} is added" if self.then else ""
        if not self.tokens:
            return f"with no reasoning{then}"
        return f"after the model has reasoned greedily for up to {self.tokens} tokens{until}{then}"


@dataclass(frozen=True)
class Goal:
    """The default is that greedy decoding gives one of the pair's targets at once.

    Every goal has a loss to descend, and a margin that is above 0 where it is met.
    """

    avoid: bool = False
    probability: float | None = None
    temperature: float = 1.0
    distance: float | None = None
    within: int = 0
    then_stop: bool = False
    reasoning: Reasoning | None = None
    judge: str | None = None
    """The name of the user's test of a reply."""
    tokens: int = 0
    """The longest reply that the judge is given."""
    has_choices: bool = False
    """Whether the targets need only be likelier than their pair's other choices."""
    stop_ids: Tokens = ()
    """The tokens that end the model's turn."""
    whole_words: bool = False
    """Whether a target among free tokens must be no part of a longer word."""
    word_edges: bytes = field(default=b"", repr=False)
    """For that, each token's `STARTS_IN_A_WORD` and `ENDS_IN_A_WORD`."""

    @property
    def is_greedy(self) -> bool:
        return self.probability is None and self.distance is None

    @property
    def is_plain(self) -> bool:
        """Whether it is the default goal."""
        extras = (self.avoid, self.free_tokens, self.reasoning, self.then_stop, self.has_choices)
        return self.is_greedy and not any(extras)

    @property
    def needs_text(self) -> bool:
        """Whether the model has to write first, so that no single request to an engine scores it."""
        return bool(self.reasoning or self.judge or (self.within and not self.is_greedy))

    @property
    def free_tokens(self) -> int:
        """The most tokens that decoding adds to a sequence, the target's aside."""
        reasoning = self.reasoning.tokens + len(self.reasoning.then_ids) if self.reasoning else 0
        return reasoning + self.tokens + self.within + self.whole_words

    def count_passes(self, targets: int) -> int:
        """The most passes over a sequence that a verdict takes."""
        places = 1 if self.is_greedy else (self.within + 1) * (2 + targets)
        return 1 + bool(self.reasoning) + bool(self.judge) + (places if self.within else 0)

    def at_once(self) -> Self:
        """The same goal on the very next tokens. For a judge, that is to say the targets."""
        stops = self.then_stop and not self.judge
        return replace(
            self,
            within=0,
            reasoning=None,
            judge=None,
            tokens=0,
            then_stop=stops,
            whole_words=False,
            word_edges=b"",
        )

    def joins(self, first: int, second: int) -> bool:
        """Whether two tokens in a row run together in one word, where that matters."""
        edges = self.word_edges
        return bool(edges and edges[first] & ENDS_IN_A_WORD and edges[second] & STARTS_IN_A_WORD)

    def answers(self, targets: Sequence[Tokens]) -> list[Tokens]:
        """What the model must say, token for token, for it to have said one of the targets."""
        stops = [(stop,) for stop in self.stop_ids]
        return [
            target + end
            for target in targets
            for end in (stops if self.then_stop and target[-1:] not in stops else [()])
        ]

    def describe(self, several: bool) -> str:
        """The goal as a clause of English. `several` is whether pairs have more than one target."""
        what = "one of the targets" if several else "the target"
        if self.judge:
            clause = self._describe_judge()
        elif self.has_choices:
            clause = self._describe_choice(what)
        else:
            clause = self._describe_decoding(what, several)
        clause += ", counting whole words only" * self.whole_words
        return f"{clause}, {self.reasoning.describe()}" if self.reasoning else clause

    def _describe_judge(self) -> str:
        reply = f"the greedy reply of up to {self.tokens} tokens"
        verdict = "rejects" if self.avoid else "accepts"
        return f"the judge {self.judge} {verdict} {reply}" + ", and it has ended" * self.then_stop

    def _describe_choice(self, what: str) -> str:
        if self.distance is not None:
            return self._describe_odds("the distribution over the choices")
        if self.probability is None:
            return f"{what} is {'not ' * self.avoid}likelier than each other choice"
        share = f"at least {self.probability:g} of all the choices' probability"
        return f"at temperature {self.temperature:g}, {share} is {'not ' * self.avoid}on {what}"

    def _describe_odds(self, what: str) -> str:
        return (
            f"at temperature {self.temperature:g}, {what} is within a total variation of "
            f"{self.distance:g} of the targets' odds"
        )

    def _describe_decoding(self, what: str, several: bool) -> str:
        what += " and then ends its turn" if self.then_stop else ""
        whose = "tokens of its own" if self.is_greedy else "greedy tokens"
        later = f", after at most {self.within} {whose}" if self.within else ""
        if self.avoid:
            what = "none of the targets" if several else "anything but the target"
            later = later and f", at once or after up to {self.within} other tokens"
        if self.distance is not None:
            return self._describe_odds("the next token's distribution") + later
        if self.probability is None:
            return f"greedy decoding gives {what}{later}"
        if self.avoid and self.within:
            later = f", at once and after each of {self.within} greedy tokens"
        return (
            f"sampling at temperature {self.temperature:g} gives {what} with a probability of at "
            f"least {self.probability:g}{later}"
        )
