"""`mock:N`: N rows of random tokens, each as long as a row may be."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from ulysft.batch import IGNORE
from ulysft.data.sources.files import Reading, SourceFile
from ulysft.data.sources.records import Columns, Record
from ulysft.errors import UserError
from ulysft.units import parse_count

if TYPE_CHECKING:
    from ulysft.config import Config
    from ulysft.pretrained import Pretrained

DEFAULT_LENGTH = 2048
MAX_ANSWER = 128
MAX_ROWS = 10**7


def mock_file(name: str, config: Config, pretrained: Pretrained, key: str) -> SourceFile:
    rows = parse_count(name.removeprefix("mock:"), f"The N of data.{key}=mock:N")
    length = config.data.seq_len or min(DEFAULT_LENGTH, pretrained.max_positions)
    if rows > MAX_ROWS or length < 4:
        raise UserError(f"data.{key}={name} takes up to {MAX_ROWS:,} rows, and a data.seq_len of 4 or more.")
    recipe = [rows, length, pretrained.vocab_size, config.task, int(key == "eval")]
    return SourceFile(name, name, "mock", 4 * rows * length, json.dumps(recipe))


class MockRows:
    def __init__(self, file: SourceFile) -> None:
        self.rows, self.length, self.vocabulary, self.task, self.seed = json.loads(file.stamp)

    def ids(self, row: int) -> np.ndarray:
        return np.random.RandomState([self.seed, row]).randint(self.vocabulary, size=self.length, dtype=np.int32)

    def fields(self, row: int) -> dict[str, Any]:
        ids, answer = self.ids(row), min(MAX_ANSWER, self.length // 4)
        if self.task == "reward":
            return {"prompt": ids[: -2 * answer], "chosen": ids[-2 * answer : -answer], "rejected": ids[-answer:]}
        if self.task == "pretrain":
            return {"input_ids": ids}
        return {"input_ids": ids, "labels": np.where(np.arange(self.length) < self.length - answer, IGNORE, ids)}


def read(reading: Reading) -> Iterator[Record]:
    rows, renamed = MockRows(reading.file), reading.columns.renamed
    for row in range(reading.line - 1, rows.rows):
        fields = {renamed.get(name, name): value for name, value in rows.fields(row).items()}
        yield Record(reading.number, row + 1, 0, 4 * rows.length, fields)


def open_tokens(file: SourceFile, columns: Columns) -> MockRows:
    return MockRows(file)


def count_records(file: SourceFile) -> int:
    return MockRows(file).rows


def token_counts(file: SourceFile, columns: Columns) -> np.ndarray:
    rows = MockRows(file)
    return np.full(rows.rows, rows.length)


def field_names(file: SourceFile) -> list[str]:
    return list(MockRows(file).fields(0))
