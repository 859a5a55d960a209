"""Softmax attention as a kind of mixer: how it is found in a Transformers layer, planned, and counted."""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ulysft.batch import Segment
from ulysft.errors import UnsupportedModelError
from ulysft.mixers.attention.blocks import QuerySpan, all_token_spans, target_spans
from ulysft.mixers.attention.buckets import SHORTEST_BUCKET, splits_window
from ulysft.mixers.attention.call_planning import plan_calls
from ulysft.mixers.attention.calls import Kernel, KernelCall, PaddedKernel
from ulysft.mixers.attention.chunks import cut_into_chunks
from ulysft.mixers.attention.kernel_choice import (
    KernelShapes,
    choose_fastest_kernel,
    report_on_verdicts,
    survey_kernels,
)
from ulysft.mixers.attention.meta_kernels import MetaKernel
from ulysft.mixers.attention.stripes import divide_queries, plan_stripe_exchange
from ulysft.mixers.attention.temperature import read_tuning, turn_off_own_tuning
from ulysft.mixers.attention.torch_kernels import CpuKernel
from ulysft.mixers.attention.ulysses import AttentionPlan, AttentionShape
from ulysft.mixers.base import (
    KernelReport,
    LayerContext,
    Mixer,
    MixerCall,
    Rounds,
    accum_dtype,
    mixer_call_handler,
    ranges_on_rank,
)
from ulysft.mixers.head_groups import assign_head_groups
from ulysft.units import format_count

# The name under which our attention function is registered with Transformers.
_ATTN_IMPLEMENTATION = "ulysft"


