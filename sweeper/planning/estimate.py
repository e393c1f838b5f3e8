"""What a job will take, worked out without its weights."""

from typing import Any

import torch

from sweeper.engines.torch_engine import BATCH_TOKENS
from sweeper.model.cuda import local_card_bytes
from sweeper.model.hardware import (
    ASSUMED_CARD_GIB,
    GIB,
    LARGEST_NODE,
    choose_engine,
    vllm_is_installed,
)
from sweeper.planning.plan import Plan
from sweeper.search.bank import count_bank_tokens
from sweeper.search.fast_ladder import FastLadder
from sweeper.search.ladders import ListedLadder, uses_bank

GPU_FLOPS, CORE_FLOPS = 300e12, 50e9
# The share of pairs still open at each of the paper's rungs, in its GPT-2 ground-truth table.
_STILL_OPEN = (0.755, 0.638, 0.515, 0.417, 0.119, 0.037, 0.011)
# Of the cap, without a token bank and with one, as measured on that table.
_FAST_SHARE, _BANKED_SHARE = 0.04, 0.065


def estimate(plan: Plan) -> dict[str, Any]:
    """Work out what `sweeper plan --json` prints: the hardware, the tokens and the hours."""
    resolved, job = plan.resolved, plan.resolved.job
    footprint, shape = resolved.footprint, resolved.facts.shape
    on_cpu = job.device == "cpu" or job.gpus == 0
    card = (job.runtime.gpu_memory_gib or 0) * GIB or local_card_bytes() or ASSUMED_CARD_GIB * GIB
    has_vllm = job.engine == "vllm" or vllm_is_installed()
    most_cards = torch.cuda.device_count() // (job.replicas or 1) or LARGEST_NODE
    choice = choose_engine(
        footprint, resolved.engine, job.gpus, None if on_cpu else card, has_vllm, most_cards
    )
    likely, most, basis = _estimate_tokens(plan)
    controls = 0.0
    if job.asks_for_texts and job.controls and not plan.rows["y_any_ids"].count():
        controls = min(job.controls / plan.pair_count, 1)
        basis += " A control of random tokens counts as a text does."
    if uses_bank(resolved.ladder, resolved.budget.limit):
        bank = count_bank_tokens(len(resolved.constraints.alphabet.ids))
        likely, most = likely + bank, most + bank
        basis += f" The token bank takes {bank:,}."
    if job.audit:
        basis += f" The audit adds up to {job.audit:.0%}."
    likely, most = (tokens * (1 + job.audit + controls) for tokens in (likely, most))
    hours = 2 * shape.layer_parameters / (CORE_FLOPS if on_cpu else GPU_FLOPS) / 3600
    gpu_hours, core_hours = (0.0, hours) if on_cpu else (hours, 0.0)
    is_parallel = footprint.is_tensor_parallel(choice.group)
    group = 1 if on_cpu and not is_parallel else choice.group
    batch_tokens = job.runtime.batch_tokens or BATCH_TOKENS["cpu" if on_cpu else "cuda"]
    memory = footprint.per_card(choice.engine, group, batch_tokens)
    rate = (
        f"{CORE_FLOPS / 1e9:.0f} GFLOP/s a core"
        if on_cpu
        else f"{GPU_FLOPS / 1e12:.0f} TFLOP/s a card"
    )
    assumptions = [
        f"Two operations an active parameter and token, at {rate}. That rate is assumed, not measured.",
        basis,
    ]
    if not on_cpu:
        tight = " A full batch of gradients will not fit, and is halved." if memory > card else ""
        assumptions.insert(0, f"Cards of {card / GIB:.0f} GiB (runtime.gpu_memory_gib).{tight}")
        memory = min(memory, int(card))
    frame, target = resolved.constraints.frame(plan.first_pair), plan.first_pair.target
    decode = resolved.vocabulary.decode
    return {
        "model": job.model,
        "revision": resolved.facts.fingerprint,
        "parameters": shape.parameters,
        "dtype": resolved.dtype,
        "pairs": plan.pair_count,
        "example": {
            "before": decode(frame.before),
            "after": decode(frame.after),
            "y": None if plan.ranks_targets else decode(target),
        },
        "engine": choice.engine,
        "engine_reason": choice.reason,
        "engine_rule": choice.rule,
        "weight_copies": 2 if choice.engine == "vllm" and not shape.shares_with_vllm else 1,
        "device": "cpu" if on_cpu else "cuda",
        "gpus_per_replica": 0 if on_cpu else group,
        "split": None if group == 1 else "tensor" if is_parallel else "layers",
        "replicas": job.replicas,
        "weights_gib": footprint.weights / GIB,
        "replica_gib": memory * group / GIB,
        "model_tokens": round(likely),
        "model_tokens_at_most": round(most),
        "gpu_hours": likely * gpu_hours,
        "gpu_hours_at_most": most * gpu_hours,
        "core_hours": likely * core_hours,
        "core_hours_at_most": most * core_hours,
        "assumptions": assumptions,
    }


def _estimate_tokens(plan: Plan) -> tuple[float, float, str]:
    resolved, pairs = plan.resolved, plan.pair_count
    cap = float("inf") if resolved.budget.limit is None else resolved.budget.limit
    harder = "Ranked, uniform and longer targets cost more."
    if isinstance(resolved.ladder, FastLadder):
        cap = float(plan.compute_caps(int(cap)).to_numpy().mean())
        share = _BANKED_SHARE if uses_bank(resolved.ladder, resolved.budget.limit) else _FAST_SHARE
        basis = f"Pairs use {share:.1%} of their budget, as on GPT-2's ground truth. {harder}"
        return pairs * cap * share, pairs * cap, basis
    assert isinstance(resolved.ladder, ListedLadder)
    fixed = float(plan.fixed_tokens.to_numpy().mean())
    costs, previous = [], 0
    for rung in resolved.ladder.rungs:
        passes = {
            "greedy": len(resolved.constraints.alphabet.ids)
            * (rung.k - previous if rung.k > previous else rung.k),
            "gcg": rung.params.get("steps", 34) * (rung.params.get("batch", 768) + 2),
        }.get(rung.method, float("inf"))
        costs.append(min((passes + 1) * (fixed + rung.k), rung.budget or cap))
        previous = rung.k
    most = pairs * min(cap, fixed + sum(costs))
    if resolved.job.strategy != "paper":
        return most, most, "Every pair climbs every rung."
    likely = pairs * (fixed + sum(c * share for c, share in zip(costs, _STILL_OPEN, strict=True)))
    return (
        likely,
        most,
        f"Pairs leave the ladder as in the paper's GPT-2 ground-truth table. {harder}",
    )
