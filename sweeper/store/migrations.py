"""Reads the folders of earlier formats as if they were today's.

Format 1's files do not say which run wrote them, nor its attempts which pair they are of.
Formats 1 and 2 hold absolute paths, and leave unsaid what a job's defaults meant.
"""

import hashlib
import json
import logging
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import polars as pl

from sweeper.core.engine import ROUNDING
from sweeper.core.privacy import PATH_KEYS, public_ladder, public_path, redact, section_of
from sweeper.store.budgets import tags
from sweeper.store.columns import digest
from sweeper.store.folder import Folder
from sweeper.store.found import FoundFile, list_found
from sweeper.store.parts import Part, list_parts

log = logging.getLogger(__name__)

Manifest = dict[str, Any]

_EXPONENT = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+")
_TABLE = re.compile(r"\.(csv|tsv|tab|(nd)?jsonl?|parquet|pq|xls[xm])(\.gz)?$", re.IGNORECASE)
_LEASE_HOLDER = re.compile(r"(process \d+ on )[\w.-]*\w")
_MARGINS = {"float32": 1e-4, "float16": 0.03125, "bfloat16": 0.25}


def migrate_manifest(manifest: Manifest) -> None:
    """Bring a manifest of format 1 or 2 to today's keys, in place. Its version stays."""
    if manifest["format_version"] == 1:
        manifest["format_1"] = {"budget": manifest["budget"], "files": None}
    imported = manifest.pop("imported_path", None)
    manifest["local_paths"] = {"imported": imported} if imported else {}
    manifest["encoding"] = 2 if manifest["template"] else 1
    if (job := manifest["job"]) is None:
        return
    template = manifest["template"] or {"chat": None, "default_system": None}
    manifest["template"] = template | {"reply_header": "", "marker_ids": []}
    (manifest["identity"].get("tries") or {}).pop("grows", None)
    if manifest["format_1"] is not None:
        job["ladder"] = _exponents_as_numbers(job["ladder"])
    _write_out_defaults(manifest)
    manifest["local_paths"] = _hide_paths(job)
    model, identity = manifest["model"], manifest["identity"]
    identity["strategy"] = public_ladder(identity["strategy"])
    if "model" in manifest["local_paths"]:
        model["name"] = job["model"]
        identity["model"] = f"{job['model']} at {identity['model'].rpartition(' at ')[2]}"
    if model.get("probe"):
        model["probe_tolerance"] = ROUNDING[model["dtype"]]
    if (model.get("base") or "").startswith("/"):
        model["base"] = public_path(model["base"])


def _write_out_defaults(manifest: Manifest) -> None:
    job, identity, margin = (
        manifest["job"],
        manifest["identity"],
        manifest["identity"]["min_margin"],
    )
    manifest["defaults"] = defaults = {}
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


