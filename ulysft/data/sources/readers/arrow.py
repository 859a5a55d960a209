"""Reads Parquet, and Arrow as `save_to_disk` or Feather writes it. A record's `line` is its row number, from 1."""

import json
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import accumulate, chain
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from ulysft.data.sources import records
from ulysft.data.sources.byte_streams import open_bytes
from ulysft.data.sources.columns import Columns
from ulysft.data.sources.files import Reading, SourceFile
from ulysft.data.sources.records import BYTES_PER_TOKEN, BadRecord, Record, parse_json, plain_name, too_large
from ulysft.data.sources.values import as_ids, is_ids
from ulysft.errors import UserError

# Rows become Python objects this many at a time. It is a small number, since each row may be a book.
BATCH_ROWS = 64
_PARQUET_BUFFER_BYTES = 2**20
_PREVIEW_CHARS = 8
_SCALAR_BYTES = 4
_LIST_TYPES = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)


def read(reading: Reading) -> Iterator[Record]:
    """Yield a record for each row. Of a column that holds no record field, it has only a preview."""
    file = reading.file
    open_batches = _open_parquet_batches if file.format == "parquet" else _open_ipc_batches
    with _open_file(file) as source:
        schema, batches = open_batches(source, reading)
        field_names = _field_column_names(schema, file, reading.columns)
        unused_names = _unused_column_names(schema, reading.columns)
        class_names = _class_label_names(schema)
        line = reading.line
        for batch in batches:
            field_columns = {
                name: _to_python(batch.column(name), class_names.get(name), keep_invalid=reading.columns.needs_all)
                for name in field_names
            }
            unused_columns = {name: _preview(batch.column(name)) for name in unused_names}
            for row in range(batch.num_rows):
                fields = {name: column[row] for name, column in field_columns.items()}
                # A stream's windows follow the sizes, so a size must not depend on where the batch began.
                size = _estimate_size(fields)
                if size > records.MAX_RECORD_BYTES:
                    raise too_large(f"{file.name}:{line}")
                error = next((value for value in fields.values() if isinstance(value, BadRecord)), None)
                previews = {name: column[row] for name, column in unused_columns.items()}
                yield Record(reading.file_index, line, 0, size, error or (previews | fields))
                line += 1


class Index:
    """Answers from Parquet's metadata, or from an Arrow file that is mapped in place."""

    def __init__(self, file: SourceFile) -> None:
        self._file = file
        self._table = pa.ipc.open_stream(pa.memory_map(file.url)).read_all() if file.in_place else pa.table({})
        names = file.columns.find(self._table.column_names)
        self._id_columns = [self._table[names[field]] for field in ("input_ids", "token_ids") if field in names]
        self._chunks_by_column = [column.chunks for column in self._id_columns]
        chunks = self._chunks_by_column[0] if self._id_columns else []
        self._chunk_starts = [0, *accumulate(len(chunk) for chunk in chunks)]

    def count(self) -> int | None:
        if self._file.format == "parquet":
            with _open_file(self._file) as source:
                return pq.ParquetFile(source).metadata.num_rows
        return self._table.num_rows if self._file.in_place else None

    def field_names(self) -> list[str]:
        if self._file.in_place:
            return self._table.column_names
        with _open_file(self._file) as source:
            return pq.read_schema(source).names

    def token_counts(self) -> np.ndarray | None:
        if len(self._id_columns) != 1:
            return None
        (column,) = self._id_columns
        if not isinstance(column.type, _LIST_TYPES) or column.null_count:
            return None
        return pc.list_value_length(column).to_numpy()

    def ids(self, row: int) -> np.ndarray:
        """Return a row's `input_ids`, or its `token_ids` if it has none."""
        chunk_index = bisect_right(self._chunk_starts, row) - 1
        row_in_chunk = row - self._chunk_starts[chunk_index]
        values = (_to_python(chunks[chunk_index].slice(row_in_chunk, 1))[0] for chunks in self._chunks_by_column)
        return as_ids(next(value for value in values if value is not None), "input_ids")


@contextmanager
def _open_file(file: SourceFile) -> Iterator[Any]:
    if file.in_place:
        yield pa.memory_map(file.url)  # It is unmapped when the last array that points into it is freed.
    else:
        with open_bytes(file) as stream:
            yield stream


def _open_parquet_batches(source: Any, reading: Reading) -> tuple[pa.Schema, Iterator[pa.RecordBatch]]:
    """Return the schema, and the batches from `reading.line` on. Earlier row groups are not read."""
    # With a buffer, pages are read as they are needed. Without one, a full row group would be.
    parquet = pq.ParquetFile(source, buffer_size=_PARQUET_BUFFER_BYTES, pre_buffer=False)
    schema = parquet.schema_arrow
    metadata = parquet.metadata
    group_sizes = [metadata.row_group(group).num_rows for group in range(metadata.num_row_groups)]
    group_starts = [0, *accumulate(group_sizes)]
    first_row = reading.line - 1
    first_group = bisect_right(group_starts, first_row) - 1

    names = _field_column_names(schema, reading.file, reading.columns) + _unused_column_names(schema, reading.columns)
    if not names:
        names = schema.names[:1]  # It takes a column to count the rows.
    batches = chain.from_iterable(
        parquet.iter_batches(BATCH_ROWS, [group], names, use_threads=False)
        for group in range(first_group, len(group_sizes))
    )
    return schema, _small_batches(batches, skip_rows=first_row - group_starts[first_group])


