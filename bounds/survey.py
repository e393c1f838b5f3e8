"""Compares every first-layer head's bounds with what real prompts attain on the model itself."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from transformers import AutoConfig

from bounds.exact import Choice, Controls
from bounds.heads import FirstLayer
from bounds.theorems import Array
from bounds.weights import as_array, check_supported
from sweeper.config.job import Job, Prompt
from sweeper.core.errors import InputError
from sweeper.engines.families import attention_projection
from sweeper.model.pretrained import load_model
from sweeper.model.source import ModelSource
from sweeper.planning.resolved_job import resolve_job

MAX_K = 64
_PLOTTED = (1, 2, 4, 8)
_VACUOUS = 0.9999  # a bound on attention above this allows the prompt all of it


def load_first_layer(source: ModelSource) -> Any:
    """Load a model cut down to its first layer, so that even a large one fits in memory."""
    if source.adapter is not None:
        raise InputError(
            "Bounds are worked out from plain weights. Merge the adapter into its base."
        )
    config = AutoConfig.from_pretrained(source.name, **source.options)
    check_supported(config)
    config.num_hidden_layers = 1
    return load_model(source, "float32", config=config, attn_implementation="eager")


@torch.no_grad()
def observe(model: Any, ids: Sequence[int]) -> tuple[Array, Array]:
    """Run the first layer for its attention [heads, rows, rows] and outputs [rows, heads, size]."""
    seen = []
    with attention_projection(model, 0).register_forward_pre_hook(
        lambda _, args: seen.append(args[0])
    ):
        result = model.base_model(
            torch.tensor([list(ids)]), output_attentions=True, use_cache=False
        )
    attention = as_array(result.attentions[0][0])
    return attention, as_array(seen[0]).reshape(len(ids), len(attention), -1)


def survey(job: Job, x0: str, k: int) -> dict[str, Any]:
    """Measure every head for a state and prompts of k tokens, as `sweeper bounds` shows it."""
    if job.prompt != Prompt():
        raise InputError(
            "Bounds cover every prompt in front of the state, and take no prompt settings."
        )
    if k > MAX_K:
        raise InputError(f"--k is at most {MAX_K}.")
    resolved = resolve_job(job)
    vocabulary, lead = resolved.vocabulary, resolved.constraints.layout.lead
    state = vocabulary.checked(x0, "The state x0", vocabulary.encode_all)
    model = load_first_layer(resolved.facts.source)
    layer = FirstLayer(model, int(vocabulary.ids[-1]) + 1)
    room = model.config.max_position_embeddings - len(lead) - len(state)
    lengths = sorted({k, *(length for length in _PLOTTED if length <= room)})
    rows = [
        {
            "head": head,
            **_measure(model, head, layer.controls(head, state, length, lead=lead), lead, state),
        }
        for head in range(layer.heads)
        for length in lengths
    ]
    heads = [row for row in rows if row["k"] == k]
    paper, exact = (sum(head[key] for head in heads) for key in ("paper_vacuous", "vacuous"))
    return {
        "model": job.model,
        "x0": vocabulary.decode(state),
        "x0_ids": list(state),
        "k": k,
        "heads": heads,
        "by_length": rows,
        "notes": [
            "Attention: the most that the prompt can draw. Radius: how far it can move the head's "
            "output from where the state alone, shifted by k, puts it.",
            f"A bound is vacuous when it allows the prompt all of the attention. The paper's is for "
            f"{paper} of {len(heads)} heads, and the exact one for {exact}.",
            "Each row is a statement about one head's output vector, not about tokens: none shows "
            "that the model cannot be made to say something.",
        ],
    }


def _measure(
    model: Any, head: int, controls: Controls, lead: Sequence[int], state: Sequence[int]
) -> dict[str, Any]:
    row, k = controls.row, controls.k
    attention, loudest = controls.max_attention()
    radius, start = controls.radius()
    furthest = _climb(controls, start)
    weights, _ = observe(model, [*lead, *loudest.tolist(), *state])
    _, outputs = observe(model, [*lead, *furthest.tolist(), *state])
    return {
        "k": k,
        "max_control_attention": attention,
        "attained_attention": float(weights[head, -1, len(lead) : len(lead) + k].sum()),
        "attention_prompt_ids": loudest.tolist(),
        "radius": radius,
        "attained_radius": float(np.linalg.norm(outputs[-1, head] - row.output)),
        "radius_prompt_ids": furthest.tolist(),
        "vacuous": attention > _VACUOUS,
        "alpha": row.alpha,
        "paper_attention": row.attention_bound(k),
        "paper_radius": row.attention_bound(k)
        * (row.value_bound + float(np.linalg.norm(row.output))),
        "paper_vacuous": row.attention_bound(k) > _VACUOUS,
    }


def _climb(controls: Controls, prompt: Choice) -> Choice:
    """Find the prompt that goes furthest in the direction that this one moves the output."""
    offset = controls.output(prompt) - controls.row.output
    length = np.linalg.norm(offset)
    return controls.support(offset / length)[1] if length else prompt
