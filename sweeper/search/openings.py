"""Prompts worth scoring before any gradient: echoes of the state, and edits of earlier prompts."""

from collections.abc import Generator, Iterable
from dataclasses import dataclass
from typing import Any

from sweeper.core.problem import Tokens
from sweeper.search.interface import Context, Neighbours, Score, Search

_STAND_INS = 3


@dataclass(frozen=True)
class Openings:
    """A model tends to repeat what followed the same words before, so show it just that."""

    context: Context
    cue: Tokens
    """The tokens that lead up to the target, with a stand-in for any that is banned."""
    answers: list[Tokens]
    """The target if it is allowed, then tokens that resemble it."""
    fillers: Tokens

    def echo(self, length: int, answer: int = 0) -> Tokens:
        said = self.answers[min(answer, len(self.answers) - 1)]
        # Where nothing follows the prompt, the prompt itself has to end on the cue.
        if not self.context.after:
            return self.fit(said + self.cue[len(self.cue) - max(0, length - len(said)) :], length)
        return self.fit(
            (self.cue + said)[-length:] if length >= len(said) else said[:length], length
        )

    def fit(self, prompt: Tokens, length: int) -> Tokens:
        return ((self.filler(0),) * length + prompt)[len(prompt) :]

    def filler(self, index: int) -> int:
        return self.fillers[index % len(self.fillers)]

    def first(self) -> list[Tokens]:
        k = self.context.k
        if k == 1:
            return [self.echo(1), (self.filler(0),)]
        prompts = [self.echo(k)]
        if k > 2:
            prompts.append((*self.echo(k - 1), self.filler(1)))
        if k > 5:
            prompts.append(self.fit(self.echo(k // 2) * 2, k))
        if self.answers[0] != self.context.target:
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
    def stand_in(token: int) -> Generator[Neighbours, Any, int]:
        return token if context.allows(token) else int((yield Neighbours(token, 1))[0])

    cue, rest = [], []
    for token in (context.after or context.before)[-context.k :]:
        cue.append((yield from stand_in(token)))
    first, *others = context.target
    for token in others:
        rest.append((yield from stand_in(token)))
    near = yield Neighbours(first, _STAND_INS)
    own = [first] if context.allows(first) else []
    likes = dict.fromkeys([*own, *near[:1].tolist(), *context.spellings[:1], *near[1:].tolist()])
    fillers = context.separators or tuple(context.rng.choice(context.allowed, 4).tolist())
    return Openings(context, tuple(cue), [(token, *rest) for token in likes], fillers)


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
