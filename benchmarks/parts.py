"""The parts of the benchmark. Each runs its arms, and returns its figures as a dict that goes into the JSON."""

import tempfile
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

from benchmarks.checks import agreement, measure, measured, median_seconds, speed_up, step_memory
from benchmarks.group import Runs, run_arms
from benchmarks.workload import (
    EXPERTS,
    FULL,
    HYBRID,
    MAMBA,
    PACKED,
    QUICK,
    REFERENCE_LENGTH,
    SPARSE,
    Shape,
    Trial,
    Workload,
    write_files,
)

Result = dict[str, Any]
Arms = dict[str, tuple[str, dict[str, Any]]]  # the name in the report -> the arm, and ulysft's `memory` settings

ON_DEVICE = {"offload_activations": False}
RECOMPUTE = ON_DEVICE | {"keep_attention": False}

OTHER = "the other version"  # the arm that runs `Bench.against`

SHORT_ROW, LONGEST_ROW = 1024, 131072
TINY = Shape(hidden=32, mlp=112, heads=2, kv_heads=2, layers=2, vocabulary=512)
# name -> model, length in reference lengths, supervised share of a row, settings. Each peaks in a different place.
PLAN_SHAPES = {
    "long": (Shape(hidden=128, mlp=448, heads=4, kv_heads=2, layers=4, vocabulary=2048), 2, 1 / 64, ON_DEVICE),
    "wide": (Shape(hidden=512, mlp=1792, heads=8, kv_heads=2, layers=3, vocabulary=8192), 1 / 2, 1 / 2, ON_DEVICE),
    "deep": (Shape(hidden=192, mlp=672, heads=6, kv_heads=3, layers=16, vocabulary=1024), 1 / 2, 1 / 32, RECOMPUTE),
}
PLAN_SHAPES["recomputed"] = (PLAN_SHAPES["deep"][0], 1, 1 / 32, ON_DEVICE | {"recompute_layers": True})


@dataclass(frozen=True)
class Bench:
    """The command line's choices. None leaves a choice to each part."""

    device: str
    ranks: int
    model: str | None
    length: int | None
    steps: int | None
    ds_config: str
    against: Path | None
    scratch: Path
    say: Callable[[str], None]

    @property
    def precision(self) -> str:
        return "fp32" if self.device == "cpu" else "bf16"

    def target(self, value: float) -> float | None:
        """Targets are set for the reference shape on two CPU ranks, and say nothing of another."""
        chosen = (self.device, self.ranks, self.model, self.length, self.ds_config)
        return value if chosen == ("cpu", 2, None, None, "zero3_ulysses") else None

    def workload(self, model: Shape, steps: int, **more: Any) -> Workload:
        # A GPU's first long step also grows the allocator's pool, and takes three steps to drop out of the median.
        steps = self.steps or (steps if self.device == "cpu" else 3)
        lengths = (self.length or REFERENCE_LENGTH,) * steps
        return Workload(self.model or model, lengths, self.ranks, self.device, self.ds_config, **more)

    def run(self, work: Workload, arms: Arms, *, weigh: bool) -> tuple[Runs, Result, dict[str, Trial]]:
        folder = Path(tempfile.mkdtemp(dir=self.scratch))
        write_files(work, folder)
        trials = {
            name: Trial(arm, work, folder, memory, self.against if name == OTHER else None)
            for name, (arm, memory) in arms.items()
        }
        in_turn = not weigh or OTHER in arms
        # On a GPU a waiting arm would hold memory that the running one needs.
        runs = run_arms(trials, alternate=self.device == "cpu" and in_turn, weigh=weigh, say=self.say)
        unfit = {"seconds"} if weigh else {"memory", "memory_after"}
        steps = {name: [{key: step[key] for key in step if key not in unfit} for step in runs[name]] for name in runs}
        precision = "bf16" if work.in_mxfp4 else self.precision
        return runs, {"workload": asdict(work), "steps": steps, "agreement": agreement(runs, precision)}, trials


