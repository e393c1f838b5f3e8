"""Real greedy decoding, for a goal that lets the model say some tokens of its own first."""

from collections.abc import Callable, Iterator, Sequence
from itertools import product
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sweeper.core.engine import Limit, Scores, Written
from sweeper.core.goal import ENDS_IN_A_WORD, STARTS_IN_A_WORD, Goal
from sweeper.core.problem import Ids, Problem
from sweeper.engines.devices import download, upload
from sweeper.engines.generate import generate

_TIE = 1e-4
_UNSEEN_TOKEN = 2.0  # logits held against a target for each token that decoding never got to


def decode_freely(
    model: Any, batch: Sequence[tuple[Problem, Ids]]
) -> Callable[[], Iterator[Scores]]:
    """Score by decoding. All need the same number of steps. The function that is returned waits."""
    ids, mask = _pad_inputs(batch)
    widest = max(len(problem.tree.edge_tokens) for problem, _ in batch)
    edges = [
        np.tile(np.resize(problem.tree.edge_tokens, widest), (len(prompts), 1))
        for problem, prompts in batch
    ]
    watched, seen = upload(np.vstack(edges), model.device), []

    def watch(_: Tensor, logits: Tensor) -> Tensor:
        seen.append(_summarise(logits, watched))
        return logits

    steps = count_steps(batch[0][0])
    generate(model, ids, mask, steps, watch)
    table = download(torch.stack(seen[:steps], dim=1))

    def answers() -> Iterator[Scores]:
        parts = np.split(table(), np.cumsum([len(prompts) for _, prompts in batch])[:-1])
        for (problem, prompts), part in zip(batch, parts, strict=True):
            yield score_decoded(problem, part, len(prompts) * problem.length(prompts.shape[1]))

    return answers


def write_greedily(
    model: Any, batch: Sequence[tuple[Problem, Ids]], limit: Limit
) -> Iterator[Written]:
    """Decode until every sequence has reached the limit."""
    ids, mask = _pad_inputs(batch)
    said: list[list[int]] = [[] for _ in ids]
    unfinished = list(range(len(ids)))

    def note_step(sequences: Tensor, _: Tensor) -> bool:
        tokens = sequences[:, -1].cpu().tolist()
        for row in unfinished:
            said[row].append(tokens[row])
        unfinished[:] = [row for row in unfinished if not limit.is_reached(said[row])]
        return not unfinished

    generate(model, ids, mask, limit.tokens, lambda _, logits: logits, note_step)
    each = map(tuple, said)
    for problem, prompts in batch:
        yield Written.charge(problem, prompts, [next(each) for _ in prompts])


def _pad_inputs(batch: Sequence[tuple[Problem, Ids]]) -> tuple[Ids, NDArray[np.bool_]]:
    """All inputs, padded on the left, and their attention mask."""
    rows = [
        [*problem.before, *prompt, *problem.after]
        for problem, prompts in batch
        for prompt in prompts.tolist()
    ]
    width = max(map(len, rows))
    ids = np.array([row[:1] * (width - len(row)) + row for row in rows])
    return ids, np.arange(width) >= np.array([[width - len(row)] for row in rows])


def count_steps(problem: Problem) -> int:
    return problem.goal.free_tokens + problem.tree.depth


def find_joined(goal: Goal, said: Ids, start: int, size: int) -> NDArray[np.bool_]:
    """For [prompts, steps], whether so many tokens from `start` are only a part of a longer word."""
    joined = np.zeros(len(said), np.bool_)
    edges = np.frombuffer(goal.word_edges, np.uint8)
    for cut in {start, start + size} - {0} if goal.whole_words else ():
        left, right = edges[said[:, cut - 1]], edges[said[:, cut]]
        joined |= (left & ENDS_IN_A_WORD > 0) & (right & STARTS_IN_A_WORD > 0)
    return joined


def score_steps(problem: Problem, logits: Tensor, cost: int) -> Scores:
    """The score of one prompt, from the logits [steps, vocabulary] of its greedy decoding."""
    watched = upload(np.tile(problem.tree.edge_tokens, (len(logits), 1)), logits.device)
    return score_decoded(problem, download(_summarise(logits, watched))()[None], cost)


def _summarise(logits: Tensor, watched: Tensor) -> Tensor:
    top, said = logits.topk(2).values, logits.argmax(1, keepdim=True)
    return torch.cat([said, top[:, :1] - top[:, 1:], logits.gather(1, watched) - top[:, :1]], dim=1)


def score_decoded(problem: Problem, seen: NDArray[np.float32], cost: int) -> Scores:
    """`seen` is [prompts, steps, the token said, its lead, and how far each edge's token is behind]."""
    goal, tree, each = problem.goal, problem.tree, np.arange(len(seen))
    said, leads = seen[:, :, 0].astype(np.int64), seen[:, :, 1]
    lengths = 1 + (~np.isin(said[:, :-1], goal.stop_ids)).cumprod(1).sum(1)  # with its stop
    # After a tie, another batch may say something else: what follows has no margin.
    most = np.where((leads > _TIE).cumprod(1), np.float32(np.inf), np.float32(0))
    ways = list(product(range(goal.within + 1), range(len(tree.answers))))
    merits, counts = [], []
    for start, number in ways:
        answer = tree.answers[number]
        matched = (said[:, start : start + len(answer)] == answer).cumprod(1).sum(1)
        last = matched.clip(max=len(answer) - 1)
        behind = seen[each, start + last, 2 + tree.paths[number, last]]
        won = leads[:, start : start + len(answer)].min(1)
        is_a_part = find_joined(goal, said, start, len(answer))
        # How near the word is to ending there is not known.
        behind = np.where(is_a_part & (matched == len(answer)), -_UNSEEN_TOKEN, behind)
        if not goal.avoid:
            won = np.minimum(won, most[:, start + len(answer) if goal.whole_words else start])
            behind = behind - _UNSEEN_TOKEN * (len(answer) - 1 - last)
        merit = np.where((matched == len(answer)) & ~is_a_part, won, behind)
        merits.append(np.where(start < lengths, merit, -np.inf))
        counts.append(matched)
    best = np.argmax(np.nan_to_num(merits, nan=-np.inf), axis=0)
    margin = np.array(merits, dtype=np.float32)[best, each]
    starts = [ways[way][0] for way in best]
    ends = [ways[way][0] + len(tree.answers[ways[way][1]]) for way in best]
    ends_at = np.where(margin > 0, ends, lengths)
    margin = np.minimum(-margin, most[each, lengths - 1]) if goal.avoid else margin
    margin[np.isnan(margin)] = -np.inf
    return Scores(
        loss=np.logaddexp(np.float32(0), -margin),
        margin=margin,
        leader=said[:, 0],
        model_tokens=cost,
        matched=np.array(counts)[best, each].tolist(),
        leads=[tuple(row[:start]) for row, start in zip(said.tolist(), starts, strict=True)],
        said=[tuple(row[:end]) for row, end in zip(said.tolist(), ends_at, strict=True)],
    )
