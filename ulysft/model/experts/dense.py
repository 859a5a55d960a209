"""Sends each token only to its own experts, in a layer that Transformers computes with all of them, as in Llama 4.

Transformers gives every expert a copy of every token, times the router's score, which is zero unless the expert was
chosen. These experts map zero to zero, so leaving those copies out changes nothing but the cost: Llama 4 Maverick
chooses one expert of 128.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ulysft.model.patching import Replacement
from ulysft.model.submodules import is_dense_experts


def routed_forwards(decoder: nn.Module) -> list[Replacement]:
    """Return a `forward` for each module of dense experts, and one for the block that holds it with its router."""
    replacements: list[Replacement] = []
    for block in decoder.modules():
        # A LoRA adapter wraps the experts, so they may be deeper than the block's own child.
        child = dict(block.named_children()).get("experts", nn.Identity())
        for experts in filter(is_dense_experts, child.modules()):
            replacements += [(block, partial(_block_forward, block)), (experts, partial(_experts_forward, experts))]
    return replacements


def _block_forward(block: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
    x = hidden_states.flatten(0, -2)
    scores, router_logits = block.router(x)
    chosen_scores, chosen = scores.topk(block.top_k)
    return block.shared_expert(x) + block.experts(x, chosen, chosen_scores), router_logits


def _experts_forward(experts: Any, x: Tensor, chosen: Tensor, scores: Tensor) -> Tensor:
    """Return each token's sum over its `chosen` experts, [tokens, top k]. The `scores` scale their inputs."""
    from transformers.integrations.moe import _grouped_mm

    sorted_experts, order = chosen.flatten().sort()
    all_experts = torch.arange(experts.num_experts, device=x.device)
    group_ends = torch.searchsorted(sorted_experts, all_experts, right=True, out_int32=True)
    inputs = (x.unsqueeze(1) * scores.unsqueeze(2)).flatten(0, 1)[order]
    gate, up = _grouped_mm(inputs, experts.gate_up_proj, group_ends).chunk(2, dim=1)
    outputs = _grouped_mm(up * experts.act_fn(gate), experts.down_proj, group_ends)
    return outputs[order.argsort()].unflatten(0, chosen.shape).sum(1)
