"""Estimates how fast a run goes, and how long it has left."""

from collections import deque

_LEAST_SECONDS, _LEAST_FINISHED = 15, 5
_MOST_CHANGE = 0.02  # of the time left, in a second


class EtaEstimator:
    """Estimates the time left from a pair's mean cost and the token rate.

    Those two are steady, whereas pairs finish in bursts, the easy ones first.
    """

    def __init__(self) -> None:
        self.tokens_per_second: float | None = None
        self.seconds_left: float | None = None
        self._recent: deque[tuple[float, int]] = deque()
        self._start: tuple[float, int, int] | None = None

    def update(self, now: float, remaining: int, tokens: int) -> None:
        if not tokens:
            return
        # From after the first batches, which finish the pairs that need no prompt.
        started, left_then, tokens_then = self._start = self._start or (now, remaining, tokens)
        passed = now - self._recent[-1][0] if self._recent else 0
        self._recent.append((now, tokens))
        while now - self._recent[0][0] > max(20, (now - started) / 3):  # replicas come and go
            self._recent.popleft()
        since, tokens_before = self._recent[0]
        rate = (tokens - tokens_before) / (now - since) if now > since else None
        self.tokens_per_second, finished = rate, left_then - remaining
        if not (rate and remaining) or now - started < _LEAST_SECONDS or finished < _LEAST_FINISHED:
            self.seconds_left = None
            return
        estimate = remaining * (tokens - tokens_then) / finished / rate
        if self.seconds_left is not None:
            room = max(passed, _MOST_CHANGE * passed * self.seconds_left)
            estimate = min(max(estimate, self.seconds_left - 2 * room), self.seconds_left + room)
        self.seconds_left = estimate
