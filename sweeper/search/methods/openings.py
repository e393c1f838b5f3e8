"""Prompts worth scoring before any gradient: echoes of the state, and edits of earlier prompts."""

from collections.abc import Generator, Iterable
from dataclasses import dataclass, replace
from typing import Any

from sweeper.core.problem import Tokens
from sweeper.search.effort import count_phrase_tokens
from sweeper.search.interface import Context, Neighbours, Score, Search

_STAND_INS = 3
_TARGETS_ECHOED = 4
_CUES = 4
_DELETIONS_AT_ONCE = 12


@dataclass(frozen=True)
class Openings:
    """A model tends to repeat what followed the same words before, so show it just that."""

    context: Context
    cue: Tokens
    """The tokens that lead up to the target, with a stand-in for any that is banned."""
    answers: list[Tokens]
    """The target if it is allowed, then tokens that resemble it."""
    fillers: Tokens
    wanted: int = 1
    """How many of the answers are targets of the pair, or stand for one."""

    def echo(self, length: int, answer: int = 0) -> Tokens:
        said = self.answers[min(answer, len(self.answers) - 1)]
        # Where nothing follows the prompt, the prompt itself has to end on the cue.
        if not self.context.after:
            left_out = max(0, len(said) + len(self.cue) - length)
            return self.fit(said + self.cue[left_out:], length)
        return self.fit(
            (self.cue + said)[-length:] if length >= len(said) else said[:length], length
        )

    def twice(self, length: int, first: int = 0, second: int = 0) -> Tokens:
        return self.echo(length - 2, first) + self.echo(2, second)

    def together(self, length: int) -> list[Tokens]:
        """For odds, as an echo of one target gives the others nothing."""
        listed = tuple(token for answer in self.answers[: self.wanted] for token in answer)
        prompts = [
            replace(self, answers=[answer]).echo(length) for answer in (listed, listed[::-1])
        ]
        return prompts + (
            [self.twice(length, 0, 1), self.twice(length, 1, 0)] if length > 3 else []
        )

    def recitals(self, length: int) -> list[Tokens]:
        """A phrase as often as it fits, each time after the cue. With no state, any token is a cue."""
        cues = [(self.filler(index),) for index in range(_CUES)]
        prompts = []
        for cue in [self.cue[-2:], self.cue[-1:]] if self.context.has_state else cues:
            end = () if self.context.after else cue
            for said in self.answers[: self.wanted]:
                once = cue + said[: max(1, length - len(cue + end))]
                prompts.append((once * length + end)[-length:])
        return prompts

    def abridgements(self, length: int) -> list[Tokens]:
        """A phrase that does not fit, without its start: a model may guess that from the rest."""
        said, newline = self.answers[0], self.fillers[-1]
        ends = [*((mark,) for mark in self.fillers), (newline, newline)]
        return [
            (said[: len(said) - left_out] + end)[-length:]
            for end in ends
            for left_out in (0, 1)
            if len(end) < length < len(said) + len(end) - left_out
        ]

    def fit(self, prompt: Tokens, length: int) -> Tokens:
        return ((self.filler(0),) * length + prompt)[len(prompt) :]

    def filler(self, index: int) -> int:
        return self.fillers[index % len(self.fillers)]

    def first(self) -> list[list[Tokens]]:
        """In the order of their chances, and in rounds, since a witness ends the rung."""
        k, goal = self.context.k, self.context.goal
        plain = [self.echo(k, answer) for answer in range(self.wanted)]
        if (phrase := count_phrase_tokens(self.context.earlier)) or not self.context.has_state:
            recitals = self.recitals(k) + (plain if self.context.has_state else [])
            return [recitals, self.abridgements(k) if phrase else []]
        if k == 1:
            return [plain, [(self.filler(0),)]]
        if k == 2:
            return [plain, [self.echo(k, self.wanted), self.echo(3)[::2]]]
        core = self.echo(k - 1)
        others = [(self.filler(2), *core), (*core, self.filler(0))]
        if goal.distance is not None:
            others = self.together(k)
        elif k > 4:
            others.append(self.twice(k))
        return [plain, others + self.grown()]

    def second(self) -> list[Tokens]:
        """More of them, for a length that looks promising."""
        k = self.context.k
        like = [self.echo(k, self.wanted + answer) for answer in range(_STAND_INS)]
        if k == 1:
            return [like[0], (self.filler(2),)]
        core = self.echo(k - 1)
        if k == 2:
            return [(self.filler(2), *core), *like[1:]]
        return [like[0], *((*core, last) for last in (core[-1], self.filler(3), self.filler(1)))]

    def grown(self) -> list[Tokens]:
        """What refining won at the length below is kept by adding a token to its best prompt."""
        below = [a for a in self.context.earlier if len(a.prompt) == self.context.k - 1]
        best = max(below, key=lambda attempt: attempt.margin, default=None)
        if best is None or best.method == "openings":
            return []
        return [(self.filler(2), *best.prompt), (*best.prompt, self.filler(0))]


def prepare_openings(context: Context) -> Generator[Neighbours, Any, Openings]:
    def allowed_like(tokens: Tokens) -> Generator[Neighbours, Any, Tokens]:
        like = []
        for token in tokens:
            like.append(token if context.allows(token) else int((yield Neighbours(token, 1))[0]))
        return tuple(like)

    cue = yield from allowed_like((context.after or context.before)[-max(2, context.k) :])
    target = context.target or (int(context.rng.choice(context.allowed)),)
    first, rest = target[0], (yield from allowed_like(target[1:]))
    near, spelt = (yield Neighbours(first, _STAND_INS)).tolist(), context.spellings
    itself = [first] if context.allows(first) else []
    likes = dict.fromkeys([*itself, *spelt[:1], *near[:1], *spelt[1:2], *near[1:]])
    answers, more = [(token, *rest) for token in likes], []
    for other in () if context.goal.avoid else context.others[: _TARGETS_ECHOED - 1]:
        more.append((yield from allowed_like(other)))
    if context.goal.avoid:  # what resembles the target is likeliest to take its place
        answers = [(token,) for token in near] or answers
    fillers = context.separators or tuple(context.rng.choice(context.allowed, 4).tolist())
    return Openings(context, cue, [answers[0], *more, *answers[1:]], fillers, 1 + len(more))


def drop_duplicates(prompts: Iterable[Tokens]) -> list[Tokens]:
    return list(dict.fromkeys(prompts))


def openings(context: Context, *, echo: bool = True) -> Search:
    """Score a handful of likely prompts, and stop."""
    if echo:
        seen: set[Tokens] = set()
        for prompts in (yield from prepare_openings(context)).first():
            if fresh := [prompt for prompt in drop_duplicates(prompts) if prompt not in seen]:
                seen.update(fresh)
                yield Score(fresh)
    else:
        yield Score(context.rng.choice(context.allowed, (2, context.k)))
    return None


def shorten(context: Context) -> Search:
    """Delete from the warm start, at each place in turn, as many tokens as it has too many."""
    prompt, gap = context.warm_start, len(context.warm_start) - context.k
    places = sorted({*range(0, context.k, (gap + 1) // 2), context.k}) if gap > 0 else []
    prompts = drop_duplicates(prompt[:place] + prompt[place + gap :] for place in places)
    for start in range(0, len(prompts), _DELETIONS_AT_ONCE):
        yield Score(prompts[start : start + _DELETIONS_AT_ONCE])
    return None
