"""Reads the folders of earlier formats as if they were today's.

Format 1's files do not say which run wrote them, nor its attempts which pair they are of.
Formats 1 and 2 hold absolute paths, leave unsaid what a job's defaults meant, gave some text
other ids, and did not list a report's files.
"""

import base64
import hashlib
import html
import json
import logging
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import polars as pl

from sweeper.core.engine import ROUNDING
from sweeper.core.privacy import PATH_KEYS, public_ladder, public_path, redact, section_of
from sweeper.core.text import make_visible
from sweeper.store.budget import BudgetSchedule
from sweeper.store.columns import digest
from sweeper.store.file_names import Part, TaskFile, list_parts, list_task_files
from sweeper.store.folder import Folder, LocalFolder
from sweeper.store.local_paths import recall_paths
from sweeper.store.manifest import FORMAT_VERSION, Manifest, make_run_id

log = logging.getLogger(__name__)

Keys = dict[str, Any]
"""A manifest as its file holds it."""

WITHDRAWN = -1
"""The level of an attempt that does not count, as its budget was taken back."""

_EXPONENT = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+")
_TABLE = re.compile(r"\.(csv|tsv|tab|(nd)?jsonl?|parquet|pq|xls[xm])(\.gz)?$", re.IGNORECASE)
_LEASE_HOLDER = re.compile(r"(process \d+ on )[\w.-]*\w")
_MARGINS = {"float32": 1e-4, "float16": 0.03125, "bfloat16": 0.25}
_ENCODED_WHOLE = 2
"""The first version of the encoding that took an input whole, and not piece by piece."""

_PAGE = re.compile(
    r"\s*<!doctype html>\n.{,500}<title>Reachability: .*<h1>How far prompts can steer .*</html>",
    re.S,
)
_DOWNLOAD = re.compile(r'download="([\w.]+)" href="data:[^;"]+;base64,([^"]*)"')
_PICTURE = re.compile(r' src="data:image/png;base64,([^"]*)"')
_BLANK_CHARTS = (
    *("epsilon", "epsilon_by_state_length", "epsilon_by_target_length", "log_epsilon"),
    *("k_by_base_loss", "k_by_base_rank", "prompt_tokens", "epsilon_by_budget"),
)
"""With no data these get their files, but no place on the page."""
_BLANK_FILES = {
    "csv": re.compile(rb'\A"run"(,"\w+")+\n\Z'),
    "png": re.compile(rb"IHDR\0\0\x03\x84\0\0\0\x96.*Matplotlib", re.S),  # 900 by 150 pixels
    "pdf": re.compile(rb"/MediaBox \[ 0 0 432 72 \].*Matplotlib", re.S),
}
_TABLE_HEADING = "ε(k), with its 95% interval."
_SECONDS_TO_WRITE = 60


def migrate_manifest(keys: Keys) -> Manifest:
    """Return a manifest of any format with today's keys. Its version stays until it is saved."""
    if keys["format_version"] == FORMAT_VERSION:
        return Manifest.model_validate(keys | {"local_paths": recall_paths(keys["run_id"])})
    if keys["format_version"] == 1:
        keys["format_1"] = {"budget": keys.get("budget"), "files": None}
    imported = keys.pop("imported_path", None)
    keys["local_paths"] = {"imported": imported} if imported else {}
    keys["encoding"] = 2 if keys.get("template") else 1
    if keys.get("job") is not None:
        _migrate_job(keys)
    return Manifest.model_validate(keys)


def _migrate_job(keys: Keys) -> None:
    job, model, identity = keys["job"], keys["model"], keys["identity"]
    keys["template"] = (keys.get("template") or {}) | {"reply_header": "", "marker_ids": []}
    (identity.get("tries") or {}).pop("grows", None)
    if keys.get("format_1") is not None:
        job["ladder"] = _parse_exponents(job["ladder"])
    _write_out_defaults(keys)
    keys["local_paths"] = _hide_paths(job)
    identity["strategy"] = public_ladder(identity["strategy"])
    if "model" in keys["local_paths"]:
        model["name"] = job["model"]
        identity["model"] = f"{job['model']} at {identity['model'].rpartition(' at ')[2]}"
    if model.get("probe"):
        model["probe_tolerance"] = ROUNDING[model["dtype"]]
    if (model.get("base") or "").startswith("/"):
        model["base"] = public_path(model["base"])


