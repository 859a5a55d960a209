"""The examples of a source: a table that describes them, and flat arrays of their tokens and labels."""

import math
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ulysft.batch import IGNORE
from ulysft.data.cache.checked_array import CheckedArray
from ulysft.data.sources.files import SourceFile
from ulysft.data.sources.readers import open_index
from ulysft.data.sources.records import Columns

IN_PLACE = -1  # as `tail_at`: the ids are row `line` of the source itself
OWN_IDS = -1  # as `labels_at`: the labels are the ids

EXAMPLE = np.dtype(
    [
        ("file", "<i4"),
        ("line", "<i8"),
        ("offset", "<i8"),  # tells apart the records of a JSON array that share a line
        ("part", "<i4"),  # a record's examples lie together, from part 0
        ("split", "u1"),
        ("length", "<i4"),
        ("first", "<i4"),  # first..stop holds every supervised token
        ("stop", "<i4"),
        ("targets", "<i4"),
        ("head", "<i4"),  # so many leading tokens lie at `head_at`, once for all that share them
        ("head_at", "<i8"),
        ("tail_at", "<i8"),
        ("labels_at", "<i8"),
        ("add_bos", "?"),  # around ids that are read in place
        ("add_eos", "?"),
        ("trunk", "<i4"),  # what the record's examples can share
        ("group", "<i8"),  # the first example of those that share a trunk with this one
        ("group_trunk", "<i4"),
        ("trimmed", "<i4"),
        ("document", "<u8"),  # the same for examples that must stay on one side of the evaluation split
        ("digest", "<u8"),
    ]
)
# Only a store for data.share_context=tree has these two. There `head` counts the tokens that an example has from its
# `base`, and the supervised tokens are those of its turns.
LINK = np.dtype(
    [
        ("place", "<i8"),  # in the order by tokens, which is depth first
        ("common", "<i4"),  # the leading tokens that it has in common with the example before it in that order
        ("base", "<i8"),  # the example that holds the last token of its head
        ("turn", "<i8"),  # its last
    ]
)
# A run of supervised tokens, once for the examples that agree up to its end.
TURN = np.dtype(
    [
        ("start", "<i4"),
        ("stop", "<i4"),
        ("before", "<i8"),  # the turn before it, or NO_TURN
        ("holder", "<i8"),  # the first example, in the order by tokens, that agrees with it up to `stop`
    ]
)
NO_TURN = -1
# The reason and the message of a `Drop`.
ALSO_EVALUATED = "also in the evaluation data", "The evaluation data has this example, or one with more or fewer turns."


class Tree(NamedTuple):
    links: np.ndarray  # for each example
    turns: np.ndarray

    def turns_of(self, example: int) -> Iterator[tuple[int, int]]:
        """From its last."""
        turn = int(self.links["turn"][example])
        while turn != NO_TURN:
            start, stop, turn, _ = self.turns[turn].item()
            yield start, stop


class Drop(NamedTuple):
    file: int
    line: int
    reason: str
    message: str


def content_of(table: np.ndarray) -> bytes:
    """What a store's `content` is the digest of."""
    return np.stack([table[name].astype("<u8") for name in ("digest", "part", "split")], 1).tobytes()


def describe_drops(counts: dict[str, int]) -> str:
    return ", ".join(f"{count:,} {reason}" for reason, count in counts.items())


class Chunk(NamedTuple):
    """The examples of some records, with offsets that count from its own beginning."""

    table: np.ndarray
    tokens: np.ndarray
    labels: np.ndarray
    drops: list[Drop]
    stops: set[int]
    tokenized: bool
    unused: Counter[str]  # the records that have each field that no shape has taken
    notes: Counter[str]

    def placed(self, examples: int, tokens: int, labels: int) -> np.ndarray:
        """The table as it reads after so many examples, tokens and labels."""
        table = self.table.copy()
        table["group"] = examples + np.arange(len(table)) - table["part"]
        table["head_at"] += tokens
        table["tail_at"][table["tail_at"] != IN_PLACE] += tokens
        table["labels_at"][table["labels_at"] != OWN_IDS] += labels
        return table


