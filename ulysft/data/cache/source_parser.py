"""Takes the records of one source from what its reader yields to raw examples, under that source's own settings."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any, NamedTuple

from ulysft.config import Config
from ulysft.config.data_settings import ID_FIELD
from ulysft.data.cache.columns import ColumnReader, RecordValues
from ulysft.data.field_usage import Fields
from ulysft.data.formats.column_hints import Guess, no_format_error
from ulysft.data.formats.registry import NoFormat, ParsedRecord, RecordParser
from ulysft.data.raw_examples import RawExample, RawTextExample
from ulysft.data.sources.columns import Columns
from ulysft.data.sources.files import SourceFile
from ulysft.data.sources.readers import read_records
from ulysft.data.sources.records import FILTERED_REASON, BadRecord, Record, parse_json, plain_name, quote
from ulysft.data.sources.values import require_unicode
from ulysft.data.tokenization.vocabulary import Vocabulary
from ulysft.errors import UserError

_MAX_REMEMBERED_ERRORS = 256


class GoodRecord(NamedTuple):
    record: Record
    parsed: ParsedRecord
    column_values: RecordValues | None  # None if the task has no columns.
    fields: Fields  # The record after any transform, under its own names and with the task's columns.


class SourceParser:
    """Parses the records of the files that are read as `file` is. It is pickled to the tokenizing processes.

    With `hints_per_source`, hints suggest settings for the source's own mapping, because a general setting would change
    the other sources too.
    """

    def __init__(
        self, file: SourceFile, config: Config, vocabulary: Vocabulary, *, find_context: bool, hints_per_source: bool
    ) -> None:
        task = config.get_task()
        self.column_reader = ColumnReader(task, config, file.options)
        self.record_parser = RecordParser(
            self.column_reader.settings_for_formats(),
            task.record_formats,
            vocabulary,
            find_context=find_context,
            reads_files=file.is_from_repository,
            began_in_format_1=config.began_in_format_1,
            allows_bad_answers=task.learns_from_bad_answers,
        )
        self._options = file.options
        ignored_fields = (file.columns.renamed.get(name, name) for name in (ID_FIELD, *task.ignored_fields))
        self._never_unused = set(map(plain_name, ignored_fields))
        self._task_name = config.task
        self._hints_per_source = hints_per_source
        self._no_format_errors: dict[tuple[str, ...], BadRecord] = {}  # By the record's keys. A hint takes a search.

    def parse(self, record: Record, file: SourceFile) -> Iterator[GoodRecord | BadRecord]:
        """Yield the outcome of parsing a record. One that stands for several records has an outcome for each."""
        try:
            flat_records = self._flat_records(record)
        except BadRecord as fault:
            yield fault
            return
        for original, fields in flat_records:
            try:
                format_fields, column_values = fields, None
                if self.column_reader.columns:
                    format_fields, column_values = self.column_reader.take(fields, is_mock=file.format == "mock")
                parsed = self.record_parser.read(format_fields)
                if parsed.unused:
                    unused = tuple(name for name in parsed.unused if plain_name(name) not in self._never_unused)
                    parsed = parsed._replace(unused=unused)
                _require_unicode_texts(parsed.raw_examples)
                if column_values is not None:
                    self.column_reader.add_prompt(column_values, parsed.raw_examples[0])
                if file.split and not parsed.split:
                    parsed = parsed._replace(split=file.split)
                yield GoodRecord(record, parsed, column_values, fields)
            except NoFormat:
                yield self._no_format_error(original, record, file)
            except BadRecord as fault:
                yield fault

    def _flat_records(self, record: Record) -> list[tuple[Fields, Fields]]:
        """Return each record that a format is to read, paired with the record that it was nested in."""
        content = self._as_fields(parse_json(record.data) if isinstance(record.data, str) else record.data)
        transform = self._options.transform
        if not transform and not self._options.columns.dotted_paths:
            return [(content, fields) for fields in self.record_parser.unnest(content)]
        contents = transform.apply(content) if transform else [content]
        if not contents:
            raise BadRecord(FILTERED_REASON, "The transform returned no record.", "")
        flatten = self._options.columns.flatten
        return [(original, fields) for original in contents for fields in self.record_parser.unnest(flatten(original))]

    def _as_fields(self, content: Any) -> Fields:
        if isinstance(content, dict):
            return content
        if isinstance(content, BadRecord):
            raise content
        if isinstance(content, list) and content and isinstance(content[0], dict):
            return {self._options.data.columns.get("messages", "messages"): content}
        problem = f"The record is {quote(content)}, which is not a JSON object."
        raise BadRecord("no known shape", problem, "Write each record as an object with named fields.")

    def _no_format_error(self, fields: Fields, record: Record, file: SourceFile) -> BadRecord:
        key = tuple(name if value is not None else f"{name} (null)" for name, value in fields.items())
        if key in self._no_format_errors:
            return self._no_format_errors[key]
        if file.format in ("parquet", "arrow", "feather") and not self._options.transform:
            fields = _read_all_columns(record, file) or fields
        error = no_format_error(
            fields,
            self.record_parser,
            self._task_name,
            lambda guess: self._can_read(fields, guess),
            hints_per_source=self._hints_per_source,
        )
        if len(self._no_format_errors) < _MAX_REMEMBERED_ERRORS:
            self._no_format_errors[key] = error
        return error

    def _can_read(self, fields: Fields, guess: Guess) -> bool:
        """Whether a record would be read if the guess were added to data.columns."""
        prompts = self.record_parser.prompts
        data = prompts.data.model_copy(update={"columns": prompts.data.columns | guess})
        parser = RecordParser(data, self.record_parser.formats_key, prompts.vocabulary)
        try:
            for flat_record in parser.unnest(parser.columns.flatten(fields)):
                parser.read(flat_record)
        except BadRecord as fault:  # Another kind of fault has a fix of its own, which the user is told next.
            return fault.reason not in ("no known shape", "wrong type", "unknown role")
        except UserError:  # The model has no chat template, so the record has been taken for a conversation.
            return True
        return True


def _read_all_columns(record: Record, file: SourceFile) -> Fields | None:
    """Read a table's row again, since its reader has shortened the columns that no setting names."""
    options = file.options._replace(columns=Columns({}, needs_all=True))
    with closing(read_records([replace(file, options=options)], line=record.line, offset=record.offset)) as records:
        data = next(records).data
    return data if isinstance(data, dict) else None


def _require_unicode_texts(raw_examples: Sequence[RawExample]) -> None:
    """Check the texts of a record. A text that its examples share is checked only once."""
    checked_base = ""
    for raw in raw_examples:
        if isinstance(raw, RawTextExample):
            require_unicode(raw.own_text)
            if raw.base and raw.base is not checked_base:
                require_unicode(raw.base)
                checked_base = raw.base
