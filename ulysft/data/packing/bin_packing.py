"""Packs items into rows, from their lengths alone. Each function returns the index of every item's row."""

from bisect import bisect_left, insort
from collections.abc import Callable

import numpy as np

# Takes the items' lengths and a row's capacity, and returns each item's row.
Packer = Callable[[np.ndarray, int], np.ndarray]


def pack_in_order(lengths: np.ndarray, capacity: int) -> np.ndarray:
    """Keep the items in order, and start a new row whenever the next item does not fit."""
    rows = []
    row = -1
    room = -1
    for length in lengths.tolist():
        if length > room:
            row += 1
            room = capacity
        room -= length
        rows.append(row)
    return np.array(rows, np.int64)


def pack_tightly(lengths: np.ndarray, capacity: int) -> np.ndarray:
    """Pack by best fit decreasing: each item, longest first, goes to the fullest row that has room for it.

    Items of equal length come in a fixed random order, so that neighbors in a file do not end up in one row.
    """
    permutation = np.random.RandomState(0).permutation(len(lengths))
    longest_first = permutation[np.argsort(-lengths[permutation], kind="stable")]
    rooms: list[int] = []  # The distinct amounts of room that rows have left, ascending.
    rows_by_room: dict[int, list[int]] = {}
    row_count = 0
    chosen_rows = []
    for length in lengths[longest_first].tolist():
        best_fit = bisect_left(rooms, length)
        if best_fit == len(rooms):
            row = row_count
            room = capacity
            row_count += 1
        else:
            room = rooms[best_fit]
            row = rows_by_room[room].pop()
            if not rows_by_room[room]:
                del rows_by_room[room], rooms[best_fit]
        chosen_rows.append(row)
        room -= length
        if room:
            if room not in rows_by_room:
                rows_by_room[room] = []
                insort(rooms, room)
            rows_by_room[room].append(row)
    rows = np.empty(len(lengths), np.int64)
    rows[longest_first] = chosen_rows
    return rows
