"""Greedy decoding by Transformers' `generate`, on one cache that keeps what neighbouring prompts have in common."""

import copy
import inspect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ulysft.data.tokenization.labels import common_prefix
from ulysft.generation.prompts import Prompt
from ulysft.model.submodules import Submodules
from ulysft.pretrained.model_config import Pretrained

Mark = dict[int, Any]  # copies of the cache's layers that cannot be cut back: windows and recurrent states

# cuDNN is left out. It builds an execution plan for every new length of the cache, and so for every token.
_ATTENTION_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@dataclass
class Decoder:
    model: Any
    pretrained: Pretrained
    stops: list[int]
    max_new_tokens: int
    chunk: int
    read: int = 0  # prompt tokens so far

    def __post_init__(self) -> None:
        from transformers import GenerationConfig, GenerationMixin

        # `generate` fills what is left open from the model's own, which may sample, or penalize what a document says.
        settings = GenerationConfig(do_sample=False, eos_token_id=self.stops or None, use_cache=True)
        settings.pad_token_id = next(iter(self.stops), 0)
        self.model.generation_config = Submodules.of(self.model).top.generation_config = settings
        renamed = "cache" in inspect.signature(GenerationMixin.prepare_inputs_for_generation).parameters
        self._cache_key = "cache" if renamed else "past_key_values"  # as in Transformers 5.17

    def answers(self, prompts: Sequence[Prompt]) -> Iterator[list[int]]:
        """The new tokens for each. `prompts` are in the order by tokens."""
        from transformers import DynamicCache

        shared = [*(self._shared(*pair) for pair in pairwise(prompts)), 0]
        marks: dict[int, Mark] = {}  # by length, along the prompt in hand
        cache = None
        for prompt, at, forks in zip(prompts, [0, *shared], _forks(shared), strict=False):
            if at:
                _go_back(cache, at, marks[at])
            else:
                cache = DynamicCache(config=self.pretrained.text)
            marks = {length: mark for length, mark in marks.items() if length in forks}
            ids = torch.tensor(prompt.ids, dtype=torch.int64, device=self.model.device)[None]
            self.read += prompt.length - at
            start = max(at, self._least(prompt))
            for stop in sorted({*range(start + self.chunk, prompt.length, self.chunk), *(n for n in forks if n > at)}):
                # The one token that it writes does not enter the cache. Phi-3 begins a new one for a long prompt.
                cache = self._generate(ids[:, :stop], cache, 1)[self._cache_key]
                if stop in forks:
                    marks[stop] = _mark(cache)
            room = self.pretrained.max_positions - prompt.length
            yield self._generate(ids, cache, min(self.max_new_tokens, room)).sequences[0, prompt.length :].tolist()

    def _generate(self, ids: Tensor, cache: Any, tokens: int) -> Any:
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), self._cache_key: cache}
        with sdpa_kernel(_ATTENTION_BACKENDS):
            return self.model.generate(**inputs, max_new_tokens=tokens, return_dict_in_generate=True)

    def _shared(self, one: Prompt, other: Prompt) -> int:
        """The tokens that are read once for both. Each keeps one for `generate` to begin with."""
        same = min(common_prefix(one.ids, other.ids), one.length - 1, other.length - 1)
        return same if same > max(self._least(one), self._least(other)) else 0

    def _least(self, prompt: Prompt) -> int:
        """Longrope gives a longer prompt other frequencies, which a first chunk gets only if it is longer too."""
        switch = self.pretrained.rope_switch or 0
        return switch if prompt.length > switch else 0


def _forks(shared: list[int]) -> list[set[int]]:
    """For each prompt, the lengths at which later ones leave it."""
    found, later = [], set[int]()
    for length in reversed(shared):
        found.append(later := {n for n in (*later, length) if 0 < n <= length})
    return found[::-1]


def _mark(cache: Any) -> Mark:
    from transformers import DynamicLayer

    return {n: copy.deepcopy(layer) for n, layer in enumerate(cache.layers) if type(layer) is not DynamicLayer}


def _go_back(cache: Any, length: int, mark: Mark) -> None:
    for n, layer in enumerate(cache.layers):
        if n in mark:
            cache.layers[n] = copy.deepcopy(mark[n])
        elif excess := layer.get_seq_length() - length:
            layer.crop(-excess)
