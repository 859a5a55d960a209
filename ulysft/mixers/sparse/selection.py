"""Selects the keys of each query: it scores all groups of keys on the query's path, and keeps the best.

A group is some consecutive tokens of a path, and often just one. The result names each selected group by its last
token. A query may also name itself, which stands for the tokens of its own group so far.

Scoring is the only work of indexed attention that grows with the square of the length. The queries are therefore dealt
out so that all ranks have the same work, and are scored in chunks of a bounded size. Every rank gets all keys.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from ulysft.batch import Segment
from ulysft.mixers.all_to_all import ExchangeBuffer, SequenceParallelGroup
from ulysft.mixers.attention.blocks import QuerySpan, all_token_spans, split_range
from ulysft.mixers.attention.stripes import divide_queries, plan_stripe_exchange
from ulysft.mixers.base import Buffers, MixerShape
from ulysft.mixers.paths import NO_TOKEN, Groups, Paths, as_slice, chunks_of, tokens_of_ranges
from ulysft.mixers.sparse.kernels.base import ScoreKernel, ScoreSizes

# Turns the states of some groups' tokens, [groups, tokens, state dim], into the groups' keys, [groups, key dim]. It is
# also given the position of each group's last token.
Pool = Callable[[Tensor, Tensor], Tensor]


class _ChunkLimits(NamedTuple):
    scores: int
    min_queries: int  # With fewer queries, reading the keys would take longer than scoring them.
    max_queries: int  # With more, many scores of short examples would be computed only to be masked.


_GPU_CHUNKS = _ChunkLimits(scores=2**27, min_queries=64, max_queries=4096)
_CPU_CHUNKS = _ChunkLimits(scores=2**19, min_queries=32, max_queries=256)
_GROUPS_POOLED_AT_ONCE = 8192
# Scores that have passed a ReLU are often exactly zero. Each group's score is lowered by this much for each group
# before it, which changes only those zeros. The earlier group then wins a tie, whatever the chunks and the number of
# ranks.
_TIE_BREAK = 1e-30


@dataclass(frozen=True)
class SelectionShape(MixerShape):
    """The sizes of an indexer. `heads` counts the lists that it makes for each query."""

    query_heads: int
    key_dim: int
    state_dim: int  # The elements that each token contributes to its group's key.
    group_size: int
    pooled_tokens: int  # The tokens, up to a group's last, that its key is made from.
    top_groups: int  # The number of groups that are selected by their scores.
    # With "relu", a group has one key, and its score is a weighted sum over the query heads. With "max", a group scores
    # as its best token does, and each query head makes a list of its own.
    scoring: Literal["relu", "max"]
    # When a query gets its own group without a score. With "if incomplete", a complete group is selected only by its
    # score.
    own_group: Literal["never", "if incomplete", "always"]

    @property
    def list_length(self) -> int:
        return self.top_groups if self.own_group == "never" else self.top_groups + 1

    @property
    def head_dim(self) -> int:
        return self.key_dim

    @property
    def output_size(self) -> int:
        return self.heads * self.list_length

    @property
    def kernel_sizes(self) -> ScoreSizes:
        return ScoreSizes(self.query_heads, self.key_dim, self.group_size if self.scoring == "max" else None)


class _Chunk(NamedTuple):
    """Queries that are scored together."""

    rows: range  # Among the queries that this rank scores.
    candidates: range  # The groups that any of them may see, as indexes into `Groups.ends`.
    unmasked: int  # The number of leading candidates that every query of the chunk sees.

    @property
    def scores(self) -> int:
        return len(self.rows) * len(self.candidates)


class SelectionPlan:
    """The `MixerPlan` of an indexer. It has no backward pass.

    Its inputs are the indexer's queries, each token's state, and the float32 weight of each query head.
    """

    def __init__(
        self,
        shape: SelectionShape,
        kernel: ScoreKernel,
        segments: Sequence[Segment],
        tokens_per_rank: int,
        sp_group: SequenceParallelGroup,
        device: torch.device,
        gpu: bool,
    ) -> None:
        self._shape = shape
        self._kernel = kernel
        self._tokens_per_rank = tokens_per_rank
        self._sp_group = sp_group
        self._paths = Paths(segments, tokens_per_rank * sp_group.size, device)
        self._groups = Groups(segments, shape.group_size, device)

        shares = divide_queries(segments, all_token_spans(segments), None, sp_group.size)
        self._stripes, spans = plan_stripe_exchange(shares, sp_group, [tokens_per_rank] * sp_group.size, device)
        self._query_tokens = tokens_of_ranges([span.tokens for span in spans], device)
        self._chunks = self._plan_chunks(segments, spans, _GPU_CHUNKS if gpu else _CPU_CHUNKS)
        if device.type == "meta":  # The largest chunk shows the peak of the memory.
            self._chunks = sorted(self._chunks, key=lambda chunk: chunk.scores)[-1:]

    def input_buffers(self, like: Tensor) -> list[Buffers]:
        shape, tokens = self._shape, self._tokens_per_rank
        queries = like.new_empty(tokens, shape.query_heads, shape.key_dim)
        states = like.new_empty(tokens, 1, shape.state_dim)
        head_weights = like.new_empty(tokens, shape.query_heads, 1, dtype=torch.float32)
        return [[ExchangeBuffer.of(tensor)] for tensor in (queries, states, head_weights)]

    def forward(
        self, inputs: list[Buffers], weights: Sequence[Tensor], scale: float, pool: Pool | None = None
    ) -> tuple[Buffers, list[Tensor]]:
        """Return the selection for this rank's tokens, as int32 [tokens, lists, list length]."""
        shape, sp_group = self._shape, self._sp_group
        query_buffers, state_buffers, weight_buffers = inputs
        waits = [self._stripes.to_heads(sp_group, buffers.pop()) for buffers in (query_buffers, weight_buffers)]
        keys = self._keys_of_groups(sp_group.gather(state_buffers.pop().unwrap()[:, 0]), pool)
        queries, head_weights = (wait() for wait in waits)

        selection = queries.new_full((len(queries), shape.heads, shape.list_length), NO_TOKEN, dtype=torch.int32)
        for chunk in self._chunks:
            rows = as_slice(chunk.rows)
            best = self._best_groups(chunk, queries[rows], head_weights[rows, :, 0], keys)
            selection[rows, :, : best.shape[-1]] = best
        if shape.own_group != "never":
            selection[: len(self._query_tokens), :, -1] = self._own_groups()[:, None]
        return [self._stripes.to_tokens(sp_group, selection, [range(shape.heads)])()], []

    def _keys_of_groups(self, states: Tensor, pool: Pool | None) -> Tensor:
        """Return the groups' keys as [groups, key dim], or with "max" scoring as [groups, group size, key dim]."""
        shape, ends = self._shape, self._groups.ends
        if shape.scoring == "max":
            return states[self._paths.last_tokens(ends, shape.group_size)]
        if pool is None:  # Each token is a group, and its state is its key.
            return states
        keys = states.new_empty(len(ends), shape.key_dim)
        for groups in chunks_of(len(ends), _GROUPS_POOLED_AT_ONCE, ends.device):
            members = self._paths.last_tokens(ends[groups], shape.pooled_tokens).flip(-1)
            keys[groups] = pool(states[members], self._paths.positions[ends[groups]])
        return keys

    def _best_groups(self, chunk: _Chunk, queries: Tensor, head_weights: Tensor, keys: Tensor) -> Tensor:
        """Return the last tokens of the best groups that each query sees, or `NO_TOKEN` where it sees too few."""
        candidates = as_slice(chunk.candidates)
        if self._shape.scoring == "max":
            scores = self._kernel.block_scores(queries, keys[candidates])
        else:
            scores = self._kernel.relu_scores(queries, head_weights, keys[candidates])[:, None]
            scores.sub_(torch.arange(scores.shape[-1], device=scores.device), alpha=_TIE_BREAK)

        ends = self._groups.ends[candidates]
        masked_ends = ends[chunk.unmasked :]
        query_tokens = self._query_tokens[as_slice(chunk.rows), None, None]
        first_viewers = masked_ends + 1 if self._shape.own_group == "always" else masked_ends
        is_hidden = (query_tokens < first_viewers) | (query_tokens >= self._paths.subtree_stops[masked_ends])
        scores[..., chunk.unmasked :].masked_fill_(is_hidden, -torch.inf)

        best_scores, best = scores.topk(min(self._shape.top_groups, len(ends)), sorted=False)
        return ends[best].masked_fill_(best_scores == -torch.inf, NO_TOKEN)

    def _own_groups(self) -> Tensor:
        """Return each query's own token, or `NO_TOKEN` if it completes its group, which then needs a score."""
        if self._shape.own_group == "always":
            return self._query_tokens
        completes_group = (self._paths.positions[self._query_tokens] + 1) % self._shape.group_size == 0
        return self._query_tokens.masked_fill(completes_group, NO_TOKEN)

    def _plan_chunks(
        self, segments: Sequence[Segment], spans: Sequence[QuerySpan], limits: _ChunkLimits
    ) -> list[_Chunk]:
        """Cut long spans into chunks, and join short ones, so that each chunk stays within the limits."""
        max_scores = limits.scores // self._shape.heads
        chunks: list[_Chunk] = []
        for span in spans:
            most_candidates = len(self._groups.candidates(span.tokens[0], span.tokens[-1]))
            length = min(limits.max_queries, max(limits.min_queries, max_scores // max(1, most_candidates)))
            for rows, tokens in zip(split_range(span.rows, length), split_range(span.tokens, length), strict=True):
                candidates = self._groups.candidates(tokens[0], tokens[-1])
                if chunks:
                    previous = chunks[-1]
                    joined_candidates = range(previous.candidates.start, candidates.stop)
                    joined = _Chunk(range(previous.rows.start, rows.stop), joined_candidates, unmasked=0)
                    if len(joined.rows) <= limits.max_queries and joined.scores <= max_scores:
                        chunks[-1] = joined
                        continue
                # In a branch, the groups of its earlier siblings are candidates too, and have to be masked.
                is_root = segments[span.segment].trunk is None
                unmasked = self._groups.count_before(tokens.start) - candidates.start if is_root else 0
                chunks.append(_Chunk(rows, candidates, unmasked))
        return [chunk for chunk in chunks if chunk.candidates]
