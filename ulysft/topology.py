"""Which rank this is, and how ranks are grouped."""

import os
import socket
from dataclasses import dataclass

from ulysft.errors import UserError

# `auto` spreads a row over more ranks until each holds at most this many tokens.
TOKENS_PER_RANK = 16_384


@dataclass(frozen=True)
class Launch:
    """What the launcher says about this process."""

    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    ranks_per_node: int = 1

    @classmethod
    def from_environment(cls) -> "Launch":
        env = os.environ
        if "RANK" in env and "WORLD_SIZE" in env:
            rank, world = int(env["RANK"]), int(env["WORLD_SIZE"])
            per_node = int(env.get("LOCAL_WORLD_SIZE") or env.get("LOCAL_SIZE") or world)
            return cls(rank, world, int(env.get("LOCAL_RANK", rank % per_node)), per_node)
        # Only srun sets the step's variables. A batch script has SLURM_NTASKS too, but is a single process.
        if "SLURM_STEP_NUM_TASKS" in env:
            world = int(env["SLURM_STEP_NUM_TASKS"])
            per_node = -(-world // int(env["SLURM_STEP_NUM_NODES"]))
            return cls(int(env["SLURM_PROCID"]), world, int(env["SLURM_LOCALID"]), per_node)
        return cls()


@dataclass(frozen=True)
class Topology:
    """`dp` groups of `sp` consecutive ranks. The ranks of a group share each micro-batch."""

    rank: int = 0
    world_size: int = 1
    sp: int = 1

    def __post_init__(self) -> None:
        if not 0 <= self.rank < self.world_size or self.sp < 1 or self.world_size % self.sp:
            raise UserError(f"There is no rank {self.rank} among {self.world_size} ranks in groups of {self.sp}.")

    @property
    def dp(self) -> int:
        return self.world_size // self.sp

    @property
    def dp_rank(self) -> int:
        return self.rank // self.sp

    @property
    def sp_rank(self) -> int:
        return self.rank % self.sp


def choose_sequence_parallel(
    setting: int | str, world_size: int, gpus_per_node: int, seq_len: int | None, heads: int | None = None
) -> int:
    """The number that `train.sequence_parallel` stands for on this many ranks.

    Only a number gives more ranks than `heads`: beyond that, a rank's keys and values no longer shrink.
    """
    sizes = [n for n in range(1, world_size + 1) if world_size % n == 0]
    if setting in ("auto", "node"):
        in_node = [n for n in sizes if gpus_per_node % n == 0 and n <= (heads or n)]
        enough = [n for n in in_node if (seq_len or 0) <= n * TOKENS_PER_RANK]
        return enough[0] if setting == "auto" and enough else in_node[-1]
    if not isinstance(setting, int) or setting < 1:
        raise UserError(f"train.sequence_parallel is {setting!r}.", "Give a number of ranks, auto or node.")
    if setting in sizes:
        return setting
    hint = f"Set it to auto or one of {', '.join(map(str, sizes))}, or start another number of ranks."
    raise UserError(f"train.sequence_parallel={setting} does not divide the world size, {world_size}.", hint)


def widest_sequence_parallel(world_size: int, most: int) -> int:
    return max(n for n in range(1, most + 1) if world_size % n == 0)


def free_port() -> int:
    """For ranks that are started on this node."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
