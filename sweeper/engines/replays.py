"""The plain passes that a verdict rests on. They use none of the fast path's shortcuts."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sweeper.core.engine import Replay, rounding_for, rounding_of
from sweeper.core.problem import Floats, Ids, Problem, Tokens
from sweeper.engines.continuing import score_steps, steps_of
from sweeper.engines.devices import download, upload
from sweeper.engines.generating import generate_logits
from sweeper.engines.judging import Judge
from sweeper.engines.passes import logits_at

_PROJECTION_ROWS = 16384  # bounds the float32 copy of a half-precision output layer
_MOST_PADDING = {"cpu": 0.25}  # tokens for each real one: on a CPU, another pass costs little
_MOST_PADDING_ELSEWHERE = 4.0


def replay_in_batch(
    model: Any, batch: Sequence[tuple[Problem, Tokens]]
) -> Callable[[], Iterator[Replay]]:
    """For a float32 model that a batch changes only by rounding. The function returned waits."""
    trees = [problem.tree for problem, _ in batch]
    lasts = [len(branch) + 1 for tree in trees for branch in tree.branches]
    starts = iter(np.cumsum([0, *lasts]).tolist())
    rows = np.concatenate([tree.places([next(starts) for _ in tree.branches]) for tree in trees])
    sequences = [ids for problem, prompt in batch for ids in problem.sequences(prompt)]
    logits = _last_logits(model, sequences, lasts)
    logits = logits[upload(rows, logits.device)]
    replays, sizes = _judge(batch, logits, logits), download(logits.abs().amax(1))

    def answers() -> Iterator[Replay]:
        parts = np.split(sizes(), np.cumsum([len(tree.nodes) for tree in trees])[:-1])
        for (problem, _), replay, part in zip(batch, replays(), parts, strict=True):
            rounding = rounding_for(problem, rounding_of("float32", float(part.max())))
            yield replace(replay, rounding=rounding)

    return answers


def replay_alone(model: Any, problem: Problem, prompt: Tokens, is_hooked: bool) -> Replay:
    """In `generate` itself. With free tokens, the place where it came closest is judged too."""
    continuations = _Continuations(model, [*problem.before, *prompt, *problem.after], is_hooked)
    if not problem.goal.within:
        return continuations.replay(problem, prompt, ())
    logits = continuations.follow((), steps_of(problem))
    decoded = score_steps(problem, logits, problem.length(len(prompt)))
    there = continuations.replay(problem.having_said(decoded.leads[0]), prompt, decoded.leads[0])
    holds = _has_answer(problem, decoded.said[0]) != problem.goal.avoid
    holds = holds and bool(np.isfinite(there.loss) and np.isfinite(decoded.loss[0]))
    margin = min(there.margin, float(decoded.margin[0]))
    return replace(
        there,
        holds=holds,
        margin=max(margin, 0.0) if holds else min(margin, 0.0),
        model_tokens=there.model_tokens + decoded.model_tokens,
        said=decoded.said[0],
    )


def rank_tokens(model: Any, sequence: Tokens, is_hooked: bool) -> tuple[Ids, Floats]:
    """All tokens and their logits, the likeliest first. The first is the one that `generate` says."""
    exact, native = _Continuations(model, sequence, is_hooked).logits_after(())
    logits = exact.cpu().numpy()
    is_other = np.arange(len(logits)) != int(native.argmax())
    order = np.lexsort((-logits, is_other))
    return order, logits[order]


class _Continuations:
    """The logits that `generate` has, given one input alone, once it has said some tokens.

    Each comes twice: from the output layer in float32, and in the model's dtype as `generate` has it.
    """

    def __init__(self, model: Any, ids: Sequence[int], is_hooked: bool) -> None:
        self._model, self._ids, self._is_hooked = model, ids, is_hooked
        self._known: dict[Tokens, tuple[Tensor, Tensor]] = {}

    def replay(self, problem: Problem, prompt: Tokens, lead: Tokens) -> Replay:
        for branch in problem.tree.branches:  # each passes through the nodes above it
            self.logits_after(lead + branch)
        rows = [self.logits_after(lead + node) for node in problem.tree.nodes]
        exact, native = map(torch.stack, zip(*rows, strict=True))
        return next(_judge([(problem, prompt)], exact, native)())

    def logits_after(self, said: Tokens) -> tuple[Tensor, Tensor]:
        if said not in self._known:
            self.follow(said, len(said) + 1)
        return self._known[said]

    def follow(self, forced: Tokens, steps: int) -> Tensor:
        """The native logits [steps, vocabulary] while it says `forced`, and then what it likes."""
        head, states = self._model.get_output_embeddings(), list[Tensor]()
        with head.register_forward_hook(lambda _, args, __: states.append(args[0][0, -1].clone())):
            native = generate_logits(self._model, [self._ids], [forced], steps)[0]
        exact, said = self._in_float32(states, native), forced
        said += tuple(native[len(forced) :].argmax(1).cpu().tolist())
        self._known |= {said[:step]: (exact[step], native[step]) for step in range(steps)}
        return native

    def _in_float32(self, states: list[Tensor], native: Tensor) -> Tensor:
        model, head = self._model, self._model.get_output_embeddings()
        if head.weight.dtype == torch.float32 or any(head.children()):  # an adapter wraps it
            return native
        # The last calls are the steps': a pass that resets the rotations has one on either side.
        spare = (len(states) - len(native)) // 2
        projected = _project_in_float32(head, torch.stack(states[spare:][: len(native)]))
        step = torch.finfo(model.dtype).eps
        if projected.shape == native.shape and projected.to(native).allclose(native, step, step):
            return projected.to(native)
        if self._is_hooked:  # what a hook did to the logits cannot be done again outside `generate`
            return native
        # The model caps, scales or gathers its logits: have it do the same to these.
        with head.register_forward_hook(lambda *_: projected[None], prepend=True):
            token = upload(np.zeros((1, 1), np.int64), model.device)
            finished: Tensor = model(input_ids=token, use_cache=False).logits[0]
        return finished.to(native)


def _judge(
    batch: Sequence[tuple[Problem, Tokens]], exact: Tensor, native: Tensor
) -> Callable[[], Iterator[Replay]]:
    """Both sets of logits have a row for each node of each problem's tree."""
    requests = [(problem, 1) for problem, _ in batch]
    judge = Judge(exact, requests)
    table = judge.table()
    native_margins = (table if native is exact else Judge(native, requests).table())[1]
    tops = native.argmax(1).float()  # of tokens that tie, `generate` takes this one
    numbers = download(
        torch.cat([table.flatten(), native_margins, judge.ranks(), judge.scales(), tops])
    )

    def answers() -> Iterator[Replay]:
        columns, all_tops = np.split(numbers(), [8 * len(batch)])
        parts = np.split(all_tops, np.cumsum([len(problem.tree.nodes) for problem, _ in batch]))
        for index, (problem, prompt) in enumerate(batch):
            row = columns[index :: len(batch)].tolist()
            loss, margin, _, matched, probability, native_margin, rank, scale = row
            said, goal = problem.tree.walk(parts[index].tolist()), problem.goal
            holds = native_margin >= 0
            if goal.is_greedy and holds:
                holds = (said in problem.tree.answers) != goal.avoid
            if native_margin <= 0:
                margin = min(margin, native_margin)
            yield Replay(
                loss,
                max(margin, 0.0) if holds else margin,
                int(rank),
                problem.cost(len(prompt)),
                probability,
                len(said) if holds and goal.is_plain and margin <= 0 else int(matched),
                said,
                scale,
                holds=holds,
            )

    return answers


