"""A reference model's log-probability of each example, kept with the run. A killed pass loses one micro-batch at most.

The `.bin` file only grows. The `.json` says whose figures they are, and for which data they are complete.
"""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ulysft.runtime import checksummed_json, disk

FORMAT = 2
NAME = "reference-log-probs"
# An example's digest, its log-probability, and a check by which an entry that was cut or damaged is computed again.
ENTRY = np.dtype([("digest", "<i8"), ("log_prob", "<f8"), ("check", "<i8")])


class LogProbs:
    """Every rank holds them all. With a `folder`, this rank also writes them."""

    def __init__(self, entries: np.ndarray, folder: Path | None = None) -> None:
        self._entries, self._new, self._folder = np.sort(entries, order="digest"), list[np.ndarray](), folder
        self._digests = self._entries["digest"].copy()

    def __len__(self) -> int:
        return len(self._entries)

    def find(self, digests: np.ndarray) -> np.ndarray | None:
        """None unless all are known. Those added since the last `merged` are not."""
        places = self._digests.searchsorted(digests)
        known = (places < len(self)).all() and (self._digests[places] == digests).all()
        return self._entries["log_prob"][places] if known else None

    def add(self, found: Sequence[tuple[int, float]]) -> None:
        entries = np.array([(*one, 0) for one in found], ENTRY)
        entries["check"] = _check(entries)
        self._new.append(entries)
        if self._folder is not None:
            with disk.writing(path := self._folder / f"{NAME}.bin"), path.open("ab") as file:
                file.write(entries.tobytes())

    def merged(self) -> "LogProbs":
        return LogProbs(np.concatenate([self._entries, *self._new]), self._folder)


def read_record(folder: Path) -> dict[str, Any]:
    """Empty if there is none, or it is damaged: all that it stands for can be computed again."""
    try:
        return checksummed_json.read(folder / f"{NAME}.json", FORMAT)
    except (OSError, checksummed_json.Damaged):
        return {}


def write_record(folder: Path, name: str, model: Any, data: Any = None, entries: int = 0) -> None:
    with disk.writing(folder / f"{NAME}.json"):
        disk.sync(folder / f"{NAME}.bin")
        record = {"format": FORMAT, "name": name, "model": model, "data": data, "entries": entries}
        disk.write_text(folder / f"{NAME}.json", checksummed_json.dumps(record))


def reopen(folder: Path, name: str, model: Any, data: Any) -> tuple[np.ndarray, bool]:
    """The saved entries of `model`, and whether they are all that `data` needs. If not, more may now be added."""
    record, path = read_record(folder), folder / f"{NAME}.bin"
    model, data = json.loads(json.dumps([model, data]))
    with disk.writing(path):
        saved = path.read_bytes() if record.get("model") == model and path.exists() else b""
        entries = np.frombuffer(saved, ENTRY, len(saved) // ENTRY.itemsize)
        entries = entries[entries["check"] == _check(entries)]
        if record.get("data") == data and len(entries) == record.get("entries"):
            return entries, True
        disk.temporary_path(path).write_bytes(entries.tobytes())
        disk.commit(path)
    write_record(folder, name, model)
    return entries, False


def _check(entries: np.ndarray) -> np.ndarray:
    return ~(entries["digest"] ^ entries["log_prob"].view("<i8"))
