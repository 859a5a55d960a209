"""Tokenizes texts whole, and finds the tokens that hold given characters.

Tracking every token's characters takes a quarter of the tokenizer's time, and only an answer's are needed. So a long
text is tokenized without, and its end once more with them. They are used only if both runs end in the same tokens.
"""

from bisect import bisect_left, bisect_right
from typing import Any, NamedTuple

from tokenizers import Encoding, Tokenizer

from ulysft.data.examples.shapes import Span, TextDraft

LEAD_IN = 100  # characters before the answer, in which the second run falls into step with the first
MAX_END_SHARE = 1 / 8


class Tokenized(NamedTuple):
    """`end` knows the characters of the last tokens. It counts them from character `cut`."""

    ids: list[int]
    end: Encoding
    cut: int = 0

    def overlapping(self, span: Span) -> Span:
        """The tokens that hold a character of `span`."""
        # Bisecting spares a Python tuple for each token of a long document.
        offsets: Any = self.end.token_to_chars
        tokens, before = range(len(self.end)), len(self.ids) - len(self.end)
        first = bisect_right(tokens, span[0] - self.cut, key=lambda token: offsets(token)[1])
        stop = bisect_left(tokens, span[1] - self.cut, first, key=lambda token: offsets(token)[0])
        return before + first, before + stop


def tokenize(backend: Tokenizer, drafts: list[TextDraft], *, find_context: bool) -> list[Tokenized]:
    """Each draft's answers can be looked up in its result; with `find_context`, any of its characters."""
    cuts = [0 if find_context else _cut(draft) for draft in drafts]
    texts = [draft.text for draft, cut in zip(drafts, cuts, strict=True) if cut]
    wholes = iter(backend.encode_batch_fast(texts, add_special_tokens=False))
    ends = [draft.text[cut:] for draft, cut in zip(drafts, cuts, strict=True)]
    found = []
    for draft, cut, end in zip(drafts, cuts, backend.encode_batch(ends, add_special_tokens=False), strict=True):
        result = Tokenized((next(wholes) if cut else end).ids, end, cut)
        if cut and draft.answers and not _in_step(result, draft.answers[0]):
            result = Tokenized(result.ids, backend.encode(draft.text, add_special_tokens=False))
        found.append(result)
    return found


def _cut(draft: TextDraft) -> int:
    """The character from which offsets are tracked."""
    if not draft.answers:
        return len(draft.text)
    cut = draft.answers[0][0] - LEAD_IN
    return cut if len(draft.text) - cut <= MAX_END_SHARE * len(draft.text) else 0


def _in_step(result: Tokenized, answer: Span) -> bool:
    """Whether both runs have the same tokens from two before the answer on."""
    count = len(result.ids) - result.overlapping(answer)[0] + 2
    return count < len(result.end) and result.ids[-count:] == result.end.ids[-count:]
