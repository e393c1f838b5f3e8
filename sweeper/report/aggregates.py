"""The numbers behind each figure and table."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl

from sweeper.results.audit import AuditFindings
from sweeper.results.curves import curve, is_missed
from sweeper.results.derived import spells_target
from sweeper.results.paired import ComparedRun
from sweeper.results.run import RunResults
from sweeper.store.manifest import Manifest

Decoder = Callable[[pl.Series], pl.Series]
_MOST_GROUPS = 6
_COMMONEST = 40
MOST_ROWS = 20_000
"""How many pairs the page lists."""
_ROW_COLUMNS = (
    *("row", "pair_id", "state_id", "status", "k", "prompt_ids", "base_loss", "base_rank"),
    *("contains_target", "spells_target", "proved_unreachable_k1", "prompt_surprisal"),
)


@dataclass(frozen=True)
class ReportedRun(ComparedRun):
    """One run in a report."""

    name: str
    run: RunResults
    decode: Decoder | None = None
    """Spells the prompts of an imported run, whose table holds only their ids intact."""
    alias: str | None = None
    model: str = ""
    """Its model's name."""
    colour: str = ""
    """That of its lines in every figure."""

    @property
    def title(self) -> str:
        """What a reader sees. CSV files have the `name`."""
        return self.alias or self.name

    @property
    def manifest(self) -> Manifest:
        return self.run.stored.manifest

    @property
    def first_results(self) -> pl.DataFrame:
        """The export's first `MOST_ROWS` rows."""
        return self._tables[0]

    @property
    def rows(self) -> pl.DataFrame:
        """The rows that the curve uses, in the columns that figures need."""
        return self._tables[1]

    @cached_property
    def _tables(self) -> tuple[pl.DataFrame, pl.DataFrame]:
        lengths = {f"{side}_length": pl.col(f"{side}_ids").list.len() for side in ("x0", "y")}
        first, rows, room = [], [], MOST_ROWS
        for chunk in map(self._spell_prompts, self.run.stream_results()):
            if room > 0:
                first.append(chunk.head(room))
                room -= chunk.height
            rows.append(chunk.select(*_ROW_COLUMNS, **lengths).filter(chunk["in_curve"]))
        return pl.concat(first), pl.concat(rows)

    def _spell_prompts(self, results: pl.DataFrame) -> pl.DataFrame:
        if self.decode is None or not self.is_imported:
            return results
        spelled = self.decode(results["prompt_ids"].fill_null([]))
        results = results.with_columns(prompt=pl.when(pl.col("k").is_not_null()).then(spelled))
        return results.with_columns(spells_target=spells_target(results))

    @cached_property
    def token_texts(self) -> pl.DataFrame:
        """`token_id` and its text as `token`, for those of the witnesses' tokens that are known."""
        if self.is_imported and self.decode is not None:
            ids = self.rows["prompt_ids"].explode().drop_nulls().unique().rename("token_id")
            if len(ids):
                return ids.to_frame().with_columns(
                    token=self.decode(ids.reshape((-1, 1)).arr.to_list())
                )
        return pl.concat(
            part.filter(pl.col("pieces").list.len() > 0)
            .select(token_id="prompt_ids", token="pieces")
            .explode("token_id", "token")
            .unique("token_id")
            for part in self.run.stream_curve_attempts("prompt_ids", "pieces")
        ).unique("token_id")

    @property
    def is_imported(self) -> bool:
        return self.manifest.is_imported


def compute_epsilon(subject: ReportedRun) -> pl.DataFrame:
    """Compute the curve, the same without the k = 0 pairs and as audited, and what scans have proved."""
    prompted = curve(subject.rows["state_id", "k", "status"].filter(is_missed(0)), subject.lengths)
    proved = subject.status["epsilon_1_lower_bound"] or None
    return (
        curve(subject.rows, subject.lengths)
        .join(prompted.select("k", epsilon_without_k0="epsilon"), on="k", how="left")
        .with_columns(proved_at_least=pl.when(pl.col("k") == 1).then(pl.lit(proved, pl.Float64)))
        .join(read_audited_curve(subject.audit).select("k", "audited"), on="k", how="left")
        .sort("k")
    )


def compute_epsilon_by_bits(subject: ReportedRun) -> pl.DataFrame:
    """Compute the curve over bits. It is empty for a run that did not record its alphabet's size."""
    size = pl.lit(subject.manifest.alphabet, pl.Float64)
    points = curve(subject.rows, subject.lengths)
    return points.with_columns(alphabet=size, bits=pl.col("k") * size.log(2)).drop_nulls("bits")


def read_audited_curve(audit: AuditFindings | None) -> pl.DataFrame:
    floats = dict.fromkeys(("epsilon", "audited", "low", "high"), pl.Float64)
    points = audit["curve"] if audit else []
    return pl.DataFrame(points, {"k": pl.Int64, **floats})


