"""Will a run fit on given hardware? Needs the model's config, and neither weights nor a GPU."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import torch

from ulysft.attention.exchange import MOST_ELEMENTS
from ulysft.config import Config
from ulysft.data.corpus import open_corpus
from ulysft.errors import UserError
from ulysft.planning.memory import Footprint, Hardware, Job, Sizes, supervised_share
from ulysft.pretrained import Pretrained
from ulysft.steps import StepPlan
from ulysft.topology import choose_sequence_parallel, widest_sequence_parallel

_MOST_NODES = 256


@dataclass(frozen=True)
class Plan:
    job: Job
    footprint: Footprint
    steps: StepPlan | None
    longest_row: int  # with these settings, whatever the model's positions allow
    remedy: list[str] | None  # when it does not fit: settings that make it
    nodes_needed: int | None  # when no settings do, or only those that change the result
    notes: list[str]

    @property
    def settings(self) -> list[str]:
        tuning = self.footprint.tuning
        return [
            f"train.sequence_parallel={self.job.sp}",
            f"memory.tile={tuning.tile}",
            f"memory.head_groups={tuning.head_groups}",
            f"memory.offload_activations={str(tuning.offload).lower()}",
            f"memory.keep_attention={str(tuning.keep_attention).lower()}",
        ]

    def as_json(self) -> dict[str, Any]:
        footprint = self.footprint
        return {
            "fits": footprint.fits,
            "seq_len": self.job.seq_len,
            "sequence_parallel": self.job.sp,
            "data_parallel": self.job.hardware.world_size // self.job.sp,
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
    job, steps, notes = _count(config, pretrained, hardware)
    if (seq_len := job.seq_len) > pretrained.max_positions:
        notes.append(f"Rows may be this long, but no one example in them. {pretrained.mend_for_length(seq_len)}")
    sizes = Sizes.of(config, pretrained)
    footprint = job.footprint(sizes)
    remedy = None if footprint.fits else job.remedy()
    exact = footprint.fits or (
        remedy and (remedy[1].config.lora, remedy[1].config.model) == (config.lora, config.model)
    )
    return Plan(
        job=job,
        footprint=footprint,
        steps=steps,
        longest_row=_longest_row(job, sizes),
        remedy=remedy[0] if remedy else None,
        nodes_needed=None if exact else _nodes_needed(job, sizes),
        notes=notes,
    )


def footprint_of(config: Config, *, world_size: int, device: str = "cpu") -> Footprint:
    """On one node that has room for it."""
    hardware = Hardware(world_size, world_size, None if device == "cpu" else 2**62, None)
    return _count(config, Pretrained.read(config.model), hardware)[0].footprint()


def step_part(footprint: Footprint) -> int:
    """Bytes by which a rank's peak in a step is above its level just after the engine is built."""
    hardware, world_size = footprint.hardware, footprint.hardware.world_size
    parts = footprint.device if hardware.gpu else {part: n // world_size for part, n in footprint.host.items()}
    later = ("Adam's moments", "kept activations", "working activations", "ZeRO's buffers")
    return sum(parts.get(part, 0) for part in later)


def _count(config: Config, pretrained: Pretrained, hardware: Hardware) -> tuple[Job, StepPlan | None, list[str]]:
    """The row length and the steps: from the data if it is at hand, and otherwise as far as the settings say."""
    shape: dict[str, Any] = {"world_size": hardware.world_size, "gpus_per_node": hardware.ranks_per_node}
    train, seq_len, corpus, steps, notes = config.train, config.data.seq_len, None, None, []
    if not config.data.train and seq_len is None:
        raise UserError("The row length is not known. Set data.seq_len, or data.train.")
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
    return _job(config, pretrained, hardware, seq_len, supervised_share(config, corpus, steps)), steps, notes


def _job(config: Config, pretrained: Pretrained, hardware: Hardware, seq_len: int, supervised: float) -> Job:
    sp = choose_sequence_parallel(
        config.train.sequence_parallel,
        world_size=hardware.world_size,
        gpus_per_node=hardware.ranks_per_node,
        seq_len=seq_len,
        heads=pretrained.heads,
    )
    bf16 = config.train.precision == "bf16" or (config.train.precision == "auto" and hardware.gpu)
    return Job(config, pretrained, hardware, seq_len, sp, torch.bfloat16 if bf16 else torch.float32, supervised)


def _longest_row(job: Job, sizes: Sizes) -> int:
    """To within 2%, from below, and up to 16M tokens."""

    def fits(seq_len: int) -> bool:
        return _job(job.config, job.pretrained, job.hardware, seq_len, job.supervised).footprint(sizes).fits

    low, high = 256, MOST_ELEMENTS // (max(128, job.pretrained.head_dim) * job.config.train.micro_batch_size)
    if not fits(low):
        return 0
    while high > 1.02 * low:
        middle = int((low * high) ** 0.5)
        low, high = (middle, high) if fits(middle) else (low, middle)
    return low // 256 * 256


def _nodes_needed(job: Job, sizes: Sizes) -> int | None:
    """Doubling the nodes, and sharing each row among as many ranks as the heads allow."""
    hardware = job.hardware
    while (world := 2 * hardware.world_size) <= _MOST_NODES * hardware.ranks_per_node:
        hardware = replace(hardware, world_size=world)
        sp = widest_sequence_parallel(world, job.pretrained.heads)
        if replace(job, hardware=hardware, sp=sp).footprint(sizes).fits:
            return world // hardware.ranks_per_node
    return None
