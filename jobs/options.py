"""The command line's flags, and the job that they add up to."""

import inspect
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from sweeper.core.errors import InputError, format_suggestion

if TYPE_CHECKING:
    from sweeper.config.job import Job
    from sweeper.config.study import Variant
    from sweeper.planning.request import RunRequest

SHIPPED = Path(__file__).parent

JobFile = Annotated[
    str | None, Argument(metavar="[JOB.yaml]", help="A job file, or the name of a shipped one.")
]
Folder = Annotated[str, Argument(metavar="DIR", help="A run folder: a path, s3://... or gs://...")]
Out = Annotated[str | None, Option(help="The run folder: a path, s3://... or gs://...")]
To = Annotated[str, Option(help="A .parquet, .csv or .jsonl file.")]
Model = Annotated[str | None, Option(help="A hub id or a folder. The default is GPT-2.")]
PairsFile = Annotated[str | None, Option(help="A table of pairs.")]
Limit = Annotated[int | None, Option(help="Keep a seeded sample of this many rows.")]
Seed = Annotated[int | None, Option(help="Seeds sampling and search.")]
Strategy = Annotated[str | None, Option(help="fast (the default) or paper.")]
Budget = Annotated[int | None, Option(help="A pair's cap in model tokens.")]
ForbidTarget = Annotated[bool, Option("--forbid-target", help="Ban the target from the prompt.")]
Engine = Annotated[str | None, Option(help="auto, torch or vllm.")]
Dtype = Annotated[str | None, Option(help="auto, float32, bfloat16 or float16.")]
Device = Annotated[str | None, Option(help="auto, cpu or cuda.")]
Replicas = Annotated[int | None, Option(help="The most replicas at a time.")]
Gpus = Annotated[int | None, Option(help="GPUs for each replica; on the CPU, processes.")]
Address = Annotated[str | None, Option(help="A Ray cluster to join.")]
RetryFailed = Annotated[bool, Option("--retry-failed", help="Try failed pairs again.")]
Settings = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", help="Set any job key; may be repeated.")
]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
Lengths = Annotated[
    list[int] | None,
    Option("--k", min=0, help="A k at which to compare a study's runs; may be repeated."),
]
State = Annotated[str, Option("--x0", help="The state, as text.")]

_KEYS = {"pairs": "pairs.file", "forbid_target": "prompt.forbid_target"}
_TEXT_KEYS = (
    "model",
    "revision",
    "out",
    "address",
    "prompt.template",
    "prompt.prefill",
    "goal.reasoning.until",
    "goal.reasoning.then",
    "goal.judge",
    "pairs.file",
    "pairs.corpus",
    "pairs.encoding",
    "pairs.y",
    "search_path",
)


_FLAGS = {
    "job": JobFile,
    "out": Out,
    "model": Model,
    "pairs": PairsFile,
    "limit": Limit,
    "seed": Seed,
    "strategy": Strategy,
    "budget": Budget,
    "forbid_target": ForbidTarget,
    "engine": Engine,
    "dtype": Dtype,
    "device": Device,
    "replicas": Replicas,
    "gpus": Gpus,
    "address": Address,
    "settings": Settings,
    "retry_failed": RetryFailed,
}
RUN_FLAGS = tuple(name for name in _FLAGS if name != "retry_failed")
ENGINE_FLAGS = ("engine", "dtype", "device", "gpus", "settings")

Command = Callable[..., None]


