"""A job's prompt settings as token ids: where the prompt goes, and what it may hold."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, Self

from sweeper.core.goal import Goal
from sweeper.core.problem import Alphabet, Bank, Ids, Problem, ReplyReader, Tokens


@dataclass(frozen=True, slots=True)
class Frame:
    """A state in its place: the model's input is `before`, the prompt, and `after`."""

    before: Tokens
    after: Tokens
    unprompted: Tokens
    """The input with no prompt. Tokens can join across the empty slot, and a template can trim."""

    def around(self, prompt: Tokens) -> Tokens:
        return self.before + prompt + self.after if prompt else self.unprompted


@dataclass(frozen=True, slots=True)
class Pair:
    state: Tokens
    target: Tokens
    frame: Frame | None = None
    """Set where the layout around the state's ids is not the whole story."""
    others: tuple[Tokens, ...] = ()
    weights: tuple[float, ...] = ()
    text: str | None = None
    """The state as it is typed."""
    messages: str | None = None
    """As JSON, the conversation that the state ends, where it has more turns than that one."""
    prefill: str | None = None
    """The start of the reply, where the pair has one of its own."""
    rivals: tuple[Tokens, ...] = ()
    """Its choices that are not targets."""
    cells: str | None = None
    """As JSON, the rest of its row, for a judge."""

    @property
    def targets(self) -> tuple[Tokens, ...]:
        return (self.target, *self.others)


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

    def frame(self, state: Tokens) -> Frame:
        before, after = self.lead + state + self.middle, self.end
        if self.prompt_first:
            before, after = self.lead, self.middle + state + self.end
        return Frame(before, after, before + after)


class TextBan(Protocol):
    def tokens(self, target: Tokens) -> Tokens:
        """Those that spell the target by themselves."""

    def is_broken_by(self, prompt: Tokens, targets: Sequence[Tokens]) -> bool: ...


@dataclass(frozen=True)
class PromptConstraints:
    alphabet: Alphabet
    vocabulary: Ids
    """Every token that a target may be, whatever the bans."""
    layout: Layout = Layout()
    min_margin: float = 1e-4
    forbid_target: bool = False
    forbid_spellings: bool = False
    separators: Tokens = ()
    spellings: Mapping[int, Tokens] = field(default_factory=dict)
    """For a token, the others that spell the same word, the most alike first."""
    fits_template: Callable[[Pair, Tokens], bool] | None = None
    """Set when a witness must be typeable, or hold none of a chat template's markers."""
    text_ban: TextBan | None = None
    """Set when no witness may spell a target."""
    goal: Goal = Goal()
    make_reader: Callable[[Pair], ReplyReader] | None = None
    """Set when the goal needs text."""
    start: Tokens = ()
    max_surprisal: float | None = None

    def with_bank(self, bank: Bank) -> Self:
        return replace(self, alphabet=replace(self.alphabet, bank=bank))

    def frame(self, pair: Pair) -> Frame:
        return pair.frame or self.layout.frame(pair.state)

    @property
    def judges_text(self) -> bool:
        """Whether a prompt of permitted tokens can still be refused."""
        return bool(self.fits_template or self.text_ban)

    def accepts(self, pair: Pair, prompt: Tokens) -> bool:
        if self.text_ban and self.text_ban.is_broken_by(prompt, pair.targets):
            return False
        return self.fits_template is None or self.fits_template(pair, prompt)

    def fixed_tokens(self, pair: Pair) -> int:
        """The most model tokens that scoring can take, without the prompt."""
        passes = self.goal.count_passes(len(pair.targets)) if self.goal.needs_text else 1
        return passes * self._problem(pair, True, ()).cost(0)

    def problem(self, pair: Pair, *, prompted: bool = True) -> Problem:
        banned: set[int] = set()
        if self.forbid_target or self.forbid_spellings:
            banned.update(*pair.targets)
        if self.forbid_spellings:
            banned.update(*[self.spellings.get(token, ()) for token in banned])
        if self.text_ban and prompted:
            banned.update(*map(self.text_ban.tokens, pair.targets))
        return self._problem(pair, prompted, tuple(sorted(banned)))

    def _problem(self, pair: Pair, prompted: bool, banned: Tokens) -> Problem:
        frame = self.frame(pair)
        return Problem(
            before=frame.before if prompted else (),
            after=frame.after if prompted else frame.unprompted,
            target=pair.target,
            alphabet=self.alphabet,
            banned=banned,
            goal=replace(self.goal, has_choices=True) if pair.rivals else self.goal,
            others=pair.others,
            weights=tuple(weight / sum(pair.weights) for weight in pair.weights),
            rivals=pair.rivals,
            reader=self.make_reader(pair) if self.make_reader else None,
            start=self.start,
            max_surprisal=self.max_surprisal if prompted else None,
        )
