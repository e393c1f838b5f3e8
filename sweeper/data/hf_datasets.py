"""Streams the text of a Hugging Face data set at one commit, from the hub or from the cache."""

import logging
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

import polars as pl
from huggingface_hub import DatasetCard, constants, errors, hf_hub_download, try_to_load_from_cache
from huggingface_hub.file_download import repo_folder_name

from sweeper.config.job import Dataset
from sweeper.core.errors import InputError, first_line, format_suggestion
from sweeper.core.privacy import is_local
from sweeper.engines.patching import patch_attributes
from sweeper.model.hub import explain_disk_error, fall_back_to_cache, retry_transient

log = logging.getLogger(__name__)

PROGRESS_BYTES = 1 << 30
"""How much of a data set's text is read between two lines of the log."""
_CARD = "README.md"


class NotACorpus(InputError):
    """A data set lacks the column of text."""


@retry_transient
def resolve_dataset(spec: Dataset) -> str | None:
    """Find the commit that a data set's `revision` names on the hub; None for a folder or a bucket.

    With no hub to ask, it is the commit that the hub last gave for that revision.
    """
    if (repository := _find_repository(spec)) is None:
        if spec.revision:
            raise InputError(f"The dataset '{spec.path}' is not on the hub, so it has no revision.")
        return None
    revision = spec.revision or "main"
    if re.fullmatch("[0-9a-f]{40}", revision):
        return revision
    with _explain_failures(spec) as is_offline:
        if not is_offline:
            try:  # either way, the client notes the commit in its cache
                card = hf_hub_download(repository, _CARD, repo_type="dataset", revision=revision)
                return Path(card).parent.name
            except errors.RemoteEntryNotFoundError as error:
                return str(error.response.headers[constants.HUGGINGFACE_HEADER_X_REPO_COMMIT])
        folder = repo_folder_name(repo_id=repository, repo_type="dataset")
        if not (ref_file := Path(constants.HF_HUB_CACHE, folder, "refs", revision)).is_file():
            raise _not_cached_error(spec, repository, revision)
        return ref_file.read_text().strip()


@retry_transient
def fetch_dataset(spec: Dataset) -> None:
    """Download a data set whole, since a stream leaves nothing in the cache."""
    commit = resolve_dataset(spec)
    with _explain_failures(spec) as is_offline:
        _load(spec, commit, is_offline, may_stream=False)


def _find_repository(spec: Dataset) -> str | None:
    """Return the data set's id on the hub, or None if it is elsewhere."""
    name = spec.path.removeprefix("hf://datasets/")
    return None if is_local(spec.path) or name.count("/") > 1 else name


@contextmanager
def _explain_failures(spec: Dataset) -> Iterator[bool]:
    """Turn failures into an InputError. Yields whether only the cache can be used."""
    import datasets

    with fall_back_to_cache(_find_repository(spec) or spec.path, is_dataset=True) as is_cut_off:
        is_offline = is_cut_off or constants.HF_HUB_OFFLINE or datasets.config.HF_HUB_OFFLINE
        replacements = [
            (datasets.config, "HF_HUB_OFFLINE", is_offline),
            (datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False),  # it tells a third host the name
            (datasets.load, "CachedDatasetModuleFactory", _refuse_latest_cached),
        ]
        try:
            with patch_attributes(replacements):
                yield is_offline
        except InputError:
            raise
        except Exception as error:  # the hub, the file system and each format raise their own kinds
            why = explain_disk_error(error) or first_line(error)
            raise InputError(f"Cannot load the dataset '{spec.path}': {why}") from None


def _refuse_latest_cached(*_: Any, **__: Any) -> NoReturn:
    """Stop `datasets` from falling back on whatever revision it cached last."""
    raise FileNotFoundError


def _load(spec: Dataset, commit: str | None, is_offline: bool, may_stream: bool) -> Any:
    import datasets

    if commit and (repository := _find_repository(spec)):
        if (cached := _load_cached(spec, repository, commit)) is not None:
            return cached
        if is_offline:
            raise _not_cached_error(spec, repository, commit)
    streams = may_stream and not re.search(r"[\[+]", spec.split)  # a stream cannot be sliced
    path = os.path.expanduser(spec.path)
    return datasets.load_dataset(
        path, spec.name, split=spec.split, revision=commit, streaming=streams
    )


