"""Finds the tokens that precede a token in its own example, in a micro-batch of packed examples and trees.

A token's *path* is the tokens of its shared prefixes and of its own segment, up to the token itself. Tokens are known
by their index in the micro-batch.
"""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from ulysft.batch import Segment, position_offsets

# This stands for a token before the start of an example.
NO_TOKEN = -1


class Paths:
    """Tables with an int32 entry for each token of a micro-batch. They are built on the device, without waiting for it.

    Each table has one more entry at its end, so that `NO_TOKEN` can be looked up too. Padding is on no path but its
    own.
    """

    def __init__(self, segments: Sequence[Segment], token_count: int, device: torch.device) -> None:
        used_tokens = segments[-1].stop if segments else 0
        subtree_stops = [segment.stop for segment in segments]
        for index in reversed(range(len(segments))):
            if (parent := segments[index].trunk) is not None:
                subtree_stops[parent] = max(subtree_stops[parent], subtree_stops[index])
        rows = []
        for segment, offset, subtree_stop in zip(segments, position_offsets(segments), subtree_stops, strict=True):
            token_before = NO_TOKEN if segment.trunk is None else segments[segment.trunk].stop - 1
            rows.append((segment.start, offset, token_before, subtree_stop))
        lengths = [segment.length for segment in segments]
        for padding in range(used_tokens, token_count + 1):
            rows.append((padding, -padding, NO_TOKEN, padding + 1))
            lengths.append(1)

        tokens = torch.arange(token_count + 1, dtype=torch.int32, device=device)
        starts, offsets, tokens_before, stops = _repeat_rows(rows, lengths, device).unbind(1)
        self.positions = tokens + offsets  # The number of tokens before each token on its path.
        # Trees are laid out depth first. So token j is on the path of token i exactly if j <= i < subtree_stops[j].
        self.subtree_stops = stops.contiguous()
        # Entry k of this list holds, for each token, the token that is 2**k steps before it.
        self._jumps = [torch.where(tokens == starts, tokens_before, tokens - 1)]

    def last_tokens(self, tokens: Tensor, count: int) -> Tensor:
        """Return the last `count` tokens of each token's path in a new dimension, from the token itself backwards."""
        found = tokens[..., None]
        level = 0
        while found.shape[-1] < count:
            if level == len(self._jumps):
                self._jumps.append(self._jumps[-1][self._jumps[-1]])
            missing = count - found.shape[-1]
            found = torch.cat([found, self._jumps[level][found[..., :missing]]], dim=-1)
            level += 1
        return found


class Groups:
    """The complete groups of a micro-batch, if every path is cut into groups of `size` tokens from its start.

    A group is known by its last token. So a group that straddles a fork exists once in each branch.
    """

    def __init__(self, segments: Sequence[Segment], size: int, device: torch.device) -> None:
        self._segment_stops = [segment.stop for segment in segments]
        self._ends_by_segment = [
            range(segment.start + (-1 - segment.start - offset) % size, segment.stop, size)
            for segment, offset in zip(segments, position_offsets(segments), strict=True)
        ]
        self._counts_before = [0, *accumulate(map(len, self._ends_by_segment))]
        self._root_starts: list[int] = []
        for segment in segments:
            self._root_starts.append(segment.start if segment.trunk is None else self._root_starts[segment.trunk])
        self.ends = tokens_of_ranges(self._ends_by_segment, device)  # The groups' last tokens, in ascending order.

    def candidates(self, first_token: int, last_token: int) -> range:
        """Return a range of indexes into `ends` that has every group on the paths of these tokens and those between."""
        segment = bisect_left(self._segment_stops, first_token + 1)
        root_start = self._root_starts[segment] if segment < len(self._root_starts) else first_token
        return range(self.count_before(root_start), self.count_before(last_token + 1))

    def count_before(self, token: int) -> int:
        """Return the number of groups that end before this token."""
        segment = bisect_left(self._segment_stops, token)
        if segment == len(self._segment_stops):
            return self._counts_before[-1]
        return self._counts_before[segment] + bisect_left(self._ends_by_segment[segment], token)


def as_slice(indexes: range) -> slice:
    """Return the slice of these consecutive indexes. Indexing a tensor with the range itself would copy it."""
    return slice(indexes.start, indexes.stop)


def chunks_of(count: int, length: int, device: torch.device) -> list[slice]:
    """Cut `count` items into chunks of this length. A memory trace gets only the last few, which show the peak."""
    starts = range(0, count, length)
    return [slice(start, min(start + length, count)) for start in (starts[-3:] if device.type == "meta" else starts)]


def tokens_of_ranges(ranges: Sequence[range], device: torch.device) -> Tensor:
    """Return the numbers of all these ranges in one int32 tensor. The host's work does not grow with their lengths."""
    lengths = [len(tokens) for tokens in ranges]
    rows = [
        (tokens.start, tokens.step, first_row)
        for tokens, first_row in zip(ranges, accumulate([0, *lengths]), strict=False)
    ]
    if not sum(lengths):
        return torch.empty(0, dtype=torch.int32, device=device)
    starts, steps, first_rows = _repeat_rows(rows, lengths, device).unbind(1)
    return starts + steps * (torch.arange(sum(lengths), dtype=torch.int32, device=device) - first_rows)


def _repeat_rows(rows: Sequence[tuple[int, ...]], counts: Sequence[int], device: torch.device) -> Tensor:
    """Return a table on the device in which each of the rows is repeated so many times."""
    table = torch.tensor(rows, dtype=torch.int32).to(device, non_blocking=True)
    repeats = torch.tensor(counts).to(device, non_blocking=True)
    return table.repeat_interleave(repeats, dim=0, output_size=sum(counts))
