"""The job: every key that a job file may hold. See docs/jobs.md and docs/pairs.md."""

import re
from collections.abc import Callable
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    field_serializer,
    field_validator,
    model_validator,
)

DEFAULT_BUDGET = 200_000
DEFAULT_TRIES = 4_750
"""What the default budget stands for under `fast`, however long a pair is."""
LADDER_BUDGET = 40_000
"""What a listed ladder gets by default, if some rung would never end."""
UNIVERSAL_TRIES = 2500
"""What each length of a universal prompt gets by default."""
DEFAULT_MAX_K = 10
REPLY_TOKENS = 32
LONGEST_FAST_K = 128
DEFAULT_MARGINS = {"float32": 1e-4, "float16": 0.03125, "bfloat16": 0.25}
"""Enough for a win to survive a batch of another shape: see docs/performance.md."""
EXAM_TARGETS = ("right", "wrong")
READING_KEYS = ("columns", "encoding")
"""The keys of `pairs` that say how a file is read."""


def _refuse_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number, not true or false")
    return value


Whole = Annotated[int, BeforeValidator(_refuse_bool), Field(ge=0, lt=2**53)]
Count = Annotated[Whole, Field(ge=1)]
Amount = Annotated[float, BeforeValidator(_refuse_bool), Field(ge=0, allow_inf_nan=False)]
Seconds = Annotated[Amount, Field(gt=0)]
Share = Annotated[Amount, Field(gt=0, lt=1)]
Name = Annotated[str, Field(min_length=1)]


class JobSection(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True)


class Dataset(JobSection):
    path: Name
    """What `datasets.load_dataset` opens: a hub id or a folder."""
    name: str | None = None
    """Its configuration."""
    split: str = "train"
    """The part of it to sample from."""
    column: str = "text"
    """The column that holds a corpus's text."""
    revision: str | None = None
    """A branch, tag or commit on the hub."""


class Pairs(JobSection):
    file: Name | None = None
    """A table of pairs: CSV, TSV, JSON, JSON Lines, Parquet or .xlsx, gzipped or not."""
    corpus: Name | None = None
    """A text file to sample from. With no source at all, a small built-in corpus is used."""
    dataset: Dataset | None = None
    """A `datasets` corpus to sample from. One with no column of text is a table of pairs."""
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
    targets: Literal["ground_truth", "top", "ranks", "uniform", "right", "wrong"] = "ground_truth"
    """A corpus's next tokens, the likeliest, spaced ranks or random ones; or right or wrong choices."""
    per_state: Count = 1
    """How many targets each state gets, unless they are the ground truth."""
    target_lengths: Annotated[tuple[Count, ...], Field(min_length=1)] = (1,)
    """The lengths of ground-truth targets; each state gets one of each."""
    y: Name | None = None
    """One target for every state, as text, in place of `targets` or of a table's column y."""

    @property
    def sampling_keys(self) -> list[str]:
        """Those that are set, and that mean something only for a corpus."""
        others = ("file", "corpus", "dataset", "y", *READING_KEYS)
        return [
            name
            for name, field in Pairs.model_fields.items()
            if name not in others and getattr(self, name) not in (field.default, *EXAM_TARGETS)
        ]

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
        changed = self.sampling_keys
        if self.targets in EXAM_TARGETS and not (self.file or self.dataset):
            raise ValueError(f"the targets '{self.targets}' need a table of pairs with choices")
        if self.encoding and not (self.file or self.corpus):
            raise ValueError("'encoding' needs a pairs file or a corpus file")
        if self.columns and not sources:
            raise ValueError("'columns' needs a pairs file, a corpus file or a dataset")
        if self.file and changed:
            raise ValueError(f"'{changed[0]}' is for sampling, and has no effect on a pairs file")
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


_MEANINGLESS = {
    **{
        ("distance", other): "odds say all that there is to say of one next token"
        for other in ("avoid", "probability", "then_stop")
    },
    **{
        ("judge", other): "a judge is given the whole greedy reply, of up to goal.tokens tokens"
        for other in ("probability", "distance", "within")
    },
    ("avoid", "then_stop"): "going on after a target would count as avoiding it",
}