def _load_cached(spec: Dataset, repository: str, commit: str) -> Any:
    """Load the split from this very commit's files, or return None if they were not fetched."""
    from datasets.packaged_modules.cache.cache import Cache

    configuration = spec.name or _find_default_configuration(repository, commit)
    for folder in _list_cached_folders(repository):
        if (folder.parent.parent.name, folder.name) == (configuration, commit):
            return Cache(
                repo_id=repository,
                dataset_name=repository.rpartition("/")[2],
                config_name=configuration,
                version=folder.parent.name,
                hash=commit,
            ).as_dataset(spec.split)
    return None


def _list_cached_folders(repository: str) -> list[Path]:
    """List the data set's folders in the cache, each as configuration/version/commit."""
    import datasets

    *owner, name = repository.split("/")
    folder = "___".join([*owner, datasets.naming.camelcase_to_snakecase(name)])
    return sorted(
        Path(datasets.config.HF_DATASETS_CACHE, folder).expanduser().glob("*/*/" + "?" * 40)
    )


def _find_default_configuration(repository: str, commit: str) -> str:
    """Name the configuration that the hub would give; `datasets` would take any cached one."""
    from datasets.info import DatasetInfosDict
    from datasets.utils.metadata import MetadataConfigs

    path = try_to_load_from_cache(repository, _CARD, revision=commit, repo_type="dataset")
    if not isinstance(path, str):
        return "default"
    card = DatasetCard.load(path).data
    described = list(DatasetInfosDict.from_dataset_card_data(card))
    chosen = MetadataConfigs.from_dataset_card_data(card).get_default_config_name()
    return str(chosen or (described[0] if len(described) == 1 else "default"))


def _not_cached_error(spec: Dataset, repository: str, revision: str) -> InputError:
    cached = [
        f"{path.parent.parent.name} at {path.name}" for path in _list_cached_folders(repository)
    ]
    return InputError(
        f"The dataset '{spec.path}' ({spec.name or 'its default configuration'}) is not in the cache "
        f"at the revision {revision}. Get it with 'sweeper fetch'"
        + (
            f", or choose by pairs.dataset.name and revision from: {', '.join(cached)}."
            if cached
            else "."
        )
    )


def stream_dataset(spec: Dataset) -> Callable[[], Iterator[pl.Series]]:
    """Return a function that streams the text column from its start, a batch at a time."""
    commit = resolve_dataset(spec)  # once, so that both passes read the same rows
    whole_split = re.split(r"[\[+]", spec.split)[0]

    def lines() -> Iterator[pl.Series]:
        rows = size = logged = 0
        with _explain_failures(spec) as is_offline:
            dataset = _load(spec, commit, is_offline, may_stream=True)
            for batch in dataset.with_format("arrow").iter(1000):
                yield (column := _read_text_column(spec, batch))
                rows += len(column)
                size += int(column.str.len_bytes().cast(pl.Int64).sum())
                if size >= logged + PROGRESS_BYTES:
                    logged = size
                    log.info(
                        "Read %s rows (%.1f GiB) of '%s'. Sampling reads it all twice; a split such "
                        "as '%s[:1%%]' takes less.",
                        *(f"{rows:,}", size / (1 << 30), spec.path, whole_split),
                    )

    return lines


def read_records(spec: Dataset, limit: int) -> list[dict[str, Any]]:
    """Read all the rows of a table, which may take `limit` bytes."""
    commit, records, size = resolve_dataset(spec), [], 0
    with _explain_failures(spec) as is_offline:
        for batch in (
            _load(spec, commit, is_offline, may_stream=True).with_format("arrow").iter(1000)
        ):
            if (size := size + batch.nbytes) > limit:
                raise InputError(
                    f"The dataset '{spec.path}' is more than the {limit:,} bytes that a table of "
                    "pairs may have. Slice its split, as in train[:1000]."
                )
            records += batch.to_pylist()
    return records


def _read_text_column(spec: Dataset, batch: Any) -> pl.Series:
    if spec.column not in batch.column_names:
        hint = format_suggestion(spec.column, batch.column_names)
        raise NotACorpus(f"The dataset '{spec.path}' has no column '{spec.column}'. {hint}")
    column = pl.Series(batch[spec.column])
    if column.dtype not in (pl.String, pl.Null):
        raise InputError(f"The column '{spec.column}' of '{spec.path}' does not hold text.")
    return column.cast(pl.String).fill_null("")
