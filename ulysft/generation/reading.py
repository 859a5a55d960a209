"""Finds the records that `ulysft generate` answers, and makes their prompts."""

from collections import Counter
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from functools import cached_property
from itertools import islice

import numpy as np

from ulysft.batch import IGNORE
from ulysft.config import Config
from ulysft.config.data_settings import DataSettings
from ulysft.config.validation import require_inputs
from ulysft.data import report
from ulysft.data.cache.annotations import field_at, id_path, without_annotations
from ulysft.data.cache.chunks import Chunk
from ulysft.data.cache.token_cache import TOO_LONG_REASON, Drop, TokenCache, describe_drops
from ulysft.data.corpus import open_corpus
from ulysft.data.field_usage import Fields, first_field_name
from ulysft.data.formats.generation.placeholders import with_placeholders
from ulysft.data.formats.reading_notes import describe_reading
from ulysft.data.sources.columns import Columns
from ulysft.data.sources.documents import join_repositories
from ulysft.data.sources.files import SourceFile, SourceOptions, with_changed_columns
from ulysft.data.sources.find import find_files
from ulysft.data.sources.readers import read_records
from ulysft.data.sources.records import EVAL, BadRecord, Record
from ulysft.data.tokenization.vocabulary import Vocabulary
from ulysft.errors import UserError
from ulysft.generation.parsing import PromptEncoder, TextPrompt
from ulysft.generation.prompts import Prompt
from ulysft.log import logger
from ulysft.pretrained.model_config import Pretrained
from ulysft.units import format_count


def with_default_task(config: Config) -> Config:
    """Return the settings under the default task, whose records are prompts with their answers."""
    return config.with_(task=Config.model_fields["task"].default)


def file_in_memory(name: str, data: DataSettings) -> SourceFile:
    """Describe records that come from no file, and whose fields have their usual names."""
    return SourceFile(name, name, "json", options=SourceOptions(data.model_copy(update={"columns": {}}), Columns({})))


def in_memory_cache(chunk: Chunk, files: list[SourceFile]) -> TokenCache:
    return TokenCache(chunk.table, chunk.tokens, chunk.labels, files, bos_id=None, eos_id=None, task_columns={})


def answer_spans(cache: TokenCache, example: int) -> Iterator[tuple[int, np.ndarray]]:
    """Yield where each answer of an example begins, and its labels."""
    first_label = max(1, int(cache.table["first"][example]))  # Nothing predicts an example's first token.
    labels = cache.labels_of(example, first_label)
    edges = np.flatnonzero(np.diff(labels != IGNORE, prepend=False, append=False))
    for start, stop in edges.reshape(-1, 2).tolist():
        yield first_label + start, labels[start:stop].copy()


