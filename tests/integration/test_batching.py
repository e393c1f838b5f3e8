"""How requests share batches, on the stand-in engine."""

import numpy as np

from benchmarks.stand_in import StandIn
from sweeper.core.constraints import Pair
from sweeper.core.engine import LazyResults, OutOfMemory
from sweeper.core.problem import Alphabet, Problem
from sweeper.core.runner import Runner
from sweeper.core.task import Call
from sweeper.search.climb import climb
from tests.support.searches import FAST, RULES, STATE

PROBLEM = Problem((), (20, 21, 22), (5,), Alphabet(np.arange(300)))


def pairs(count):
    return {f"{i:x}": Pair((*STATE, i), (5,)) for i in range(count)}


def test_the_next_batch_is_launched_before_the_last_one_is_read():
    events = []

    class Slow(StandIn):
        def score(self, batch):
            events.append("launch")
            return LazyResults(lambda: events.append("read") or StandIn.score(self, batch))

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


def test_a_search_is_the_same_in_empty_batches_as_in_full_ones():
    engine = StandIn(free=0, steering=0.003, batch_tokens=8192, least_batch_tokens=1024)
    together = climb(engine, RULES, FAST, pairs(40), budget=3000, at_once=40)
    assert climb(engine, RULES, FAST, pairs(40), budget=3000, at_once=1) == together


def finish(engine, *calls):
    def work(call):
        return (yield call)

    runner = Runner(engine)
    for key, call in enumerate(calls):
        runner.add(key, work(call))
    while len(runner):
        runner.run_batch()
    return runner


def test_a_batch_that_was_halved_grows_again():
    rows = []

    class ShortOnce(StandIn):
        def score(self, batch):
            rows.append(len(batch[0][1]))
            if len(rows) == 1:
                raise OutOfMemory
            return super().score(batch)

    finish(ShortOnce(batch_tokens=32), Call.score(PROBLEM, np.arange(2000)[:, None] % 300))
    assert (rows[:2], rows[-2]) == ([8, 4], 8)


def test_a_large_request_is_bulk_to_its_last_row_and_a_small_one_never():
    rows = {"score": [], "score_bulk": []}

    class Watched(StandIn):
        def score(self, batch, method="score"):
            rows[method] += [len(prompts) for _, prompts in batch]
            return super().score(batch)

        def score_bulk(self, batch):
            return self.score(batch, "score_bulk")

    calls = (Call.score(PROBLEM, np.arange(count)[:, None]) for count in (64, 63))
    finish(Watched(batch_tokens=240, bulk_prompts=64), *calls)
    assert rows == {"score": [60, 3], "score_bulk": [60, 4]}


def test_the_neighbours_of_many_pairs_are_found_at_once_and_cost_nothing():
    sizes = []

    class Watched(StandIn):
        def neighbours(self, batch):
            sizes.append(len(batch))
            return super().neighbours(batch)

    runner = finish(Watched(), *(Call.neighbours(PROBLEM, token, 3) for token in range(40)))
    assert (sizes, runner.model_tokens, len(runner.take_outcomes())) == ([40], 0, 40)


def test_work_in_flight_is_not_split_below_the_least_batch():
    def rows_of_batches(least):
        rows = []

        class Watched(StandIn):
            def score(self, batch):
                rows.append(len(batch[0][1]))
                return super().score(batch)

        def work():
            return (yield Call.score(PROBLEM, np.arange(80)[:, None]))

        runner = Runner(Watched(batches_in_flight=2), least_batch_tokens=least)
        runner.add("only", work())
        while len(runner):
            runner.run_batch()
        return rows

    assert (rows_of_batches(0), rows_of_batches(240)) == ([40, 40], [60, 20])
