"""The job: every key that a job file may hold. See docs/jobs.md."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    field_validator,
    model_validator,
)

DEFAULT_BUDGET = 40_000
DEFAULT_TRIES = 950
"""What the default budget stands for under `fast`, however long a pair is."""
LONGEST_FAST_K = 128
DEFAULT_MARGINS = {"float32": 1e-4, "float16": 0.03125, "bfloat16": 0.25}
"""Enough for a win to survive a batch of another shape: see docs/performance.md."""
READING_KEYS = ("columns", "encoding")
"""The keys of `pairs` that say how a file is read."""


def _not_a_flag(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number, not true or false")
    return value


Whole = Annotated[int, BeforeValidator(_not_a_flag), Field(ge=0, lt=2**53)]
Count = Annotated[Whole, Field(ge=1)]
Amount = Annotated[float, BeforeValidator(_not_a_flag), Field(ge=0, allow_inf_nan=False)]
Seconds = Annotated[Amount, Field(gt=0)]
Share = Annotated[Amount, Field(gt=0, lt=1)]
Name = Annotated[str, Field(min_length=1)]

_MEANINGLESS = {
    **{
        ("distance", other): "odds say all that there is to say of one next token"
        for other in ("avoid", "probability", "within", "then_stop")
    },
    ("within", "probability"): "free tokens are decoded greedily, not sampled",
    ("avoid", "then_stop"): "going on after a target would count as avoiding it",
}


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True)


class Dataset(_Section):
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


class Pairs(_Section):
    file: Name | None = None
    """A table of pairs: CSV, TSV, JSON, JSON Lines, Parquet or .xlsx, gzipped or not."""
    corpus: Name | None = None
    """A text file to sample from. With no source at all, a small built-in corpus is used."""
    dataset: Dataset | None = None
    """A `datasets` corpus to sample from."""
    columns: dict[Name, Name] = {}
    """The file's own names for our columns, such as {x0: prompt, y: completion}."""
    encoding: Name | None = None
    """That of the file or the corpus, where it is not UTF-8, UTF-16 or Windows-1252."""
    states: Count = 40
    """How many states to sample, in equal numbers at each length."""
    lengths: Annotated[tuple[Count, ...], Field(min_length=1)] = (8, 10, 16, 22, 32)
    """The lengths of the states, in tokens."""
    targets: Literal["ground_truth", "top", "ranks", "uniform"] = "ground_truth"
    """The corpus's next tokens, the likeliest ones, evenly spaced ranks, or tokens at random."""
    per_state: Count = 1
    """How many targets each state gets, unless they are the ground truth."""
    target_lengths: Annotated[tuple[Count, ...], Field(min_length=1)] = (1,)
    """The lengths of ground-truth targets, in tokens; each state gets one of each."""

    @model_validator(mode="before")
    @classmethod
    def _from_file_name(cls, value: Any) -> Any:
        return {"file": value} if isinstance(value, str) else value

    @field_validator("encoding")
    @classmethod
    def _known(cls, name: str | None) -> str | None:
        try:
            "a".encode(name or "utf-8")
        except LookupError:
            raise ValueError("should be an encoding that Python knows, such as cp1251") from None
        return name

    @model_validator(mode="after")
    def _consistent(self) -> Self:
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
        for name in ("lengths", "target_lengths"):
            if len(set(getattr(self, name))) < len(getattr(self, name)):
                raise ValueError(f"'{name}' holds the same length twice")
        if self.states % len(self.lengths):
            raise ValueError(
                f"{self.states} states cannot be shared equally among {len(self.lengths)} lengths"
            )
        if self.targets == "ground_truth" and self.per_state != 1:
            raise ValueError("'per_state' needs 'targets' to be top, ranks or uniform")
        if self.targets != "ground_truth" and self.target_lengths != (1,):
            raise ValueError("'target_lengths' needs 'targets' to be ground_truth")
        return self


class Prompt(_Section):
    placement: Literal["before", "after", "chat_system", "chat_user", "chat_after"] = "before"
    """Before or after the state, or in the model's chat template."""
    template: str | None = None
    """Text that holds {prompt} and {state} once each, in place of `placement`."""
    chat_options: dict[str, JsonValue] = {}
    """Keyword arguments for the chat template, such as {enable_thinking: false}."""
    forbid_target: bool = False
    """Ban the target's tokens."""
    forbid_spellings: bool = False
    """Ban them, and every token that differs from one only in case or surrounding space."""
    forbid_text: bool = False
    """Accept no witness whose text spells the target or its stem, in one token or in pieces."""
    forbid_special: bool | None = None
    """Ban special tokens. The default is to ban them in chat and allow them elsewhere."""
    ascii_only: bool = False
    """Keep to tokens of printable ASCII."""
    forbid: tuple[Whole | str, ...] = ()
    """Tokens to ban, as ids or as the text of one token each."""
    allow: tuple[Whole | str, ...] | None = None
    """Keep to these tokens, given in the same way."""
    typeable: bool = False
    """Accept a witness only if typing its text gives the model the same ids."""

    @property
    def is_chat(self) -> bool:
        return self.placement.startswith("chat")

    def resolved(self) -> dict[str, Any]:
        """The settings with what they imply filled in."""
        return self.model_dump(mode="json") | {
            "forbid_target": self.forbid_target or self.forbid_spellings,
            "forbid_special": self.is_chat if self.forbid_special is None else self.forbid_special,
        }

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.chat_options and not self.is_chat:
            raise ValueError("'chat_options' needs 'placement' to be one of the chat ones")
        if self.template is not None:
            if self.placement != "before":
                raise ValueError("give 'placement' or 'template', not both")
            for slot in ("{prompt}", "{state}"):
                if self.template.count(slot) != 1:
                    raise ValueError(f"'template' must hold {slot} exactly once")
        return self


