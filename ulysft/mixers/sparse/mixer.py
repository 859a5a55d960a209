"""Indexed attention as a kind of mixer: how it is found in a Transformers layer, planned, and counted."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from ulysft.batch import Segment
from ulysft.errors import UnsupportedModelError
from ulysft.mixers.attention.mixer import AttentionMixer
from ulysft.mixers.attention.ulysses import AttentionShape
from ulysft.mixers.base import (
    KernelReport,
    LayerContext,
    Mixer,
    MixerCall,
    Rounds,
    accum_dtype,
    mixer_call_handler,
    shared_values,
)
from ulysft.mixers.head_groups import assign_all_heads_to_all_ranks
from ulysft.mixers.modeling_files import rebound_globals
from ulysft.mixers.sparse.attention import SparsePlan, SparseShape
from ulysft.mixers.sparse.indexers import SHARED_SELECTION, Selection, attention_modules_with_indexers
from ulysft.mixers.sparse.kernels.base import SparseKernel
from ulysft.mixers.sparse.kernels.choice import choose_sparse_kernel, report_on_sparse_kernels, traced_sparse_kernel
from ulysft.mixers.sparse.kernels.torch_kernels import TorchSparseKernel


class SparseMixer(Mixer[SparseShape]):
    """Softmax attention to the keys that an indexer has selected."""

    shape_class: ClassVar[type[SparseShape]] = SparseShape
    layer_types: ClassVar[tuple[str, ...]] = ("indexed_attention",)
    plan_class: type[SparsePlan] = SparsePlan
    can_skip_queries = True
    # The backward pass fetches each query's keys twice, and adds to their gradients in float32.
    backward_time_ratio = 4

    @classmethod
    def intercept(cls, decoder: nn.Module) -> list[tuple[nn.Module, Callable[..., Any]]]:
        modules = attention_modules_with_indexers(decoder)
        return [(module, partial(_intercepted_forward, module)) for module in modules]

    @classmethod
    def read_shape(cls, call: MixerCall, layer: LayerContext) -> SparseShape:
        options = dict(call.options)
        shape: SparseShape = options.pop("shape")
        # Whatever dense attention refuses, such as dropout or an unknown argument, is refused here too.
        q, kv, *_ = call.inputs
        dense_call = call._replace(
            inputs=[q, kv, kv], weights=call.weights[:1] if shape.has_sinks else [], options=options
        )
        dense_shape = AttentionMixer.read_shape(dense_call, layer._replace(layer_type=None))
        if dense_shape != AttentionShape(shape.heads, shape.kv_heads, shape.query_dim, shape.gathered_dim, window=None):
            raise UnsupportedModelError("its indexed attention also has a sliding window, or caps its scores")
        if shape.lists not in (1, shape.kv_heads):
            raise UnsupportedModelError("its indexer selects neither for all heads at once nor for each key/value head")
        return shape

    def choose_kernel(self, dtype: torch.dtype, segments: Sequence[Segment], setting: str) -> SparseKernel:
        return choose_sparse_kernel(self.device, dtype, self.shape.kernel_sizes)

    @classmethod
    def cpu_kernel(cls) -> SparseKernel:
        return TorchSparseKernel()

    @classmethod
    def meta_kernel(cls, gpu: bool) -> SparseKernel:
        return traced_sparse_kernel(gpu)

    @classmethod
    def report_on_kernels(
        cls, shape: SparseShape, device: torch.device, dtype: torch.dtype, segments: Sequence[Segment], setting: str
    ) -> Iterator[KernelReport]:
        return report_on_sparse_kernels(device, dtype, shape.kernel_sizes)

    def assign_heads(self) -> Rounds:
        return assign_all_heads_to_all_ranks(self.shape.heads, self.sp_group.size)

    def plan_micro_batch(
        self, segments: Sequence[Segment], tokens_per_rank: int, query_ranges: Sequence[range] | None = None
    ) -> SparsePlan:
        return self.plan_class(
            self.shape,
            self.kernel,
            segments,
            tokens_per_rank,
            query_ranges,
            self.sp_group,
            self.device,
            self.settings.gpu,
        )

    def saved_bytes(self, tokens_per_rank: int, dtype: torch.dtype) -> int:
        output = self.shape.output_size * dtype.itemsize
        log_sum_exp = self.shape.heads * accum_dtype(dtype).itemsize
        return tokens_per_rank * (output + log_sum_exp)

    def flops(self, tokens: int, attended_pairs: int) -> int:
        shape = self.shape
        forward = 2 * self.selected_pairs(tokens, attended_pairs) * shape.heads * (shape.key_dim + shape.value_dim)
        return 3 * forward

    def fetched_elements(self, tokens: int, attended_pairs: int) -> int:
        # No two queries share their keys, so with few heads for each key/value head, the memory sets the speed.
        shape = self.shape
        elements_per_key = shape.key_dim if shape.values_in_keys else shape.key_dim + shape.value_dim
        return self.selected_pairs(tokens, attended_pairs) * shape.kv_heads * elements_per_key

    def selected_pairs(self, tokens: int, attended_pairs: int) -> int:
        """Return how many (query, key) pairs are computed, where full causal attention has `attended_pairs`."""
        return min(attended_pairs, tokens * self.shape.keys_per_query)

    def exchanged_elements(self) -> float:
        return self.shape.kv_heads * self.shape.gathered_dim

    def runs_short_blocks(self, tokens: float, attended_pairs: float) -> bool:
        return True  # Each query fetches keys of its own.


class AttentionFunctions(NamedTuple):
    """Stands in for Transformers' registry of attention functions, and gives the same function for every name."""

    function: Callable[..., tuple[Tensor, None]]

    def get_interface(self, *_: Any) -> Callable[..., tuple[Tensor, None]]:
        return self.function


