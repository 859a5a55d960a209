"""Keeps the results of a reference pass in the run's folder, as a table of entries that can be found by a key.

Entries are appended to the `.bin` file as they are computed, so a kill loses one micro-batch at most. The `.json` file
says which model they come from, and for which data they are complete.
"""

import json
from abc import ABC, abstractmethod
from functools import reduce
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from pydantic import ValidationError

from ulysft.batch import MicroBatch
from ulysft.checkpoint.records import FORMAT, Record, record_text
from ulysft.runtime import checksummed_json, disk
from ulysft.training.run import Run


class ReferenceRecord(Record):
    """The content of the `.json` file."""

    name: str  # The reference model, as an absolute path or an id on the hub.
    model: dict[str, Any]  # Everything that decides its output.
    data: dict[str, Any] | None  # The data for which the entries are complete. None while they are being computed.
    entries: int


class ReferenceValues(ABC):
    """What a reference pass computes for a task, and how that reaches the run's micro-batches.

    Every rank holds all entries. An entry's first field is its `key`, and its last is a `check` by which a cut or
    damaged entry is noticed and computed again. Each field has 8 bytes.
    """

    name: ClassVar[str]  # The name of the two files, without their extensions.
    entry_dtype: ClassVar[np.dtype]
    description: ClassVar[str]  # Follows "Computing" in the log, and is followed by the model's name.
    # Whether the keys depend on how the examples are packed, which in a stream changes from epoch to epoch.
    depends_on_rows: ClassVar[bool] = False

    def __init__(self, folder: Path | None) -> None:
        """Without a `folder`, no entries are saved."""
        self.folder = folder
        self.use(np.empty(0, self.entry_dtype))

    @abstractmethod
    def is_known(self, batch: MicroBatch) -> bool:
        """Whether there is nothing left to compute for this micro-batch."""

    @abstractmethod
    def compute(self, scorer: Run, batch: MicroBatch) -> list[tuple[Any, ...]]:
        """Run the reference model, and return this rank's new entries, without their checks. All ranks call this."""

    @abstractmethod
    def fill_in(self, batch: MicroBatch) -> None:
        """Add the values to a micro-batch of the run. Raise `KeyError` if some are not known."""

    def begin(self, scorer: Run) -> None:
        """Do what needs the loaded reference model but no data. All ranks call this."""
        return None

    def further_identity(self) -> dict[str, Any]:
        """Return whatever decides the values besides the reference model."""
        return {}

    def keep_usable(self, entries: np.ndarray) -> np.ndarray:
        """Return those of the saved entries whose further files are still there. Only rank 0 calls this."""
        return entries

    def use(self, entries: np.ndarray) -> None:
        """Make these the entries that are known."""
        self.entries = entries[np.argsort(entries["key"], kind="stable")]
        self.keys = self.entries["key"].copy()
        self._added: list[np.ndarray] = []

    def add(self, fields: list[tuple[Any, ...]], *, saves: bool) -> None:
        """Add the entries that `compute` has returned on all ranks. They are known only after `merge_added`."""
        entries = np.array([(*entry, 0) for entry in fields], self.entry_dtype)
        entries["check"] = _check_value(entries)
        self._added.append(entries)
        if saves and self.folder is not None:
            with disk.writing(self._path), self._path.open("ab") as file:
                file.write(entries.tobytes())

    def merge_added(self) -> None:
        self.use(np.concatenate([self.entries, *self._added]))

    def reopen(self, model_name: str, model: dict[str, Any], data: dict[str, Any]) -> tuple[np.ndarray, bool]:
        """Return the undamaged entries of `model`, and whether they are all that `data` needs. Only rank 0 calls this.

        If they are not, the files are left ready for more to be added.
        """
        assert self.folder is not None
        record, path = read_reference_record(self.folder, self.name), self._path
        model, data = json.loads(json.dumps([model, data]))  # They are compared with what JSON has given back.
        with disk.writing(path):
            content = path.read_bytes() if record and record.model == model and path.exists() else b""
            entries = np.frombuffer(content, self.entry_dtype, len(content) // self.entry_dtype.itemsize)
            entries = self.keep_usable(entries[entries["check"] == _check_value(entries)])
            if record and record.model == model and record.data == data and record.entries == len(entries):
                return entries, True
            disk.temporary_path(path).write_bytes(entries.tobytes())
            disk.commit(path)
        self.write_record(ReferenceRecord(name=model_name, model=model, data=None, entries=0))
        return entries, False

    def write_record(self, record: ReferenceRecord) -> None:
        path = self._path.with_suffix(".json")
        with disk.writing(path):
            disk.sync(self._path)
            disk.write_text(path, record_text(record))

    @property
    def _path(self) -> Path:
        assert self.folder is not None
        return self.folder / f"{self.name}.bin"


def read_reference_record(folder: Path, name: str) -> ReferenceRecord | None:
    """Return None if the record is missing or damaged, since all that it stands for can be computed again."""
    try:
        return ReferenceRecord.model_validate(checksummed_json.read(folder / f"{name}.json", FORMAT))
    except (OSError, checksummed_json.Damaged, ValidationError):
        return None


def _check_value(entries: np.ndarray) -> np.ndarray:
    names = (entries.dtype.names or ())[:-1]
    return ~reduce(np.bitwise_xor, (entries[name].view("<i8") for name in names))
