"""Examples that are still to be tokenized or checked. Those of one record hold the text that they share once."""

from typing import NamedTuple, Self

import numpy as np

Span = tuple[int, int]

MIN_SHARED = 1024  # characters; fewer are quicker to tokenize again


class RawTextExample(NamedTuple):
    """Its text is `base[:kept] + own`. Spans count the characters of that whole, and answers lie in `own`."""

    own: str
    answers: list[Span] | None  # None: all of it
    context: Span = (0, 0)  # what `trim_context` may cut
    templated: bool = False  # the template wrote the special tokens; otherwise BOS and EOS are yet to come
    document: bool = False  # it begins with BOS, whatever the tokenizer's habit
    base: str = ""
    kept: int = 0

    @property
    def text(self) -> str:
        return self.base[: self.kept] + self.own

    def on(self, base: str) -> Self:
        """The same example, holding only what `base` does not begin with."""
        text = self.text
        kept = common_start(text, base, self.answers[0][0] if self.answers else len(text) - 1)
        return self._replace(own=text[kept:], base=base, kept=kept) if kept >= MIN_SHARED else self


class RawTokenExample(NamedTuple):
    """An example that came as ids."""

    ids: np.ndarray
    labels: np.ndarray | None = None  # None: all of it
    untouched: bool = False  # `ids` is the file's whole cell, and can be read from there again
    document: bool = False  # BOS and EOS are yet to come


RawExample = RawTextExample | RawTokenExample


def common_start(a: str, b: str, most: int | None = None) -> int:
    """How many characters both begin with. Halving leaves the comparing to C."""
    low, high = 0, min(len(a), len(b), len(a) if most is None else most)
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if a.startswith(b[low:middle], low) else (low, middle - 1)
    return low


def span_of(text: str, part: str) -> Span:
    # From the right: a short context may also occur in the template's own opening words.
    start = text.rfind(part := part.strip())
    return (start, start + len(part)) if start >= 0 and part else (0, 0)
