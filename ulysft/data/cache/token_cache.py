"""The token cache: a table that describes a source's examples, and flat arrays of their tokens and labels."""

import json
import math
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ulysft.batch import IGNORE
from ulysft.data.cache.checked_array import CheckedArray
from ulysft.data.sources.files import SourceFile
from ulysft.data.sources.readers import open_index
from ulysft.data.sources.records import BINARY_FILE_REASON, EMPTY_FILE_REASON
from ulysft.tasks.base import Column
from ulysft.units import format_count

TOKEN_DTYPE = np.dtype("<i4")  # Both tokens and labels are stored as this type.
IN_PLACE = -1  # As `tokens_start`: the ids are not cached, and are read from row `line` of the source itself.
LABELS_ARE_IDS = -1  # As `labels_start`: no labels are stored, as each token from `first` to `stop` is its own label.
NO_TURN = -1

# An entry of the table of examples.
EXAMPLE = np.dtype(
    [
        ("file", "<i4"),
        ("line", "<i8"),
        ("offset", "<i8"),  # This tells apart the records of a JSON array that share a line.
        ("part", "<i4"),  # The example's index in its record. A record's examples are neighbors in the table.
        ("split", "u1"),  # The split that the record or its file names, if any.
        ("length", "<i4"),
        ("first", "<i4"),  # Every supervised token is in first..stop.
        ("stop", "<i4"),
        ("targets", "<i4"),
        ("borrowed", "<i4"),  # This many leading tokens are stored only once, for all examples that begin with them.
        ("borrowed_start", "<i8"),  # Where those are in `TokenCache.tokens`.
        ("tokens_start", "<i8"),  # Where the example's other tokens lie, or IN_PLACE.
        ("labels_start", "<i8"),  # Where the labels of first..stop are in `TokenCache.labels`, or LABELS_ARE_IDS.
        ("add_bos", "?"),  # Whether to put BOS and EOS around ids that are read in place.
        ("add_eos", "?"),
        ("record_prefix", "<i4"),  # The length of the prefix that the record's examples can share.
        ("group", "<i8"),  # The first of the examples, of any record, that share a prefix with this one.
        ("group_prefix", "<i4"),  # The length of that prefix.
        ("trimmed", "<i4"),  # The number of tokens that data.overlong=trim_context has cut.
        ("document", "<u8"),  # Examples with the same value must stay on one side of the evaluation split.
        ("digest", "<u8"),  # A hash of the tokens and the labels.
        ("generated", "?"),  # `ulysft generate` wrote its answer.
    ]
)
# An example's place in the prefix tree of data.share_context=tree. In such a cache, an example borrows its leading
# tokens from its `lender`, and its supervised tokens are those of its turns.
LINK = np.dtype(
    [
        ("place", "<i8"),  # The example's index when all are sorted by their tokens, which is depth first.
        ("common", "<i4"),  # How many leading tokens it has in common with the example before it in that order.
        ("lender", "<i8"),  # The example that stores the last of its borrowed tokens.
        ("last_turn", "<i8"),
    ]
)
# A turn is a span of supervised tokens. It is stored once for all examples that agree up to its end.
TURN = np.dtype(
    [
        ("start", "<i4"),
        ("stop", "<i4"),
        ("previous", "<i8"),  # The turn before it, or NO_TURN.
        ("holder", "<i8"),  # The first example, in the order by tokens, whose tokens agree with it up to `stop`.
    ]
)

ALSO_EVALUATED_REASON = "also in the evaluation data"
ALSO_EVALUATED_MESSAGE = (
    "The evaluation data has the same example, the same conversation with more or fewer turns, or the prompt of this "
    "generated answer."
)
GROUP_ALSO_EVALUATED_MESSAGE = "The evaluation data has a rollout of the same group."
TOO_LONG_REASON = "too long"
IDENTICAL_PAIR_REASON = "identical pair"
UNIFORM_GROUP_REASON = "no differences in its group"
UNIFORM_GROUP_MESSAGE = "Its group has only one rollout, or all of its rollouts scored the same, so it teaches nothing."
_REASONS_THAT_COUNT_EXAMPLES = (ALSO_EVALUATED_REASON, TOO_LONG_REASON, IDENTICAL_PAIR_REASON, UNIFORM_GROUP_REASON)

# A drop's reason is stored in the token cache, and is a key in the output of `ulysft prepare --json`, so it must not
# change. Messages use these words for the reasons that do not explain themselves.
_REASON_WORDINGS = {
    "no known shape": "unrecognized format",
    "broken JSON": "invalid JSON",
    "broken text": "invalid text encoding",
    "choices not shown": "choices missing from the prompt",
    "false label": "answer labeled as bad",
    "lengths differ": "list of the wrong length",
    "media": "has an image, audio or video",
    "no arguments": "tool call without arguments",
    "no marker": "no answer marker",
    "no text": "turn without text",
    "not text": "content that is not text",
    "nothing supervised": "no supervised tokens",
    "outside the vocabulary": "token id outside the vocabulary",
    "rewritten turns": "turns rewritten by the chat template",
    "several markers": "several answer markers",
    "thinking twice": "conflicting thinking",
    "unclear flag": "unsupported loss flag",
    "weight": "unsupported loss weight",
    "wrong type": "field of the wrong type",
    IDENTICAL_PAIR_REASON: "chosen and rejected are identical",
    UNIFORM_GROUP_REASON: "no other rollout of the group scored differently",
}