def joined(chunks: list[Chunk]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The table, tokens and labels of a store in memory."""
    sizes = np.array([(0, 0, 0), *((len(chunk.table), len(chunk.tokens), len(chunk.labels)) for chunk in chunks)])
    return (
        np.concatenate([chunk.placed(*before) for chunk, before in zip(chunks, sizes.cumsum(0), strict=False)]),
        np.concatenate([chunk.tokens for chunk in chunks]),
        np.concatenate([chunk.labels for chunk in chunks]),
    )


@dataclass
class TokenCache:
    table: np.ndarray
    tokens: np.ndarray | CheckedArray
    labels: np.ndarray | CheckedArray
    files: list[SourceFile]
    columns: Columns
    bos_id: int | None
    eos_id: int | None
    tree: Tree | None = None
    _opened: dict[int, Any] = field(default_factory=dict)
    _checked: dict[int, float] = field(default_factory=dict)  # when each file that is read in place was last checked

    def source(self, example: int) -> str:
        row = self.table[example]
        return self.files[row["file"]].place(int(row["line"]))

    def entries(self, examples: np.ndarray) -> np.ndarray:
        """The place of each one's source in `data.train`."""
        return np.array([file.entry for file in self.files])[self.table["file"][examples]]

    def too_long(self, which: np.ndarray) -> Iterator[Drop]:
        for row in self.table[which]:
            yield Drop(int(row["file"]), int(row["line"]), "too long", f"The example has {row['length']:,} tokens.")

    def also_evaluated(self, which: np.ndarray) -> Iterator[Drop]:
        for row in self.table[which]:
            yield Drop(int(row["file"]), int(row["line"]), *ALSO_EVALUATED)

    def ids(self, example: int, start: int = 0, stop: int | None = None) -> np.ndarray:
        """Tokens `start` to `stop`, as a view where they lie in one place."""
        row = self.table[example]
        length, head, tail_at = int(row["length"]), int(row["head"]), int(row["tail_at"])
        stop = length if stop is None else min(stop, length)
        if tail_at == IN_PLACE:
            return self._in_place(row, start, stop)
        if start >= head:
            return self.tokens[tail_at + start - head : tail_at + stop - head]
        if self.tree is not None:
            return self._from_bases(self.tree, example, start, stop)
        shared = self.tokens[row["head_at"] + start : row["head_at"] + min(stop, head)]
        return shared if stop <= head else np.concatenate([shared, self.tokens[tail_at : tail_at + stop - head]])

    def labels_of(self, example: int, start: int = 0, stop: int | None = None) -> np.ndarray:
        """The unshifted labels of tokens `start` to `stop`. Past the example's end they are IGNORE."""
        stop = int(self.table["length"][example]) if stop is None else stop
        labels = self._listed_labels(example, start, stop)
        if self.tree is None:
            return labels
        supervised = np.zeros(len(labels), bool)
        for low, high in self.tree.turns_of(example):
            supervised[max(0, low - start) : max(0, high - start)] = True
        return np.where(supervised, labels, IGNORE)

    def possible_labels(self, example: int, start: int, stop: int) -> np.ndarray:
        """The label of each of these tokens, if this example supervises it or another that shares it does."""
        ids = self.ids(example, start, stop)
        if self.table["labels_at"][example] == OWN_IDS:
            return ids
        return np.where((labels := self._listed_labels(example, start, stop)) == IGNORE, ids, labels)

    def _listed_labels(self, example: int, start: int, stop: int) -> np.ndarray:
        row = self.table[example]
        labels = np.full(stop - start, IGNORE, np.int64)
        low, high = max(start, int(row["first"])), min(stop, int(row["stop"]))
        if low < high and row["labels_at"] == OWN_IDS:
            labels[low - start : high - start] = self.ids(example, low, high)
        elif low < high:
            at = int(row["labels_at"] - row["first"])
            labels[low - start : high - start] = self.labels[at + low : at + high]
        return labels

    def _from_bases(self, tree: Tree, example: int, start: int, stop: int) -> np.ndarray:
        heads, parts = self.table["head"], [np.empty(0, np.int32)]
        while start < stop:
            if (head := max(start, int(heads[example]))) < stop:
                parts.append(self.ids(example, head, stop))
            example, stop = int(tree.links["base"][example]), min(stop, head)
        return np.concatenate(parts[::-1])

    def _in_place(self, row: np.void, start: int, stop: int) -> np.ndarray:
        file, lead = int(row["file"]), int(row["add_bos"])
        if self._checked.get(file, -math.inf) < time.monotonic() - 1:  # A row can have thousands of examples.
            self.files[file].require_unmodified()
            self._checked[file] = time.monotonic()
        if file not in self._opened:
            if len(self._opened) >= 256:  # each holds a file descriptor
                del self._opened[next(iter(self._opened))]
            self._opened[file] = open_index(self.files[file], self.columns)
        ids = self._opened[file].ids(int(row["line"]) - 1)[max(0, start - lead) : max(0, stop - lead)]
        before = [self.bos_id] if lead and start == 0 < stop else []
        after = [self.eos_id] if row["add_eos"] and start < stop == row["length"] else []
        return np.concatenate([np.array(before, np.int64), ids, np.array(after, np.int64)]) if before or after else ids
