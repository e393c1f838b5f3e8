"""Replays a run's witnesses, perhaps at another precision. The run is not changed."""

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import polars as pl

from sweeper.core.batching import Runner, Work
from sweeper.core.errors import InputError
from sweeper.core.problem import Problem, Tokens
from sweeper.job.config import DEFAULT_MARGINS
from sweeper.job.jobfile import load_job
from sweeper.model.in_memory import as_if_in_memory
from sweeper.model.probe import behaves_as
from sweeper.pairs.files import check_same_tokenizer
from sweeper.pairs.tables import Table
from sweeper.planning.setting import Setting, make_setting
from sweeper.results.curves import curve
from sweeper.results.run import Run, pairs_of
from sweeper.search.verdict import meets_goal, replayed

log = logging.getLogger(__name__)


def verify(run: Run, overrides: dict[str, Any]) -> dict[str, Any]:
    """`overrides` are job keys: the model, dtype and hardware to replay on."""
    setting, results = _setting(run, overrides), run.results()
    _check_tokenizer(run, results, setting)
    witnesses = results.filter(pl.col("k").is_not_null())
    verdicts = _replay(witnesses, setting, run) if witnesses.height else []
    margins = pl.Series([margin for margin, _ in verdicts], dtype=pl.Float64)
    missed = witnesses.with_columns(margin=margins).filter(
        pl.Series([not is_met for _, is_met in verdicts], dtype=pl.Boolean)
    )
    held = pl.when(~pl.col("row").is_in(missed["row"].implode())).then("k")
    left = results.with_columns(k=held).filter("in_curve")
    finite = pl.when(pl.col("margin").is_finite()).then("margin")
    return {
        "model": setting.job.model,
        "dtype": setting.dtype,
        "goal": setting.rules.goal.in_words(several=results["y_any_ids"].count() > 0),
        "witnesses": witnesses.height,
        "held": witnesses.height - missed.height,
        "missed": missed.height,
        "misses": missed.select("row", "pair_id", "k", "prompt_ids", "y", margin=finite).to_dicts(),
        "curve": curve(left, run.curve()["k"].to_list()).to_dicts(),
        "untried": run.status()["untried"],
    }


def decoder(runs: Sequence[Run], model: str) -> Callable[[pl.Series], pl.Series]:
    """Spells id lists with a model's tokenizer, which must be that of every imported run."""
    setting = make_setting(load_job({"model": model, "bos": False}))
    for run in runs:
        if run.manifest["kind"] == "import":
            _check_tokenizer(run, run.results(), setting)
    return setting.vocabulary.decode_column


def _setting(run: Run, overrides: dict[str, Any]) -> Setting:
    stored, model = run.manifest["job"], run.manifest["model"]
    keys: dict[str, Any] = {
        "bos": False,
        "engine": "torch",
        "min_margin": DEFAULT_MARGINS["float32"],
    }
    if stored is not None:
        keys["dtype"] = model["dtype"]
        # The default's room is there to be used up by another batch or precision.
        if stored["min_margin"] != DEFAULT_MARGINS[model["dtype"]]:
            keys["min_margin"] = stored["min_margin"]
        keys["goal"] = stored.get("goal", {})
    if "model" not in overrides:
        if stored is None:
            raise InputError(
                f"{run.location} was imported, and does not name its model: give --model."
            )
        # A folder from someone else must not be able to switch on remote code.
        revision = (stored if model.get("in_memory") else model)["revision"]
        keys |= {"model": stored["model"], "revision": revision}
    setting = make_setting(load_job(keys, overrides))
    if stored is None:
        return setting
    facts = setting.facts
    if model.get("in_memory"):
        facts = as_if_in_memory(facts, model["dtype"])
    if facts.fingerprint != model["revision"] or not behaves_as(model, vars(facts)):
        log.warning("These are not the weights that the run was made with.")
    return setting


def _check_tokenizer(run: Run, results: pl.DataFrame, setting: Setting) -> None:
    ids = pl.concat(results[name].explode() for name in ("x0_ids", "y_ids", "prompt_ids"))
    differs = run.manifest["tokenizer"] not in (None, setting.description()["tokenizer"])
    if differs or (ids >= setting.facts.shape.embedding_rows).any():
        raise InputError(
            f"The ids in {run.location} are not those of the model '{setting.job.model}'."
        )
    table = Table(Path(run.location), results.select("x0", "x0_ids"), [])
    check_same_tokenizer(table, "x0", results["x0_ids"], setting.vocabulary)


def _replay(witnesses: pl.DataFrame, setting: Setting, run: Run) -> list[tuple[float, bool]]:
    layout = run.manifest["layout"]
    rules = setting.rules.with_layout(layout) if layout else setting.rules
    if stops := run.manifest["stop_ids"]:
        rules = replace(rules, goal=replace(rules.goal, stop_ids=tuple(stops)))
    prompts = map(tuple, witnesses["prompt_ids"].to_list())
    rows = [
        (rules.problem(pair, prompted=bool(prompt)), prompt)
        for pair, prompt in zip(pairs_of(run, witnesses["row"]), prompts, strict=True)
    ]
    lengths = [problem.length(len(prompt)) for problem, prompt in rows]
    if max(lengths) > (setting.facts.shape.max_positions or max(lengths)):
        raise InputError(f"The model has too few positions for an input of {max(lengths)} tokens.")
    engine, _ = setting.loader(max(lengths), setting.job.gpus)()
    runner = Runner(engine, setting.job.runtime.batch_tokens)

    def judge(problem: Problem, prompt: Tokens) -> Work:
        replay = yield from replayed(problem, prompt, rules.min_margin)
        return replay.margin, meets_goal(replay, prompt, rules.min_margin)

    for index in sorted(range(len(rows)), key=lengths.__getitem__):  # so that little is padded
        runner.add(index, judge(*rows[index]))
    report_at = time.monotonic() + 15
    while len(runner):
        runner.run_batch()
        if time.monotonic() > report_at:
            log.info("%d/%d witnesses replayed", len(rows) - len(runner), len(rows))
            report_at += 15
    engine.close()
    outcomes = {outcome.key: outcome for outcome in runner.take_outcomes()}
    if failure := next((one.failure for one in outcomes.values() if one.failure), None):
        raise failure.as_error("A replay failed")
    return [outcomes[index].value for index in range(len(rows))]
