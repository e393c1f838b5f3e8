"""Scores through vLLM. It has no gradients, so all else goes to a torch copy of the model."""

import gc
import logging
import os
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch

from sweeper.core.engine import OutOfMemory, Replay, Scores, TopKGradients
from sweeper.core.problem import Floats, Ids, Problem, Tokens
from sweeper.engines.devices import is_out_of_memory
from sweeper.engines.tensor_parallel.engine import TensorParallelEngine
from sweeper.engines.torch_engine import (
    BATCH_TOKENS,
    LEAST_BATCH_TOKENS,
    TorchEngine,
)

log = logging.getLogger(__name__)

Copy = TorchEngine | TensorParallelEngine


def can_score(problem: Problem) -> bool:
    return problem.goal.is_plain and not (problem.others or problem.beside)


class VllmEngine:
    name = "vllm"
    prefix_weight = 0.0  # vLLM splits a call to fit its own memory
    batches_in_flight = 1  # it answers only when it has finished

    def __init__(self, load_copy: Callable[[], Copy], *, on_gpu: bool, **options: Any) -> None:
        """`options` go to `vllm.LLM`. The copy is loaded when it is first needed."""
        # In this process, the engine core ends with it, and its workers when their pipe closes.
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
        os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "spawn"
        os.environ["VLLM_NO_USAGE_STATS"] = "1"
        os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")  # a group never spans nodes
        os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
        os.environ.setdefault("VLLM_LOGGING_STREAM", "ext://sys.stderr")
        import vllm

        self._load_copy, self._options, self._vllm = load_copy, options, vllm
        kind = "cuda" if on_gpu else "cpu"
        self.batch_tokens, self.least_batch_tokens = BATCH_TOKENS[kind], LEAST_BATCH_TOKENS[kind]
        self._llm = self._start()
        self._block: int = self._llm.llm_engine.vllm_config.cache_config.block_size

    @cached_property
    def copy(self) -> Copy:
        return self._load_copy()

    @property
    def rounding(self) -> float:
        return self.copy.rounding

    @property
    def proves_misses(self) -> bool:
        return self.copy.proves_misses

    def score(self, batch: Sequence[tuple[Problem, Ids]]) -> Sequence[Scores]:
        """vLLM takes one target under greedy decoding, and the copy every other goal."""
        scorable = [item for item in batch if can_score(item[0])]
        rest = [item for item in batch if not can_score(item[0])]
        ours, theirs = (
            iter(self._score(scorable) if scorable else ()),
            iter(self.copy.score(rest) if rest else ()),
        )
        return [next(ours if can_score(problem) else theirs) for problem, _ in batch]

    def decode(self, batch: Sequence[tuple[Problem, Ids]]) -> Sequence[Scores]:
        return self.copy.decode(batch)

    def _score(self, batch: Sequence[tuple[Problem, Ids]]) -> Sequence[Scores]:
        inputs, settings = [], []
        for problem, prompts in batch:
            # Made to say the target, it lists that beside the two likeliest tokens before masking.
            sampling = self._vllm.SamplingParams(
                max_tokens=1,
                temperature=0,
                detokenize=False,
                allowed_token_ids=[problem.target[-1]],
                logprobs=2,
                prompt_logprobs=2 if len(problem.target) > 1 else None,  # slow, so only if needed
            )
            inputs += [{"prompt_token_ids": problem.sequences(row)[0]} for row in prompts.tolist()]
            settings += [sampling] * len(prompts)
        outputs = iter(self._generate(inputs, settings))
        answers = []
        for problem, prompts in batch:
            request_outputs = [next(outputs) for _ in prompts]
            table = np.array(
                [_judge(output, problem.target) for output in request_outputs], dtype=np.float32
            )
            leader = table[:, 0, 2].astype(np.int64)
            loss, margin = table[:, :, 0].mean(axis=1), table[:, :, 1].min(axis=1)
            broken = ~np.isfinite(loss) | np.isnan(margin)
            loss[broken], margin[broken] = np.inf, -np.inf
            # The cache serves whole blocks, and none where the target is fed back.
            blocks = len(problem.before) // self._block if len(problem.target) == 1 else 0
            cached = blocks * self._block
            cost = len(request_outputs) * (problem.length(prompts.shape[1]) - cached)
            matched = (table[:, :, 1] > 0).cumprod(axis=1).sum(axis=1).tolist()
            answers.append(Scores(loss, margin, leader, cost, cached, matched))
        return answers

    def swaps(self, batch: Sequence[tuple[Problem, Ids, int]]) -> Sequence[TopKGradients]:
        answers = list(self.copy.swaps(batch))
        self.copy.release_memory()  # vLLM shares the cards, and cannot use what torch holds back
        return answers

    def replay(self, batch: Sequence[tuple[Problem, Tokens]]) -> Sequence[Replay]:
        return self.copy.replay(batch)

    def replay_alone(self, batch: Sequence[tuple[Problem, Tokens]]) -> Sequence[Replay]:
        return self.copy.replay_alone(batch)

    def likeliest(self, batch: Sequence[tuple[Tokens, int]]) -> Sequence[tuple[Ids, Floats]]:
        return self.copy.likeliest(batch)

    def neighbours(self, problem: Problem, token: int, count: int) -> Ids:
        return self.copy.neighbours(problem, token, count)

    def stop_vllm(self) -> None:
        """The copy goes on."""
        if self._llm is not None:
            self._llm.llm_engine.engine_core.shutdown()
            self._llm = None
            gc.collect()
            torch.cuda.empty_cache()

    def close(self) -> None:
        self.stop_vllm()
        if "copy" in vars(self):
            self.copy.close()

    def _start(self) -> Any:
        options = self._options
        return self._vllm.LLM(
            **options,
            distributed_executor_backend="mp" if options["tensor_parallel_size"] > 1 else "uni",
            max_num_batched_tokens=max(self.batch_tokens, options["max_model_len"]),
            max_num_seqs=self.batch_tokens // 8,
            enable_prefix_caching=True,
            async_scheduling=False,  # a call is one step, and a failed one then leaves none behind
            enforce_eager=True,  # CUDA graphs speed up decoding, and nothing is decoded
            generation_config="vllm",  # a model's own sampling defaults must not touch the logits
            skip_tokenizer_init=True,
            disable_log_stats=True,
        )

    def _generate(self, inputs: list[Any], settings: list[Any]) -> Any:
        try:
            return self._llm.generate(inputs, settings, use_tqdm=False)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
        engine = self._llm.llm_engine
        if is_alone := self._options["tensor_parallel_size"] == 1:
            engine.abort_request(list(engine.output_processor.request_states), internal=True)
            torch.cuda.empty_cache()
        # Its cache now lists blocks that were never computed, and workers may be out of step.
        if not (is_alone and self._llm.reset_prefix_cache()):
            log.warning("vLLM ran out of memory, and is started again.")
            self.stop_vllm()
            self._llm = self._start()
        raise OutOfMemory


def _judge(output: Any, target: Tokens) -> list[tuple[float, float, int]]:
    """Loss, margin and top token for each of the target's tokens.

    Each position lists the target and the two likeliest tokens.
    """
    fed_back = output.prompt_logprobs[1 - len(target) :] if len(target) > 1 else []
    positions: list[Mapping[int, Any]] = [*fed_back, output.outputs[0].logprobs[0]]
    rows = []
    for seen, token in zip(positions, target, strict=True):
        target_log_prob = seen[token].logprob
        best, rival = max((entry.logprob, other) for other, entry in seen.items() if other != token)
        rows.append(
            (-target_log_prob, target_log_prob - best, token if target_log_prob > best else rival)
        )
    return rows
