"""Recognises the files of a report that has no list of them, by the copies that its page holds."""

import base64
import html
import re
from collections.abc import Callable, Iterator
from contextlib import suppress

from sweeper.core.text import make_visible
from sweeper.store.columns import digest
from sweeper.store.folder import Folder, LocalFolder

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


def recognise_report(folder: Folder) -> dict[str, str]:
    """Return the digest of each file that can be told to be a report's, by its name."""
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
