"""What `ulysft plan` reports: whether a run fits, how long it takes, and what would help."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

from ulysft.config import Config
from ulysft.data import report
from ulysft.mixers.all_to_all import MAX_TENSOR_ELEMENTS
from ulysft.model.memory_config import MemoryConfig
from ulysft.model.weight_formats import Unquantized
from ulysft.planning.advice import Change, apply_changes, batch_changes, find_remedy
from ulysft.planning.ds_choice import choose_for_evaluation
from ulysft.planning.duration import Duration, step_duration
from ulysft.planning.fastest import TimedChanges, find_fastest
from ulysft.planning.footprint import Footprint, Hardware
from ulysft.planning.gpu_specs import Rates
from ulysft.planning.memory import MemoryModel
from ulysft.planning.preflight import Inputs, preflight
from ulysft.planning.resolved_run import ResolvedRun
from ulysft.planning.storage import Storage, estimate_storage, storage_of_task
from ulysft.planning.work import Work, step_work
from ulysft.steps import StepPlan
from ulysft.units import format_count, format_size

_MAX_NODES = 256
# With fewer supervised tokens than this, a step's gradient is mostly noise.
_MIN_SUPERVISED_TOKENS = 100
# The search for the longest row ends when its bounds are within this ratio.
_LENGTH_TOLERANCE = 1.02
# Narrower heads are assumed to be this wide, which ends that search at micro-batches of 16M tokens.
_MIN_HEAD_DIM = 128


class LongestRow(NamedTuple):
    tokens: int  # Zero if no row fits.
    settings: list[str]  # The overrides with which it fits.


class WaysToFit(NamedTuple):
    """What would help a run that does not fit. Both are None for one that does."""

    overrides: list[str] | None = None
    nodes: int | None = None  # It is given only if no overrides help, or only such as change the result.


@dataclass(frozen=True)
class Plan:
    model: MemoryModel  # Its settings name the DeepSpeed JSON that was chosen.
    footprint: Footprint
    steps: StepPlan | None
    duration: Duration | None  # None on CPUs.
    tokens_per_second: float | None  # The speed of all ranks together.
    reference_seconds: float | None  # The time of the reference model's or the teacher's pass, if there is one.
    storage: Storage
    storage_of_task: dict[str, int]
    fastest: TimedChanges | None  # None on CPUs, and if no settings fit that keep the steps and the result.
    longest_row: LongestRow  # It may exceed the model's positions.
    ways_to_fit: WaysToFit
    warnings: list[str]
    notes: list[str]

    @property
    def settings(self) -> list[str]:
        """The overrides that spell out what each `auto` was resolved to."""
        return _resolved_settings(self.model.sp, self.footprint)

    @property
    def total_seconds(self) -> float | None:
        """The time of all the steps, and of a reference model's pass over one epoch."""
        if not self.duration or not self.steps:
            return None
        return self.steps.max_steps * self.duration.step + (self.reference_seconds or 0.0)

    @property
    def disk_bytes(self) -> int:
        """The most that `output_dir` holds at any time."""
        return self.storage.peak + sum(self.storage_of_task.values())

    def as_json(self) -> dict[str, Any]:
        model, footprint, duration = self.model, self.footprint, self.duration
        return {
            "fits": footprint.fits,
            "parameters": model.param_counts.total,
            "trained_parameters": model.param_counts.trained,
            "seq_len": model.seq_len,
            "sequence_parallel": model.sp,
            "data_parallel": model.hardware.world_size // model.sp,
            "max_steps": self.steps.max_steps if self.steps else None,
            "device_bytes": footprint.device_bytes,
            "host_bytes": footprint.host_bytes,
            "device": footprint.device,
            "host": footprint.host,
            "step_seconds": duration.step if duration else None,
            "step": duration.parts if duration else None,
            "tokens_per_second": self.tokens_per_second,
            "total_seconds": self.total_seconds,
            "reference_seconds": self.reference_seconds,
            "checkpoint_bytes": self.storage.checkpoint,
            "disk_bytes": self.disk_bytes,
            "task_disk_bytes": self.storage_of_task,
            "longest_row": self.longest_row.tokens,
            "longest_row_settings": self.longest_row.settings,
            "settings": self.settings,
            "fastest": [str(change) for change in self.fastest.changes] if self.fastest else None,
            "fastest_step_seconds": self.fastest.seconds if self.fastest else None,
            "remedy": self.ways_to_fit.overrides,
            "nodes_needed": self.ways_to_fit.nodes,
            "warnings": self.warnings,
            "notes": self.notes,
        }


