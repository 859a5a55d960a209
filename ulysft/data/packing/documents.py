"""Plans rows that cut documents wherever a row ends, as pretraining does."""

from typing import Any

import numpy as np

from ulysft.config.schema import DataSettings
from ulysft.data.packing.rows import PIECE, Rows


def plan_documents(table: np.ndarray, kept: np.ndarray, data: DataSettings, begin: int | None, more: bool) -> Rows:
    """Join the documents, or without `packing` take each alone, and cut a row every `stride` tokens.

    A piece's last token predicts the next one of its document, though that lies in another row. Where rows overlap,
    the repeated tokens are only context. `begin` continues from an earlier call, whose next row began at that token.
    With `more`, documents are yet to come, and a last row that is not full waits for them.
    """
    seq_len, packing = data.seq_len or 0, data.packing
    stride = data.stride or seq_len
    ends = np.cumsum(table["length"][kept], dtype=np.int64)
    starts = ends - table["length"][kept]
    run_starts, run_ends = (starts[:1].copy(), ends[-1:]) if packing else (starts, ends)
    if begin is not None:
        run_starts[:1] = begin
    counts = (count_full_rows if more else document_rows)(run_ends - run_starts, seq_len, stride)
    runs, nth = _expand(counts)
    low = run_starts[runs] + nth * stride
    high = np.minimum(low + seq_len, run_ends[runs])
    fresh = np.where((nth > 0) | (begin is not None), low + seq_len - stride, low)

    first = np.searchsorted(ends, fresh, side="right")
    rows, nth = _expand(np.maximum(0, np.searchsorted(starts, high) - first))
    documents = first[rows] + nth
    start, stop = np.maximum(low[rows], starts[documents]), np.minimum(high[rows], ends[documents])
    new = np.maximum(fresh[rows], start)
    pieces = np.zeros(len(rows), PIECE)
    pieces["example"], pieces["seen"] = kept[documents], new - start
    pieces["start"], pieces["stop"] = start - starts[documents], stop - starts[documents]
    pieces["targets"] = np.minimum(stop, ends[documents] - 1) - new
    useful = np.bincount(rows, pieces["targets"])[rows] > 0
    return Rows.of(pieces[useful], rows[useful])


def document_rows(tokens: Any, seq_len: int, stride: int) -> Any:
    """The last token predicts nothing, so it alone never makes a row."""
    return 1 + np.maximum(0, -(-(tokens - 1 - seq_len) // stride))


def count_full_rows(tokens: Any, seq_len: int, stride: int) -> Any:
    return np.maximum(0, (tokens - seq_len) // stride + 1)


def _expand(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """[2, 3] -> [0, 0, 1, 1, 1] and [0, 1, 0, 1, 2]."""
    owners = np.repeat(np.arange(len(counts)), counts)
    return owners, np.arange(len(owners)) - (np.cumsum(counts) - counts)[owners]
