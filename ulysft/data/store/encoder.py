"""Turns a batch of records into a chunk of the store. This is the work that is spread over the cores."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import xxhash

from ulysft.config import Config
from ulysft.data.examples.labels import Example, from_text, from_tokens, trim_context, trunk_length
from ulysft.data.examples.offsets import Tokenized, tokenize
from ulysft.data.examples.shapes import Draft, Shapes, TextDraft
from ulysft.data.examples.vocabulary import Vocabulary
from ulysft.data.sources.files import SourceFile
from ulysft.data.sources.records import EVAL, TRAIN, BadRecord, Record, parse_json, quote
from ulysft.data.sources.values import as_split, as_text, require_unicode
from ulysft.data.store.table import EXAMPLE, IN_PLACE, OWN_IDS, Chunk, Drop
from ulysft.tasks import TASKS, Task

# The tokenizer's output takes about 40 times the memory of its text, so batches are small.
BATCH_BYTES = 2**19
BATCH_RECORDS = 1024


class _Read(NamedTuple):
    record: Record
    split: int
    document: int
    drafts: Sequence[Draft]


def batched(records: Iterable[Record]) -> Iterator[list[Record]]:
    batch: list[Record] = []
    size = 0
    for record in records:
        batch.append(record)
        size += record.size
        if size >= BATCH_BYTES or len(batch) >= BATCH_RECORDS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


class Encoder:
    """`only` keeps the records of one split and the unmarked ones. `copy` keeps ids that could be read in place."""

    def __init__(
        self,
        config: Config,
        vocabulary: Vocabulary,
        max_positions: int,
        files: list[SourceFile],
        *,
        only: int | None = None,
        copy: bool = False,
    ) -> None:
        self.task, self.data = TASKS[config.task], config.data
        self.vocabulary, self.max_positions = vocabulary, max_positions
        self.files, self.only, self.copy = files, only, copy
        self.trims = config.data.overlong == "trim_context" and not self.task.cuts_documents
        self.shapes = Shapes(config, vocabulary)

    def __call__(self, records: list[Record]) -> Chunk:
        writer, reads = _ChunkWriter(self.task, self.vocabulary), []
        faults: list[tuple[Record, BadRecord]] = []
        for record in records:
            try:
                read = self._read(record)
            except BadRecord as fault:
                faults.append((record, fault))
                continue
            if self.only and read.split and read.split != self.only:
                reason = {TRAIN: "marked for training", EVAL: "marked for evaluation"}[read.split]
                writer.drops.append(Drop(record.file, record.line, reason, "It belongs to the other split."))
            else:
                reads.append(read)

        encodings = self._encode([draft for read in reads for draft in read.drafts if isinstance(draft, TextDraft)])
        for read in reads:
            mine = islice(encodings, sum(isinstance(draft, TextDraft) for draft in read.drafts))
            try:
                examples = [self._example(draft, mine) for draft in read.drafts]
                if self.trims:
                    trim_context(examples, self.task, self.data.seq_len, self.max_positions)
            except BadRecord as fault:
                faults.append((read.record, fault))
                for _ in mine:  # or the next record would get the rest of this one's tokens
                    pass
            else:
                writer.add(read, examples, in_place=self.files[read.record.file].in_place and not self.copy)

        writer.drops += [Drop(record.file, record.line, fault.reason, fault.message) for record, fault in faults]
        if faults and self.data.bad_records == "error":
            record, first = min(faults, key=lambda found: found[0][:2])
            where = f"{self.files[record.file].name}:{record.line}"
            raise first.at(where, " To leave such records out, set data.bad_records=skip.")
        return writer.chunk()

    def _read(self, record: Record) -> _Read:
        if isinstance(record.data, BadRecord):
            raise record.data
        found = parse_json(record.data) if isinstance(record.data, str) else record.data
        if not isinstance(found, dict):
            raise BadRecord("no known shape", f"The record is {quote(found)}.", "Make it an object with named fields.")
        fields = self.shapes.columns.pick(found)
        drafts = self.shapes.drafts(fields, found)
        for draft in drafts:
            if isinstance(draft, TextDraft):
                require_unicode(draft.text)
        document = 0
        if "context" in fields and ("qa" in fields or "question" in fields) and isinstance(drafts[0], TextDraft):
            context = as_text(fields["context"], "context").encode(errors="replace")
            document = xxhash.xxh3_64_intdigest(context) if context else 0
        return _Read(record, as_split(fields.get("split")) or self.files[record.file].split, document, drafts)

    def _encode(self, drafts: list[TextDraft]) -> Iterator[Tokenized]:
        start = size = 0
        for stop, draft in enumerate(drafts, 1):
            size += len(draft.text)
            if size >= 2 * BATCH_BYTES or stop == len(drafts):
                yield from tokenize(self.vocabulary.backend, drafts[start:stop], find_context=self.trims)
                start, size = stop, 0

    def _example(self, draft: Draft, encodings: Iterator[Tokenized]) -> Example:
        if isinstance(draft, TextDraft):
            return from_text(draft, next(encodings), self.task, self.vocabulary, self.trims)
        return from_tokens(draft, self.task, self.vocabulary)


class _ChunkWriter:
    def __init__(self, task: Task, vocabulary: Vocabulary) -> None:
        self.task, self.vocabulary = task, vocabulary
        self.rows: list[tuple[Any, ...]] = []
        self.tokens, self.labels = bytearray(), bytearray()
        self.drops: list[Drop] = []
        self.stops: set[int] = set()
        self.tokenized = False

    def add(self, read: _Read, examples: list[Example], in_place: bool) -> None:
        trunk = trunk_length(examples, self.task)
        head, head_at = (trunk if len(examples) > 1 else 0), len(self.tokens) // 4
        lead = examples[0].ids
        document = read.document or xxhash.xxh3_64_intdigest(lead[: trunk + 1 if trunk > 1 else None].tobytes())
        self.tokens += lead[:head].tobytes()
        for part, example in enumerate(examples):
            raw = example.ids.tobytes()
            digest = xxhash.xxh3_64_intdigest(raw, example.first << 32 | example.stop)
            tail_at, labels_at, added = IN_PLACE, OWN_IDS, example.added
            if not in_place or added is None:
                tail_at, added = len(self.tokens) // 4, (False, False)
                self.tokens += raw[4 * head :]
            if example.labels is not None:
                labels_at = len(self.labels) // 4
                self.labels += example.labels.tobytes()
                digest = xxhash.xxh3_64_intdigest(example.labels.tobytes(), digest)
            where = (read.record.file, read.record.line, read.record.offset, part, read.split)
            sizes = (len(example.ids), example.first, example.stop, 1 if self.task.scored else example.targets)
            stored = (head, head_at, tail_at, labels_at, *added)
            self.rows.append((*where, *sizes, *stored, trunk, 0, trunk, example.trimmed, document, digest))
        self.tokenized |= isinstance(read.drafts[0], TextDraft)
        last = int(lead[examples[0].stop - 1])
        if not self.task.scored and (isinstance(read.drafts[0], TextDraft) or last == self.vocabulary.eos_id):
            self.stops.add(last)

    def chunk(self) -> Chunk:
        tokens, labels = np.frombuffer(self.tokens, np.int32), np.frombuffer(self.labels, np.int32)
        return Chunk(np.array(self.rows, EXAMPLE), tokens, labels, sorted(self.drops), self.stops, self.tokenized)
