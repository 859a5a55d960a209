"""Gated DeltaNet as a kind of mixer: how it is found in a Transformers layer, planned, and counted."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ulysft.batch import Segment
from ulysft.errors import UnsupportedModelError
from ulysft.mixers.base import KernelReport, LayerContext, Mixer, MixerCall, Rounds, mixer_call_handler
from ulysft.mixers.head_groups import assign_head_groups
from ulysft.mixers.recurrent.delta_rule import TorchRule, choose_rule, survey_rules, undecorated
from ulysft.mixers.recurrent.recurrence import DeltaRule
from ulysft.mixers.recurrent.scan import ScanPlan, ScanShape, default_piece_tokens, saved_state_bytes
from ulysft.mixers.recurrent.traced_scan import TracedRule, TracedScanPlan

# A module that has these, and an input projection, is treated as a Gated DeltaNet.
_ATTRIBUTES = ("conv1d", "A_log", "dt_bias", "norm", "out_proj", "num_k_heads", "head_k_dim", "head_v_dim")
# The functions of a Transformers modeling file that hand their work to GPU kernels, where those are installed.
_DISPATCHING_FUNCTIONS = ("torch_chunk_gated_delta_rule", "causal_conv1d_fn")


class DeltaNetMixer(Mixer[ScanShape]):
    """The short convolution and the gated delta rule of Qwen3.5 and Qwen3-Next."""

    shape_class = ScanShape
    title = "Gated DeltaNet"
    layer_types = ("linear_attention",)

    @classmethod
    def intercept(cls, decoder: nn.Module) -> list[tuple[nn.Module, Callable[..., Any]]]:
        # Transformers has no interface to register with for this mixer, so its modules get a `forward` of ours.
        return [(module, partial(_intercepted_forward, module)) for module in _delta_net_modules(decoder)]

    @classmethod
    def read_shape(cls, call: MixerCall, layer: LayerContext) -> ScanShape:
        module = call.module
        if module.conv1d.bias is not None or getattr(module, "activation", None) not in ("silu", "swish"):
            raise UnsupportedModelError(
                "the convolution of its Gated DeltaNet layers has a bias, or an activation other than SiLU"
            )
        q, _k, v, _gates = call.inputs
        _, key_heads, key_dim = q.shape
        value_heads = key_heads * v.shape[2] // module.head_v_dim
        return ScanShape(key_heads, key_dim, value_heads, module.head_v_dim)

    @classmethod
    @contextlib.contextmanager
    def reference_on_cpu(cls, model: nn.Module) -> Iterator[None]:
        """Bypass the GPU kernels. Where they are installed, Transformers 5.17 calls them on CPU tensors too."""
        modeling_files = {type(module).__module__ for module in _delta_net_modules(model)}
        with contextlib.ExitStack() as stack:
            for modeling_file in modeling_files:
                namespace = vars(sys.modules[modeling_file])
                originals = {name: namespace[name] for name in _DISPATCHING_FUNCTIONS if name in namespace}
                stack.callback(namespace.update, originals)
                namespace.update({name: undecorated(function) for name, function in originals.items()})
            yield

    @classmethod
    def adjust_random_weight(cls, name: str, weight: Tensor) -> None:
        # With the usual decay the state forgets each token at the next, and no leak between examples would show.
        if name.endswith("A_log"):
            weight.sub_(4)

    def choose_kernel(self, dtype: torch.dtype, segments: Sequence[Segment], setting: str) -> DeltaRule:
        key_heads = self.max_heads_per_call
        call_shape = replace(self.shape, heads=key_heads, value_heads=key_heads * self.shape.value_heads_per_key)
        return choose_rule(self.device, dtype, call_shape)

    @classmethod
    def cpu_kernel(cls) -> DeltaRule:
        return TorchRule()

    @classmethod
    def meta_kernel(cls, gpu: bool) -> DeltaRule:
        return TracedRule(gpu)

    @classmethod
    def report_on_kernels(
        cls, shape: ScanShape, device: torch.device, dtype: torch.dtype, segments: Sequence[Segment], setting: str
    ) -> Iterator[KernelReport]:
        for verdict in survey_rules(device, dtype, shape):
            if verdict.problem is None:
                yield KernelReport(
                    "ok", f"Gated DeltaNet, computed with {verdict.title}, matches the reference implementation."
                )
            else:
                text = f"Gated DeltaNet cannot be computed with {verdict.title}: {verdict.problem.rstrip('.')}."
                hint = "Install a build that matches your PyTorch and GPU. Until then, training is slow."
                yield KernelReport("warn", text, hint)

    def assign_heads(self) -> Rounds:
        # A scan cannot be divided along its tokens, so ranks never share a head, and some may have none.
        return assign_head_groups(self.shape.heads, self.shape.heads, self.sp_group.size, self.settings.head_groups)

    @property
    def piece_tokens(self) -> int:
        """The most tokens in one call of the delta rule."""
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
        # A token takes three products with the state: it reads it with its key, writes it, and reads it with its query.
        state_elements = self.shape.value_heads * self.shape.key_dim * self.shape.value_dim
        forward = 3 * 2 * tokens * state_elements
        return 3 * forward

    def exchanged_elements(self) -> float:
        key_heads = self.busiest_rank_share * self.shape.heads
        return key_heads * (sum(self.shape.input_dims) + self.shape.output_dim)


def _delta_net_modules(model: nn.Module) -> Iterator[nn.Module]:
    for module in model.modules():
        has_projection = hasattr(module, "in_proj_qkv") or hasattr(module, "in_proj_qkvz")
        if has_projection and all(hasattr(module, name) for name in _ATTRIBUTES):
            yield module


def _intercepted_forward(module: Any, hidden_states: Tensor, *_: Any, **__: Any) -> Tensor:
    """Run a Gated DeltaNet module as Transformers does, but leave its convolution and its scan to the mixer."""
    x = hidden_states
    if hasattr(module, "in_proj_qkvz"):  # Qwen3-Next has two fused projections.
        q, k, v, z, b, a = module.fix_query_key_value_ordering(module.in_proj_qkvz(x), module.in_proj_ba(x))
    else:
        q, k, v = module.in_proj_qkv(x).split([module.key_dim, module.key_dim, module.value_dim], dim=-1)
        z = module.in_proj_z(x)
        b = module.in_proj_b(x)
        a = module.in_proj_a(x)
    q, k, v, b, a = (tensor.reshape(x.shape[1], module.num_k_heads, -1) for tensor in (q, k, v, b, a))

    weights = [module.conv1d.weight, module.A_log, module.dt_bias]
    run_mixer = mixer_call_handler.get()
    out = run_mixer(MixerCall(DeltaNetMixer, module, [q, k, v, torch.cat([b, a], dim=-1)], weights, 1.0, {}))

    gated = module.norm(out.reshape(-1, module.head_v_dim), z.reshape(-1, module.head_v_dim))
    return module.out_proj(gated.reshape(*x.shape[:2], -1))
