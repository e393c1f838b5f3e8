"""The engine against plain transformers, and against the machine's best matrix product."""

import argparse
import contextlib
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch

from actors import run_sweep
from benchmarks.common import GPT2, pairs_for, published_rows
from benchmarks.rates import matrix_rate, race
from sweeper.config.job import Job
from sweeper.core.engine import Engine
from sweeper.core.problem import Ids, Problem
from sweeper.model.hardware import GIB
from sweeper.model.pretrained import load_model
from sweeper.planning.resolved_job import ResolvedJob, resolve_job

K, STATE, PROMPTS, PREFIX = 4, 18, 8, 40


def random_batch(resolved: ResolvedJob, tokens: int, prefix: int = 0) -> list[tuple[Problem, Ids]]:
    """Random prompts share no beginnings, so the engine gets no help from that."""
    rng, ids = np.random.default_rng(), resolved.constraints.alphabet.ids
    batch = []
    for _ in range(max(1, tokens // (PROMPTS * (K + STATE)))):
        after, target = (tuple(rng.choice(ids, size).tolist()) for size in (STATE, 1))
        problem = Problem(
            tuple(ids[100 : 100 + prefix].tolist()), after, target, resolved.constraints.alphabet
        )
        batch.append((problem, rng.choice(ids, (PROMPTS, K))))
    return batch


def scoring(resolved: ResolvedJob, engine: Engine, model: Any, prefix: int) -> tuple[float, float]:
    """Candidates a second, for plain transformers and for the engine."""

    @torch.no_grad()
    def plainly() -> None:
        batch = random_batch(resolved, engine.batch_tokens, prefix)
        ids = [problem.sequences(row)[0] for problem, prompts in batch for row in prompts.tolist()]
        logits = model(
            torch.tensor(ids, device=model.device), logits_to_keep=1, use_cache=False
        ).logits
        logits.float().log_softmax(-1)[:, 0, 0].cpu()

    def ours() -> None:  # new prompts each time, or vLLM would answer from its cache
        list(engine.score(random_batch(resolved, engine.batch_tokens, prefix)))

    # Many rounds where the sweep is compared with them too: a shared machine's speed wanders.
    times = race({"plain": plainly, "ours": ours}, rounds=5 if prefix else 25)
    count = len(random_batch(resolved, engine.batch_tokens)) * PROMPTS
    return count / times["plain"], count / times["ours"]


def whole_sweep(job: Job, pairs: int, table: Path | None) -> tuple[float, list[int]]:
    """Model tokens a second with start-up included, and the largest replica's memory over time."""
    memory, done = [], threading.Event()

    def watch() -> None:
        while not done.wait(3):
            with contextlib.suppress(psutil.Error):
                family = psutil.Process().children(recursive=True)
                if sizes := [
                    p.memory_info().rss for p in family if "Replica.step" in " ".join(p.cmdline())
                ]:
                    memory.append(max(sizes))

    threading.Thread(target=watch, daemon=True).start()
    with tempfile.TemporaryDirectory() as out:
        source: dict[str, Any] = {"states": pairs}
        if table is not None:
            source = {"file": f"{out}/rows.parquet"}
            rows = pairs_for(job.model, published_rows(table, pairs, seed=0))
            rows["x0_ids", "y_ids"].write_parquet(source["file"])
        started = time.monotonic()
        keys = {**job.model_dump(exclude_unset=True), "pairs": source}
        status = run_sweep(keys, f"{out}/run").status()
        done.set()
        return status["model_tokens"] / (time.monotonic() - started), memory


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "table", type=Path, nargs="?", help="sweep rows of the authors' GPT-2 table"
    )
    parser.add_argument("--model", default=GPT2)
    parser.add_argument("--engine", default="torch", choices=["torch", "vllm"])
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--pairs", type=int, default=200, help="in the whole sweep; 0 for none")
    options = parser.parse_args()
    job = Job(model=options.model, engine=options.engine, dtype=options.dtype, bos=False)
    resolved, device = resolve_job(job), "cuda" if torch.cuda.is_available() else "cpu"
    # The sweep goes first, while this process holds no model.
    swept = whole_sweep(job, options.pairs, options.table) if options.pairs else None
    engine, description = resolved.make_loader(PREFIX + STATE + 1, 1)()
    model = load_model(resolved.facts.source, resolved.dtype).to(device)
    plain, ours = (rate * (K + STATE) for rate in scoring(resolved, engine, model, 0))
    best = matrix_rate(device, model.dtype)
    limit = best / (2 * resolved.facts.shape.layer_parameters)
    print(f"{options.model}, {description}; candidates of {K + STATE} tokens\n")
    print("| | model tokens a second | against plain | of the limit |\n| --- | --- | --- | --- |")
    rates = {"plain transformers, `logits_to_keep=1`": plain, "the engine, scoring": ours}
    if swept:
        rates[f"a whole sweep of {options.pairs} pairs"] = swept[0]
    for name, rate in (*rates.items(), (f"the limit: {best / 1e9:,.0f} GFLOP/s", limit)):
        print(f"| {name} | {rate:,.0f} | {rate / plain:.2f} | {rate / limit:.0%} |")
    slow, fast = scoring(resolved, engine, model, PREFIX)
    print(
        f"\nWith {PREFIX} fixed tokens in front, the engine scores {fast / slow:.1f} times as fast as plain"
    )
    print(f"transformers, and {fast / (ours / (K + STATE)):.2f} times as fast as with none.")
    if swept and len(swept[1]) >= 4:
        peaks = ", ".join(f"{quarter.max() / GIB:.2f}" for quarter in np.array_split(swept[1], 4))
        weights = resolved.footprint.weights / GIB
        print(
            f"A replica's peak GiB in each quarter of the sweep: {peaks}; the weights are {weights:.2f}."
        )
    engine.close()


if __name__ == "__main__":
    main()
