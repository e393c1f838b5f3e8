"""The plain passes that a verdict rests on. They use none of the fast path's shortcuts."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sweeper.core.engine import Replay, estimate_rounding, widen_rounding
from sweeper.core.problem import Floats, Ids, Problem, Tokens
from sweeper.engines.devices import download, upload
from sweeper.engines.free_decoding import count_steps, find_joined, score_steps
from sweeper.engines.losses import GoalLoss
from sweeper.engines.passes import logits_at
from sweeper.engines.unbatched import decode_unbatched

_MOST_PADDING = {"cpu": 0.25}  # tokens for each real one: on a CPU, another pass costs little
_MOST_PADDING_ELSEWHERE = 4.0


def replay_in_batch(
    model: Any, batch: Sequence[tuple[Problem, Tokens]]
) -> Callable[[], Iterator[Replay]]:
    """Replay together, where a batch changes only float32's rounding. The function returned waits."""
    trees = [problem.tree for problem, _ in batch]
    lasts = [len(branch) + 1 for tree in trees for branch in tree.branches]
    sequences = [ids for problem, prompt in batch for ids in problem.sequences(prompt)]
    logits = _last_logits(model, sequences, lasts)
    logits = logits[upload(_node_rows(batch), logits.device)]
    replays, sizes = _judge(batch, logits, logits), download(logits.abs().amax(1))

    def answers() -> Iterator[Replay]:
        parts = np.split(sizes(), np.cumsum([len(tree.nodes) for tree in trees])[:-1])
        for (problem, _), replay, part in zip(batch, replays(), parts, strict=True):
            rounding = widen_rounding(problem, estimate_rounding("float32", float(part.max())))
            yield replace(replay, rounding=rounding)

    return answers


def replay_alone(
    model: Any, batch: Sequence[tuple[Problem, Tokens]], is_hooked: bool
) -> Callable[[], Iterator[Replay]]:
    """Replay each as `generate` has it alone, with no free tokens. The function returned waits."""
    branches = [
        decode_unbatched(
            model, (*problem.before, *prompt, *problem.after), branch, len(branch) + 1, is_hooked
        )
        for problem, prompt in batch
        for branch in problem.tree.branches
    ]
    return _judge_branches(batch, branches)


def replay_freely(model: Any, problem: Problem, prompt: Tokens, is_hooked: bool) -> Replay:
    """Replay a goal with free tokens. The place where it came closest is judged too."""
    ids = (*problem.before, *prompt, *problem.after)
    free = decode_unbatched(model, ids, (), count_steps(problem), is_hooked)
    decoded = score_steps(problem, free[1], problem.length(len(prompt)))
    lead, said, branches = decoded.leads[0], tuple(free[1].argmax(1).cpu().tolist()), []
    for forced in (lead + branch for branch in problem.tree.branches):
        logits = free
        if said[: len(forced)] != forced:
            logits = decode_unbatched(model, ids, forced, len(forced) + 1, is_hooked)
        branches.append(logits[:, len(lead) : len(forced) + 1])
    there = next(_judge_branches([(problem.having_said(lead), prompt)], branches)())
    holds = _has_answer(problem, said) != problem.goal.avoid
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
    exact, native = decode_unbatched(model, sequence, (), 1, is_hooked)[:, 0]
    logits = exact.cpu().numpy()
    is_other = np.arange(len(logits)) != int(native.argmax())
    order = np.lexsort((-logits, is_other))
    return order, logits[order]


def _node_rows(batch: Sequence[tuple[Problem, Tokens]]) -> Ids:
    """Where each node of each tree is, among the logits along all the branches in turn."""
    trees = [problem.tree for problem, _ in batch]
    lengths = [len(branch) + 1 for tree in trees for branch in tree.branches]
    starts = iter(np.cumsum([0, *lengths]).tolist())
    return np.concatenate([tree.places([next(starts) for _ in tree.branches]) for tree in trees])


def _judge_branches(
    batch: Sequence[tuple[Problem, Tokens]], branches: list[Tensor]
) -> Callable[[], Iterator[Replay]]:
    logits = torch.cat(branches, dim=1)
    exact, native = logits[:, upload(_node_rows(batch), logits.device)]
    return _judge(batch, exact, native)


def _judge(
    batch: Sequence[tuple[Problem, Tokens]], exact: Tensor, native: Tensor
) -> Callable[[], Iterator[Replay]]:
    """Both sets of logits have a row for each node of each problem's tree."""
    requests = [(problem, 1) for problem, _ in batch]
    losses = GoalLoss(exact, requests)
    table = losses.table()
    as_generated = losses if native is exact else GoalLoss(native, requests)
    native_margins = (table if native is exact else as_generated.table())[1]
    tops = native.argmax(1).float()  # of tokens that tie, `generate` takes this one
    more = [native_margins, losses.ranks(), losses.scales(), as_generated.choices()]
    numbers = download(torch.cat([table.flatten(), *more, tops]))

    def answers() -> Iterator[Replay]:
        columns, all_tops = np.split(numbers(), [9 * len(batch)])
        parts = np.split(all_tops, np.cumsum([len(problem.tree.nodes) for problem, _ in batch]))
        for index, (problem, prompt) in enumerate(batch):
            row = columns[index :: len(batch)].tolist()
            loss, margin, _, matched, probability, native_margin, rank, scale, choice = row
            said, goal = problem.tree.walk(parts[index].tolist()), problem.goal
            holds = native_margin >= 0
            if goal.has_choices:
                said = problem.tree.answers[int(choice)]
                holds = native_margin > 0 if goal.is_greedy and not goal.avoid else holds
            elif goal.is_greedy and holds:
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
    goal = problem.goal
    return any(
        said[start : start + len(answer)] == answer
        and not find_joined(goal, np.array([said]), start, len(answer))[0]
        for start in range(goal.within + 1)
        if set(said[:start]).isdisjoint(goal.stop_ids)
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
