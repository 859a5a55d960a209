"""The `memory` settings as numbers. They change time and memory; of the result, only `tile` changes dropout's masks."""

from dataclasses import dataclass
from typing import Self

from ulysft.config.schema import MemorySettings
from ulysft.errors import UserError
from ulysft.mixers.all_to_all import MOST_ELEMENTS
from ulysft.model.tracing.layer_spec import MixerShape
from ulysft.model.tracing.model_spec import ModelSpec

# The elements that `auto` aims at in: a tile of the MLP, a tile of logits, and a head group's queries. A GPU wants
# enough to fill it. One CPU thread takes heads one at a time at no loss; several share out the heads of a call.
_GPU = (2**27, 2**28, 2**27)
_ONE_THREAD = (2**19, 2**22, 2**18)
_THREADS = (2**21, 2**24, 2**24)
# Longer blocks are cut, which bounds a kernel's own buffers.
_CALL_ELEMENTS = 2**28
# A rank's hidden states over all layers, in elements, from which `auto` fuses. Smaller runs are over before compiling
# has paid, and on a GPU they wait for Python, not for memory. A CPU gains little, so it needs long rows as well.
_FUSE_ON_GPU, _FUSE_ON_CPU, _FUSE_TOKENS = 2**28, 2**23, 4096


@dataclass(frozen=True)
class MemoryConfig:
    tile: int
    head_tile: int
    head_groups: int = 1
    split_heads: bool = True
    keep_attention: bool = True
    keep_activations: int = 0  # layers, from the top
    recompute: int = 0  # layers, from the lowest that is trained
    fuse: bool = False
    offload: bool = False
    call_elements: int = _CALL_ELEMENTS
    gpu: bool = False
    piece: int | None = None  # the most tokens in one call of a scan; None for what suits the device

    def settings(self) -> dict[str, int | bool]:
        """Those under `memory` that give this, with no `auto` left."""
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
        """For micro-batches of up to `tokens`. What the layers keep, offload and recompute is left to the plan."""
        mlp, logits, group = _GPU if gpu else _ONE_THREAD if threads == 1 else _THREADS
        if tokens * model.head_dim > MOST_ELEMENTS:
            raise UserError(
                f"A micro-batch of {tokens:,} tokens is more than the {MOST_ELEMENTS // model.head_dim:,} that one "
                "attention head can index.",
                "Lower data.seq_len or train.micro_batch_size.",
            )

        def groups(shape: MixerShape) -> int:
            own_heads, head, wanted = -(-shape.heads // sp), tokens * shape.dim, settings.head_groups
            if wanted == "auto":
                overlapped = 2 if gpu and sp > 1 and tokens >= 32_768 else 1
                wanted = max(overlapped, -(-own_heads // max(1, group // head)))
            return min(own_heads, max(wanted, -(-own_heads // (MOST_ELEMENTS // head))))

        def tile(budget: int, width: int) -> int:
            return max(256, 2 ** (budget // width).bit_length() // 2)

        head_tile, size = tile(logits, model.vocabulary), tokens // sp * model.hidden * len(model.layers)
        pays = size >= _FUSE_ON_GPU if gpu else size >= _FUSE_ON_CPU and tokens // sp >= _FUSE_TOKENS
        return cls(
            tile=tile(mlp, max(kind.widest for kind in model.layers)) if settings.tile == "auto" else settings.tile,
            head_tile=head_tile if settings.tile == "auto" else min(head_tile, settings.tile),
            head_groups=max(map(groups, model.mixers)),
            split_heads=settings.split_heads,
            keep_attention=settings.keep_attention,
            fuse=pays if settings.fuse == "auto" else settings.fuse,
            offload=settings.offload_activations is True,
            gpu=gpu,
        )
