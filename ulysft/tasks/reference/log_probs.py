"""Stores each example's log-probability under the reference model in the run's folder.

Entries are appended to the `.bin` file as they are computed, so a kill loses one micro-batch at most. The `.json` file
says which model they come from, and for which data they are complete.
"""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import ValidationError

from ulysft.checkpoint.records import FORMAT, Record, record_text
from ulysft.runtime import checksummed_json, disk

NAME = "reference-log-probs"
# An example's digest, its log-probability, and a check by which a cut or damaged entry is noticed and computed again.
ENTRY = np.dtype([("digest", "<i8"), ("log_prob", "<f8"), ("check", "<i8")])


class ReferenceRecord(Record):
    """The content of the `.json` file."""

    name: str  # The reference model, as an absolute path or an id on the hub.
    model: dict[str, Any]  # Everything that decides its output.
    data: dict[str, Any] | None  # The data for which the entries are complete. None while they are being computed.
    entries: int


class LogProbs:
    """A table from the digests of examples to their log-probabilities. Every rank holds all of it."""

    def __init__(self, entries: np.ndarray, folder: Path | None = None) -> None:
        """With a `folder`, this rank also writes the entries that are added."""
        self._entries = np.sort(entries, order="digest")
        self._digests = self._entries["digest"].copy()
        self._added: list[np.ndarray] = []
        self._folder = folder

    def __len__(self) -> int:
        return len(self._entries)

    def find(self, digests: np.ndarray) -> np.ndarray | None:
        """Return the log-probabilities, or None unless all are known. Added entries are known only after `merged`."""
        places = self._digests.searchsorted(digests)
        if (places < len(self)).all() and (self._digests[places] == digests).all():
            return self._entries["log_prob"][places]
        return None

    def add(self, log_probs: Sequence[tuple[int, float]]) -> None:
        """Add pairs of a digest and its log-probability."""
        entries = np.array([(digest, log_prob, 0) for digest, log_prob in log_probs], ENTRY)
        entries["check"] = _check_value(entries)
        self._added.append(entries)
        if self._folder is not None:
            path = _entries_path(self._folder)
            with disk.writing(path), path.open("ab") as file:
                file.write(entries.tobytes())

    def merged(self) -> "LogProbs":
        return LogProbs(np.concatenate([self._entries, *self._added]), self._folder)


def read_reference_record(folder: Path) -> ReferenceRecord | None:
    """Return None if the record is missing or damaged, since all that it stands for can be computed again."""
    try:
        return ReferenceRecord.model_validate(checksummed_json.read(folder / f"{NAME}.json", FORMAT))
    except (OSError, checksummed_json.Damaged, ValidationError):
        return None


def write_reference_record(folder: Path, record: ReferenceRecord) -> None:
    path = folder / f"{NAME}.json"
    with disk.writing(path):
        disk.sync(_entries_path(folder))
        disk.write_text(path, record_text(record))


def reopen_entries(folder: Path, name: str, model: dict[str, Any], data: dict[str, Any]) -> tuple[np.ndarray, bool]:
    """Return the undamaged entries of `model`, and whether they are all that `data` needs.

    If they are not, the files are left ready for more to be added.
    """
    record, path = read_reference_record(folder), _entries_path(folder)
    model, data = json.loads(json.dumps([model, data]))  # They are compared with what JSON has given back.
    with disk.writing(path):
        content = path.read_bytes() if record and record.model == model and path.exists() else b""
        entries = np.frombuffer(content, ENTRY, len(content) // ENTRY.itemsize)
        entries = entries[entries["check"] == _check_value(entries)]
        if record and record.data == data and record.entries == len(entries):
            return entries, True
        disk.temporary_path(path).write_bytes(entries.tobytes())
        disk.commit(path)
    write_reference_record(folder, ReferenceRecord(name=name, model=model, data=None, entries=0))
    return entries, False


def _entries_path(folder: Path) -> Path:
    return folder / f"{NAME}.bin"


def _check_value(entries: np.ndarray) -> np.ndarray:
    return ~(entries["digest"] ^ entries["log_prob"].view("<i8"))
