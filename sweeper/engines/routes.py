"""Chooses the fastest way through a model that gives a search the scores that `generate` would."""

from collections.abc import Hashable, Sequence
from enum import Enum, auto
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sweeper.core.engine import RELATIVE_ROUNDING, USUAL_ROUNDING
from sweeper.core.problem import Alphabet, Ids, Problem
from sweeper.engines.devices import Lanes, is_out_of_memory
from sweeper.engines.families import stable_positions
from sweeper.engines.generate import stepwise_pass, unbatched_pass
from sweeper.engines.hooks import find_hooks
from sweeper.engines.packed.model import PackedModel, make_packed_model
from sweeper.engines.passes import Pass, padded_pass, with_gradient

_SHORTEST_TRIAL = 32  # tokens


class Route(Enum):
    """A way through the model. The fastest comes first."""

    PACKED = auto()
    PADDED = auto()
    STEPWISE = auto()
    """Through `generate`, with other inputs of the same length."""
    ALONE = auto()
    """Through `generate`, a sequence at a time."""

    def count_cached(self, problem: Problem) -> int:
        """How many tokens in front of a prompt are charged to its pair only once."""
        return len(problem.before) if self is Route.PACKED else 0


class Router:
    """Chooses a request's route from the model and that request, never from its neighbours."""

    def __init__(self, model: Any, lanes: Lanes, fast_path: bool) -> None:
        self._model, self._lanes, self._fast_path = model, lanes, fast_path
        self._modules, self._stable = list(model.modules()), stable_positions(model.config)
        self._agreements: dict[tuple[Route, int], bool] = {}
        self._chosen: dict[tuple[int, bool], Route] = {}
        self._references: dict[int, Tensor] = {}
        self.hooks = find_hooks(self._modules)

    def notice_hooks(self) -> None:
        """Look for hooks again, and drop what was computed under others."""
        if (hooks := find_hooks(self._modules)) != self.hooks:
            self.hooks, self._agreements, self._chosen, self._references = hooks, {}, {}, {}
            if vars(self).pop("_packed", None):  # its patches would hide a new `forward`
                self._lanes.finish()  # a batch in flight may still be reading its cache

    def forget(self) -> None:
        """Drop the cached prefixes."""
        if packed := vars(self).get("_packed"):
            packed.forget()

    def changes_rotations(self, length: int) -> bool:
        """Whether a sequence's rotations depend on the longest one of its pass, or of the last."""
        return self._stable is not None and length >= self._stable

    def choose(self, length: int, *, decodes: bool = False) -> Route:
        """The route of a sequence. One that `decodes` freely is padded on the left, if at all."""
        if (length, decodes) not in self._chosen:
            self._chosen[length, decodes] = self._find_fastest(length, decodes)
        return self._chosen[length, decodes]

    def _find_fastest(self, length: int, decodes: bool) -> Route:
        routes = [Route.PACKED, Route.PADDED, Route.STEPWISE]
        if self.changes_rotations(length) or (decodes and self.hooks):
            routes = [Route.STEPWISE]
        elif decodes or not self._fast_path:
            routes.remove(Route.PACKED)
        return next((route for route in routes if self._agrees(route, length)), Route.ALONE)

    def run(
        self, route: Route, batch: Sequence[tuple[Problem, Ids]], *, differentiable: bool = False
    ) -> Pass:
        """Run one pass. The requests must have the same `make_pass_key`."""
        if route is Route.PACKED:
            assert self._packed is not None
            return self._packed.run(batch, differentiable=differentiable)

        def forward() -> Pass:
            if route is Route.ALONE:
                ((problem, prompts),) = batch
                return unbatched_pass(self._model, problem, prompts)
            return (padded_pass if route is Route.PADDED else stepwise_pass)(self._model, batch)

        return with_gradient(self._model, forward) if differentiable else forward()

    @cached_property
    def _packed(self) -> PackedModel | None:
        packed = make_packed_model(self._model, self._lanes)
        self._lanes.finish()
        return packed

    def _agrees(self, route: Route, length: int) -> bool:
        if not self.hooks:
            return route is not Route.PACKED or self._packed is not None
        # A hook may act only from some position on, so the trial is as long as the request.
        positions = getattr(self._model.config.get_text_config(), "max_position_embeddings", None)
        trial_length = max(_SHORTEST_TRIAL, 1 << (length - 1).bit_length())
        trial_length = min(trial_length, positions or trial_length)
        if self._stable and not self.changes_rotations(length):
            trial_length = min(trial_length, self._stable - 1)
        if (route, trial_length) not in self._agreements:
            try:
                agrees = self._try(route, trial_length)
            except Exception as error:  # a hook that cannot take this shape of input
                if is_out_of_memory(error):
                    raise
                agrees = False
            self._agreements[route, trial_length] = agrees
        return self._agreements[route, trial_length]

    @torch.no_grad()
    def _try(self, route: Route, length: int) -> bool:
        """Whether made-up requests get the logits by this route that they get alone."""
        if route is Route.PACKED and self._packed is None:
            return False
        batch = _trial_batch(length, len(self._model.get_input_embeddings().weight))
        if length not in self._references:
            alone = [self.run(Route.ALONE, [request]).logits for request in batch]
            self._references[length] = torch.cat(alone)
        passes = [[request] for request in batch] if route is Route.STEPWISE else [batch]
        logits = torch.cat([self.run(route, requests).logits for requests in passes]).float()
        self._lanes.finish()
        return _are_alike(logits, self._references[length], self._model.dtype)


def make_pass_key(route: Route, problem: Problem, k: int, index: int) -> Hashable:
    """Requests of a route can share a pass where this is the same. `index` is the place in a batch."""
    if route is Route.STEPWISE:
        return len(problem.before) + k + len(problem.after)
    return index if route is Route.ALONE else None


def _trial_batch(length: int, tokens: int) -> list[tuple[Problem, Ids]]:
    """A made-up batch, with rows of unlike length, a prefix, and a target that is fed back."""
    rng, alphabet = np.random.default_rng(0), Alphabet(np.arange(min(tokens, 256)))
    batch = []
    for sizes in ((3, max(1, length - 6), 2), (0, 3, 2)):
        before, after, target = (tuple(rng.choice(alphabet.ids, size).tolist()) for size in sizes)
        batch.append((Problem(before, after, target, alphabet), rng.choice(alphabet.ids, (2, 2))))
    return batch


def _are_alike(logits: Tensor, reference: Tensor, dtype: torch.dtype) -> bool:
    finite = reference.isfinite()  # a hook may rule tokens out
    if logits.shape != reference.shape or not torch.equal(logits.isfinite(), finite):
        return False
    gaps, sizes = (part.where(finite, 0).abs() for part in (logits - reference, reference))
    most = RELATIVE_ROUNDING[str(dtype).removeprefix("torch.")] * sizes.amax(1)
    shares = gaps / most[:, None]
    return bool(shares.mean() <= USUAL_ROUNDING and shares.max() <= 1)
