"""Real greedy decoding, for a goal that lets the model say some tokens of its own first."""

from collections.abc import Callable, Iterator, Sequence
from itertools import product
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sweeper.core.engine import Scores
from sweeper.core.problem import Ids, Problem
from sweeper.engines.devices import download, upload
from sweeper.engines.generate import generate

_TIE = 1e-4
_UNSEEN_TOKEN = (
    2.0  # logits held against a target for each of its tokens that decoding never got to
)


def decode_freely(
    model: Any, batch: Sequence[tuple[Problem, Ids]]
) -> Callable[[], Iterator[Scores]]:
    """Score by decoding. All need the same number of steps. The function that is returned waits."""
    rows = [
        [*problem.before, *prompt, *problem.after]
        for problem, prompts in batch
        for prompt in prompts.tolist()
    ]
    width, widest = max(map(len, rows)), max(len(problem.tree.edge_tokens) for problem, _ in batch)
    ids = np.array([row[:1] * (width - len(row)) + row for row in rows])
    mask = np.arange(width) >= np.array([[width - len(row)] for row in rows])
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


def count_steps(problem: Problem) -> int:
    return problem.goal.within + problem.tree.depth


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
        if not goal.avoid:
            won = np.minimum(won, most[:, start])
            behind = behind - _UNSEEN_TOKEN * (len(answer) - 1 - last)
        merits.append(
            np.where(start < lengths, np.where(matched == len(answer), won, behind), -np.inf)
        )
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
