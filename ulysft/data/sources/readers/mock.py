"""The source `mock:N`: N records of random tokens, each as long as a row may be."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ulysft.config import Config
from ulysft.data.sources.files import Reading, SourceFile
from ulysft.data.sources.records import BYTES_PER_TOKEN, Record
from ulysft.errors import UserError
from ulysft.pretrained.model_config import Pretrained
from ulysft.units import format_count, parse_count

DEFAULT_LENGTH = 2048
MIN_LENGTH = 4
MAX_ANSWER_TOKENS = 128
MAX_ROWS = 10**7


class _Recipe(NamedTuple):
    """All that decides the records. As a JSON list, it is the mock file's stamp."""

    rows: int
    length: int
    vocab_size: int
    task_name: str  # This only tells token caches apart. The task itself is `SourceFile.task`.
    seed: int


def mock_file(name: str, config: Config, pretrained: Pretrained, key: str) -> SourceFile:
    """Return the file that stands for `mock:N` in data.train or data.eval, as `key` says."""
    rows = parse_count(name.removeprefix("mock:"), f"The N of data.{key}=mock:N")
    length = config.data.seq_len or min(DEFAULT_LENGTH, pretrained.max_positions)
    if rows > MAX_ROWS or length < MIN_LENGTH:
        hint = f"Use at most {MAX_ROWS:,} records, and a data.seq_len of at least {MIN_LENGTH}."
        raise UserError(f"Cannot generate data.{key}={name} with {format_count(length, 'token')} in each record.", hint)
    recipe = _Recipe(rows, length, pretrained.vocab_size, config.task, seed=1 if key == "eval" else 0)
    size = BYTES_PER_TOKEN * rows * length
    return SourceFile(name, name, "mock", size, stamp=json.dumps(recipe), task=config.get_task())


class Index:
    """Generates the tokens of any record from its number."""

    def __init__(self, file: SourceFile) -> None:
        assert file.task is not None
        self._task = file.task
        self.recipe = _Recipe(*json.loads(file.stamp))

    def count(self) -> int:
        return self.recipe.rows

    def field_names(self) -> list[str]:
        return list(self.fields(0))

    def token_counts(self) -> np.ndarray:
        return np.full(self.recipe.rows, self.recipe.length)

    def ids(self, row: int) -> np.ndarray:
        generator = np.random.RandomState([self.recipe.seed, row])
        return generator.randint(self.recipe.vocab_size, size=self.recipe.length, dtype=np.int32)

    def fields(self, row: int) -> dict[str, Any]:
        """Return the record that the task makes of a row's tokens."""
        answer_tokens = min(MAX_ANSWER_TOKENS, self.recipe.length // 4)
        return self._task.mock_record(self.ids(row), answer_tokens)


def read(reading: Reading) -> Iterator[Record]:
    """Yield the records, with their fields named as `data.columns` expects them."""
    index = Index(reading.file)
    renamed = reading.columns.renamed
    for row in range(reading.line - 1, index.count()):
        fields = {renamed.get(name, name): value for name, value in index.fields(row).items()}
        yield Record(reading.file_index, row + 1, 0, BYTES_PER_TOKEN * index.recipe.length, fields)