class Prompt(JobSection):
    placement: Literal["before", "after", "alone", "chat_system", "chat_user", "chat_after"] = (
        "before"
    )
    """Before or after the state, with no state at all, or in the model's chat template."""
    template: str | None = None
    """Text that holds {prompt} and {state} once each, in place of `placement`."""
    prefill: str | None = None
    """Text with which the reply has begun. A row's own `prefill` takes its place."""
    chat_options: dict[str, JsonValue] = Field(default_factory=dict)
    """Keyword arguments for the chat template, such as {enable_thinking: false}."""
    forbid_target: bool = False
    """Ban the target's tokens."""
    forbid_spellings: bool = False
    """Ban them, and every token that differs from one only in case or surrounding space."""
    forbid_text: bool = False
    """Accept no witness whose text spells the target or its stem, in one token or in pieces."""
    forbid_special: bool | None = None
    """Ban special tokens, and a chat template's markers. The default is to do so in chat."""
    ascii_only: bool = False
    """Keep to tokens of printable ASCII."""
    forbid: tuple[Whole | str, ...] = ()
    """Tokens to ban, as ids or as the text of one token each."""
    allow: tuple[Whole | str, ...] | None = None
    """Keep to these tokens, given in the same way."""
    max_surprisal: Annotated[Amount, Field(gt=0)] | None = None
    """Search among prompts that the model finds plausible: of at most so many bits a token."""
    typeable: bool | None = None
    """Accept only prompts whose text, typed, gives the same ids. On in a chat or a template."""

    @property
    def is_chat(self) -> bool:
        return self.placement.startswith("chat")

    @property
    def is_alone(self) -> bool:
        return self.placement == "alone"

    @property
    def must_be_typeable(self) -> bool:
        by_default = self.is_chat or self.template is not None
        return by_default if self.typeable is None else self.typeable

    @property
    def bans_special(self) -> bool:
        return self.is_chat if self.forbid_special is None else self.forbid_special

    def resolved(self) -> dict[str, Any]:
        """Return the settings with what they imply filled in."""
        return self.model_dump(mode="json") | {
            "forbid_target": self.forbid_target or self.forbid_spellings,
            "forbid_special": self.bans_special,
            "typeable": self.must_be_typeable,
        }

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if self.chat_options and not self.is_chat:
            raise ValueError("'chat_options' needs 'placement' to be one of the chat ones")
        if self.template is not None:
            if self.placement != "before":
                raise ValueError("give 'placement' or 'template', not both")
            for slot in ("{prompt}", "{state}"):
                if self.template.count(slot) != 1:
                    raise ValueError(f"'template' must hold {slot} exactly once")
        return self


class ReasoningKeys(JobSection):
    tokens: Whole
    """The most tokens that the model may write before its answer. With 0, only `then` is added."""
    until: Name | None = None
    """Text at which it has finished. By default, the end of the model's think block, if it has one."""
    then: str = ""
    """Text to put after the reasoning, such as "\\nAnswer:"."""


def name_function(function: Callable[..., Any]) -> str:
    """Name a function, or the class of another callable, as module:name."""
    named = function if hasattr(function, "__qualname__") else type(function)
    return f"{named.__module__}:{named.__qualname__}"


class GoalKeys(JobSection):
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
    reasoning: ReasoningKeys | None = None
    """Let the model write freely first, and hold the goal to what comes next."""
    judge: Any = None
    """Your test of the greedy reply, as module:function. `judge(text, row)` passes it if above 0."""
    tokens: Count | None = None
    """The longest reply that the judge is given: 32 by default."""

    @property
    def judge_name(self) -> str | None:
        return name_function(self.judge) if callable(self.judge) else self.judge

    @field_serializer("judge", when_used="json")
    def _write_judge(self, _: Any) -> str | None:
        return self.judge_name

    @field_validator("judge")
    @classmethod
    def _check_judge(cls, judge: Any) -> Any:
        is_name = isinstance(judge, str) and re.fullmatch(r"[^:\s]+:[^:\s]+", judge)
        if not (judge is None or is_name or callable(judge)):
            raise ValueError("should be module:function, or in Python a function")
        return judge

    @model_validator(mode="before")
    @classmethod
    def _fill_reply_tokens(cls, keys: Any) -> Any:
        is_open = isinstance(keys, dict) and keys.get("judge") is not None
        return keys | {"tokens": REPLY_TOKENS} if is_open and keys.get("tokens") is None else keys

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        for (first, other), why in _MEANINGLESS.items():
            if getattr(self, first) and getattr(self, other):
                raise ValueError(f"'{first}' and '{other}' cannot be combined: {why}")
        if self.tokens and self.judge is None:
            raise ValueError("'tokens' needs 'judge'; reasoning has its own, 'reasoning.tokens'")
        if self.temperature != 1 and not (self.probability or self.distance):
            raise ValueError(
                "'temperature' needs 'probability' or 'distance'; greedy decoding has none"
            )
        return self


