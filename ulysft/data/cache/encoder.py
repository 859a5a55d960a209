"""Turns a batch of records into a chunk of the token cache. This is the work that is spread over the cores."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, TypeGuard

import numpy as np

from ulysft.config import Config
from ulysft.data.cache.annotations import id_path, pick_annotations
from ulysft.data.cache.chunks import Chunk, ChunkWriter, hash_document
from ulysft.data.cache.evaluated import EvaluatedExamples, EvaluatedPrompts
from ulysft.data.cache.source_parser import GoodRecord, SourceParser
from ulysft.data.cache.token_cache import (
    ALSO_EVALUATED_MESSAGE,
    ALSO_EVALUATED_REASON,
    IDENTICAL_PAIR_REASON,
    Drop,
    describe_drop_reason,
)
from ulysft.data.raw_examples import RawExample, RawTextExample, RawTokenExample
from ulysft.data.sources.files import SourceFile, with_changed_columns
from ulysft.data.sources.records import EVAL, EXPECTED_DROP_REASONS, TOO_SHORT_REASON, TRAIN, BadRecord, Record
from ulysft.data.sources.transform import UnrepeatableTransform
from ulysft.data.tokenization.labels import (
    Example,
    align_answers,
    cut_document,
    example_from_text,
    example_from_tokens,
    trim_context,
)
from ulysft.data.tokenization.offsets import Tokenized, tokenize
from ulysft.data.tokenization.splicing import RecentTexts, SharedText
from ulysft.data.tokenization.vocabulary import Vocabulary
from ulysft.errors import UserError
from ulysft.pretrained.model_config import Pretrained
from ulysft.tasks.base import LABEL
from ulysft.units import format_count

# The tokenizer's output takes about 40 times the memory of its text, so batches are small.
BATCH_BYTES = 2**19
BATCH_RECORDS = 1024
# A chat template can make a batch's text much longer than its records. One call of the tokenizer gets about this much.
MAX_CHARACTERS_PER_CALL = 2 * BATCH_BYTES

_OTHER_SPLIT_REASONS = {TRAIN: "marked for training", EVAL: "marked for evaluation"}
_OTHER_SPLIT_MESSAGE = (
    "The record's field split, or the name of its file, puts it into the other split. To disregard that field, set "
    "'data.ignore_fields=[split]'."
)


def batch_records(records: Iterable[Record]) -> Iterator[list[Record]]:
    """Group records into the batches that an `Encoder` takes."""
    batch: list[Record] = []
    size = 0
    for record in records:
        batch.append(record)
        size += record.size
        if size >= BATCH_BYTES or len(batch) >= BATCH_RECORDS:
            yield batch
            batch = []
            size = 0
    if batch:
        yield batch


def batch_bytes(batch: list[Record]) -> int:
    return sum(record.size for record in batch)


class _FaultyRecord(NamedTuple):
    record: Record
    fault: BadRecord


class Encoder:
    """Parses, tokenizes and labels the records of some files. It is pickled, with its task, for worker processes.

    With `only_split`, records that are marked for the other split are left out. With `copy_ids`, ids that could be
    read in place are copied all the same. Examples that overlap the `evaluated` ones are left out, and so are generated
    answers to the `evaluated_prompts`.
    """

    parser_class = SourceParser

    def __init__(
        self,
        config: Config,
        vocabulary: Vocabulary,
        pretrained: Pretrained,
        files: list[SourceFile],
        *,
        only_split: int | None = None,
        copy_ids: bool = False,
        evaluated: EvaluatedExamples | None = None,
        evaluated_prompts: EvaluatedPrompts | None = None,
    ) -> None:
        self.task = config.get_task()
        self.data = config.data
        self.vocabulary = vocabulary
        # The records' ids and groups are for the results of an evaluation, so data that is only trained on has none.
        may_be_evaluated = only_split != TRAIN and any(file.has_fields for file in files)
        self.group_by = config.train.eval_group_by if may_be_evaluated else []
        self.files = _reading_annotations(files, self.group_by) if may_be_evaluated else files
        # A label's column holds only its hash, so its name is kept too. A stream's classes are in the settings.
        self._keeps_labels = LABEL in self.task.columns and not (config.data.streaming and only_split == TRAIN)
        self.stores_records = may_be_evaluated or self._keeps_labels or self.task.keeps_records
        self.only_split = only_split
        self.began_in_format_1 = config.began_in_format_1
        self.trims_context = config.data.overlong == "trim_context" and not self.task.cuts_documents
        self.makes_tree = config.data.share_context == "tree" and not self.task.cuts_documents
        # A task that keeps examples whole could not train on a long file otherwise.
        self.cuts_files = not self.task.cuts_documents and any(file.is_from_repository for file in files)
        self.parsers = self._make_parsers(config)  # One for each file.
        self._max_positions = pretrained.max_positions
        self._rope_switch = pretrained.rope_switch
        self._copy_ids = copy_ids
        self._evaluated = evaluated
        self._evaluated_prompts = evaluated_prompts
        self._recent_texts = RecentTexts()

    def _make_parsers(self, config: Config) -> list[SourceParser]:
        entries = [*config.data.sources("train"), *config.data.sources("eval")]
        hints_per_source = len(config.data.sources("train")) > 1 or any(
            len(entry.model_fields_set) > 1 for entry in entries
        )
        parsers: dict[tuple[int, str], SourceParser] = {}  # The files of one source share their parser.
        for file in self.files:
            if (id(file.options), file.format) not in parsers:
                parsers[id(file.options), file.format] = self.parser_class(
                    file, config, self.vocabulary, find_context=self.trims_context, hints_per_source=hints_per_source
                )
        return [parsers[id(file.options), file.format] for file in self.files]

    def __call__(self, records: list[Record]) -> Chunk:
        writer = ChunkWriter(self.task, self.vocabulary)
        good_records: list[GoodRecord] = []
        faulty_records: list[_FaultyRecord] = []
        for record in records:
            # A record that stands for several records has an outcome for each.
            for outcome in self.parsers[record.file].parse(record, self.files[record.file]):
                if isinstance(outcome, BadRecord):
                    faulty_records.append(_FaultyRecord(record, outcome))
                elif self.only_split and outcome.parsed.split and outcome.parsed.split != self.only_split:
                    reason = _OTHER_SPLIT_REASONS[outcome.parsed.split]
                    writer.drops.append(Drop(record.file, record.line, reason, _OTHER_SPLIT_MESSAGE))
                else:
                    good_records.append(self._sharing_recent_text(outcome))

        texts = [raw for good in good_records for raw in good.parsed.raw_examples if _is_standalone_text(raw)]
        encodings = self._tokenize(texts)
        for good in good_records:
            # All of a record's encodings are taken now, or a fault would leave some of them to the next record.
            record_encodings = [next(encodings) for raw in good.parsed.raw_examples if _is_standalone_text(raw)]
            try:
                self._write_record(writer, good, iter(record_encodings))
            except BadRecord as fault:
                faulty_records.append(_FaultyRecord(good.record, fault))

        fatal_records = [faulty for faulty in faulty_records if self._stops_the_run(faulty.fault)]
        if fatal_records:
            raise self._first_fault_error(fatal_records, has_good_records=bool(good_records))
        writer.drops += [
            Drop(record.file, record.line, fault.reason, fault.message) for record, fault in faulty_records
        ]
        return writer.finish()

    def no_examples_error(
        self, files: list[SourceFile], drop_counts: Counter[str], first_drop: Drop | None
    ) -> UserError:
        """Return the error for some of the encoder's files, which gave no example at all."""
        name = files[0].name
        if len(files) > 1:
            name += f" and {format_count(len(files) - 1, 'more file')}"
        if first_drop is None:
            return UserError(
                f"There are no records in {name}.", "Check that the path is right, and that the data is not empty."
            )
        where = self.files[first_drop.file].record_location(first_drop.line)
        return UserError(
            f"No examples remain, because every record of {name} was left out ({drop_counts.total():,} in total). The "
            f"first one is {where} ({describe_drop_reason(first_drop.reason)}): {first_drop.message}"
        )

    def _stops_the_run(self, fault: BadRecord) -> bool:
        if fault.reason in EXPECTED_DROP_REASONS:
            return False
        return self.data.bad_records == "error" or isinstance(fault, UnrepeatableTransform)

    def _first_fault_error(self, faulty_records: list[_FaultyRecord], *, has_good_records: bool) -> UserError:
        record, fault = min(faulty_records, key=lambda faulty: (faulty.record.file, abs(faulty.record.line)))
        where = self.files[record.file].record_location(record.line)
        # Skipping the records of a file in a code page would lose all that have an accented letter.
        may_skip = fault.reason != "broken text" or self.files[record.file].is_from_repository
        if isinstance(fault, UnrepeatableTransform):
            may_skip = False
        if fault.reason == "no known shape" and not has_good_records:  # Skipping would leave nothing to train on.
            may_skip = False
        return fault.to_user_error(
            where, " To skip bad records instead, set data.bad_records=skip." if may_skip else ""
        )

    def _sharing_recent_text(self, good: GoodRecord) -> GoodRecord:
        """If a recent record had the same document, let this one use its tokens instead of tokenizing it again."""
        parsed = good.parsed
        if not parsed.document_hash or len(parsed.raw_examples) > 1:
            return good
        raw = parsed.raw_examples[0]
        if not _is_standalone_text(raw):
            return good
        shared_raw = self._recent_texts.share_with_latest(raw, parsed.document_hash)
        return good if shared_raw is raw else good._replace(parsed=parsed._replace(raw_examples=[shared_raw]))

    def _tokenize(self, texts: list[RawTextExample]) -> Iterator[Tokenized]:
        start = 0
        characters = 0
        for stop, text in enumerate(texts, 1):
            characters += len(text.own_text)
            if characters >= MAX_CHARACTERS_PER_CALL or stop == len(texts):
                yield from tokenize(self.vocabulary.backend, texts[start:stop], find_context=self.trims_context)
                start = stop
                characters = 0

    def _write_record(self, writer: ChunkWriter, good: GoodRecord, encodings: Iterator[Tokenized]) -> None:
        """Make a record's examples and add them to the chunk. If it raises `BadRecord`, it has added nothing."""
        record, parsed, column_values, fields = good
        examples = list(self._make_examples(parsed.raw_examples, encodings))
        if self.data.min_length:
            _require_min_length(examples, self.data.min_length)
        file = self.files[record.file]
        is_cut = self.cuts_files and _is_document(parsed.raw_examples[0])
        if is_cut:
            parsed = parsed._replace(document_hash=hash_document(examples[0].ids, 0))
            examples = cut_document(examples[0], min(self.data.seq_len or self._max_positions, self._max_positions))
        if self.task.paired and not self.task.has_score_head:
            align_answers(examples)
        if self.trims_context and not is_cut:
            trim_context(examples, self.task, *self._length_limits(), self._rope_switch)
        # A per-token list covers all of the record's examples, so it is divided before any of them is left out.
        values_by_part = None
        if column_values is not None:
            values_by_part = self.parsers[record.file].column_reader.divide(column_values, examples)

        prompts = self._evaluated_prompts
        if parsed.is_generated and prompts and examples[-1].ids[: examples[-1].first] in prompts:
            writer.drops.append(Drop(record.file, record.line, ALSO_EVALUATED_REASON, ALSO_EVALUATED_MESSAGE))
            return
        parts = self._parts_to_keep(record, examples, writer.drops)
        if not parts:
            return
        kept_examples = [examples[part] for part in parts]
        if is_cut:  # The pieces share no prefix, so each counts as a record.
            for piece in kept_examples:
                writer.add_record(record, parsed, [piece], in_place=False)
        else:
            writer.add_record(record, parsed, kept_examples, in_place=not self._copy_ids and file.in_place)
        if values_by_part is not None:
            for part in parts:
                writer.add_column_values(values_by_part[part])
        if self.task.keeps_records:
            for index in range(len(parts)):
                writer.add_record_fields({} if index else fields)  # The first example has them for all.
        elif self.stores_records:
            paths = [id_path(file.columns), *self.group_by]
            if self._keeps_labels:
                paths.append(file.columns.renamed[LABEL.name])
            for part in parts:
                writer.add_record_fields(pick_annotations(fields, paths, part, len(examples)))

    def _length_limits(self) -> tuple[int | None, int]:
        """Return the most tokens that an example may have in a row and in the model, with room left for sampling."""
        room = self.task.sampling.room_after_prompt if self.task.sampling else 0
        return self.data.seq_len and max(1, self.data.seq_len - room), self._max_positions - room

    def _make_examples(self, raw_examples: Sequence[RawExample], encodings: Iterator[Tokenized]) -> Iterator[Example]:
        """Label a record's raw examples. `encodings` has one item for each of them that is a standalone text."""
        shared_text = None
        for raw in raw_examples:
            if isinstance(raw, RawTokenExample):
                yield example_from_tokens(raw, self.task, self.vocabulary)
                continue
            if not raw.base:
                tokenized = next(encodings)
            else:
                if shared_text is None or shared_text.text is not raw.base:
                    if len(raw_examples) > 1:
                        shared_text = SharedText(self.vocabulary.backend, raw.base)
                    else:  # A record's only example shares its text with earlier records.
                        shared_text = self._recent_texts.get_shared_text(self.vocabulary.backend, raw.base)
                tokenized = shared_text.tokenize(raw)
            yield example_from_text(raw, tokenized, self.task, self.vocabulary, self.trims_context)

    def _parts_to_keep(self, record: Record, examples: list[Example], drops: list[Drop]) -> Sequence[int]:
        """Return the indexes of the examples to keep, and add the others to `drops`.

        Evaluated examples are left out, and so are rejected answers that equal the chosen one.
        """
        drops_identical = self.task.paired and not self.began_in_format_1 and self.files[record.file].format != "mock"
        if not drops_identical and not self._evaluated:
            return range(len(examples))
        parts = []
        for part, example in enumerate(examples):
            if self._evaluated and self._evaluated.overlaps(example):
                drops.append(Drop(record.file, record.line, ALSO_EVALUATED_REASON, ALSO_EVALUATED_MESSAGE))
            elif drops_identical and part > 0 and np.array_equal(example.ids, examples[0].ids):
                message = "The rejected answer is the same as the chosen one, so the pair teaches nothing."
                drops.append(Drop(record.file, record.line, IDENTICAL_PAIR_REASON, message))
            else:
                parts.append(part)
        has_pair = len(parts) > 1 and parts[0] == 0
        return parts if has_pair or not self.task.paired else []


def _reading_annotations(files: list[SourceFile], group_by: list[str]) -> list[SourceFile]:
    """Have the files' readers read the annotations in full."""
    return with_changed_columns(files, lambda columns: columns.also_needing([id_path(columns), *group_by]))


def _require_min_length(examples: list[Example], min_length: int) -> None:
    longest = max(example.length for example in examples)
    if longest < min_length:
        problem = f"The record has {format_count(longest, 'token')}, fewer than data.min_length={min_length}."
        raise BadRecord(TOO_SHORT_REASON, problem, "")


def _is_document(raw: RawExample) -> bool:
    return isinstance(raw, RawTextExample) and raw.is_document


def _is_standalone_text(raw: RawExample) -> TypeGuard[RawTextExample]:
    """Whether a raw example is a text that is tokenized as a whole, and not as the continuation of a shared text."""
    return isinstance(raw, RawTextExample) and not raw.base
