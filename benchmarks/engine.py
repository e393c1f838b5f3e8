"""Measures the engine against plain transformers: its speed, and how it rounds."""

import time
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM

from actors import run_sweep
from benchmarks.common import (
    CommandLine,
    add_table_options,
    encode_pairs,
    open_work_folder,
    print_header,
    print_row,
    sample_published,
)
from benchmarks.rates import matrix_rate, race
from sweeper.config.job_file import load_job
from sweeper.core.engine import Engine
from sweeper.core.problem import Alphabet, Ids, Problem
from sweeper.engines.families import FAMILIES
from sweeper.engines.torch_engine import TorchEngine
from sweeper.model.pretrained import load_model
from sweeper.planning.resolved_job import resolve_job

_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
_CANDIDATES = 8  # for each state
_PROMPT_TOKENS, _STATE_TOKENS, _PREFIX_TOKENS = 4, 18, 40
_CANDIDATE_TOKENS = _PROMPT_TOKENS + _STATE_TOKENS
_PADDED_BATCH = 16

_FAMILY_SIZES = {"hidden_size": 384, "num_attention_heads": 6, "vocab_size": 8192}
_SIZES_WHERE_KNOWN = {
    "num_key_value_heads": 2,
    "head_dim": 64,
    "intermediate_size": 1024,
    **dict.fromkeys(("num_experts", "num_local_experts"), 8),
    "num_experts_per_tok": 2,
    **dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size"), 512),
    "vocab_size_per_layer_input": _FAMILY_SIZES["vocab_size"],
}


def measure_speed(*, table: Path, rows: int, seed: int, model: str) -> None:
    """Compare scoring and a whole sweep with plain transformers, and the best matrix product."""
    job = {"model": model, "engine": "torch", "bos": False, "budget": 40_000, "audit": 0}
    resolved, sweep_rates = resolve_job(load_job(job)), {}
    if rows:  # first, while this process holds no model
        pairs = encode_pairs(model, sample_published(table, rows, seed))
        sweep_rates[f"a whole sweep of {pairs.height} pairs"] = _time_sweep(job, pairs)
    ours, description = resolved.make_loader(_PREFIX_TOKENS + _STATE_TOKENS + 1, 1)()
    plain = load_model(resolved.facts.source, resolved.dtype).to(_DEVICE)
    alphabet = resolved.constraints.alphabet
    with closing(ours):
        # Many rounds where the sweep is compared with them too: a shared machine's speed wanders.
        plain_rate, our_rate = _time_scoring(plain, ours, alphabet, prefix_tokens=0, rounds=25)
        best = matrix_rate(_DEVICE, plain.dtype)
        plain_prefixed, our_prefixed = _time_scoring(plain, ours, alphabet, _PREFIX_TOKENS, 5)
    limit = best / (2 * resolved.facts.shape.layer_parameters)
    rates = {"plain transformers, `logits_to_keep=1`": plain_rate, "the engine": our_rate}
    rates |= sweep_rates | {f"the limit: {best / 1e9:,.0f} GFLOP/s": limit}
    print(f"{model}, {description}; candidates of {_CANDIDATE_TOKENS} tokens\n")
    print_header("", "tokens a second", "of the limit")
    for name, rate in rates.items():
        print_row(name, f"{rate:,.0f}", f"{rate / limit:.0%}")
    print(
        f"\nWith {_PREFIX_TOKENS} fixed tokens before the prompt, the engine is "
        f"{our_prefixed / plain_prefixed:.1f} times as fast as plain transformers."
    )


def _time_sweep(job: dict[str, Any], pairs: pl.DataFrame) -> float:
    """Return the model tokens a second of a sweep on Ray, with its start-up."""
    with open_work_folder() as folder:
        pairs.write_parquet(file := folder / "pairs.parquet")
        started = time.monotonic()
        tokens = run_sweep(job | {"pairs": file}, folder / "run").status()["model_tokens"] or 0
        return tokens / (time.monotonic() - started)


def _time_scoring(
    model: Any, engine: Engine, alphabet: Alphabet, prefix_tokens: int, rounds: int
) -> tuple[float, float]:
    """Return the candidates' tokens a second, for plain transformers and for the engine."""
    rng, prefix = np.random.default_rng(), tuple(alphabet.ids[100 : 100 + prefix_tokens].tolist())
    states = max(1, engine.batch_tokens // (_CANDIDATES * _CANDIDATE_TOKENS))

    def draw_batch() -> list[tuple[Problem, Ids]]:
        return [
            _draw_request(rng, alphabet, prefix, _STATE_TOKENS, _PROMPT_TOKENS)
            for _ in range(states)
        ]

    @torch.no_grad()
    def score_plainly() -> None:
        batch = draw_batch()
        ids = [problem.sequences(row)[0] for problem, prompts in batch for row in prompts.tolist()]
        output = model(torch.tensor(ids, device=model.device), logits_to_keep=1, use_cache=False)
        output.logits.float().log_softmax(-1)[:, 0, 0].cpu()

    times = race({"plain": score_plainly, "ours": lambda: list(engine.score(draw_batch()))}, rounds)
    tokens = states * _CANDIDATES * _CANDIDATE_TOKENS
    return tokens / times["plain"], tokens / times["ours"]


def _draw_request(
    rng: np.random.Generator, alphabet: Alphabet, prefix: tuple[int, ...], state_tokens: int, k: int
) -> tuple[Problem, Ids]:
    """Draw a pair and its candidates. They share no beginnings, which would help the engine."""
    state, target = (tuple(rng.choice(alphabet.ids, size).tolist()) for size in (state_tokens, 1))
    return Problem(prefix, state, target, alphabet), rng.choice(alphabet.ids, (_CANDIDATES, k))


def compare_families(*, families: Sequence[str], layers: int) -> None:
    """Time the packed path against the padded one for each family, on random weights."""
    rng, alphabet = np.random.default_rng(0), Alphabet(np.arange(_FAMILY_SIZES["vocab_size"]))
    # One state of each of the paper's lengths.
    batch = [_draw_request(rng, alphabet, (), length, k=3) for length in (8, 10, 16, 22, 32)]
    print_header("family", "times as fast as the padded path")
    for family in families:
        print_row(family, f"{_time_packing(_build_model(family, layers), batch):.2f}")


def _build_model(family: str, layers: int) -> Any:
    """Build a model with the family's kinds of layer and options, at one size for all."""
    defaults = AutoConfig.for_model(family).to_dict()
    sizes = {key: size for key, size in _SIZES_WHERE_KNOWN.items() if defaults.get(key) is not None}
    sizes |= _FAMILY_SIZES | dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 0)
    config = AutoConfig.for_model(family, **sizes, num_hidden_layers=layers)
    return AutoModelForCausalLM.from_config(config, dtype=torch.float32)


