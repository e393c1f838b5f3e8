"""A run's methods paragraph, for pasting into a paper."""

import shlex
from pathlib import PurePath

from sweeper.config.record import read_job
from sweeper.data import records
from sweeper.report.aggregates import ReportedRun
from sweeper.report.names import format_folder_name, format_source, is_folder
from sweeper.report.summary import (
    describe_budget,
    describe_prompt,
    describe_strategy,
    describe_system_message,
    list_cautions,
)
from sweeper.report.wording import format_audit

_PRODUCT = "reachability-sweeper"
_TARGETS = {
    "ground_truth": "the text's own continuation",
    "top": "the model's likeliest next tokens",
    "ranks": "next tokens at evenly spaced ranks",
    "uniform": "tokens drawn at random",
}


def format_methods(subject: ReportedRun) -> str:
    """Write a run's methods paragraph, for pasting into a paper."""
    status, manifest = subject.status, subject.manifest
    product = f"{_PRODUCT} {manifest.libraries.get(_PRODUCT, '(version not recorded)')}"
    pairs = f"{status['pairs']:,} pairs of {status['states']:,} states"
    goal = f"A pair counts as reached when {status['goal']}"
    if subject.is_imported:
        table = manifest.imported_from
        sentences = [f"We read the results for {pairs} from {table} with {product}.", f"{goal}."]
    else:
        sentences = [
            f"We measured {_describe_exact_model(subject)} with {product}{_describe_libraries(subject)}.",
            f"There are {pairs}{_describe_source(subject)}.",
            describe_prompt(manifest),
            *describe_system_message(subject),
            f"{goal}, by a margin above {manifest.identity['min_margin']:g}.",
            _describe_search(subject),
        ]
    sentences += [
        "ε(k) is the share of pairs with no known prompt of at most k tokens, and so an upper bound. "
        f"Intervals are 95% {_name_interval_method(subject)}.",
        *(format_audit(subject.audit)[:1] if subject.audit else ()),
        *list_cautions(subject),
    ]
    if command := _make_repeat_command(subject):
        if manifest.model.in_memory:
            sentences.append("Below, SAVED is a folder to which save_pretrained wrote that model.")
            command += ["--model", "SAVED"]
        if read_job(manifest).custom_code:
            sentences.append("Below, FOLDER holds the modules of the functions that the job names.")
            command += ["--set", "search_path=FOLDER"]
        sentences.append(
            f"From the directory that holds its folder, this command repeats the run: {shlex.join(command)}"
        )
    return " ".join(sentences)


def _name_interval_method(subject: ReportedRun) -> str:
    if subject.rows["state_id"].is_unique().all():
        return "Clopper-Pearson intervals"
    return "Korn-Graubard intervals, clustered by state and widened for few or uneven states"


def _describe_exact_model(subject: ReportedRun) -> str:
    model = subject.manifest.model
    if model.in_memory:
        return (
            f"a model in memory in {model.dtype}, which was loaded from {format_source(model.name)} "
            f"and may have been changed since (fingerprint {model.revision} of its weights as they "
            "then were, with any adapter's)"
        )
    revision, _, of_base = model.revision.partition("+")
    text = _format_revision(read_job(subject.manifest).model, revision)
    if model.base:
        base = _format_revision(model.base, of_base) if of_base else "the weights beside it"
        text += f", a LoRA adapter on {base},"
    return f"{text} in {model.dtype}"


def _format_revision(source: str, revision: str) -> str:
    return (
        f"{format_source(source)} ({'fingerprint' if is_folder(source) else 'revision'} {revision})"
    )


def _describe_libraries(subject: ReportedRun) -> str:
    versions = subject.manifest.libraries
    on_vllm = any("vllm" in engine.lower() for engine in subject.status["engines"])
    used = [name for name in ("torch", "transformers", *["vllm"] * on_vllm) if name in versions]
    return f" ({', '.join(f'{name} {versions[name]}' for name in used)})" if used else ""


def _describe_source(subject: ReportedRun) -> str:
    job = read_job(subject.manifest)
    pairs = job.pairs
    if not subject.run.stored.pairs("source")["source"].count():
        has_file = pairs.file not in (None, records.IN_MEMORY_NAME)
        return f", from {PurePath(str(pairs.file)).name}" if has_file else ""
    corpus = PurePath(pairs.corpus).name if pairs.corpus else "the built-in corpus"
    if dataset := pairs.dataset:
        details = dataset.model_dump(include={"name", "split", "revision"})
        details["commit"] = subject.manifest.dataset_commit
        parts = [f"{key} {value}" for key, value in details.items() if value]
        corpus = f"{format_source(dataset.path)} ({', '.join(parts)})"
    lengths = " or ".join(map(str, pairs.lengths))
    targets = f"all {pairs.y!r}" if pairs.y else _TARGETS[pairs.targets]
    if pairs.per_state > 1:
        targets += f", {pairs.per_state} for each state"
    elif pairs.targets == "ground_truth" and not pairs.y:
        targets += f", of {' and '.join(map(str, pairs.target_lengths))} {pairs.unit}(s)"
    states = "The states"
    if job.limit == subject.status["pairs"]:
        states = f"They are a random part of those of {pairs.states:,} states, which"
    return (
        f". {states} were sampled from {corpus} at lengths of {lengths} {pairs.unit}s; "
        f"the targets are {targets}"
    )


def _describe_search(subject: ReportedRun) -> str:
    manifest, versions = subject.manifest, subject.status["search_versions"]
    version = f", version {' and '.join(map(str, versions))}" if versions else ""
    tries = ""
    if subject.status["tries"]:
        tries = " (a try is the model tokens of one pass with a ten-token prompt)"
    return (
        f"The search ({describe_strategy(subject)}{version}; seed {manifest.identity['seed']}) "
        f"looked for prompts of at most {max(manifest.lengths)} tokens, with "
        f"{describe_budget(subject)}{tries}. Every prompt that counts was confirmed by a replay "
        "through the unmodified model."
    )


def _make_repeat_command(subject: ReportedRun) -> list[str]:
    """Make the command that repeats the run from its folder."""
    # Only the folder has all of it: the pairs, the revisions, and each budget in turn.
    manifest = subject.manifest
    if not manifest.is_sweep:
        return []
    trusting = ["--set", "trust_remote_code=true"] * read_job(manifest).trust_remote_code
    source = f"./{format_folder_name(subject.run.location)}"
    return ["sweeper", "run", source, "--out", "runs/repeat", *trusting]
