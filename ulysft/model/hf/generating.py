"""Calls Transformers' `generate` in the way that both `ulysft generate` and the sampler of online training need."""

import inspect
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ulysft.model.submodules import Submodules

# cuDNN is left out. It builds an execution plan for every new length of the cache, and so for every token.
_ATTENTION_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class TokenGenerator:
    """Continues token ids up to any of `stop_ids`. It takes the most likely tokens, unless a processor samples."""

    def __init__(self, model: Any, stop_ids: Sequence[int]) -> None:
        from transformers import GenerationConfig, GenerationMixin

        self._model = model
        # The model's own generation config is replaced, because `generate` would fill in from it whatever is left
        # open. It may sample, or penalize repeating what a document says.
        settings = GenerationConfig(do_sample=False, eos_token_id=list(stop_ids) or None, use_cache=True)
        settings.pad_token_id = stop_ids[0] if stop_ids else 0
        model.generation_config = Submodules.of(model).hf_model.generation_config = settings
        # The argument is still called `past_key_values` in Transformers 5.17.
        parameters = inspect.signature(GenerationMixin.prepare_inputs_for_generation).parameters
        self._cache_argument = "cache" if "cache" in parameters else "past_key_values"

    def read(self, ids: Tensor, attention_mask: Tensor, cache: Any) -> Any:
        """Add to `cache` the `ids` that it lacks, and return it. Phi-3 returns a new cache for a long prompt."""
        # The one token that this writes does not enter the cache.
        return self._generate(ids, attention_mask, cache, max_new_tokens=1)[self._cache_argument]

    def write(self, ids: Tensor, attention_mask: Tensor, cache: Any, new_tokens: int, **options: Any) -> Tensor:
        """Return the tokens that follow `ids`. `cache` holds their beginning, and must lack at least their last."""
        output = self._generate(ids, attention_mask, cache, max_new_tokens=new_tokens, **options)
        return output.sequences[:, ids.shape[1] :]

    def _generate(self, ids: Tensor, attention_mask: Tensor, cache: Any, **options: Any) -> Any:
        inputs = {"input_ids": ids, "attention_mask": attention_mask, self._cache_argument: cache}
        # Qwen's multimodal models keep an offset for each row of the last call's batch. For text they are all zero.
        wrapper = Submodules.of(self._model).hf_model.base_model
        if hasattr(wrapper, "rope_deltas"):
            wrapper.rope_deltas = None
        with sdpa_kernel(_ATTENTION_BACKENDS):
            return self._model.generate(**inputs, return_dict_in_generate=True, **options)
