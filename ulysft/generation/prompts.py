"""A prompt, which is the tokens before an answer exactly as in training, and an answer that a model has written."""

from collections.abc import Sequence
from functools import cmp_to_key
from typing import Any, NamedTuple

import numpy as np

from ulysft.config.task_settings import SamplingSettings
from ulysft.data.cache.token_cache import TokenCache
from ulysft.data.tokenization.labels import count_common_tokens
from ulysft.data.tokenization.vocabulary import Vocabulary
from ulysft.generation.parsing import TextPrompt
from ulysft.sampling.episodes import seed_of

# An answer's text can depend on the tokens before it: many tokenizers drop the space with which a text begins.
_CONTEXT_TOKENS = 8


class Prompt(NamedTuple):
    """The first `length` tokens of an example, and the answer that is expected after them."""

    cache: TokenCache
    example: int
    turn: int  # Which of the example's answers this is.
    length: int
    answer: np.ndarray | None  # The expected tokens, with their stop token. It is None if the record has no answer.
    last_token: int  # The token that ends the answer in training.
    record: dict[str, Any]  # The record's fields. Of a list of questions, it has only this prompt's item.
    annotations: dict[str, Any]  # The record's `id` and the name of its evaluation `set`, if it has them.
    text: TextPrompt | None  # This is None for a prompt that is used verbatim.

    @property
    def ids(self) -> np.ndarray:
        """The tokens are read on every use, since the questions about a document would each hold a copy of it."""
        return self.cache.ids(self.example, 0, self.length)

    @property
    def source(self) -> str:
        return self.cache.source(self.example)

    def continuation(self, token_ids: list[int], vocabulary: Vocabulary) -> str:
        """Return the text that these tokens add to the prompt's text."""
        context = self.cache.ids(self.example, max(0, self.length - _CONTEXT_TOKENS), self.length).tolist()
        before, text = vocabulary.decode(context), vocabulary.decode(context + token_ids)
        return text.removeprefix(before) if text.startswith(before) else vocabulary.decode(token_ids)


class Answer(NamedTuple):
    token_ids: list[int]  # The last is the stop token, if the answer has one.
    text: str  # What the answer adds to the prompt's text, without the stop token.
    stopped: bool


class Decoding(NamedTuple):
    """How the answers are written, whether here or on a server."""

    sampling: SamplingSettings | None  # None stands for greedy decoding.
    samples: int
    seed: int
    max_new_tokens: int
    stop_ids: list[int]

    def seed_of_sample(self, prompt_index: int, sample: int) -> int:
        """Each sample has a seed of its own, so that it does not depend on what was generated before it."""
        return seed_of(self.seed, "generate", prompt_index, sample)

    def without_stop(self, token_ids: list[int]) -> list[int]:
        return token_ids[:-1] if token_ids and token_ids[-1] in self.stop_ids else token_ids


def order_by_tokens(prompts: Sequence[Prompt]) -> list[int]:
    """Return the indexes of the prompts sorted by their tokens, so that those with a shared prefix are adjacent."""

    def compare(left: int, right: int) -> int:
        left_ids, right_ids = prompts[left].ids, prompts[right].ids
        shared = count_common_tokens(left_ids, right_ids)
        if shared == min(len(left_ids), len(right_ids)):
            return len(left_ids) - len(right_ids)
        return int(left_ids[shared]) - int(right_ids[shared])

    return sorted(range(len(prompts)), key=cmp_to_key(compare))
