"""Will a run fit on given hardware? Needs the model's config, and neither weights nor a GPU."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from ulysft.attention.exchange import MOST_ELEMENTS
from ulysft.config import Config
from ulysft.data import report
from ulysft.data.batching.segments import lay_out
from ulysft.data.corpus import Corpus, open_corpus
from ulysft.errors import UserError
from ulysft.model.loading import check_model
from ulysft.model.saved import saved_reference
from ulysft.planning import advice
from ulysft.planning.memory import Footprint, Hardware, MemoryModel
from ulysft.planning.parameters import ParameterCounts
from ulysft.pretrained import Pretrained
from ulysft.steps import StepPlan
from ulysft.tasks import TASKS
from ulysft.topology import choose_sequence_parallel, widest_sequence_parallel

_MOST_NODES = 256


@dataclass(frozen=True)
class Plan:
    model: MemoryModel
    footprint: Footprint
    steps: StepPlan | None
    longest_row: int  # with these settings, whatever the model's positions allow
    remedy: list[str] | None  # when it does not fit: settings that make it
    nodes_needed: int | None  # when no settings do, or only those that change the result
    notes: list[str]

    @property
    def settings(self) -> list[str]:
        memory = self.footprint.memory
        return [
            f"train.sequence_parallel={self.model.sp}",
            f"memory.tile={memory.tile}",
            f"memory.head_groups={memory.head_groups}",
            f"memory.offload_activations={str(memory.offload).lower()}",
            f"memory.keep_attention={str(memory.keep_attention).lower()}",
        ]

    def as_json(self) -> dict[str, Any]:
        footprint = self.footprint
        return {
            "fits": footprint.fits,
            "seq_len": self.model.seq_len,
            "sequence_parallel": self.model.sp,
            "data_parallel": self.model.hardware.world_size // self.model.sp,
            "max_steps": self.steps.max_steps if self.steps else None,
            "device_bytes": sum(footprint.device.values()),
            "host_bytes": sum(footprint.host.values()),
            "device": footprint.device,
            "host": footprint.host,
            "longest_row": self.longest_row,
            "settings": self.settings,
            "remedy": self.remedy,
            "nodes_needed": self.nodes_needed,
            "notes": self.notes,
        }


def make_plan(config: Config, hardware: Hardware) -> Plan:
    pretrained = Pretrained.read(config.model)
    check_model(config, pretrained, _dtype(config, hardware))
    if config.dpo.reference:
        saved_reference(config)
    model, steps, notes = model_for(config, pretrained, hardware)
    if (seq_len := model.seq_len) > pretrained.max_positions:
        notes.append(f"Rows may be this long, but no one example in them. {pretrained.hint_for_length(seq_len)}")
    notes += [f"{line}." for line in report.reference_pass(config)]
    sizes = ParameterCounts.of(config, pretrained)
    footprint = model.footprint(sizes)
    overrides, changed = (None if footprint.fits else advice.remedy(model)) or (None, None)
    exact = footprint.fits or (changed and (changed.config.lora, changed.config.model) == (config.lora, config.model))
    nodes = None if exact else _nodes_needed(model, sizes)
    return Plan(model, footprint, steps, _longest_row(model, sizes), overrides, nodes, notes)


def model_for(
    config: Config, pretrained: Pretrained, hardware: Hardware
) -> tuple[MemoryModel, StepPlan | None, list[str]]:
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
    return _model(config, pretrained, hardware, seq_len, supervised_share(config, corpus, steps)), steps, notes


def _model(config: Config, pretrained: Pretrained, hardware: Hardware, seq_len: int, supervised: float) -> MemoryModel:
    asked = config.train.sequence_parallel
    sp = choose_sequence_parallel(asked, hardware.world_size, hardware.ranks_per_node, seq_len, pretrained.heads)
    return MemoryModel(config, pretrained, hardware, seq_len, sp, _dtype(config, hardware), supervised)


def _dtype(config: Config, hardware: Hardware) -> torch.dtype:
    bf16 = config.train.precision == "bf16" or (config.train.precision == "auto" and hardware.gpu)
    return torch.bfloat16 if bf16 else torch.float32


def _longest_row(model: MemoryModel, sizes: ParameterCounts) -> int:
    """To within 2%, from below, and up to 16M tokens."""

    def fits(seq_len: int) -> bool:
        return _model(model.config, model.pretrained, model.hardware, seq_len, model.supervised).footprint(sizes).fits

    low, high = 256, MOST_ELEMENTS // (max(128, model.anatomy.head_dim) * model.config.train.micro_batch_size)
    if not fits(low):
        return 0
    while high > 1.02 * low:
        middle = int((low * high) ** 0.5)
        low, high = (middle, high) if fits(middle) else (low, middle)
    return low // 256 * 256


def _nodes_needed(model: MemoryModel, sizes: ParameterCounts) -> int | None:
    """Doubling the nodes, and sharing each row among as many ranks as the heads allow."""
    hardware = model.hardware
    while (world := 2 * hardware.world_size) <= _MOST_NODES * hardware.ranks_per_node:
        hardware = replace(hardware, world_size=world)
        sp = widest_sequence_parallel(world, model.pretrained.heads)
        if replace(model, hardware=hardware, sp=sp).footprint(sizes).fits:
            return world // hardware.ranks_per_node
    return None


def supervised_share(config: Config, corpus: Corpus | None, plan: StepPlan | None) -> float:
    """As in the first step, where there is a store to look in. Otherwise as the task expects."""
    task = TASKS[config.task]
    if corpus and plan and not config.data.streaming and not corpus.eval_only:
        first = next(corpus.steps("train", plan, None))
        return sum(len(lay_out(row, task).targets) for row in first.rows) / first.info(task).tokens
    return task.supervised_share(config.data.marker)