def _intercepted_forward(module: Any, *args: Any, **kwargs: Any) -> Any:
    """Run an attention module's own `forward`, without its mask and with our attention function."""
    if module.indexer is None:
        kwargs["prev_topk_indices"] = shared_values.get()[SHARED_SELECTION]
    latent_matrices: list[Tensor] = []
    stand_ins = rebound_globals(
        module,
        build_attention_mask_from_topk=lambda *_, **__: None,
        ALL_ATTENTION_FUNCTIONS=AttentionFunctions(partial(_attention, latent_matrices)),
    )
    with stand_ins, _keys_left_latent(module, latent_matrices):
        return type(module).forward(module, *args, **kwargs)


@contextlib.contextmanager
def _keys_left_latent(module: Any, matrices: list[Tensor]) -> Iterator[None]:
    """Inside this context, a latent attention module takes its latent vectors for both its keys and its values.

    `matrices` gets the two matrices that would have expanded them. We get those by expanding the identity matrix, so
    they include any LoRA adapter, and carry the gradient to it.
    """

    def keep_latent(*parts: Tensor) -> tuple[Tensor, Tensor]:
        latent = torch.cat(parts, dim=-1)
        widths = [part.shape[-1] for part in parts]
        identity = torch.eye(sum(widths), dtype=latent.dtype, device=latent.device)[None, None]
        with _without_dropout(module):  # All tokens share the matrices, so they could not each get a mask of their own.
            to_keys, to_values = type(module).expand_kv(module, *identity.split(widths, dim=-1))
        # The later parts carry the rotary positions, on which the values do not depend.
        matrices[:] = to_keys[0], to_values[0, :, : widths[0]]
        return latent, latent

    if not hasattr(module, "expand_kv"):
        yield
        return
    vars(module)["expand_kv"] = keep_latent
    try:
        yield
    finally:
        del vars(module)["expand_kv"]


@contextlib.contextmanager
def _without_dropout(module: nn.Module) -> Iterator[None]:
    active = [child for child in module.modules() if isinstance(child, nn.Dropout) and child.training]
    for dropout in active:
        dropout.eval()
    try:
        yield
    finally:
        for dropout in active:
            dropout.train()


def _attention(
    latent_matrices: list[Tensor],
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    **options: Any,
) -> tuple[Tensor, None]:
    """The attention function that Transformers calls, with inputs of [1, heads, tokens, dim]."""
    selection = options.pop("indices", None) or options.pop("block_indices", None)
    if not isinstance(selection, Selection):
        raise UnsupportedModelError("it does not pass its indexer's selection to the attention function")
    options.pop("cache_position", None)  # With this, Transformers' own kernel for blocks would find the queries.
    scale = options.pop("scaling", None) or query.shape[-1] ** -0.5
    sinks = options.pop("s_aux", None)

    q, k, v = (tensor.squeeze(0).transpose(0, 1) for tensor in (query, key, value))
    is_latent = bool(latent_matrices)
    value_dim, output_dim = latent_matrices[1].shape[1:] if is_latent else (v.shape[2], v.shape[2])
    options["shape"] = SparseShape(
        heads=q.shape[1],
        query_dim=q.shape[2],
        output_dim=output_dim,
        kv_heads=k.shape[1],
        key_dim=k.shape[2],
        value_dim=value_dim,
        values_in_keys=is_latent,
        is_latent=is_latent,
        has_sinks=sinks is not None,
        lists=selection.groups.shape[1],
        list_length=selection.groups.shape[2],
        group_size=selection.group_size,
    )
    inputs = [q, k if is_latent else torch.cat([k, v], dim=-1), selection.groups]
    weights = [*([] if sinks is None else [sinks]), *latent_matrices]
    output = mixer_call_handler.get()(MixerCall(SparseMixer, module, inputs, weights, scale, options))
    return output[None], None
