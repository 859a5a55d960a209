"""A model family is the two token-wise halves of its layer, written with the Hugging Face layer's own submodules.

Inputs are [tokens, hidden]; q, k and v are [tokens, heads, dim], before the rotary embedding.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor


class Llama:
    title = "Llama 2 and 3.x"
    # Projections whose outputs no gradient depends on. The backward pass builds their graph without computing them.
    unread: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "mlp.down_proj")

    def query(self, layer: Any, normed: Tensor) -> Tensor:
        return layer.self_attn.q_proj(normed).unflatten(1, (-1, layer.self_attn.head_dim))

    def key_value(self, layer: Any, normed: Tensor) -> tuple[Tensor, Tensor]:
        heads = (-1, layer.self_attn.head_dim)
        return layer.self_attn.k_proj(normed).unflatten(1, heads), layer.self_attn.v_proj(normed).unflatten(1, heads)

    def after(self, layer: Any, x: Tensor, attended: Tensor) -> Tensor:
        x = x + layer.self_attn.o_proj(attended)
        return x + layer.mlp(layer.post_attention_layernorm(x))

    def window(self, layer: Any) -> int | None:
        """How many positions a token sees, itself included."""
        return None

    def rotary_kind(self, layer: Any) -> tuple[str, ...]:
        """What the model's `rotary_emb` takes after the positions, for this layer."""
        return ()


class Mistral(Llama):
    title = "Mistral"

    def window(self, layer: Any) -> int | None:
        return layer.self_attn.config.sliding_window


class Qwen2(Llama):
    title = "Qwen2 and 2.5"

    def window(self, layer: Any) -> int | None:
        return layer.self_attn.sliding_window


class Qwen3(Qwen2):
    title = "Qwen3"
    unread: tuple[str, ...] = ("self_attn.v_proj", "mlp.down_proj")

    def query(self, layer: Any, normed: Tensor) -> Tensor:
        return layer.self_attn.q_norm(super().query(layer, normed))

    def key_value(self, layer: Any, normed: Tensor) -> tuple[Tensor, Tensor]:
        k, v = super().key_value(layer, normed)
        return layer.self_attn.k_norm(k), v


class Gemma3(Qwen3):
    title = "Gemma 3"
    unread = ("self_attn.v_proj",)

    def after(self, layer: Any, x: Tensor, attended: Tensor) -> Tensor:
        x = x + layer.post_attention_layernorm(layer.self_attn.o_proj(attended))
        return x + layer.post_feedforward_layernorm(layer.mlp(layer.pre_feedforward_layernorm(x)))

    def rotary_kind(self, layer: Any) -> tuple[str, ...]:
        return (layer.self_attn.layer_type,)


# By the text model's `model_type`.
FAMILIES = {"llama": Llama(), "mistral": Mistral(), "qwen2": Qwen2(), "qwen3": Qwen3(), "gemma3_text": Gemma3()}
