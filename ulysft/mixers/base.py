"""The interface between the kinds of token mixer and the rest of the package.

A kind of mixer is a subclass of `Mixer` that is listed in `registry.py`. It comes with two small companions:

- a `MixerShape`, which holds the sizes that tracing has read from a layer, and
- a `MixerPlan`, which runs the forward and backward pass of one micro-batch.

The heads go through the all-to-all in several rounds, so that one round is computed while the next one arrives.
"""

from __future__ import annotations

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, Literal, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor, nn

from ulysft.batch import Segment
from ulysft.mixers.all_to_all import ExchangeBuffer, SequenceParallelGroup
from ulysft.mixers.head_groups import HeadGroup

# One tensor of [this rank's tokens, all heads, dim], stored as a buffer for each round of the all-to-all.
Buffers = list[ExchangeBuffer]
# For each round of the all-to-all, the heads that each rank takes.
Rounds = Sequence[Sequence[HeadGroup]]


def accum_dtype(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype in which values of `dtype` are summed, which is at least float32."""
    return torch.promote_types(dtype, torch.float32)


def ranges_on_rank(token_ranges: Sequence[range], rank: int, tokens_per_rank: int) -> list[range]:
    """Clip ranges of a micro-batch's tokens to one rank's shard, and count them from that rank's first token."""
    offset = rank * tokens_per_rank
    clipped = (
        range(max(0, tokens.start - offset), min(tokens_per_rank, tokens.stop - offset)) for tokens in token_ranges
    )
    return [tokens for tokens in clipped if tokens]


def consecutive_ranges(tokens: Sequence[int]) -> list[range]:
    """Return the fewest ranges that hold exactly these ascending tokens."""
    ranges: list[range] = []
    for token in tokens:
        if ranges and ranges[-1].stop == token:
            ranges[-1] = range(ranges[-1].start, token + 1)
        else:
            ranges.append(range(token, token + 1))
    return ranges


@dataclass(frozen=True)
class MixerShape(ABC):
    """The sizes of one layer's mixer. Layers with equal shapes share a `Mixer`, and so its kernel and its plans."""

    heads: int  # The heads that are dealt out to the ranks.

    @property
    @abstractmethod
    def head_dim(self) -> int:
        """The most elements that one head has for a token, in any of the mixer's inputs."""

    @property
    @abstractmethod
    def output_size(self) -> int:
        """The elements of the mixer's output for one token, over all heads."""


class MixerCall(NamedTuple):
    """What a Transformers layer hands to its mixer."""

    mixer_class: type[Mixer]
    module: Any  # The Transformers module that makes the call.
    # Each is [tokens, heads, dim]. The queries come first, and integer tensors, which get no gradient, come last.
    inputs: Sequence[Tensor]
    weights: Sequence[Tensor]  # The layer's parameters that belong to heads, such as sinks or a convolution.
    scale: float
    options: Mapping[str, Any]  # The call's other keyword arguments.
    # Further keyword arguments for both passes of the `MixerPlan`. They must be the same for every tile.
    plan_arguments: Mapping[str, Any] = {}


# Receives the mixer's call from the layer that is running, and returns its output as [tokens, heads, dim].
# `model/layer_split.py` sets it, and the code that a kind of mixer puts into the layers calls it.
mixer_call_handler: ContextVar[Callable[[MixerCall], Tensor]] = ContextVar("mixer_call_handler")
# The values that the running layer shares with other layers, at the tokens of its tile. A layer reads what the nearest
# layer below it has stored under the same key. It must store a value before it calls its last mixer.
shared_values: ContextVar[MutableMapping[Any, Any]] = ContextVar("shared_values")


class LayerContext(NamedTuple):
    """What tracing knows of a layer, apart from its mixer's call."""

    config: Any  # The Transformers config that applies to this layer.
    layer_type: str | None  # Its entry in the config's `layer_types`.
    kwargs: Mapping[str, Any]  # The keyword arguments that the decoder gives it.


class MixerSettings(Protocol):
    """The fields of `model.memory_config.MemoryConfig` that mixers read. That class documents them."""

    @property
    def head_groups(self) -> int: ...
    @property
    def split_heads(self) -> bool: ...
    @property
    def keep_attention(self) -> bool: ...
    @property
    def call_elements(self) -> int: ...
    @property
    def piece(self) -> int | None: ...
    @property
    def gpu(self) -> bool: ...


class KernelReport(NamedTuple):
    """What `ulysft doctor` says about one kernel."""

    level: Literal["ok", "warn", "fail"]
    text: str
    hint: str | None = None


class MixerPlan(Protocol):
    """Runs a mixer on one micro-batch, including the all-to-all before and after it.

    `weights` are those of `MixerCall`, for all heads. A rank returns their gradients for its own heads and zeros for
    the rest, and ZeRO sums them over the ranks. Each pass empties the lists of buffers that it is given, so that their
    memory is freed as it goes.
    """

    def input_buffers(self, like: Tensor) -> list[Buffers]:
        """Allocate the inputs: the first for this rank's queries, and the others for all of its tokens."""

    def output_buffers(self, like: Tensor) -> Buffers:
        """Allocate a tensor in the layout of the output, for this rank's queries."""

    def forward(self, inputs: list[Buffers], weights: Sequence[Tensor], scale: float) -> tuple[Buffers, list[Tensor]]:
        """Return the output, and the other tensors that the backward pass needs, at most one for each round."""

    def backward(
        self,
        douts: Buffers,
        inputs: list[Buffers],
        outs: Buffers,
        saved: list[Tensor],
        weights: Sequence[Tensor],
        scale: float,
        before_last_round: Callable[[], None],
    ) -> tuple[list[Buffers], list[Tensor]]:
        """Return the gradients of the inputs and of the weights. `outs` and `saved` are what `forward` returned."""


ShapeT = TypeVar("ShapeT", bound=MixerShape)


class Mixer(ABC, Generic[ShapeT]):
    """A kind of token mixer. An instance serves all layers of one shape, on one rank of a sequence-parallel group."""

    shape_class: ClassVar[type[MixerShape]]
    layer_types: ClassVar[tuple[str, ...]]  # The entries of a config's `layer_types` that stand for this kind.
    # Whether it can compute its output for only some tokens. The last layer's output is read only at the targets.
    can_skip_queries: ClassVar[bool] = False
    # Whether a gradient flows through it. If none does, its output is int32 and its plan has no backward pass.
    is_differentiable: ClassVar[bool] = True
    # The time of the backward pass over that of the forward pass: five matrix products for two, as in flash attention.
    backward_time_ratio: ClassVar[float] = 2.5

    def __init__(
        self, shape: ShapeT, kernel: Any, sp_group: SequenceParallelGroup, settings: MixerSettings, device: torch.device
    ) -> None:
        """`kernel` comes from one of the kernel methods below. It may be None if no micro-batch will be planned."""
        self.shape = shape
        self.kernel = kernel
        self.sp_group = sp_group
        self.settings = settings
        self.device = device
        self.rounds = self.assign_heads()

    # Finding the mixer in a Transformers model.

    @classmethod
    @abstractmethod
    def intercept(cls, decoder: nn.Module) -> list[tuple[nn.Module, Callable[..., Any]]]:
        """Arrange for the decoder's mixers of this kind to call `mixer_call_handler` instead of computing anything.

        Return the modules that need a different `forward` for that, each with its new one. The caller installs them.
        """

    @classmethod
    @abstractmethod
    def read_shape(cls, call: MixerCall, layer: LayerContext) -> ShapeT:
        """Return the shape of a traced call, or raise `UnsupportedModelError` if we do not compute all of it."""

    @classmethod
    def untrained_modules(cls, decoder: nn.Module) -> list[nn.Module]:
        """Return the decoder's modules that serve this kind of mixer, and to which no loss gives a gradient."""
        return []

    # The parity check, which compares a small copy of the model with plain Transformers on the CPU.

    @classmethod
    def reference_on_cpu(cls, model: nn.Module) -> contextlib.AbstractContextManager[Any]:
        """Return a context in which Transformers' own code for this mixer runs on CPU tensors."""
        return contextlib.nullcontext()

    @classmethod
    def adjust_random_weight(cls, name: str, weight: Tensor) -> None:
        """Change a one-dimensional weight in place, if its usual value would hide an error of this mixer."""
        return

    # Kernels. A kind that needs none leaves these methods as they are.

    def choose_kernel(self, dtype: torch.dtype, segments: Sequence[Segment], setting: str) -> Any:
        """Check the kernels on this mixer's device, and return the best one for micro-batches like `segments`.

        `setting` is the value of `model.attention`.
        """
        return None

    @classmethod
    def cpu_kernel(cls) -> Any:
        """Return the kernel that runs on a CPU, without checking it."""
        return None

    @classmethod
    def meta_kernel(cls, gpu: bool) -> Any:
        """Return a kernel for the meta device, which allocates what the real one would on a GPU or a CPU."""
        return None

    @classmethod
    def report_on_kernels(
        cls, shape: ShapeT, device: torch.device, dtype: torch.dtype, segments: Sequence[Segment], setting: str
    ) -> Iterator[KernelReport]:
        """Check every kernel that a run might use on this device, for `ulysft doctor`."""
        return iter(())

    def rope_shapes(self) -> list[tuple[int, int]]:
        """Return (heads, head size) of the queries and of the keys, or nothing if the fused RoPE does not apply."""
        return []

    # Running a micro-batch.

    @abstractmethod
    def assign_heads(self) -> Rounds:
        """Deal the heads out to the ranks and the rounds of the all-to-all."""

    def queries_for_targets(self, segments: Sequence[Segment], targets: Sequence[int]) -> list[range]:
        """Return ascending ranges of tokens that cover the `targets`. Only a mixer that `can_skip_queries` is asked."""
        return consecutive_ranges(targets)

    @abstractmethod
    def plan_micro_batch(
        self, segments: Sequence[Segment], tokens_per_rank: int, query_ranges: Sequence[range] | None = None
    ) -> MixerPlan:
        """Plan the passes over a micro-batch. With `query_ranges`, the output has rows for only those tokens."""

    # Costs, for the plan and the metrics.

    @abstractmethod
    def saved_bytes(self, tokens_per_rank: int, dtype: torch.dtype) -> int:
        """Return the most bytes that `MixerPlan.forward` returns on this rank, whatever the segments."""

    @abstractmethod
    def flops(self, tokens: int, attended_pairs: int) -> int:
        """Return the FLOPs of a forward and a backward pass over all heads, with nothing recomputed.

        `attended_pairs` counts the (query, key) pairs that full causal attention has on these tokens.
        """

    @abstractmethod
    def exchanged_elements(self) -> float:
        """Return how many elements of each token the busiest rank receives and sends in a forward pass."""

    def fetched_elements(self, tokens: int, attended_pairs: int) -> int:
        """Return how many elements a forward pass reads from memory, if that can take longer than its FLOPs."""
        return 0

    def runs_short_blocks(self, tokens: float, attended_pairs: float) -> bool:
        """Whether such a micro-batch reaches only the lower throughput that a GPU has on short blocks."""
        return False

    @property
    def saved_tensor_count(self) -> int:
        """The number of tensors that `MixerPlan.forward` returns: an output and one more for each round."""
        return 2 * len(self.rounds)

    @property
    def max_heads_per_call(self) -> int:
        """The most heads that any rank takes in one round."""
        return max(len(group.q) for groups in self.rounds for group in groups)

    @property
    def busiest_rank_share(self) -> float:
        """The share of the mixer's work that falls to the rank with the most."""
        groups_by_rank = zip(*self.rounds, strict=True)
        heads_by_rank = (sum(len(group.q) / group.team_size for group in groups) for groups in groups_by_rank)
        return max(heads_by_rank) / self.shape.heads
