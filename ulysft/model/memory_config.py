"""The `memory` settings as numbers, with every `auto` resolved.

They change a run's time and memory, but not its result. The one exception is that `tile` changes dropout's masks.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple, Self

from ulysft.config.schema import MemorySettings
from ulysft.errors import UserError
from ulysft.mixers.all_to_all import MAX_TENSOR_ELEMENTS
from ulysft.mixers.base import MixerShape
from ulysft.model.tracing.model_spec import ModelSpec


class _TargetElements(NamedTuple):
    """The numbers of elements that `auto` aims at."""

    layer_tile: int  # In the widest tensor of a layer's tile, which is usually in the MLP.
    logits_tile: int
    head_group: int  # In the queries of one head group.
    expert_slice: int  # In the matrices of one slice of routed experts.


# A GPU needs enough work to fill it. One CPU thread takes heads one at a time at no loss, whereas several threads
# share out the heads of a call.
_GPU_TARGETS = _TargetElements(2**27, 2**28, 2**27, 2**28)
_ONE_THREAD_TARGETS = _TargetElements(2**19, 2**22, 2**18, 2**22)
_MANY_THREADS_TARGETS = _TargetElements(2**21, 2**24, 2**24, 2**22)
_MIN_TILE_TOKENS = 256
# From this many tokens on, GPUs use at least two head groups, so that the all-to-all overlaps with the mixer.
_MIN_TOKENS_TO_OVERLAP = 32_768
_MAX_CALL_ELEMENTS = 2**28

# `auto` fuses from this many elements in a rank's hidden states over all layers. Smaller runs are over before compiling
# has paid, and on a GPU they wait for Python and not for memory. A CPU gains little, so it needs long rows as well.
_MIN_ELEMENTS_TO_FUSE_ON_GPU = 2**28
_MIN_ELEMENTS_TO_FUSE_ON_CPU = 2**23
_MIN_TOKENS_TO_FUSE_ON_CPU = 4096


@dataclass(frozen=True)
class MemoryConfig:
    """How a rank divides its work, and what it saves for the backward pass."""

    tile: int  # The tokens that a layer's halves take at a time.
    head_tile: int  # The tokens whose logits exist at a time.
    head_groups: int = 1  # The fewest rounds in which a rank's heads pass through a mixer.
    split_heads: bool = True  # Whether teams of ranks share the heads that do not divide evenly.
    keep_attention: bool = True  # Whether a layer saves its mixer's output, instead of computing it again.
    keep_activations: int = 0  # The number of layers that keep their autograd graphs, counted from the top.
    recompute: int = 0  # The number of layers that are recomputed in groups, counted from the lowest trained one.
    fuse: bool = False
    offload: bool = False  # Whether what the layers save goes to host memory.
    call_elements: int = _MAX_CALL_ELEMENTS  # Larger attention blocks are cut, which bounds a kernel's own buffers.
    gpu: bool = False
    piece: int | None = None  # The most tokens in one call of a scan. None stands for what suits the device.
    experts_per_slice: int = 1  # The routed experts that are gathered and expanded at a time.
    expert_rows: int = _MIN_TILE_TOKENS  # The most rows that a slice of experts takes at a time.
    fp8: bool = False  # Whether the layers' large linear modules run in FP8. Unlike the rest, this changes the result.

    def settings(self) -> dict[str, int | bool]:
        """Return the settings under `memory` that give this config, with no `auto` among them."""
        return {
            "tile": self.tile,
            "head_groups": self.head_groups,
            "offload_activations": self.offload,
            "keep_activations": self.keep_activations or False,
            "keep_attention": self.keep_attention,
            "recompute_layers": self.recompute or False,
            "fuse": self.fuse,
        }

    @classmethod
    def choose(
        cls, settings: MemorySettings, model: ModelSpec, *, tokens: int, sp: int, gpu: bool, threads: int = 1
    ) -> Self:
        """Resolve the tiles, the head groups and fusion, for micro-batches of up to `tokens`.

        How many layers keep their activations or are recomputed, and whether `auto` offloads, is left to the plan.
        """
        if tokens * model.head_dim > MAX_TENSOR_ELEMENTS:
            raise UserError(
                f"A micro-batch of {tokens:,} tokens is too long. Attention kernels use 32-bit indexes, which limits "
                f"this model to {MAX_TENSOR_ELEMENTS // model.head_dim:,} tokens in a micro-batch.",
                "Lower data.seq_len or train.micro_batch_size.",
            )
        targets = _GPU_TARGETS
        if not gpu:
            targets = _ONE_THREAD_TARGETS if threads == 1 else _MANY_THREADS_TARGETS

        head_tile = _tile_tokens(targets.logits_tile, model.vocab_size)
        if settings.tile == "auto":
            tile = _tile_tokens(targets.layer_tile, max(layer.max_width for layer in model.layers))
        else:
            tile = settings.tile
            head_tile = min(head_tile, tile)

        experts_per_slice, expert_rows = _expert_sizes(settings, model, targets)
        head_groups = max(
            _head_groups(shape, settings, targets, tokens=tokens, sp=sp, gpu=gpu) for shape in model.mixer_shapes
        )
        return cls(
            tile=tile,
            head_tile=head_tile,
            head_groups=head_groups,
            split_heads=settings.split_heads,
            keep_attention=settings.keep_attention,
            fuse=_fusion_pays(model, tokens // sp, gpu) if settings.fuse == "auto" else settings.fuse,
            offload=settings.offload_activations is True,
            gpu=gpu,
            experts_per_slice=experts_per_slice,
            expert_rows=expert_rows,
        )


def _tile_tokens(target_elements: int, elements_per_token: int) -> int:
    """Return the largest power of two of tokens that stays within the target, but no tiny tile."""
    tokens = target_elements // elements_per_token
    power_of_two = 2 ** tokens.bit_length() // 2
    return max(_MIN_TILE_TOKENS, power_of_two)


def _expert_sizes(settings: MemorySettings, model: ModelSpec, targets: _TargetElements) -> tuple[int, int]:
    """Return the number of routed experts in a slice, and the most rows that they take at a time."""
    if not model.routings:
        return 1, _MIN_TILE_TOKENS
    largest = max(model.routings, key=lambda routing: routing.expert_size)
    experts_per_slice = settings.experts_per_slice
    if experts_per_slice == "auto":
        experts_per_slice = max(1, targets.expert_slice // largest.expert_size)
    rows = settings.tile
    if rows == "auto":
        # A row is alive several times over: as the input, as the output, and as that output in float32.
        rows = _tile_tokens(targets.layer_tile, 2 * max(largest.matrix_shape))
    return min(experts_per_slice, largest.experts), rows


def _head_groups(
    shape: MixerShape, settings: MemorySettings, targets: _TargetElements, *, tokens: int, sp: int, gpu: bool
) -> int:
    """Return the number of groups in which a rank's heads should pass through a mixer of this shape."""
    heads_per_rank = math.ceil(shape.heads / sp)
    elements_per_head = tokens * shape.head_dim

    def groups_within(max_elements: int) -> int:
        heads_per_group = max(1, max_elements // elements_per_head)
        return math.ceil(heads_per_rank / heads_per_group)

    if settings.head_groups == "auto":
        overlaps = gpu and sp > 1 and tokens >= _MIN_TOKENS_TO_OVERLAP
        groups = max(2 if overlaps else 1, groups_within(targets.head_group))
    else:
        groups = settings.head_groups
    # Whatever the setting, a group must be small enough for 32-bit indexes.
    return min(heads_per_rank, max(groups, groups_within(MAX_TENSOR_ELEMENTS)))


def _fusion_pays(model: ModelSpec, tokens_per_rank: int, gpu: bool) -> bool:
    """Whether the run is large enough to be worth compiling the fused operations."""
    elements = tokens_per_rank * model.hidden_size * len(model.layers)
    if gpu:
        return elements >= _MIN_ELEMENTS_TO_FUSE_ON_GPU
    return elements >= _MIN_ELEMENTS_TO_FUSE_ON_CPU and tokens_per_rank >= _MIN_TOKENS_TO_FUSE_ON_CPU
