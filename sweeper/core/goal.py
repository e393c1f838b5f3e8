"""What it takes for a pair to count as reached. See docs/prompts.md.

A new goal is a field here and in `config/job.py`, a clause in `describe`, and a loss and a margin
in `engines/losses.py`. One that lets the model say tokens of its own also needs
`engines/free_decoding.py`. Searches follow any loss, and look at the goal only to start better.
"""

from collections.abc import Sequence
from dataclasses import dataclass

Tokens = tuple[int, ...]


@dataclass(frozen=True)
class Goal:
    """The default is that greedy decoding gives one of the pair's targets at once.

    For every goal, an engine gives a loss to descend and a margin that is above 0 where it is met.
    """

    avoid: bool = False
    probability: float | None = None
    temperature: float = 1.0
    distance: float | None = None
    within: int = 0
    then_stop: bool = False
    stop_ids: Tokens = ()
    """The tokens that end the model's turn."""

    @property
    def is_greedy(self) -> bool:
        return self.probability is None and self.distance is None

    @property
    def is_plain(self) -> bool:
        """Whether it is the default goal."""
        return self.is_greedy and not (self.avoid or self.within or self.then_stop)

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
        what += " and then ends its turn" if self.then_stop else ""
        warmth = f"at temperature {self.temperature:g}"
        if self.distance is not None:
            return (
                f"{warmth}, the next token's distribution is within a total variation of "
                f"{self.distance:g} of the targets' odds"
            )
        if self.avoid:
            what = "none of the targets" if several else "anything but the target"
        if self.probability is not None:
            return f"sampling {warmth} gives {what} with a probability of at least {self.probability:g}"
        if self.within and self.avoid:
            return (
                f"greedy decoding gives {what}, at once or after up to {self.within} other tokens"
            )
        later = f", after at most {self.within} tokens of its own" if self.within else ""
        return f"greedy decoding gives {what}{later}"
