"""A run's methods paragraph, for pasting into a paper."""

import shlex
from pathlib import PurePath

from sweeper.pairs import objects
from sweeper.report import summary
from sweeper.report.naming import folder_name, is_folder, model_name
from sweeper.report.sums import Subject

_PRODUCT = "reachability-sweeper"
_TARGETS = {
    "ground_truth": "the text's own continuation",
    "top": "the model's likeliest next tokens",
    "ranks": "next tokens at evenly spaced ranks",
    "uniform": "tokens drawn at random",
}


def methods(subject: Subject) -> str:
    status, manifest = subject.status, subject.run.manifest
    product = f"{_PRODUCT} {manifest['libraries'].get(_PRODUCT, '(version not recorded)')}"
    pairs = f"{status['pairs']:,} pairs of {status['states']:,} states"
    goal = f"A pair counts as reached when {status['goal']}"
    if subject.is_imported:
        table = manifest["imported_from"]
        sentences = [f"We read the results for {pairs} from {table} with {product}.", f"{goal}."]
    else:
        sentences = [
            f"We measured {_model(subject)} with {product}{_libraries(subject)}.",
            f"There are {pairs}{_source(subject)}.",
            summary.prompt_settings(manifest),
            *summary.system_message(subject),
            f"{goal}, by a margin above {manifest['identity']['min_margin']:g}.",
            _search(subject),
        ]
    sentences += [
        "ε(k) is the share of pairs with no known prompt of at most k tokens, and so an upper bound. "
        f"Intervals are 95% {_interval_method(subject)}.",
        *summary.cautions(subject),
    ]
    if command := _command(subject):
        if manifest["model"].get("in_memory"):
            sentences.append("Below, SAVED is a folder to which save_pretrained wrote that model.")
            command += ["--model", "SAVED"]
        if any(":" in rung["method"] for rung in manifest["job"]["ladder"] or ()):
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
    model = subject.run.manifest["model"]
    if model.get("in_memory"):
        return (
            f"a model in memory in {model['dtype']}, which was loaded from {model_name(model['name'])} "
            f"and may have been changed since (fingerprint {model['revision']} of its weights as they "
            "then were, with any adapter's)"
        )
    own, _, of_base = model["revision"].partition("+")
    text = _at_revision(subject.run.manifest["job"]["model"], own)
    if model.get("base"):
        base = _at_revision(model["base"], of_base) if of_base else "the weights beside it"
        text += f", a LoRA adapter on {base},"
    return f"{text} in {model['dtype']}"


def _at_revision(source: str, revision: str) -> str:
    return f"{model_name(source)} ({'fingerprint' if is_folder(source) else 'revision'} {revision})"


def _libraries(subject: Subject) -> str:
    versions = subject.run.manifest["libraries"]
    on_vllm = any("vllm" in engine.lower() for engine in subject.status["engines"])
    used = [name for name in ("torch", "transformers", *["vllm"] * on_vllm) if name in versions]
    return f" ({', '.join(f'{name} {versions[name]}' for name in used)})" if used else ""


def _source(subject: Subject) -> str:
    pairs = subject.run.manifest["job"]["pairs"]
    if not subject.results["source"].count():
        return (
            ""
            if pairs["file"] in (None, objects.NAME)
            else f", from {PurePath(pairs['file']).name}"
        )
    corpus = PurePath(pairs["corpus"]).name if pairs["corpus"] else "the built-in corpus"
    if dataset := pairs["dataset"]:
        dataset = dataset | {"commit": subject.run.manifest["dataset_commit"]}
        parts = [
            f"{key} {dataset[key]}"
            for key in ("name", "split", "revision", "commit")
            if dataset.get(key)
        ]
        corpus = f"{model_name(dataset['path'])} ({', '.join(parts)})"
    unit, of = pairs.get("unit", "token"), subject.run.manifest["job"]
    lengths = " or ".join(map(str, pairs["lengths"]))
    targets = f"all {pairs['y']!r}" if pairs.get("y") else _TARGETS[pairs["targets"]]
    if pairs["per_state"] > 1:
        targets += f", {pairs['per_state']} for each state"
    elif pairs["targets"] == "ground_truth" and not pairs.get("y"):
        targets += f", of {' and '.join(map(str, pairs['target_lengths']))} {unit}(s)"
    states = "The states"
    if of["limit"] == subject.status["pairs"]:
        states = f"They are a random part of those of {pairs['states']:,} states, which"
    return (
        f". {states} were sampled from {corpus} at lengths of {lengths} {unit}s; "
        f"the targets are {targets}"
    )


def _search(subject: Subject) -> str:
    manifest, versions = subject.run.manifest, subject.status["search_versions"]
    version = f", version {' and '.join(map(str, versions))}" if versions else ""
    tries = ""
    if subject.status["tries"]:
        tries = " (a try is the model tokens of one pass with a ten-token prompt)"
    return (
        f"The search ({summary.strategy(subject)}{version}; seed {manifest['identity']['seed']}) "
        f"looked for prompts of at most {max(manifest['lengths'])} tokens, with "
        f"{summary.budget(subject)}{tries}. Every prompt that counts was confirmed by a replay "
        "through the unmodified model."
    )


def _command(subject: Subject) -> list[str]:
    """Only the folder has all of it: the pairs, the revisions, and each budget in turn."""
    manifest = subject.run.manifest
    if manifest["kind"] != "sweep":
        return []
    trusting = ["--set", "trust_remote_code=true"] * manifest["job"]["trust_remote_code"]
    source = f"./{folder_name(subject.run.location)}"
    return ["sweeper", "run", source, "--out", "runs/repeat", *trusting]
