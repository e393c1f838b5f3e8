"""How far a running stage has come."""

import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass

from sweeper.execution.driver import Driver
from sweeper.execution.eta import EtaEstimator

_SAMPLE_SECONDS = 1.0


@dataclass(frozen=True, kw_only=True)
class Progress:
    """The state of one stage of a run. It is reported about once a second, and when it ends."""

    unit: str
    """What `done`, `total` and `failed` count, such as "pairs"."""
    done: int
    total: int
    failed: int
    tokens_per_second: float | None
    seconds_left: float | None
    replicas: int
    replicas_waiting: int
    replicas_lost: int
    is_last: bool
    """Whether the stage has ended, finished or not."""

    @property
    def figures(self) -> dict[str, float | None]:
        """The numbers alone, by name."""
        return {name: value for name, value in asdict(self).items() if name not in _LABELS}


_LABELS = ("unit", "is_last")
ProgressListener = Callable[[Progress], object]


class ProgressMeter:
    """Samples a driver's progress for those who listen."""

    def __init__(self, driver: Driver, listeners: Sequence[ProgressListener]) -> None:
        self._driver, self._listeners = driver, listeners
        self._eta, self._sample_at = EtaEstimator(), 0.0

    def sample(self, *, is_last: bool = False) -> None:
        now, driver, stage = time.monotonic(), self._driver, self._driver.stage
        if now < self._sample_at and not is_last:
            return
        self._sample_at = now + _SAMPLE_SECONDS
        self._eta.update(now, stage.remaining, driver.model_tokens)
        ready, waiting, lost = driver.count_replicas()
        progress = Progress(
            unit=stage.unit,
            done=stage.total - stage.remaining,
            total=stage.total,
            failed=driver.failed,
            tokens_per_second=self._eta.tokens_per_second,
            seconds_left=self._eta.seconds_left,
            replicas=ready,
            replicas_waiting=waiting,
            replicas_lost=lost,
            is_last=is_last,
        )
        for listener in self._listeners:
            listener(progress)
