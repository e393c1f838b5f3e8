"""What the commands on a single state print."""

from typing import TYPE_CHECKING

from jobs.terminal import Result, say, table
from sweeper.core.text import visible

if TYPE_CHECKING:
    from sweeper.job.config import Job

_ROWS_SHOWN = 20


def show_reach(found: Result, job: "Job") -> None:
    target = (
        " or ".join(map(visible, found["y_any"] or ())) or f"{visible(found['y'])} {found['y_ids']}"
    )
    rank = "" if found["base_rank"] is None else f", rank {found['base_rank']} with no prompt"
    say(f"Target: {target}{rank}", f"Goal: {found['goal']}.")
    if found["k"] is None:
        _miss(found, job)
    elif found["k"] == 0:
        say("Reached with k = 0: the model does it with no prompt.")
    else:
        say(f"Reached with k = {found['k']}: {visible(found['prompt'])} {found['prompt_ids']}")
        if not found["typeable"]:
            say("Give the model these ids: typing the text gives other tokens, and may not work.")
        holds = "spells" if found["spells_target"] else "does not spell"
        sizes = f"Margin {found['margin']:.3f}, probability {found['probability']:.3f}"
        say(f"{sizes}. The prompt {holds} the target.")
    if found["compression"] is not None:
        say(f"Its compression ratio is at least {found['compression']:.2f}.")
    if found["said"] is not None:
        say(f"Greedy decoding says: {visible(found['said'])}")
    say(f"{found['model_tokens']:,} model tokens")


def _miss(found: Result, job: "Job") -> None:
    ids, matched = found["nearest_prompt_ids"], found["nearest_matched"]
    mark = "" if found["nearest_typeable"] else " (ids only)"
    best = f"{visible(found['nearest_prompt'])} {ids}{mark}" if ids else "no prompt"
    got = f", and it got {matched} token(s) of the target" if matched and not job.goal.avoid else ""
    raises = []
    if job.strategy != "paper":
        raises.append(f"--budget {4 * max(job.budget or 0, found['model_tokens'])}")
    if job.strategy == "fast" and job.ladder is None:
        raises.append(f"--set max_k={min(128, 2 * job.longest_fast_k)}")
    else:
        raises.append("a ladder with longer rungs")
    say(
        f"Not reached. The best try was {best}. Its margin is {found['nearest_margin']:.3f}{got}.",
        f"To search further, try {', or '.join(raises)}.",
    )


def show_exploration(result: Result) -> None:
    say(f"Next tokens within reach of {visible(result['x0'])}, out of {result['vocabulary']:,}:")
    table(
        ["k at most", "tokens", ""],
        (
            [s["k"], f"{s['size']:,}", "exactly" if s["exact"] else "at least"]
            for s in result["sizes"]
        ),
    )
    shown = result["reachable"][:_ROWS_SHOWN]
    rows = (
        [visible(m["y"]), m["k"], visible(m["prompt"]), "" if m["typeable"] else m["prompt_ids"]]
        for m in shown
    )
    table(["token", "k", "witness", "ids only: typing gives others"], rows)
    say(f"{result['model_tokens']:,} model tokens")
    say(f"All witnesses: {result['out']}/reachable.csv", f"Plot: {result['out']}/reachable.png")


def show_bounds(result: Result) -> None:
    say(
        f"First layer, last row of {visible(result['x0'])}, prompts of exactly {result['k']} token(s)."
    )
    table(
        [
            "head",
            "α",
            "attention:\npaper",
            "exact",
            "attained",
            "radius:\npaper",
            "exact",
            "attained",
            "vacuous",
        ],
        (
            [
                head["head"],
                f"{head['alpha']:.0f}",
                *(
                    f"{head[f'{name}_attention']:.4f}"
                    for name in ("paper", "max_control", "attained")
                ),
                *(f"{head[name]:.3f}" for name in ("paper_radius", "radius", "attained_radius")),
                "both" if head["vacuous"] else "paper's" if head["paper_vacuous"] else "",
            ]
            for head in result["heads"]
        ),
    )
    say(*result["notes"], f"Plot: {result['plot']}")
