"""DeepSeek-V4's compressed attention, which no other model has.

Each query attends to a short sliding window of tokens, and to compressed entries of which each stands for a group of
earlier tokens. Depending on the layer, it sees the entries that an indexer selects, or all of them, or none. This is
indexed attention on a table that holds all tokens and then all entries, with a gradient through the compression.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from ulysft.batch import Segment
from ulysft.mixers.all_to_all import ExchangeBuffer
from ulysft.mixers.base import Buffers, MixerCall, mixer_call_handler
from ulysft.mixers.modeling_files import globals_of, rebound_globals
from ulysft.mixers.paths import NO_TOKEN, Groups, as_slice, chunks_of
from ulysft.mixers.sparse.attention import SparsePlan, SparseShape
from ulysft.mixers.sparse.indexers import Selection, select
from ulysft.mixers.sparse.kernels.base import NO_KEY, SparseKernel
from ulysft.mixers.sparse.mixer import AttentionFunctions, SparseMixer
from ulysft.mixers.sparse.selection import SelectionShape

_TOKENS_COMPRESSED_AT_ONCE = 2**15


@dataclass(frozen=True)
class CompressedShape(SparseShape):
    """The sizes of one of DeepSeek-V4's layers. Without an indexer, its `list_length` is zero."""

    window: int
    state_dim: int  # The elements that each token gives to the compression, or zero if the layer has none.
    pooled_tokens: int  # The tokens that an entry is made from: those of its group, and maybe of the group before.

    @property
    def keys_per_query(self) -> int:
        """The window plus the selected entries. For a layer that sees all entries, see `most_keys`."""
        return self.window + self.list_length

    def most_keys(self, tokens: int) -> int:
        return self.window + tokens // self.group_size if self.sees_all_entries else self.keys_per_query

    @property
    def gathered_dim(self) -> int:
        return self.key_dim + self.state_dim

    @property
    def sees_all_entries(self) -> bool:
        return self.state_dim > 0 and self.list_length == 0


