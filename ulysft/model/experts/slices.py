"""Runs a layer's routed experts slice by slice, each slice for all of this rank's tokens.

The experts' matrix products have one *row* for each pair of a token and one of its experts. The rows are sorted by
expert, so those of a slice lie together. Each slice is gathered and expanded once in a pass, and then takes its rows in
*chunks* of a bounded size. Every rank gathers every slice, in the same order, even if none of its own tokens goes
there.
"""

import math
from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import repeat
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from ulysft.mixers.base import accum_dtype
from ulysft.model.experts.lora import stacked_adapters
from ulysft.model.experts.packed import PackedExperts, expert_slices
from ulysft.model.experts.products import grouped_linear
from ulysft.model.gradients import GradientSums
from ulysft.model.submodules import ExpertsCall, expert_matrix_names, has_transposed_matrices, is_dense_experts

# Tensors whose first dimension counts experts, by name. Those of the experts module have their parameters' names.
ByExpert = dict[str, Tensor]
_BUSY_EXPERT_DIVISOR = 8  # In the plan, one expert gets an eighth of all rows beyond its even share.


class _Chunk(NamedTuple):
    """Consecutive sorted rows, all of one slice."""

    rows: slice
    experts: slice  # The experts that these rows go to, counted from the slice's first.
    expert_ids: Tensor  # The expert of each row, counted from the layer's first.
    group_ends: Tensor  # Where the rows of each of `experts` end, counted from the chunk's first row.
    first_expert: int  # The first of `experts`, counted from the layer's first.