_MAX_OPEN_FILES = 256  # Each file that is read in place holds a file descriptor.
_SECONDS_BETWEEN_FILE_CHECKS = 1.0  # A row can have thousands of examples, so a file is not checked for each.


class Tree(NamedTuple):
    """The prefix tree of a cache's examples. Only a cache for data.share_context=tree has one."""

    links: np.ndarray  # A LINK for each example.
    turns: np.ndarray  # The TURN entries that the links refer to.

    def turns_of(self, example: int) -> Iterator[tuple[int, int]]:
        """Yield the start and the stop of each turn of an example, from the last to the first."""
        turn = int(self.links["last_turn"][example])
        while turn != NO_TURN:
            start, stop, turn, _ = self.turns[turn].item()
            yield start, stop


class StoredRecords(NamedTuple):
    """Fields of the record that each example came from.

    A task that `keeps_records` has all fields here. Any other has the labels, and the annotations of evaluation data.
    """

    text: CheckedArray  # The records as JSON, one after another.
    ends: np.ndarray

    def fields_of(self, example: int) -> dict[str, Any]:
        start = self.ends[example - 1] if example else 0
        return json.loads(self.text[start : self.ends[example]].tobytes())


class Drop(NamedTuple):
    """A record or an example that is left out. Drops are counted by their `reason`."""

    file: int
    line: int
    reason: str
    message: str


def describe_drop_reason(reason: str) -> str:
    """Return the words with which messages give a drop's `reason`."""
    return _REASON_WORDINGS.get(reason, reason)


def describe_drops(counts: dict[str, int]) -> str:
    """Describe the count of each reason, as in "2 examples (too long), 1 record (empty answer)"."""
    descriptions = []
    for reason, count in counts.items():
        if reason in (BINARY_FILE_REASON, EMPTY_FILE_REASON):
            descriptions.append(format_count(count, reason))
            continue
        noun = "example" if reason in _REASONS_THAT_COUNT_EXAMPLES else "record"
        descriptions.append(f"{format_count(count, noun)} ({describe_drop_reason(reason)})")
    return ", ".join(descriptions)