def make_plan(config: Config, hardware: Hardware, progress: Callable[[str], None] = lambda stage: None) -> Plan:
    """Plan a run, with its data if that can be read. `progress` is called with the name of each stage."""
    run = preflight(config, hardware, Inputs.DATA_IF_AVAILABLE, progress=progress)
    progress("Simulating the memory of a step")
    model, memory, footprint = run.fit
    assert footprint is not None

    duration, fastest = None, None
    if run.rates:
        progress("Looking for faster settings")
        duration = step_duration(model, memory, run.work, run.rates)
        fastest = _find_fastest_settings(run, run.rates)
    ways_to_fit = WaysToFit()
    if not footprint.fits:
        progress("Looking for settings that fit")
        ways_to_fit = _find_ways_to_fit(run.memory_model, fastest)
    longest = longest_row(run.memory_model)
    return Plan(
        model=model,
        footprint=footprint,
        steps=run.plan,
        duration=duration,
        tokens_per_second=run.work.step_tokens / duration.step if duration else None,
        reference_seconds=_reference_seconds(run, duration),
        storage=estimate_storage(model, run.plan, duration.step if duration else None),
        storage_of_task=storage_of_task(run),
        fastest=fastest,
        longest_row=longest,
        ways_to_fit=ways_to_fit,
        warnings=_noisy_gradient_warnings(run),
        notes=_notes(run, longest.tokens),
    )


def longest_row(model: MemoryModel) -> LongestRow:
    """Find the longest row that fits, to within 2% from below. The settings that are on `auto` are free to change."""
    if model.config.memory.keep_activations == "auto":  # The longest row leaves no room for them.
        model = apply_changes(model, [Change("memory.keep_activations", False)])
    train = model.config.train
    max_length = MAX_TENSOR_ELEMENTS // (max(_MIN_HEAD_DIM, model.model_spec.head_dim) * train.micro_batch_size)
    # Lengths are multiples of this. In a huge micro-batch even 256 tokens a row may be too many.
    unit = 256 if train.micro_batch_size <= 64 else 1

    # The search needs memory to grow with the length. It does not if `auto` gives a longer row more ranks, so every
    # length is tried on as many ranks as the longest would get, provided that a step's rows divide among their groups.
    searched_model = model.with_seq_len(max_length)
    rows_at_once = model.hardware.world_size // searched_model.sp * train.micro_batch_size
    if train.global_batch_size and train.global_batch_size % rows_at_once:
        searched_model = model

    longest = LongestRow(0, [])
    low, high = 0, max_length // unit + 1
    while high > max(low + 1, _LENGTH_TOLERANCE * low):
        middle = max(low + 1, int((max(1, low) * high) ** 0.5))  # The tolerance is a ratio, so the mean is geometric.
        candidate = replace(searched_model, seq_len=unit * middle)
        footprint = candidate.footprint_if_fits()
        if footprint is None:
            high = middle
            continue
        low = middle
        settings = _resolved_settings(candidate.sp, footprint)
        settings += [str(change) for change in batch_changes(candidate, model)]
        longest = LongestRow(candidate.seq_len, settings)
    return longest


def _reference_seconds(run: ResolvedRun, duration: Duration | None) -> float | None:
    """Estimate the pass over the training data of the model that the settings name, or else of the run's own."""
    if duration is None or run.rates is None or not run.scored_steps:
        return None
    if run.reference is not None:
        own = run.memory_model
        model = MemoryModel.of(*run.reference, run.hardware, own.seq_len, own.supervised_share, trains=False)
        model = choose_for_evaluation(replace(model, sp=own.sp))
        duration = step_duration(model, model.memory_config(), run.work, run.rates)
    return run.scored_steps * duration.forward


def _resolved_settings(sp: int, footprint: Footprint) -> list[str]:
    """Return the overrides that give this footprint with nothing left on `auto`."""
    memory_settings = [str(Change(f"memory.{key}", value)) for key, value in footprint.memory.settings().items()]
    return [f"ds_config={footprint.ds_config}", f"train.sequence_parallel={sp}", *memory_settings]


def _find_fastest_settings(run: ResolvedRun, rates: Rates) -> TimedChanges | None:
    rows = run.plan.rows if run.plan else None

    @cache
    def work_of(layout: StepPlan) -> Work:
        return step_work(run.config, run.corpus, layout, run.memory_model.supervised_share)

    def step_seconds(model: MemoryModel, memory: MemoryConfig) -> float:
        return step_duration(model, memory, work_of(model.step_layout(rows)), rates).step

    return find_fastest(run.fit.model, run.memory_model.step_layout(rows), step_seconds)


def _find_ways_to_fit(model: MemoryModel, fastest: TimedChanges | None) -> WaysToFit:
    """Prefer overrides that keep the result. Where it takes LoRA or 4 bits, or nothing helps, count nodes too."""
    if fastest:
        return WaysToFit([str(change) for change in fastest.changes])
    remedy = find_remedy(model)
    if remedy is None:
        return WaysToFit(nodes=_count_nodes_needed(model))
    before, after = model.config, remedy.model.config
    keeps_result = after.lora == before.lora and after.model == before.model
    return WaysToFit(remedy.overrides, None if keeps_result else _count_nodes_needed(model))


