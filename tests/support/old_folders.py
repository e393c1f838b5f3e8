"""The run folders of each format that are kept in tests/fixtures."""

import shutil

import polars as pl
import pytest

from sweeper.store.columns import digest, to_parquet
from tests.support.helpers import ROOT

FIXTURES = ROOT / "tests" / "fixtures"
each_format = pytest.mark.parametrize("version", [1, 2, 3])


def copy_of(version, tmp_path):
    return shutil.copytree(FIXTURES / f"format-{version}", tmp_path / "run")


def assert_whole(opened, version, without=()):
    expected = pl.read_ndjson(FIXTURES / f"format-{version}.jsonl").drop(without)
    assert opened.results().select(expected.columns).to_dicts() == expected.to_dicts()


def misplaced(folder, change):
    """A format-1 part as another run would have written it."""
    data = to_parquet(change(pl.read_parquet(min((folder / "attempts").iterdir()))))
    return f"-{digest(data)}.parquet", data