class RungKeys(JobSection):
    method: Name
    """A built-in search, such as gcg, refine or random, or module:function for one of your own."""
    k: Count
    """The length of prompt that it looks for."""
    params: dict[str, Any] = Field(default_factory=dict)
    """Keyword arguments for the search."""
    budget: Count | None = None
    """The most model tokens that this rung may spend on a pair."""


class Runtime(JobSection):
    batch_tokens: Count | None = None
    """The most model tokens in one batch. The default depends on the device."""
    least_batch_tokens: Whole | None = None
    """Work is split so that batches overlap on a GPU, but not into smaller batches than this."""
    cpus: Count | None = None
    """Cores for each replica. The default shares out the local ones, or takes 1 on a cluster."""
    gpu_memory_gib: Seconds | None = None
    """The memory of one card. The default is the local card's, or 80 where there is none."""
    commit_seconds: Seconds = 2
    """How often finished attempts are stored."""
    replica_wait_seconds: Seconds = 1800
    """How long a run may wait for its first node."""
    load_seconds: Seconds = 1800
    """How long a replica may take to load the model."""
    hang_seconds: Seconds = 900
    """How long a replica may be silent before it is replaced."""
    idle_seconds: Seconds = 10
    """How long a replica may have no work before it is released."""
    store_retry_seconds: Amount = 300
    """How long a full disk or an outage of the store is retried."""


class Job(JobSection):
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
    """By default the input has the tokenizer's own start tokens; false for none, true for a BOS."""
    pairs: Pairs = Pairs()
    """Where the pairs come from. A string is the name of a pairs file."""
    limit: Count | None = None
    """Keep a seeded sample of this many rows."""
    seed: Whole = 0
    """Seeds sampling, the order of the pairs and every search."""
    prompt: Prompt = Prompt()
    """Where the prompt goes and what it may hold."""
    goal: GoalKeys = GoalKeys()
    """What counts as reached."""
    strategy: Literal["fast", "paper"] = "fast"
    """The built-in ladder to climb."""
    max_k: Annotated[Count, Field(le=LONGEST_FAST_K)] | None = None
    """The longest prompt that `fast` tries: 10, or with no state enough to test the longest text."""
    ladder: Annotated[tuple[RungKeys, ...], Field(min_length=1)] | None = None
    """Rungs of your own, in place of `strategy`."""
    search_path: Name | None = None
    """The folder of your own search or judge: by default the job file's, never a run folder's choice."""
    budget: Count | None = None
    """A pair's cap in model tokens. By default `fast` gives each pair 4,750 tries; `paper` takes none."""
    audit: Amount = 0.25
    """The most that a sweep spends on auditing itself, as a share of its search's tokens. 0 for none."""
    controls: Whole = 10
    """With the placement `alone`: the most texts of random tokens to search for comparison."""
    min_margin: Amount | None = None
    """Under a prompt, the target must lead by more than this. The default suits the dtype."""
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

    @property
    def asks_for_texts(self) -> bool:
        """Whether the model is to say each target with no state, which gives a compression ratio."""
        goal = self.goal
        is_other = goal.avoid or goal.distance or goal.reasoning or goal.judge_name
        return self.prompt.is_alone and not (is_other or self.prompt.prefill)

    @property
    def longest_fast_k(self) -> int:
        return self.max_k or DEFAULT_MAX_K

    @property
    def custom_code(self) -> dict[str, list[str]]:
        """The `module:function` names that it would import, by the job key that holds them."""
        searches = dict.fromkeys(rung.method for rung in self.ladder or () if ":" in rung.method)
        judges = [self.goal.judge] if isinstance(self.goal.judge, str) else []
        return {k: names for k, names in (("ladder", [*searches]), ("goal.judge", judges)) if names}

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if self.strategy == "paper" and self.ladder is not None:
            raise ValueError("give 'strategy' or 'ladder', not both")
        if self.strategy == "paper" and self.budget is not None:
            raise ValueError("the strategy 'paper' takes no 'budget': it runs Algorithm 1 in full")
        if self.max_k not in (None, DEFAULT_MAX_K) and (self.strategy == "paper" or self.ladder):
            raise ValueError("'max_k' is for the strategy 'fast'; other ladders list their lengths")
        if self.goal.reasoning and self.pairs.targets in ("top", "ranks"):
            raise ValueError(
                f"the targets '{self.pairs.targets}' rank the very next token, which "
                "'goal.reasoning' leaves to the model. Use other targets"
            )
        if self.device == "cuda" and self.gpus == 0:
            raise ValueError("the device 'cuda' needs 'gpus' of 1 or more")
        return self
