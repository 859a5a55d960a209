"""Which rank this process is, and how the ranks are grouped for sequence and data parallelism."""

import math
import os
import random
import socket
from dataclasses import dataclass

from ulysft.errors import UserError

# `train.sequence_parallel=auto` spreads a row over more ranks until each holds at most this many tokens.
TOKENS_PER_RANK = 16_384
# Rank 0 listens on its port only after its imports, which take many seconds. Linux gives the ports from 32,768 on to
# any socket that needs one, so one of those could be taken in the meantime.
MEETING_PORTS = range(20_000, 30_000)
_PORTS_TO_TRY = 100


@dataclass(frozen=True)
class Launch:
    """What the launcher says about this process. The defaults describe a process that no launcher has started."""

    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    ranks_per_node: int = 1

    @classmethod
    def from_environment(cls) -> "Launch":
        """Read the variables that torchrun and DeepSpeed's launcher set, or else those that srun sets."""
        env = os.environ
        if "RANK" in env and "WORLD_SIZE" in env:
            rank = int(env["RANK"])
            world_size = int(env["WORLD_SIZE"])
            ranks_per_node = int(env.get("LOCAL_WORLD_SIZE") or env.get("LOCAL_SIZE") or world_size)
            local_rank = int(env.get("LOCAL_RANK", rank % ranks_per_node))
            return cls(rank, world_size, local_rank, ranks_per_node)
        # Only srun sets the step's variables. A batch script has SLURM_NTASKS too, but is a single process.
        if "SLURM_STEP_NUM_TASKS" in env:
            world_size = int(env["SLURM_STEP_NUM_TASKS"])
            ranks_per_node = math.ceil(world_size / int(env["SLURM_STEP_NUM_NODES"]))
            return cls(int(env["SLURM_PROCID"]), world_size, int(env["SLURM_LOCALID"]), ranks_per_node)
        return cls()


@dataclass(frozen=True)
class Topology:
    """A rank's place among `dp` data-parallel groups, each of `sp` consecutive ranks that share a micro-batch."""

    rank: int = 0
    world_size: int = 1
    sp: int = 1

    def __post_init__(self) -> None:
        if not 0 <= self.rank < self.world_size or self.sp < 1 or self.world_size % self.sp:
            raise UserError(
                f"Rank {self.rank} does not exist with world size {self.world_size} and sequence-parallel size "
                f"{self.sp}.",
                "The rank must be below the world size, and the sequence-parallel size must divide the world size.",
            )

    @property
    def dp(self) -> int:
        """The number of groups, which is the data-parallel size."""
        return self.world_size // self.sp

    @property
    def dp_rank(self) -> int:
        """The index of this rank's group."""
        return self.rank // self.sp

    @property
    def sp_rank(self) -> int:
        """This rank's index within its group."""
        return self.rank % self.sp


def choose_sequence_parallel(
    setting: int | str, world_size: int, gpus_per_node: int, seq_len: int | None, heads: int | None = None
) -> int:
    """Return the sequence-parallel size that a value of `train.sequence_parallel` stands for.

    `node` is the largest size that fits in a node. `auto` is the smallest that leaves each rank at most
    `TOKENS_PER_RANK` tokens, up to that of `node`. Neither exceeds `heads`, the model's query heads, because beyond
    that a rank's keys and values no longer shrink. A number may exceed it.
    """
    valid_sizes = _divisors(world_size)
    if setting in ("auto", "node"):
        node_sizes = [size for size in valid_sizes if gpus_per_node % size == 0 and (not heads or size <= heads)]
        sufficient_sizes = [size for size in node_sizes if (seq_len or 0) <= size * TOKENS_PER_RANK]
        if setting == "auto" and sufficient_sizes:
            return min(sufficient_sizes)
        return max(node_sizes)
    if not isinstance(setting, int) or setting < 1:
        raise UserError(f"train.sequence_parallel is {setting!r}.", "Expected a number of ranks, auto or node.")
    if setting not in valid_sizes:
        raise UserError(
            f"train.sequence_parallel={setting} does not divide the world size, which is {world_size}.",
            f"Set train.sequence_parallel=auto, or use a multiple of {setting} ranks.",
        )
    return setting


def widest_sequence_parallel(world_size: int, limit: int) -> int:
    """Return the largest sequence-parallel size, up to `limit`, that divides the world size."""
    return max(size for size in _divisors(world_size) if size <= limit)


def free_port() -> int:
    """Return a TCP port that is free now, at which ranks that are started on this node can meet."""
    # Jobs that start together must try different ports, even if their programs have set the same seed.
    for port in random.SystemRandom().sample(MEETING_PORTS, k=_PORTS_TO_TRY):
        if is_port_free(port):
            return port
    problem = f"No free TCP port was found between {MEETING_PORTS[0]} and {MEETING_PORTS[-1]} for the ranks to meet."
    raise UserError(problem, "Start the ranks with torchrun or deepspeed, and give that launcher a free port.")


def is_port_free(port: int) -> bool:
    """Whether rank 0 could listen on this port now."""
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind(("", port))
        except OSError:
            return False
    return True


def _divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]