def speed(bench: Bench) -> Result:
    return _race(bench, "step speed against TRL, quick form", bench.workload(QUICK, steps=3), "trl", 1.4)


def speed_full(bench: Bench) -> Result:
    return _race(bench, "step speed against TRL, full form", bench.workload(FULL, steps=1), "trl", 1.15)


def short_rows(bench: Bench) -> Result:
    """Rows that fit easily, so that neither trainer recomputes anything."""
    work = bench.workload(QUICK, steps=15)
    work = replace(work, lengths=(bench.length or SHORT_ROW,) * len(work.lengths))
    name = "step speed against TRL without checkpointing, short rows"
    return _race(bench, name, work, "trl-no-checkpointing", 1.25, keep_activations="auto")


def questions(bench: Bench) -> Result:
    work = bench.workload(QUICK, steps=1, questions=8)
    return _race(bench, "examples a second against TRL, 8 questions a document", work, "trl", 8)


def reward(bench: Bench) -> Result:
    work = bench.workload(QUICK, steps=1, task="reward")
    return _race(bench, "pairs a second against TRL's RewardTrainer", work, "trl-reward", 2)


def tree(bench: Bench) -> Result:
    """16 rollouts: a prompt of 4,096 tokens, and then four levels of two-way forks of 512."""
    length = bench.length or REFERENCE_LENGTH * 3 // 4
    work = bench.workload(QUICK, steps=1, questions=16, forks=4)
    work, flat = replace(work, lengths=(length,) * len(work.lengths)), "share_context=true"
    arms: Arms = {"TRL": ("trl", {}), "ulysft": ("ulysft", {}), flat: ("ulysft-one-level", {})}
    runs, result, _ = bench.run(work, arms, weigh=False)
    computed = max(step["tokens"] for step in measured(runs["ulysft"])) / work.tree_tokens(length)
    measures = [measure("tokens computed over those of the tree", computed, "at most", bench.target(1.02))]
    for peer, target in (("TRL", 4), (flat, 1.5)):
        ratio, ratios = speed_up(runs["ulysft"], runs[peer])
        name = f"rollouts a second against {peer}"
        measures.append(measure(name, ratio, "at least", bench.target(target), each_step=ratios))
    return result | {"seconds": {arm: median_seconds(steps) for arm, steps in runs.items()}, "measures": measures}


def dpo(bench: Bench) -> Result:
    work = bench.workload(QUICK, steps=1, task="dpo")
    return _race(bench, "pairs a second against TRL's DPOTrainer, with the reference", work, "trl-dpo", 2)


def grpo(bench: Bench) -> Result:
    """Eight completions of 128 tokens on one prompt. Both trainers are given the rollouts, so neither samples."""
    work = bench.workload(QUICK, steps=1, questions=8, task="grpo")
    return _race(bench, "rollouts a second against TRL's GRPOTrainer, without sampling", work, "trl-grpo", 6)


def memory(bench: Bench) -> Result:
    arms: Arms = {
        "ulysft": ("ulysft", ON_DEVICE),
        "keep_attention=false": ("ulysft", RECOMPUTE),
        "DeepSpeed tiled": ("deepspeed", {}),
        "TRL": ("trl", {}),
    }
    runs, result, _ = bench.run(bench.workload(QUICK, steps=1), arms, weigh=True)
    sizes = {name: step_memory(steps) for name, steps in runs.items()}
    default, recomputing, leanest, trl = sizes.values()
    measures = [
        measure("step memory against the leanest", default / leanest, "at most", bench.target(1.0)),
        measure("the same with keep_attention=false", recomputing / leanest, "at most", bench.target(0.75)),
        measure("step memory against TRL", default / trl, "at most", None),
    ]
    return result | {"bytes": sizes, "measures": measures}


def hybrid(bench: Bench) -> Result:
    """TRL's Ulysses would start each rank's part of a row from an empty state, so its ranks take a document each."""
    return _form(bench, "Qwen3.5 form", bench.workload(HYBRID, steps=3, peer_splits=False))