class Goal(_Section):
    avoid: bool = False
    """Reach anything but the targets."""
    probability: Share | None = None
    """Sampling must give the targets with at least this probability, in place of greedy decoding."""
    temperature: Annotated[Amount, Field(gt=0)] = 1.0
    """That of the sampling."""
    distance: Share | None = None
    """The next token's distribution must be within this total variation of the `y_weights`."""
    within: Whole = 0
    """The target may start after so many tokens of the model's own."""
    then_stop: bool = False
    """The model must end its turn after the target."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        for (one, other), why in _MEANINGLESS.items():
            if getattr(self, one) and getattr(self, other):
                raise ValueError(f"'{one}' and '{other}' cannot be combined: {why}")
        if self.temperature != 1 and not (self.probability or self.distance):
            raise ValueError(
                "'temperature' needs 'probability' or 'distance'; greedy decoding has none"
            )
        return self


class Rung(_Section):
    method: Name
    """A built-in search, such as gcg, refine or random, or module:function for one of your own."""
    k: Count
    """The length of prompt that it looks for."""
    params: dict[str, Any] = {}
    """Keyword arguments for the search."""
    budget: Count | None = None
    """The most model tokens that this rung may spend on a pair."""


class Runtime(_Section):
    batch_tokens: Count | None = None
    """The most model tokens in one batch. The default depends on the device."""
    least_batch_tokens: Whole | None = None
    """Searches try more candidates at once while batches are emptier than this; 0 for never."""
    cpus: Count | None = None
    """Cores for each replica. The default shares out the local ones, or takes 1 on a cluster."""
    gpu_memory_gib: Seconds | None = None
    """The memory of one card. The default is the local card's, or 80 where there is none."""
    commit_seconds: Seconds = 2
    """How often finished attempts are stored."""
    replica_wait_seconds: Seconds = 1800
    """How long a replica may wait for a node, and then take to load."""
    hang_seconds: Seconds = 900
    """How long a replica may be silent before it is replaced."""
    idle_seconds: Seconds = 10
    """How long a replica may have no work before it is released."""
    store_retry_seconds: Amount = 300
    """How long a full disk or an outage of the store is retried."""


class Job(_Section):
    """A sweep: the model, the pairs, the search, and where it runs."""

    model: Name = "openai-community/gpt2"
    """A causal model or a LoRA adapter: a hub id or a folder."""
    revision: str | None = None
    """A branch, tag or commit on the hub. The run records the commit and keeps to it."""
    trust_remote_code: bool = False
    """Let the model's repository run its own code."""
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """`auto` is float32 up to a billion parameters and bfloat16 above."""
    bos: bool | None = None
    """Put the tokenizer's BOS in front of everything."""
    pairs: Pairs = Pairs()
    """Where the pairs come from. A string is the name of a pairs file."""
    limit: Count | None = None
    """Keep a seeded sample of this many rows."""
    seed: Whole = 0
    """Seeds sampling, the order of the pairs and every search."""
    prompt: Prompt = Prompt()
    """Where the prompt goes and what it may hold."""
    goal: Goal = Goal()
    """What counts as reached."""
    strategy: Literal["fast", "paper"] = "fast"
    """The built-in ladder to climb."""
    max_k: Annotated[Count, Field(le=LONGEST_FAST_K)] = 10
    """The longest prompt that `fast` tries."""
    ladder: Annotated[tuple[Rung, ...], Field(min_length=1)] | None = None
    """Rungs of your own, in place of `strategy`."""
    search_path: Name | None = None
    """The folder that holds a search of your own. The default is the job file's."""
    budget: Count | None = None
    """A pair's cap in model tokens. By default `fast` gives each pair 950 tries; `paper` takes none."""
    min_margin: Amount | None = None
    """The target's logit must beat every other by more than this. The default suits the dtype."""
    engine: Literal["auto", "torch", "vllm"] = "auto"
    """What scores the candidates."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """What the replicas compute on."""
    replicas: Count | None = None
    """The most replicas at a time. The default fills the machine, or the cluster as it is."""
    gpus: Whole | None = None
    """GPUs for each replica, on one node. On the CPU, as many processes."""
    split: Literal["auto", "tensor", "layers"] = "auto"
    """How torch shares a model among them. `auto` is `tensor` wherever the heads divide."""
    address: Name | None = None
    """A Ray cluster to join. The default is RAY_ADDRESS, or else a private local Ray."""
    out: Name | None = None
    """The run folder: a path, s3://... or gs://..."""
    retry_failed: bool = False
    """Give the pairs that failed in an earlier run another try."""
    runtime: Runtime = Runtime()
    """Sizes and deadlines. None of them belongs to the run's identity."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.strategy == "paper" and self.ladder is not None:
            raise ValueError("give 'strategy' or 'ladder', not both")
        if self.strategy == "paper" and self.budget is not None:
            raise ValueError("the strategy 'paper' takes no 'budget': it runs Algorithm 1 in full")
        if self.max_k != 10 and (self.strategy == "paper" or self.ladder is not None):
            raise ValueError("'max_k' is for the strategy 'fast'; other ladders list their lengths")
        if self.device == "cuda" and self.gpus == 0:
            raise ValueError("the device 'cuda' needs 'gpus' of 1 or more")
        return self
