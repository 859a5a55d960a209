"""Tokenizes the text that several examples begin with once, and each example's own text from a little before the fork.

The two runs are joined at a token on which they agree, well before the fork. That gives the tokens of the example
tokenized whole. Where a tokenizer splits text into words, each is tokenized alone, and the joint is the start of one.
Where it does not, and uses BPE, a sequence of tokens is the text's own exactly if each pair of neighbours is. If the
runs do not agree, the example is tokenized whole.
"""

import threading
from bisect import bisect_left, bisect_right
from typing import Any

import numpy as np
from tokenizers import Tokenizer
from tokenizers.models import BPE

from ulysft.data.examples.drafts import TextDraft
from ulysft.data.examples.offsets import Tokenized

# What follows a fork can change the tokens before it: for a special token's length, white space, or a few words.
MARGIN_CHARACTERS, MARGIN_WORDS = 128, 8
AGREED = 4  # tokens, from the one before the joint


class SharedText:
    def __init__(self, backend: Tokenizer, text: str) -> None:
        self.backend, self.text = backend, text
        self.encoding = self._encode(text)
        self.ids = np.array(self.encoding.ids, np.int32)
        self.has_words = len(set(self._encode("The lamp, 12\nwas dark.").word_ids)) > 1

    def tokenize(self, draft: TextDraft) -> Tokenized:
        """The draft begins with `kept` characters of this text."""
        joint, cut = self._joint(draft.kept)
        if joint:
            end = self._encode(self.text[cut : draft.kept] + draft.own)
            if skipped := self._agreeing(end, joint, cut):
                return Tokenized(end.ids[skipped:], end, cut, self.ids[:joint], self.encoding)
        whole = self._encode(draft.text)
        return Tokenized(whole.ids, whole)

    def _encode(self, text: str) -> Any:
        return self.backend.encode_batch([text], add_special_tokens=False)[0]  # as a batch, it lets go of the GIL

    def _joint(self, kept: int) -> tuple[int, int]:
        """The token at which to join, or 0; and the character at which the second run begins."""
        if not (self.has_words or isinstance(self.backend.model, BPE)):
            return 0, 0
        safe = max(0, kept - MARGIN_CHARACTERS)
        while safe and self.text[safe].isspace():
            safe -= 1
        token = bisect_right(range(len(self.ids)), safe, key=lambda token: self.encoding.token_to_chars(token)[1])
        joint = self._before(min(token, len(self.ids) - 1))
        start = self._before(joint)
        return (joint, self.encoding.token_to_chars(start)[0]) if start else (0, 0)

    def _before(self, token: int) -> int:
        if not self.has_words:
            return max(0, token - 2 * MARGIN_WORDS)
        word = self.encoding.token_to_word
        return bisect_left(range(token), word(token) - MARGIN_WORDS, key=word)

    def _agreeing(self, end: Any, joint: int, cut: int) -> int:
        """The token of `end` that is the joint, or 0."""
        shared, offsets = self.encoding, end.token_to_chars
        at = bisect_left(range(len(end)), shared.token_to_chars(joint)[0] - cut, key=lambda token: offsets(token)[0])
        if not 0 < at <= len(end) - AGREED or end.ids[at - 1 : at - 1 + AGREED] != self._ids_at(joint - 1):
            return 0
        for step in range(-1, AGREED - 1):
            if tuple(place + cut for place in offsets(at + step)) != shared.token_to_chars(joint + step):
                return 0
        return at if not self.has_words or end.token_to_word(at - 1) != end.token_to_word(at) else 0

    def _ids_at(self, token: int) -> list[int]:
        return self.ids[token : token + AGREED].tolist()


class RecentTexts:
    """For a document whose questions are records of their own, one after another. Threads share this."""

    def __init__(self) -> None:
        self._text: tuple[int, str] = 0, ""
        self._shared: SharedText | None = None
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return RecentTexts, ()

    def on_earlier(self, draft: TextDraft, document: int) -> TextDraft:
        """The first question is tokenized alone, which is quicker if no other follows."""
        known, base = self._text
        if known == document:
            return draft.on(base)
        self._text = document, draft.own
        return draft

    def shared(self, backend: Tokenizer, text: str) -> SharedText:
        with self._lock:
            if self._shared is None or self._shared.text is not text:
                self._shared = SharedText(backend, text)
            return self._shared
