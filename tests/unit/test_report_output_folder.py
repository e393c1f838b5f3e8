"""A report touches only files that a report wrote."""

import json
import os
import shutil

import pytest

from sweeper import InputError, open_run
from sweeper.report import output_folder
from sweeper.report.output_folder import LISTING
from sweeper.store.columns import digest
from tests.support.reports import FIXTURE, brief_report, imported
from tests.support.sweeps import files_of

NOTES = b"My own notes.\n"


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """A report with a figure, a figure that has no data, and a paired difference."""
    home = tmp_path_factory.mktemp("files")
    pairs = open_run(FIXTURE).pairs()["x0_ids", "y_ids"].rows()
    rows = [("a", state, "b", target, [7]) for state, target in pairs]
    runs = [imported(home / name, rows) for name in ("a_b|c.csv", "other.csv")]
    return brief_report(runs, home / "report", figures=["epsilon", "k_by_base_rank"])


@pytest.fixture(params=["listed", "with no list"])
def earlier(request, written, tmp_path):
    folder = shutil.copytree(written, tmp_path / "report")
    if request.param != "listed":
        (folder / LISTING).unlink()
    return folder


def report(out):
    return brief_report([open_run(FIXTURE)], out)


@pytest.mark.parametrize("name", ["index.html", "table.md", "table.tex", LISTING])
def test_a_users_file_in_the_way_is_refused_before_anything_is_written(tmp_path, name):
    (tmp_path / name).write_bytes(NOTES)
    with pytest.raises(InputError, match=f"{name}. Nothing was written.*another --out"):
        report(tmp_path)
    assert files_of(tmp_path) == {tmp_path / name: NOTES}


def test_a_users_other_files_stay(tmp_path):
    names = ("audit.csv", "study.pdf", "compression.png", "epsilon.csv", "notes.txt")
    for name in names:
        (tmp_path / name).write_bytes(NOTES)
    for _ in range(2):
        report(tmp_path)
        assert {(tmp_path / name).read_bytes() for name in names} == {NOTES}


def test_an_earlier_report_goes_but_for_what_the_user_made_of_it(earlier):
    shutil.copy(earlier / "epsilon.pdf", earlier / "figure_1.pdf")
    edited = earlier / "paired_difference.csv"
    edited.write_bytes(edited.read_bytes() + NOTES)
    report(earlier)
    names = {"index.html", "table.md", "table.tex", LISTING, "figure_1.pdf", edited.name}
    assert {path.name for path in earlier.iterdir()} == names
    assert "gpt2" in (earlier / "index.html").read_text()


@pytest.mark.parametrize("name", ["index.html", "table.md", "table.tex"])
def test_an_edited_file_of_a_report_is_not_replaced(earlier, name):
    (earlier / name).write_bytes((earlier / name).read_bytes() + NOTES)
    before = files_of(earlier)
    with pytest.raises(InputError, match=name):
        report(earlier)
    assert files_of(earlier) == before


def test_a_page_that_was_later_edited_inside_is_not_replaced(earlier):
    page = earlier / "index.html"
    page.write_bytes(page.read_bytes().replace(b"The curve", b"Our curve"))
    os.utime(page, (an_hour_on := page.stat().st_mtime + 3600, an_hour_on))
    with pytest.raises(InputError, match=r": index\.html\. "):
        report(earlier)


def test_a_report_that_was_cut_short_is_written_again(earlier, monkeypatch):
    write_file = output_folder.write_file

    def stopping(destination, data):
        if destination.endswith("index.html"):
            raise KeyboardInterrupt
        write_file(destination, data)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(output_folder, "write_file", stopping)
        brief_report([open_run(FIXTURE.with_name("format-2"))], earlier)
    assert "format-1" in (report(earlier) / "table.md").read_text()


def test_a_list_gives_no_right_to_other_folders_or_a_runs_own_files(tmp_path):
    listing = json.loads((report(out := tmp_path / "report") / LISTING).read_text())
    (entries,) = listing.values()
    for name in (names := ("../mine.csv", "pairs.parquet")):
        (out / name).write_bytes(NOTES)
        entries.append([name, digest(NOTES)])
    (out / LISTING).write_text(json.dumps(listing))
    report(out)
    assert [(out / name).read_bytes() for name in names] == [NOTES] * 2
