"""The measured parts on what long rows need: recomputed layers, shared heads, and the plan's time."""

import statistics
import tempfile
from dataclasses import replace
from pathlib import Path

from benchmarks.checks import measure, measured, median_seconds, speed_up
from benchmarks.group import run_arms
from benchmarks.parts import ON_DEVICE, PLAN_SHAPES, Arms, Bench, Result, plan_workload
from benchmarks.workload import FULL, REFERENCE_LENGTH, Shape, Trial, write_files

# Attention is nine tenths of its work, on rows of twice the reference length.
THREE_HEADS = Shape(hidden=96, mlp=336, heads=3, kv_heads=1, layers=4, vocabulary=512)
TIMED_SHAPES = ("long", "wide", "recomputed")


def recompute(bench: Bench) -> Result:
    """The growth of step memory from half the length to all of it, and the speed, against the leanest peer's."""
    arms: Arms = {"ulysft": ("ulysft", ON_DEVICE | {"recompute_layers": True}), "DeepSpeed tiled": ("deepspeed", {})}
    work = bench.workload(FULL, steps=3)
    runs, result, _ = bench.run(work, arms, weigh=False)
    ratio, ratios = speed_up(*runs.values())
    result["seconds"] = {arm: median_seconds(steps) for arm, steps in runs.items()}

    lengths = (work.lengths[0] // 2, work.lengths[0])
    runs, result["weighed"], _ = bench.run(replace(work, lengths=lengths), arms, weigh=True)
    sizes = {arm: [step["memory"] for step in measured(steps)] for arm, steps in runs.items()}
    growth = {arm: (more - less) / (lengths[1] - lengths[0]) for arm, (less, more) in sizes.items()}
    ours, theirs = growth.values()
    return result | {
        "agreement": min(result["agreement"], result["weighed"]["agreement"], key=lambda check: check["agree"]),
        "bytes": {arm: more for arm, (_, more) in sizes.items()},
        "bytes_for_each_token": growth,
        "measures": [
            measure(
                "growth of step memory against the leanest, 32 layers", ours / theirs, "at most", bench.target(0.55)
            ),
            measure("step speed against it", ratio, "at least", bench.target(1.2), each_step=ratios),
        ],
    }


def heads(bench: Bench) -> Result:
    work = bench.workload(THREE_HEADS, steps=3)
    work = replace(work, lengths=(bench.length or 2 * REFERENCE_LENGTH,) * len(work.lengths))
    arms: Arms = {"ulysft": ("ulysft", {}), "split_heads=false": ("ulysft", {"split_heads": False})}
    runs, result, _ = bench.run(work, arms, weigh=False)
    ratio, ratios = speed_up(*runs.values())
    line = measure(
        "step speed with 3 heads against whole heads", ratio, "at least", bench.target(1.15), each_step=ratios
    )
    return result | {"seconds": {arm: median_seconds(steps) for arm, steps in runs.items()}, "measures": [line]}


def times(bench: Bench) -> Result:
    """The plan's step time against the measured one. Each step takes turns with a measurement of the device's rates."""
    from benchmarks.arms.rates import rates_of
    from benchmarks.planned import step_seconds

    result: Result = {"shapes": {}, "seconds": {}, "measures": []}
    for name in TIMED_SHAPES:
        work, folder = plan_workload(bench, name, steps=3), Path(tempfile.mkdtemp(dir=bench.scratch))
        write_files(work, folder)
        trials = {arm: Trial(arm, work, folder, PLAN_SHAPES[name][3]) for arm in ("ulysft", "rates")}
        runs = run_arms(trials, alternate=bench.device == "cpu", weigh=False, say=bench.say)
        rates = [rates_of(step, bench.ranks) for step in measured(runs["rates"])]
        planned = step_seconds(trials["ulysft"], rates)
        ratios = [one / step["seconds"] for one, step in zip(planned, measured(runs["ulysft"]), strict=True)]
        result["shapes"][name] = {"rates": [one._asdict() for one in rates], "planned over measured": ratios}
        result["seconds"] |= {f"{name}, planned": statistics.median(planned), name: median_seconds(runs["ulysft"])}
        error = abs(statistics.median(ratios) - 1)
        result["measures"].append(
            measure(f"relative error of the plan's time, {name}", error, "at most", bench.target(0.25))
        )
    return result


PARTS = {"recompute": recompute, "heads": heads, "times": times}