def _open_ipc_batches(source: Any, reading: Reading) -> tuple[pa.Schema, Iterator[pa.RecordBatch]]:
    """Return the schema, and the batches from `reading.line` on, of Arrow's stream format or its file format."""
    if reading.file.in_place or not source.peek(6).startswith(b"ARROW1"):
        reader = pa.ipc.open_stream(source)
        batches = reader
    else:
        reader = pa.ipc.open_file(source)
        batches = map(reader.get_batch, range(reader.num_record_batches))
    return reader.schema, _small_batches(batches, skip_rows=reading.line - 1)


def _small_batches(batches: Iterable[pa.RecordBatch], skip_rows: int) -> Iterator[pa.RecordBatch]:
    """Validate the batches, and cut them into slices of at most `BATCH_ROWS`."""
    for batch in batches:
        if skip_rows < batch.num_rows:
            batch.validate(full=True)  # A damaged offset would otherwise point outside the file.
        for start in range(skip_rows, batch.num_rows, BATCH_ROWS):
            yield batch.slice(start, BATCH_ROWS)
        skip_rows = max(0, skip_rows - batch.num_rows)


def _field_column_names(schema: pa.Schema, file: SourceFile, columns: Columns) -> list[str]:
    """Return the names of the columns that are read in full."""
    try:
        names = columns.needed(schema.names)
    except BadRecord as error:
        raise error.to_user_error(file.name) from None
    for name in names:
        if schema.names.count(name) > 1:
            raise UserError(f"{file.name}: Two columns are named {name!r}.", "Rename or remove one of them.")
    return names


def _unused_column_names(schema: pa.Schema, columns: Columns) -> list[str]:
    """Return the names of the columns that are read only to be reported as unused."""
    field_names = columns.needed(schema.names)
    return [
        name
        for name in schema.names
        if name not in field_names and plain_name(name) not in columns.ignored and schema.names.count(name) == 1
    ]


def _preview(column: pa.Array) -> list[Any]:
    """Return enough of each cell to tell whether it is empty or a false label. It may be an image or a document."""
    arrow_type = column.type
    if _is_string(arrow_type):
        return pc.utf8_slice_codeunits(column, 0, _PREVIEW_CHARS).to_pylist()
    if pa.types.is_boolean(arrow_type) or pa.types.is_integer(arrow_type) or pa.types.is_floating(arrow_type):
        return column.to_pylist()
    has_content = pc.list_value_length(column) if isinstance(arrow_type, _LIST_TYPES) else column.is_valid()
    return ["..." if is_filled else None for is_filled in has_content.to_pylist()]


def _class_label_names(schema: pa.Schema) -> dict[str, list[str]]:
    """Return the class names of each `ClassLabel` column. `datasets` puts them in the schema, and numbers in cells."""
    metadata = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    features = metadata.get("info", {}).get("features") or {}
    return {
        name: feature["names"]
        for name, feature in features.items()
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
    }


def _to_python(column: pa.Array, class_names: list[str] | None = None, *, keep_invalid: bool = False) -> list[Any]:
    """Convert a column's cells. Lists of integers become NumPy views.

    An invalid cell becomes a `BadRecord`. With `keep_invalid` it stays as it is, since a transform may never use it.
    """
    arrow_type = column.type
    if isinstance(arrow_type, _LIST_TYPES) and pa.types.is_integer(arrow_type.value_type) and not column.null_count:
        integers = column.flatten()
        if not integers.null_count:
            ends = np.cumsum(pc.list_value_length(column).to_numpy())
            return [cell if len(cell) else [] for cell in np.split(integers.to_numpy(), ends[:-1])]
    cells = column.to_pylist()
    if class_names is not None:
        return [class_names[cell] if cell in range(len(class_names)) else None for cell in cells]
    if _is_string(arrow_type):
        return cells
    for row, cell in enumerate(cells):
        try:
            cells[row] = _restore_value(cell, arrow_type)
        except BadRecord as error:
            cells[row] = cell if keep_invalid else error
    return cells


def _restore_value(value: Any, arrow_type: pa.DataType) -> Any:
    """Return a value as it was before Arrow gave it a type."""
    if value is None:
        return None
    if isinstance(arrow_type, pa.JsonType):
        return parse_json(value)
    if isinstance(arrow_type, pa.StructType):  # Arrow gives each struct the keys of all the others, as nulls.
        return {
            key: _restore_value(item, arrow_type.field(key).type) for key, item in value.items() if item is not None
        }
    if isinstance(arrow_type, _LIST_TYPES) and not pa.types.is_integer(arrow_type.value_type):
        return [_restore_value(item, arrow_type.value_type) for item in value]
    if pa.types.is_float32(arrow_type):
        return float(str(np.float32(value)))  # This gives 0.1, and not 0.10000000149.
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            raise BadRecord(
                "broken text", "A cell holds bytes that are not UTF-8.", "Save that column as UTF-8 text."
            ) from None
    return value


def _is_string(arrow_type: pa.DataType) -> bool:
    return pa.types.is_string(arrow_type) or pa.types.is_large_string(arrow_type)


def _estimate_size(value: Any) -> int:
    """Estimate a value's size in bytes from the value alone."""
    if isinstance(value, str | bytes):
        return len(value)
    if isinstance(value, dict):
        return sum(map(_estimate_size, value.values()))
    if is_ids(value):
        return BYTES_PER_TOKEN * len(value)
    if isinstance(value, list):
        return sum(map(_estimate_size, value))
    return _SCALAR_BYTES
