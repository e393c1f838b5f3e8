"""The job's keys that say where its pairs come from. See docs/pairs.md."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from sweeper.config.values import Count, JobSection, Name

READING_KEYS = ("columns", "encoding")
"""The keys of `pairs` that say how a file is read."""


class Dataset(JobSection):
    path: Name
    """A corpus that `datasets.load_dataset` opens: a hub id or a folder."""
    name: str | None = None
    """Its configuration."""
    split: str = "train"
    """The part of it to sample from."""
    column: str = "text"
    """The column that holds the text."""
    revision: str | None = None
    """A branch, tag or commit on the hub."""


class Pairs(JobSection):
    file: Name | None = None
    """A table of pairs: CSV, TSV, JSON, JSON Lines, Parquet or .xlsx, gzipped or not."""
    corpus: Name | None = None
    """A text file to sample from. With no source at all, a small built-in corpus is used."""
    dataset: Dataset | None = None
    """A `datasets` corpus to sample from."""
    columns: dict[Name, Name] = Field(default_factory=dict)
    """The file's own names for our columns, such as {x0: prompt, y: completion}."""
    encoding: Name | None = None
    """That of the file or the corpus, where it is not UTF-8 and has no byte order mark."""
    wrapped: bool | None = None
    """Whether a text file's lines are hard-wrapped prose, so that a state may run across them."""
    states: Count = 40
    """How many states to sample, in equal numbers at each length."""
    unit: Literal["token", "word"] = "token"
    """What lengths count. With words, every tokenizer gets the same text."""
    lengths: Annotated[tuple[Count, ...], Field(min_length=1)] = (8, 10, 16, 22, 32)
    """The lengths of the states."""
    targets: Literal["ground_truth", "top", "ranks", "uniform"] = "ground_truth"
    """The corpus's next tokens, the likeliest ones, evenly spaced ranks, or tokens at random."""
    per_state: Count = 1
    """How many targets each state gets, unless they are the ground truth."""
    target_lengths: Annotated[tuple[Count, ...], Field(min_length=1)] = (1,)
    """The lengths of ground-truth targets; each state gets one of each."""
    y: Name | None = None
    """One target for every state, as text, in place of `targets`."""

    @model_validator(mode="before")
    @classmethod
    def _expand_file_name(cls, value: Any) -> Any:
        return {"file": value} if isinstance(value, str) else value

    @field_validator("encoding")
    @classmethod
    def _check_encoding(cls, name: str | None) -> str | None:
        try:
            "a".encode(name or "utf-8")
        except LookupError:
            raise ValueError("should be an encoding that Python knows, such as cp1251") from None
        return name

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        sources = [name for name in ("file", "corpus", "dataset") if getattr(self, name)]
        if len(sources) > 1:
            raise ValueError(f"give one source, not {' and '.join(sources)}")
        changed = [
            name
            for name, field in Pairs.model_fields.items()
            if getattr(self, name) != field.default and name not in READING_KEYS
        ]
        for name in READING_KEYS:
            if getattr(self, name) and not (self.file or self.corpus):
                raise ValueError(f"'{name}' needs a pairs file or a corpus file")
        if self.file and len(changed) > 1:
            raise ValueError(f"'{changed[1]}' is for sampling, and has no effect on a pairs file")
        if self.wrapped and self.dataset:
            raise ValueError("'wrapped' is for a text file; the rows of a dataset are never joined")
        for name in ("lengths", "target_lengths"):
            if len(set(getattr(self, name))) < len(getattr(self, name)):
                raise ValueError(f"'{name}' holds the same length twice")
        if self.states % len(self.lengths):
            raise ValueError(
                f"{self.states} states cannot be shared equally among {len(self.lengths)} lengths"
            )
        if self.y and (other := {"targets", "per_state", "target_lengths"} & {*changed}):
            raise ValueError(f"give 'y' or '{min(other)}', not both")
        if self.targets == "ground_truth" and self.per_state != 1:
            raise ValueError("'per_state' needs 'targets' to be top, ranks or uniform")
        if self.targets != "ground_truth" and self.target_lengths != (1,):
            raise ValueError("'target_lengths' needs 'targets' to be ground_truth")
        return self
