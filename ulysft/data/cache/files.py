"""The files of a token cache's folder: writing them from a source, and opening them again."""

import json
from collections import Counter
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import xxhash
from tqdm import tqdm

from ulysft.data.cache.checked_array import CheckedArray, map_array, write_block_checksums
from ulysft.data.cache.chunks import Chunk
from ulysft.data.cache.columns import COLUMN_DTYPE, ColumnDigest
from ulysft.data.cache.encoder import Encoder, batch_bytes, batch_records
from ulysft.data.cache.parallel import map_in_order
from ulysft.data.cache.token_cache import EXAMPLE, LINK, TOKEN_DTYPE, TURN, Drop, StoredRecords, TokenCache, Tree
from ulysft.data.sources.readers import read_records
from ulysft.redaction import public_url

TABLE_FILE = "examples.bin"
TOKENS_FILE = "tokens.bin"
LABELS_FILE = "labels.bin"
DROPS_FILE = "drops.jsonl"
LINKS_FILE = "links.bin"
TURNS_FILE = "turns.bin"
RECORDS_FILE = "records.bin"
RECORD_ENDS_FILE = "record-ends.bin"
TEACHES_NOTHING_FILE = "teaches-nothing.bin"
_REPLACEMENT_SUFFIX = ".new"


def open_cache(folder: Path, encoder: Encoder) -> TokenCache:
    """Map a finished token cache. Its large arrays are verified as they are read."""
    tree = None
    if encoder.makes_tree:
        tree = Tree(map_array(folder / LINKS_FILE, LINK), map_array(folder / TURNS_FILE, TURN))
    records = None
    if encoder.stores_records:
        records = StoredRecords(CheckedArray(folder / RECORDS_FILE, "u1"), map_array(folder / RECORD_ENDS_FILE, "<i8"))
    column_paths = _column_paths(folder, encoder)
    return TokenCache(
        table=map_array(folder / TABLE_FILE, EXAMPLE),
        tokens=CheckedArray(folder / TOKENS_FILE, TOKEN_DTYPE),
        labels=CheckedArray(folder / LABELS_FILE, TOKEN_DTYPE),
        files=encoder.files,
        bos_id=encoder.vocabulary.bos_id,
        eos_id=encoder.vocabulary.eos_id,
        task_columns={name: CheckedArray(path, COLUMN_DTYPE) for name, path in column_paths.items()},
        tree=tree,
        records=records,
    )


def open_unfinished_cache(folder: Path, encoder: Encoder) -> TokenCache:
    """Map what `tokenize_files` has written, with a table and task columns that can be changed."""
    column_paths = _column_paths(folder, encoder)
    return TokenCache(
        table=map_array(folder / TABLE_FILE, EXAMPLE, writable=True),
        tokens=map_array(folder / TOKENS_FILE, TOKEN_DTYPE),
        labels=map_array(folder / LABELS_FILE, TOKEN_DTYPE),
        files=encoder.files,
        bos_id=encoder.vocabulary.bos_id,
        eos_id=encoder.vocabulary.eos_id,
        task_columns={name: map_array(path, COLUMN_DTYPE, writable=True) for name, path in column_paths.items()},
    )


def open_replacement(folder: Path, name: str) -> BinaryIO:
    """Open a file for writing, which takes the place of the file `name` in `finish_cache`."""
    return (folder / name).with_suffix(_REPLACEMENT_SUFFIX).open("wb")


def finish_cache(folder: Path, encoder: Encoder) -> None:
    """Put the replacement files in place, and write the checksums of the large arrays.

    No file may still be mapped: NFS keeps a replaced file under another name for as long as it is.
    """
    for replacement in list(folder.glob(f"*{_REPLACEMENT_SUFFIX}")):
        replacement.replace(replacement.with_suffix(".bin"))
    write_block_checksums(folder / TOKENS_FILE, TOKEN_DTYPE)
    write_block_checksums(folder / LABELS_FILE, TOKEN_DTYPE)
    for path in _column_paths(folder, encoder).values():
        write_block_checksums(path, COLUMN_DTYPE)
    if encoder.stores_records:
        write_block_checksums(folder / RECORDS_FILE, "u1")


def _column_paths(folder: Path, encoder: Encoder) -> dict[str, Path]:
    """Return the file of each of the task's columns. Files are numbered, as a column may have any name."""
    return {column.name: folder / f"column-{index}.bin" for index, column in enumerate(encoder.task.columns)}


