"""Finds the regular patterns in how heads are dealt to the ranks, so that one strided copy can serve many ranks."""

from functools import cache
from itertools import groupby
from typing import NamedTuple

from torch import Tensor


class HeadPattern(NamedTuple):
    """Evenly spaced ranges of heads that go to consecutive ranks. The same range may go to several ranks."""

    first: range  # The first range of heads. All others have the same length.
    stride: int  # From the start of one range to the start of the next.
    ranges: int  # The number of ranges.
    copies: int  # The number of ranks that get each range.

    @property
    def stop(self) -> int:
        """The end of the last range."""
        return self.first.stop + (self.ranges - 1) * self.stride

    def select(self, values: Tensor) -> Tensor:
        """Return these heads of `values`, [tokens, all heads, dim], as a view of [ranges, tokens, heads, dim]."""
        windows = values[:, self.first.start : self.stop].unfold(1, len(self.first), self.stride)
        return windows.permute(1, 0, 3, 2)


@cache
def head_patterns(heads_by_rank: tuple[range, ...]) -> tuple[HeadPattern, ...]:
    """Cover the ranks that have any heads, in order, with few patterns. For most models a single one is enough."""
    patterns: list[HeadPattern] = []
    for heads, ranks in groupby(filter(None, heads_by_rank)):
        copies = len(list(ranks))
        if patterns and (longer := _extended(patterns[-1], heads, copies)):
            patterns[-1] = longer
        else:
            patterns.append(HeadPattern(heads, stride=len(heads), ranges=1, copies=copies))
    return tuple(patterns)


def _extended(pattern: HeadPattern, heads: range, copies: int) -> HeadPattern | None:
    """Return the pattern with `heads` as its next range, or None if they do not continue it."""
    stride = heads.stop - pattern.stop
    same_shape = len(heads) == len(pattern.first) and copies == pattern.copies
    evenly_spaced = pattern.ranges == 1 or stride == pattern.stride
    if same_shape and evenly_spaced and stride >= len(heads):
        return pattern._replace(stride=stride, ranges=pattern.ranges + 1)
    return None
