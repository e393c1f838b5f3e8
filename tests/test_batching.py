"""How requests share batches, on the stand-in engine."""

import numpy as np
import pytest

from benchmarks.stand_in import StandIn
from sweeper.core.batching import Call, Runner
from sweeper.core.engine import Later
from sweeper.core.problem import Alphabet, Problem
from sweeper.core.rules import Pair
from sweeper.search.climb import climb
from tests.test_search import FAST, RULES, STATE

PROBLEM = Problem((), (20, 21, 22), (5,), Alphabet(np.arange(300)))


def pairs(count):
    return {f"{i:x}": Pair((*STATE, i), (5,)) for i in range(count)}


def test_the_next_batch_is_launched_before_the_last_one_is_read():
    events = []

    class Slow(StandIn):
        def score(self, batch):
            events.append("launch")
            return Later(lambda: events.append("read") or StandIn.score(self, batch))

    def work():
        return (yield Call.score(PROBLEM, np.arange(75)[:, None]))

    runner = Runner(Slow(batch_tokens=100, batches_in_flight=2))
    runner.add("only", work())
    while len(runner):
        runner.run_batch()
    assert events[:4] == ["launch", "launch", "read", "launch"]
    whole = StandIn().score([(PROBLEM, np.arange(75)[:, None])])[0]
    assert runner.take_outcomes()[0].value.margin.tolist() == whole.margin.tolist()


def test_batches_in_flight_change_no_result():
    alone = climb(StandIn(), RULES, FAST, pairs(40), budget=3000)
    assert climb(StandIn(batches_in_flight=3), RULES, FAST, pairs(40), budget=3000) == alone


@pytest.mark.parametrize(("searches", "widest"), [(1, 24), (40, 6)])
def test_few_open_searches_get_wider_batches(searches, widest):
    widths = []

    class Watched(StandIn):
        def score(self, batch):
            widths.extend(len(prompts) for _, prompts in batch)
            return super().score(batch)

    engine = Watched(free=0, steering=0, batch_tokens=8192, least_batch_tokens=1024)
    climb(engine, RULES, FAST, pairs(searches), budget=5000, at_once=40)
    assert np.bincount([width for width in widths if width >= 6]).argmax() == widest
