"""The evaluation data's named sets and steps, and the id and the groups of each of its examples."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ulysft.config import Config
from ulysft.data.cache.annotations import as_group_name, field_at, id_path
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
    rows: range


class EvaluationSets:
    """The evaluation examples of a prepared source. A set without examples, or an unusable group, is an error."""

    def __init__(self, source: PreparedSource, config: Config) -> None:
        self._cache = source.cache
        self._rows = source.row_plan.eval
        self._data = config.data
        self._group_by = config.train.eval_group_by
        self.names = config.data.eval_set_names
        self.examples = np.flatnonzero(source.row_plan.splits == EVAL)  # Their indexes in the token cache.
        # The rows of each set are adjacent, and those of the sources without a name come last.
        self._row_counts = np.array([self._rows.size])
        if self.names:
            first_examples = self._rows.pieces["example"][self._rows.starts[:-1]]
            sets = set_indexes(self._cache, self._data, first_examples)
            self._row_counts = np.bincount(sets, minlength=len(self.names) + 1)
        self._require_examples_in_each_set()
        self._require_usable_groups()

    def plan_steps(self, rows_per_step: int) -> list[PlannedStep]:
        steps, stop = [], 0
        for name, row_count in zip([*self.names, None], self._row_counts.tolist(), strict=True):
            start, stop = stop, stop + row_count
            firsts = range(start, stop, rows_per_step)
            steps += [PlannedStep(name, range(first, min(stop, first + rows_per_step))) for first in firsts]
        return steps

    def steps(self, rows_per_step: int, steps_done: int) -> Iterator[Step]:
        for number, step in enumerate(self.plan_steps(rows_per_step)[steps_done:], steps_done + 1):
            rows = [Row.from_rows(self._cache, self._rows, index) for index in step.rows]
            yield Step(rows, position_after(number, rows_per_step))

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
        for name, row_count in zip(self.names, self._row_counts, strict=False):
            if not row_count:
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
                    "Correct the name. Write a nested field with dots, as in meta.language.",
                )