class AttentionMixer(Mixer[AttentionShape]):
    """Causal softmax attention, in any module that calls Transformers' `AttentionInterface`."""

    shape_class = AttentionShape
    layer_types = ("full_attention", "sliding_attention", "chunked_attention")
    can_skip_queries = True

    @classmethod
    def intercept(cls, decoder: nn.Module) -> list[tuple[nn.Module, Callable[..., Any]]]:
        from transformers import AttentionInterface

        # Transformers makes no masks for an attention function that has no mask function.
        AttentionInterface.register(_ATTN_IMPLEMENTATION, _intercepted_attention)
        for module in decoder.modules():
            config: Any = vars(module).get("config")
            if hasattr(config, "_attn_implementation"):
                config._attn_implementation = _ATTN_IMPLEMENTATION
            turn_off_own_tuning(module)
        return []

    @classmethod
    def read_shape(cls, call: MixerCall, layer: LayerContext) -> AttentionShape:
        options = {name: value for name, value in call.options.items() if value is not None}
        if not options.pop("is_causal", getattr(call.module, "is_causal", True)):
            raise UnsupportedModelError("its attention is not causal")
        if "attention_mask" in options:
            raise UnsupportedModelError("its attention uses a custom mask or bias")
        if dropout := options.pop("dropout", 0):
            raise _dropout_refusal(call.module.config, dropout)
        softcap = options.pop("softcap", None)

        # Some layers leave their window to the mask, and do not pass it to the attention function.
        window_in_config = layer.config.sliding_window if layer.layer_type == "sliding_attention" else None
        window = options.pop("sliding_window", window_in_config)
        for name, value in options.items():
            # A layer passes the decoder's keyword arguments on to attention, whether or not they concern it.
            if name not in layer.kwargs and value is not False:
                raise UnsupportedModelError(f"its attention takes the unsupported argument `{name}`")

        q, k, v = call.inputs
        heads, kv_heads = q.shape[1], k.shape[1]
        if v.shape[1] != kv_heads or any(sinks.shape != (heads,) for sinks in call.weights):
            raise UnsupportedModelError(
                "its attention has different numbers of key and value heads, or does not have one sink for each head"
            )
        return AttentionShape(
            heads,
            kv_heads,
            key_dim=q.shape[2],
            value_dim=v.shape[2],
            window=window or None,
            chunk=layer.config.attention_chunk_size if layer.layer_type == "chunked_attention" else None,
            softcap=softcap or None,
            temperature=read_tuning(call.module, layer.config),
        )

    @classmethod
    def adjust_random_weight(cls, name: str, weight: Tensor) -> None:
        # Gemma 4 does not scale its scores, which would then be so large that rounding matters.
        if name.endswith("q_norm.weight"):
            weight.mul_(0.1)

    def choose_kernel(self, dtype: torch.dtype, segments: Sequence[Segment], setting: str) -> Kernel:
        return choose_fastest_kernel(survey_kernels(self.device, dtype, self.call_shapes(segments), setting))

    def call_shapes(self, segments: Sequence[Segment]) -> KernelShapes:
        """Return what these layers ask of their kernel in the head group with the most heads."""
        all_groups = [group for groups in self.rounds for group in groups]
        largest = max(all_groups, key=lambda group: len(group.q))
        return _kernel_shapes(self.shape, len(largest.q), len(largest.kv), segments)

    @classmethod
    def cpu_kernel(cls) -> Kernel:
        return CpuKernel()

    @classmethod
    def meta_kernel(cls, gpu: bool) -> Kernel:
        return MetaKernel(gpu)

    @classmethod
    def report_on_kernels(
        cls, shape: AttentionShape, device: torch.device, dtype: torch.dtype, segments: Sequence[Segment], setting: str
    ) -> Iterator[KernelReport]:
        precision = "bf16" if dtype == torch.bfloat16 else "fp32"
        case = (
            f"{precision}, {format_count(shape.heads, 'query head')}, "
            f"{format_count(shape.kv_heads, 'key/value head')}, head size {shape.head_dim}"
        )
        if shape.window:
            case += f", sliding window of {shape.window:,} tokens"
        if shape.chunk:
            case += f", chunks of {shape.chunk:,} tokens"
        if shape.softcap:
            case += ", soft-capped scores"
        one_kv_head = _kernel_shapes(shape, shape.heads // shape.kv_heads, 1, segments)
        return report_on_verdicts(survey_kernels(device, dtype, one_kv_head, setting), case)

    def rope_shapes(self) -> list[tuple[int, int]]:
        shape = self.shape
        if shape.key_dim % 2:  # RoPE rotates one half of a head against the other.
            return []
        return [(shape.heads, shape.key_dim), (shape.kv_heads, shape.key_dim)]

    def assign_heads(self) -> Rounds:
        shape, settings = self.shape, self.settings
        return assign_head_groups(
            shape.heads, shape.kv_heads, self.sp_group.size, settings.head_groups, settings.split_heads
        )

    def queries_for_targets(self, segments: Sequence[Segment], targets: Sequence[int]) -> list[range]:
        return [span.tokens for span in target_spans(cut_into_chunks(segments, self.shape.chunk), targets)]

    def plan_micro_batch(
        self, segments: Sequence[Segment], tokens_per_rank: int, query_ranges: Sequence[range] | None = None
    ) -> AttentionPlan:
        ranks = range(self.sp_group.size)
        chunks = cut_into_chunks(segments, self.shape.chunk)
        if query_ranges is None:
            spans = all_token_spans(chunks)
            queries_by_rank = [tokens_per_rank] * len(ranks)
        else:
            spans = _query_spans(chunks, query_ranges)
            queries_by_rank = [sum(map(len, ranges_on_rank(query_ranges, rank, tokens_per_rank))) for rank in ranks]
        return self._plan_for_spans(segments, chunks, spans, queries_by_rank, tokens_per_rank)

    def _plan_for_spans(
        self,
        segments: Sequence[Segment],
        chunks: Sequence[Segment],
        spans: Sequence[QuerySpan],
        queries_by_rank: list[int],
        tokens_per_rank: int,
    ) -> AttentionPlan:
        """Plan the kernel calls that compute attention for the queries in `spans`.

        `chunks` are the segments after `cut_into_chunks`, and the spans refer to those.
        """
        shape = self.shape
        kernel = self.kernel.for_capped_scores() if shape.softcap else self.kernel
        if not shape.key_dim == shape.value_dim == shape.head_dim:
            kernel = PaddedKernel(kernel, shape.head_dim)
        heads = self.max_heads_per_call
        longest_block = max(1, self.settings.call_elements // (heads * shape.head_dim))

        def calls_for(query_spans: Sequence[QuerySpan]) -> list[KernelCall]:
            return plan_calls(
                kernel,
                chunks,
                query_spans,
                shape.window,
                heads=heads,
                longest=longest_block,
                device=self.device,
                softcap=shape.softcap,
            )

        def scales_for(query_spans: Sequence[QuerySpan], rows: int) -> Tensor | None:
            tuning = shape.temperature
            return tuning.query_scales(segments, query_spans, rows, self.device) if tuning else None

        # The rounds in which a rank has heads to itself come first, and those in which a team shares them last.
        has_unshared_heads = self.rounds[0][0].team_size == 1
        team_size = self.rounds[-1][0].team_size
        stripes = None
        striped_spans: Sequence[QuerySpan] = []
        if team_size > 1:
            spans_by_member = divide_queries(chunks, spans, shape.window, team_size)
            stripes, striped_spans = plan_stripe_exchange(spans_by_member, self.sp_group, queries_by_rank, self.device)
        return AttentionPlan(
            shape=shape,
            kernel=kernel,
            sp_group=self.sp_group,
            rounds=self.rounds,
            queries_by_rank=queries_by_rank,
            keys_by_rank=[tokens_per_rank] * self.sp_group.size,
            calls=calls_for(spans) if has_unshared_heads else [],
            stripes=stripes,
            striped_calls=calls_for(striped_spans),
            query_scales=scales_for(spans, sum(queries_by_rank)) if has_unshared_heads else None,
            striped_query_scales=scales_for(striped_spans, sum(stripes.received)) if stripes else None,
        )

    def saved_bytes(self, tokens_per_rank: int, dtype: torch.dtype) -> int:
        output = tokens_per_rank * self.shape.output_size * dtype.itemsize
        local_heads = sum(len(groups[self.sp_group.rank].q) for groups in self.rounds)
        log_sum_exp = tokens_per_rank * self.sp_group.size * local_heads * accum_dtype(dtype).itemsize
        return output + log_sum_exp

    def flops(self, tokens: int, attended_pairs: int) -> int:
        shape = self.shape
        if shape.window:
            attended_pairs = min(attended_pairs, tokens * shape.window)
        if shape.chunk:  # On average, a token of a long example sees half of its chunk.
            attended_pairs = min(attended_pairs, tokens * (shape.chunk + 1) // 2)
        forward = 2 * attended_pairs * shape.heads * (shape.key_dim + shape.value_dim)
        return 3 * forward

    def exchanged_elements(self) -> float:
        # A query head comes in and its output goes back. A key/value head comes in only with its first group.
        groups_by_rank = zip(*self.rounds, strict=True)
        kv_heads = max(sum(len(group.kv) for group in groups if group.opens_kv) for groups in groups_by_rank)
        query_heads = self.busiest_rank_share * self.shape.heads
        return (query_heads + kv_heads) * (self.shape.key_dim + self.shape.value_dim)

    def runs_short_blocks(self, tokens: float, attended_pairs: float) -> bool:
        window = self.shape.window
        has_narrow_window = window is not None and not splits_window(window, SHORTEST_BUCKET)
        typical_example_length = 2 * attended_pairs / tokens
        typical_triangle = min(typical_example_length, self.shape.chunk or typical_example_length)
        # The higher throughput is cuDNN's, which cannot cap the scores.
        return has_narrow_window or typical_triangle < SHORTEST_BUCKET or bool(self.shape.softcap)


def _kernel_shapes(shape: AttentionShape, heads: int, kv_heads: int, segments: Sequence[Segment]) -> KernelShapes:
    """Return what layers of this shape ask of their kernel, in calls with so many heads."""
    chunks = cut_into_chunks(segments, shape.chunk)
    return KernelShapes(heads, kv_heads, shape.head_dim, chunks, shape.window, softcap=shape.softcap)


def _intercepted_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, **options: Any
) -> tuple[Tensor, None]:
    """The attention function that Transformers calls, with inputs of [1, heads, tokens, dim]."""
    scale = options.pop("scaling", None)
    if scale is None:
        scale = query.shape[-1] ** -0.5
    sinks = options.pop("s_aux", None)
    weights = [] if sinks is None else [sinks]
    inputs = [tensor.squeeze(0).transpose(0, 1) for tensor in (query, key, value)]
    options["attention_mask"] = attention_mask
    output = mixer_call_handler.get()(MixerCall(AttentionMixer, module, inputs, weights, scale, options))
    return output[None], None


def _dropout_refusal(config: Any, dropout: float) -> UnsupportedModelError:
    """Return the error for attention dropout, naming the key of the config that most likely turns it on."""
    candidates = [key for key, value in vars(config).items() if value == dropout and "drop" in key]
    key = next((key for key in candidates if "att" in key), "attention_dropout")
    hint = f"To train without attention dropout, set 'model.config={{{key}: 0.0}}'."
    return UnsupportedModelError(f"it uses attention dropout ({key} is {dropout})", hint)


def _query_spans(segments: Sequence[Segment], query_ranges: Sequence[range]) -> list[QuerySpan]:
    """Find the segment that contains each range, and lay the ranges' queries end to end."""
    spans = []
    first_row = 0
    for tokens in query_ranges:
        segment_index = bisect_right(segments, tokens.start, key=lambda segment: segment.stop)
        spans.append(QuerySpan(segment_index, tokens, first_row))
        first_row += len(tokens)
    return spans