def _has_answer(problem: Problem, said: Tokens) -> bool:
    return any(
        said[start : start + len(answer)] == answer
        for start in range(problem.goal.within + 1)
        for answer in problem.tree.answers
    )


def _last_logits(model: Any, sequences: Sequence[Sequence[int]], lasts: Sequence[int]) -> Tensor:
    """The logits [rows, vocabulary] of each sequence's last so many positions."""
    passes = _passes(model, [len(sequence) for sequence in sequences])
    parts = [_one_pass(model, [(sequences[i], lasts[i]) for i in members]) for members in passes]
    owners = np.concatenate([np.repeat(members, [lasts[i] for i in members]) for members in passes])
    return torch.cat(parts)[upload(np.argsort(owners, kind="stable"), parts[0].device)]


def _passes(model: Any, lengths: Sequence[int]) -> list[list[int]]:
    """Which sequences share a pass, each with its longest first."""
    most = 1 + _MOST_PADDING.get(model.device.type, _MOST_PADDING_ELSEWHERE)
    passes: list[list[int]] = []
    width = real = 0
    for index in sorted(range(len(lengths)), key=lambda i: -lengths[i]):
        real += lengths[index]
        if not passes or width * (len(passes[-1]) + 1) > most * real:
            passes.append([])
            width = real = lengths[index]
        passes[-1].append(index)
    return passes


def _one_pass(model: Any, requests: Sequence[tuple[Sequence[int], int]]) -> Tensor:
    """Pads on the right, where a causal model cannot see it."""
    width = len(requests[0][0])
    # With its own first token, so that a sequence meets no token that it does not hold.
    padded = np.array([[*ids, *[ids[0]] * (width - len(ids))] for ids, _ in requests], np.int64)
    places = [
        i * width + np.arange(len(ids) - last, len(ids)) for i, (ids, last) in enumerate(requests)
    ]
    inputs = [upload(array, model.device) for array in (padded, np.concatenate(places))]
    return logits_at(model, *inputs).float()


def _project_in_float32(head: Any, states: Tensor) -> Tensor:
    hidden = states.to(head.weight.device, torch.float32)
    parts = [hidden @ rows.float().T for rows in head.weight.split(_PROJECTION_ROWS)]
    logits = torch.cat(parts, dim=-1)
    return logits if getattr(head, "bias", None) is None else logits + head.bias.float()
