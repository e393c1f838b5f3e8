"""How much of a replayed margin is left when the same input is run in another shape of batch."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from benchmarks.common import pairs_for, published_rows, table_parser
from sweeper.config.job import Job
from sweeper.core.problem import Problem
from sweeper.engines.torch_engine import TorchEngine
from sweeper.model.pretrained import load_model
from sweeper.planning.resolved_job import resolve_job

_BATCH = 16


def _generated(model: Any, states: list[list[int]]) -> Tensor:
    width = max(map(len, states))
    ids = torch.tensor([[0] * (width - len(state)) + state for state in states])
    mask = torch.arange(width) >= torch.tensor([[width - len(state)] for state in states])
    options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    inputs = {"input_ids": ids.to(model.device), "attention_mask": mask.long().to(model.device)}
    logits: Tensor = model.generate(**inputs, max_new_tokens=1, pad_token_id=0, **options).logits[0]
    return logits


def _alone(model: Any, states: list[list[int]]) -> Tensor:
    return torch.cat([_generated(model, [state]) for state in states])


def _from_a_cache(model: Any, states: list[list[int]]) -> Tensor:
    """As `generate` computes each token of a target but the first."""
    inputs = (torch.tensor([state], device=model.device) for state in states)
    steps = (model(x[:, -1:], past_key_values=model(x[:, :-1]).past_key_values) for x in inputs)
    return torch.cat([step.logits[:, -1] for step in steps])


SHAPES: dict[str, Callable[[Any, list[list[int]]], Tensor]] = {
    "alone": _alone,
    f"in a padded batch of {_BATCH}": _generated,
    "from a cache": _from_a_cache,
}


@torch.no_grad()
def main() -> None:
    options = table_parser(__doc__, rows=400).parse_args()
    resolved = resolve_job(Job(model=options.model, dtype=options.dtype, bos=False))
    model = load_model(resolved.facts.source, resolved.dtype)
    engine = TorchEngine(model.to("cuda" if torch.cuda.is_available() else "cpu"))
    rows = pairs_for(options.model, published_rows(options.table, options.rows, options.seed))
    replayed: list[float] = []
    left: dict[str, list[float]] = {name: [] for name in SHAPES}
    for chunk in rows.iter_slices(_BATCH):
        states = chunk["x0_ids"].to_list()
        winners = [int(top[0]) for top, _ in engine.likeliest([(state, 1) for state in states])]
        pairs = zip(states, winners, strict=True)
        problems = [Problem((), tuple(x0), (y,), resolved.constraints.alphabet) for x0, y in pairs]
        replayed += [
            replay.margin for replay in engine.replay([(problem, ()) for problem in problems])
        ]
        for name, run in SHAPES.items():
            for logits, winner in zip(run(model, states).float().cpu(), winners, strict=True):
                rivals = logits.index_fill(0, torch.tensor(winner), -torch.inf)
                left[name].append(float(logits[winner] - rivals.max()))
    margins = np.array(replayed)
    print(
        f"{options.model} in {resolved.dtype}: {(margins > 0).sum()} inputs with a margin above 0"
    )
    print(
        "| run again | loses: median | 99th percentile | most | wins lost | their widest margin |"
    )
    print("|" + " --- |" * 6)
    for name, changes in left.items():
        losses = np.percentile((margins - changes)[margins > 0], [50, 99, 100])
        lost = margins[(margins > 0) & (np.array(changes) <= 0)]
        cells = [*(f"{loss:.3g}" for loss in losses), len(lost), f"{lost.max(initial=0):.3g}"]
        print(f"| {name} | {' | '.join(map(str, cells))} |")


if __name__ == "__main__":
    main()
