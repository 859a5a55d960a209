"""Saves a `datasets.Dataset` from the Python API as an Arrow file, which every rank and every command can read."""

import contextlib
from pathlib import Path
from typing import Any

from ulysft.errors import UserError
from ulysft.runtime import disk

BATCH_ROWS = 64  # It is a small number, since each row may be a book.


def save_dataset(dataset: Any, argument: str, folder: Path) -> str:
    """Save the dataset that was passed as `argument` in `folder`, and return the file's path.

    The file is named by its content, and is kept if it is there already, so the same rows find their token cache again.
    """
    _require_plain_dataset(dataset, argument)
    if dataset.format["columns"] is not None and not dataset.format["output_all_columns"]:
        dataset = dataset.select_columns(dataset.format["columns"])

    temporary_file = disk.temporary_path(folder / argument)
    try:
        with disk.writing(folder):
            folder.mkdir(exist_ok=True)
            digest = _write_arrow_file(dataset, temporary_file)
            path = folder / f"{argument}-{digest}.arrow"
            if not path.exists() or disk.checksum(path) != disk.checksum(temporary_file):
                temporary_file.replace(disk.temporary_path(path))
                disk.commit(path)
    finally:
        with contextlib.suppress(OSError):
            temporary_file.unlink()
    return str(path)


def _require_plain_dataset(dataset: Any, argument: str) -> None:
    """Refuse anything but a `datasets.Dataset` whose stored rows are the ones that Python sees."""
    import datasets

    if not isinstance(dataset, datasets.Dataset):
        hint = "Create one with `Dataset.from_list` or `Dataset.from_pandas`."
        if isinstance(dataset, datasets.DatasetDict):
            first_split = next(iter(dataset), "train")
            hint = f"Pass one of its splits, as in {argument}=dataset[{first_split!r}]."
        raise UserError(f"{argument} must be a datasets.Dataset, but its type is {type(dataset).__name__}.", hint)
    if dataset.format["type"] == "custom":
        hint = "Call `reset_format`, and apply the transform with `map` instead."
        raise UserError(
            f"{argument} has a transform, which ulysft would not apply, because it reads the stored rows directly.",
            hint,
        )


def _write_arrow_file(dataset: Any, path: Path) -> str:
    """Write the rows in Arrow's stream format, and return the file's digest."""
    import pyarrow as pa
    import xxhash

    schema = dataset.features.arrow_schema
    with pa.ipc.new_stream(str(path), schema) as writer:
        for batch in dataset.with_format("arrow").iter(BATCH_ROWS):
            # One chunk for each batch makes the bytes independent of how the dataset is laid out.
            writer.write_table(batch.select(schema.names).cast(schema).combine_chunks())
    digest = xxhash.xxh3_64()
    digest.update(pa.memory_map(str(path)).read_buffer())
    return digest.hexdigest()
