"""A record's annotations: its id, and the fields of `train.eval_group_by`. They are only for the results."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from ulysft.config.data_settings import ID_FIELD
from ulysft.data.sources.columns import Columns, inner_fields_of
from ulysft.data.sources.records import BadRecord, plain_name


def id_path(columns: Columns) -> str:
    """Return the field that holds the id in a source's records."""
    return columns.renamed.get(ID_FIELD, ID_FIELD)


def pick_annotations(record: Mapping[str, Any], paths: Sequence[str], part: int, parts: int) -> dict[str, Any]:
    """Return the value at each dotted path that a record has, for the example `part` of its `parts` examples."""
    values = {path: field_at(record, path, part, parts) for path in paths}
    return {path: value for path, value in values.items() if value is not None}


def field_at(record: Mapping[str, Any], path: str, part: int = 0, parts: int = 0) -> Any:
    """Return the value at a dotted path, in any case and spacing, or None if there is none.

    If the path passes through a list with an item for each of the record's examples, it continues in the example's own
    item. So `qa.topic` is the topic of each question.
    """
    values = {plain_name(key): value for key, value in record.items()}
    steps = path.split(".")
    for depth in range(len(steps), 0, -1):  # A key may itself have dots, as in a flattened table.
        value = values.get(plain_name(".".join(steps[:depth])))
        if value is None or isinstance(value, BadRecord):
            continue
        if depth == len(steps):
            return None if isinstance(value, float) and value != value else value  # pandas writes NaN for no value.
        inner_fields = inner_fields_of(value, steps[depth])
        if steps[depth] not in inner_fields and list(inner_fields) == [str(index) for index in range(parts)]:
            inner_fields = inner_fields_of(inner_fields.get(str(part)))
        return field_at(inner_fields, ".".join(steps[depth:]), part, parts)
    return None


def as_json(value: Any) -> str:
    """Write a record or one of its values as JSON. NumPy's numbers stay numbers, and dates become text."""
    return json.dumps(value, default=lambda item: item.tolist() if hasattr(item, "tolist") else str(item))


def as_group_name(value: Any) -> str | None:
    """Return a value as text, so that 7 and "7" are one group, as they are once a table has been saved as CSV."""
    if value is None or isinstance(value, str):
        return value or None
    return json.dumps(value, ensure_ascii=False)


def without_annotations(unused_fields: Mapping[str, int], group_by: Sequence[str]) -> dict[str, int]:
    """Remove the fields of `train.eval_group_by`, and the objects that they are in, from counts of unused fields."""
    paths = [f"{plain_name(path)}." for path in group_by]
    return {
        name: count
        for name, count in unused_fields.items()
        if not any(path.startswith(f"{plain_name(name)}.") for path in paths)
    }
