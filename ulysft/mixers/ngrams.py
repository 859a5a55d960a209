"""The smallest kind of mixer: it gives each token the ids of the few tokens before it, for an n-gram embedding."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ulysft.batch import Segment
from ulysft.mixers.all_to_all import ExchangeBuffer, SequenceParallelGroup
from ulysft.mixers.base import Buffers, LayerContext, Mixer, MixerCall, MixerShape, Rounds, mixer_call_handler
from ulysft.mixers.head_groups import assign_all_heads_to_all_ranks
from ulysft.mixers.paths import NO_TOKEN, Paths


@dataclass(frozen=True)
class NgramShape(MixerShape):
    context: int  # The number of earlier tokens that the longest n-gram has.

    @property
    def head_dim(self) -> int:
        return 1

    @property
    def output_size(self) -> int:
        return self.context


class NgramPlan(NamedTuple):
    """Maps token ids to the earlier ids, [tokens, 1, context]. Positions before an example's start hold `NO_TOKEN`."""

    sp_group: SequenceParallelGroup
    earlier_tokens: Tensor  # For each of this rank's tokens, where in the micro-batch those before it are.

    def input_buffers(self, like: Tensor) -> list[Buffers]:
        return [[ExchangeBuffer.of(like.new_empty(len(self.earlier_tokens), 1, 1, dtype=torch.int32))]]

    def forward(self, inputs: list[Buffers], weights: Sequence[Tensor], scale: float) -> tuple[Buffers, list[Tensor]]:
        all_ids = self.sp_group.gather(inputs[0].pop().flat)
        earlier_ids = all_ids[self.earlier_tokens].masked_fill_(self.earlier_tokens == NO_TOKEN, NO_TOKEN)
        return [ExchangeBuffer.of(earlier_ids[:, None])], []


class NgramMixer(Mixer[NgramShape]):
    """The context of the hashed n-gram embeddings that some layers of Qwen4-MoE have. It needs no kernel."""

    shape_class = NgramShape
    layer_types = ()
    is_differentiable = False

    @classmethod
    def intercept(cls, decoder: nn.Module) -> list[tuple[nn.Module, Callable[..., Any]]]:
        modules = [module for module in decoder.modules() if hasattr(module, "ngram_embedding")]
        return [(module, partial(_intercepted_forward, module)) for module in modules]

    @classmethod
    def read_shape(cls, call: MixerCall, layer: LayerContext) -> NgramShape:
        return NgramShape(heads=1, context=call.module.context_len)

    def assign_heads(self) -> Rounds:
        return assign_all_heads_to_all_ranks(1, self.sp_group.size)

    def plan_micro_batch(
        self, segments: Sequence[Segment], tokens_per_rank: int, query_ranges: Sequence[range] | None = None
    ) -> Any:
        paths = Paths(segments, tokens_per_rank * self.sp_group.size, self.device)
        local_tokens = torch.arange(tokens_per_rank, device=self.device) + self.sp_group.rank * tokens_per_rank
        latest_first = paths.last_tokens(local_tokens, 1 + self.shape.context)[:, 1:]
        return NgramPlan(self.sp_group, latest_first.flip(-1))

    def saved_bytes(self, tokens_per_rank: int, dtype: torch.dtype) -> int:
        return tokens_per_rank * self.shape.context * torch.int32.itemsize

    def flops(self, tokens: int, attended_pairs: int) -> int:
        return 0

    def exchanged_elements(self) -> float:
        return 1


class _CacheOfEarlierIds(NamedTuple):
    """Stands in for the cache from which the embedding reads the earlier ids when it generates."""

    earlier_ids: Tensor

    def get_conv_state(self, *_: Any, **__: Any) -> Tensor:
        return self.earlier_ids

    def update_conv_state(self, *_: Any, **__: Any) -> None:
        return


def _intercepted_forward(module: Any, input_ids: Tensor, *_: Any, **__: Any) -> Tensor:
    """Run the embedding's own `forward` as for one step of generation, on a batch that has a row for each token."""
    call = MixerCall(NgramMixer, module, [input_ids[0, :, None, None]], [], 1.0, {})
    earlier_ids = mixer_call_handler.get()(call)[:, 0].long()
    cache = _CacheOfEarlierIds(earlier_ids.masked_fill(earlier_ids == NO_TOKEN, module.eos_token_id))
    return type(module).forward(module, input_ids.T, cache).transpose(0, 1)
