"""A run's methods paragraph, for pasting into a paper."""

import shlex
from pathlib import PurePath

from sweeper.job.record import read_job
from sweeper.pairs import objects
from sweeper.report import summary
from sweeper.report.aggregates import Subject
from sweeper.report.names import folder_name, is_folder, model_name

_PRODUCT = "reachability-sweeper"
_TARGETS = {
    "ground_truth": "the text's own continuation",
    "top": "the model's likeliest next tokens",
    "ranks": "next tokens at evenly spaced ranks",
    "uniform": "tokens drawn at random",
}


def methods(subject: Subject) -> str:
    status, manifest = subject.status, subject.manifest
    product = f"{_PRODUCT} {manifest.libraries.get(_PRODUCT, '(version not recorded)')}"
    pairs = f"{status['pairs']:,} pairs of {status['states']:,} states"
    goal = f"A pair counts as reached when {status['goal']}"
    if subject.is_imported:
        table = manifest.imported_from
        sentences = [f"We read the results for {pairs} from {table} with {product}.", f"{goal}."]
    else:
        sentences = [
            f"We measured {_model(subject)} with {product}{_libraries(subject)}.",
            f"There are {pairs}{_source(subject)}.",
            summary.prompt_settings(manifest),
            *summary.system_message(subject),
            f"{goal}, by a margin above {manifest.identity['min_margin']:g}.",
            _search(subject),
        ]
    sentences += [
        "ε(k) is the share of pairs with no known prompt of at most k tokens, and so an upper bound. "
        f"Intervals are 95% {_interval_method(subject)}.",
        *summary.cautions(subject),
    ]
    if command := _command(subject):
        if manifest.model.in_memory:
            sentences.append("Below, SAVED is a folder to which save_pretrained wrote that model.")
            command += ["--model", "SAVED"]
        if read_job(manifest).custom_searches:
            sentences.append(
                "Below, FOLDER holds the modules of the searches that the ladder names."
            )
            command += ["--set", "search_path=FOLDER"]
        sentences.append(
            f"From the directory that holds its folder, this command repeats the run: {shlex.join(command)}"
        )
    return " ".join(sentences)


def _interval_method(subject: Subject) -> str:
    if subject.rows["state_id"].is_unique().all():
        return "Clopper-Pearson intervals"
    return "Korn-Graubard intervals, clustered by state and widened for few or uneven states"


def _model(subject: Subject) -> str:
    model = subject.manifest.model
    if model.in_memory:
        return (
            f"a model in memory in {model.dtype}, which was loaded from {model_name(model.name)} "
            f"and may have been changed since (fingerprint {model.revision} of its weights as they "
            "then were, with any adapter's)"
        )
    own, _, of_base = model.revision.partition("+")
    text = _at_revision(read_job(subject.manifest).model, own)
    if model.base:
        base = _at_revision(model.base, of_base) if of_base else "the weights beside it"
        text += f", a LoRA adapter on {base},"
    return f"{text} in {model.dtype}"


def _at_revision(source: str, revision: str) -> str:
    return f"{model_name(source)} ({'fingerprint' if is_folder(source) else 'revision'} {revision})"


def _libraries(subject: Subject) -> str:
    versions = subject.manifest.libraries
    on_vllm = any("vllm" in engine.lower() for engine in subject.status["engines"])
    used = [name for name in ("torch", "transformers", *["vllm"] * on_vllm) if name in versions]
    return f" ({', '.join(f'{name} {versions[name]}' for name in used)})" if used else ""


def _source(subject: Subject) -> str:
    job = read_job(subject.manifest)
    pairs = job.pairs
    if not subject.results["source"].count():
        has_file = pairs.file not in (None, objects.NAME)
        return f", from {PurePath(str(pairs.file)).name}" if has_file else ""
    corpus = PurePath(pairs.corpus).name if pairs.corpus else "the built-in corpus"
    if dataset := pairs.dataset:
        details = dataset.model_dump(include={"name", "split", "revision"})
        details["commit"] = subject.manifest.dataset_commit
        parts = [f"{key} {value}" for key, value in details.items() if value]
        corpus = f"{model_name(dataset.path)} ({', '.join(parts)})"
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


def _search(subject: Subject) -> str:
    manifest, versions = subject.manifest, subject.status["search_versions"]
    version = f", version {' and '.join(map(str, versions))}" if versions else ""
    tries = ""
    if subject.status["tries"]:
        tries = " (a try is the model tokens of one pass with a ten-token prompt)"
    return (
        f"The search ({summary.strategy(subject)}{version}; seed {manifest.identity['seed']}) "
        f"looked for prompts of at most {max(manifest.lengths)} tokens, with "
        f"{summary.budget(subject)}{tries}. Every prompt that counts was confirmed by a replay "
        "through the unmodified model."
    )


def _command(subject: Subject) -> list[str]:
    """Only the folder has all of it: the pairs, the revisions, and each budget in turn."""
    manifest = subject.manifest
    if not manifest.is_sweep:
        return []
    trusting = ["--set", "trust_remote_code=true"] * read_job(manifest).trust_remote_code
    source = f"./{folder_name(subject.run.location)}"
    return ["sweeper", "run", source, "--out", "runs/repeat", *trusting]
