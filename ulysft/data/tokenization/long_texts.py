"""Tokenizes a very long text in overlapping windows, since the tokenizer needs about 60 bytes for each of its bytes.

Two runs of the tokenizer are joined at a token on which they agree, well before the end of the first. That gives the
tokens of the text tokenized whole. Where a tokenizer splits text into words, each is tokenized alone, and the joint is
the start of one. Where it does not, and uses BPE, a sequence of tokens is the text's own exactly if each pair of
neighbours is. If the runs do not agree, the first one is repeated on more of the text.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from typing import Any

import numpy as np
from tokenizers import Tokenizer
from tokenizers.models import BPE

LONG_TEXT, WINDOW = 2**20, 2**18  # characters
# What follows can change the tokens before it: for a special token's length, white space, or a few words.
MARGIN_CHARACTERS, MARGIN_WORDS = 128, 8
AGREED = 4  # tokens, from the one before the joint


def encode(backend: Tokenizer, text: str, *, with_offsets: bool = True) -> Any:
    """Return the tokenizer's `Encoding`, or for a long text a `LongEncoding`."""
    if len(text) > LONG_TEXT:
        return LongEncoding(backend, text, with_offsets=with_offsets)
    return _encode_whole(backend, text)


def _encode_whole(backend: Tokenizer, text: str) -> Any:
    return backend.encode_batch([text], add_special_tokens=False)[0]  # As a batch, it releases the GIL.


class LongEncoding:
    """The part of `tokenizers.Encoding` that we use, in 4 bytes a token, or 16 `with_offsets`."""

    def __init__(self, backend: Tokenizer, text: str, *, with_offsets: bool) -> None:
        ids, offsets, words = [], [np.empty((0, 2), np.int32)], [np.empty(0, np.int32)]
        word_at_joint = 0
        for window, start, tokens in _windows(backend, text):
            ids.append(window.ids[tokens])
            if with_offsets and len(ids[-1]):
                offsets.append(np.array(window.encoding.offsets[tokens], np.int32) + np.int32(start))
                own_words = np.array(window.encoding.word_ids, np.int32)
                own_words += np.int32(word_at_joint) - own_words[tokens.start]
                words.append(own_words[tokens])
                word_at_joint = int(own_words[tokens.stop or -1])
        self.ids, self._offsets, self._words = map(np.concatenate, (ids, offsets, words))

    def __len__(self) -> int:
        return len(self.ids)

    def token_to_chars(self, token: int) -> tuple[int, ...]:
        return tuple(self._offsets[token].tolist())

    def token_to_word(self, token: int) -> int:
        return int(self._words[token])


class Window:
    """A tokenized text, and the search for a token at which another run of the tokenizer can take over."""

    def __init__(self, backend: Tokenizer, text: str, encoding: Any) -> None:
        self.backend, self.text, self.encoding = backend, text, encoding
        self.ids = np.asarray(encoding.ids, np.int32)
        self.has_words = len(set(_encode_whole(backend, "The lamp, 12\nwas dark.").word_ids)) > 1

    def joint(self, kept: int) -> tuple[int, int]:
        """For a text that begins with `kept` characters of this one: the token at which to join, or 0 if there is none,
        and the character at which the second run begins.
        """
        if not (self.has_words or isinstance(self.backend.model, BPE)) or not len(self.ids):
            return 0, 0
        safe = max(0, kept - MARGIN_CHARACTERS)
        while safe and self.text[safe].isspace():
            safe -= 1
        token = bisect_right(range(len(self.ids)), safe, key=lambda token: self.encoding.token_to_chars(token)[1])
        joint = self._before(min(token, len(self.ids) - 1))
        start = self._before(joint)
        return (joint, self.encoding.token_to_chars(start)[0]) if start else (0, 0)

    def find_joint_in(self, second: Any, joint: int, cut: int) -> int:
        """Return the token of the `second` run that is the joint, or 0 if the runs do not agree there."""
        first, offsets = self.encoding, second.token_to_chars
        at = bisect_left(range(len(second)), first.token_to_chars(joint)[0] - cut, key=lambda token: offsets(token)[0])
        expected = self.ids[joint - 1 : joint - 1 + AGREED].tolist()
        if not 0 < at <= len(second) - AGREED or list(second.ids[at - 1 : at - 1 + AGREED]) != expected:
            return 0
        for step in range(-1, AGREED - 1):
            if tuple(place + cut for place in offsets(at + step)) != first.token_to_chars(joint + step):
                return 0
        return at if not self.has_words or second.token_to_word(at - 1) != second.token_to_word(at) else 0

    def _before(self, token: int) -> int:
        if not self.has_words:
            return max(0, token - 2 * MARGIN_WORDS)
        word = self.encoding.token_to_word
        return bisect_left(range(token), word(token) - MARGIN_WORDS, key=word)


def _windows(backend: Tokenizer, text: str) -> Iterator[tuple[Window, int, slice]]:
    """Yield each window, the character at which it starts, and those of its tokens that belong to the result."""

    def window_at(start: int, length: int) -> Window:
        part = text[start : start + length]
        return Window(backend, part, _encode_whole(backend, part))

    start, first_token, window = 0, 0, window_at(0, WINDOW)
    while start + len(window.text) < len(text):
        joint, cut = window.joint(len(window.text))
        # The next window must reach past this one, or its own end could lie within the margin of the joint.
        following = window_at(start + cut, len(window.text) - cut + WINDOW) if joint > first_token else None
        skipped = window.find_joint_in(following.encoding, joint, cut) if following else 0
        if following and skipped:
            yield window, start, slice(first_token, joint)
            start, first_token, window = start + cut, skipped, following
        else:
            window = window_at(start, 2 * len(window.text))
    yield window, start, slice(first_token, None)
