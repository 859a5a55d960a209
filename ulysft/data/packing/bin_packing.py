"""Puts items into rows, from their lengths alone. Each function returns every item's row."""

from bisect import bisect_left, insort

import numpy as np


def pack_in_order(lengths: np.ndarray, capacity: int) -> np.ndarray:
    rows, row, room = [], -1, -1
    for length in lengths.tolist():
        if length > room:
            row, room = row + 1, capacity
        room -= length
        rows.append(row)
    return np.array(rows, np.int64)


def pack_tightly(lengths: np.ndarray, capacity: int) -> np.ndarray:
    """Best fit, longest first. Items of one length come in a fixed random order, so neighbours in a file part."""
    mixed = np.random.RandomState(0).permutation(len(lengths))
    order = mixed[np.argsort(-lengths[mixed], kind="stable")]
    rooms: list[int] = []  # the distinct amounts of room that rows have left, ascending
    with_room: dict[int, list[int]] = {}
    placed, count = [], 0
    for length in lengths[order].tolist():
        at = bisect_left(rooms, length)
        if at == len(rooms):
            row, room, count = count, capacity, count + 1
        else:
            room = rooms[at]
            row = with_room[room].pop()
            if not with_room[room]:
                del with_room[room], rooms[at]
        placed.append(row)
        if room := room - length:
            if room not in with_room:
                with_room[room] = []
                insort(rooms, room)
            with_room[room].append(row)
    rows = np.empty(len(lengths), np.int64)
    rows[order] = placed
    return rows
