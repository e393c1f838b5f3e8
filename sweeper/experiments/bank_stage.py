"""Gets a run its token bank: borrowed, read from its folder, or learnt in a stage."""

from collections.abc import Generator, Hashable
from dataclasses import replace
from typing import Any

from sweeper.core.constraints import PromptConstraints
from sweeper.core.problem import Bank
from sweeper.execution.stage import RoundsStage, Stage
from sweeper.planning.resolved_job import ResolvedJob
from sweeper.search.bank import count_bank_tasks, count_bank_tokens, learn_bank
from sweeper.store.bank_file import read_bank, save_bank
from sweeper.store.directory import Writer
from sweeper.store.reader import StoredRun


def borrow_bank(resolved: ResolvedJob, run: StoredRun) -> ResolvedJob:
    """Give the job of a run that lies inside another that one's token bank, if it has one."""
    if (bank := read_bank(run)) is None:
        return resolved
    return replace(resolved, constraints=resolved.constraints.with_bank(bank))


def provide_bank(
    constraints: PromptConstraints, writer: Writer
) -> Generator[Stage, None, PromptConstraints]:
    """Return the constraints with a token bank: the one that they have, the run's, or a new one."""
    if constraints.alphabet.bank is not None:
        return constraints
    if (bank := writer.persist(lambda: read_bank(writer.run))) is None:
        yield (stage := BankStage(constraints))
        save_bank(writer, bank := stage.value, stage.model_tokens)
    return constraints.with_bank(bank)


class BankStage(RoundsStage):
    """Learns the token bank, which is then its `value`."""

    value: Bank

    def __init__(self, constraints: PromptConstraints) -> None:
        tokens = len(constraints.alphabet.ids)
        rounds, parts = learn_bank(constraints), count_bank_tasks(tokens)
        super().__init__(constraints, "parts of the token bank", rounds, parts)
        self.model_tokens = count_bank_tokens(tokens)
        self.max_open = 2  # each holds the activations of thousands of tokens

    def finish(self, key: Hashable, value: Any) -> None:
        left = self.remaining - 1
        super().finish(key, value)
        self.remaining = left
