"""Puts a report's files in a folder, and touches none there that a report did not write."""

import json
import os

from sweeper.core.errors import InputError
from sweeper.results.export import write_file
from sweeper.store.columns import digest
from sweeper.store.folder import Folder, describe_error, open_folder
from sweeper.store.migrations import recognise_report

Files = dict[str, bytes]
"""Contents by name."""

LISTING = "report-files.json"
_KEY = "written_by_sweeper_report"
_SUFFIXES = (".csv", ".html", ".md", ".pdf", ".png", ".tex")


def replace_report(files: Files, out: str) -> None:
    """Write the files and remove an earlier report's others, or refuse and change nothing."""
    folder, digests = open_folder(out), {name: digest(data) for name, data in files.items()}
    try:
        earlier = _find_earlier_files(folder)
        names = set(folder.names())
        in_the_way = [
            name
            for name in files
            if name not in earlier and _is_taken(folder, name, names, digests[name])
        ]
        if in_the_way:
            raise _make_refusal(folder, in_the_way)
        # With both versions listed, a report that is cut short can be written again.
        _write_listing(out, earlier, digests)
        for name in earlier.keys() - files.keys():
            folder.delete(name)
        for name, data in files.items():
            write_file(f"{out}/{name}", data)
        _write_listing(out, digests)
    except OSError as error:
        raise InputError(f"Cannot write {out}: {describe_error(error)}.") from None


def _find_earlier_files(folder: Folder) -> dict[str, str]:
    """Find the digests of the files that a report wrote, and that are still as it wrote them."""
    names = folder.names()
    if LISTING not in names:
        return recognise_report(folder)
    try:
        listed = {(name, hashed) for name, hashed in json.loads(folder.read(LISTING))[_KEY]}
    except (ValueError, KeyError, TypeError, IsADirectoryError):
        raise _make_refusal(folder, [LISTING]) from None
    # The list may come from someone else, so it gives no right to a path, or to a run's own files.
    return {
        name: hashed
        for name, hashed in listed
        if name in names
        and os.path.splitext(name)[1] in _SUFFIXES
        and _hash_file(folder, name) == hashed
    }


def _is_taken(folder: Folder, name: str, names: set[str], wanted: str) -> bool:
    """The file is read even if it is not among the `names`, as a file system may ignore case."""
    present = _hash_file(folder, name)
    return name in names if present is None else present != wanted


def _hash_file(folder: Folder, name: str) -> str | None:
    try:
        return digest(folder.read(name))
    except (FileNotFoundError, IsADirectoryError):
        return None


def _write_listing(out: str, *versions: dict[str, str]) -> None:
    listed = sorted({entry for digests in versions for entry in digests.items()})
    write_file(f"{out}/{LISTING}", json.dumps({_KEY: listed}).encode() + b"\n")


def _make_refusal(folder: Folder, names: list[str]) -> InputError:
    return InputError(
        f"The report would replace files in {folder} that are not as a report wrote them, as far "
        f"as can be told: {', '.join(sorted(names))}. Nothing was written. Move or delete them, or "
        "give 'sweeper report' another --out."
    )
