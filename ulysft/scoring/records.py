"""Collects the results of examples, which arrive in the order of the rows, into the lines of their records."""

from collections import defaultdict
from collections.abc import Container, Iterable
from typing import Any

import numpy as np

from ulysft.data.cache.annotations import as_group_name, field_at
from ulysft.data.corpus import Corpus
from ulysft.errors import UserError
from ulysft.tasks.base import GROUP, Result
from ulysft.tasks.scoring import Scoring


class RecordCollector:
    """Divides the records into items, each of which gives one line: a record, or with `best` a group of records.

    A record is known by the index of its first example in the token cache, and an item by its first record.
    """

    def __init__(self, corpus: Corpus, task: Scoring, *, best: bool) -> None:
        assert corpus.evaluation is not None and corpus.evaluation_sets is not None
        self._cache = corpus.evaluation.cache
        self._sets = corpus.evaluation_sets
        self._task = task
        self._best = best
        self._results: dict[int, Result] = {}  # By the example, until its item is complete.

        # A record that has lost an example, as one that is too long, is left out: its score would be of only a part.
        records = np.arange(len(self._cache.table)) - self._cache.table["part"]
        is_used = np.zeros(len(records), bool)
        is_used[self._sets.examples] = True
        self._examples_of_record: dict[int, list[int]] = defaultdict(list)
        for example in np.flatnonzero(~np.isin(records, records[~is_used])).tolist():
            self._examples_of_record[int(records[example])].append(example)

        item_by_key: dict[Any, int] = {}
        self.records_of_item: dict[int, list[int]] = defaultdict(list)
        for record in self._examples_of_record:
            item = item_by_key.setdefault(self._group_of(record) if best else record, record)
            self.records_of_item[item].append(record)
        self._item_of_example = {example: item for item in self.records_of_item for example in self.examples_of(item)}

    def examples_of(self, item: int) -> list[int]:
        return [example for record in self.records_of_item[item] for example in self._examples_of_record[record]]

    def add(self, results: Iterable[tuple[int, Result]], done: Container[int]) -> dict[int, list[Result]]:
        """Take the results of some examples, and return the line of each item that is now complete and not `done`."""
        touched_items = set()
        for example, result in results:
            item = self._item_of_example.get(example)
            if item is not None and item not in done:
                self._results[example] = result
                touched_items.add(item)
        complete = [item for item in touched_items if all(map(self._results.__contains__, self.examples_of(item)))]
        return {item: [self._line_of(item)] for item in sorted(complete)}

    def _line_of(self, item: int) -> Result:
        results = {
            record: [self._results.pop(example) for example in self._examples_of_record[record]]
            for record in self.records_of_item[item]
        }
        scores = {record: self._task.record_result(results[record]) for record in results}
        if self._best:
            key = str(self._task.ranking_key)
            best = max(scores, key=lambda record: np.nan_to_num(scores[record][key], nan=-np.inf))
            return self._fields_of(best) | {"score": scores[best][key]}
        tokens = max(result["tokens"] for result in results[item])
        return self._sets.annotations(item) | {"source": self._cache.source(item), "tokens": tokens} | scores[item]

    def _fields_of(self, record: int) -> dict[str, Any]:
        assert self._cache.records is not None
        return self._cache.records.fields_of(record)

    def _group_of(self, record: int) -> str:
        where = self._cache.source(record)
        if len(self._examples_of_record[record]) > 1:
            hint = "Write each answer as a record of its own, or leave out --best."
            raise UserError(f"{where}: The record has several answers, but --best chooses among records.", hint)
        field = self._cache.files[self._cache.table["file"][record]].columns.renamed.get(GROUP.name, GROUP.name)
        group = as_group_name(field_at(self._fields_of(record), field))
        if group is None:
            problem = f"{where}: The record has no field {field!r}, which tells --best which records to compare."
            raise UserError(problem, "Add that field, or set data.columns.group to the field that has it.")
        return group
