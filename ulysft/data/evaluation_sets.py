"""The evaluation data's named sets and steps, and the id and the groups of each of its examples."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import xxhash

from ulysft.config import Config
from ulysft.data.cache.annotations import as_group_name, as_json, field_at, id_path
from ulysft.data.packing.order import Row, Step, position_after
from ulysft.data.prepared import PreparedSource
from ulysft.data.row_plan import set_indexes
from ulysft.data.sources.records import EVAL, quote
from ulysft.errors import UserError

# Each group adds a series of each metric to the trackers.
MAX_GROUPS = 200


class PlannedStep(NamedTuple):
    """One step of an evaluation. All of its rows belong to one set, or to none."""

    set_name: str | None
    rows: np.ndarray


class EvaluationSets:
    """The evaluation examples of a prepared source. A set without examples, or an unusable group, is an error."""

    def __init__(self, source: PreparedSource, config: Config) -> None:
        self._cache = source.cache
        self._rows = source.row_plan.eval
        self._data = config.data
        self._task = config.get_task()
        self._group_by = config.train.eval_group_by
        self.names = config.data.eval_set_names
        self.examples = np.flatnonzero(source.row_plan.splits == EVAL)  # Their indexes in the token cache.
        self._wanted_rows = np.arange(self._rows.size)
        # The index in `names` of each row's set. The rows without a set come after the last name.
        self._set_of_row = np.zeros(self._rows.size, int)
        if self.names:
            first_examples = self._rows.pieces["example"][self._rows.starts[:-1]]
            self._set_of_row = set_indexes(self._cache, self._data, first_examples)
        self._require_examples_in_each_set()
        self._require_usable_groups()

    def keep_only_rows_of(self, examples: Sequence[int]) -> None:
        """Have the steps leave out the rows that hold none of these examples."""
        row_of_piece = np.repeat(np.arange(self._rows.size), np.diff(self._rows.starts))
        pieces = self._rows.pieces
        self._wanted_rows = np.unique(row_of_piece[np.isin(pieces["example"], examples) & (pieces["targets"] > 0)])

    def plan_steps(self, rows_per_step: int) -> list[PlannedStep]:
        steps = []
        for index, name in enumerate([*self.names, None]):
            rows = self._wanted_rows[self._set_of_row[self._wanted_rows] == index]
            starts = range(0, len(rows), rows_per_step)
            steps += [PlannedStep(name, rows[start : start + rows_per_step]) for start in starts]
        return steps

    def steps(self, rows_per_step: int, steps_done: int) -> Iterator[Step]:
        for number, step in enumerate(self.plan_steps(rows_per_step)[steps_done:], steps_done + 1):
            rows = [Row.from_rows(self._cache, self._rows, index) for index in step.rows.tolist()]
            yield Step(rows, position_after(number, rows_per_step))

    def digest(self, name: str) -> str:
        """Hash what decides the metrics of one named set."""
        examples = self.examples[set_indexes(self._cache, self._data, self.examples) == self.names.index(name)]
        digest = xxhash.xxh3_128(self._cache.table["digest"][examples].tobytes())
        for example in examples.tolist():
            for column in self._task.columns:
                digest.update(self._cache.column_values(column, example).tobytes())
            if self._task.keeps_records and self._cache.records:  # A reward function may read any field.
                digest.update(as_json(self._cache.records.fields_of(example)).encode())
        return digest.hexdigest()

    def annotations(self, example: int) -> dict[str, Any]:
        """Return whichever of the keys `id`, `set` and `groups` an example's result has."""
        file = self._cache.files[self._cache.table["file"][example]]
        fields = self._cache.records.fields_of(example) if self._cache.records else {}
        annotations = {
            "id": field_at(fields, id_path(file.columns)),
            "set": self._data.sources("eval")[file.entry].name if self.names else None,
            "groups": {path: as_group_name(field_at(fields, path)) for path in self._group_by} or None,
        }
        return {key: value for key, value in annotations.items() if value is not None}

    def _require_examples_in_each_set(self) -> None:
        for index, name in enumerate(self.names):
            if index not in self._set_of_row:
                hint = "Run `ulysft prepare` without the name to see what was left out, or remove the set."
                raise UserError(f"The evaluation set {name} has no example left to use.", hint)

    def _require_usable_groups(self) -> None:
        if not self._group_by:
            return
        values: dict[str, set[str]] = {path: set() for path in self._group_by}
        for example in self.examples.tolist():
            for path, value in self.annotations(example)["groups"].items():
                if value is not None:
                    values[path].add(value)
                if len(values[path]) > MAX_GROUPS:
                    raise UserError(
                        f"The field {quote(path)} of train.eval_group_by has more than {MAX_GROUPS} different values.",
                        "Group by a field with fewer values. A transform can add one, such as a range of numbers.",
                    )
        for path in self._group_by:
            if not values[path]:
                raise UserError(
                    f"No evaluation record has the field {quote(path)}, which train.eval_group_by names.",
                    "Correct the name, with dots for a nested field. To evaluate without groups, set "
                    "'train.eval_group_by=[]'.",
                )
