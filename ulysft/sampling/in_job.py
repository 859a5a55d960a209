"""Samples with Transformers' `generate`, in one of the run's own processes.

The model under DeepSpeed cannot generate, so the policy is loaded as a plain Transformers model. That copy exists only
between two steps, when the step's activations are not in memory.
"""

import gc
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ulysft.config.task_settings import SamplingSettings
from ulysft.errors import Failure
from ulysft.model.hf.frozen_model import FrozenModel
from ulysft.model.hf.generating import TokenGenerator
from ulysft.model.hf.loading import load_for_generation
from ulysft.pretrained.model_config import Pretrained
from ulysft.runtime.environment import no_warnings
from ulysft.sampling.base import Completion, Policy, Request

# A batch has at most this many sequences, and this many tokens in its key/value cache, unless one sequence has more.
MAX_BATCH_SEQUENCES = 128
MAX_BATCH_TOKENS = 32768
# The prompts of a batch are read this many tokens at a time, all together.
PREFILL_TOKENS = 2048
# These are allowances for the memory plan. While a prompt is read, a token has activations of this many hidden sizes,
# and a row of the attention mask in this many copies. Choosing a token takes several copies of the logits.
_PREFILL_WIDTHS = 24
_MASK_COPIES = 2
_BYTES_PER_LOGIT = 24
_BYTES_PER_SCORE = 12  # Up to three copies exist at a time, in float32.


def sampling_bytes(pretrained: Pretrained, longest_rollout: int, itemsize: int) -> int:
    """Estimate what sampling needs besides the weights. Every layer is assumed to cache all keys and values."""
    config = pretrained.text_config
    heads = pretrained.query_heads
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // heads
    key_value_heads = getattr(config, "num_key_value_heads", None) or heads
    # One layer's keys and values may also exist once for each query head, while attention reads them.
    cache_width = 2 * head_dim * (config.num_hidden_layers * key_value_heads + heads)
    cached_tokens = max(longest_rollout, min(MAX_BATCH_TOKENS, MAX_BATCH_SEQUENCES * longest_rollout))
    prefill = PREFILL_TOKENS * (_PREFILL_WIDTHS * config.hidden_size + _MASK_COPIES * longest_rollout)
    logits = MAX_BATCH_SEQUENCES * pretrained.vocab_size * _BYTES_PER_LOGIT
    scores = math.ceil(PREFILL_TOKENS * longest_rollout * _stored_scores_per_pair(config, heads)) * _BYTES_PER_SCORE
    return (cached_tokens * cache_width + prefill) * itemsize + logits + scores


def _stored_scores_per_pair(config: Any, heads: int) -> float:
    """Return how many scores Transformers stores for each query and key, in an indexer or in eager attention."""
    indexer_heads = getattr(config, "index_n_heads", None) or getattr(config, "indexer_n_heads", None)
    if indexer_heads:
        return indexer_heads / (getattr(config, "indexer_compress_ratio", None) or 1)
    return heads if getattr(config, "attn_logit_softcapping", None) else 0


