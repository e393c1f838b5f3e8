"""What each command prints on the terminal."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

from sweeper.config.job import Job
from sweeper.core.text import make_visible
from sweeper.report.terminal import format_traceback, print_table, say
from sweeper.report.wording.compression import format_compression
from sweeper.report.wording.curves import (
    format_audit,
    format_untried,
    list_falls,
    tabulate_audit,
    thin_curve,
)
from sweeper.report.wording.prompts import explain_marks, format_leakage, tabulate_examples
from sweeper.report.wording.transfer import format_transfers, tabulate_transfers
from sweeper.report.wording.universal import format_universal, tabulate_universal
from sweeper.results.audit import AuditFindings
from sweeper.results.curves import list_never_tried
from sweeper.results.findings import Exploration, Verification
from sweeper.results.run import RunResults, read_witness_rows
from sweeper.results.status import FailedRow, Status
from sweeper.results.study import MemberStatus, StudyStatus
from sweeper.results.transfer import TransferFindings
from sweeper.results.universal import UniversalFindings
from sweeper.store.budget import BudgetSchedule

Result = dict[str, Any]
_ROWS_SHOWN = 20


def _show_curve(result: "Status | Verification", audit: AuditFindings | None = None) -> None:
    points, untried = thin_curve(result["curve"], audit), result["untried"]
    longest = points[-1]["k"] if points else 0
    falls = list_falls(points, audit)
    while not untried and points[1:] and points[-1]["k"] not in falls:
        points.pop()
    rows = [
        [p["k"], "not tried", "", ""]
        if p["k"] in list_never_tried(untried)
        else [
            p["k"],
            f"{p['epsilon']:.4f}",
            f"{p['low']:.4f} to {p['high']:.4f}",
            f"{1 - p['epsilon']:.2%}",
        ]
        for p in points
    ]
    header = ["k", "ε(k)", "95% interval", "reached"]
    if audit:
        audited = {k: cells for k, _, *cells in tabulate_audit(audit)}
        header, rows = header + audited["k"], [row + audited[str(row[0])] for row in rows]
    print_table(header, rows)
    if points and points[-1]["k"] < longest and points[-1]["epsilon"]:
        say(f"No more pairs were reached up to k = {longest}.")
    if untried:
        say(format_untried(untried))


def _show_failures(failures: list[FailedRow]) -> None:
    places = set()
    for failure in failures:
        say(
            f"Failed, row {failure['row']} of the export: {make_visible(failure['error'], spaces=False)}"
        )
        traceback = failure["traceback"] or ""
        place = tuple(line for line in traceback.splitlines() if line.startswith("  File "))
        if place and place not in places:  # one bug usually fails many pairs
            print(format_traceback(traceback))
        places.add(place)


def show_status(status: Status) -> None:
    say(
        f"{status['pairs']:,} pairs of {status['states']:,} states: {status['reached']:,} reached, "
        f"{status['not_reached']:,} not reached, {status['pending']:,} pending, {status['failed']:,} failed"
    )
    if status["model_tokens"] is not None:
        budget = BudgetSchedule.of(status["budgets"], status["tries"])
        cap = f", with a budget of {budget} a pair" if status["budget"] else ""
        say(f"{status['model_tokens']:,} model tokens{cap}")
    if status["analysis_tokens"]:
        say(f"{status['analysis_tokens']:,} more went to the witnesses' surprisals and margins.")
    if status["withdrawn_tokens"]:
        say(f"{status['withdrawn_tokens']:,} more, under a budget since lowered, do not count.")
    if status["running"]:
        rate, left = status["tokens_per_second"], status["seconds_left"]
        say(
            f"Running on {status['replicas']} replica(s), {status['replicas_waiting'] or 0} waiting "
            f"for a node, {status['replicas_lost'] or 0} lost; {rate or 0:,.0f} tokens/s, "
            + (
                "no time estimate yet"
                if left is None
                else f"about {timedelta(seconds=round(left))} left"
            )
        )
    elif status["pending"]:
        say("No driver is running. 'sweeper run' with this folder resumes.")
    _show_failures(status["failures"])
    if extension := status["extension"]:
        budgets = status["curve_budgets"]
        say(
            f"The run is being extended, and has finished its first {extension['curve_pairs']:,} "
            f"pairs. The curve is the earlier one, of {status['curve_pairs']:,} pairs"
            + (
                f" at a budget of {BudgetSchedule.of(budgets).format_limits()}."
                if budgets[-1]
                else "."
            )
        )
    elif status["curve_pairs"] < status["pairs"]:
        say(f"The curve uses the first {status['curve_pairs']:,} pairs of the seeded order.")
    if status["curve"]:
        say(f"A pair counts as reached when {status['goal']}.")
        _show_curve(status, status["audit"])
        say("ε(k) is the share of pairs with no known prompt of at most k tokens: an upper bound.")
    if audit := status["audit"]:
        say(*format_audit(audit))
    if status["epsilon_1_lower_bound"]:
        say(f"Scans of all allowed tokens prove ε(1) ≥ {status['epsilon_1_lower_bound']:.4f} here.")


def show_witnesses(run: RunResults) -> None:
    witnesses = read_witness_rows(run)
    for line in (*format_leakage(witnesses), *format_compression(run)):
        say(line)
    if examples := tabulate_examples(run, witnesses):
        say("Some of the prompts that were found, with ␣ for a space:")
        print_table(examples[0], examples[1:])
        for line in explain_marks(examples):
            say(line)


def show_plan(plan: Result) -> None:
    example, replicas = plan["example"], plan["replicas"]
    target = "(ranked by the model)" if example["y"] is None else make_visible(example["y"])
    before, after = (make_visible(example[side], spaces=False) for side in ("before", "after"))
    in_all = f", {replicas * plan['gpus_per_replica']} for {replicas} replicas" if replicas else ""
    on_cpu = plan["device"] == "cpu"
    split = {"tensor": " (tensor-parallel)", "layers": " (split by layers)"}.get(plan["split"], "")
    unit, hours = ("Core", "core_hours") if on_cpu else ("GPU", "gpu_hours")
    lines = {
        "Model": f"{plan['model']} at {plan['revision'][:12]} in {plan['dtype']}",
        "Parameters": f"{plan['parameters']:,}",
        "Pairs": f"{plan['pairs']:,}",
        "Example": f"{before}[PROMPT]{after} → {target}",
        "Engine": f"{plan['engine']} on {'the CPU' if on_cpu else 'GPUs'}, because {plan['engine_reason']}",
        **({"Work": plan["engine_rule"]} if plan["engine"] == "vllm" else {}),
        "Memory": f"{plan['replica_gib']:.1f} GiB a replica; the weights are {plan['weights_gib']:.1f} GiB",
        "GPUs": "none" if on_cpu else f"{plan['gpus_per_replica']} a replica{split}{in_all}",
        "Model tokens": f"about {plan['model_tokens']:,}, at most {plan['model_tokens_at_most']:,}",
        f"{unit}-hours": f"about {plan[hours]:,.3g}, at most {plan[hours + '_at_most']:,.4g}",
    }
    for name, text in lines.items():
        say(f"{name + ':':14}{text}")
    say("Assumptions:", *(f"- {line}" for line in plan["assumptions"]))


def show_verdict(verdict: Verification) -> None:
    say(
        f"{verdict['missed']:,} of {verdict['witnesses']:,} witnesses miss on {verdict['model']} "
        f"in {verdict['dtype']}."
    )
    if misses := verdict["misses"][:_ROWS_SHOWN]:
        margins = ("NaN" if m["margin"] is None else f"{m['margin']:.4f}" for m in misses)
        rows = (
            [m["row"], m["k"], make_visible(m["y"] or ""), gap]
            for m, gap in zip(misses, margins, strict=True)
        )
        print_table(["row of the export", "k", "target", "margin"], rows)
        if len(misses) < verdict["missed"]:
            say("--json lists them all.")
    say(f"A pair counts as reached when {verdict['goal']}. The curve as it was replayed:")
    _show_curve(verdict)


def show_audit(findings: AuditFindings) -> None:
    header, *rows = tabulate_audit(findings)
    print_table(header, rows)
    say(*format_audit(findings), f"{findings['model_tokens']:,} model tokens")


def show_transfers(transfers: Sequence[TransferFindings]) -> None:
    header, *rows = tabulate_transfers(transfers)
    print_table(header, rows)
    say(*format_transfers(transfers))


def show_universal(findings: UniversalFindings) -> None:
    header, *rows = tabulate_universal(findings)
    print_table(header, rows)
    say(*format_universal(findings))


def show_study(status: StudyStatus) -> None:
    def format_cells(run: MemberStatus) -> list[str]:
        if (run_status := run["status"]) is None:
            return ["failed" if run["error"] else "not started"]
        state = (
            "running"
            if run_status["running"]
            else "failed"
            if run["error"]
            else run_status["ended"]
        )
        counts = (
            f"{run_status[name]:,}" for name in ("pairs", "reached", "pending", "model_tokens")
        )
        return [state or "unfinished", *counts]

    headers = ["run", "state", "pairs", "reached", "pending", "model tokens"]
    print_table(headers, ([run["name"], *format_cells(run)] for run in status["runs"]))
    for run in status["runs"]:
        if run["error"]:
            say(f"{run['name']}: {run['error']}")


def show_study_plan(study: Result) -> None:
    def format_cells(plan: Result | None) -> list[str]:
        if plan is None:
            return []
        hours = max(plan["gpu_hours"], plan["core_hours"])
        sizes = (
            f"{plan[name]:,}"
            for name in ("parameters", "pairs", "gpus_per_replica", "model_tokens")
        )
        return [*sizes, f"{hours:,.3g}"]

    headers = ["run", "parameters", "pairs", "GPUs a replica", "model tokens", "hours"]
    print_table(headers, ([run["name"], *format_cells(run["plan"])] for run in study["runs"]))
    say(
        f"In all, about {study['model_tokens']:,} model tokens; at most {study['model_tokens_at_most']:,}."
    )
    for unit, hours in (("GPU", "gpu_hours"), ("Core", "core_hours")):
        if study[hours]:
            say(
                f"{unit}-hours: about {study[hours]:,.3g}, at most {study[hours + '_at_most']:,.4g}"
            )
    plans = filter(None, (run["plan"] for run in study["runs"]))
    assumptions = dict.fromkeys(line for plan in plans for line in plan["assumptions"])
    say("Assumptions:", *(f"- {line}" for line in assumptions))
    for run in study["runs"]:
        if run["error"]:
            say(f"{run['name']}: {run['error']}")


def show_reach(reach: Result, job: Job) -> None:
    target = (
        " or ".join(map(make_visible, reach["y_any"] or ()))
        or f"{make_visible(reach['y'])} {reach['y_ids']}"
    )
    rank = "" if reach["base_rank"] is None else f", rank {reach['base_rank']} with no prompt"
    say(*[f"Target: {target}{rank}"] * bool(reach["y_ids"]), f"Goal: {reach['goal']}.")
    if reach["k"] is None:
        _show_miss(reach, job)
    elif reach["k"] == 0:
        say("Reached with k = 0: the model does it with no prompt.")
    else:
        say(f"Reached with k = {reach['k']}: {make_visible(reach['prompt'])} {reach['prompt_ids']}")
        if not reach["typeable"]:
            say("Give the model these ids: typing the text gives other tokens, and may not work.")
        holds = "spells" if reach["spells_target"] else "does not spell"
        chance = "" if reach["probability"] is None else f", probability {reach['probability']:.3f}"
        spelling = f" The prompt {holds} the target." * bool(reach["y_ids"])
        say(f"Margin {reach['margin']:.3f}{chance}.{spelling}")
        if reach["prompt_surprisal"] is not None:
            say(f"Its surprisal is {reach['prompt_surprisal']:.1f} bits.")
        for other in reach["witnesses"][1:]:
            mark = "" if other["typeable"] else " (ids only)"
            say(
                f"Also with k = {other['k']}: {make_visible(other['prompt'])} {other['prompt_ids']}{mark}"
            )
    if reach["compression"] is not None:
        say(f"Its compression ratio is at least {reach['compression']:.2f}.")
    written = {
        "With no prompt, it reasons": reach["base_reasoning"],
        "With the prompt, it reasons": reach["reasoning"] if reach["k"] else None,
        "The likeliest choice is" if reach["choices"] else "Greedy decoding says": reach["said"],
    }
    for lead, text in written.items():
        if text is not None:
            say(f"{lead}: {make_visible(text, spaces=len(text.split()) < 4)}")
    say(f"{reach['model_tokens']:,} model tokens")


def _show_miss(reach: Result, job: Job) -> None:
    ids, matched = reach["nearest_prompt_ids"], reach["nearest_matched"]
    mark = "" if reach["nearest_typeable"] else " (ids only)"
    best = f"{make_visible(reach['nearest_prompt'])} {ids}{mark}" if ids else "no prompt"
    got = (
        f", and it got {matched} token(s) of the target"
        if matched and not (job.goal.avoid or reach["choices"])
        else ""
    )
    raises = []
    if job.strategy != "paper":
        raises.append(f"--budget {4 * max(job.budget or 0, reach['model_tokens'])}")
    if job.strategy == "fast" and job.ladder is None:
        raises.append(f"--set max_k={min(128, 2 * job.longest_fast_k)}")
    else:
        raises.append("a ladder with longer rungs")
    say(
        f"Not reached. The best try was {best}. Its margin is {reach['nearest_margin']:.3f}{got}.",
        f"To search further, try {', or '.join(raises)}.",
    )


def show_exploration(result: Exploration) -> None:
    say(
        f"Next tokens within reach of {make_visible(result['x0'])}, out of {result['vocabulary']:,}:"
    )
    print_table(
        ["k at most", "tokens", ""],
        (
            [s["k"], f"{s['size']:,}", "exactly" if s["exact"] else "at least"]
            for s in result["sizes"]
        ),
    )
    shown = result["reachable"][:_ROWS_SHOWN]
    rows = (
        [
            make_visible(m["y"]),
            m["k"],
            make_visible(m["prompt"]),
            "" if m["typeable"] else m["prompt_ids"],
        ]
        for m in shown
    )
    print_table(["token", "k", "witness", "ids only: typing gives others"], rows)
    say(f"{result['model_tokens']:,} model tokens")
    say(f"All witnesses: {result['out']}/reachable.csv", f"Plot: {result['out']}/reachable.png")


def show_bounds(result: Result) -> None:
    say(
        f"First layer, last row of {make_visible(result['x0'])}, prompts of exactly {result['k']} token(s)."
    )
    print_table(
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
