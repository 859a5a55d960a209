"""Tokenizes a very long text in overlapping windows, since the tokenizer needs about 60 bytes for each of its bytes.

The tokens near either end of a window may be wrong. So two windows are joined at a seam, which is a token on which they
agree, well inside both:

    first window:    |The| keeper| rowed| to| the| island| at| da|
    second window:               |rowed| to| the| island| at| dawn|.| The| lamp|
                                           ^ the seam: the first window's tokens before it, the second's from it on

That gives the tokens of the text as a whole. If the tokenizer splits text into words, it tokenizes each word alone, and
the seam is the start of one. If it does not, but uses BPE, a sequence of tokens is the text's own exactly if each pair
of neighbors is. Where the windows do not agree, the first one is tokenized again with more of the text.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from tokenizers import Tokenizer
from tokenizers.models import BPE

LONG_TEXT_CHARACTERS = 2**20  # A longer text is tokenized in windows.
WINDOW_CHARACTERS = 2**18
# What follows a token can change it, from as far as a special token's length, a stretch of white space, or a few words.
MARGIN_CHARACTERS = 128
MARGIN_WORDS = 8
MARGIN_TOKENS = 16  # This takes the place of MARGIN_WORDS for a tokenizer that does not split text into words.
AGREEING_TOKENS = 4  # Two windows must agree on this many tokens, beginning with the one before the seam.


def encode(backend: Tokenizer, text: str, *, with_offsets: bool = True) -> Any:
    """Return the tokenizer's `Encoding` of a text, or for a long text a `LongEncoding`."""
    if len(text) > LONG_TEXT_CHARACTERS:
        return LongEncoding(backend, text, with_offsets=with_offsets)
    return _encode_at_once(backend, text)


def _encode_at_once(backend: Tokenizer, text: str) -> Any:
    return backend.encode_batch([text], add_special_tokens=False)[0]  # Only for a batch does it release the GIL.


class LongEncoding:
    """The part of `tokenizers.Encoding` that we use, in 4 bytes for each token, or 16 `with_offsets`."""

    def __init__(self, backend: Tokenizer, text: str, *, with_offsets: bool) -> None:
        ids = []
        offsets = [np.empty((0, 2), np.int32)]
        word_ids = [np.empty(0, np.int32)]
        word_at_seam = 0
        for window, window_start, tokens in _tokenize_in_windows(backend, text):
            ids.append(window.ids[tokens])
            if not with_offsets or not len(ids[-1]):
                continue
            # A window counts characters and words from its own beginning, so both are shifted to the full text's.
            offsets.append(np.array(window.encoding.offsets[tokens], np.int32) + np.int32(window_start))
            window_word_ids = np.array(window.encoding.word_ids, np.int32)
            window_word_ids += np.int32(word_at_seam) - window_word_ids[tokens.start]
            word_ids.append(window_word_ids[tokens])
            if tokens.stop is not None:
                word_at_seam = int(window_word_ids[tokens.stop])
        self.ids = np.concatenate(ids)
        self._offsets = np.concatenate(offsets)
        self._word_ids = np.concatenate(word_ids)

    def __len__(self) -> int:
        return len(self.ids)

    def token_to_chars(self, token: int) -> tuple[int, ...]:
        return tuple(self._offsets[token].tolist())

    def token_to_word(self, token: int) -> int:
        return int(self._word_ids[token])


class Seam(NamedTuple):
    """Where a second encoding is to take over from a window."""

    token: int  # The window's first token that the second encoding replaces.
    second_start: int  # The character of the window at which the second encoding's text begins, some words earlier.


class Window:
    """A tokenized text, which can find a seam at which the encoding of a text that continues it may take over."""

    def __init__(self, backend: Tokenizer, text: str, encoding: Any) -> None:
        self.backend = backend
        self.text = text
        self.encoding = encoding
        self.ids = np.asarray(encoding.ids, np.int32)
        self._splits_words = len(set(_encode_at_once(backend, "The lamp, 12\nwas dark.").word_ids)) > 1

    def choose_seam(self, common_length: int) -> Seam | None:
        """Return a seam for a text that begins with the first `common_length` characters of this one.

        The result is None if that is too short for the margins, or if this tokenizer's encodings cannot be joined.
        """
        can_be_joined = self._splits_words or isinstance(self.backend.model, BPE)
        if not can_be_joined or not len(self.ids):
            return None
        last_safe_character = max(0, common_length - MARGIN_CHARACTERS)
        while last_safe_character and self.text[last_safe_character].isspace():
            last_safe_character -= 1
        offsets_of = self.encoding.token_to_chars
        token = bisect_right(range(len(self.ids)), last_safe_character, key=lambda token: offsets_of(token)[1])

        seam_token = self._one_margin_before(min(token, len(self.ids) - 1))
        lead_in_token = self._one_margin_before(seam_token)
        if not lead_in_token:
            return None
        return Seam(seam_token, second_start=offsets_of(lead_in_token)[0])

    def find_seam_in(self, second: Any, seam: Seam) -> int | None:
        """Return the index of the seam's token in the `second` encoding, or None if the two do not agree there."""
        seam_character = self.encoding.token_to_chars(seam.token)[0] - seam.second_start
        index = bisect_left(range(len(second)), seam_character, key=lambda token: second.token_to_chars(token)[0])
        if not 0 < index <= len(second) - AGREEING_TOKENS:
            return None

        expected_ids = self.ids[seam.token - 1 : seam.token - 1 + AGREEING_TOKENS].tolist()
        if list(second.ids[index - 1 : index - 1 + AGREEING_TOKENS]) != expected_ids:
            return None
        for step in range(-1, AGREEING_TOKENS - 1):
            second_offsets = tuple(offset + seam.second_start for offset in second.token_to_chars(index + step))
            if second_offsets != self.encoding.token_to_chars(seam.token + step):
                return None
        if self._splits_words and second.token_to_word(index - 1) == second.token_to_word(index):
            return None
        return index

    def _one_margin_before(self, token: int) -> int:
        """Return the token that begins the word MARGIN_WORDS before this token's, or 0 if there are fewer."""
        if not self._splits_words:
            return max(0, token - MARGIN_TOKENS)
        word_of = self.encoding.token_to_word
        return bisect_left(range(token), word_of(token) - MARGIN_WORDS, key=word_of)


def _tokenize_in_windows(backend: Tokenizer, text: str) -> Iterator[tuple[Window, int, slice]]:
    """Yield each window, the character at which it starts, and those of its tokens that belong to the result."""

    def tokenize_window(start: int, length: int) -> Window:
        window_text = text[start : start + length]
        return Window(backend, window_text, _encode_at_once(backend, window_text))

    window = tokenize_window(0, WINDOW_CHARACTERS)
    window_start = 0
    first_token = 0  # The window's tokens before this one were taken from the previous window.
    while window_start + len(window.text) < len(text):
        seam = window.choose_seam(len(window.text))
        if seam is not None and seam.token > first_token:
            # The next window must reach well past this one, or its own end could lie within the margin of the seam.
            overlap = len(window.text) - seam.second_start
            next_window = tokenize_window(window_start + seam.second_start, overlap + WINDOW_CHARACTERS)
            seam_index = window.find_seam_in(next_window.encoding, seam)
            if seam_index is not None:
                yield window, window_start, slice(first_token, seam.token)
                window = next_window
                window_start += seam.second_start
                first_token = seam_index
                continue
        window = tokenize_window(window_start, 2 * len(window.text))
    yield window, window_start, slice(first_token, None)
