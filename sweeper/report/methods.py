"""A run's methods paragraph, for pasting into a paper."""

import shlex
from collections.abc import Sequence
from pathlib import PurePath

from sweeper.config.job import EXAM_TARGETS
from sweeper.config.record import read_job
from sweeper.core.text import format_count
from sweeper.data import records
from sweeper.report.aggregates import ReportedRun
from sweeper.report.names import format_folder_name, format_source, is_folder
from sweeper.report.summary import (
    count_pairs,
    describe_budget,
    describe_prompt,
    describe_strategy,
    describe_system_message,
    list_cautions,
)
from sweeper.report.wording.curves import format_audit
from sweeper.results.universal import UniversalFindings
from sweeper.store.manifest import Manifest
from sweeper.store.reader import StoredRun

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
    product, pairs = name_product(manifest), count_pairs(status["pairs"], status["states"])
    goal = f"A pair counts as reached when {status['goal']}"
    if subject.is_imported:
        table = manifest.imported_from
        sentences = [f"We read the results for {pairs} from {table} with {product}.", f"{goal}."]
    else:
        sentences = [
            f"We measured {_describe_exact_model(manifest)} with {product}{_describe_libraries(subject)}.",
            f"We used {pairs}{_describe_source(subject.run.stored)}.",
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


def format_universal_methods(stored: StoredRun, findings: UniversalFindings) -> str:
    manifest, states = stored.manifest, stored.pairs("state_id")["state_id"].n_unique()
    held_out = count_pairs(len(findings["held_out_rows"]), findings["held_out_states"])
    sentences = [
        f"We measured {_describe_exact_model(manifest)} with {name_product(manifest)}.",
        f"We used {count_pairs(findings['pairs'], states)}{_describe_source(stored)}.",
        describe_prompt(manifest),
        f"A pair counts as reached when {findings['goal']}.",
        f"For each length up to {format_count(max(manifest.lengths), 'token')}, one prompt was sought "
        f"for all pairs, by token swaps that gradients propose and successive halving (seed "
        f"{manifest.identity['seed']}; {findings['model_tokens']:,} model tokens in all).",
        f"Held out from the search and from the choice of the prompt: {held_out}.",
        "Every hit was confirmed by a replay through the unmodified model. Intervals are 95%, "
        "clustered by state.",
    ]
    return " ".join(sentences)


def name_product(manifest: Manifest) -> str:
    return f"{_PRODUCT} {manifest.libraries.get(_PRODUCT, '(version not recorded)')}"


def _name_interval_method(subject: ReportedRun) -> str:
    if subject.rows["state_id"].is_unique().all():
        return "Clopper-Pearson intervals"
    return "Korn-Graubard intervals, clustered by state and widened for few or uneven states"


def _describe_exact_model(manifest: Manifest) -> str:
    model = manifest.model
    if model.in_memory:
        return (
            f"a model in memory in {model.dtype}, which was loaded from {format_source(model.name)} "
            f"and may have been changed since (fingerprint {model.revision} of its weights as they "
            "then were, with any adapter's)"
        )
    revision, _, of_base = model.revision.partition("+")
    text = _format_revision(read_job(manifest).model, revision)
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


def _describe_source(stored: StoredRun) -> str:
    job, sources = read_job(stored.manifest), stored.pairs("source")["source"]
    pairs = job.pairs
    corpus = PurePath(pairs.corpus).name if pairs.corpus else "the built-in corpus"
    if dataset := pairs.dataset:
        details = dataset.model_dump(include={"name", "split", "revision"})
        details["commit"] = stored.manifest.dataset_commit
        parts = [f"{key} {value}" for key, value in details.items() if value]
        corpus = f"{format_source(dataset.path)} ({', '.join(parts)})"
    if not sources.count():
        has_file = pairs.file not in (None, records.IN_MEMORY_NAME)
        source = PurePath(str(pairs.file)).name if has_file else pairs.dataset and corpus
        asked = f", with the {pairs.targets} answers as targets" * (pairs.targets in EXAM_TARGETS)
        return (f", from {source}" if source else "") + asked
    lengths = _list_lengths(pairs.lengths, "or", pairs.unit)
    targets = f"all {pairs.y!r}" if pairs.y else _TARGETS[pairs.targets]
    if pairs.per_state > 1:
        targets += f", {pairs.per_state} for each state"
    elif pairs.targets == "ground_truth" and not pairs.y:
        targets += f", of {_list_lengths(pairs.target_lengths, 'and', pairs.unit)}"
    states = "The states"
    if job.limit == len(sources):
        states = f"They are a random part of those of {format_count(pairs.states, 'state')}, which"
    return (
        f". {states} were sampled from {corpus} at lengths of {lengths}; the targets are {targets}"
    )


def _list_lengths(lengths: Sequence[int], joint: str, unit: str) -> str:
    return f" {joint} ".join([*map(str, lengths[:-1]), format_count(lengths[-1], unit)])


def _describe_search(subject: ReportedRun) -> str:
    manifest, versions = subject.manifest, subject.status["search_versions"]
    version = f", version {' and '.join(map(str, versions))}" if versions else ""
    tries = ""
    if subject.status["tries"]:
        tries = " (a try is the model tokens of one pass with a ten-token prompt)"
    return (
        f"The search ({describe_strategy(subject)}{version}; seed {manifest.identity['seed']}) "
        f"looked for prompts of at most {format_count(max(manifest.lengths), 'token')}, with "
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
