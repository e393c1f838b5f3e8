"""Searching one pair over the tiny vocabulary, with no run around it."""

import numpy as np

from sweeper.core.constraints import Pair, PromptConstraints
from sweeper.core.problem import Alphabet
from sweeper.search.climb import climb
from sweeper.search.fast_ladder import FastLadder
from tests.support import models

IDS = np.arange(models.TOKENS)
RULES = PromptConstraints(Alphabet(IDS), IDS)
FAST = FastLadder(len(IDS))
STATE = (40, 41, 42, 43)


def attempts_of(engine, ladder, target=5, budget=None, constraints=RULES, state=STATE):
    return climb(engine, constraints, ladder, {"ab": Pair(state, (target,))}, budget=budget)["ab"]
