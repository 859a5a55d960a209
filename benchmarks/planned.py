"""What `ulysft plan` says of a run, in the terms in which the benchmarks measure it."""

from ulysft.config import Config
from ulysft.planning.memory import Footprint, Hardware
from ulysft.planning.plan import model_for
from ulysft.pretrained import Pretrained


def footprint_of(config: Config, *, world_size: int, device: str) -> Footprint:
    """On one node that has room for it."""
    hardware = Hardware(world_size, world_size, None if device == "cpu" else 2**62, None)
    return model_for(config, Pretrained.read(config.model), hardware)[0].footprint()


def step_part(footprint: Footprint) -> int:
    """Bytes by which a rank's peak in a step is above its level just after the engine is built."""
    hardware, world_size = footprint.hardware, footprint.hardware.world_size
    parts = footprint.device if hardware.gpu else {part: n // world_size for part, n in footprint.host.items()}
    later = ("Adam's moments", "kept activations", "working activations", "ZeRO's buffers")
    return sum(parts.get(part, 0) for part in later)
