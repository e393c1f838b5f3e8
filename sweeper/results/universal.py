"""Reading a search for universal prompts, finished or not."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypedDict, cast

import polars as pl

from sweeper.config.record import read_identity
from sweeper.core.errors import InputError
from sweeper.results.curves import is_missed
from sweeper.results.intervals import share_interval
from sweeper.results.run import RunResults
from sweeper.store.columns import IDS
from sweeper.store.folder import describe_error, open_folder
from sweeper.store.reader import StoredRun, read_manifest, read_run
from sweeper.store.task_log import read_tasks

DIRECTORY = "universal"
"""Where it goes inside a sweep's folder."""
_MAY_DIFFER = (
    "seed",
    "strategy",
    "max_k",
    "tries",
    "pairs",
    "targets",
    "holdout",
    "budget",
    "model",
)


class UniversalPrompt(TypedDict):
    """The best prompt of at most `k` tokens, and the shares of pairs that it reaches."""

    k: int
    prompt_ids: list[int]
    prompt: str
    typeable: bool | None
    searched: float
    held_out: float | None
    low: float | None
    high: float | None
    per_pair: float | None


class UniversalFindings(TypedDict):
    """What `sweeper universal --json` prints."""

    out: str | None
    goal: str
    pairs: int
    held_out_states: int
    held_out_rows: list[int]
    lengths_left: int
    model_tokens: int
    prompts: list[UniversalPrompt]


def make_verdict_key(k: int) -> str:
    return f"{k}/verdict"


@dataclass(frozen=True)
class UniversalResults:
    """Reads the prompts that a universal search has found, and the shares that they reach."""

    stored: StoredRun

    @property
    def location(self) -> str:
        return str(self.stored.folder)

    @cached_property
    def _tasks(self) -> dict[str, Any]:
        return read_tasks(self.stored)

    @cached_property
    def _rows(self) -> pl.DataFrame:
        names = ("row", "order", "pair_id", "state_id", "held_out", "setup_tokens")
        return self.stored.pairs(*names)

    def summarise(self, sweep: RunResults | None = None) -> UniversalFindings:
        """Return what `--json` prints.

        A `sweep` of the same pairs adds what a prompt for each reaches.
        """
        manifest, rows = self.stored.manifest, self._rows
        held_out, swept = rows.filter("held_out"), self._match_held_out(sweep)
        prompts, best = [], None
        for k in manifest.lengths:
            if (verdict := self._tasks.get(make_verdict_key(k))) is None:
                break
            judged = rows.with_columns(hit=pl.col("order").is_in(verdict["reached"]))
            searched = judged.filter(~pl.col("held_out"))["hit"].mean()
            if best is None or searched >= best["searched"]:
                text = {name: verdict.get(name) for name in ("prompt_ids", "prompt", "typeable")}
                best = {**text, "searched": searched, **_compute_share(judged.filter("held_out"))}
            per_pair = None
            if sweep is not None and swept is not None and k <= max(sweep.stored.manifest.lengths):
                per_pair = swept.select(~is_missed(k)).to_series().mean()
            prompts.append({"k": k, **best, "per_pair": per_pair})
        spent = sum(task["model_tokens"] for task in self._tasks.values())
        return {
            "out": self.location,
            "goal": self.stored.describe_goal(),
            "pairs": rows.height,
            "held_out_states": held_out["state_id"].n_unique(),
            "held_out_rows": held_out["row"].to_list(),
            "lengths_left": len(manifest.lengths) - len(prompts),
            "model_tokens": spent + int(rows["setup_tokens"].sum()),
            "prompts": cast(list[UniversalPrompt], prompts),
        }

    @staticmethod
    def tabulate(findings: UniversalFindings) -> pl.DataFrame:
        """Return one row for each k of what `summarise` returned."""
        shares = dict.fromkeys(("searched", "held_out", "low", "high", "per_pair"), pl.Float64)
        prompt = {"prompt": pl.String, "prompt_ids": IDS, "typeable": pl.Boolean}
        schema: dict[str, Any] = {"k": pl.Int32, **shares, **prompt}
        return pl.DataFrame(findings["prompts"], schema)

    def find_example(self, k: int) -> dict[str, Any]:
        """Return a stored row that the prompt of this length reaches, and a held-out one if there is one."""
        is_hit = pl.col("order").is_in(self._tasks[make_verdict_key(k)]["reached"])
        return (
            self.stored.pairs()
            .sort(is_hit, "held_out", descending=True, maintain_order=True)
            .row(0, named=True)
        )

    def is_matched_by(self, sweep: RunResults) -> bool:
        return self._match_held_out(sweep) is not None

    def _match_held_out(self, sweep: RunResults | None) -> pl.DataFrame | None:
        """Return the held-out rows with their own k, if the sweep asked the same of all of them."""
        if sweep is None or not sweep.stored.manifest.is_sweep:
            return None
        ours, theirs = (
            read_identity(manifest) | dict.fromkeys(_MAY_DIFFER, manifest.model.revision)
            for manifest in (self.stored.manifest, sweep.stored.manifest)
        )
        held_out = self._rows.filter("held_out")
        finished = sweep.select_curve_rows("pair_id", "k").unique("pair_id")
        both = held_out.join(finished, on="pair_id")
        return both if ours == theirs and 0 < both.height == held_out.height else None


def _compute_share(rows: pl.DataFrame) -> dict[str, float | None]:
    names = ("held_out", "low", "high")
    if rows.is_empty():
        return dict.fromkeys(names)
    by_state = rows.group_by("state_id").agg(pl.sum("hit"), rows=pl.len()).sort("state_id")
    return dict(zip(names, share_interval(by_state["hit"], by_state["rows"]), strict=True))


def open_universals(location: str) -> UniversalResults | None:
    manifest = read_manifest(folder := open_folder(location))
    try:
        stored = read_run(folder) if manifest and manifest.kind == "universal" else None
    except OSError as error:
        raise InputError(f"Cannot read {location}: {describe_error(error)}.") from None
    return UniversalResults(stored) if stored else None


def open_universals_inside(run: RunResults) -> UniversalResults | None:
    return open_universals(f"{run.location}/{DIRECTORY}")


def open_sweep_around(universals: UniversalResults) -> RunResults | None:
    above, _, name = universals.location.rpartition("/")
    manifest = read_manifest(open_folder(above)) if above and name == DIRECTORY else None
    return RunResults(above) if manifest and manifest.is_sweep else None