def _write_out_defaults(keys: Keys) -> None:
    job, identity, margin = keys["job"], keys["identity"], keys["identity"]["min_margin"]
    keys["defaults"] = defaults = {}
    if job["bos"] is None and not job["prompt"]["placement"].startswith("chat"):
        job["bos"] = defaults["bos"] = identity["bos"]
    if not job["prompt"]["typeable"]:
        defaults["prompt.typeable"] = False
    if job.setdefault("max_k", 10) == 10:
        defaults["max_k"] = 10
    if margin in (_MARGINS["float32"], _MARGINS[identity["dtype"]]):
        defaults["min_margin"] = margin


def _hide_paths(job: dict[str, Any]) -> dict[str, str]:
    """Cut a job's paths down to their last name, and return them. Format 1's may be relative."""
    paths = {}
    for key in PATH_KEYS:
        section, name = section_of(job, key)
        value = section.get(name) or ""
        is_a_file = name in ("file", "corpus") and value not in ("", "<pairs>")
        if is_a_file or value.startswith(("/", ".", "~")):
            paths[key], section[name] = value, public_path(value)
    if job["ladder"] != public_ladder(job["ladder"]):
        paths["ladder"] = json.dumps(job["ladder"])
    job |= {"out": None, "search_path": None, "ladder": public_ladder(job["ladder"])}
    return paths


