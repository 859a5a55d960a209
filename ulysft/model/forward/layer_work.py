"""What a layer is told about a micro-batch: its tiles, its mixers' plans, and what to save for the backward pass."""

from bisect import bisect_left, bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from ulysft.mixers.base import MixerPlan
from ulysft.model.experts.balance import BalanceLoss
from ulysft.model.experts.slices import SlicedExperts
from ulysft.model.forward.offload import ActivationOffloader
from ulysft.model.token_values import TokenValues
from ulysft.model.tracing.layer_spec import LayerSpec

# What a layer saves for the backward pass. A layer that saves nothing is recomputed with its group.
SavePolicy = Literal["input and mixer output", "input", "nothing"]


class Tile(NamedTuple):
    """Consecutive tokens of this rank, and those among them that are queries.

    A layer computes its output only for its queries. In all layers but the last, every token is one.
    """

    tokens: slice  # Counted from the rank's first token.
    output_rows: slice  # Where the queries are in the outputs of the mixer and of the layer.
    queries: slice | Tensor  # The tokens that are queries, counted from the rank's first token.
    queries_in_tile: slice | Tensor = slice(None)  # The same, counted from the tile's first token.

    @property
    def has_queries(self) -> bool:
        return self.output_rows.stop > self.output_rows.start

    def with_all_queries(self) -> "Tile":
        """Return the tile of the same tokens in which every token is a query."""
        return Tile(self.tokens, output_rows=self.tokens, queries=self.tokens)


@dataclass(frozen=True)
class LayerWork:
    """All that one layer needs to know of the micro-batch, other than its input."""

    spec: LayerSpec
    mixer_plans: Sequence[MixerPlan]  # One for each of the layer's mixers. All but the last have all tokens as queries.
    tiles: Sequence[Tile]
    query_count: int  # On this rank.
    arguments: TokenValues  # Its (args, kwargs), other than the hidden states.
    shared_reads: Mapping[Any, TokenValues]  # The values that earlier layers share with it, by their keys.
    shared_writes: Mapping[Any, TokenValues]  # The room for those of its own values that later layers read.
    offloader: ActivationOffloader
    saves: SavePolicy
    dropout_seed: int
    keeps_activations: bool = False
    experts: SlicedExperts | None = None  # The layer's routed experts, if they run in slices.
    balance_loss: BalanceLoss | None = None  # It is given if the layer has a router, and that loss is trained.


def make_tiles(token_slices: Sequence[slice], query_ranges: Sequence[range], device: torch.device) -> list[Tile]:
    """Make a tile of each slice of this rank's tokens. The ascending `query_ranges` say which tokens are queries."""
    first_row_of_range = [0, *accumulate(map(len, query_ranges))]
    tiles = []
    for tokens in token_slices:
        first = bisect_right(query_ranges, tokens.start, key=lambda queries: queries.stop)
        stop = bisect_left(query_ranges, tokens.stop, key=lambda queries: queries.start)
        inside = [
            range(max(queries.start, tokens.start), min(queries.stop, tokens.stop))
            for queries in query_ranges[first:stop]
        ]
        first_row = first_row_of_range[first]
        if inside:  # The first range may have begun in an earlier tile.
            first_row += inside[0].start - query_ranges[first].start
        query_count = sum(map(len, inside))
        output_rows = slice(first_row, first_row + query_count)

        if query_count == tokens.stop - tokens.start:
            tiles.append(Tile(tokens, output_rows, queries=tokens))
        else:
            indexes = indexes_of(inside).to(device)
            tiles.append(Tile(tokens, output_rows, queries=indexes, queries_in_tile=indexes - tokens.start))
    return tiles


def indexes_of(ranges: Sequence[range]) -> Tensor:
    """Return the numbers of all these ranges in one tensor, which is empty if there are none."""
    return torch.cat([torch.arange(0), *(torch.arange(numbers.start, numbers.stop) for numbers in ranges)])
