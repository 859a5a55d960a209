"""Tokenizes texts, and finds the tokens that hold given characters.

Tracking the character offsets of every token takes a quarter of the tokenizer's time, and only those of the answers are
needed. So a text whose answers are near its end is tokenized without offsets, and its tail once more with them:

    full text, without offsets:   |The| keeper| rowed| ... | dark|.| Lit|?| No|.|
    tail, with offsets:                                   |ark|.| Lit|?| No|.|

The tail's first tokens may differ, since it begins in the middle of a word. Its offsets are used only if both end in
the same tokens from shortly before the first answer on.
"""

from bisect import bisect_left, bisect_right
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from tokenizers import Encoding, Tokenizer

from ulysft.data.raw_examples import RawTextExample, Span
from ulysft.data.tokenization import long_texts

# The tail begins this many characters before the first answer, in which its tokens fall into step with the full text's.
LEAD_IN_CHARACTERS = 100
# This many tokens before the first answer must be in step already.
LEAD_IN_TOKENS = 2
# If the tail is a larger share of the text than this, it is quicker to tokenize all of it once, with offsets.
MAX_TAIL_SHARE = 1 / 8
# Up to this many tokens, the tokenizer's own linear search for a character is quicker than a binary search in Python.
MAX_TOKENS_TO_SCAN = 2048


class Tokenized(NamedTuple):
    """The token ids of a text, which are `shared_ids` and then `ids`, with the character offsets of some of them."""

    ids: list[int] | np.ndarray
    tail: Encoding  # An encoding of the text from `tail_start` on. Its last tokens are the last of `ids`.
    tail_start: int = 0  # The character from which `tail` counts its offsets.
    shared_ids: np.ndarray = np.empty(0, np.int32)  # The tokens of a prefix that other examples have too.
    shared_encoding: Encoding | None = None  # It has the offsets of `shared_ids`.

    def tokens_overlapping(self, span: Span) -> Span:
        """Return the tokens that hold any character of `span`. Without a shared prefix, it must be in the tail."""
        token_count = len(self.shared_ids) + len(self.ids)
        tail_count = len(self.tail)
        tokens_before_tail = token_count - tail_count
        if self.shared_encoding is not None:
            return _find_overlapping(partial(self._offsets_in_full_text, tokens_before_tail), token_count, *span)
        start, stop = span[0] - self.tail_start, span[1] - self.tail_start
        offsets_of: Any = self.tail.token_to_chars
        if tail_count <= MAX_TOKENS_TO_SCAN and isinstance(self.tail, Encoding) and start >= 0:
            first_token = self.tail.char_to_token(start)
            if first_token is not None and offsets_of(tail_count - 1)[0] < stop:  # The span reaches the text's end.
                return tokens_before_tail + first_token, token_count
        first_token, stop_token = _find_overlapping(offsets_of, tail_count, start, stop)
        return tokens_before_tail + first_token, tokens_before_tail + stop_token

    def _offsets_in_full_text(self, tokens_before_tail: int, token: int) -> Any:
        if self.shared_encoding is not None and token < len(self.shared_ids):
            return self.shared_encoding.token_to_chars(token)
        return [offset + self.tail_start for offset in self.tail.token_to_chars(token - tokens_before_tail) or ()]


def _find_overlapping(offsets_of: Any, token_count: int, start: int, stop: int) -> Span:
    """Return the tokens that overlap the characters from `start` to `stop`. `offsets_of` gives a token's own span.

    It bisects, because listing all offsets would make a Python tuple for each token of a long document.
    """
    tokens = range(token_count)
    first = bisect_right(tokens, start, key=lambda token: offsets_of(token)[1])
    if tokens and offsets_of(tokens[-1])[0] < stop:  # Most answers reach to the end of the text.
        return first, token_count
    return first, bisect_left(tokens, stop, first, key=lambda token: offsets_of(token)[0])


def tokenize(backend: Tokenizer, examples: list[RawTextExample], *, find_context: bool) -> list[Tokenized]:
    """Tokenize examples that have no shared prefix.

    An example's answers can be looked up in its result. With `find_context`, any span of its text can.
    """
    short_examples = [example for example in examples if not _is_long(example)]
    short_results = iter(_tokenize_batch(backend, short_examples, find_context))
    return [
        _tokenize_long(backend, example, find_context) if _is_long(example) else next(short_results)
        for example in examples
    ]


def _is_long(example: RawTextExample) -> bool:
    return len(example.own_text) > long_texts.LONG_TEXT_CHARACTERS


def _tokenize_long(backend: Tokenizer, example: RawTextExample, find_context: bool) -> Tokenized:
    encoding = long_texts.encode(backend, example.own_text, with_offsets=find_context or bool(example.answers))
    return Tokenized(encoding.ids, encoding)


def _tokenize_batch(backend: Tokenizer, examples: list[RawTextExample], find_context: bool) -> list[Tokenized]:
    """Tokenize each example's tail with offsets, and its full text without them unless the tail is all of it."""
    tail_starts = [0 if find_context else _choose_tail_start(example) for example in examples]
    full_texts = [example.own_text for example, start in zip(examples, tail_starts, strict=True) if start]
    full_encodings = iter(backend.encode_batch_fast(full_texts, add_special_tokens=False))
    tail_texts = [example.own_text[start:] for example, start in zip(examples, tail_starts, strict=True)]
    tails = backend.encode_batch(tail_texts, add_special_tokens=False)

    results = []
    for example, tail_start, tail in zip(examples, tail_starts, tails, strict=True):
        if not tail_start:
            results.append(Tokenized(tail.ids, tail))
            continue
        result = Tokenized(next(full_encodings).ids, tail, tail_start)
        if example.answers and not _tail_is_in_step(result, example.answers[0]):
            result = Tokenized(result.ids, backend.encode(example.own_text, add_special_tokens=False))
        results.append(result)
    return results


def _choose_tail_start(example: RawTextExample) -> int:
    """Return the character from which offsets are tracked."""
    length = len(example.own_text)
    if not example.answers:
        return length
    tail_start = example.answers[0][0] - LEAD_IN_CHARACTERS
    return tail_start if length - tail_start <= MAX_TAIL_SHARE * length else 0


def _tail_is_in_step(result: Tokenized, first_answer: Span) -> bool:
    """Return whether the tail has the same tokens as the full text, from shortly before the first answer on."""
    first_answer_token = result.tokens_overlapping(first_answer)[0]
    count = len(result.ids) - first_answer_token + LEAD_IN_TOKENS
    return count < len(result.tail) and result.ids[-count:] == result.tail.ids[-count:]