def tokenize_files(folder: Path, encoder: Encoder, progress: bool) -> dict[str, Any]:
    """Write the examples in file order, with no sharing between records, and return their metadata."""
    files = encoder.files
    knows_size = all(file.is_text and not file.compressed for file in files)
    total_bytes = sum(file.size for file in files) if knows_size else None
    chunks = map_in_order(encoder, batch_records(read_records(files)), batch_bytes)
    with ExitStack() as stack:
        appender = _ChunkAppender(folder, encoder, stack)
        bar = tqdm(
            desc="Tokenizing", total=total_bytes, unit="B", unit_scale=True, disable=not progress, delay=1, leave=False
        )
        with bar, closing(chunks):
            for batch, chunk in chunks:
                appender.append(chunk)
                bar.update(batch_bytes(batch))
    return appender.finish()


class _ChunkAppender:
    """Appends chunks to the files of a cache, and sums up their metadata. `stack` closes the files."""

    def __init__(self, folder: Path, encoder: Encoder, stack: ExitStack) -> None:
        self._encoder = encoder
        self._table_file = stack.enter_context((folder / TABLE_FILE).open("wb"))
        self._tokens_file = stack.enter_context((folder / TOKENS_FILE).open("wb"))
        self._labels_file = stack.enter_context((folder / LABELS_FILE).open("wb"))
        self._drops_file = stack.enter_context((folder / DROPS_FILE).open("wb"))
        column_paths = _column_paths(folder, encoder)
        self._column_files = {name: stack.enter_context(path.open("wb")) for name, path in column_paths.items()}
        if encoder.stores_records:
            self._records_file = stack.enter_context((folder / RECORDS_FILE).open("wb"))
            self._record_ends_file = stack.enter_context((folder / RECORD_ENDS_FILE).open("wb"))
        self._records_hash = xxhash.xxh3_128()
        self._incomplete_columns: set[str] = set()
        self._examples = 0
        self._content_hash = xxhash.xxh3_128()
        self._column_digest = ColumnDigest(encoder.task.columns)
        self._drop_counts = Counter[str]()
        self._first_drop: Drop | None = None
        self._unused_fields = Counter[str]()
        self._notes = Counter[str]()
        self._stop_token_ids: set[int] = set()
        self._used_tokenizer = False

    def append(self, chunk: Chunk) -> None:
        tokens_before = self._tokens_file.tell() // TOKEN_DTYPE.itemsize
        labels_before = self._labels_file.tell() // TOKEN_DTYPE.itemsize
        self._table_file.write(chunk.shifted_table(self._examples, tokens_before, labels_before).tobytes())
        self._tokens_file.write(chunk.tokens.data)
        self._labels_file.write(chunk.labels.data)
        self._drops_file.writelines(json.dumps(drop).encode() + b"\n" for drop in chunk.drops)
        for name, values in chunk.task_columns.items():
            self._column_files[name].write(values.data)
            if np.isnan(values).any():
                self._incomplete_columns.add(name)
        for fields in chunk.record_fields:
            self._records_file.write(fields)
            self._record_ends_file.write(self._records_file.tell().to_bytes(8, "little"))
            self._records_hash.update(fields)

        self._examples += len(chunk.table)
        identifying_fields = [chunk.table[name].astype("<u8") for name in ("digest", "part", "split")]
        self._content_hash.update(np.stack(identifying_fields, 1).tobytes())
        self._column_digest.update(chunk.task_columns)
        self._drop_counts.update(drop.reason for drop in chunk.drops)
        if self._first_drop is None and chunk.drops:
            self._first_drop = chunk.drops[0]
        self._unused_fields.update(chunk.unused_fields)
        self._notes.update(chunk.notes)
        self._stop_token_ids |= chunk.stop_token_ids
        self._used_tokenizer |= chunk.used_tokenizer

    def finish(self) -> dict[str, Any]:
        """Return the metadata of all the chunks. A source without any example is an error."""
        encoder = self._encoder
        if not self._examples:
            raise encoder.no_examples_error(encoder.files, self._drop_counts, self._first_drop)
        self._content_hash.update(self._column_digest.digest())
        if encoder.task.samples_rollouts:
            self._content_hash.update(self._records_hash.digest())
        return {
            "files": [public_url(file.url) for file in encoder.files],
            "content": self._content_hash.hexdigest(),
            "tokenizer": encoder.vocabulary.digest() if self._used_tokenizer else None,
            "stops": sorted(self._stop_token_ids),
            "incomplete_columns": sorted(self._incomplete_columns),
            "drops": dict(self._drop_counts),
            "unused": dict(self._unused_fields),
            "notes": {name: count for name, count in self._notes.items() if count > 0},
            "warnings": [[index, warning] for index, file in enumerate(encoder.files) for warning in file.warnings],
        }
