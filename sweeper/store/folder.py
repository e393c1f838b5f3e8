"""A place that holds files, written whole or not at all: a directory or an object store."""

import logging
import os
import tempfile
import threading
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any, Protocol, TypeVar, cast

import tenacity

from sweeper.core.errors import InputError, RunError, first_line

log = logging.getLogger(__name__)

T = TypeVar("T")
Contents = bytes | Iterable[bytes]
"""A file's bytes: at once, or in pieces that need not all fit in memory."""


class Folder(Protocol):
    """Every failure is an OSError; a missing file is a FileNotFoundError."""

    def names(self, directory: str = "") -> list[str]: ...

    def read(self, name: str) -> bytes: ...

    def write(self, name: str, data: Contents, makes_folder: bool = True) -> None: ...

    def create(self, name: str, data: bytes) -> None:
        """Write a file that must be new, or raise FileExistsError."""

    def delete(self, name: str) -> None: ...


def open_folder(location: str | os.PathLike[str]) -> Folder:
    text = os.fspath(location)
    scheme, is_url, rest = text.partition("://")
    if not is_url or scheme == "file":
        return LocalFolder(Path(rest if is_url else text).expanduser())
    if scheme not in ("s3", "gs"):
        raise InputError(f"Cannot use '{text}': a run folder is a path, s3://... or gs://...")
    return ObjectFolder(text)


class LocalFolder:
    def __init__(self, path: Path) -> None:
        self.path = path

    def __str__(self) -> str:
        return str(self.path)

    def names(self, directory: str = "") -> list[str]:
        try:
            names = os.listdir(self.path / directory)
        except FileNotFoundError:
            return []
        return sorted(name for name in names if not name.endswith(".tmp"))

    def read(self, name: str) -> bytes:
        return (self.path / name).read_bytes()

    def write(self, name: str, data: Contents, makes_folder: bool = True) -> None:
        path = self.path / name
        if makes_folder:
            _make_folder(path.parent)
        temporary = path.with_name(f".{uuid.uuid4().hex}.tmp")
        _write_new(temporary, data)
        try:
            temporary.replace(path)
        finally:
            temporary.unlink(missing_ok=True)
        with suppress(OSError):  # some network mounts cannot sync a directory
            directory = os.open(path.parent, os.O_RDONLY)
            try:
                os.fsync(directory)
            finally:
                os.close(directory)

    def create(self, name: str, data: bytes) -> None:
        _make_folder((path := self.path / name).parent)
        _write_new(path, data)

    def delete(self, name: str) -> None:
        (self.path / name).unlink(missing_ok=True)


def _make_folder(path: Path) -> None:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except FileExistsError:
        raise NotADirectoryError(f"{path} is a file") from None


def _write_new(path: Path, data: Contents) -> None:
    with path.open("xb", buffering=0) as file:
        try:
            for piece in [data] if isinstance(data, bytes) else data:
                left = memoryview(piece)
                while left:
                    left = left[file.write(left) :]
            os.fsync(file.fileno())
        except BaseException:
            path.unlink()
            raise


class ObjectFolder:
    def __init__(self, url: str) -> None:
        from obstore.store import from_url

        self._url = url.rstrip("/")
        endpoint = os.environ.get("AWS_ENDPOINT_URL") or os.environ.get("AWS_ENDPOINT", "")
        with self._translate_errors():
            self._store = cast(Any, from_url)(
                self._url,
                client_options={"allow_http": endpoint.startswith("http://"), "timeout": "120s"},
                retry_config={"max_retries": 2, "retry_timeout": timedelta(seconds=10)},
            )
        # obstore reads it as a URL: it drops what follows # or ?, and decodes %20. Two addresses
        # would then name one folder.
        place = f"{self._store.config['bucket']}/{self._store.prefix or ''}".rstrip("/")
        if place != self._url.partition("://")[2]:
            raise InputError(
                f"Cannot use {url!r}: the store would take it for {place!r}. Choose an address "
                "with no #, ?, % or .. in it, and no space at its end."
            )

    def __str__(self) -> str:
        return self._url

    def names(self, directory: str = "") -> list[str]:
        with self._translate_errors():
            listing = self._store.list_with_delimiter(directory or None)
        paths = [*listing["common_prefixes"], *(entry["path"] for entry in listing["objects"])]
        return sorted(path.rstrip("/").rpartition("/")[2] for path in paths)

    def read(self, name: str) -> bytes:
        with self._translate_errors():
            return bytes(self._store.get(name).bytes())

    def write(self, name: str, data: Contents, makes_folder: bool = True) -> None:
        with self._translate_errors():
            if isinstance(data, bytes):
                self._store.put(name, data)
                return
            with tempfile.TemporaryFile() as file:
                file.writelines(data)
                file.seek(0)
                self._store.put(name, file)

    def create(self, name: str, data: bytes) -> None:
        with self._translate_errors():
            self._store.put(name, data, mode="create")

    def delete(self, name: str) -> None:
        with suppress(FileNotFoundError), self._translate_errors():
            self._store.delete(name)

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        from obstore import exceptions

        try:
            yield
        except exceptions.AlreadyExistsError as error:
            raise FileExistsError(first_line(error)) from None
        except exceptions.BaseError as error:
            raise OSError(first_line(error)) from None


def describe_error(error: OSError) -> str:
    return error.strerror or first_line(error)


def retry_action(
    action: Callable[[], T], folder: Folder, seconds: float, stop: threading.Event
) -> T:
    """Wait out a full disk or an outage, unless the run is being stopped."""

    def warn(state: tenacity.RetryCallState) -> None:
        error: Any = state.outcome and state.outcome.exception()
        left = seconds - (state.seconds_since_start or 0)
        log.warning(
            "Cannot write to %s: %s. Trying for %.0f s more.", folder, describe_error(error), left
        )

    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception_type(OSError),
        stop=tenacity.stop_after_delay(seconds) | tenacity.stop_when_event_set(stop),
        wait=tenacity.wait_exponential(0.25, max=15),
        sleep=tenacity.sleep_using_event(stop),
        before_sleep=warn,
        reraise=True,
    )
    try:
        return retrying(action)
    except OSError as error:
        raise RunError(
            f"Cannot write to {folder}: {describe_error(error)}. What was stored is safe; "
            "the same command resumes."
        ) from None
