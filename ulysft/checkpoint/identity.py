"""Whether two records are of the same run."""

import json
from collections.abc import Iterator
from typing import Any

from ulysft.checkpoint.format_1 import FULL_DIGESTS

# What a run had that was stored before these settings were.
_FORMERLY: dict[str, dict[str, Any]] = {
    "data": {"data.weights": None},
    "model": {"adapter": None, "freeze": None, "added_tokens": []},
    "lora": {"use_rslora": False},
}


def differences(before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """What has changed since the identity `before` was stored. Other keys that it lacks, a later release has added.

    A constant rate does not depend on the run's length, so then a longer run is the same run.
    """
    before, now = _completed(before), _completed(now)
    if FULL_DIGESTS not in now:  # It was stored by release 0.1.0, earlier in the same run.
        before.pop(FULL_DIGESTS, None)
    if before["schedule"]["decay"] == now["schedule"]["decay"] == "constant":
        del before["schedule"]["max_steps"]
    return list(_differences(before, now, ()))


def _completed(identity: dict[str, Any]) -> dict[str, Any]:
    return {name: _FORMERLY.get(name, {}) | section for name, section in json.loads(json.dumps(identity)).items()}


def _differences(before: Any, now: Any, place: tuple[str, ...]) -> Iterator[str]:
    if isinstance(before, dict) and isinstance(now, dict):
        for key in before:
            yield from _differences(before[key], now.get(key), (*place, key))
    elif before != now:
        yield f"{place[0]}: {' '.join(place[1:])} was {json.dumps(before)}, and is now {json.dumps(now)}"