class CompressedPlan(SparsePlan):
    """The `MixerPlan` of DeepSeek-V4's attention.

    Its second input has each token's key, which is its value too, and then its state for the compression.
    Its weights are the sinks and, if it compresses, the compressor's `position_bias` and the weight of its norm.
    """

    shape: CompressedShape

    def __init__(self, shape: CompressedShape, kernel: SparseKernel, segments: Sequence[Segment], *args: Any) -> None:
        super().__init__(shape, kernel, segments, *args)
        self._groups = Groups(segments if shape.state_dim else [], shape.group_size, self.local_queries.device)
        self._first_rows = [0, *accumulate(map(len, self.local_ranges))]

    def forward(
        self, inputs: list[Buffers], weights: Sequence[Tensor], scale: float, compressor: Any = None
    ) -> tuple[Buffers, list[Tensor]]:
        q, local_kv, selection = (buffers.pop().unwrap() for buffers in inputs)
        table = self._tokens_and_entries(self.sp_group.gather(local_kv), compressor, weights)
        return self.attend(q, table, selection, weights, scale)

    def backward(
        self,
        douts: Buffers,
        inputs: list[Buffers],
        outs: Buffers,
        saved: list[Tensor],
        weights: Sequence[Tensor],
        scale: float,
        before_last_round: Callable[[], None],
        compressor: Any = None,
    ) -> tuple[list[Buffers], list[Tensor]]:
        q, local_kv, selection = (buffers.pop().unwrap() for buffers in inputs)
        gathered = self.sp_group.gather(local_kv)
        table = self._tokens_and_entries(gathered, compressor, weights)
        dtable, dweights = self.attend_backward(douts, q, table, selection, outs, saved, weights, scale)
        del table
        before_last_round()

        key_dim = self.shape.key_dim
        dgathered = nn.functional.pad(dtable[: len(gathered)], (0, self.shape.state_dim))
        dentries = dtable[len(gathered) :, 0].to(gathered.dtype)
        for entries, members, positions in self._slices_of_groups():
            leaves = [tensor.detach().requires_grad_() for tensor in (gathered[members, 0, key_dim:], *weights[1:])]
            with torch.enable_grad():
                compressed = _compress(compressor, leaves[0], positions, *leaves[1:])
            dstates, *dcompressor = torch.autograd.grad(compressed, leaves, dentries[entries])
            dgathered[:, 0, key_dim:].index_add_(0, members.flatten(), dstates.flatten(0, 1).to(dgathered.dtype))
            for total, grad in zip(dweights[1:], dcompressor, strict=True):
                total += grad
        return [[ExchangeBuffer.of(q)], [ExchangeBuffer.of(self.sp_group.sum_and_split(dgathered))]], dweights

    def keys_of_chunk(self, rows: slice, selection: Tensor) -> Tensor:
        first_token = self.sp_group.rank * self.tokens_per_rank
        first_entry = self.sp_group.size * self.tokens_per_rank  # This is the row of the table at which they begin.
        queries = self.local_queries[rows] + first_token
        window = self.paths.last_tokens(queries, self.shape.window)
        ends = self._groups.ends
        if self.shape.sees_all_entries:
            candidates = self._groups.candidates(self._token_of_query(rows.start), self._token_of_query(rows.stop - 1))
            ends = ends[as_slice(candidates)]
            entries = torch.arange(candidates.start, candidates.stop, dtype=torch.int32, device=ends.device)
            is_visible = (ends <= queries[:, None]) & (queries[:, None] < self.paths.subtree_stops[ends])
        else:
            selected_ends = selection[self.local_queries[rows], 0]
            entries = torch.searchsorted(ends, selected_ends, out_int32=True)
            is_visible = selected_ends != NO_TOKEN
        return torch.cat([window, torch.where(is_visible, entries + first_entry, NO_KEY)], dim=1)[:, None]

    def _token_of_query(self, row: int) -> int:
        """Return the index in the micro-batch of one of this rank's queries, without reading it from the device."""
        index = bisect_right(self._first_rows, row) - 1
        return self.sp_group.rank * self.tokens_per_rank + self.local_ranges[index][row - self._first_rows[index]]

    def _tokens_and_entries(self, gathered: Tensor, compressor: Any, weights: Sequence[Tensor]) -> Tensor:
        """Return the table of keys, as [all tokens + entries, 1, dim]."""
        keys, states = gathered[:, 0].split([self.shape.key_dim, self.shape.state_dim], dim=-1)
        table = nn.functional.pad(keys, (0, 0, 0, len(self._groups.ends)))
        for entries, members, positions in self._slices_of_groups():
            table[len(keys) :][entries] = _compress(compressor, states[members], positions, *weights[1:])
        return table[:, None]

    def _slices_of_groups(self) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """Yield some of the entries at a time, with the tokens that each is made from and its last token's position."""
        ends = self._groups.ends
        slice_length = max(1, _TOKENS_COMPRESSED_AT_ONCE // self.shape.pooled_tokens)
        for entries in chunks_of(len(ends), slice_length, ends.device):
            # An example's first group has none before it. `_compress` ignores those tokens, so any will do.
            members = self.paths.last_tokens(ends[entries], self.shape.pooled_tokens).flip(-1).clamp(min=0)
            yield entries, members, self.paths.positions[ends[entries]]


class CompressedMixer(SparseMixer):
    """The attention of all three kinds of layer in DeepSeek-V4."""

    shape_class = CompressedShape
    layer_types = ("compressed_sparse_attention", "heavily_compressed_attention")
    plan_class = CompressedPlan
    shape: CompressedShape

    @classmethod
    def intercept(cls, decoder: nn.Module) -> list[tuple[nn.Module, Callable[..., Any]]]:
        replacements: list[tuple[nn.Module, Callable[..., Any]]] = []
        module: Any
        for module in decoder.modules():
            if all(hasattr(module, name) for name in ("compressor", "sinks", "kv_proj", "sliding_window")):
                replacements.append((module, partial(_intercepted_forward, module)))
                if module.compressor is not None:
                    replacements.append((module.compressor, partial(_intercepted_compressor, module.compressor)))
        return replacements

    def selected_pairs(self, tokens: int, attended_pairs: int) -> int:
        shape = self.shape
        entry_pairs = attended_pairs // shape.group_size
        if not shape.sees_all_entries:
            entry_pairs = min(entry_pairs, tokens * shape.list_length)
        return entry_pairs + min(attended_pairs, tokens * shape.window)


def _compress(
    module: Any, states: Tensor, last_positions: Tensor, position_bias: Tensor, norm_weight: Tensor
) -> Tensor:
    """Turn the states of each group's tokens, [groups, tokens, state dim], into one entry for each group.

    `module` is a compressor or an indexer. A state is some values and then their gates. An entry is the mean of the
    values, weighted by a softmax of the gates over the tokens, which is then normalized and given its rotary position.
    """
    group_size = len(position_bias)
    first_positions = last_positions - group_size + 1
    values, gates = states.unflatten(1, (-1, group_size)).chunk(2, dim=-1)
    gates = gates + position_bias
    if values.shape[1] == 2:
        # Groups overlap. A token gives the first half of its channels to the next entry, and the rest to its own.
        half = values.shape[-1] // 2
        earlier_gates = gates[:, 0, :, :half].masked_fill(first_positions[:, None, None] == 0, -torch.inf)
        values = torch.stack([values[:, 0, :, :half], values[:, 1, :, half:]], dim=1)
        gates = torch.stack([earlier_gates, gates[:, 1, :, half:]], dim=1)
    entries = (values.flatten(1, 2) * gates.flatten(1, 2).float().softmax(dim=1)).sum(dim=1)
    entries = (
        entries * (entries.square().mean(-1, keepdim=True) + module.kv_norm.variance_epsilon).rsqrt() * norm_weight
    )
    return _rotate(module, entries.to(states.dtype)[None, :, None], first_positions[None])[0, :, 0]


def _rotate(module: Any, values: Tensor, position_ids: Tensor) -> Tensor:
    """Apply the rotary positions of compressed attention to [1, tokens, heads, dim]."""
    cos, sin = module.rotary_emb(values, position_ids=position_ids, layer_type="compress")
    return globals_of(module)["apply_rotary_pos_emb"](values, cos, sin, unsqueeze_dim=2)


@dataclass
class _CompressorResults:
    """Carries what a compressor has computed on a tile to the attention function. Both get the module's kwargs."""

    states: Tensor  # [1, tokens, state dim]
    selected_ends: Tensor  # int32 [tokens, 1, list length]


def _intercepted_forward(module: Any, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Run an attention module's own `forward`, with masks for no keys at all, and with our attention function."""
    tokens = hidden_states.shape[1]
    kwargs["attention_mask"] = {"sliding_attention": hidden_states.new_empty(1, 1, tokens, 0), "compression": None}
    kwargs["results"] = _CompressorResults(
        hidden_states.new_empty(1, tokens, 0), hidden_states.new_empty(tokens, 1, 0, dtype=torch.int32)
    )
    with rebound_globals(module, ALL_ATTENTION_FUNCTIONS=AttentionFunctions(_attention)):
        return type(module).forward(module, hidden_states, *args, **kwargs)


def _intercepted_compressor(
    compressor: Any,
    x: Tensor,
    q_residual: Tensor,
    position_ids: Tensor,
    *_: Any,
    results: _CompressorResults,
    **__: Any,
) -> tuple[Tensor, Tensor]:
    """Fill in `results`, and return no entries and an empty mask, since the entries are made inside the mixer."""
    results.states = _states(compressor, x)
    if compressor.indexer is not None:
        results.selected_ends = _select_entries(compressor.indexer, x, q_residual, position_ids).groups
    return x.new_empty(1, 1, 0, compressor.head_dim), x.new_empty(1, x.shape[1], 0, dtype=torch.bool)


def _states(module: Any, x: Tensor) -> Tensor:
    return torch.cat([module.kv_proj(x), module.gate_proj(x)], dim=-1)


@torch.no_grad()
def _select_entries(indexer: Any, x: Tensor, q_residual: Tensor, position_ids: Tensor) -> Selection:
    """Select as the other models' indexers do. This one compresses its own keys in the same way as the layer."""
    states = _states(indexer, x)
    queries = _rotate(indexer, indexer.q_b_proj(q_residual).unflatten(-1, (indexer.num_heads, -1)), position_ids)
    head_weights = indexer.scorer.weights_proj(x)  # The scorer's constant factors do not change the order.
    shape = SelectionShape(
        heads=1,
        query_heads=indexer.num_heads,
        key_dim=indexer.head_dim,
        state_dim=states.shape[-1],
        group_size=indexer.compress_rate,
        pooled_tokens=2 * indexer.compress_rate,
        top_groups=indexer.index_topk,
        scoring="relu",
        own_group="never",
    )
    pool = partial(_compress, indexer, position_bias=indexer.position_bias, norm_weight=indexer.kv_norm.weight)
    return select(indexer, shape, queries, states, head_weights, pool)


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, *, results: _CompressorResults, **options: Any
) -> tuple[Tensor, None]:
    """The attention function that Transformers calls. The keys, of a single head, are the values too."""
    _, heads, _, dim = query.shape
    compressor = module.compressor
    weights = [options.pop("s_aux")]
    group_size = pooled_tokens = 1
    if compressor is not None:
        weights += [compressor.position_bias, compressor.kv_norm.weight]
        group_size = compressor.compress_rate
        pooled_tokens = group_size * (1 + compressor.overlap_groups)
    options["shape"] = CompressedShape(
        heads=heads,
        query_dim=dim,
        output_dim=dim,
        kv_heads=1,
        key_dim=dim,
        value_dim=dim,
        values_in_keys=True,
        is_latent=False,
        has_sinks=True,
        lists=1,
        list_length=results.selected_ends.shape[2],
        group_size=group_size,
        window=options.pop("sliding_window"),
        state_dim=results.states.shape[2],
        pooled_tokens=pooled_tokens,
    )
    keys_and_states = torch.cat([key[0, 0], results.states[0]], dim=-1)[:, None]
    inputs = [query[0].transpose(0, 1), keys_and_states, results.selected_ends]
    scale = options.pop("scaling")
    call = MixerCall(CompressedMixer, module, inputs, weights, scale, options, {"compressor": compressor})
    return mixer_call_handler.get()(call)[None], None
