"""What is said of a curve and of its audit."""

from collections.abc import Sequence
from itertools import pairwise

from sweeper.core.text import format_count
from sweeper.results.audit import AuditFindings
from sweeper.results.curves import CurvePoint, UntriedLength

_READABLE = 20  # rows of a curve
_NAMED = 10  # lengths in a sentence


def list_falls(points: Sequence[CurvePoint], audit: AuditFindings | None) -> set[int]:
    """List the k at which a curve falls, plain or audited."""
    plain = [(point["k"], point["epsilon"]) for point in points]
    audited = [(point["k"], point["audited"]) for point in audit["curve"]] if audit else []
    return {
        k for curve in (plain, audited) for (_, last), (k, now) in pairwise(curve) if now != last
    }


def thin_curve(points: Sequence[CurvePoint], audit: AuditFindings | None) -> list[CurvePoint]:
    """Cut a curve that is too long to read down to its ends and the points at which it falls."""
    if len(points) <= _READABLE:
        return list(points)
    falls = list_falls(points, audit)
    return [points[0], *(point for point in points[1:-1] if point["k"] in falls), points[-1]]


def format_untried(lengths: Sequence[UntriedLength]) -> str:
    most, ks = max(length["pairs"] for length in lengths), [str(length["k"]) for length in lengths]
    named = ", ".join(ks if len(ks) <= _NAMED else [*ks[: _NAMED - 1], "...", ks[-1]])
    return (
        f"At k = {named}, the budget ran out before any prompt of that length was tried for "
        f"{'up to ' * (len(lengths) > 1)}{most:,} of the missed pairs. They count as not reached."
    )


def format_audit(findings: AuditFindings) -> list[str]:
    if not findings["could_get_shorter"]:
        return ["No pair could get shorter, so there is nothing to audit."]
    return [
        f"An audit searched {findings['sampled']:,} of the "
        f"{format_count(findings['could_get_shorter'], 'pair')} that "
        f"could get shorter again (fast, with another seed and {findings['budget']} a pair), and "
        f"shortened {findings['shortened']:,}. The audited ε estimates what that effort would leave "
        "on all of the run's pairs.",
        "An audit is still a search, not a proof: shorter prompts may exist that it missed too.",
    ]


def tabulate_audit(findings: AuditFindings) -> list[list[str]]:
    """Return a header, then a row for each k."""
    cells = ("{k}", "{epsilon:.4f}", "{audited:.4f}", "{low:.4f} to {high:.4f}")
    rows = [[cell.format(**point) for cell in cells] for point in findings["curve"]]
    return [["k", "ε(k)", "audited ε(k)", "its 95% interval"], *rows]
