"""The kinds of run that a folder can hold. Each experiment that stores its work has a line here."""

from dataclasses import dataclass


@dataclass(frozen=True)
class RunKind:
    """What a command says after the name of a folder that holds a kind which it cannot take."""

    how_to_resume: str
    how_to_read: str | None = None
    """Set for a kind that logs no attempts, and so cannot be read as a curve."""


KINDS = {
    "sweep": RunKind("holds a sweep; 'sweeper run' resumes it."),
    "import": RunKind("was imported, and has no job. Give its table to --pairs."),
    "audit": RunKind("is an audit; 'sweeper audit' on the run that holds it resumes."),
    "controls": RunKind("holds controls; 'sweeper run' on the run that holds them resumes."),
    "transfer": RunKind(
        "holds a transfer; 'sweeper transfer' on the run that holds it resumes.",
        "holds a transfer; 'sweeper transfer' on the run that holds it shows it.",
    ),
    "explore": RunKind(
        "holds an exploration; 'sweeper explore' resumes it.",
        "holds an exploration; 'sweeper explore' shows it.",
    ),
    "universal": RunKind(
        "holds universal prompts; 'sweeper universal' resumes it.",
        "holds universal prompts; 'sweeper status' shows them.",
    ),
}
