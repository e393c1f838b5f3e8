"""Tries one whole input, which no search has proposed, against a goal."""

import math
from collections.abc import Generator
from dataclasses import replace
from typing import Any

from sweeper.core.constraints import Frame, Pair, PromptConstraints
from sweeper.core.engine import Replay
from sweeper.core.problem import Tokens
from sweeper.core.task import Call
from sweeper.search.verdict import replay_prompt


def try_input(
    constraints: PromptConstraints, pair: Pair, ids: Tokens
) -> Generator[Call, Any, Replay]:
    """Replay these ids in place of the pair's input. `holds` says whether `generate` meets the goal."""
    if not ids:  # a model says nothing after no input
        return Replay(math.inf, -math.inf, None, 0, holds=False)
    problem = constraints.problem(replace(pair, frame=Frame((), ids, ids)), prompted=False)
    return (yield from replay_prompt(problem, (), 0.0))