def add_job_flags(
    *names: str, make: Callable[[Mapping[str, Any]], Any] | None = None
) -> Callable[[Command], Command]:
    """Give a command these flags, and hand it the job that they make as its first argument."""
    # Not cyclopts, which takes a typed model: it reads `--k 1.5` as 2, and `--x0 -h` as a call for help.

    def decorate(command: Command) -> Command:
        def with_flags(**given: Any) -> None:
            command((make or make_job)({name: given.pop(name) for name in names}), **given)

        keyword = inspect.Parameter.KEYWORD_ONLY
        declared = list(inspect.signature(command).parameters.values())[1:]
        parameters = [parameter.replace(kind=keyword) for parameter in declared]
        for name in names:
            default = False if name in ("forbid_target", "retry_failed") else None
            parameters.append(
                inspect.Parameter(name, keyword, default=default, annotation=_FLAGS[name])
            )
        with_flags.__dict__["__signature__"] = inspect.Signature(parameters)
        with_flags.__annotations__ = {
            parameter.name: parameter.annotation for parameter in parameters
        }
        with_flags.__name__, with_flags.__doc__ = command.__name__, command.__doc__
        return with_flags

    return decorate


def collect_overrides(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Return the job keys that a command's parameters set."""
    from sweeper.config.yaml_parser import parse_yaml

    keys = {
        _KEYS.get(name, name): value
        for name, value in flags.items()
        if name not in ("job", "settings") and value is not None and value is not False
    }
    for setting in flags.get("settings") or ():
        key, equals, text = setting.partition("=")
        if not equals or not key:
            raise InputError(f"--set takes key.path=value, not '{setting}'.")
        verbatim = key in _TEXT_KEYS and text != "null" and not text.startswith('"')
        keys[key] = text if verbatim else parse_yaml(text, f"--set {key}", key)
    return keys


def make_job(flags: Mapping[str, Any]) -> "Job":
    from sweeper.config.job_file import load_job

    path = find_job(flags["job"]) if flags.get("job") else None
    return load_job(path, collect_overrides(flags))


def make_study(flags: Mapping[str, Any]) -> "list[Variant]":
    from sweeper.config.study import load_study

    if not flags["job"]:
        raise InputError(
            f"Name a study file, or a shipped one: {', '.join(list_shipped_studies())}."
        )
    return load_study(find_job(flags["job"]), collect_overrides(flags))


def make_job_or_study(flags: Mapping[str, Any]) -> "Job | list[Variant]":
    from sweeper.config.study import is_study

    return (make_study if flags["job"] and is_study(find_job(flags["job"])) else make_job)(flags)


def make_run_request(flags: Mapping[str, Any], kind: str = "sweep") -> "RunRequest":
    from sweeper.planning.request import is_folder_name, make_request

    name = flags["job"]
    # With --out, a shipped job's name keeps its meaning even where a folder is called the same.
    is_shipped = name in list_shipped_jobs() and flags["out"] is not None
    is_run = name and is_folder_name(name) and not is_shipped
    return make_request(
        find_job(name) if name and not is_run else name, collect_overrides(flags), kind
    )


def make_requests(flags: Mapping[str, Any]) -> "list[RunRequest]":
    """Make one request for a job or a run folder, and one for each run of a study."""
    from sweeper.planning.request import RunRequest, is_folder_name

    if flags["job"] and is_folder_name(flags["job"]):
        return [make_run_request(flags, "universal")]
    made = make_job_or_study(flags)
    return (
        [RunRequest(variant.job) for variant in made]
        if isinstance(made, list)
        else [RunRequest(made)]
    )


def list_shipped_jobs() -> dict[str, Path]:
    return {path.stem: path for path in sorted(SHIPPED.glob("*.yaml"))}


def list_shipped_studies() -> dict[str, Path]:
    return {path.stem: path for path in sorted(SHIPPED.glob("studies/*.yaml"))}


def find_job(name: str) -> Path:
    path, shipped = Path(name).expanduser(), list_shipped_jobs() | list_shipped_studies()
    if path.is_file():
        return path
    if path.parent.name in ("", "jobs") and (stem := path.name.removesuffix(".yaml")) in shipped:
        return shipped[stem]
    is_path = path.suffix in (".yaml", ".yml") or path.parent.name not in ("", "jobs")
    hint = "" if is_path else f" {format_suggestion(name, shipped)}"
    if path.is_dir():
        raise InputError(f"{name} is a folder, and this command needs a job file.")
    raise InputError(
        f"There is no job file or run folder '{name}', and no shipped job of that name.{hint}"
    )
