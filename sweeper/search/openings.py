"""Prompts worth scoring before any gradient: echoes of the state, and edits of earlier prompts."""

from collections.abc import Generator, Iterable
from dataclasses import dataclass, replace
from typing import Any

from sweeper.core.problem import Tokens
from sweeper.search.interface import Context, Neighbours, Score, Search

_STAND_INS = 3
_TARGETS_ECHOED = 4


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
            return self.fit(said + self.cue[len(self.cue) - max(0, length - len(said)) :], length)
        return self.fit(
            (self.cue + said)[-length:] if length >= len(said) else said[:length], length
        )

    def surer(self, length: int) -> list[Tokens]:
        """One echo seldom gives a high probability, and gives none to a second target."""
        fresh_start = (self.filler(2), *self.echo(length - 1))
        if self.context.goal.distance is None:
            return [fresh_start, self.echo(length - 2) + self.echo(2)]
        listed = tuple(token for answer in self.answers[: self.wanted] for token in answer)
        return [replace(self, answers=[own]).echo(length) for own in (listed, listed[::-1])]

    def fit(self, prompt: Tokens, length: int) -> Tokens:
        return ((self.filler(0),) * length + prompt)[len(prompt) :]

    def filler(self, index: int) -> int:
        return self.fillers[index % len(self.fillers)]

    def first(self) -> list[Tokens]:
        k = self.context.k
        prompts = [self.echo(k, answer) for answer in range(self.wanted)]
        if k == 1:
            return [*prompts, (self.filler(0),)]
        if k > 2 and not (self.context.goal.is_greedy or self.context.goal.avoid):
            prompts += self.surer(k)
        if k > 2:
            prompts.append((*self.echo(k - 1), self.filler(1)))
        if k > 5:
            prompts.append(self.fit(self.echo(k // 2) * 2, k))
        if self.answers[0] != self.context.target and self.wanted == 1:
            prompts.append(self.echo(k, 1))
        return prompts

    def second(self) -> list[Tokens]:
        """More of them, for a length that looks promising. Most leave a token free to tune."""
        k = self.context.k
        prompts = [self.echo(k, 1), self.echo(k, 2)]
        if k == 1:
            return [*prompts, (self.filler(2),)]
        core = self.echo(k - 1)
        prompts += [(self.filler(2), *core), (self.filler(0), *core)]
        if k > 2:
            prompts += [(*core, last) for last in (core[-1], self.filler(3), self.filler(0))]
            prompts.append((self.answers[0][0], *core))
        return prompts


def prepare(context: Context) -> Generator[Neighbours, Any, Openings]:
    def allowed_like(tokens: Tokens) -> Generator[Neighbours, Any, Tokens]:
        like = []
        for token in tokens:
            like.append(token if context.allows(token) else int((yield Neighbours(token, 1))[0]))
        return tuple(like)

    cue = yield from allowed_like((context.after or context.before)[-context.k :])
    first, rest = context.target[0], (yield from allowed_like(context.target[1:]))
    near = yield Neighbours(first, _STAND_INS)
    own = [first] if context.allows(first) else []
    likes = dict.fromkeys([*own, *near[:1].tolist(), *context.spellings[:1], *near[1:].tolist()])
    answers, more = [(token, *rest) for token in likes], []
    for other in () if context.goal.avoid else context.others[: _TARGETS_ECHOED - 1]:
        more.append((yield from allowed_like(other)))
    if context.goal.avoid:  # what resembles the target is likeliest to take its place
        answers = [(token,) for token in near.tolist()] or answers
    fillers = context.separators or tuple(context.rng.choice(context.allowed, 4).tolist())
    return Openings(context, cue, [answers[0], *more, *answers[1:]], fillers, 1 + len(more))


def distinct(prompts: Iterable[Tokens]) -> list[Tokens]:
    return list(dict.fromkeys(prompts))


def openings(context: Context, *, echo: bool = True) -> Search:
    """Score a handful of likely prompts, and stop."""
    if echo:
        yield Score(distinct((yield from prepare(context)).first()))
    else:
        yield Score(context.rng.choice(context.allowed, (2, context.k)))
    return None


def shorten(context: Context) -> Search:
    """Delete each token of the warm start in turn."""
    prompt = context.warm_start[-context.k - 1 :]
    if len(prompt) > context.k:
        yield Score(distinct(prompt[:i] + prompt[i + 1 :] for i in range(len(prompt))))
    return None
