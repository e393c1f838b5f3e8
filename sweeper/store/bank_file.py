"""A run's token bank, which is learnt once and then only read."""

import io
import logging
from contextlib import suppress

import numpy as np

from sweeper.core.problem import Bank
from sweeper.store.columns import digest
from sweeper.store.directory import Writer
from sweeper.store.file_names import BANK
from sweeper.store.manifest import BankRecord
from sweeper.store.reader import StoredRun

log = logging.getLogger(__name__)


def read_bank(run: StoredRun) -> Bank | None:
    """Return None if the run has learnt none, or has lost it."""
    if (record := run.manifest.bank) is None:
        return None
    with suppress(FileNotFoundError):
        if digest(data := run.folder.read(BANK)) == record.digest:
            bank: Bank = np.load(io.BytesIO(data))
            return bank
    log.warning("%s/%s is missing or damaged, so it is learnt again.", run.folder, BANK)
    return None


def save_bank(writer: Writer, bank: Bank, model_tokens: int) -> None:
    """Store it, and charge it to the pairs that the run has now. A lost one is not charged twice."""
    np.save(file := io.BytesIO(), bank)
    writer.persist(lambda: writer.folder.write(BANK, file.getvalue()))
    manifest, charged = writer.run.manifest, {"model_tokens": model_tokens}
    charged |= {"pairs": len(writer.run.pair_ids), "level": len(manifest.budgets) - 1}
    fields = manifest.bank.model_dump() if manifest.bank else charged
    writer.save({"bank": BankRecord(**fields | {"digest": digest(file.getvalue())})})
