"""The unit of work that a driver hands to a replica."""

from collections.abc import Hashable
from typing import Protocol

from sweeper.core.batching import Work
from sweeper.core.engine import Engine
from sweeper.core.rules import Rules


class Task(Protocol):
    @property
    def key(self) -> Hashable:
        """No two tasks in flight share it."""

    def work(self, engine: Engine, rules: Rules) -> Work: ...
