"""Decoding with Transformers' `generate`. Prompts reuse the key/value cache of a shared prefix, and so do samples."""

import copy
from collections.abc import Container, Generator, Iterator, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from ulysft.data.tokenization.labels import count_common_tokens
from ulysft.data.tokenization.vocabulary import Vocabulary
from ulysft.generation.prompts import Answer, Decoding, Prompt, order_by_tokens
from ulysft.model.hf.generating import TokenGenerator
from ulysft.pretrained.model_config import Pretrained
from ulysft.sampling.in_job import MAX_BATCH_SEQUENCES, MAX_BATCH_TOKENS, TokenChooser

# Copies of the cache's layers that cannot be cropped, such as sliding windows and recurrent states, by layer index.
Snapshot = dict[int, Any]


class Decoder:
    """Answers prompts one after another, and reads each prompt `chunk` tokens at a time."""

    def __init__(
        self, model: Any, pretrained: Pretrained, vocabulary: Vocabulary, decoding: Decoding, chunk: int
    ) -> None:
        self.prompt_tokens_read = 0
        self._device = model.device
        self._generator = TokenGenerator(model, decoding.stop_ids)
        self._pretrained = pretrained
        self._vocabulary = vocabulary
        self._decoding = decoding
        self._chunk = chunk
        self._cache: Any = None
        self._snapshots: dict[int, Snapshot] = {}  # By the length of the current prompt's prefix at which each is.

    def answers(self, prompts: Sequence[Prompt], done: Container[int]) -> Generator[tuple[int, list[Answer]]]:
        """Yield the index and the samples of each prompt that is not `done`, in the order that shares most.

        A prefix that a finished prompt shares with a later one is read again in the chunks that it was read in before.
        Other chunks would round differently, and a resumed job could then write other answers.
        """
        order = order_by_tokens(prompts)
        shared_lengths = [self._shared_length(prompts[first], prompts[second]) for first, second in pairwise(order)]
        needed_lengths = []  # How many tokens of each prompt are to be in the cache.
        needed = 0
        for index, shared_with_next in reversed(list(zip(order, [*shared_lengths, 0], strict=True))):
            needed = min(needed, shared_with_next) if index in done else prompts[index].length
            needed_lengths.append(needed)

        plan = zip(order, [0, *shared_lengths], reversed(needed_lengths), _fork_lengths(shared_lengths), strict=True)
        for index, reused, needed, forks in plan:
            if needed <= reused:
                continue
            prompt = prompts[index]
            ids = torch.tensor(prompt.ids, dtype=torch.int64, device=self._device)[None]
            self._rewind(reused)
            self._snapshots = {length: snapshot for length, snapshot in self._snapshots.items() if length in forks}
            cached = reused
            for end in self._chunk_ends(prompt, reused, forks):
                if end > needed:
                    break
                self._cache = self._generator.read(ids[:, :end], torch.ones_like(ids[:, :end]), self._cache)
                cached = end
                if end in forks:
                    self._snapshots[end] = _take_snapshot(self._cache)
            self.prompt_tokens_read += needed - reused
            if index not in done:
                yield index, [self._answer(prompt, token_ids) for token_ids in self._write(index, ids, cached)]

    def _chunk_ends(self, prompt: Prompt, reused: int, forks: set[int]) -> list[int]:
        shortest = max(reused, self._shortest_first_chunk(prompt))
        ends = {*range(shortest + self._chunk, prompt.length, self._chunk), *(fork for fork in forks if fork > reused)}
        if self._decoding.samples > 1 and prompt.length - 1 > shortest:
            ends.add(prompt.length - 1)  # The samples share all but the token that `generate` begins with.
        return sorted(ends)

    def _write(self, index: int, ids: Tensor, cached: int) -> Iterator[list[int]]:
        """Yield the tokens of each sample. The cache holds the first `cached` of the prompt's `ids`.

        A short prompt's samples are written together, on copies of the cache. A long one's take turns on the cache.
        """
        from transformers import LogitsProcessorList

        decoding = self._decoding
        new_tokens = min(decoding.max_new_tokens, self._pretrained.max_positions - ids.shape[1])
        if decoding.sampling is None:
            yield self._generator.write(ids, torch.ones_like(ids), self._cache, new_tokens)[0].tolist()
            return
        seeds = [decoding.seed_of_sample(index, sample) for sample in range(decoding.samples)]
        batch_size = min(MAX_BATCH_SEQUENCES, MAX_BATCH_TOKENS // (ids.shape[1] + new_tokens)) if cached else 1
        batch_size = max(1, batch_size)
        if cached and len(seeds) > batch_size:
            self._snapshots[cached] = _take_snapshot(self._cache)
        for start in range(0, len(seeds), batch_size):
            batch_seeds = seeds[start : start + batch_size]
            if start:
                self._rewind(cached)
            cache = self._cache
            if len(batch_seeds) > 1:
                cache = copy.deepcopy(cache)
                cache.reorder_cache(ids.new_zeros(len(batch_seeds)))
            rows = ids.repeat(len(batch_seeds), 1)
            chooser = LogitsProcessorList([TokenChooser(decoding.sampling, batch_seeds, new_tokens, self._device)])
            written = self._generator.write(rows, torch.ones_like(rows), cache, new_tokens, logits_processor=chooser)
            yield from written.tolist()

    def _answer(self, prompt: Prompt, token_ids: list[int]) -> Answer:
        """Make the answer of a batch's row, which may have padding after its stop token."""
        stop = next((place for place, token_id in enumerate(token_ids) if token_id in self._decoding.stop_ids), None)
        text = prompt.continuation(token_ids[:stop], self._vocabulary)
        return Answer(token_ids if stop is None else token_ids[: stop + 1], text, stopped=stop is not None)

    def _rewind(self, length: int) -> None:
        """Put the cache back to its state after `length` tokens."""
        from transformers import DynamicCache

        if not length:
            self._cache = DynamicCache(config=self._pretrained.text_config)
            return
        snapshot = self._snapshots[length]
        for index, layer in enumerate(self._cache.layers):
            if index in snapshot:
                self._cache.layers[index] = copy.deepcopy(snapshot[index])
            elif layer.get_seq_length() != length:
                layer.crop(length - layer.get_seq_length())  # A negative number says how many tokens to remove.

    def _shared_length(self, first: Prompt, second: Prompt) -> int:
        """Count the tokens that are read once for both prompts. Each keeps one token for `generate` to begin with."""
        shared = min(count_common_tokens(first.ids, second.ids), first.length - 1, second.length - 1)
        return shared if shared > max(self._shortest_first_chunk(first), self._shortest_first_chunk(second)) else 0

    def _shortest_first_chunk(self, prompt: Prompt) -> int:
        """Return the length that a first chunk must exceed: LongRoPE gives a long input other frequencies."""
        switch_length = self._pretrained.rope_switch or 0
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
