"""What `ulysft plan` says of a run, in the terms in which the benchmarks measure it."""

from benchmarks.workload import Trial
from ulysft.config import Config
from ulysft.planning.duration import step_duration
from ulysft.planning.footprint import Footprint, Hardware
from ulysft.planning.gpu_specs import Rates
from ulysft.planning.memory import MemoryModel
from ulysft.planning.preflight import Inputs, preflight
from ulysft.planning.work import step_work
from ulysft.pretrained.model_config import Pretrained


def footprint_of(config: Config, *, world_size: int, device: str) -> Footprint:
    return preflight(config, _hardware(world_size, device), Inputs.DATA_IF_AVAILABLE).memory_model.footprint()


def step_seconds(trial: Trial, rates: list[Rates]) -> list[float]:
    """Of a step on one full row, at each of these rates."""
    work, config = trial.workload, trial.config()
    length, hardware = work.lengths[0], _hardware(work.ranks, work.device)
    model = MemoryModel.of(config, Pretrained.read(config.model), hardware, length, work.answer / length)
    one_row = step_work(
        config, None, config.plan(rows=1, seq_len=length, world_size=work.ranks), model.supervised_share
    )
    return [step_duration(model, model.footprint().memory, one_row, one).step for one in rates]


def _hardware(ranks: int, device: str) -> Hardware:
    """One node that has room for anything."""
    return Hardware(ranks, ranks, None if device == "cpu" else 2**62, None)


def step_part(footprint: Footprint) -> int:
    """Bytes by which a rank's peak in a step is above its level just after the engine is built."""
    hardware, world_size = footprint.hardware, footprint.hardware.world_size
    parts = footprint.device if hardware.has_gpus else {part: n // world_size for part, n in footprint.host.items()}
    later = ("Adam's moments", "kept activations", "activations inside layers", "working activations", "ZeRO's buffers")
    return sum(parts.get(part, 0) for part in later)
