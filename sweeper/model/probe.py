"""Tells from their answers to fixed inputs whether two loaded models behave alike. No torch."""

import math
from collections.abc import Mapping
from typing import Any


def behaves_as(model: Mapping[str, Any], other: Mapping[str, Any]) -> bool:
    """Compare the `probe` of two manifests' `model`, as far as both go.

    The smaller `probe_tolerance` holds, so a hook on either side makes the comparison strict.
    """
    tolerance = min(side.get("probe_tolerance") or math.inf for side in (model, other))
    both = zip(model.get("probe") or (), other.get("probe") or (), strict=False)
    return all(abs(ours - theirs) <= tolerance for ours, theirs in both)
