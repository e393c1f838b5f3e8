"""Runs the study of reasoning, checks its witnesses, and measures what screening saves."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.common import open_work_folder, print_header, print_row
from benchmarks.rivals import LENGTHS
from benchmarks.search import format_reach
from jobs.options import find_job
from sweeper import Run, Searcher
from sweeper.config.study import load_study
from sweeper.engines.patching import patch_attributes
from sweeper.search.screening import Screen

_RUNS = ("at-once", "reasoning", "decoding-all")


def compare_reasoning(
    *, study: str, runs: Sequence[str], limit: int | None, budget: int | None, keep: Path | None
) -> None:
    overrides = {key: value for key, value in (("limit", limit), ("budget", budget)) if value}
    at_once, reasoning = (variant.job for variant in load_study(find_job(study), overrides))
    print_header("% reached at k ≤", *LENGTHS, "pairs", "tokens a pair")
    with open_work_folder(keep) as folder:
        for name in runs:
            keys = (at_once if name == "at-once" else reasoning).model_dump(exclude_unset=True)
            no_screen = [(Screen, "resume", lambda *_: None)] * (name == "decoding-all")
            with Searcher(**keys) as searcher, patch_attributes(no_screen):
                run = searcher.sweep(out=folder / name)
            check_choices(run)
            ks, costs = run.results()["k", "model_tokens"]
            print_row(name, *format_reach(ks), len(ks), f"{fmean(costs):,.0f}")


@torch.no_grad()
def check_choices(run: Run) -> None:
    """Exit unless, after any reasoning that plain `generate` gives, each target is the likeliest."""
    manifest = run.stored.manifest
    model = AutoModelForCausalLM.from_pretrained(manifest.model.name, dtype=manifest.model.dtype)
    tokenizer = AutoTokenizer.from_pretrained(manifest.model.name)

    def generate(ids: list[int], tokens: int) -> Any:
        inputs = torch.tensor([ids])
        options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
        mask = torch.ones_like(inputs)
        return model.generate(inputs, attention_mask=mask, max_new_tokens=tokens, **options)

    for row in run.results().drop_nulls("k").iter_rows(named=True):
        ids = row["input_ids"]
        if reasoning := manifest.reasoning:
            said = (
                generate(ids, reasoning.tokens or 1)
                .sequences[0, len(ids) :][: reasoning.tokens]
                .tolist()
            )
            ids = ids + [token for token in said if token not in (manifest.stop_ids or ())]
            ids += tokenizer.encode(reasoning.then, add_special_tokens=False)
        letters = [token for (token,) in row["choices_ids"]]
        if [letters[generate(ids, 1).logits[0][0, letters].argmax()]] != row["y_ids"]:
            raise SystemExit(f"The witness of row {row['row']} does not hold.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--study", default="smollm2-reasoning", help="without reasoning, then with")
    parser.add_argument("--runs", nargs="+", choices=_RUNS, default=_RUNS)
    parser.add_argument("--limit", type=int, help="how many of the pairs")
    parser.add_argument("--budget", type=int)
    parser.add_argument("--keep", type=Path, help="where the runs stay, and resume from")
    compare_reasoning(**vars(parser.parse_args()))


if __name__ == "__main__":
    main()
