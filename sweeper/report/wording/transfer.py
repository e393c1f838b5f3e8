"""What is said of witnesses that were tried on other models."""

from collections.abc import Sequence

from sweeper.results.transfer import TransferFindings


def tabulate_transfers(transfers: Sequence[TransferFindings]) -> list[list[str]]:
    """Return a header, then a row for each model."""
    rows = [["model", "witnesses", "already", "held", "control"]]
    for transfer in transfers:
        needed = transfer["witnesses"] - transfer["already"]
        counts = (transfer["held"], transfer["control"])
        shares = (
            "" if n is None else f"{n:,}" + (f" ({n / needed:.1%})" if needed else "")
            for n in counts
        )
        rows.append(
            [transfer["model"], f"{transfer['witnesses']:,}", f"{transfer['already']:,}", *shares]
        )
    return rows


def format_transfers(transfers: Sequence[TransferFindings]) -> list[str]:
    lines = [
        "Each witness of one token or more was typed into the other model. 'Already' counts those "
        "whose goal it meets with no prompt. Of the rest, 'held' counts those that it meets with "
        "the witness, and 'control' with a prompt that was found for another pair."
    ]
    return lines + [
        f"{transfer['model']} cannot say the target, or take the input, of {transfer['unsayable']:,} "
        "of them. They count as not held."
        for transfer in transfers
        if transfer["unsayable"]
    ]