@dataclass
class TokenCache:
    """The tokenized examples of a source, mapped from disk or held in memory. An example is its index in `table`."""

    table: np.ndarray  # An EXAMPLE for each example.
    tokens: np.ndarray | CheckedArray
    labels: np.ndarray | CheckedArray
    files: list[SourceFile]
    bos_id: int | None
    eos_id: int | None
    task_columns: Mapping[str, np.ndarray | CheckedArray]  # The values of each of the task's columns, in table order.
    tree: Tree | None = None
    records: StoredRecords | None = None
    _open_indexes: dict[int, Any] = field(default_factory=dict)
    _last_checked: dict[int, float] = field(
        default_factory=dict
    )  # When each file that is read in place was last checked.

    def source(self, example: int) -> str:
        """Return the file and the line that an example came from, for a message."""
        entry = self.table[example]
        return self.files[entry["file"]].record_location(int(entry["line"]))

    def source_indexes(self, examples: np.ndarray) -> np.ndarray:
        """Return the index in `data.train` or `data.eval` of the source that each example came from."""
        return np.array([file.entry for file in self.files])[self.table["file"][examples]]

    def too_long_drops(self, mask: np.ndarray) -> Iterator[Drop]:
        for entry in self.table[mask]:
            message = f"The example has {entry['length']:,} tokens."
            yield Drop(int(entry["file"]), int(entry["line"]), TOO_LONG_REASON, message)

    def drops(self, mask: np.ndarray, reason: str, message: str) -> Iterator[Drop]:
        for entry in self.table[mask]:
            yield Drop(int(entry["file"]), int(entry["line"]), reason, message)

    def ids(self, example: int, start: int = 0, stop: int | None = None) -> np.ndarray:
        """Return an example's tokens from `start` to `stop`. The result is a view if they are stored in one place."""
        entry = self.table[example]
        length = int(entry["length"])
        stop = length if stop is None else min(stop, length)
        tokens_start = int(entry["tokens_start"])
        if tokens_start == IN_PLACE:
            return self._read_in_place(entry, start, stop)
        borrowed = int(entry["borrowed"])
        if start >= borrowed:
            return self.tokens[tokens_start + start - borrowed : tokens_start + stop - borrowed]
        if self.tree is not None:
            return self._read_from_lenders(self.tree, example, start, stop)
        borrowed_start = int(entry["borrowed_start"])
        prefix = self.tokens[borrowed_start + start : borrowed_start + min(stop, borrowed)]
        if stop <= borrowed:
            return prefix
        return np.concatenate([prefix, self.tokens[tokens_start : tokens_start + stop - borrowed]])

    def labels_of(self, example: int, start: int = 0, stop: int | None = None) -> np.ndarray:
        """Return the unshifted labels of tokens `start` to `stop`. Past the example's end they are IGNORE."""
        if stop is None:
            stop = int(self.table["length"][example])
        labels = self._stored_labels(example, start, stop)
        if self.tree is None:
            return labels
        is_supervised = np.zeros(len(labels), bool)
        for turn_start, turn_stop in self.tree.turns_of(example):
            is_supervised[max(0, turn_start - start) : max(0, turn_stop - start)] = True
        return np.where(is_supervised, labels, IGNORE)

    def possible_labels(self, example: int, start: int, stop: int) -> np.ndarray:
        """Return the label that each token has if this example, or another that shares the token, supervises it."""
        ids = self.ids(example, start, stop)
        if self.table["labels_start"][example] == LABELS_ARE_IDS:
            return ids
        labels = self._stored_labels(example, start, stop)
        return np.where(labels == IGNORE, ids, labels)

    def supervised_spans(self, example: int) -> list[list[int]]:
        """Return the start and the stop of each span of supervised tokens. This is for a cache without a tree."""
        entry = self.table[example]
        first, stop = int(entry["first"]), int(entry["stop"])
        labels_start = int(entry["labels_start"])
        if labels_start == LABELS_ARE_IDS:
            return [[first, stop]]
        is_supervised = np.zeros(stop - first + 2, bool)  # The unsupervised ends give every span two edges.
        is_supervised[1:-1] = self.labels[labels_start : labels_start + stop - first] != IGNORE
        (edges,) = (is_supervised[1:] != is_supervised[:-1]).nonzero()
        return (first + edges).reshape(-1, 2).tolist()

    def column_values(self, column: Column, example: int) -> np.ndarray:
        """Return an example's values for a task's column: just one, or one for each of its supervised tokens."""
        values = self.task_columns[column.name]
        if column.per == "example":
            return values[example : example + 1]
        return values[self._targets_before[example] : self._targets_before[example + 1]]

    @cached_property
    def _targets_before(self) -> np.ndarray:
        """The number of targets in all earlier examples, for each example and for the table's end."""
        return np.append(0, np.cumsum(self.table["targets"], dtype=np.int64))

    def _stored_labels(self, example: int, start: int, stop: int) -> np.ndarray:
        """Return the labels of tokens `start` to `stop` as the table gives them, whatever a tree's turns say."""
        entry = self.table[example]
        labels = np.full(stop - start, IGNORE, np.int64)
        overlap_start = max(start, int(entry["first"]))
        overlap_stop = min(stop, int(entry["stop"]))
        if overlap_start >= overlap_stop:
            return labels
        if entry["labels_start"] == LABELS_ARE_IDS:
            overlap = self.ids(example, overlap_start, overlap_stop)
        else:
            offset = int(entry["labels_start"] - entry["first"])
            overlap = self.labels[offset + overlap_start : offset + overlap_stop]
        labels[overlap_start - start : overlap_stop - start] = overlap
        return labels

    def _read_from_lenders(self, tree: Tree, example: int, start: int, stop: int) -> np.ndarray:
        """Collect tokens from the back, along the chain of examples that each borrow from the next."""
        borrowed = self.table["borrowed"]
        parts = [np.empty(0, np.int32)]
        while start < stop:
            part_start = max(start, int(borrowed[example]))
            if part_start < stop:
                parts.append(self.ids(example, part_start, stop))
                stop = part_start
            example = int(tree.links["lender"][example])
        return np.concatenate(parts[::-1])

    def _read_in_place(self, entry: np.void, start: int, stop: int) -> np.ndarray:
        """Read an example's tokens from its source file, and add the BOS and EOS that the file lacks."""
        stored_ids = self._open_index(int(entry["file"])).ids(int(entry["line"]) - 1)
        bos_count = 1 if entry["add_bos"] else 0
        ids = stored_ids[max(0, start - bos_count) : max(0, stop - bos_count)]
        bos = [self.bos_id] if entry["add_bos"] and start == 0 < stop else []
        eos = [self.eos_id] if entry["add_eos"] and start < stop == entry["length"] else []
        if not bos and not eos:
            return ids
        return np.concatenate([np.array(bos, np.int64), ids, np.array(eos, np.int64)])

    def _open_index(self, file_index: int) -> Any:
        """Return the reader's index of a file that is read in place, unless the file was modified during the run."""
        file = self.files[file_index]
        if self._last_checked.get(file_index, -math.inf) < time.monotonic() - _SECONDS_BETWEEN_FILE_CHECKS:
            file.require_unmodified()
            self._last_checked[file_index] = time.monotonic()
        if file_index not in self._open_indexes:
            if len(self._open_indexes) >= _MAX_OPEN_FILES:
                oldest = next(iter(self._open_indexes))
                del self._open_indexes[oldest]
            self._open_indexes[file_index] = open_index(file)
        return self._open_indexes[file_index]
