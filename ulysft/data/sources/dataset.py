"""A `datasets.Dataset` that a program gives. It is saved as a file, which every rank and every command can read."""

import contextlib
from pathlib import Path
from typing import Any

from ulysft.errors import UserError
from ulysft.runtime import disk

ROWS_AT_ONCE = 64  # each may be a book


def save_dataset(dataset: Any, argument: str, folder: Path) -> str:
    """The file is named by its content, so that the same rows find their store again."""
    import datasets
    import pyarrow as pa
    import xxhash

    if not isinstance(dataset, datasets.Dataset):
        hint = "Make one with `Dataset.from_list` or `Dataset.from_pandas`, or name files in the settings."
        if isinstance(dataset, datasets.DatasetDict):
            hint = f"Give one of its splits, as in {argument}=dataset[{next(iter(dataset), 'train')!r}]."
        raise UserError(f"{argument} is of the type {type(dataset).__name__}, and no datasets.Dataset.", hint)
    if dataset.format["type"] == "custom":
        hint = "Apply it with `map`, after `reset_format`."
        raise UserError(f"{argument} has a transform, which changes its rows only as Python reads them.", hint)
    if dataset.format["columns"] is not None and not dataset.format["output_all_columns"]:
        dataset = dataset.select_columns(dataset.format["columns"])
    made, digest, schema = disk.temporary_path(folder / argument), xxhash.xxh3_64(), dataset.features.arrow_schema
    try:
        with disk.writing(folder):
            folder.mkdir(exist_ok=True)
            with pa.ipc.new_stream(str(made), schema) as writer:
                for rows in dataset.with_format("arrow").iter(ROWS_AT_ONCE):
                    writer.write_table(rows.select(schema.names).cast(schema).combine_chunks())
            digest.update(pa.memory_map(str(made)).read_buffer())
            path = folder / f"{argument}-{digest.hexdigest()}.arrow"
            if not path.exists() or disk.checksum(path) != disk.checksum(made):
                made.replace(disk.temporary_path(path))
                disk.commit(path)
    finally:
        with contextlib.suppress(OSError):
            made.unlink()
    return str(path)
