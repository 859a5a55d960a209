"""Will a run fit on given hardware, and how long will it take? Needs the model's config, and no weights or GPU."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

import torch

from ulysft.config import Config
from ulysft.data import report
from ulysft.data.corpus import Corpus, open_corpus
from ulysft.errors import UserError
from ulysft.mixers.all_to_all import MOST_ELEMENTS
from ulysft.model.hf.frozen_model import saved_reference
from ulysft.model.hf.loading import check_model
from ulysft.planning import advice
from ulysft.planning.ds_choice import choose_ds_config
from ulysft.planning.duration import Duration, step_duration
from ulysft.planning.fastest import Fastest, fastest
from ulysft.planning.gpu_specs import Rates
from ulysft.planning.memory import Footprint, Hardware, MemoryModel
from ulysft.planning.parameters import ParameterCounts
from ulysft.planning.storage import Storage, storage
from ulysft.planning.work import Work, step_work, supervised_share
from ulysft.pretrained.model_config import Pretrained
from ulysft.steps import StepPlan
from ulysft.topology import choose_sequence_parallel

_MOST_NODES = 256
# With fewer supervised tokens than this, a step's gradient is mostly noise.
_FEW_SUPERVISED = 100


class Counted(NamedTuple):
    model: MemoryModel
    steps: StepPlan | None
    notes: list[str]
    corpus: Corpus | None

    def layout(self, model: MemoryModel) -> StepPlan:
        """Of a step of this run, or of one with other settings. The run's length need not be known."""
        ranks = {"world_size": model.hardware.world_size, "sequence_parallel": model.sp}
        return model.config.plan(rows=self.steps and self.steps.rows, seq_len=model.seq_len, max_steps=1, **ranks)

    def work(self, layout: StepPlan) -> Work:
        return step_work(self.corpus, layout, self.model.supervised)


@dataclass(frozen=True)
class Plan:
    model: MemoryModel
    footprint: Footprint
    steps: StepPlan | None
    duration: Duration | None  # None on CPUs
    tokens_per_second: float | None  # of all ranks together
    storage: Storage
    fastest: Fastest | None  # None if no settings fit that keep the steps and the result, and on CPUs
    longest_row: int  # with what is on `auto` left free, whatever the model's positions allow
    longest_row_settings: list[str]
    remedy: list[str] | None  # when it does not fit: settings that make it
    nodes_needed: int | None  # when no settings do, or only those that change the result
    warnings: list[str]
    notes: list[str]

    @property
    def settings(self) -> list[str]:
        return _settings(self.model.sp, self.footprint)

    @property
    def total_seconds(self) -> float | None:
        """Of the steps, and of a reference model's pass over one epoch."""
        if not self.duration or not self.steps:
            return None
        steps = self.steps.max_steps
        scored = min(steps, self.steps.steps_per_epoch or steps) * self.model.config.get_task().has_reference
        return steps * self.duration.step + scored * self.duration.forward

    def as_json(self) -> dict[str, Any]:
        footprint, duration = self.footprint, self.duration
        return {
            "fits": footprint.fits,
            "parameters": self.model.sizes.total,
            "trained_parameters": self.model.sizes.trained,
            "seq_len": self.model.seq_len,
            "sequence_parallel": self.model.sp,
            "data_parallel": self.model.hardware.world_size // self.model.sp,
            "max_steps": self.steps.max_steps if self.steps else None,
            "device_bytes": sum(footprint.device.values()),
            "host_bytes": sum(footprint.host.values()),
            "device": footprint.device,
            "host": footprint.host,
            "step_seconds": duration.step if duration else None,
            "step": duration.parts if duration else None,
            "tokens_per_second": self.tokens_per_second,
            "total_seconds": self.total_seconds,
            "checkpoint_bytes": self.storage.checkpoint,
            "disk_bytes": self.storage.peak,
            "longest_row": self.longest_row,
            "longest_row_settings": self.longest_row_settings,
            "settings": self.settings,
            "fastest": [str(one) for one in self.fastest.changes] if self.fastest else None,
            "fastest_step_seconds": self.fastest.seconds if self.fastest else None,
            "remedy": self.remedy,
            "nodes_needed": self.nodes_needed,
            "warnings": self.warnings,
            "notes": self.notes,
        }


def make_plan(
    config: Config, hardware: Hardware, rates: Rates | None = None, progress: Callable[[str], None] = lambda _: None
) -> Plan:
    """Without `rates`, no time is estimated. `progress` is told what is begun."""
    progress("Checking the model")
    pretrained = Pretrained.read(config.model)
    config = pretrained.settings(config)
    check_model(config, pretrained, planned_dtype(config, hardware))
    if config.dpo.reference:
        saved_reference(config)
    progress("Counting the steps")
    model, steps, notes, _ = counted = model_for(config, pretrained, hardware)
    notes += [f"{line}." for line in report.reference_pass(config)]
    progress("Tracing a step")
    layout, work = counted.layout(model), cache(counted.work)
    chosen = choose_ds_config(model, work(layout), rates)
    footprint = chosen.footprint()

    duration = best = None
    if rates:
        progress("Looking for faster settings")
        duration = step_duration(chosen, footprint.memory, work(layout), rates)
        best = fastest(chosen, layout, lambda one, how: step_duration(one, how, work(counted.layout(one)), rates).step)
    remedy = nodes = None
    if not footprint.fits:
        progress("Looking for what would fit")
        remedy, other = ([str(one) for one in best.changes], model) if best else advice.remedy(model) or (None, None)
        exact = other and (other.config.lora, other.config.model) == (config.lora, config.model)
        nodes = None if exact else _nodes_needed(model)
    longest, settings = longest_row(model)
    if max(longest, model.seq_len) > pretrained.max_positions:
        notes.append(_beyond_positions(model))
    disk = storage(model, steps, duration.step if duration else None)
    warnings = _few_supervised(config, layout, work(layout)) if counted.corpus and counted.corpus.training else []
    speed = work(layout).step_tokens / duration.step if duration else None
    return Plan(
        chosen, footprint, steps, duration, speed, disk, best, longest, settings, remedy, nodes, warnings, notes
    )


