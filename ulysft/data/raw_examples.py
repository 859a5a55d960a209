"""Raw examples: what a record format makes of a record, before it is tokenized or its token ids are checked."""

from typing import NamedTuple, Self

import numpy as np

Span = tuple[int, int]  # The start and the exclusive end of a range of characters or tokens.

NO_SPAN: Span = (0, 0)
# A shorter shared prefix is quicker to tokenize again than to share.
MIN_SHARED_CHARACTERS = 1024


class RawTextExample(NamedTuple):
    """The text of one example, with the spans of it that are to be learned.

    The examples of one record often begin with the same long document. They hold it only once, as their `base`, so
    the full text of an example is `base[:shared_length] + own`. All spans count the characters of that full text,
    and the answers always lie after the shared prefix.

    For example, `RawTextExample("Q? A.</s>", answers=[(2, 9)])` learns " A.</s>".
    """

    own_text: str  # The text that follows the shared prefix. Without a base, it is the full text.
    answers: list[Span] | None  # The spans to learn. None stands for the full text, and a scored example has [].
    context: Span = NO_SPAN  # The span that data.overlong=trim_context may cut.
    templated: bool = False  # A chat template has written the special tokens. If not, BOS and EOS may yet be added.
    is_document: bool = False  # It must begin with BOS, even if the tokenizer does not usually add one.
    base: str = ""  # Another example's text, with which this one shares a prefix.
    shared_length: int = 0  # The length of that prefix, in characters.

    @property
    def text(self) -> str:
        return self.base[: self.shared_length] + self.own_text

    def sharing_prefix_with(self, base: str) -> Self:
        """Return the same example, holding only the text after the prefix that it has in common with `base`.

        The example is returned unchanged if that prefix is too short to be worth sharing.
        """
        text = self.text
        limit = self.answers[0][0] if self.answers else len(text) - 1
        shared_length = count_common_characters(text, base, limit)
        if shared_length < MIN_SHARED_CHARACTERS:
            return self
        return self._replace(own_text=text[shared_length:], base=base, shared_length=shared_length)


class RawTokenExample(NamedTuple):
    """An example that its record gives as token ids."""

    ids: np.ndarray
    labels: np.ndarray | None = None  # None means that every token is learned.
    ids_as_in_file: bool = False  # `ids` is the file's entire cell, and can be read from there again.
    is_document: bool = False  # BOS and EOS are yet to be added.


RawExample = RawTextExample | RawTokenExample


def count_common_characters(first: str, second: str, limit: int | None = None) -> int:
    """Return the length of the prefix that two texts have in common, up to `limit`.

    It bisects, which leaves the comparing of characters to C.
    """
    low = 0
    high = min(len(first), len(second))
    if limit is not None:
        high = min(high, limit)
    while low < high:
        middle = (low + high + 1) // 2
        if first.startswith(second[low:middle], low):
            low = middle
        else:
            high = middle - 1
    return low


def find_span(text: str, part: str) -> Span:
    """Return where `part`, without the white space around it, is in `text`, or NO_SPAN if it is not there."""
    part = part.strip()
    # The search is from the right, because a short context may also occur in a chat template's opening words.
    start = text.rfind(part)
    if start < 0 or not part:
        return NO_SPAN
    return start, start + len(part)