class PromptReader:
    """Reads the `texts` of --prompt, or the evaluation data if there are none. Only data.train is cached.

    If a record without an answer has to be trimmed, the model keeps room for `new_tokens` after it.
    """

    def __init__(
        self, config: Config, pretrained: Pretrained, vocabulary: Vocabulary, texts: Sequence[str], new_tokens: int
    ) -> None:
        self.stop_token_ids: set[int] = set()  # The tokens that end the answers in the data that has been read.
        self._config = config
        self._task = config.get_task()
        self._pretrained = pretrained
        self._vocabulary = vocabulary
        self._texts = texts
        self._new_tokens = new_tokens
        self._held_out: dict[tuple[int, int], set[int]] | None = None  # The examples' digests, by file and line.
        self._set_names = [] if texts else [source.name for source in config.data.sources("eval")]
        self._drops: list[Drop] = []
        self._unused_fields = Counter[str]()
        self._notes = Counter[str]()
        if texts:
            self._files = [file_in_memory("prompt", config.data)]
            return
        require_inputs(config, eval_only=True)
        files = join_repositories(find_files(config, pretrained, "eval")) if config.data.eval else self._find_held_out()
        self._files = _with_all_columns(files)

    def read(self, limit: int | None, *, uses_all_fields: bool) -> list[Prompt]:
        """Return the first `limit` prompts, in the order of the files, and warn of what was left out or changed."""
        with closing(self._records()) as records:
            prompts = list(islice((prompt for record in records for prompt in self._prompts_of(record)), limit))
        drop_counts = Counter(drop.reason for drop in self._drops)
        if not prompts:
            raise self._plain_encoder.no_examples_error(self._files, drop_counts, next(iter(self._drops), None))
        if self._drops:
            first = self._files[self._drops[0].file].record_location(self._drops[0].line)
            logger.warning(f"Left out: {describe_drops(drop_counts)}. The first is {first}.")
        if trimmed := sum(bool(prompt.cache.table["trimmed"][prompt.example]) for prompt in prompts):
            count = format_count(trimmed, "prompt")
            logger.warning(f"Trimmed: the beginning of the context was cut from {count} (data.overlong=trim_context)")
        known_fields = {*(column.name for column in self._task.columns), *self._task.ignored_fields}
        unused = {name: count for name, count in self._unused_fields.items() if name not in known_fields}
        unused = {} if uses_all_fields else without_annotations(unused, self._config.train.eval_group_by)
        for warning in describe_reading(unused, +self._notes, self._config.data):
            logger.warning(warning)
        return prompts

    def _find_held_out(self) -> list[SourceFile]:
        """Find the examples of data.train that training holds out, and return that source's files."""
        if self._task.cuts_documents:
            problem = f"The held-out documents of task={self._config.task} have no answers to generate."
            raise UserError(problem, "Pass --prompt, or set data.eval to a file of prompts.")
        corpus = open_corpus(self._config, progress=True, pretrained=self._pretrained, eval_only=True)
        assert corpus.evaluation is not None
        for warning in report.describe_dropped_and_trimmed(report.corpus_statistics(corpus)):
            logger.warning(warning)
        self.stop_token_ids.update(corpus.evaluation.meta["stops"])
        self._held_out = {}
        entries = corpus.evaluation.cache.table[corpus.evaluation.row_plan.splits == EVAL]
        for file, line, digest in entries[["file", "line", "digest"]].tolist():
            self._held_out.setdefault((file, line), set()).add(digest)
        return corpus.evaluation.cache.files

    def _records(self) -> Generator[Record]:
        if self._texts:
            field = "question" if self._vocabulary.template_source else "prompt"
            yield from (Record(0, line, 0, len(text), {field: text}) for line, text in enumerate(self._texts, 1))
        elif self._held_out is None:
            yield from read_records(self._files)
        else:
            records = read_records(self._files, sorted({file for file, _ in self._held_out}))
            yield from (record for record in records if (record.file, record.line) in self._held_out)

    def _prompts_of(self, record: Record) -> Iterator[Prompt]:
        try:
            encoder = self._task_encoder if self._reads_as_training else self._plain_encoder
            flat_records = encoder.parser_of(record).flatten(record)
        except BadRecord as fault:
            self._drops += self._plain_encoder([record._replace(data=fault)]).drops
            return
        for fields in flat_records:
            encoder, content = self._choose_encoder(fields, self._files[record.file])
            chunk = encoder([record._replace(data=content)])
            self.stop_token_ids |= chunk.stop_token_ids
            self._unused_fields += chunk.unused_fields
            self._notes += chunk.notes
            if self._held_out is None:  # The corpus has reported those of data.train.
                self._drops += chunk.drops
            for prompt in self._prompts_in(chunk, fields, encoder.parser_of(record).text_prompts, encoder.task.paired):
                if self._is_wanted(prompt, record):
                    yield prompt

    def _choose_encoder(self, fields: Fields, file: SourceFile) -> tuple[PromptEncoder, Fields | BadRecord]:
        """Return the encoder for a flat record, and what to give it."""
        if self._reads_as_training:
            return self._task_encoder, fields
        try:
            if self._task.paired and "chosen" in file.columns.pick(fields):
                return self._task_encoder, fields
            completed = with_placeholders(fields, file.columns, file.options.data.marker)
        except BadRecord as fault:
            return self._plain_encoder, fault
        return (self._plain_encoder, fields) if completed is None else (self._unanswered_encoder, completed)

    def _prompts_in(self, chunk: Chunk, fields: Fields, texts: Iterable[TextPrompt], paired: bool) -> Iterator[Prompt]:
        """Yield a prompt for each answer. A later turn follows the data's own turns, and a pair expects its chosen."""
        cache = in_memory_cache(chunk, self._files)
        texts = iter(texts)
        for example in range(min(1, len(cache.table)) if paired else len(cache.table)):
            file = self._files[cache.table["file"][example]]
            record = _with_only_question(fields, example, file.columns)
            annotations = {
                "id": field_at(fields, id_path(file.columns), example, len(cache.table)),
                "set": self._set_names[file.entry] if self._set_names else None,
            }
            annotations = {key: value for key, value in annotations.items() if value is not None}
            for turn, (start, answer) in enumerate(answer_spans(cache, example)):
                last_token = int(answer[-1])
                is_only_stop_token = len(answer) == 1 and last_token in chunk.stop_token_ids
                expected = None if is_only_stop_token else answer
                yield Prompt(cache, example, turn, start, expected, last_token, record, annotations, next(texts, None))

    def _is_wanted(self, prompt: Prompt, record: Record) -> bool:
        """Return whether a prompt is to be answered. One that is too long is an error, unless data.overlong=drop."""
        entry, data = prompt.cache.table[prompt.example], self._config.data
        if self._held_out is not None:
            return int(entry["digest"]) in self._held_out[record.file, record.line]
        max_positions = self._pretrained.max_positions
        if data.overlong == "drop" and entry["length"] > min(data.seq_len or max_positions, max_positions):
            self._drops.append(
                Drop(record.file, record.line, TOO_LONG_REASON, f"The example has {entry['length']:,} tokens.")
            )
            return False
        if prompt.length >= max_positions:
            raise UserError(
                f"{prompt.source}: The prompt has {prompt.length:,} tokens, which leaves the model no room to answer.",
                f"{self._pretrained.hint_for_length(prompt.length + self._new_tokens)} To shorten or skip long "
                "examples instead, set data.overlong to trim_context or drop.",
            )
        return True

    @property
    def _reads_as_training(self) -> bool:
        """Whether all records have the task's own formats: they are held out, or the task's data is prompts anyway."""
        return self._held_out is not None or (self._task.samples_rollouts and not self._texts)

    @cached_property
    def _task_encoder(self) -> PromptEncoder:
        return self._make_encoder(self._config)

    @cached_property
    def _plain_encoder(self) -> PromptEncoder:
        return self._make_encoder(with_default_task(self._config))

    @cached_property
    def _unanswered_encoder(self) -> PromptEncoder:
        max_positions = self._pretrained.max_positions
        longest = max(max_positions // 2, max_positions - self._new_tokens + 1)  # That includes the stop token.
        seq_len = min(self._config.data.seq_len or longest, longest)
        return self._make_encoder(with_default_task(self._config).with_(data={"seq_len": seq_len}))

    def _make_encoder(self, config: Config) -> PromptEncoder:
        only_split = EVAL if self._held_out is None else None
        return PromptEncoder(
            config, self._vocabulary, self._pretrained, self._files, only_split=only_split, copy_ids=True
        )


def _with_all_columns(files: list[SourceFile]) -> list[SourceFile]:
    """Have a table's reader shorten no column, since the user's reward function may need any."""
    return with_changed_columns(files, lambda columns: Columns(columns.renamed, columns.ignored, needs_all=True))


def _with_only_question(record: Fields, index: int, columns: Columns) -> Fields:
    """Replace a record's list of questions with the fields of one of them."""
    names = columns.find(record)
    key = names.get(first_field_name(columns.pick(record, names), ("qa", "qas")))
    if key is None or not isinstance(record[key], list) or index >= len(record[key]):
        return record
    item = record[key][index]
    other_fields = {name: value for name, value in record.items() if name != key}
    return other_fields | (item if isinstance(item, dict) else {"question": item})