def _beyond_positions(model: MemoryModel) -> str:
    pretrained = model.pretrained
    if model.seq_len > pretrained.max_positions:
        limit = "A row of this length can hold several examples, but no single example can be so long."
        return f"{limit} {pretrained.hint_for_length(model.seq_len)}"
    return (
        f"The longest row that fits exceeds the model's {pretrained.max_positions:,} positions. Such a row can hold "
        "several examples, but a single longer example needs model.rope."
    )


def model_for(config: Config, pretrained: Pretrained, hardware: Hardware) -> Counted:
    """The row length and the steps: from the data if it is at hand, and otherwise as far as the settings say."""
    shape: dict[str, Any] = {"world_size": hardware.world_size, "gpus_per_node": hardware.ranks_per_node}
    train, seq_len, corpus, steps, notes = config.train, config.data.seq_len, None, None, []
    if not config.data.train and seq_len is None:
        raise UserError("The row length is not known.", "Set data.seq_len, or data.train.")
    stated = train.max_steps or train.token_budget
    try:
        if not (config.data.streaming and stated):
            corpus = open_corpus(config, progress=True, pretrained=pretrained)
    except UserError as error:
        if seq_len is None:
            raise
        notes.append(f"This is from the settings alone, without the data. {error}")
    if corpus:
        seq_len, steps = corpus.seq_len, corpus.plan(estimate=True, **shape)
        notes += ["The steps are estimated from a sample of the stream."] if corpus.rows is None else []
    elif stated:
        steps = config.plan(heads=pretrained.heads, **shape)
    assert seq_len is not None
    model = memory_model(config, pretrained, hardware, seq_len, supervised_share(config, corpus, steps))
    return Counted(model, steps, notes, corpus)


def memory_model(
    config: Config, pretrained: Pretrained, hardware: Hardware, seq_len: int, supervised: float
) -> MemoryModel:
    dtype, sizes = planned_dtype(config, hardware), ParameterCounts.of(config, pretrained)
    return _at_length(MemoryModel(config, pretrained, hardware, seq_len, 1, dtype, supervised, sizes), seq_len)


def planned_dtype(config: Config, hardware: Hardware) -> torch.dtype:
    bf16 = config.train.precision == "bf16" or (config.train.precision == "auto" and hardware.gpu)
    return torch.bfloat16 if bf16 else torch.float32


def _at_length(model: MemoryModel, seq_len: int) -> MemoryModel:
    asked, hardware = model.config.train.sequence_parallel, model.hardware
    sp = choose_sequence_parallel(asked, hardware.world_size, hardware.ranks_per_node, seq_len, model.pretrained.heads)
    return replace(model, seq_len=seq_len, sp=sp)


def _settings(sp: int, footprint: Footprint) -> list[str]:
    chosen = [advice.Change(f"memory.{key}", value) for key, value in footprint.memory.settings().items()]
    return [f"ds_config={footprint.ds_config}", f"train.sequence_parallel={sp}", *map(str, chosen)]


def longest_row(model: MemoryModel) -> tuple[int, list[str]]:
    """To within 2%, from below, and up to 16M tokens; and the settings under which it fits."""
    if model.config.memory.keep_activations == "auto":  # The longest row leaves no room for them.
        model = advice.changed(model, [advice.Change("memory.keep_activations", False)])
    train, world = model.config.train, model.hardware.world_size
    unit = 256 if train.micro_batch_size <= 64 else 1
    most = MOST_ELEMENTS // (max(128, model.model_spec.head_dim) * train.micro_batch_size)

    # The search needs memory to grow with the length. It does not if `auto` gives a longer row more ranks, so every
    # length is tried on as many ranks as the longest would get, provided that a step's rows divide among their groups.
    widest = _at_length(model, most)
    if (train.global_batch_size or 0) % (world // widest.sp * train.micro_batch_size):
        widest = model

    low, high, settings = 0, most // unit + 1, list[str]()
    while high > max(low + 1, 1.02 * low):
        middle = max(low + 1, int((max(1, low) * high) ** 0.5))
        other = replace(widest, seq_len=unit * middle)
        if found := other.fitting():
            low, settings = middle, [*_settings(other.sp, found), *map(str, advice.batch_changes(other, model))]
        else:
            high = middle
    return unit * low, settings


def _nodes_needed(model: MemoryModel) -> int | None:
    """Doubling the nodes, with all their ranks on one row."""
    hardware = model.hardware
    while (world := 2 * hardware.world_size) <= _MOST_NODES * hardware.ranks_per_node:
        hardware = replace(hardware, world_size=world)
        if replace(model, hardware=hardware, sp=world).fitting():
            return world // hardware.ranks_per_node
    return None


def _few_supervised(config: Config, layout: StepPlan, work: Work) -> list[str]:
    if config.get_task().has_score_head or work.supervised >= _FEW_SUPERVISED:
        return []
    more = ", or put more questions on each document with data.share_context=true" * (not config.data.share_context)
    problem = f"A step holds only about {work.supervised:,.0f} supervised tokens, so its gradient is noisy."
    fix = "Raise train.global_batch_size" if layout.rows_per_step < (layout.rows or 0) else "Add data"
    return [f"{problem} {fix}{more}."]