def _parse_exponents(value: Any) -> Any:
    """Turn text such as 1e-3 into numbers, at any depth."""
    # Format 1 holds a job file's 1e-3 as text.
    if isinstance(value, dict):
        return {key: _parse_exponents(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_parse_exponents(item) for item in value]
    return float(value) if isinstance(value, str) and _EXPONENT.fullmatch(value) else value


def migrate_run(folder: Folder, manifest: Manifest, pairs: bytes) -> Manifest:
    """Add to a migrated manifest what only the folder's other files show."""
    if manifest.format_version == FORMAT_VERSION:
        return manifest
    if manifest.job is not None and _was_wrapped(manifest.job["pairs"].get("corpus"), pairs):
        job = manifest.job | {"pairs": manifest.job["pairs"] | {"wrapped": True}}
        defaults = manifest.defaults | {"pairs.wrapped": True}
        manifest = manifest.update({"job": job, "defaults": defaults})
    if manifest.format_version == 1 and _is_mixed(folder, manifest, pairs):
        log.warning(
            "%s holds the work of more than one run, and format 1 does not say which is whose. "
            "None of it counts. Take the stray files out, or resume to do it all again.",
            folder,
        )
        manifest = manifest.update({"format_1": {"budget": manifest.budget, "files": []}})
    return manifest


def _was_wrapped(corpus: str | None, pairs: bytes) -> bool:
    # Formats 1 and 2 joined a text file's lines unasked. All its spans then lie on line 1.
    if not pairs or not corpus or _TABLE.search(corpus):
        return False
    return pl.read_parquet(pairs, columns=["source"])["source"].str.contains(r":1:\d+$").all()


def upgrade(folder: Folder, manifest: Manifest) -> Manifest:
    """Return the manifest to save in today's format. A run of format 1 gets an id, and keeps its files."""
    fields: dict[str, Any] = {"format_version": FORMAT_VERSION}
    if manifest.run_id is None and (old := manifest.format_1) is not None:
        files = list(_list_files(folder)) if old.files is None else old.files
        fields |= {"run_id": make_run_id(), "format_1": {"budget": old.budget, "files": files}}
    return manifest.update(fields)


def warn_before_repeating(folder: Folder, manifest: Manifest) -> None:
    if manifest.format_1 is not None:
        log.warning(
            "%s began in format 1, which kept only the last budget. If that had been raised, "
            "the repeat can find other witnesses.",
            folder,
        )


def migrate_member(member: dict[str, Any]) -> None:
    """Bring a run's entry in a study's list to today's keys, in place. Its values are left whole."""
    if "values_digest" in member:
        return
    job = member["job"]
    _hide_paths(job)
    job["max_k"] = None if job["max_k"] == 10 else job["max_k"]
    job["prompt"]["typeable"] = job["prompt"]["typeable"] or None
    member["values_digest"] = digest(json.dumps(member["values"], sort_keys=True).encode())
    member["error"] = member["error"] and redact(_LEASE_HOLDER.sub(r"\1[host]", member["error"]))


def migrate_tasks(tasks: dict[str, Any]) -> None:
    """Give each task an allowance, in place."""
    # An exploration's tasks in format 1 have no allowance, so what they spent stands for it.
    for task in tasks.values():
        task.setdefault("allowance", task["model_tokens"])


def recover_probability() -> pl.Expr:
    """Give a witness's probability from its loss, which is all that format 1 and imports have."""
    return pl.coalesce("probability", (-pl.col("loss") * pl.col("y_ids").list.len()).exp())


def was_encoded_whole(manifest: Manifest) -> bool:
    """Whether each input was encoded as one text. Such a run may resume with the ids that it has."""
    return manifest.encoding >= _ENCODED_WHOLE


def may_have_other_ids(
    manifest: Manifest,
    rows: pl.DataFrame,
    *,
    has_text: bool,
    is_plain: bool,
    adds_space: bool,
    spell_reply: Callable[[str], str] | None,
) -> bool:
    """Whether a run's text is of a kind on which its encoding and today's can differ.

    `has_text` says that its pairs were typed, and `is_plain` that it has no template. `adds_space`
    is its tokenizer's, and `spell_reply` gives a target as its chat template writes it.
    """
    if adds_space and (has_text or not is_plain):
        return True
    if not was_encoded_whole(manifest):
        return not is_plain or (has_text and bool(rows["x0"].str.ends_with(" ").any()))
    if not has_text or spell_reply is None:
        return False
    targets = pl.concat([rows["y"], rows["y_any"].explode()]).drop_nulls().unique()
    return any(spell_reply(target) != target for target in targets)


def hash_samples(files: Iterable[Path]) -> str:
    """Hash a model folder as formats 1 and 2 did: 256 blocks of each file."""
    sampled = hashlib.sha256()
    for path in files:
        size = path.stat().st_size
        with path.open("rb") as file:
            for start in range(0, size, max(1 << 16, size // 256)):
                file.seek(start)
                sampled.update(file.read(1 << 16))
    return sampled.hexdigest()[:40]


def make_attempt_defaults(manifest: Manifest, pair_ids: pl.Series) -> dict[str, pl.Expr]:
    """Return the columns that a part of format 1 lacks."""
    assert manifest.format_1 is not None, "only a run that began in format 1 has such parts"
    return {
        "pair_id": pl.lit(pair_ids).gather(pl.col("order")),
        "budgets": pl.lit(BudgetSchedule.of([manifest.format_1.budget]).tags[0]),
        "search_version": pl.lit(1 if manifest.is_sweep else None),
    }


def find_attempt_levels(manifest: Manifest) -> pl.Expr:
    """Give each attempt the level of its `budgets`, or `WITHDRAWN` if the manifest lacks them."""
    # Earlier releases let a budget be lowered, and left the larger one's attempts in the log.
    levels = {tag: level for level, tag in enumerate(manifest.schedule.tags)}
    return pl.col("budgets").replace_strict(levels, default=WITHDRAWN, return_dtype=pl.Int16)


def is_adopted(manifest: Manifest, file: Part | TaskFile) -> bool:
    """Whether a file that names no run belongs to this one."""
    old = manifest.format_1
    return old is not None and (old.files is None or file.name in old.files)


def is_in_doubt(manifest: Manifest, file: Part | TaskFile) -> bool:
    """Whether a file may be the run's, though it was set aside with all others of a mixed folder."""
    return file.run_id is None and manifest.format_1 is not None and manifest.format_1.files == []


def _is_mixed(folder: Folder, manifest: Manifest, pairs: bytes) -> bool:
    """Whether the files contradict each other or the pairs, as those of two runs do."""
    if manifest.kind == "explore":
        results: dict[str, object] = {}
        tasks = (task for data in _read_files(folder) for task in json.loads(data).items())
        return any(results.setdefault(key, result) != result for key, result in tasks)
    outcome = pl.struct("method", "k", "rank", "prompt_ids", "witness_k").hash()
    is_base = (pl.col("k") == 0) & pl.col("error").is_null()
    columns = ("order", "attempt", outcome.alias("outcome"), pl.when(is_base).then("model_tokens"))
    if not (
        frames := [pl.scan_parquet(data).select(columns).collect() for data in _read_files(folder)]
    ):
        return False
    attempts = pl.concat(frames).unique()
    length = pl.col("x0_ids").list.len() + pl.col("y_ids").list.len() - 1
    lengths = pl.scan_parquet(pairs).select("order", length=length).unique("order").collect()
    known = attempts.join(lengths, on="order")
    if known.height < attempts.height or known["order", "attempt"].is_duplicated().any():
        return True
    if manifest.is_imported:
        return False
    # The pass with no prompt cost exactly its pair's length.
    fixed = 0 if manifest.layout is None else len(manifest.layout)
    return bool((known["model_tokens"] != known["length"] + fixed).any())


def _list_files(folder: Folder) -> dict[str, str]:
    """List the files that name no run, each with the hash in its name."""
    files: list[Part | TaskFile] = [*list_parts(folder), *list_task_files(folder)]
    return {file.name: file.digest for file in files if file.run_id is None}


def _read_files(folder: Folder) -> Iterator[bytes]:
    for name, expected in _list_files(folder).items():
        with suppress(FileNotFoundError):  # merged meanwhile
            if digest(data := folder.read(name)) == expected:
                yield data


def recognise_report(folder: Folder) -> dict[str, str]:
    """Return by name the digests of a report that has no list of its files.

    They are told by the copies that its page holds.
    """
    try:
        page_file = folder.read("index.html")
    except (FileNotFoundError, IsADirectoryError):
        return {}
    if not _PAGE.fullmatch(page := page_file.decode(errors="replace")):
        return {}
    digests = {}
    for name, is_ours in _list_candidates(page):
        with suppress(FileNotFoundError, IsADirectoryError):
            if is_ours(data := folder.read(name)):
                digests[name] = digest(data)
    if digests and not _page_is_later(folder, list(digests)):
        digests["index.html"] = digest(page_file)
    return digests


def _list_candidates(page: str) -> Iterator[tuple[str, Callable[[bytes], object]]]:
    """List the files that a report with this page may have, each with a test of its contents."""
    pictures = set(_PICTURE.findall(page))
    for name, copy in _DOWNLOAD.findall(page):
        yield name, _is_among({copy})
        if name.endswith(".pdf"):
            yield f"{name.removesuffix('.pdf')}.png", _is_among(pictures)
    for chart in _BLANK_CHARTS:
        for suffix, pattern in _BLANK_FILES.items():
            yield f"{chart}.{suffix}", pattern.search
    yield "table.md", lambda data: _says_no_more(data.decode(errors="replace"), page)


def _is_among(copies: set[str]) -> Callable[[bytes], bool]:
    return lambda data: base64.b64encode(data).decode() in copies


def _says_no_more(markdown: str, page: str) -> bool:
    """Whether each cell, heading and list item of the Markdown is also on the page."""
    elements = re.findall(r"<(?:td|th|li|h2|summary)>([^<]*)", page)
    texts = {make_visible(html.unescape(text), spaces=False) for text in elements}
    texts |= {text.rpartition(", in the folder ")[2] for text in texts}
    for line in markdown.splitlines():
        parts = line[2:-2].split(" | ") if line.startswith("| ") else [line]
        for part in parts:
            text = re.sub(r"\\(.)", r"\1", re.sub(r"^(## |- |Warning: )", "", part))
            if text not in texts and text not in ("", "---:", _TABLE_HEADING):
                return False
    return bool(markdown)


def _page_is_later(folder: Folder, others: list[str]) -> bool:
    """Tell whether the page was changed well after the other files."""
    # Nothing holds a copy of the page itself, so only its time can show an edit inside it.
    if not isinstance(folder, LocalFolder):
        return False
    page, *times = ((folder.path / name).stat().st_mtime for name in ("index.html", *others))
    return page > max(times) + _SECONDS_TO_WRITE
