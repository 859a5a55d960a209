"""Turns a batch of records into a chunk of the store. This is the work that is spread over the cores."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeGuard

import numpy as np
import xxhash

from ulysft.config import Config
from ulysft.data.cache.evaluated import EvaluatedExamples
from ulysft.data.cache.token_cache import ALSO_EVALUATED, EXAMPLE, IN_PLACE, OWN_IDS, Chunk, Drop
from ulysft.data.formats.registry import ParsedRecord, RecordParser
from ulysft.data.raw_examples import RawExample, RawTextExample, RawTokenExample
from ulysft.data.sources.files import SourceFile
from ulysft.data.sources.records import EVAL, TRAIN, BadRecord, Record, parse_json, quote
from ulysft.data.sources.values import require_unicode
from ulysft.data.tokenization.labels import (
    Example,
    align_answers,
    common_prefix,
    from_text,
    from_tokens,
    trim_context,
    trunk_length,
)
from ulysft.data.tokenization.offsets import Tokenized, tokenize
from ulysft.data.tokenization.splicing import RecentTexts, SharedText
from ulysft.data.tokenization.vocabulary import Vocabulary
from ulysft.pretrained.model_config import Pretrained
from ulysft.tasks import Task

# The tokenizer's output takes about 40 times the memory of its text, so batches are small.
BATCH_BYTES = 2**19
BATCH_RECORDS = 1024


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
    """`only` keeps the records of one split and the unmarked ones. `copy` keeps ids that could be read in place.

    Examples that overlap the `evaluated` ones are left out.
    """

    def __init__(
        self,
        config: Config,
        vocabulary: Vocabulary,
        pretrained: Pretrained,
        files: list[SourceFile],
        *,
        only: int | None = None,
        copy: bool = False,
        evaluated: EvaluatedExamples | None = None,
    ) -> None:
        self.task, self.data = config.get_task(), config.data
        self.vocabulary = vocabulary
        self.max_positions, self.rope_switch = pretrained.max_positions, pretrained.rope_switch
        self.files, self.only, self.copy = files, only, copy
        self.began_in_format_1 = config.began_in_format_1
        self._evaluated = evaluated
        self.trims = config.data.overlong == "trim_context" and not self.task.cuts_documents
        self.makes_tree = config.data.share_context == "tree" and not self.task.cuts_documents
        self.shapes = RecordParser(config, vocabulary, self.trims)
        self._recent = RecentTexts()

    def __call__(self, records: list[Record]) -> Chunk:
        writer = _ChunkWriter(self.task, self.vocabulary)
        reads: list[tuple[Record, ParsedRecord]] = []
        faults: list[tuple[Record, BadRecord]] = []
        for record in records:
            for read in self._reads(record):
                if isinstance(read, BadRecord):
                    faults.append((record, read))
                elif self.only and read.split and read.split != self.only:
                    reason = {TRAIN: "marked for training", EVAL: "marked for evaluation"}[read.split]
                    writer.drops.append(Drop(record.file, record.line, reason, "It belongs to the other split."))
                else:
                    reads.append((record, read))

        encodings = self._encode([draft for _, read in reads for draft in read.drafts if _stands_alone(draft)])
        for record, read in reads:
            # All now, or a fault would leave some to the next record.
            mine = iter([next(encodings) for draft in read.drafts if _stands_alone(draft)])
            try:
                examples = [*self._examples(read.drafts, mine)]
                if self.task.paired and not self.task.has_score_head:
                    align_answers(examples)
                if self.trims:
                    trim_context(examples, self.task, self.data.seq_len, self.max_positions, self.rope_switch)
            except BadRecord as fault:
                faults.append((record, fault))
                continue
            if examples := self._without_evaluated_and_identical(record, examples, writer.drops):
                writer.add(record, read, examples, in_place=self.files[record.file].in_place and not self.copy)

        writer.drops += [Drop(record.file, record.line, fault.reason, fault.message) for record, fault in faults]
        if faults and self.data.bad_records == "error":
            record, first = min(faults, key=lambda found: (found[0].file, abs(found[0].line)))
            where = self.files[record.file].place(record.line)
            # Skipping the records of a file in a code page would lose all that have an accented letter.
            may_skip = first.reason != "broken text"
            raise first.at(where, " To leave such records out, set data.bad_records=skip." if may_skip else "")
        return writer.chunk()

    def _without_evaluated_and_identical(
        self, record: Record, examples: list[Example], drops: list[Drop]
    ) -> list[Example]:
        """Leave out evaluated examples, and rejected answers that equal the chosen one. Each is added to `drops`."""
        compares = self.task.paired and not self.began_in_format_1 and self.files[record.file].format != "mock"
        if not compares and not self._evaluated:
            return examples
        kept = []
        for part, example in enumerate(examples):
            if self._evaluated and self._evaluated.overlaps(example):
                drops.append(Drop(record.file, record.line, *ALSO_EVALUATED))
            elif compares and part and np.array_equal(example.ids, examples[0].ids):
                message = "The rejected answer is the same as the chosen one, so the pair teaches nothing."
                drops.append(Drop(record.file, record.line, "identical pair", message))
            else:
                kept.append(example)
        has_pair = len(kept) > 1 and kept[0] is examples[0]
        return kept if has_pair or not self.task.paired else []

    def _reads(self, record: Record) -> Iterator[ParsedRecord | BadRecord]:
        try:
            found = parse_json(record.data) if isinstance(record.data, str) else record.data
        except BadRecord as fault:
            found = fault
        if not isinstance(found, dict | BadRecord):
            found = BadRecord(
                "no known shape", f"The record is {quote(found)}.", "Make it an object with named fields."
            )
        if isinstance(found, BadRecord):
            yield found
            return
        for fields in self.shapes.unnested(found):
            try:
                yield self._read(record, fields)
            except BadRecord as fault:
                yield fault

    def _read(self, record: Record, fields: dict[str, Any]) -> ParsedRecord:
        read, base = self.shapes.read(fields), ""
        for draft in read.drafts:
            if isinstance(draft, RawTextExample):
                require_unicode(draft.own)
                if draft.base and draft.base is not base:
                    require_unicode(base := draft.base)
        if read.document and len(read.drafts) == 1 and _stands_alone(draft):
            read = read._replace(drafts=[self._recent.on_earlier(draft, read.document)])
        split = self.files[record.file].split
        return read._replace(split=split) if split and not read.split else read

    def _encode(self, drafts: list[RawTextExample]) -> Iterator[Tokenized]:
        start = size = 0
        for stop, draft in enumerate(drafts, 1):
            size += len(draft.own)
            if size >= 2 * BATCH_BYTES or stop == len(drafts):
                yield from tokenize(self.vocabulary.backend, drafts[start:stop], find_context=self.trims)
                start, size = stop, 0

    def _examples(self, drafts: Sequence[RawExample], encodings: Iterator[Tokenized]) -> Iterator[Example]:
        """`encodings` are those of the drafts that stand alone."""
        shared = None
        for draft in drafts:
            if isinstance(draft, RawTokenExample):
                yield from_tokens(draft, self.task, self.vocabulary)
                continue
            if draft.base and (shared is None or shared.text is not draft.base):
                backend = self.vocabulary.backend
                shared = SharedText(backend, draft.base) if drafts[1:] else self._recent.shared(backend, draft.base)
            tokenized = shared.tokenize(draft) if shared and draft.base else next(encodings)
            yield from_text(draft, tokenized, self.task, self.vocabulary, self.trims)


def _stands_alone(draft: RawExample) -> TypeGuard[RawTextExample]:
    return isinstance(draft, RawTextExample) and not draft.base


class _ChunkWriter:
    def __init__(self, task: Task, vocabulary: Vocabulary) -> None:
        self.task, self.vocabulary = task, vocabulary
        self.rows: list[tuple[Any, ...]] = []
        self.tokens, self.labels = bytearray(), bytearray()
        self.drops: list[Drop] = []
        self.stops: set[int] = set()
        self.tokenized = False
        self.unused, self.notes = Counter[str](), Counter[str]()

    def add(self, record: Record, read: ParsedRecord, examples: list[Example], in_place: bool) -> None:
        trunk, several = trunk_length(examples, self.task), len(examples) > 1
        lead, head_at = examples[0].ids, len(self.tokens) // 4
        document = read.document or xxhash.xxh3_64_intdigest(lead[: trunk + 1 if trunk > 1 else None].tobytes())
        # The last example is stored whole, as it holds most of a conversation. The others refer to its beginning.
        base = examples[-1].ids
        if several:
            self.tokens += base.tobytes()
        for part, example in enumerate(examples):
            ids = np.ascontiguousarray(example.ids)
            head = common_prefix(ids, base) if several else 0
            digest = xxhash.xxh3_64_intdigest(ids.data, example.first << 32 | example.stop)
            tail_at, labels_at, added = IN_PLACE, OWN_IDS, example.added
            if not in_place or added is None:
                tail_at, added = len(self.tokens) // 4, (False, False)
                self.tokens += ids[head:].data
            if example.labels is not None:
                labels_at = len(self.labels) // 4
                self.labels += example.labels.tobytes()
                digest = xxhash.xxh3_64_intdigest(example.labels.tobytes(), digest)
            where = (record.file, record.line, record.offset, part, read.split)
            sizes = (len(ids), example.first, example.stop, 1 if self.task.has_score_head else example.targets)
            stored = (head, head_at, tail_at, labels_at, *added)
            self.rows.append((*where, *sizes, *stored, trunk, 0, trunk, example.trimmed, document, digest))
            self.stops.update(example.stops)
        self.tokenized |= isinstance(read.drafts[0], RawTextExample)
        last = int(lead[examples[0].stop - 1])
        if not self.task.has_score_head and (
            isinstance(read.drafts[0], RawTextExample) or last == self.vocabulary.eos_id
        ):
            self.stops.add(last)
        if isinstance(draft := read.drafts[0], RawTextExample) and draft.templated:
            self.stops.discard(self.vocabulary.mid_reply_id)
        for name in read.unused:
            self.unused[name] += 1
        for name, count in read.notes:
            self.notes[name] += count

    def chunk(self) -> Chunk:
        tokens, labels = np.frombuffer(self.tokens, np.int32), np.frombuffer(self.labels, np.int32)
        drops = sorted(self.drops, key=lambda drop: (drop.file, abs(drop.line)))
        table = np.array(self.rows, EXAMPLE)
        return Chunk(table, tokens, labels, drops, self.stops, self.tokenized, self.unused, self.notes)
