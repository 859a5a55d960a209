"""A chunk is the part of a token cache that one batch of records makes. Chunks are made in parallel, then joined."""

from collections import Counter
from typing import Any, NamedTuple

import numpy as np
import xxhash

from ulysft.data.cache.annotations import as_json
from ulysft.data.cache.columns import COLUMN_DTYPE, ColumnArrays
from ulysft.data.cache.token_cache import EXAMPLE, IN_PLACE, LABELS_ARE_IDS, TOKEN_DTYPE, Drop
from ulysft.data.formats.registry import ParsedRecord
from ulysft.data.raw_examples import RawTextExample
from ulysft.data.sources.records import Record
from ulysft.data.tokenization.labels import Example, count_common_tokens, find_shared_prefix_length
from ulysft.data.tokenization.vocabulary import Vocabulary
from ulysft.tasks import Task


class Chunk(NamedTuple):
    """The examples of some records. The offsets in its table count from the beginning of its own arrays."""

    table: np.ndarray
    tokens: np.ndarray
    labels: np.ndarray
    task_columns: ColumnArrays
    record_fields: list[bytes]  # What is kept of each example's record, as JSON. See `StoredRecords`.
    drops: list[Drop]
    stop_token_ids: set[int]  # The tokens that end its answers.
    used_tokenizer: bool  # False if all its records came as token ids.
    unused_fields: Counter[str]  # For each field that no format has read, the number of records that have it.
    notes: Counter[str]  # What was done to the records that the user should know, and how often.

    def shifted_table(self, examples_before: int, tokens_before: int, labels_before: int) -> np.ndarray:
        """Return the table as it has to read when the chunk follows this many examples, tokens and labels."""
        table = self.table.copy()
        table["group"] = examples_before + np.arange(len(table)) - table["part"]
        table["borrowed_start"] += tokens_before
        table["tokens_start"][table["tokens_start"] != IN_PLACE] += tokens_before
        table["labels_start"][table["labels_start"] != LABELS_ARE_IDS] += labels_before
        return table


def join_chunks(chunks: list[Chunk]) -> Chunk:
    """Join chunks in memory into one."""
    tables = []
    examples_before = tokens_before = labels_before = 0
    for chunk in chunks:
        tables.append(chunk.shifted_table(examples_before, tokens_before, labels_before))
        examples_before += len(chunk.table)
        tokens_before += len(chunk.tokens)
        labels_before += len(chunk.labels)
    task_columns = {}
    for name in chunks[0].task_columns:
        task_columns[name] = np.concatenate([chunk.task_columns[name] for chunk in chunks])
    return Chunk(
        table=np.concatenate(tables),
        tokens=np.concatenate([chunk.tokens for chunk in chunks]),
        labels=np.concatenate([chunk.labels for chunk in chunks]),
        task_columns=task_columns,
        record_fields=[fields for chunk in chunks for fields in chunk.record_fields],
        drops=[drop for chunk in chunks for drop in chunk.drops],
        stop_token_ids=set().union(*(chunk.stop_token_ids for chunk in chunks)),
        used_tokenizer=any(chunk.used_tokenizer for chunk in chunks),
        unused_fields=sum((chunk.unused_fields for chunk in chunks), Counter[str]()),
        notes=sum((chunk.notes for chunk in chunks), Counter[str]()),
    )


