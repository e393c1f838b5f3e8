"""The results of finished tasks, for the kinds of run that have no log of attempts."""

import json
import logging
from typing import Any

from sweeper.store.columns import digest
from sweeper.store.directory import Writer
from sweeper.store.file_names import TaskFile, list_task_files
from sweeper.store.migrations import migrate_tasks
from sweeper.store.reader import StoredRun

log = logging.getLogger(__name__)


def read_tasks(run: StoredRun) -> dict[str, Any]:
    files, stored = list_task_files(run.folder), {}
    run.warn_of_strangers([file for file in files if not run.owns(file)])
    for file in filter(run.owns, files):
        if digest(data := run.folder.read(file.name)) == file.digest:
            stored.update(tasks := json.loads(data))
            if file.run_id is None:
                migrate_tasks(tasks)
        else:
            log.warning("%s/%s is damaged; its work is redone.", run.folder, file.name)
    return stored


class TaskLog:
    """Holds the results of finished tasks by key, and stores the new ones at each commit."""

    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self.results = writer.persist(lambda: read_tasks(writer.run))
        self._unsaved: dict[str, Any] = {}

    def add(self, key: str, result: Any) -> None:
        self.results[key] = self._unsaved[key] = result

    def commit(self) -> None:
        if self._unsaved:
            data = json.dumps(self._unsaved).encode()
            file = TaskFile(self._writer.run.manifest.run_id, digest(data))
            self._writer.persist(lambda: self._writer.folder.write(file.name, data))
            self._unsaved = {}
