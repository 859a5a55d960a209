"""Recurrent layers as a kind of mixer: how they are found in a Transformers layer, planned, and counted."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ulysft.batch import Segment
from ulysft.mixers.base import KernelReport, LayerContext, Mixer, MixerCall, Rounds, mixer_call_handler
from ulysft.mixers.head_groups import assign_head_groups
from ulysft.mixers.recurrent.interception import intercepted_forward, recurrent_modules, without_gpu_kernels
from ulysft.mixers.recurrent.rule_choice import choose_rule, survey_rules
from ulysft.mixers.recurrent.scan import ScanPlan, arriving_heads, default_piece_tokens, saved_state_bytes
from ulysft.mixers.recurrent.shape import Rule, ScanShape
from ulysft.mixers.recurrent.torch_rule import TorchRule
from ulysft.mixers.recurrent.traced_scan import TracedRule, TracedScanPlan

_MODEL_ITEMSIZE = torch.bfloat16.itemsize  # The plan counts exchanged elements in this size.


class ScanMixer(Mixer[ScanShape]):
    """A short convolution, alone or followed by the rule of Gated DeltaNet, KDA or Mamba-2."""

    shape_class = ScanShape
    layer_types = ("linear_attention", "conv", "hybrid")

    @classmethod
    def intercept(cls, decoder: nn.Module) -> list[tuple[nn.Module, Callable[..., Any]]]:
        return [(module, intercepted_forward(module, _call_mixer)) for module in recurrent_modules(decoder)]

    @classmethod
    def read_shape(cls, call: MixerCall, layer: LayerContext) -> ScanShape:
        return call.options["shape"]

    @classmethod
    def reference_on_cpu(cls, model: nn.Module) -> contextlib.AbstractContextManager[Any]:
        return without_gpu_kernels(model)

    @classmethod
    def adjust_random_weight(cls, name: str, weight: Tensor) -> None:
        # With the usual decay the state forgets each token at the next, and no leak between examples would show.
        if name.endswith("A_log"):
            weight.sub_(4)

    def choose_kernel(self, dtype: torch.dtype, segments: Sequence[Segment], setting: str) -> Rule:
        if not self.shape.kind.state_products:
            return TorchRule()
        largest = max((group for groups in self.rounds for group in groups), key=lambda group: len(group.q))
        return choose_rule(self.device, dtype, replace(self.shape, heads=len(largest.q), key_heads=len(largest.kv)))

    @classmethod
    def cpu_kernel(cls) -> Rule:
        return TorchRule()

    @classmethod
    def meta_kernel(cls, gpu: bool) -> Rule:
        return TracedRule(gpu)

    @classmethod
    def report_on_kernels(
        cls, shape: ScanShape, device: torch.device, dtype: torch.dtype, segments: Sequence[Segment], setting: str
    ) -> Iterator[KernelReport]:
        if not shape.kind.state_products:
            return
        title = shape.kind.title
        for verdict in survey_rules(device, dtype, shape):
            if verdict.problem is None:
                yield KernelReport(
                    "ok", f"{title}, computed with {verdict.title}, matches the reference implementation."
                )
            else:
                text = f"{title} cannot be computed with {verdict.title}: {verdict.problem.rstrip('.')}."
                hint = "Install a build that matches your PyTorch and GPU. Until then, training is slow."
                yield KernelReport("warn", text, hint)

    def assign_heads(self) -> Rounds:
        # A scan cannot be divided along its tokens, so ranks never share a head, and some may have none.
        return assign_head_groups(self.shape.heads, self.shape.key_heads, self.sp_group.size, self.settings.head_groups)

    @property
    def piece_tokens(self) -> int:
        """The most tokens in one call of the rule."""
        return self.settings.piece or default_piece_tokens(self.shape, self.max_heads_per_call, self.settings.gpu)

    def plan_micro_batch(
        self, segments: Sequence[Segment], tokens_per_rank: int, query_ranges: Sequence[range] | None = None
    ) -> ScanPlan:
        plan_class = TracedScanPlan if isinstance(self.kernel, TracedRule) else ScanPlan
        return plan_class.for_segments(
            self.kernel,
            segments,
            self.sp_group,
            self.rounds,
            tokens_per_rank,
            self.shape,
            self.piece_tokens,
            self.device,
        )

    def saved_bytes(self, tokens_per_rank: int, dtype: torch.dtype) -> int:
        output = tokens_per_rank * self.shape.output_size * dtype.itemsize
        tokens = tokens_per_rank * self.sp_group.size
        return output + saved_state_bytes(self.shape, self.rounds, self.sp_group.rank, tokens, self.piece_tokens)

    def flops(self, tokens: int, attended_pairs: int) -> int:
        shape = self.shape
        state_elements = shape.heads * shape.key_dim * shape.value_dim
        forward = 2 * tokens * shape.kind.state_products * state_elements
        return 3 * forward

    def exchanged_elements(self) -> float:
        elements = self.busiest_rank_share * self.shape.output_size
        for layout in self.shape.inputs:
            rounds_by_rank = zip(*(arriving_heads(groups, layout) for groups in self.rounds), strict=True)
            heads = max(sum(map(len, rounds)) for rounds in rounds_by_rank)
            relative_size = layout.dtype.itemsize / _MODEL_ITEMSIZE if layout.dtype else 1
            elements += heads * layout.dim * relative_size
        return elements


def _call_mixer(module: nn.Module, shape: ScanShape, inputs: Sequence[Tensor], weights: Sequence[Tensor]) -> Tensor:
    run_mixer = mixer_call_handler.get()
    return run_mixer(MixerCall(ScanMixer, module, inputs, weights, 1.0, {"shape": shape}))