class ChunkWriter:
    """Collects the examples of a batch of records into a `Chunk`."""

    def __init__(self, task: Task, vocabulary: Vocabulary) -> None:
        self.drops: list[Drop] = []
        self._task = task
        self._vocabulary = vocabulary
        self._entries: list[tuple[Any, ...]] = []
        self._tokens = bytearray()
        self._labels = bytearray()
        self._task_columns = {column.name: bytearray() for column in task.columns}
        self._record_fields: list[bytes] = []
        self._stop_token_ids: set[int] = set()
        self._used_tokenizer = False
        self._unused_fields = Counter[str]()
        self._notes = Counter[str]()

    def add_record(self, record: Record, parsed: ParsedRecord, examples: list[Example], *, in_place: bool) -> None:
        """Add a record's examples. With `in_place`, ids that can be read again from the source are not copied."""
        first_ids = examples[0].ids
        shared_prefix = find_shared_prefix_length(examples, self._task)
        document = parsed.document_hash or hash_document(first_ids, shared_prefix)
        # The last example is stored in full, as it holds most of a conversation. The others borrow its beginning.
        lender_ids = examples[-1].ids if len(examples) > 1 else None
        borrowed_start = len(self._tokens) // TOKEN_DTYPE.itemsize
        if lender_ids is not None:
            self._tokens += lender_ids.tobytes()

        for part, example in enumerate(examples):
            ids = np.ascontiguousarray(example.ids)
            borrowed = 0 if lender_ids is None else count_common_tokens(ids, lender_ids)
            if in_place and example.added_bos_eos is not None:
                tokens_start = IN_PLACE
                add_bos, add_eos = example.added_bos_eos
            else:
                tokens_start = len(self._tokens) // TOKEN_DTYPE.itemsize
                add_bos = add_eos = False
                self._tokens += ids[borrowed:].data
            labels_start = LABELS_ARE_IDS
            if example.labels is not None:
                labels_start = len(self._labels) // TOKEN_DTYPE.itemsize
                self._labels += example.labels.tobytes()
            targets = 1 if self._task.has_score_head else example.target_count
            # These are the fields of EXAMPLE in their order. `Chunk.shifted_table` fills in the group.
            origin = (record.file, record.line, record.offset, part, parsed.split)
            sizes = (len(ids), example.first, example.stop, targets)
            storage = (borrowed, borrowed_start, tokens_start, labels_start, add_bos, add_eos)
            sharing = (shared_prefix, 0, shared_prefix)
            digest = _example_digest(example, ids)
            identity = (document, digest, parsed.is_generated)
            self._entries.append((*origin, *sizes, *storage, *sharing, example.trimmed_tokens, *identity))
            self._stop_token_ids.update(example.stop_token_ids)

        self._add_statistics(parsed, last_supervised_id=int(first_ids[examples[0].stop - 1]))

    def add_column_values(self, arrays: ColumnArrays) -> None:
        """Add one example's values for the task's columns. Call it for each example, in their order."""
        for name, values in arrays.items():
            self._task_columns[name] += values.tobytes()

    def add_record_fields(self, fields: dict[str, Any]) -> None:
        """Keep fields of an example's record. Call it for each example in their order, or for none."""
        self._record_fields.append(as_json(fields).encode())

    def finish(self) -> Chunk:
        return Chunk(
            table=np.array(self._entries, EXAMPLE),
            tokens=np.frombuffer(self._tokens, TOKEN_DTYPE),
            labels=np.frombuffer(self._labels, TOKEN_DTYPE),
            task_columns={name: np.frombuffer(values, COLUMN_DTYPE) for name, values in self._task_columns.items()},
            record_fields=self._record_fields,
            drops=sorted(self.drops, key=lambda drop: (drop.file, abs(drop.line))),
            stop_token_ids=self._stop_token_ids,
            used_tokenizer=self._used_tokenizer,
            unused_fields=self._unused_fields,
            notes=self._notes,
        )

    def _add_statistics(self, parsed: ParsedRecord, last_supervised_id: int) -> None:
        """Note the token that ends a record's answer, and what the user should be told about the record."""
        raw_example = parsed.raw_examples[0]
        is_text = isinstance(raw_example, RawTextExample)
        self._used_tokenizer |= is_text
        # A record that came as ids, or a piece of a document, may end in any token. There only EOS is a stop token.
        ends_with_answer = is_text and not raw_example.is_document
        if not self._task.has_score_head and (ends_with_answer or last_supervised_id == self._vocabulary.eos_id):
            self._stop_token_ids.add(last_supervised_id)
        if isinstance(raw_example, RawTextExample) and raw_example.templated:
            self._stop_token_ids.discard(self._vocabulary.mid_reply_id)
        for name in parsed.unused:
            self._unused_fields[name] += 1
        for name, count in parsed.notes:
            self._notes[name] += count


def hash_document(ids: np.ndarray, shared_prefix: int) -> int:
    """Identify the document of a record that names none: by its prompt, or by all its tokens if it has no prompt."""
    identifying_ids = ids[: shared_prefix + 1] if shared_prefix > 1 else ids
    return xxhash.xxh3_64_intdigest(identifying_ids.tobytes())


def _example_digest(example: Example, contiguous_ids: np.ndarray) -> int:
    """Hash an example's tokens, and which of them are supervised with which labels."""
    digest = xxhash.xxh3_64_intdigest(contiguous_ids.data, example.first << 32 | example.stop)
    if example.labels is None:
        return digest
    return xxhash.xxh3_64_intdigest(example.labels.tobytes(), digest)
