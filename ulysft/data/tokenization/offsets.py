"""Tokenizes texts, and finds the tokens that hold given characters.

Tracking every token's characters takes a quarter of the tokenizer's time, and only an answer's are needed. So a long
text is tokenized without, and its end once more with them. They are used only if both runs end in the same tokens.
"""

from bisect import bisect_left, bisect_right
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from tokenizers import Encoding, Tokenizer

from ulysft.data.raw_examples import RawTextExample, Span
from ulysft.data.tokenization import long_texts

LEAD_IN = 100  # characters before the answer, in which the second run falls into step with the first
MAX_END_SHARE = 1 / 8


class Tokenized(NamedTuple):
    """`end` knows the characters of the last tokens. It counts them from character `cut`."""

    ids: list[int] | np.ndarray
    end: Encoding
    cut: int = 0
    shared: np.ndarray = np.empty(0, np.int32)  # tokens that come before `ids`, and other examples have too
    start: Encoding | None = None  # knows the characters of those

    def overlapping(self, span: Span) -> Span:
        """The tokens that hold a character of `span`."""
        # Bisecting spares a Python tuple for each token of a long document.
        offsets: Any = self.end.token_to_chars
        count = len(self.shared) + len(self.ids)
        before, low, high = count - len(self.end), span[0] - self.cut, span[1] - self.cut
        if self.start is not None:
            offsets, before, (low, high) = partial(self._characters, before), 0, span
        tokens = range(count - before)
        first = bisect_right(tokens, low, key=lambda token: offsets(token)[1])
        if tokens and offsets(tokens[-1])[0] < high:  # as for most answers
            return before + first, count
        stop = bisect_left(tokens, high, first, key=lambda token: offsets(token)[0])
        return before + first, before + stop

    def _characters(self, before: int, token: int) -> Any:
        if self.start is not None and token < len(self.shared):
            return self.start.token_to_chars(token)
        return [place + self.cut for place in self.end.token_to_chars(token - before) or ()]


def tokenize(backend: Tokenizer, drafts: list[RawTextExample], *, find_context: bool) -> list[Tokenized]:
    """For drafts with no base. Each one's answers can be looked up in its result; with `find_context`, anything."""
    short = iter(_tokenize_whole(backend, [draft for draft in drafts if not _is_long(draft)], find_context))
    return [_tokenize_long(backend, draft, find_context) if _is_long(draft) else next(short) for draft in drafts]


def _is_long(draft: RawTextExample) -> bool:
    return len(draft.own) > long_texts.LONG_TEXT


def _tokenize_long(backend: Tokenizer, draft: RawTextExample, find_context: bool) -> Tokenized:
    encoding = long_texts.encode(backend, draft.own, with_offsets=find_context or bool(draft.answers))
    return Tokenized(encoding.ids, encoding)


def _tokenize_whole(backend: Tokenizer, drafts: list[RawTextExample], find_context: bool) -> list[Tokenized]:
    cuts = [0 if find_context else _cut(draft) for draft in drafts]
    texts = [draft.own for draft, cut in zip(drafts, cuts, strict=True) if cut]
    wholes = iter(backend.encode_batch_fast(texts, add_special_tokens=False))
    ends = [draft.own[cut:] for draft, cut in zip(drafts, cuts, strict=True)]
    found = []
    for draft, cut, end in zip(drafts, cuts, backend.encode_batch(ends, add_special_tokens=False), strict=True):
        result = Tokenized((next(wholes) if cut else end).ids, end, cut)
        if cut and draft.answers and not _in_step(result, draft.answers[0]):
            result = Tokenized(result.ids, backend.encode(draft.own, add_special_tokens=False))
        found.append(result)
    return found


def _cut(draft: RawTextExample) -> int:
    """The character from which offsets are tracked."""
    if not draft.answers:
        return len(draft.own)
    cut = draft.answers[0][0] - LEAD_IN
    return cut if len(draft.own) - cut <= MAX_END_SHARE * len(draft.own) else 0


def _in_step(result: Tokenized, answer: Span) -> bool:
    """Whether both runs have the same tokens from two before the answer on."""
    count = len(result.ids) - result.overlapping(answer)[0] + 2
    return count < len(result.end) and result.ids[-count:] == result.end.ids[-count:]