def _count_nodes_needed(model: MemoryModel) -> int | None:
    """Double the nodes until the run fits with all their ranks on one row. Return None if it never does."""
    ranks_per_node = model.hardware.ranks_per_node
    world_size = 2 * model.hardware.world_size
    while world_size <= _MAX_NODES * ranks_per_node:
        hardware = replace(model.hardware, world_size=world_size)
        if replace(model, hardware=hardware, sp=world_size).footprint_if_fits():
            return world_size // ranks_per_node
        world_size *= 2
    return None


def _noisy_gradient_warnings(run: ResolvedRun) -> list[str]:
    """Warn if the cached data gives a step few supervised tokens."""
    if run.corpus is None or run.corpus.training is None or run.plan is None:
        return []
    if run.config.get_task().has_score_head or run.work.step_supervised_tokens >= _MIN_SUPERVISED_TOKENS:
        return []
    tokens = format_count(round(run.work.step_supervised_tokens), "supervised token")
    problem = f"Each step trains on only about {tokens}, so the gradients will be noisy."
    fix = "Raise train.global_batch_size" if run.plan.rows_per_step < (run.plan.rows or 0) else "Add data"
    if not run.corpus.config.data.shares_between_records and not run.config.get_task().samples_rollouts:
        fix += ", or put more questions on each document with data.share_context=true"
    return [f"{problem} {fix}."]


def _notes(run: ResolvedRun, longest_row_tokens: int) -> list[str]:
    """Say what the plan is based on, what it leaves out, and which rows exceed the model's positions."""
    notes = []
    assumption = f"this plan assumes full rows of {format_count(run.seq_len, 'token')}"
    if run.plan is None:
        assumption += ", and does not count the steps"
    if not run.config.data.train:
        notes.append(f"data.train is not set, so {assumption}.")
    elif run.data_error:
        notes.append(f"{run.data_error.problem} Without the data, {assumption}.")
    if run.hardware.host_memory is None:
        notes.append("This plan assumes unlimited host memory. To check that too, pass --host-memory.")
    if run.corpus and run.corpus.rows is None:
        notes.append("The number of steps is estimated from a sample of the stream.")
    notes += [f"{line}." for line in report.describe_reference_pass(run.config, run.corpus)]
    if run.config.get_task().samples_rollouts:
        notes.append(
            "The times are those of training alone, with every rollout as long as sampling.max_new_tokens allows. "
            "Sampling, scoring and publishing the weights take further time."
        )

    max_positions = run.pretrained.max_positions
    if run.seq_len > max_positions:
        limit = f"A row may hold several examples, but each example is limited to {max_positions:,} tokens."
        notes.append(f"{limit} {run.pretrained.hint_for_length(run.seq_len)}")
    elif longest_row_tokens > max_positions:
        notes.append(
            f"The longest row that fits exceeds the model's {max_positions:,} positions. A row may hold "
            "several examples, but to train on a single example beyond that limit, set model.rope."
        )
    return notes


def describe_adapters_and_experts(model: MemoryModel, memory: MemoryConfig) -> dict[str, str]:
    """Say, by label, which modules have adapters or run in FP8, and how the experts run. A run's summary repeats it."""
    counts, routings = model.param_counts, model.model_spec.routings
    facts = {}
    if counts.adapted_modules or counts.adapts_experts:
        adapted = ", ".join([*counts.adapted_modules, *(["the routed experts"] if counts.adapts_experts else [])])
        facts["LoRA"] = f"on {adapted}"
        if routings and not counts.adapts_experts:
            facts["LoRA"] += "; not on the routed experts"

    if routings:
        details = [f"{routings[0].active} of {routings[0].experts} for each token"]
        if all(routing.cut for routing in routings):
            details.append(f"run in slices of {memory.experts_per_slice}")
        if weight_format := counts.expert_format:
            form = "unquantized" if weight_format == Unquantized() else f"in {weight_format.title}"
            details.append(f"frozen and held {form} ({format_size(counts.packed_bytes(model.dtype))})")
        facts["Experts"] = ", ".join(details)
    if model.router_aux_loss:
        facts["Routers"] = f"the load-balancing loss is on, with a weight of {model.router_aux_loss:g}"
    if memory.fp8:
        share = sum(layer.in_fp8 for layer in counts.layers) / sum(layer.active for layer in counts.layers)
        facts["FP8"] = f"in {share:.0%} of the layers' matrix products"
        if not share:
            facts["FP8"] += ", so train.precision=fp8 has no effect"
    return facts