def experts(bench: Bench) -> Result:
    return _form(bench, "expert form", bench.workload(EXPERTS, steps=3), speed_target=1.4)


def packed(bench: Bench) -> Result:
    """A rank's whole peak, loading included, against that of the same run with its experts expanded."""
    work = replace(bench.workload(PACKED, steps=1, in_mxfp4=True), lengths=(bench.length or SHORT_ROW,))
    arms: Arms = {"packed experts": ("ulysft", {}), "expanded experts": ("ulysft-expanded", {})}
    runs, result, _ = bench.run(work, arms, weigh=True)
    sizes = {arm: max(step["peak_since_start"] for step in steps) for arm, steps in runs.items()}
    ours, theirs = sizes.values()
    line = measure("peak memory in MXFP4 against expanded experts", ours / theirs, "at most", bench.target(0.45))
    return result | {"peak_bytes": sizes, "measures": [line]}


def mamba(bench: Bench) -> Result:
    """As for `hybrid`, TRL's ranks take a document each."""
    return _form(bench, "Nemotron form", bench.workload(MAMBA, steps=3, peer_splits=False))


def sparse(bench: Bench) -> Result:
    """Plain Transformers has no sequence parallelism, so its ranks take a document each."""
    work = bench.workload(SPARSE, steps=3, peer_splits=False)
    return _form(bench, "Qwen4 form", work, "transformers", speed_target=2.0)


def against(bench: Bench) -> Result:
    work, arms = bench.workload(QUICK, steps=5), dict.fromkeys(("ulysft", OTHER), ("ulysft", ON_DEVICE))
    runs, result, _ = bench.run(work, arms, weigh=False)
    slower, ratios = speed_up(runs[OTHER], runs["ulysft"])
    result["seconds"] = {arm: median_seconds(steps) for arm, steps in runs.items()}
    result["measures"] = [
        measure(f"step time against {OTHER}", slower, "at most", bench.target(1.03), each_step=ratios)
    ]
    _add_memory(bench, result, work, arms, f"step memory against {OTHER}", 1.03)
    return result


def scaling(bench: Bench) -> Result:
    return _growth(bench, TINY, bench.length or LONGEST_ROW, doublings=4)


def sparse_scaling(bench: Bench) -> Result:
    """A fixed part could hide a quadratic one, so this also compares the memory that each further token takes."""
    result = _growth(bench, SPARSE, bench.length or 4 * REFERENCE_LENGTH, doublings=3)
    (shortest, *_, half, longest), (least, *_, less, most) = result["workload"]["lengths"], result["bytes"].values()
    early, late = (less - least) / (half - shortest), (most - less) / (longest - half)
    name = "memory for each added token, last doubling over the earlier ones"
    result["measures"].append(measure(name, late / early, "at most", bench.target(1.15)))
    return result


def _growth(bench: Bench, model: Shape, longest: int, doublings: int) -> Result:
    """One run whose rows double in length from step to step."""
    lengths = tuple(longest >> halvings for halvings in range(doublings, -1, -1))
    work = replace(bench.workload(model, steps=1), lengths=lengths)
    runs, result, _ = bench.run(work, {"ulysft": ("ulysft", ON_DEVICE)}, weigh=True)
    points = [(length, step["memory"]) for length, step in zip(lengths, measured(runs["ulysft"]), strict=True)]
    growth = max((more / less) / (longer / shorter) for (shorter, less), (longer, more) in pairwise(points))
    name = f"steepest growth of step memory over that of length, up to {longest:,}"
    sizes = {f"{length:,} tokens": size for length, size in points}
    return result | {"bytes": sizes, "measures": [measure(name, growth, "at most", bench.target(1.0))]}


