"""Scores, gradients and replays on a transformers model."""

import gc
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack
from functools import cached_property, partial
from itertools import chain
from typing import Any, Concatenate, ParamSpec, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from sweeper.core.engine import (
    LazyResults,
    Limit,
    OutOfMemory,
    Replay,
    Scores,
    Surprisals,
    TopKGradients,
    Written,
    estimate_rounding,
)
from sweeper.core.errors import InputError
from sweeper.core.problem import Alphabet, Floats, Ids, Problem, Tokens
from sweeper.core.runner import join_scores, join_written
from sweeper.engines.activations import choose_layers, normalise, read_layer_inputs
from sweeper.engines.devices import Lanes, download, is_out_of_memory, upload
from sweeper.engines.embeddings import Embeddings
from sweeper.engines.families import find_family, has_experts
from sweeper.engines.free_decoding import count_steps, decode_freely, write_greedily
from sweeper.engines.losses import GoalLoss
from sweeper.engines.packed.layer_patches import make_product_patches
from sweeper.engines.packed.packing import pack
from sweeper.engines.passes import Pass
from sweeper.engines.patching import patch_attributes
from sweeper.engines.regression import Surrogate
from sweeper.engines.replays import rank_tokens, replay_alone, replay_freely, replay_in_batch
from sweeper.engines.routes import Route, Router, make_pass_key
from sweeper.engines.sdpa import without_broadcast_heads, without_cudnn
from sweeper.engines.surprisal import measure_surprisals, predict_bits
from sweeper.engines.tensor_parallel.comm import ProcessGroup

BATCH_TOKENS = {"cpu": 768, "cuda": 8192}
LEAST_BATCH_TOKENS = {"cpu": 0, "cuda": 1024}

P = ParamSpec("P")
T = TypeVar("T")
E = TypeVar("E", bound="TorchEngine")


def guard_pass(
    method: Callable[Concatenate[E, P], T],
) -> Callable[Concatenate[E, P], T]:
    """Make a method raise `OutOfMemory` on every rank if it runs out on any, and recover."""

    def guarded(engine: E, /, *args: P.args, **kwargs: P.kwargs) -> T:
        answers = []
        try:
            with without_broadcast_heads():
                answers.append(method(engine, *args, **kwargs))
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
        if not engine.group.end_call(out_of_memory=not answers):
            return answers[0]
        engine.recover()  # out here the traceback is gone, and with it the failed pass
        raise OutOfMemory

    return guarded


