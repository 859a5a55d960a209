"""`mock:N`: N rows of random tokens, each as long as a row may be."""

import json
from collections.abc import Iterator
from typing import Any

import numpy as np

from ulysft.config import Config
from ulysft.data.sources.files import Reading, SourceFile
from ulysft.data.sources.records import Columns, Record
from ulysft.errors import UserError
from ulysft.pretrained.model_config import Pretrained
from ulysft.tasks import task_class
from ulysft.units import parse_count

DEFAULT_LENGTH = 2048
MAX_ANSWER = 128
MAX_ROWS = 10**7


def mock_file(name: str, config: Config, pretrained: Pretrained, key: str) -> SourceFile:
    rows = parse_count(name.removeprefix("mock:"), f"The N of data.{key}=mock:N")
    length = config.data.seq_len or min(DEFAULT_LENGTH, pretrained.max_positions)
    if rows > MAX_ROWS or length < 4:
        raise UserError(f"data.{key}={name} cannot be made.", f"Give up to {MAX_ROWS:,} rows, of 4 tokens or more.")
    recipe = [rows, length, pretrained.vocab_size, config.task, int(key == "eval")]
    return SourceFile(name, name, "mock", 4 * rows * length, json.dumps(recipe))


class Index:
    def __init__(self, file: SourceFile, columns: Columns) -> None:
        self.rows, self.length, self.vocabulary, self.task, self.seed = json.loads(file.stamp)

    def count(self) -> int:
        return self.rows

    def field_names(self) -> list[str]:
        return list(self.fields(0))

    def token_counts(self) -> np.ndarray:
        return np.full(self.rows, self.length)

    def ids(self, row: int) -> np.ndarray:
        return np.random.RandomState([self.seed, row]).randint(self.vocabulary, size=self.length, dtype=np.int32)

    def fields(self, row: int) -> dict[str, Any]:
        ids, answer = self.ids(row), min(MAX_ANSWER, self.length // 4)
        return task_class(self.task)().mock_record(ids, answer)


def read(reading: Reading) -> Iterator[Record]:
    rows, renamed = Index(reading.file, reading.columns), reading.columns.renamed
    for row in range(reading.line - 1, rows.rows):
        fields = {renamed.get(name, name): value for name, value in rows.fields(row).items()}
        yield Record(reading.number, row + 1, 0, 4 * rows.length, fields)
