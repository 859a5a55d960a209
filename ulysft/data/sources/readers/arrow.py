"""Parquet, and Arrow as `save_to_disk` or Feather writes it. A record's `line` is its row, from 1."""

import json
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from ulysft.data.sources import records
from ulysft.data.sources.files import Reading, SourceFile, open_bytes
from ulysft.data.sources.records import BadRecord, Columns, Record, parse_json, plain_name, too_large
from ulysft.data.sources.values import as_ids
from ulysft.errors import UserError

# Rows become Python objects this many at a time: few, as each may be a book.
ROWS_AT_ONCE = 64
_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)


def read(reading: Reading) -> Iterator[Record]:
    file, row = reading.file, reading.line - 1
    with _open(file) as source:
        schema, batches = (_parquet if file.format == "parquet" else _ipc)(source, reading)
        wanted, others = _wanted(schema, file, reading.columns), _others(schema, reading.columns)
        classes = _class_names(schema)
        for batch in batches:
            columns = [_cells(batch.column(name), classes.get(name)) for name in wanted]
            unused = {name: _outline(batch.column(name)) for name in others}
            for at in range(batch.num_rows):
                row += 1
                cells = {name: column[at] for name, column in zip(wanted, columns, strict=True)}
                # A stream's windows follow the sizes, so a size must not depend on where the batch began.
                if (size := _weight(cells)) > records.MAX_RECORD_BYTES:
                    raise too_large(f"{file.name}:{row}")
                fault = next((cell for cell in cells.values() if isinstance(cell, BadRecord)), None)
                yield Record(reading.number, row, 0, size, fault or {n: c[at] for n, c in unused.items()} | cells)


class Index:
    def __init__(self, file: SourceFile, columns: Columns) -> None:
        self.file = file
        self.table = pa.ipc.open_stream(pa.memory_map(file.url)).read_all() if file.in_place else pa.table({})
        names = columns.find(self.table.column_names)
        self.columns = [self.table[names[ours]] for ours in ("input_ids", "token_ids") if ours in names]
        self.chunks = [column.chunks for column in self.columns]
        self.starts = [0, *accumulate(len(chunk) for chunk in self.chunks[0])] if self.chunks else [0]

    def count(self) -> int | None:
        if self.file.format != "parquet":
            return self.table.num_rows if self.file.in_place else None
        with _open(self.file) as source:
            return pq.ParquetFile(source).metadata.num_rows

    def field_names(self) -> list[str]:
        with _open(self.file) as source:
            return self.table.column_names if self.file.in_place else pq.read_schema(source).names

    def token_counts(self) -> np.ndarray | None:
        if len(self.columns) != 1 or not isinstance(self.columns[0].type, _LISTS) or self.columns[0].null_count:
            return None
        return pc.list_value_length(self.columns[0]).to_numpy()

    def ids(self, row: int) -> np.ndarray:
        number = bisect_right(self.starts, row) - 1
        cells = (_cells(chunks[number].slice(row - self.starts[number], 1), None)[0] for chunks in self.chunks)
        return as_ids(next(cell for cell in cells if cell is not None), "input_ids")


@contextmanager
def _open(file: SourceFile) -> Iterator[Any]:
    if file.in_place:
        yield pa.memory_map(file.url)  # unmapped when the last array that points into it goes
    else:
        with open_bytes(file) as stream:
            yield stream


def _parquet(source: Any, reading: Reading) -> tuple[pa.Schema, Iterator[pa.RecordBatch]]:
    # With a buffer, pages are read as they are needed; without, a whole row group would be.
    parquet = pq.ParquetFile(source, buffer_size=2**20, pre_buffer=False)
    schema, meta = parquet.schema_arrow, parquet.metadata
    starts = [0, *accumulate(meta.row_group(group).num_rows for group in range(meta.num_row_groups))]
    first = bisect_right(starts, reading.line - 1) - 1
    wanted = _wanted(schema, reading.file, reading.columns) + _others(schema, reading.columns) or schema.names[:1]
    groups = range(first, meta.num_row_groups)
    each = (parquet.iter_batches(ROWS_AT_ONCE, [group], wanted, use_threads=False) for group in groups)
    return schema, _sliced((batch for batches in each for batch in batches), reading.line - 1 - starts[first])