class TorchEngine:
    """An engine on a transformers model.

    All that is as large as the vocabulary stays on the device, and a batch ends in one transfer.
    """

    name = "torch"
    bulk_prompts: int | None = None

    def __init__(
        self,
        model: Any,
        *,
        fast_path: bool = True,
        group: ProcessGroup | None = None,
        prepares: bool = True,
    ) -> None:
        """`group` has the rest of a sharded model.

        Unless it `prepares`, what only a search needs is made when one first asks.
        """
        if not model.can_generate():
            raise InputError(
                f"{type(model).__name__} has no `generate`, in which a witness must hold. "
                "Have its class inherit from transformers.GenerationMixin."
            )
        self.model, self.group = model.eval().requires_grad_(False), group or ProcessGroup()
        kind = "cpu" if model.device.type == "cpu" else "cuda"
        self.batch_tokens, self.least_batch_tokens = BATCH_TOKENS[kind], LEAST_BATCH_TOKENS[kind]
        self._lanes = Lanes(model)
        self.batches_in_flight = self._lanes.batches_in_flight
        self._router = Router(model, self._lanes, fast_path)
        self._has_experts, self._is_known = has_experts(model), find_family(model) is not None
        # The model's own `dtype` and `device` search for this each time.
        self._weight = next(weight for weight in model.parameters() if weight.is_floating_point())
        self.parameters = self.group.size * sum(weight.numel() for weight in model.parameters())
        self._surrogate = Surrogate(self._weight.device)
        if prepares:
            _ = self._embeddings, self.uses_fast_path, self.rounding

    @cached_property
    def _embeddings(self) -> Embeddings:
        embeddings = Embeddings(self.model.get_input_embeddings(), self.group)
        self._lanes.finish()
        return embeddings

    @property
    def uses_fast_path(self) -> bool:
        """Whether short sequences take the packed path."""
        return self._router.choose(1) is Route.PACKED

    @property
    def prefix_weight(self) -> float:
        return 0.125 if self.uses_fast_path else 1.0  # each candidate still copies the keys

    @property
    def rounding(self) -> float:
        # A hook may not take the made-up input, and under one no proof rests on this.
        return estimate_rounding(self._precision, 0 if self._router.hooks else self._largest_logit)

    @property
    def proves_misses(self) -> bool:
        # A hook may act on inputs unlike those tried, and rounding may choose another expert.
        return not (self._router.hooks or self._has_experts)

    @guard_pass
    @without_cudnn()
    @torch.no_grad()
    def score(self, batch: Sequence[tuple[Problem, Ids]]) -> Sequence[Scores]:
        return self._in_passes(self._score, self._route, batch)

    def score_bulk(self, batch: Sequence[tuple[Problem, Ids]]) -> Sequence[Scores]:
        return self.score(batch)

    @guard_pass
    @without_cudnn()
    @torch.no_grad()
    def decode(self, batch: Sequence[tuple[Problem, Ids]]) -> Sequence[Scores]:
        return self._in_passes(self._decode, self._route, batch)

    @guard_pass
    @without_cudnn()
    @torch.no_grad()
    def write(self, batch: Sequence[tuple[Problem, Ids, Limit]]) -> Sequence[Written]:
        return self._in_passes(self._write, self._route, batch)

    @guard_pass
    @torch.no_grad()
    def write_alone(self, batch: Sequence[tuple[Problem, Ids, Limit]]) -> Sequence[Written]:
        return self._in_passes(self._write, lambda *_: Route.ALONE, batch)

    @guard_pass
    @without_cudnn()
    def surprisals(self, batch: Sequence[tuple[Problem, Ids]]) -> Sequence[Surprisals]:
        return self._in_passes(partial(measure_surprisals, self._router), self._route, batch)

    @guard_pass
    @without_cudnn()
    def swaps(self, batch: Sequence[tuple[Problem, Ids, int]]) -> Sequence[TopKGradients]:
        return self._in_passes(self._swaps, self._route, batch)

    @guard_pass
    @without_cudnn()
    def token_gradients(self, batch: Sequence[tuple[Problem, Ids]]) -> Floats:
        """d loss / d one-hot input, as [all prompt positions, vocabulary]."""

        def by_prompt(route: Route, requests: Sequence[tuple[Problem, Ids]]) -> list[Floats]:
            ends = np.cumsum([len(prompt) for _, prompt in requests])
            return np.split(download(self._gradients(route, requests)[0])(), ends[:-1])

        return np.concatenate(list(self._in_passes(by_prompt, self._route, batch)))

    @guard_pass
    @torch.no_grad()
    def replay(self, batch: Sequence[tuple[Problem, Tokens]]) -> Sequence[Replay]:
        return self._in_passes(self._replay, self._replay_route, batch, share=True)

    @guard_pass
    @torch.no_grad()
    def replay_alone(self, batch: Sequence[tuple[Problem, Tokens]]) -> Sequence[Replay]:
        return self._in_passes(self._replay, lambda *_: Route.ALONE, batch, share=True)

    @guard_pass
    @torch.no_grad()
    def likeliest(self, batch: Sequence[tuple[Tokens, int]]) -> Sequence[tuple[Ids, Floats]]:
        """Rank the next token. Always alone: far down, the least rounding changes the order."""
        self._router.notice_hooks()
        answers = []
        for sequence, count in batch:
            tokens, logits = rank_tokens(self.model, sequence, bool(self._router.hooks))
            answers.append((tokens[:count], logits[:count]))
        return answers

    @guard_pass
    @torch.no_grad()
    def neighbours(self, batch: Sequence[tuple[Problem, int, int]]) -> Sequence[Ids]:
        """Find similar tokens, outside the lanes so as not to wait for the batches in them."""
        return self._embeddings.find_neighbours(batch)

    @guard_pass
    @without_cudnn()
    @torch.no_grad()
    def activations(self, batch: Sequence[tuple[Ids]]) -> Sequence[Floats]:
        self._router.notice_hooks()
        with self._lanes.next():
            wait = download(self._activations(np.concatenate([ids for (ids,) in batch])))
        return LazyResults(lambda: np.split(wait(), np.cumsum([len(ids) for (ids,) in batch])[:-1]))

    @guard_pass
    @torch.no_grad()
    def shortlist(self, batch: Sequence[tuple[Problem, Ids, Floats, int]]) -> Sequence[list[Ids]]:
        """Like `neighbours`, it runs outside the lanes."""
        return self._surrogate.shortlist(batch)

    def weight_bytes(self) -> int:
        return sum(weight.nbytes for weight in self.model.parameters())

    def recover(self) -> None:
        """Free all caches. That also keeps a group in step: a failed call may leave theirs unlike."""
        self._lanes.finish()
        self._embeddings.forget_neighbours()
        self._surrogate.forget()
        self._router.forget()
        gc.collect()
        torch.cuda.empty_cache()

    def close(self) -> None:
        pass

    @property
    def _precision(self) -> str:
        """The dtype as which the model rounds: torch can be told to multiply float32 more coarsely."""
        backends: Any = torch.backends
        if self._weight.dtype == torch.float32:
            products = (backends.mkldnn if self._weight.is_cpu else backends.cuda).matmul
            return {"tf32": "float16", "bf16": "bfloat16"}.get(products.fp32_precision, "float32")
        return str(self._weight.dtype).removeprefix("torch.")

    @cached_property
    @torch.no_grad()
    def _largest_logit(self) -> float:
        ids = np.arange(1, 9)[None] % self.model.config.get_text_config().vocab_size
        logits = self.model(input_ids=upload(ids, self.model.device), use_cache=False).logits
        return float(logits.nan_to_num(0.0, 0.0, 0.0).abs().max())

    def _route(self, problem: Problem, k: int) -> Route:
        return self._router.choose(problem.length(k), decodes=problem.goal.free_tokens > 0)

    def _replay_route(self, problem: Problem, k: int) -> Route:
        """Replays share a pass only where that is known to move a margin by float32's rounding."""
        can_share = (
            self._precision == "float32"
            and self.proves_misses
            and self._is_known
            and not problem.goal.within
            and not self._router.changes_rotations(problem.length(k))
        )
        return Route.PADDED if can_share else Route.ALONE

    def _in_passes(
        self,
        answer: Callable[[Route, Sequence[Any]], Sequence[T]],
        choose_route: Callable[[Problem, int], Route],
        batch: Sequence[Any],
        *,
        share: bool = False,
    ) -> Sequence[T]:
        """Keeps apart the requests that cannot share a pass. Most batches have none.

        With `share`, those of one route are answered together, since `answer` keeps them apart.
        """
        self._router.notice_hooks()
        passes: dict[tuple[Route, Hashable], list[int]] = defaultdict(list)
        for index, (problem, prompts, *top) in enumerate(batch):
            k = prompts.shape[-1] if isinstance(prompts, np.ndarray) else len(prompts)
            route, steps = choose_route(problem, k), problem.goal.within and count_steps(problem)
            # The order of swaps that tie depends on how many are asked for.
            key = share or make_pass_key(route, problem, k, index)
            alike = (problem.goal, problem.max_surprisal, steps, *top, key)
            passes[route, alike].append(index)
        answers = []
        for (route, _), members in passes.items():
            with self._lanes.next():
                answers.append(answer(route, [batch[index] for index in members]))
        if len(answers) == 1:
            return answers[0]
        back = np.argsort(np.concatenate(list(passes.values())))
        return LazyResults(lambda: map(list(chain(*answers)).__getitem__, back))

    def _score(self, route: Route, batch: Sequence[tuple[Problem, Ids]]) -> Sequence[Scores]:
        return self._judge(route, batch, self._router.run(route, batch))

    def _judge(
        self, route: Route, batch: Sequence[tuple[Problem, Ids]], model_pass: Pass
    ) -> Sequence[Scores]:
        losses = GoalLoss(
            model_pass.logits, [(problem, len(prompts)) for problem, prompts in batch]
        )
        table, costs = (
            download(torch.cat([losses.table(), losses.beside()])),
            model_pass.model_tokens,
        )

        def answers() -> Iterator[Scores]:
            columns, end = table(), 0
            loss, margin, leaders = columns[0], columns[1], columns[2].astype(np.int64)
            matched = columns[3].astype(np.int64).tolist()
            for (problem, prompts), cost in zip(batch, costs, strict=True):
                rows, beside = slice(end, end := end + len(prompts)), None
                if count := len(problem.beside):
                    beside = columns[5:, rows].T.reshape(len(prompts), 2, -1)[:, :, :count]
                steering = loss[rows], margin[rows], leaders[rows]
                cached = route.count_cached(problem)
                yield Scores(*steering, cost, cached, matched[rows], beside=beside)

        return LazyResults(answers)

    def _decode(self, route: Route, batch: Sequence[tuple[Problem, Ids]]) -> Sequence[Scores]:
        if route is not Route.ALONE:
            with patch_attributes(make_product_patches(self.model)):
                return LazyResults(decode_freely(self.model, batch))
        ((problem, prompts),) = batch
        each = [next(decode_freely(self.model, [(problem, prompt[None])])()) for prompt in prompts]
        return [join_scores(each)]

    def _write(
        self, route: Route, batch: Sequence[tuple[Problem, Ids, Limit]]
    ) -> Sequence[Written]:
        if route is not Route.ALONE:
            requests = [(problem, prompts) for problem, prompts, _ in batch]
            with patch_attributes(make_product_patches(self.model)):
                return list(write_greedily(self.model, requests, batch[0][2]))
        ((problem, prompts, limit),) = batch
        each = (write_greedily(self.model, [(problem, prompt[None])], limit) for prompt in prompts)
        return [join_written(list(chain(*each)))]

    def _swaps(
        self, route: Route, batch: Sequence[tuple[Problem, Ids, int]]
    ) -> Sequence[TopKGradients]:
        problems, top = [problem for problem, prompt, _ in batch for _ in prompt], batch[0][2]
        gradient, model_pass = self._gradients(
            route, [(problem, prompt) for problem, prompt, _ in batch]
        )
        costs, bits = [2 * cost for cost in model_pass.model_tokens], None
        if problems[0].max_surprisal is not None:
            requests = [(problem, prompt[None]) for problem, prompt, _ in batch]
            bits, more = predict_bits(self._router, route, requests)
            costs = np.add(costs, more).tolist()
        ranked = download(self._embeddings.best_swaps(gradient, problems, top, bits))

        def answers() -> Iterator[TopKGradients]:
            parts = np.split(ranked(), np.cumsum([len(item[1]) for item in batch])[:-1], axis=1)
            for (problem, _, _), part, cost in zip(batch, parts, costs, strict=True):
                # A search keeps its answers, and a view would keep the whole batch's.
                tokens, near_target = part[:, :, : (part[0, 0] >= 0).sum()].copy()
                yield TopKGradients(tokens, near_target, cost, route.count_cached(problem))

        return LazyResults(answers)

    def _activations(self, sequences: Ids) -> Tensor:
        layers, route = choose_layers(self.model), self._router.choose(sequences.shape[1])
        if route is Route.ALONE or not layers:  # a call of `generate` for each token is too slow
            embed = self.model.get_input_embeddings().forward
            return normalise(embed(upload(sequences, self._weight.device)))[:, :, None]
        batch = [(Problem((), (), (0,), Alphabet(np.arange(1))), sequences)]
        inputs = read_layer_inputs(layers, lambda: self._router.run(route, batch))
        rows = np.arange(sequences.size).reshape(sequences.shape)
        rows = pack(batch).prompt_rows[0] if route is Route.PACKED else rows
        return inputs[upload(rows, inputs.device)]

    def _replay(self, route: Route, batch: Sequence[tuple[Problem, Tokens]]) -> Sequence[Replay]:
        if route is not Route.ALONE:
            return LazyResults(replay_in_batch(self.model, batch))
        is_hooked = bool(self._router.hooks)
        if batch[0][0].goal.within:
            return [replay_freely(self.model, *request, is_hooked) for request in batch]
        return LazyResults(replay_alone(self.model, batch, is_hooked))

    def _gradients(self, route: Route, batch: Sequence[tuple[Problem, Ids]]) -> tuple[Tensor, Pass]:
        requests = [(problem, prompt[None]) for problem, prompt in batch]
        with torch.enable_grad(), ExitStack() as stack:
            if self._router.hooks:  # so that one may change in place what the backward pass needs
                stack.enter_context(
                    torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach)
                )
            model_pass = self._router.run(route, requests, differentiable=True)
            assert model_pass.gradient is not None
            losses = GoalLoss(model_pass.logits, [(problem, 1) for problem, _ in batch])
            gradient = model_pass.gradient(losses.loss().sum())
        # Unless it is packed, each branch of a tree has its own copy of the prompt.
        most = max(map(len, model_pass.prompt_rows))
        rows = [
            np.vstack([copies, np.full((most - len(copies), copies.shape[1]), -1)])
            for copies in model_pass.prompt_rows
        ]
        flat = nn.functional.pad(gradient.flatten(0, 1), (0, 0, 0, 1))
        return self._embeddings.by_token(
            flat[upload(np.hstack(rows), flat.device)].sum(0)
        ), model_pass
