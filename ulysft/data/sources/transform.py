"""Passes records through the user's function that `data.transform` names."""

import json
import threading
from collections.abc import Iterator, Mapping
from copy import deepcopy
from typing import Any

import numpy as np

from ulysft.data.sources.records import BadRecord, quote
from ulysft.runtime.user_function import UserFunction

# This many records pass through the function twice, to find out whether it depends on chance or on earlier records.
REPEATED_CALLS = 32
_FAILED_REASON = "transform failed"
# Records are tokenized in several threads, but users do not expect their function to be called from several at once.
_LOCK = threading.Lock()


class UnrepeatableTransform(BadRecord):
    """The function gave two results for one record. No record may be skipped for that, as all are in doubt."""


class Transform(UserFunction):
    """The function that `data.transform` names. Its `digest` is in the token cache's key, so an edit rebuilds that."""

    def __init__(self, name: str) -> None:
        super().__init__(name, "transform")
        self._calls = 0

    def apply(self, record: dict[str, Any]) -> list[dict[str, Any]]:
        """Return the records that the function makes of one record. Raise BadRecord if the function fails."""
        with _LOCK:
            records = self._call(record)
            self._calls += 1
            is_checked = self._calls <= REPEATED_CALLS
            if is_checked and _as_comparable_text(self._call(record)) != _as_comparable_text(records):
                raise UnrepeatableTransform(
                    _FAILED_REASON,
                    f"The transform {self.name} gave different results when it was called twice with this record.",
                    "Make the result depend on the record alone, because each rank and each resumed run calls the "
                    "function again. For random choices, use a generator such as random.Random(record['id']).",
                )
        return records

    def _call(self, record: dict[str, Any]) -> list[dict[str, Any]]:
        function = self.function
        # The function may change its argument, and a stream may parse the same record again.
        argument = {
            key: value.tolist() if isinstance(value, np.ndarray) else deepcopy(value) for key, value in record.items()
        }
        try:
            result = function(argument)
            if isinstance(result, Iterator):
                result = list(result)
        except (Exception, SystemExit) as error:
            problem = self.describe_failure(error)
            raise BadRecord(
                _FAILED_REASON, problem, "Fix the function, or have it return None for such records."
            ) from None

        items = result if isinstance(result, list | tuple) else [result]
        records = [item for item in items if item is not None]
        if not all(isinstance(item, Mapping) and all(isinstance(key, str) for key in item) for item in records):
            raise BadRecord(
                _FAILED_REASON,
                f"The transform {self.name} returned {quote(result)}.",
                "It must return a record, which is a dict with text keys, a list of records, or None.",
            )
        return [dict(item) for item in records]


def _as_comparable_text(records: list[dict[str, Any]]) -> str:
    """Write records as text, in which NaN equals itself and an object's address plays no part."""
    return json.dumps(
        records, skipkeys=True, default=lambda value: value.tolist() if hasattr(value, "tolist") else str(type(value))
    )
