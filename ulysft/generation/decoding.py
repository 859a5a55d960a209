"""Greedy decoding with Transformers' `generate`. Prompts reuse the key/value cache of a shared prefix."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch

from ulysft.data.tokenization.labels import count_common_tokens
from ulysft.generation.prompts import Prompt
from ulysft.model.hf.generating import GreedyGenerator
from ulysft.pretrained.model_config import Pretrained

# Copies of the cache's layers that cannot be cropped, such as sliding windows and recurrent states, by layer index.
Snapshot = dict[int, Any]


@dataclass
class Decoder:
    """Answers prompts one after another, and reads each prompt `chunk` tokens at a time."""

    model: Any
    pretrained: Pretrained
    stop_ids: list[int]
    max_new_tokens: int
    chunk: int
    prompt_tokens_read: int = 0

    def __post_init__(self) -> None:
        self._generator = GreedyGenerator(self.model, self.stop_ids)

    def answers(self, prompts: Sequence[Prompt]) -> Iterator[list[int]]:
        """Yield the new tokens for each prompt. The prompts must be in the order of `order_by_tokens`."""
        from transformers import DynamicCache

        shared_lengths = [self._shared_length(*neighbors) for neighbors in pairwise(prompts)]
        snapshots: dict[int, Snapshot] = {}  # By the length of the current prompt's prefix at which each was taken.
        cache = None
        for prompt, reused, forks in zip(prompts, [0, *shared_lengths], _fork_lengths(shared_lengths), strict=False):
            if reused:
                _rewind(cache, reused, snapshots[reused])
            else:
                cache = DynamicCache(config=self.pretrained.text_config)
            snapshots = {length: snapshot for length, snapshot in snapshots.items() if length in forks}
            self.prompt_tokens_read += prompt.length - reused

            ids = torch.tensor(prompt.ids, dtype=torch.int64, device=self.model.device)[None]
            mask = torch.ones_like(ids)
            first_chunk_end = max(reused, self._shortest_first_chunk(prompt)) + self.chunk
            chunk_ends = {
                *range(first_chunk_end, prompt.length, self.chunk),
                *(fork for fork in forks if fork > reused),
            }
            for end in sorted(chunk_ends):
                cache = self._generator.read(ids[:, :end], mask[:, :end], cache)
                if end in forks:
                    snapshots[end] = _take_snapshot(cache)
            new_tokens = min(self.max_new_tokens, self.pretrained.max_positions - prompt.length)
            yield self._generator.write(ids, mask, cache, new_tokens)[0].tolist()

    def _shared_length(self, first: Prompt, second: Prompt) -> int:
        """Count the tokens that are read once for both prompts. Each keeps one token for `generate` to begin with."""
        shared = min(count_common_tokens(first.ids, second.ids), first.length - 1, second.length - 1)
        return shared if shared > max(self._shortest_first_chunk(first), self._shortest_first_chunk(second)) else 0

    def _shortest_first_chunk(self, prompt: Prompt) -> int:
        """Return the length that a first chunk must exceed: LongRoPE gives a long input other frequencies."""
        switch_length = self.pretrained.rope_switch or 0
        return switch_length if prompt.length > switch_length else 0


def _fork_lengths(shared_lengths: list[int]) -> list[set[int]]:
    """For each prompt, return the lengths of its prefixes from which later prompts continue."""
    forks: list[set[int]] = [set()]  # Nothing follows the last prompt.
    for shared in reversed(shared_lengths):
        forks.append({length for length in (*forks[-1], shared) if 0 < length <= shared})
    return forks[::-1]


def _take_snapshot(cache: Any) -> Snapshot:
    from transformers import DynamicLayer

    return {index: copy.deepcopy(layer) for index, layer in enumerate(cache.layers) if type(layer) is not DynamicLayer}


def _rewind(cache: Any, length: int, snapshot: Snapshot) -> None:
    """Put the cache back to its state after `length` tokens."""
    for index, layer in enumerate(cache.layers):
        if index in snapshot:
            cache.layers[index] = copy.deepcopy(snapshot[index])
        elif layer.get_seq_length() != length:
            layer.crop(length - layer.get_seq_length())  # A negative number says how many tokens to remove.
