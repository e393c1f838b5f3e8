"""What the model expects at each place of a prompt, given all that stands before it."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from sweeper.core.engine import LazyResults, Surprisals
from sweeper.core.problem import Ids, Problem
from sweeper.engines.devices import download, upload
from sweeper.engines.routes import Route, Router


@torch.no_grad()
def predict_bits(
    router: Router, route: Route, batch: Sequence[tuple[Problem, Ids]]
) -> tuple[Tensor, list[int]]:
    """Every token's surprisal, as [all places of all prompts, vocabulary], and each request's cost."""
    # As the target of a problem, a prompt gets a row of logits for each of its tokens.
    requests = [
        (
            Problem(problem.context[:-1], (), tuple(prompt), problem.alphabet),
            np.array([problem.context[-1:]]),
        )
        for problem, prompts in batch
        for prompt in prompts.tolist()
    ]
    together = route in (Route.PACKED, Route.PADDED)
    passes = [
        router.run(route, part) for part in ([requests] if together else [[r] for r in requests])
    ]
    costs = iter([cost for model_pass in passes for cost in model_pass.model_tokens])
    bits = torch.cat([model_pass.logits for model_pass in passes]).float().log_softmax(
        1
    ) / -math.log(2)
    return bits, [sum(next(costs) for _ in prompts) for _, prompts in batch]


def measure_surprisals(
    router: Router, route: Route, batch: Sequence[tuple[Problem, Ids]]
) -> Sequence[Surprisals]:
    bits, costs = predict_bits(router, route, batch)
    tokens = np.concatenate([prompts.ravel() for _, prompts in batch])
    wait = download(bits.gather(1, upload(tokens[:, None], bits.device))[:, 0])

    def answers() -> Iterator[Surprisals]:
        parts = np.split(wait(), np.cumsum([prompts.size for _, prompts in batch])[:-1])
        for (_, prompts), part, cost in zip(batch, parts, costs, strict=True):
            yield Surprisals(part.reshape(prompts.shape).sum(1), cost)

    return LazyResults(answers)
