"""Passes through the model's own `generate`, which is where a user will try a witness."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import GenerationConfig

from sweeper.core.problem import Ids, Problem, Tokens
from sweeper.engines.devices import upload
from sweeper.engines.families import stable_positions
from sweeper.engines.passes import Pass
from sweeper.engines.patching import patch_attributes


def generate(
    model: Any,
    ids: Ids,
    mask: NDArray[np.bool_],
    steps: int,
    watch: Callable[[Tensor, Tensor], Tensor],
    is_done: Callable[[Tensor, Tensor], bool] | None = None,
) -> None:
    """Decode greedily for so many steps, past any end of text.

    `watch` is a logits processor, and `is_done` a stopping criterion for the whole batch.
    """
    # Of the model's own settings only this is kept: it decides what a hook sees at each step.
    settings = GenerationConfig(use_cache=model.generation_config.use_cache)
    stable = stable_positions(model.config)
    with ExitStack() as stack:
        if stable is not None and ids.shape[1] + steps > stable:
            _reset_rotations(model)
            stack.callback(_reset_rotations, model)
        stack.enter_context(patch_attributes([(model, "generation_config", settings)]))
        if torch.is_grad_enabled():  # `generate` turns them off, and restores the mode at its end
            stack.enter_context(model.register_forward_pre_hook(_enable_gradients))
        model.generate(
            input_ids=upload(ids, model.device),
            attention_mask=upload(mask.astype(np.int64), model.device),
            max_new_tokens=steps,
            logits_processor=[watch],
            stopping_criteria=[is_done] if is_done else None,
        )


def generate_logits(
    model: Any, inputs: Sequence[Sequence[int]], forced: Sequence[Tokens], steps: int
) -> Tensor:
    """[inputs, steps, vocabulary] for inputs of one length.

    After each, the model is made to say its `forced` tokens, and then goes on by itself.
    """
    ids, seen = np.array(inputs, dtype=np.int64), list[Tensor]()

    def watch(_: Tensor, logits: Tensor) -> Tensor:
        step = len(seen)
        seen.append(logits)
        wanted = np.array([[tokens[step] if step < len(tokens) else -1] for tokens in forced])
        if (wanted < 0).all():
            return logits
        chosen = upload(wanted, logits.device)
        chosen = torch.where(chosen < 0, logits.argmax(1, keepdim=True), chosen)
        return torch.zeros_like(logits).scatter_(1, chosen, 1.0)

    generate(model, ids, np.ones_like(ids, dtype=np.bool_), steps, watch)
    return torch.stack(seen[:steps], dim=1)


def stepwise_pass(model: Any, batch: Sequence[tuple[Problem, Ids]]) -> Pass:
    """A pass through `generate`, for inputs of one length. The targets are fed a token at a time."""
    steps = max(problem.tree.depth for problem, _ in batch)
    inputs: list[list[int]] = []
    forced: list[Tokens] = []
    target_rows, prompt_rows = [], []
    for problem, prompts in batch:
        branches, first, start = problem.tree.branches, len(inputs), len(problem.before)
        for prompt in prompts.tolist():
            rows = len(inputs) + np.arange(len(branches))
            target_rows += problem.tree.places((steps * rows).tolist())
            inputs += [[*problem.before, *prompt, *problem.after]] * len(branches)
            forced += branches
        starts = len(inputs[0]) * np.arange(first, len(inputs))[:, None] + start
        prompt_rows.append(starts + np.arange(prompts.shape[1]))
    logits = generate_logits(model, inputs, forced, steps).flatten(0, 1)
    costs = [len(prompts) * problem.cost(prompts.shape[1]) for problem, prompts in batch]
    return Pass(logits[upload(np.array(target_rows), logits.device)], prompt_rows, costs)


def unbatched_pass(model: Any, problem: Problem, prompts: Ids) -> Pass:
    """Each sequence has a call of `generate` to itself."""
    tree, k, rows = problem.tree, prompts.shape[1], []
    for prompt in prompts.tolist():
        ids = [*problem.before, *prompt, *problem.after]
        along = [generate_logits(model, [ids], [b], len(b) + 1)[0] for b in tree.branches]
        starts = np.cumsum([0, *map(len, along)])[:-1].tolist()
        rows.append(torch.cat(along)[upload(np.array(tree.places(starts)), along[0].device)])
    prompt_rows = len(problem.before) + np.arange(k)[None]
    return Pass(torch.cat(rows), [prompt_rows], [len(prompts) * problem.cost(k)])


def _enable_gradients(*_: Any) -> None:
    torch.set_grad_enabled(True)


@torch.no_grad()
def _reset_rotations(model: Any) -> None:
    """Dynamic rotations stay those of the longest sequence so far, until a short one comes."""
    model(input_ids=upload(np.zeros((1, 1), np.int64), model.device), use_cache=False)
