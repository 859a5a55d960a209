"""Tokenizes the prefix that several examples share only once.

Each example's own text is tokenized from a little before the end of that prefix, and the two encodings are joined at a
seam, just as `long_texts.py` joins its windows. If they do not agree there, the example is tokenized in full.
"""

import threading
from typing import Any

from tokenizers import Tokenizer

from ulysft.data.raw_examples import RawTextExample
from ulysft.data.tokenization.long_texts import Window, encode
from ulysft.data.tokenization.offsets import Tokenized


class SharedText(Window):
    """The tokenized text that is the `base` of several raw examples."""

    def __init__(self, backend: Tokenizer, text: str) -> None:
        super().__init__(backend, text, encode(backend, text))

    def tokenize(self, example: RawTextExample) -> Tokenized:
        """Tokenize an example whose base is this text."""
        seam = self.choose_seam(example.shared_length)
        if seam is not None:
            tail = encode(self.backend, self.text[seam.second_start : example.shared_length] + example.own_text)
            seam_index = self.find_seam_in(tail, seam)
            if seam_index is not None:
                return Tokenized(
                    tail.ids[seam_index:],
                    tail,
                    tail_start=seam.second_start,
                    shared_ids=self.ids[: seam.token],
                    shared_encoding=self.encoding,
                )
        encoding = encode(self.backend, example.text)
        return Tokenized(encoding.ids, encoding)


class RecentTexts:
    """Remembers the latest document, for files in which consecutive records each ask one question about it.

    The threads of a process share one instance. A pickled copy starts empty.
    """

    def __init__(self) -> None:
        # The hash of a document, and the text of its first example. As one tuple, threads replace both at once.
        self._latest: tuple[int, str] = (0, "")
        self._shared_text: SharedText | None = None
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return RecentTexts, ()

    def share_with_latest(self, example: RawTextExample, document_hash: int) -> RawTextExample:
        """Return the example, sharing its prefix with the latest one if that was about the same document.

        The first question about a document is tokenized alone, which is quicker if no other follows.
        """
        latest_hash, latest_text = self._latest
        if latest_hash == document_hash:
            return example.sharing_prefix_with(latest_text)
        self._latest = (document_hash, example.own_text)
        return example

    def get_shared_text(self, backend: Tokenizer, text: str) -> SharedText:
        """Return the tokenized `text`, which is reused for as long as the very same string is asked for."""
        with self._lock:
            if self._shared_text is None or self._shared_text.text is not text:
                self._shared_text = SharedText(backend, text)
            return self._shared_text