def _exponents_as_numbers(value: Any) -> Any:
    """Format 1 holds a job file's 1e-3 as text."""
    if isinstance(value, dict):
        return {key: _exponents_as_numbers(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_exponents_as_numbers(item) for item in value]
    return float(value) if isinstance(value, str) and _EXPONENT.fullmatch(value) else value


def migrate_run(folder: Folder, manifest: Manifest, pairs: bytes) -> None:
    """Add to a migrated manifest what only the folder's other files show."""
    _write_out_wrapping(manifest, pairs)
    if manifest["format_version"] == 1 and _is_mixed(folder, manifest, pairs):
        log.warning(
            "%s holds the work of more than one run, and format 1 does not say which is whose. "
            "None of it counts. Take the stray files out, or resume to do it all again.",
            folder,
        )
        manifest["format_1"]["files"] = []


def warn_before_repeating(folder: Folder, manifest: Manifest) -> None:
    if manifest["format_1"] is not None:
        log.warning(
            "%s began in format 1, which kept only the last budget. If that had been raised, "
            "the repeat can find other witnesses.",
            folder,
        )


def _write_out_wrapping(manifest: Manifest, pairs: bytes) -> None:
    """Formats 1 and 2 joined a text file's lines unasked. All its spans then lie on line 1."""
    spec = (manifest["job"] or {}).get("pairs", {})
    if pairs and spec.get("corpus") and not _TABLE.search(spec["corpus"]):
        sources = pl.read_parquet(pairs, columns=["source"])["source"]
        if sources.str.contains(r":1:\d+$").all():
            spec["wrapped"] = manifest["defaults"]["pairs.wrapped"] = True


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
    """An exploration's tasks in format 1 have no allowance, so what they spent stands for it."""
    for task in tasks.values():
        task.setdefault("allowance", task["model_tokens"])


def sample_hash(files: Iterable[Path]) -> str:
    """What formats 1 and 2 knew a model folder by: 256 blocks of each file."""
    sampled = hashlib.sha256()
    for path in files:
        size = path.stat().st_size
        with path.open("rb") as file:
            for start in range(0, size, max(1 << 16, size // 256)):
                file.seek(start)
                sampled.update(file.read(1 << 16))
    return sampled.hexdigest()[:40]


def attempt_defaults(manifest: Manifest, pair_ids: pl.Series) -> dict[str, pl.Expr]:
    return {
        "pair_id": pl.lit(pair_ids).gather(pl.col("order")),
        "budgets": pl.lit(tags([manifest["format_1"]["budget"]])[0]),
        "search_version": pl.lit(1 if manifest["kind"] == "sweep" else None),
    }


def adopt_files(folder: Folder, manifest: Manifest) -> Manifest:
    """The key with which a run of format 1 keeps its files, none of which changes."""
    files = manifest["format_1"]["files"]
    return {**manifest["format_1"], "files": list(_files(folder)) if files is None else files}


def is_adopted(manifest: Manifest, file: Part | FoundFile) -> bool:
    """Whether a file that names no run belongs to this one."""
    adopted = manifest["format_1"]
    return adopted is not None and (adopted["files"] is None or file.name in adopted["files"])


def is_in_doubt(manifest: Manifest, file: Part | FoundFile) -> bool:
    """Whether a file may be the run's, though it was set aside with all others of a mixed folder."""
    adopted = manifest["format_1"]
    return file.run_id is None and adopted is not None and adopted["files"] == []


def _is_mixed(folder: Folder, manifest: Manifest, pairs: bytes) -> bool:
    """Whether the files contradict each other or the pairs, as those of two runs do."""
    if manifest["kind"] == "explore":
        results: dict[str, object] = {}
        tasks = (task for data in _contents(folder) for task in json.loads(data).items())
        return any(results.setdefault(key, result) != result for key, result in tasks)
    outcome = pl.struct("method", "k", "rank", "prompt_ids", "witness_k").hash()
    is_base = (pl.col("k") == 0) & pl.col("error").is_null()
    columns = ("order", "attempt", outcome.alias("outcome"), pl.when(is_base).then("model_tokens"))
    if not (
        frames := [pl.scan_parquet(data).select(columns).collect() for data in _contents(folder)]
    ):
        return False
    attempts = pl.concat(frames).unique()
    length = pl.col("x0_ids").list.len() + pl.col("y_ids").list.len() - 1
    lengths = pl.scan_parquet(pairs).select("order", length=length).unique("order").collect()
    known = attempts.join(lengths, on="order")
    if known.height < attempts.height or known["order", "attempt"].is_duplicated().any():
        return True
    if manifest["kind"] == "import":
        return False
    # The pass with no prompt cost exactly its pair's length.
    fixed = sum(len(manifest["layout"][name]) for name in ("lead", "middle", "end"))
    return bool((known["model_tokens"] != known["length"] + fixed).any())


def _files(folder: Folder) -> dict[str, str]:
    """The hash that each one's name holds."""
    files: list[Part | FoundFile] = [*list_parts(folder), *list_found(folder)]
    return {file.name: file.digest for file in files if file.run_id is None}


def _contents(folder: Folder) -> Iterator[bytes]:
    for name, expected in _files(folder).items():
        with suppress(FileNotFoundError):  # merged meanwhile
            if digest(data := folder.read(name)) == expected:
                yield data
