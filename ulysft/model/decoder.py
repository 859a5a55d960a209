"""Runs a Hugging Face model on this rank's slice of a micro-batch, to a loss."""

from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from ulysft.attention.batching import plan_calls
from ulysft.attention.blocks import QuerySpan, target_spans, whole_spans
from ulysft.attention.calls import Kernel
from ulysft.attention.exchange import Peers
from ulysft.attention.heads import share_heads
from ulysft.attention.ulysses import Attention
from ulysft.batch import MicroBatch
from ulysft.families import FAMILIES
from ulysft.model.arena import ALIGNMENT, Arena
from ulysft.model.heads import HeadAtTargets, TiledLogits
from ulysft.model.layer import LayerWork, Tile, run_layer
from ulysft.model.memory_config import MemoryConfig
from ulysft.model.parts import Parts, in_use
from ulysft.model.tiles import tile_forward, trainable
from ulysft.tasks import Task


class LongModel(nn.Module):
    """Changes the instances that it is given: their layers, last norm and output head then serve this class alone."""

    def __init__(
        self, model: Any, task: Task, kernel: Kernel, peers: Peers, memory: MemoryConfig, device: torch.device
    ) -> None:
        super().__init__()
        self.model, self.task = model, task
        self.parts = top, decoder, _, head = Parts.of(model)
        self.kernel, self.peers, self.memory, self.device = kernel, peers, memory, device
        self.text = text = decoder.config
        self.family = FAMILIES[text.model_type]
        self.dim: int = decoder.layers[0].self_attn.head_dim
        # Read once: ZeRO-3 gathers a weight that is so much as named during a step, and holds it to the step's end.
        self.dtype: torch.dtype = head.weight.dtype
        self.turns = share_heads(text.num_attention_heads, text.num_key_value_heads, peers.size, memory.head_groups)
        self.arena = Arena(device, memory.offload)
        self.has_dropout = any(isinstance(module, nn.Dropout) and module.p > 0 for module in decoder.modules())
        # Layers below the lowest trainable one keep nothing, and run no backward pass.
        trained = [bool(trainable(module)) for module in (decoder.embed_tokens, *decoder.layers)]
        self.lowest = max(0, [*trained, True].index(True) - 1)

        for layer in decoder.layers:
            layer.forward = partial(run_layer, layer)
        tile_forward(in_use(decoder.norm), partial(self.cut, memory.tile))
        if self.parts.has_logits:
            softcap = getattr(top.config, "final_logit_softcapping", None)
            head.forward = TiledLogits(head, partial(self.cut, memory.head_tile), softcap)

    def kept_per_layer(self, tokens: int) -> int:
        """The most bytes that a layer keeps for `tokens` on this rank."""
        text, size = self.text, self.dtype.itemsize
        kept = tokens * text.hidden_size * size + ALIGNMENT
        if self.memory.keep_attention:
            own_heads = sum(len(turn[self.peers.rank].q) for turn in self.turns)
            kept += tokens * text.num_attention_heads * self.dim * size + 2 * len(self.turns) * ALIGNMENT
            kept += tokens * self.peers.size * own_heads * max(4, size)
        return kept

    def reserve(self, tokens: int) -> None:
        """Make room in the arena for `tokens` on this rank."""
        self.arena.begin(self.kept_per_layer(tokens) * (len(self.parts.decoder.layers) - self.lowest))

    def forward(self, *, batch: MicroBatch, weight: float, seed: int = 0) -> tuple[Tensor, ...]:
        """This rank's share of the summed loss, times `weight`; in evaluation, the task's figures follow."""
        decoder, training = self.parts.decoder, torch.is_grad_enabled()
        width, targets = batch["input_ids"].shape[1], batch["targets"]
        low = self.peers.rank * width
        own_targets = targets[(targets >= low) & (targets < low + width)] - low
        last_spans = target_spans(batch["segments"], targets.tolist())
        last_rows = _rows(last_spans, low, low + width)

        # All that comes from the host goes to the device here, and nothing comes back before the loss.
        works = self._plan(batch, last_spans, last_rows, seed)
        picked = torch.searchsorted(last_rows, own_targets).to(self.device)
        labels = batch["shift_labels"][0, own_targets].to(self.device)
        indexes = batch["pairs"].to(self.device), batch["target_examples"].to(self.device)
        self.reserve(width if training else 0)

        x = decoder.embed_tokens(batch["input_ids"][0].to(self.device))
        for index, (layer, work) in enumerate(zip(decoder.layers, works, strict=True)):
            if training and index == self.lowest and not x.requires_grad:
                x = _Start.apply(x, x.new_empty(0).requires_grad_())
            with torch.set_grad_enabled(training and index >= self.lowest):
                x = layer(x, work=work)
        self.arena.settle()
        x = x if len(picked) == len(x) else x[picked]
        x = decoder.norm(x)
        head = HeadAtTargets(self.parts.head, x, labels, *indexes, int((targets < low).sum()), len(targets), self.peers)
        loss, *figures = self.task.loss(head, batch, weight)
        return (loss,) if training else (loss, *map(head.gather, figures))

    def _plan(
        self, batch: MicroBatch, last_spans: Sequence[QuerySpan], last_rows: Tensor, seed: int
    ) -> list[LayerWork]:
        decoder, peers, segments = self.parts.decoder, self.peers, batch["segments"]
        width, positions = batch["input_ids"].shape[1], batch["position_ids"].to(self.device)
        widest = max(len(group.q) for turn in self.turns for group in turn)
        longest = max(1, self.memory.call_elements // (widest * self.dim))

        @cache
        def attention(window: int | None, last: bool) -> Attention:
            spans, keys = last_spans if last else whole_spans(segments), [width] * peers.size
            queries = [len(_rows(spans, n * width, (n + 1) * width)) for n in range(peers.size)] if last else keys
            calls = plan_calls(self.kernel, segments, spans, window, heads=widest, longest=longest, device=self.device)
            return Attention(self.kernel, calls, peers, self.turns, queries, keys, self.dim)

        @cache
        def rotary(*kind: str) -> list[Tensor]:
            like = torch.empty(0, dtype=self.dtype, device=self.device)
            return [table[0, :, None] for table in decoder.rotary_emb(like, positions, *kind)]

        every, pruned = self._tiles(width), self._tiles(width, last_rows)

        def work(index: int, layer: Any) -> LayerWork:
            last = index == len(decoder.layers) - 1  # nothing reads its output but at the targets
            cos, sin = rotary(*self.family.rotary_kind(layer))
            attends, tiles = attention(self.family.window(layer), last), pruned if last else every
            own_seed = hash((seed, index)) if self.has_dropout and self.training else None
            return LayerWork(self.family, attends, tiles, cos, sin, self.arena, self.memory.keep_attention, own_seed)

        return [work(index, layer) for index, layer in enumerate(decoder.layers)]

    def cut(self, tile: int, tokens: int) -> list[slice]:
        return [slice(start, min(start + tile, tokens)) for start in range(0, tokens, tile)]

    def _tiles(self, width: int, rows: Tensor | None = None) -> list[Tile]:
        """This rank's tokens in tiles, with `rows` of them, or all, as queries."""
        tiles = []
        for tokens in self.cut(self.memory.tile, width):
            if rows is None:
                tiles.append(Tile(tokens, tokens))
                continue
            queries = slice(*torch.searchsorted(rows, torch.tensor([tokens.start, tokens.stop])).tolist())
            every = queries.stop - queries.start == tokens.stop - tokens.start
            tiles.append(
                Tile(tokens, queries, slice(None) if every else (rows[queries] - tokens.start).to(self.device))
            )
        return tiles


class _Start(torch.autograd.Function):
    """Begins the graph. ZeRO-3 reduces a layer's gradients when its input's arrives, so the input must want one.

    `requires_grad_()` would do, but the graph would then hold that tensor on the device for the whole step.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, anchor: Tensor) -> Tensor:
        return x.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None]:
        return None, None


def _rows(spans: Sequence[QuerySpan], low: int, high: int) -> Tensor:
    """The spans' tokens in [low, high), counted from `low`."""
    inside = [(max(span.tokens.start, low), min(span.tokens.stop, high)) for span in spans]
    return torch.cat([torch.arange(0), *(torch.arange(start, stop) for start, stop in inside if start < stop)]) - low
