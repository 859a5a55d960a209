"""Tokenizes the text that several examples begin with once, and each example's own text from a little before the fork.

The two runs are joined as `long_texts.py` joins its windows. If they do not agree, the example is tokenized whole.
"""

import threading
from typing import Any

from tokenizers import Tokenizer

from ulysft.data.raw_examples import RawTextExample
from ulysft.data.tokenization.long_texts import Window, encode
from ulysft.data.tokenization.offsets import Tokenized


class SharedText(Window):
    def __init__(self, backend: Tokenizer, text: str) -> None:
        super().__init__(backend, text, encode(backend, text))

    def tokenize(self, draft: RawTextExample) -> Tokenized:
        """The draft begins with `kept` characters of this text."""
        joint, cut = self.joint(draft.kept)
        if joint:
            end = encode(self.backend, self.text[cut : draft.kept] + draft.own)
            if skipped := self.find_joint_in(end, joint, cut):
                return Tokenized(end.ids[skipped:], end, cut, self.ids[:joint], self.encoding)
        whole = encode(self.backend, draft.text)
        return Tokenized(whole.ids, whole)


class RecentTexts:
    """For a document whose questions are records of their own, one after another. Threads share this."""

    def __init__(self) -> None:
        self._text: tuple[int, str] = 0, ""
        self._shared: SharedText | None = None
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return RecentTexts, ()

    def on_earlier(self, draft: RawTextExample, document: int) -> RawTextExample:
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
