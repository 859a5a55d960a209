"""What makes a comparison count, and how its figures are held against a target."""

import math
import statistics
from typing import Any, Literal

from benchmarks.group import Runs, Step

# Relative. The gradient norm is checked too: on random tokens the loss barely notices a wrong gradient.
TOLERANCES = {
    "fp32": {"loss": 1e-4, "grad_norm": 1e-3},
    "bf16": {"loss": 2e-2, "grad_norm": 5e-2},
}


def agreement(runs: Runs, precision: str) -> dict[str, Any]:
    """The largest relative difference from the first arm, over all arms and steps. What is not finite disagrees."""
    first, *_ = runs.values()
    tolerances = TOLERANCES[precision]
    worst = {
        key: max(_gap(one[key], other[key]) for run in runs.values() for one, other in zip(first, run, strict=True))
        for key in tolerances
    }
    return worst | {"agree": all(worst[key] <= tolerances[key] for key in tolerances)}


def measured(steps: list[Step]) -> list[Step]:
    return [step for step in steps if not step["warm_up"]]


def median_seconds(steps: list[Step]) -> float:
    return statistics.median(step["seconds"] for step in measured(steps))


def step_memory(steps: list[Step]) -> float:
    return max(step["memory"] for step in measured(steps))


def speed_up(ours: list[Step], peer: list[Step]) -> tuple[float, list[float]]:
    """The median of the ratios of steps taken side by side, and those ratios."""
    ratios = [theirs["seconds"] / own["seconds"] for own, theirs in zip(measured(ours), measured(peer), strict=True)]
    return statistics.median(ratios), ratios


def measure(
    name: str, value: float, bound: Literal["at least", "at most"], target: float | None, **more: Any
) -> dict[str, Any]:
    """A line of the table. Without a target there is no verdict."""
    met = None if target is None else value >= target if bound == "at least" else value <= target
    return {"name": name, "value": value, "bound": bound, "target": target, "met": met, **more}


def _gap(one: float, other: float) -> float:
    if not (math.isfinite(one) and math.isfinite(other)):
        return math.inf
    return 0.0 if one == other else abs(one - other) / max(abs(one), abs(other))