def _time_packing(model: Any, batch: Sequence[tuple[Problem, Ids]]) -> float:
    """Return how many times as fast the packed path is, or NaN if the model cannot take it."""
    packed, padded = TorchEngine(model), TorchEngine(model, fast_path=False)
    if not packed.uses_fast_path:
        return float("nan")
    times = race({"packed": lambda: packed.score(batch), "padded": lambda: padded.score(batch)})
    return times["padded"] / times["packed"]


@torch.no_grad()
def measure_rounding(*, table: Path, rows: int, seed: int, model: str, dtype: str) -> None:
    """Measure how much of a replayed margin is lost when the input is run in another way."""
    resolved = resolve_job(load_job({"model": model, "dtype": dtype, "bos": False}))
    plain, alphabet = (
        load_model(resolved.facts.source, resolved.dtype),
        resolved.constraints.alphabet,
    )
    engine = TorchEngine(plain.to(_DEVICE))
    pairs = encode_pairs(model, sample_published(table, rows, seed))
    replayed: list[float] = []
    rerun: dict[str, list[float]] = {name: [] for name in RERUNS}
    for chunk in pairs.iter_slices(_PADDED_BATCH):
        states = chunk["x0_ids"].to_list()
        winners = [int(top[0]) for top, _ in engine.likeliest([(state, 1) for state in states])]
        unprompted = [
            (Problem((), tuple(state), (winner,), alphabet), ())
            for state, winner in zip(states, winners, strict=True)
        ]
        replayed += [replay.margin for replay in engine.replay(unprompted)]
        for name, compute_logits in RERUNS.items():
            all_logits = compute_logits(plain, states).float().cpu()
            for logits, winner in zip(all_logits, winners, strict=True):
                others = logits.index_fill(0, torch.tensor(winner), -torch.inf)
                rerun[name].append(float(logits[winner] - others.max()))
    is_win = np.array(replayed) > 0
    before = np.array(replayed)[is_win]
    print_header(resolved.dtype, "wins", "most logits lost", "wins lost", "their widest margin")
    for name, margins in rerun.items():
        after = np.array(margins)[is_win]
        most_lost, lost_wins = (before - after).max(), before[after <= 0]
        widest = lost_wins.max(initial=0)
        print_row(name, len(before), f"{most_lost:.3g}", len(lost_wins), f"{widest:.3g}")


def _run_padded(model: Any, states: list[list[int]]) -> Tensor:
    width = max(map(len, states))
    ids = torch.tensor([[0] * (width - len(state)) + state for state in states])
    mask = torch.arange(width) >= torch.tensor([[width - len(state)] for state in states])
    options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    inputs = {"input_ids": ids.to(model.device), "attention_mask": mask.long().to(model.device)}
    logits: Tensor = model.generate(**inputs, max_new_tokens=1, pad_token_id=0, **options).logits[0]
    return logits


def _run_alone(model: Any, states: list[list[int]]) -> Tensor:
    return torch.cat([_run_padded(model, [state]) for state in states])


def _run_from_cache(model: Any, states: list[list[int]]) -> Tensor:
    """Compute the last position as `generate` computes each token of a target but the first."""
    inputs = (torch.tensor([state], device=model.device) for state in states)
    steps = (model(x[:, -1:], past_key_values=model(x[:, :-1]).past_key_values) for x in inputs)
    return torch.cat([step.logits[:, -1] for step in steps])


RERUNS: dict[str, Callable[[Any, list[list[int]]], Tensor]] = {
    "alone": _run_alone,
    f"in a padded batch of {_PADDED_BATCH}": _run_padded,
    "from a cache": _run_from_cache,
}
"""Ways to compute the logits that follow each state."""


def main() -> None:
    commands = CommandLine(__doc__)

    add_table_options(speed := commands.add("speed", measure_speed), rows=200)
    speed.epilog = "--rows 0 leaves out the sweep."

    families = commands.add("families", compare_families)
    distinct = [family for family in FAMILIES if "_vl_" not in family]  # those repeat Qwen's layers
    families.add_argument("--families", nargs="+", choices=distinct, default=distinct)
    families.add_argument("--layers", type=int, default=12)

    add_table_options(precision := commands.add("precision", measure_rounding), rows=128)
    precision.add_argument("--dtype", default="auto")

    commands.run()


if __name__ == "__main__":
    main()
