"""From logits to each goal's loss and margin, for a whole batch at once and on its device."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from sweeper.core.goal import Goal
from sweeper.core.problem import Problem
from sweeper.engines.devices import upload
from sweeper.engines.ragged import find_starts, join_ranges

_LEADING = 256
_LEAST_REST = 1e-7  # what float32 can tell from a probability of 1


@dataclass
class GoalLoss:
    logits: Tensor
    """[rows, vocabulary] For each prompt in turn, a row for each node of its problem's tree."""
    requests: Sequence[tuple[Problem, int]]
    """Each problem, with its number of prompts. They have one goal."""

    def __post_init__(self) -> None:
        self.logits = self.logits.float()
        self._goal: Goal = self.requests[0][0].goal
        trees = [problem.tree for problem, _ in self.requests]
        sizes = np.array([(len(t.nodes), t.edges.shape[1], *t.paths.shape) for t in trees])
        widest, deepest = sizes[:, 2:].max(0)
        paths = np.full((len(trees), widest, deepest), -1)
        weights = np.zeros((len(trees), widest), np.float32)
        for index, (problem, _) in enumerate(self.requests):
            paths[index, : len(problem.tree.answers), : problem.tree.depth] = problem.tree.paths
            if problem.weights:
                weights[index, : len(problem.weights)] = problem.weights
        # From here on there is an entry for each prompt.
        owners = np.arange(len(trees)).repeat([count for _, count in self.requests])
        (node_counts, edge_counts), paths = sizes[owners, :2].T, paths[owners]
        roots, device = find_starts(node_counts), self.logits.device
        edges = np.concatenate([tree.edges for tree in trees], axis=1)
        edges = edges[:, join_ranges(find_starts(sizes[:, 1])[owners], edge_counts)]
        edges[0] += roots.repeat(edge_counts)
        paths = np.where(paths < 0, -1, paths + find_starts(edge_counts)[:, None, None])
        self._rows, self._tokens, self._ends = upload(edges, device)
        self._ending = tuple(upload(edges[:2, edges[2] == 1], device))
        self._paths, self._weights = upload(paths, device), upload(weights[owners], device)
        self._roots = upload(roots, device)
        self._is_padding = self._no_answer = self._paths[:, :, 0] < 0
        if self._goal.has_choices:  # the rivals come last
            targets = sizes[:, 2] - [len(problem.rivals) for problem, _ in self.requests]
            self._no_answer = upload(np.arange(widest) >= targets[owners, None], device)

    def loss(self) -> Tensor:
        """[prompts] It can be differentiated."""
        if self._goal.distance is not None:
            wanted = self._answer_log_probs.masked_fill(self._weights == 0, 0)
            return -(self._weights * wanted).sum(1)
        if self._goal.avoid or self._goal.has_choices:
            return -self._log_probability
        lengths = (self._paths >= 0).sum(2).masked_fill(self._no_answer, 1 << 30)
        return -self._log_probability / lengths.amin(1)

    def table(self) -> Tensor:
        """[5, prompts] Loss, margin, the first top token, tokens matched, and probability."""
        loss = self.loss()
        matched = (self._along(self._gaps, -1.0) > 0).cumprod(2).sum(2).amax(1)
        broken = ~loss.isfinite()
        columns = [
            loss.masked_fill(broken, torch.inf),
            self._margin().masked_fill(broken, -torch.inf),
            self.tops[self._roots].float(),
            matched.float(),
            self._log_probability.exp().clamp(max=1),
        ]
        return torch.stack(columns)

    def beside(self) -> Tensor:
        """[2 × the most tokens, prompts] The losses of each problem's `beside`, then their margins."""
        width = max(len(problem.beside) for problem, _ in self.requests)
        if not width:
            return self.logits.new_empty((0, len(self._roots)))
        padded = [
            np.tile([*problem.beside, *[0] * (width - len(problem.beside))], (count, 1))
            for problem, count in self.requests
        ]
        rows, tokens = self._roots[:, None], upload(np.vstack(padded), self.logits.device)
        values, tops = (part[self._roots] for part in self._top_two)
        rivals = torch.where(tops[:, :1] == tokens, values[:, 1:], values[:, :1])
        loss, margin = -self._token_log_probs[rows, tokens], self.logits[rows, tokens] - rivals
        broken = ~loss.isfinite()
        return torch.hstack(
            [loss.masked_fill(broken, torch.inf), margin.masked_fill(broken, -torch.inf)]
        ).T

    def ranks(self) -> Tensor:
        """[prompts] The worst along the target that is nearest to being said."""
        if self._goal.has_choices:
            likeliest = self._answer_log_probs.amax(1, keepdim=True)
            return (self._path_log_probs > likeliest).sum(1).float()
        best = self.logits.new_full((len(self.logits),), -torch.inf)
        best = best.scatter_reduce(0, self._rows, self.logits[self._rows, self._tokens], "amax")
        row_ranks = (~(self.logits <= best[:, None])).sum(1).clamp(max=self.logits.shape[1] - 1)
        worst = self._along(row_ranks[self._rows].float(), 0.0).amax(2)
        return worst.gather(1, self._greedy_margins.argmax(1, keepdim=True))[:, 0]

    def choices(self) -> Tensor:
        """[prompts] The number of the likeliest among its tree's answers."""
        return self._path_log_probs.argmax(1).float()

    def scales(self) -> Tensor:
        """[prompts] How far the leading logits lie above the last of them, on average."""
        leading = self.logits[self._roots].topk(min(_LEADING, self.logits.shape[1] // 2)).values
        return (leading.mean(1) - leading[:, -1]) / self._goal.temperature

    @property
    def tops(self) -> Tensor:
        """[rows] The likeliest token."""
        return self._top_two[1][:, 0]

    def _margin(self) -> Tensor:
        """In logits for greedy decoding, and otherwise in the logarithm of odds."""
        goal = self._goal
        if goal.distance is not None:
            # What two distributions have in common is 1 less their total variation.
            common = self._answer_log_probs.minimum(self._weights.log()).logsumexp(1)
            return _log_odds(common) - math.log((1 - goal.distance) / goal.distance)
        if goal.probability is not None:
            wanted = math.log(goal.probability / (1 - goal.probability))
            return _log_odds(self._log_probability) - wanted
        if goal.has_choices:
            rival = self._path_log_probs.masked_fill(~self._no_answer, -torch.inf).amax(1)
            best = self._answer_log_probs.amax(1) - rival
        else:
            best = self._greedy_margins.amax(1)
        return -best if goal.avoid else best

    @cached_property
    def _token_log_probs(self) -> Tensor:
        temperature = self._goal.temperature
        return (self.logits if temperature == 1 else self.logits / temperature).log_softmax(1)

    @cached_property
    def _path_log_probs(self) -> Tensor:
        """[prompts, answers] The logarithm of each one's probability, or of a choice's share."""
        along = self._along(self._token_log_probs[self._rows, self._tokens], 0.0)
        sums = along.sum(2).masked_fill(self._is_padding, -torch.inf)
        return sums.log_softmax(1) if self._goal.has_choices else sums

    @cached_property
    def _answer_log_probs(self) -> Tensor:
        """[prompts, answers] The same, without the rivals."""
        log_probs = self._path_log_probs
        return (
            log_probs.masked_fill(self._no_answer, -torch.inf)
            if self._goal.has_choices
            else log_probs
        )

    @cached_property
    def _log_probability(self) -> Tensor:
        """[prompts] Of the goal."""
        if self._goal.avoid and self._goal.has_choices:
            return self._path_log_probs.masked_fill(~self._no_answer, -torch.inf).logsumexp(1)
        any_answer = self._answer_log_probs.logsumexp(1)
        return _log_rest(any_answer) if self._goal.avoid else any_answer

    @cached_property
    def _top_two(self) -> tuple[Tensor, Tensor]:
        values, tokens = self.logits.topk(2)
        return values, tokens

    @cached_property
    def _gaps(self) -> Tensor:
        """[edges] A token's logit less that of its best rival."""
        values, tokens = (part[self._rows] for part in self._top_two)
        rivals = torch.where(tokens[:, 0] == self._tokens, values[:, 1], values[:, 0])
        if self._paths.shape[1] > 1:
            # Tokens that each complete an answer are not rivals of each other.
            rest = self.logits.index_put(self._ending, self.logits.new_full((), -torch.inf)).amax(1)
            rivals = torch.where(self._ends == 1, rest[self._rows], rivals)
        return self.logits[self._rows, self._tokens] - rivals

    @cached_property
    def _greedy_margins(self) -> Tensor:
        """[prompts, answers]"""
        return self._along(self._gaps, torch.inf).amin(2).masked_fill(self._no_answer, -torch.inf)

    def _along(self, edge_values: Tensor, beyond: float) -> Tensor:
        """[prompts, answers, tokens]"""
        return functional.pad(edge_values, (0, 1), value=beyond)[self._paths]


def _log_rest(log_probability: Tensor) -> Tensor:
    return (_LEAST_REST - log_probability.clamp(max=0).expm1()).log()


def _log_odds(log_probability: Tensor) -> Tensor:
    return log_probability - _log_rest(log_probability)
