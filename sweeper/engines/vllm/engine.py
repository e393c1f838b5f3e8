"""An engine in which vLLM scores large requests and decodes, and torch does the rest."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sweeper.core.engine import USUAL_ROUNDING, EngineFailed, LazyResults, Limit, Scores, Written
from sweeper.core.errors import InputError, first_line
from sweeper.core.problem import Alphabet, Ids, Problem
from sweeper.engines.devices import is_out_of_memory, upload
from sweeper.engines.free_decoding import count_steps, score_decoded
from sweeper.engines.passes import Pass
from sweeper.engines.ragged import find_starts
from sweeper.engines.routes import Route
from sweeper.engines.tensor_parallel.comm import ProcessGroup
from sweeper.engines.torch_engine import TorchEngine, guard_pass

BULK_PROMPTS = 64
"""vLLM scores a request of so many prompts or more. A scan asks for no fewer at a time."""
RULE = (
    f"vLLM decodes, and scores requests of {BULK_PROMPTS} prompts or more for targets of one token; "
    "torch takes gradients, replays and other scores"
)

_TRIAL_PROMPTS, _TRIAL_LEADERS = 4, 8
_ROUTES = (Route.PACKED, Route.PADDED)  # on the others, a pass may depend on its neighbours

Batch = Sequence[tuple[Problem, Ids]]
Scorer = Callable[[Route, Batch], Sequence[Scores]]
Step = Mapping[int, Any]
"""The tokens that vLLM lists at one step, each with its `logprob`."""


class VllmEngine(TorchEngine):
    """Which library answers a request depends on that request alone, and so does its charge."""

    name = "vllm"
    bulk_prompts = BULK_PROMPTS

    def __init__(self, llm: Any, model: Any, group: ProcessGroup) -> None:
        """`llm` is a `vllm.LLM`, and `model` the same weights in transformers."""
        # vLLM may have made a stream of its own the current one, and must be called on that.
        self._stream = torch.cuda.current_stream() if model.device.type == "cuda" else None
        super().__init__(model, group=group)
        self.llm = llm
        self._vocabulary_size: int = llm.model_config.get_vocab_size()
        self._check_agreement()

    @guard_pass
    @torch.no_grad()
    def score_bulk(self, batch: Batch) -> Sequence[Scores]:
        def answer(route: Route, requests: Batch) -> Sequence[Scores]:
            return _share_out(route, requests, _can_score, self._score_with_vllm, self._score)

        return self._in_passes(answer, self._route, batch)

    def close(self) -> None:
        self.llm.llm_engine.engine_core.shutdown()

    def _score_with_vllm(self, route: Route, batch: Batch) -> Sequence[Scores]:
        sequences, settings = [], []
        for problem, prompts in batch:
            watched = _list_watched(problem)
            # Kept from saying them, it also lists their best rival. The listed values have no bias.
            barred = dict.fromkeys(watched, -math.inf)
            sequences += [problem.sequences(prompt)[0] for prompt in prompts.tolist()]
            sampling = self._make_sampling(1, logprob_token_ids=watched, logit_bias=barred)
            settings += [sampling] * len(prompts)
        steps = [output.logprobs[0] for output in self._generate(sequences, settings)]
        costs = [
            len(prompts) * (problem.cost(prompts.shape[1]) - route.count_cached(problem))
            for problem, prompts in batch
        ]
        return self._judge(route, batch, Pass(self._rebuild_logits(steps), [], costs))

    def _rebuild_logits(self, steps: Sequence[Step]) -> Tensor:
        """[steps, vocabulary] The tokens that are not listed share what probability is left."""
        counts, device = np.array([[len(step)] for step in steps]), self.model.device
        is_listed = np.arange(counts.max()) < counts
        # A short row is filled up with its first entry.
        entries = (
            np.where(is_listed, np.arange(counts.max()), 0) + find_starts(counts[:, 0])[:, None]
        )
        tokens = np.array([token for step in steps for token in step])[entries]
        listed = np.array([entry.logprob for step in steps for entry in step.values()])[entries]
        left = 1 - np.exp(listed).sum(1, keepdims=True, where=is_listed)
        # The first is the best rival. Rounding must not lift the others above it.
        others = np.log(left.clip(min=1e-30) / (self._vocabulary_size - counts).clip(min=1))
        others = np.minimum(others, listed[:, :1] - 1e-3)
        logits = upload(others.astype(np.float32), device).repeat(1, self._vocabulary_size)
        return logits.scatter_(1, upload(tokens, device), upload(listed.astype(np.float32), device))

    def _decode(self, route: Route, batch: Batch) -> Sequence[Scores]:
        return _share_out(route, batch, _can_watch, self._decode_with_vllm, super()._decode)

    def _decode_with_vllm(self, route: Route, batch: Batch) -> Sequence[Scores]:
        """vLLM lists either the targets' tokens or the two likeliest, and a miss needs only one kind.

        So a prompt that looks like a hit is decoded again for the other. Like a replay that is
        repeated, it is charged once.
        """
        avoids = batch[0][0].goal.avoid
        tables = self._decode_tables(batch, lists_leaders=avoids)
        hits = [
            score_decoded(problem, table, 0).margin >= 0
            for (problem, _), table in zip(batch, tables, strict=True)
        ]
        again = [(p, prompts[is_hit]) for (p, prompts), is_hit in zip(batch, hits, strict=True)]
        seconds = self._decode_tables(again, lists_leaders=not avoids)
        for table, is_hit, second in zip(tables, hits, seconds, strict=True):
            with_leads, with_targets = (table[is_hit], second)[:: 1 if avoids else -1]
            # Where rounding made the two part ways, there was a tie.
            agree = (with_leads[:, :, 0] == with_targets[:, :, 0]).cumprod(1)
            with_targets[:, :, 1] = with_leads[:, :, 1] * agree
            table[is_hit] = with_targets
        return [
            score_decoded(problem, table, len(prompts) * problem.length(prompts.shape[1]))
            for (problem, prompts), table in zip(batch, tables, strict=True)
        ]

    def _decode_tables(self, batch: Batch, *, lists_leaders: bool) -> list[NDArray[np.float32]]:
        """For each request, what `score_decoded` takes. What vLLM has not listed is a guess."""
        sequences, settings, steps = [], [], count_steps(batch[0][0])
        for problem, prompts in batch:
            listing = (
                {"logprobs": 2} if lists_leaders else {"logprob_token_ids": _list_watched(problem)}
            )
            sequences += [[*problem.before, *prompt, *problem.after] for prompt in prompts.tolist()]
            settings += [self._make_sampling(steps, **listing)] * len(prompts)
        outputs, tables = iter(self._generate(sequences, settings)), []
        for problem, prompts in batch:
            edges = problem.tree.edge_tokens.tolist()
            rows = [
                _summarise_step(said, step, edges, lists_leaders)
                for output in (next(outputs) for _ in prompts)
                for said, step in zip(output.token_ids, output.logprobs, strict=True)
            ]
            tables.append(np.array(rows, np.float32).reshape(len(prompts), steps, 2 + len(edges)))
        return tables

    def _write(
        self, route: Route, batch: Sequence[tuple[Problem, Ids, Limit]]
    ) -> Sequence[Written]:
        """vLLM stops at an end of one token. It passes a longer one, which costs only time."""
        if route not in _ROUTES:
            return super()._write(route, batch)
        limit = batch[0][2]
        stops = [end[0] for end in limit.ends if len(end) == 1]
        sequences = [
            [*problem.before, *prompt, *problem.after]
            for problem, prompts, _ in batch
            for prompt in prompts.tolist()
        ]
        settings = [self._make_sampling(limit.tokens, stop_token_ids=stops)] * len(sequences)
        each = (limit.cut(output.token_ids) for output in self._generate(sequences, settings))
        return [
            Written.charge(problem, prompts, [next(each) for _ in prompts])
            for problem, prompts, _ in batch
        ]

    def _make_sampling(self, steps: int, **listing: Any) -> Any:
        from vllm import SamplingParams

        return SamplingParams(
            max_tokens=steps, temperature=0, ignore_eos=True, detokenize=False, **listing
        )

    def _generate(self, sequences: Sequence[Sequence[int]], settings: Sequence[Any]) -> list[Any]:
        if not sequences:
            return []
        # vLLM has streams and communicators of its own, and two at once can deadlock.
        self._lanes.finish()
        self.group.meet(self.model.device)  # a rank that has failed cannot join vLLM's sums
        inputs = [{"prompt_token_ids": sequence} for sequence in sequences]
        try:
            with torch.cuda.stream(self._stream) if self._stream else nullcontext():
                outputs = self.llm.generate(inputs, settings, use_tqdm=False)
        except (RuntimeError, MemoryError) as error:
            if is_out_of_memory(error) and not self._drop_requests():
                raise EngineFailed(
                    f"vLLM ran out of memory; lower runtime.batch_tokens ({first_line(error)})"
                ) from None
            raise
        return [output.outputs[0] for output in outputs]

    def _drop_requests(self) -> bool:
        """Whether vLLM can go on after a step that failed. The ranks of a group are out of step."""
        engine = self.llm.llm_engine
        engine.abort_request(list(engine.output_processor.request_states), internal=True)
        # Its cache lists blocks that were never computed.
        return self.group.size == 1 and bool(self.llm.reset_prefix_cache())

    def _check_agreement(self) -> None:
        """Refuse a model that the two libraries run differently, since a scan would prove a false miss."""
        longest, rng = self.llm.model_config.max_model_len - 1, np.random.default_rng(0)
        if self._router.changes_rotations(longest + 1):
            raise InputError(
                "This model's rotations change within the job's longest input, and vLLM would then "
                "change them for short ones too. Use --engine torch."
            )
        alphabet, batch = Alphabet(np.arange(self._vocabulary_size)), []
        for length in {min(8, longest), longest}:
            prompts = rng.choice(alphabet.ids, (_TRIAL_PROMPTS, length))
            ranked = self.likeliest(
                [(tuple(prompt), _TRIAL_LEADERS) for prompt in prompts.tolist()]
            )
            for prompt, (leaders, _) in zip(prompts, ranked, strict=True):
                beside = tuple(leaders.tolist())
                batch.append((Problem((), (), beside[:1], alphabet, beside=beside), prompt[None]))
        by_vllm, by_torch = (
            np.array([scores.beside for scores in score(batch)])
            for score in (self.score_bulk, self.score)
        )
        gaps = np.abs(by_vllm - by_torch)
        if not (gaps.max() <= self.rounding and gaps.mean() <= USUAL_ROUNDING * self.rounding):
            raise InputError(
                f"vLLM and transformers differ on this model by up to {gaps.max():.2g} in a logit, "
                "which is more than rounding. Use --engine torch."
            )


def _share_out(
    route: Route,
    batch: Batch,
    suits: Callable[[Problem], bool],
    with_vllm: Scorer,
    with_torch: Scorer,
) -> Sequence[Scores]:
    """Answer the requests that suit vLLM with it, and the others with torch."""
    scorers = [with_vllm if route in _ROUTES and suits(p) else with_torch for p, _ in batch]
    answers = {}
    for scorer in dict.fromkeys(scorers):
        requests = [request for request, its in zip(batch, scorers, strict=True) if its is scorer]
        answers[scorer] = iter(scorer(route, requests))
    return LazyResults(lambda: [next(answers[scorer]) for scorer in scorers])


def _can_score(problem: Problem) -> bool:
    """Whether the few probabilities that vLLM lists for the next token settle the score."""
    return len(problem.tree.nodes) == 1 and problem.goal.temperature == 1 and _can_watch(problem)


def _can_watch(problem: Problem) -> bool:
    from vllm.sampling_params import MAX_LOGPROB_TOKEN_IDS

    return bool(len(_list_watched(problem)) <= MAX_LOGPROB_TOKEN_IDS)


def _list_watched(problem: Problem) -> list[int]:
    return sorted({*problem.tree.edge_tokens.tolist(), *problem.beside})


def _summarise_step(said: int, step: Step, edges: list[int], lists_leaders: bool) -> list[float]:
    """The token said, its lead, and how far each edge's token is behind it."""
    top = step[said].logprob
    lead = 1.0
    if lists_leaders:
        lead = top - max(entry.logprob for token, entry in step.items() if token != said)
    return [said, lead, *(step[token].logprob - top if token in step else -lead for token in edges)]