class SortedRows(NamedTuple):
    """The rows of a call in the order of their experts."""

    order: Tensor  # For each sorted row, its index among the [tokens, top k] choices.
    tokens: Tensor
    expert_ids: Tensor
    ends: Tensor  # Where the rows of each expert end.
    bounds: list[int]  # A zero and then `ends`, on the host.

    @classmethod
    def of(cls, chosen: Tensor, expert_count: int) -> Self:
        """Sort the routers' choices. A choice beyond the last expert stands for none, and is left out."""
        expert_ids, order = chosen.flatten().sort(stable=True)
        all_experts = torch.arange(expert_count, device=chosen.device)
        ends = torch.searchsorted(expert_ids, all_experts, right=True, out_int32=True)
        return cls(order, order // chosen.shape[1], expert_ids, ends, [0, *read_row_ends(ends, len(order))])

    def chunks(self, experts: range, max_rows: int) -> list[_Chunk]:
        """Cut the rows of a slice into the fewest chunks of equal size."""
        start, stop = self.bounds[experts.start], self.bounds[experts.stop]
        count = math.ceil((stop - start) / max_rows)
        chunks = []
        for index in range(count):
            rows = slice(start + (stop - start) * index // count, start + (stop - start) * (index + 1) // count)
            first = bisect_right(self.bounds, rows.start) - 1
            last = bisect_left(self.bounds, rows.stop) - 1
            group_ends = self.ends[first : last + 1].clamp(max=rows.stop) - rows.start
            in_slice = slice(first - experts.start, last + 1 - experts.start)
            chunks.append(_Chunk(rows, in_slice, self.expert_ids[rows], group_ends, first))
        return chunks


def read_row_ends(ends: Tensor, row_count: int) -> list[int]:
    """Bring the ends of the experts' rows to the host, which has to wait for the router."""
    if ends.is_meta:
        # The plan has no values. It lets the first expert be busy, so that its chunks are as large as real ones get.
        extra = row_count // _BUSY_EXPERT_DIVISOR
        return [extra + (row_count - extra) * (expert + 1) // len(ends) for expert in range(len(ends))]
    return ends.tolist()


class SlicedExperts:
    """Computes what a Transformers experts module does, with its LoRA adapters, forward and backward.

    `module` may have PEFT's wrappers around it. Its matrices are either packed, or parameters that are gathered.
    """

    def __init__(self, module: Any, experts_per_slice: int, max_rows: int) -> None:
        self.wrapped = module
        self.module = module.get_base_layer() if hasattr(module, "get_base_layer") else module
        self._packed: PackedExperts | None = getattr(self.module, "packed_experts", None)
        self._up_name, self._down_name = expert_matrix_names(self.module)
        self._experts_per_slice = self._packed.placement.experts_per_slice if self._packed else experts_per_slice
        self._max_rows = max_rows
        # Llama 4 multiplies an expert's input by the router's score. All other models multiply its output.
        self._scales_inputs = is_dense_experts(self.module)
        self._is_transposed = has_transposed_matrices(self.module)

    def sort(self, call: ExpertsCall) -> SortedRows:
        return SortedRows.of(call.chosen, len(getattr(self.module, self._down_name)))

    def forward(self, call: ExpertsCall, rows: SortedRows, kept: deque[Tensor] | None = None) -> Tensor:
        """Return the sum over each token's experts, in float32. `kept` gets what lets `backward` recompute less."""
        total = torch.zeros_like(call.x, dtype=accum_dtype(call.x.dtype))
        scores = call.scores.flatten()[rows.order, None]
        for _, chunks, weights in self._slices(rows, self._stack_weights()):
            for chunk in chunks:
                tokens = rows.tokens[chunk.rows]
                x = call.x.index_select(0, tokens)
                outputs, first_product = self._run_chunk(x, scores[chunk.rows], _at(weights, chunk.experts), chunk)
                _add_rows(total, tokens, outputs)
                if kept is not None:
                    kept.append(first_product)
                del x, outputs, first_product
            del weights  # Free the expanded slice before the next one is made.
        return total

    def backward(
        self, call: ExpertsCall, rows: SortedRows, grad: Tensor, sums: GradientSums, kept: deque[Tensor] | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return the float32 gradients of the call's x and scores. Those of the trained weights are added to `sums`."""
        with torch.enable_grad():
            stacked = self._stack_weights()
        stacked_grads = {name: torch.zeros_like(weight) for name, weight in stacked.items() if weight.requires_grad}
        dx = torch.zeros_like(call.x, dtype=accum_dtype(call.x.dtype))
        dscores = dx.new_zeros(call.scores.numel(), 1)
        scores = call.scores.flatten()[rows.order, None]

        for experts, chunks, weights in self._slices(rows, stacked):
            slice_grads = _at(stacked_grads, slice(experts.start, experts.stop))
            # An expert's rows may lie in many chunks, whose gradients are then summed in float32.
            slice_sums = {name: total.to(dx.dtype) if len(chunks) > 2 else total for name, total in slice_grads.items()}
            for chunk in chunks:
                tokens = rows.tokens[chunk.rows]
                dx_rows, dscores[rows.order[chunk.rows]] = self._chunk_backward(
                    call.x.index_select(0, tokens),
                    scores[chunk.rows],
                    _at(weights, chunk.experts),
                    chunk,
                    grad=grad.index_select(0, tokens),
                    weight_sums=_at(slice_sums, chunk.experts),
                    sums=sums,
                    first_product=None if kept is None else kept.popleft(),
                )
                _add_rows(dx, tokens, dx_rows)
                del dx_rows
            for name, total in slice_grads.items():
                total.copy_(slice_sums[name])
            del weights, slice_sums

        for name, total in stacked_grads.items():
            sums.add_whole(stacked[name], total)
        return dx, dscores.view(call.scores.shape)

    def _stack_weights(self) -> ByExpert:
        """Return all the layer's tensors that have a part for each expert, other than the packed matrices."""
        names = [self._up_name, self._down_name, f"{self._up_name}_bias", f"{self._down_name}_bias"]
        parameters = self.module._parameters
        own = {name: parameters[name] for name in names if parameters.get(name) is not None}
        return own | stacked_adapters(self.wrapped)

    def _slices(self, rows: SortedRows, stacked: ByExpert) -> Iterator[tuple[range, list[_Chunk], ByExpert]]:
        """Yield the experts, the chunks and the weights of each slice that has rows on this rank."""
        slices = expert_slices(len(rows.ends), self._experts_per_slice)
        gathered = self._packed.gather_slices() if self._packed else repeat(None, len(slices))
        for experts, packed_bytes in zip(slices, gathered, strict=True):
            if chunks := rows.chunks(experts, self._max_rows):
                weights = _at(stacked, slice(experts.start, experts.stop))
                if self._packed and packed_bytes is not None:
                    weights |= self._packed.expand(packed_bytes, len(experts))
                yield experts, chunks, weights
                del weights

    def _chunk_backward(
        self,
        x: Tensor,
        scores: Tensor,
        weights: ByExpert,
        chunk: _Chunk,
        *,
        grad: Tensor,
        weight_sums: ByExpert,
        sums: GradientSums,
        first_product: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        """Return the gradients of a chunk's rows and scores, and add those of its weights to `weight_sums`."""
        x, scores = x.requires_grad_(), scores.detach().requires_grad_()
        trained = [weights[name].requires_grad_() for name in weight_sums]
        with torch.enable_grad():
            outputs, _ = self._run_chunk(x, scores, weights, chunk, first_product, needs_outputs=False)
        # `sums` takes the gradients of any other parameters of the module, such as those of a norm.
        dx, dscores, *dweights = sums.backward([outputs], [grad.to(outputs.dtype)], [x, scores, *trained])
        for total, dweight in zip(weight_sums.values(), dweights, strict=True):
            total.add_(dweight)
        return dx, dscores.to(accum_dtype(x.dtype))

    def _run_chunk(
        self,
        x: Tensor,
        scores: Tensor,
        weights: ByExpert,
        chunk: _Chunk,
        first_product: Tensor | None = None,
        *,
        needs_outputs: bool = True,
    ) -> tuple[Tensor, Tensor]:
        """Return the rows' outputs times their scores, and the product with the first matrix, unless it is given.

        Without `needs_outputs` only the outputs' graph is of use, so the product with the last matrix is left out.
        """
        module, dtype = self.module, weights[self._down_name].dtype
        if self._scales_inputs:
            x = x * scores
        hidden, first_product = self._project(self._up_name, x.to(dtype), weights, chunk, first_product)
        hidden = self._activate(self._add_bias(self._up_name, hidden, weights, chunk))

        if getattr(module, "has_post_expert_norm", False):
            outputs = self._project(self._down_name, hidden, weights, chunk)[0]
            outputs = self._add_bias(self._down_name, outputs, weights, chunk)
            return module._apply_post_expert_norm(outputs, chunk.expert_ids) * scores, first_product
        # The last projection is linear, so the scores can scale its input. Their gradient then needs no output of it.
        if not self._scales_inputs:
            hidden = (hidden * scores).to(dtype)
        zeros = None if needs_outputs else hidden.new_zeros(()).expand(x.shape)
        outputs = self._project(self._down_name, hidden, weights, chunk, zeros)[0]
        return self._add_bias(self._down_name, outputs, weights, chunk, scores), first_product

    def _project(
        self, name: str, x: Tensor, weights: ByExpert, chunk: _Chunk, known_product: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return the rows' product with a matrix and its adapter, and that with the matrix alone."""
        matrix = weights[name].mT if self._is_transposed else weights[name]
        product = grouped_linear(x, matrix, chunk.group_ends, known_product)
        if f"{name}.lora_A" not in weights:
            return product, product
        low_rank = grouped_linear(x, weights[f"{name}.lora_A"], chunk.group_ends)
        return product + grouped_linear(low_rank, weights[f"{name}.lora_B"], chunk.group_ends), product

    def _add_bias(self, name: str, y: Tensor, weights: ByExpert, chunk: _Chunk, scores: Tensor | None = None) -> Tensor:
        if (biases := weights.get(f"{name}_bias")) is None:
            return y
        # Unlike indexing, an embedding sums the gradients of an expert's many rows in float32 on a GPU.
        bias = nn.functional.embedding(chunk.expert_ids - chunk.first_expert, biases)
        return y + (bias if scores is None else bias * scores)

    def _activate(self, hidden: Tensor) -> Tensor:
        if self._scales_inputs:
            gate, up = hidden.chunk(2, dim=1)
            return up * self.module.act_fn(gate)
        return self.module._apply_gate(hidden) if self.module.has_gate else self.module.act_fn(hidden)


def _add_rows(total: Tensor, tokens: Tensor, rows: Tensor) -> None:
    """Add each row to its token's total. A token may have several, which are always added in the same order."""
    if total.is_cpu:
        total.index_add_(0, tokens, rows.to(total.dtype))
    else:  # On a GPU, `index_add_` adds them atomically in any order, and a recomputed layer could then differ.
        total.index_put_((tokens,), rows.to(total.dtype), accumulate=True)


def _at(tensors: ByExpert, experts: slice) -> ByExpert:
    """Return views of these experts' parts, outside any autograd graph."""
    return {name: tensor.detach()[experts] for name, tensor in tensors.items()}


def run_without_gradients(experts: SlicedExperts, *args: Any, **kwargs: Any) -> Tensor:
    """Takes the place of a packed module's `forward` in a model that generates."""
    call = ExpertsCall.of(args, kwargs)
    return experts.forward(call, experts.sort(call)).to(call.x.dtype)


def empty_call(like: Tensor, tokens: int, width: int, top_k: int) -> ExpertsCall:
    """Return the room for a call on so many tokens, on the device and in the dtype of `like`."""
    chosen = like.new_empty(tokens, top_k, dtype=torch.int64)
    return ExpertsCall(
        like.new_empty(tokens, width), chosen, like.new_empty(tokens, top_k, dtype=accum_dtype(like.dtype))
    )


def store_call(buffers: ExpertsCall, rows: slice, call: Sequence[Tensor]) -> None:
    """Write one tile's call into these rows of the call for all tokens."""
    for buffer, values in zip(buffers, call, strict=True):
        buffer[rows] = values.detach()