class TransformersSampler:
    """Implements `Sampler`. `describe` says how to load a policy."""

    def __init__(
        self,
        settings: SamplingSettings,
        stop_token_ids: Sequence[int],
        describe: Callable[[Policy], FrozenModel],
        dtype: torch.dtype,
    ) -> None:
        self._settings = settings
        self._stop_ids = stop_token_ids
        self._describe = describe
        self._dtype = dtype
        self._policy: Policy | None = None
        self._model: Any = None

    def sample(self, policy: Policy, requests: Sequence[Request]) -> list[Completion]:
        completions: dict[int, Completion] = {}
        try:
            self._load(policy)
            for indexes in self._batches(requests):
                completions.update(
                    zip(indexes, self._sample_batch([requests[index] for index in indexes]), strict=True)
                )
        except torch.OutOfMemoryError:
            raise Failure(
                "Out of GPU memory while sampling. Each GPU must hold a full copy of the model and the key/value cache "
                "of the longest rollout, besides its share of the training state.",
                "Set ds_config=zero3_ulysses to offload that state, or sample on a vLLM server with sampling.server.",
            ) from None
        return [completions[index] for index in range(len(requests))]

    def release(self) -> None:
        if self._model is not None:
            self._policy = self._model = None
            gc.collect()  # The modules of a model refer to each other.

    def close(self) -> None:
        self.release()

    def _load(self, policy: Policy) -> None:
        if policy == self._policy:
            return
        self.release()
        with no_warnings():  # The run has given them for its own model.
            config, self._pretrained = self._describe(policy)
            self._model = load_for_generation(config, self._pretrained, self._dtype)
        self._policy = policy

    def _batches(self, requests: Sequence[Request]) -> Iterator[list[int]]:
        """Yield the indexes of the requests in each batch. Those of similar length go together, to save padding."""
        batch: list[int] = []
        most_new_tokens = 0
        for index in sorted(range(len(requests)), key=lambda index: len(requests[index].prompt_ids)):
            request = requests[index]
            most_new_tokens = max(most_new_tokens, request.max_new_tokens)
            length = len(request.prompt_ids) + most_new_tokens
            is_full = len(batch) == MAX_BATCH_SEQUENCES or (len(batch) + 1) * length > MAX_BATCH_TOKENS
            needs_padding = bool(batch) and len(requests[batch[0]].prompt_ids) < len(request.prompt_ids)
            is_too_long = length > self._pretrained.max_positions
            if batch and (is_full or is_too_long or (needs_padding and not self._can_pad(length))):
                yield batch
                batch, most_new_tokens = [], request.max_new_tokens
            batch.append(index)
        if batch:
            yield batch

    def _can_pad(self, length: int) -> bool:
        """Whether padding changes nothing in rows of this length.

        Transformers counts the padding when it cuts MiniMax-M3's keys into blocks, and, from `floor_scale` tokens on,
        when it scales Llama 4's queries by their positions. With `conv_bias`, the padding enters LFM2's convolutions.
        """
        config = self._pretrained.text_config
        if hasattr(config, "index_block_size") or getattr(config, "conv_bias", False):
            return False
        return not getattr(config, "attn_temperature_tuning", False) or length < config.floor_scale

    def _sample_batch(self, requests: list[Request]) -> list[Completion]:
        """Read each distinct prompt once, and then sample all completions together."""
        from transformers import DynamicCache, LogitsProcessorList

        device = self._model.device
        row_of_prompt: dict[tuple[int, ...], int] = {}
        rows = [row_of_prompt.setdefault(tuple(request.prompt_ids), len(row_of_prompt)) for request in requests]
        ids, mask = _pad_on_the_left(list(row_of_prompt), device)
        rows_on_device = torch.tensor(rows, device=device)

        generator = TokenGenerator(self._model, self._stop_ids)
        cache = DynamicCache(config=self._pretrained.text_config)
        last_token, chunk = ids.shape[1] - 1, max(1, PREFILL_TOKENS // len(ids))
        if last_token:
            for end in [*range(chunk, last_token, chunk), last_token]:
                cache = generator.read(ids[:, :end], mask[:, :end], cache)
            cache.reorder_cache(rows_on_device)

        new_tokens = max(request.max_new_tokens for request in requests)
        chooser = TokenChooser(self._settings, [request.seed for request in requests], new_tokens, device)
        written = generator.write(
            ids[rows_on_device],
            mask[rows_on_device],
            cache,
            new_tokens,
            logits_processor=LogitsProcessorList([chooser]),
        )
        log_probs = torch.stack(chooser.log_probs, 1).tolist()
        completions = []
        for request, token_ids, token_log_probs in zip(requests, written.tolist(), log_probs, strict=True):
            ends = (place + 1 for place, token_id in enumerate(token_ids) if token_id in self._stop_ids)
            length = min(next(ends, len(token_ids)), request.max_new_tokens)
            completions.append(Completion(token_ids[:length], token_log_probs[:length]))
        return completions


class TokenChooser:
    """A logits processor that samples each row's next token, and leaves greedy decoding no other choice.

    Transformers' own sampling draws from one generator for the whole batch, so a rollout would depend on what it was
    batched with. It could also give log-probabilities only by keeping the logits of every step.
    """

    def __init__(self, settings: SamplingSettings, seeds: list[int], new_tokens: int, device: torch.device) -> None:
        from transformers import TopPLogitsWarper

        self.log_probs: list[Tensor] = []  # Those of the chosen tokens, step by step.
        self._temperature = settings.temperature
        self._keep_top_p = TopPLogitsWarper(settings.top_p) if settings.top_p < 1 else None
        draws = np.stack([np.random.Generator(np.random.PCG64(seed)).random(new_tokens) for seed in seeds])
        self._draws = torch.from_numpy(draws).to(device)

    def __call__(self, input_ids: Any, scores: Tensor) -> Tensor:
        log_probs: Any = (scores.float() / self._temperature).log_softmax(1)
        allowed = self._keep_top_p(input_ids, log_probs) if self._keep_top_p else log_probs
        cumulative = allowed.exp().cumsum(1, dtype=torch.float64)
        thresholds = self._draws[:, len(self.log_probs), None] * cumulative[:, -1:]
        tokens = torch.searchsorted(cumulative, thresholds, right=True).clamp(max=scores.shape[1] - 1)
        self.log_probs.append(log_probs.gather(1, tokens)[:, 0])
        return torch.zeros_like(scores).scatter_(1, tokens, 1.0)


def _pad_on_the_left(prompts: list[tuple[int, ...]], device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the token ids and the attention mask of a batch of prompts."""
    ids = torch.zeros(len(prompts), max(map(len, prompts)), dtype=torch.int64)
    mask = torch.zeros_like(ids)
    for row, prompt in enumerate(prompts):
        ids[row, -len(prompt) :] = torch.tensor(prompt)
        mask[row, -len(prompt) :] = 1
    return ids.to(device), mask.to(device)