def _ipc(source: Any, reading: Reading) -> tuple[pa.Schema, Iterator[pa.RecordBatch]]:
    if reading.file.in_place or not source.peek(6).startswith(b"ARROW1"):
        batches = reader = pa.ipc.open_stream(source)
    else:
        reader = pa.ipc.open_file(source)
        batches = map(reader.get_batch, range(reader.num_record_batches))
    return reader.schema, _sliced(batches, reading.line - 1)


def _sliced(batches: Iterator[pa.RecordBatch], skip: int) -> Iterator[pa.RecordBatch]:
    for batch in batches:
        if skip < batch.num_rows:
            batch.validate(full=True)  # a damaged offset would otherwise point outside the file
        yield from (batch.slice(start, ROWS_AT_ONCE) for start in range(skip, batch.num_rows, ROWS_AT_ONCE))
        skip = max(0, skip - batch.num_rows)


def _wanted(schema: pa.Schema, file: SourceFile, columns: Columns) -> list[str]:
    try:
        wanted = list(dict.fromkeys(columns.find(schema.names).values()))
    except BadRecord as fault:
        raise fault.at(file.name) from None
    for name in wanted:
        if schema.names.count(name) > 1:
            raise UserError(f"{file.name}: Two columns are named {name!r}.", "Rename or remove one.")
    return wanted


def _others(schema: pa.Schema, columns: Columns) -> list[str]:
    """Those that are read only to be reported."""
    known = columns.find(schema.names).values()
    names = (name for name in schema.names if name not in known and plain_name(name) not in columns.ignored)
    return [name for name in names if schema.names.count(name) == 1]


def _outline(column: pa.Array) -> list[Any]:
    """Enough of each cell to tell whether it is empty, or a false label. It may be an image, or a second document."""
    kind = column.type
    if pa.types.is_string(kind) or pa.types.is_large_string(kind):
        return pc.utf8_slice_codeunits(column, 0, 8).to_pylist()
    if pa.types.is_boolean(kind) or pa.types.is_integer(kind) or pa.types.is_floating(kind):
        return column.to_pylist()
    filled = pc.list_value_length(column) if isinstance(kind, _LISTS) else column.is_valid()
    return ["..." if one else None for one in filled.to_pylist()]


def _class_names(schema: pa.Schema) -> dict[str, list[str]]:
    """`datasets` stores a ClassLabel as a number, and its words in the schema."""
    features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features") or {}
    kinds = {name: kind for name, kind in features.items() if isinstance(kind, dict)}
    return {name: kind["names"] for name, kind in kinds.items() if kind.get("_type") == "ClassLabel"}


def _cells(column: pa.Array, classes: list[str] | None) -> list[Any]:
    kind = column.type
    if isinstance(kind, _LISTS) and pa.types.is_integer(kind.value_type) and not column.null_count:
        flat = column.flatten()
        if not flat.null_count:
            ends = np.cumsum(pc.list_value_length(column).to_numpy())
            return [cell if len(cell) else [] for cell in np.split(flat.to_numpy(), ends[:-1])]
    cells = column.to_pylist()
    if classes is not None:
        return [classes[cell] if cell in range(len(classes)) else None for cell in cells]
    if pa.types.is_string(kind) or pa.types.is_large_string(kind):
        return cells
    for at, cell in enumerate(cells):
        try:
            cells[at] = _plain(cell, kind)
        except BadRecord as fault:
            cells[at] = fault
    return cells


def _plain(value: Any, kind: pa.DataType) -> Any:
    """The value as it was before Arrow gave it a type."""
    if value is None:
        return None
    if isinstance(kind, pa.JsonType):
        return parse_json(value)
    if isinstance(kind, pa.StructType):  # each item has the keys of all the others, as nulls
        return {key: _plain(item, kind.field(key).type) for key, item in value.items() if item is not None}
    if isinstance(kind, _LISTS) and not pa.types.is_integer(kind.value_type):
        return [_plain(item, kind.value_type) for item in value]
    if pa.types.is_float32(kind):
        return float(str(np.float32(value)))  # 0.1, not 0.10000000149
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            raise BadRecord("broken text", "A cell holds bytes that are not UTF-8.", "Save them as text.") from None
    return value


def _weight(value: Any) -> int:
    if isinstance(value, str):
        return len(value)
    if isinstance(value, dict):
        return sum(map(_weight, value.values()))
    if isinstance(value, np.ndarray) or (isinstance(value, list) and value and type(value[0]) is int):
        return 4 * len(value)
    return sum(map(_weight, value)) if isinstance(value, list) else 4