def compute_epsilon_by_length(subject: ReportedRun, column: str) -> pl.DataFrame:
    """Compute a curve for each length in `column`. Many different lengths are put in a few bands."""
    rows = subject.rows.select("state_id", "k", "status", size=column)
    sizes = rows["size"].unique().sort().to_numpy()
    curves = [curve(rows.clear(), []).with_columns(length=pl.lit(""), pairs=0)]
    for band in np.array_split(sizes, min(_MOST_GROUPS, len(sizes))) if len(sizes) else ():
        in_band = rows.filter(pl.col("size").is_between(band[0], band[-1]))
        label = f"{band[0]}" if len(band) == 1 else f"{band[0]} to {band[-1]}"
        curves.append(
            curve(in_band, subject.lengths).with_columns(length=pl.lit(label), pairs=in_band.height)
        )
    return pl.concat(curves)


def fit_log_epsilon(subject: ReportedRun) -> pl.DataFrame:
    """Fit a line to ln ε. A point where ε is 0 has no logarithm, and is left out."""
    points = curve(subject.rows, subject.lengths).filter(pl.col("epsilon") > 0)
    k, y = pl.col("k"), pl.col("log_epsilon")
    slope = pl.cov(k, y) / k.var()
    return (
        points.select("k", "epsilon", log_epsilon=pl.col("epsilon").log())
        .with_columns(
            slope=slope, intercept=y.mean() - slope * k.mean(), r_squared=pl.corr(k, y) ** 2
        )
        .with_columns(fitted=pl.col("intercept") + pl.col("slope") * k)
        .fill_nan(None)
    )


def list_needed_k(subject: ReportedRun, column: str) -> pl.DataFrame:
    """List each row's k beside `column`, unless the run lacks that for its prompted pairs."""
    rows = subject.rows["row", column, "k", "status"].filter(pl.col("status") != "failed")
    known = rows.filter(is_missed(0))[column].is_not_null().any() or not subject.is_imported
    return rows.filter(pl.col(column).is_not_null() & known)


def count_prompt_tokens(subject: ReportedRun) -> pl.DataFrame:
    tokens = subject.rows.select(token_id=pl.col("prompt_ids").filter(pl.col("k") > 0)).explode(
        "token_id"
    )
    counts = (
        tokens.group_by("token_id").len("count").sort("count", "token_id", descending=[True, False])
    )
    return counts.head(_COMMONEST).join(
        subject.token_texts, on="token_id", how="left", maintain_order="left"
    )


def compute_epsilon_by_budget(subject: ReportedRun) -> pl.DataFrame:
    """Compute ε(k) from only the witnesses that were found within so many tokens of their pair."""
    schema = pl.Schema({"model_tokens": pl.Int64(), "k": pl.Int32(), "epsilon": pl.Float64()})
    if subject.is_imported or subject.rows.is_empty():
        return pl.DataFrame(schema=schema)
    hits, least, most = _trace_spending(subject.run)
    budgets = np.unique(np.geomspace(max(1, least), max(1, most), 60).round().astype(np.int64))
    orders = subject.run.stored.pairs("row", "order").join(subject.rows.select("row"), on="row")
    points = []
    for k in sorted({1, 2, 4, subject.lengths[-1]} & set(subject.lengths)):
        earliest = hits.filter(pl.col("witness_k") <= k).group_by("order").agg(pl.min("spent"))
        first = orders.join(earliest, on="order")
        reached = first["spent"].sort().search_sorted(pl.Series(budgets), side="right")
        points += [
            (int(b), k, 1 - n / subject.rows.height) for b, n in zip(budgets, reached, strict=True)
        ]
    return pl.DataFrame(points, schema=schema, orient="row")


def _trace_spending(run: RunResults) -> tuple[pl.DataFrame, int, int]:
    """Return each witness with what its pair had `spent` by then, and that sum's range over all attempts."""
    totals, hits, lows = run.share_bank().to_numpy(writable=True), [], []
    for part in run.stream_curve_attempts("order", "witness_k", "model_tokens"):
        orders = part["order"].to_numpy()
        spent = pl.col("model_tokens").cum_sum().over("order") + pl.Series(totals[orders])
        traced = part.with_columns(spent=spent)
        np.add.at(totals, orders, part["model_tokens"].to_numpy())
        hits.append(traced.drop_nulls("witness_k").select("order", "witness_k", "spent"))
        lows.append(traced.select(pl.min("spent")))
    return pl.concat(hits), pl.concat(lows).min().item(), int(totals.max())


def stack_numbers(
    subjects: Sequence[ReportedRun],
    numbers: Callable[[ReportedRun], pl.DataFrame],
    only: Sequence[ReportedRun] = (),
) -> pl.DataFrame:
    """Put each run's numbers under its folder's name, with its model and its colour in the figures."""
    frames = [
        numbers(subject).with_columns(
            run=pl.lit(subject.name),
            model=pl.lit(subject.model),
            colour=pl.lit(subject.colour),
        )
        for subject in subjects
        if not only or subject in only
    ]
    return pl.concat(frames, how="vertical_relaxed").select("run", pl.exclude("run"))


def add_titles(numbers: pl.DataFrame, subjects: Sequence[ReportedRun]) -> pl.DataFrame:
    """Put each run's title in place of its name, and as `place` its number among the runs."""
    places = {subject.name: place for place, subject in enumerate(subjects)}
    numbers = numbers.with_columns(
        place=pl.col("run").replace_strict(places, return_dtype=pl.Int64)
    )
    runs = pl.selectors.by_name("run", "against", require_all=False)
    return numbers.with_columns(runs.replace({subject.name: subject.title for subject in subjects}))