def plan(bench: Bench) -> Result:
    """`ulysft plan`'s step memory against the measured one."""
    result: Result = {"shapes": {}, "bytes": {}, "measures": []}
    for name, (*_, settings) in PLAN_SHAPES.items():
        work = plan_workload(replace(bench, steps=1), name, steps=1)
        runs, shape, trials = bench.run(work, {name: ("ulysft", settings)}, weigh=True)
        peak = step_memory(runs[name])
        planned, error = _planned(bench, name, trials[name], peak)
        result["shapes"][name] = shape | {"memory": settings, "planned": planned, "measured": peak}
        result["bytes"] |= {f"{name}, planned": planned, f"{name}, measured": peak}
        result["measures"].append(error)
    checks = [shape["agreement"] for shape in result["shapes"].values()]
    return result | {"agreement": min(checks, key=lambda check: check["agree"])}


def plan_workload(bench: Bench, name: str, steps: int) -> Workload:
    model, stretch, supervised, _ = PLAN_SHAPES[name]
    work, length = bench.workload(model, steps), int((bench.length or REFERENCE_LENGTH) * stretch)
    return replace(work, lengths=(length,) * len(work.lengths), answer=int(length * supervised))


def _race(bench: Bench, name: str, work: Workload, peer: str, target: float, **memory: Any) -> Result:
    """Both arms have the same examples in a step, so the ratio of step times is that of examples a second."""
    runs, result, _ = bench.run(work, {"ulysft": ("ulysft", memory), _title(peer): (peer, {})}, weigh=False)
    ratio, ratios = speed_up(*runs.values())
    seconds = {arm: median_seconds(steps) for arm, steps in runs.items()}
    line = measure(name, ratio, "at least", bench.target(target), each_step=ratios)
    return result | {"seconds": seconds, "measures": [line]}


def _title(peer: str) -> str:
    return "Transformers" if peer == "transformers" else "TRL"


def _form(bench: Bench, name: str, work: Workload, peer: str = "trl", speed_target: float = 1.0) -> Result:
    """Speed and step memory against the peer's, and the plan."""
    result = _race(bench, f"step speed against {_title(peer)}, {name}", work, peer, speed_target)
    arms: Arms = {"ulysft": ("ulysft", ON_DEVICE), _title(peer): (peer, {})}
    one_step = replace(work, lengths=work.lengths[:1])
    ours = _add_memory(bench, result, one_step, arms, f"step memory against {_title(peer)}, {name}", 0.5)
    result["bytes"]["ulysft, planned"], error = _planned(bench, name, ours, result["bytes"]["ulysft"])
    result["measures"].append(error)
    return result


def _add_memory(bench: Bench, result: Result, work: Workload, arms: Arms, name: str, target: float) -> Trial:
    """Weigh ulysft and one other arm in a second run, for a part that has timed them. Returns ulysft's trial."""
    runs, result["weighed"], trials = bench.run(work, arms, weigh=True)
    result["bytes"] = {arm: step_memory(steps) for arm, steps in runs.items()}
    ours, theirs = result["bytes"].values()
    result["measures"].append(measure(name, ours / theirs, "at most", bench.target(target)))
    result["agreement"] = min(result["agreement"], result["weighed"]["agreement"], key=lambda check: check["agree"])
    return trials["ulysft"]


def _planned(bench: Bench, name: str, trial: Trial, peak: float) -> tuple[int, Result]:
    from benchmarks.planned import footprint_of, step_part

    planned = step_part(footprint_of(trial.config(), world_size=bench.ranks, device=bench.device))
    return planned, measure(
        f"relative error of the plan, {name}", abs(planned / peak - 1), "at most", bench.target(0.15)
    )


PARTS: dict[str, Callable[[Bench], Result]] = {
    "speed": speed,
    "speed-full": speed_full,
    "short-rows": short_rows,
    "questions": questions,
    "memory": memory,
    "reward": reward,
    "tree": tree,
    "dpo": dpo,
    "grpo": grpo,
    "hybrid": hybrid,
    "experts": experts,
    "packed": packed,
    "mamba": mamba,
    "sparse": sparse,
    "against": against,
    "scaling": scaling,
    "sparse-scaling": sparse_scaling,
    "plan": plan,
}
