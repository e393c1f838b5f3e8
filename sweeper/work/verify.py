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
from sweeper.job.record import stored_keys
from sweeper.model.in_memory import as_if_in_memory
from sweeper.model.probe import behaves_as
from sweeper.pairs.files import check_same_tokenizer
from sweeper.pairs.tables import Table
from sweeper.planning.request import check_model_is_here
from sweeper.planning.setting import Setting, make_setting
from sweeper.planning.stored_model import has_revision
from sweeper.results.curves import curve
from sweeper.results.run import Run, pairs_of, stored_of
from sweeper.search.verdict import meets_goal, replayed

log = logging.getLogger(__name__)

_VERDICTS: dict[str, Any] = {
    "row": pl.UInt32,
    "k": pl.Int32,
    "margin": pl.Float64,
    "holds": pl.Boolean,
}


def verify(run: Run, overrides: dict[str, Any]) -> dict[str, Any]:
    """`overrides` are job keys: the model, dtype and hardware to replay on.

    Every pair is also tried with no prompt, since another model or dtype has its own ε(0).
    """
    setting, results = _setting(run, overrides), run.results()
    _check_tokenizer(run, results, setting)
    witnesses = results.filter(pl.col("k").is_not_null())
    verdicts = _replay(results.filter(pl.col("in_curve") | pl.col("k").is_not_null()), setting, run)
    missed = witnesses.drop("margin").join(
        verdicts.filter(~pl.col("holds")), on=["row", "k"], maintain_order="left"
    )
    shortest = verdicts.filter("holds").group_by("row").agg(pl.min("k"))
    left = results.drop("k").join(shortest, on="row", how="left", maintain_order="left")
    finite = pl.when(pl.col("margin").is_finite()).then("margin")
    return {
        "model": setting.job.model,
        "dtype": setting.dtype,
        "goal": setting.rules.goal.in_words(several=results["y_any_ids"].count() > 0),
        "witnesses": witnesses.height,
        "held": witnesses.height - missed.height,
        "missed": missed.height,
        "misses": missed.select("row", "pair_id", "k", "prompt_ids", "y", margin=finite).to_dicts(),
        "curve": curve(left.filter("in_curve"), run.curve()["k"].to_list()).to_dicts(),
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
    keys: dict[str, Any] = {
        "bos": False,
        "engine": "torch",
        "min_margin": DEFAULT_MARGINS["float32"],
    }
    if run.manifest["job"] is None:
        if "model" not in overrides:
            raise InputError(
                f"{run.location} was imported, and does not name its model: give --model."
            )
        return make_setting(load_job(keys, overrides))
    stored, model = stored_keys(stored_of(run).manifest), run.manifest["model"]
    keys |= {"dtype": model["dtype"], "goal": stored.get("goal", {})}
    # The default's room is there to be used up by other hardware or another precision.
    if stored["min_margin"] != DEFAULT_MARGINS[model["dtype"]]:
        keys["min_margin"] = stored["min_margin"]
    if "model" not in overrides:
        check_model_is_here(stored["model"], run.location)
        # Nothing else is taken from the folder, which must not switch on remote code.
        revision = (stored if model.get("in_memory") else model)["revision"]
        keys |= {"model": stored["model"], "revision": revision}
    setting = make_setting(load_job(keys, overrides))
    facts = setting.facts
    if model.get("in_memory"):
        facts = as_if_in_memory(facts, model["dtype"])
    if not (has_revision(facts, model["revision"]) and behaves_as(model, vars(facts))):
        if not overrides.keys() & {"model", "revision"}:
            raise InputError(
                f"'{setting.job.model}' is not the model that {run.location} was made with: it has "
                "other weights, or the run's had hooks. Name the run's own with --model, or this "
                "one to replay on it all the same."
            )
        log.warning("These are not the weights that the run was made with.")
    return setting


def _check_tokenizer(run: Run, results: pl.DataFrame, setting: Setting) -> None:
    ids = pl.concat(results[name].explode() for name in ("x0_ids", "y_ids", "prompt_ids"))
    differs = run.manifest["tokenizer"] not in (None, setting.vocabulary.digest)
    if differs or (ids >= setting.facts.shape.embedding_rows).any():
        raise InputError(
            f"The ids in {run.location} are not those of the model '{setting.job.model}'."
        )
    table = Table(Path(run.location), results.select("x0", "x0_ids"), [])
    check_same_tokenizer(table, "x0", results["x0_ids"], setting.vocabulary)


def _replay(results: pl.DataFrame, setting: Setting, run: Run) -> pl.DataFrame:
    """A verdict on each row with no prompt, and on each witness."""
    layout = run.manifest["layout"]
    rules = setting.rules.with_layout(layout) if layout else setting.rules
    if stops := run.manifest["stop_ids"]:
        rules = replace(rules, goal=replace(rules.goal, stop_ids=tuple(stops)))
    pairs = zip(
        results["row"], pairs_of(run, results["row"]), results["prompt_ids"].to_list(), strict=True
    )
    tries = [
        (row, rules.problem(pair, prompted=bool(prompt)), prompt)
        for row, pair, witness in pairs
        for prompt in {(), tuple(witness or ())}
        if rules.frame(pair).around(prompt)  # a model says nothing after no input
    ]
    lengths = [problem.length(len(prompt)) for _, problem, prompt in tries]
    longest = max(lengths, default=1)
    if longest > (setting.facts.shape.max_positions or longest):
        raise InputError(f"The model has too few positions for an input of {longest} tokens.")
    engine, _ = setting.loader(longest, setting.job.gpus)()
    runner = Runner(engine, setting.job.runtime.batch_tokens)

    def judge(row: int, problem: Problem, prompt: Tokens) -> Work:
        replay = yield from replayed(problem, prompt, rules.min_margin)
        return row, len(prompt), replay.margin, meets_goal(replay, prompt, rules.min_margin)

    for index in sorted(range(len(tries)), key=lengths.__getitem__):  # so that little is padded
        runner.add(index, judge(*tries[index]))
    report_at = time.monotonic() + 15
    while len(runner):
        runner.run_batch()
        if time.monotonic() > report_at:
            log.info("%d/%d inputs replayed", len(tries) - len(runner), len(tries))
            report_at += 15
    engine.close()
    outcomes = runner.take_outcomes()
    if failure := next((outcome.failure for outcome in outcomes if outcome.failure), None):
        raise failure.as_error("A replay failed")
    return pl.DataFrame([outcome.value for outcome in outcomes], _VERDICTS, orient="row")
