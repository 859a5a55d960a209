"""Plans the rows of a task that cuts documents wherever a row ends."""

from typing import Any

import numpy as np

from ulysft.config.data_settings import DataSettings
from ulysft.data.packing.rows import DOCUMENT_CUT, PIECE, Rows


def plan_documents(
    table: np.ndarray, examples: np.ndarray, data: DataSettings, first_row_start: int | None, more_follow: bool
) -> Rows:
    """Join the documents into one text, or without `data.packing` take each alone, and cut a row every `stride` tokens.

    A piece's last token predicts the next one of its document, though that is in another row. Where rows overlap,
    the repeated tokens are only context. The last two arguments are for streams. `first_row_start` continues an
    earlier call, whose next row would have begun at that token. With `more_follow`, a last row that is not full is left
    for the next call.
    """
    seq_len = data.seq_len or 0
    stride = data.stride or seq_len
    # All offsets here count tokens from the beginning of the first document.
    document_stops = np.cumsum(table["length"][examples], dtype=np.int64)
    document_starts = document_stops - table["length"][examples]
    text_starts = document_starts[:1].copy() if data.packing else document_starts
    text_stops = document_stops[-1:] if data.packing else document_stops
    if first_row_start is not None:
        text_starts[:1] = first_row_start

    count_rows = count_full_rows if more_follow else count_document_rows
    text_of_row, index_in_text = _expand_counts(count_rows(text_stops - text_starts, seq_len, stride))
    row_starts = text_starts[text_of_row] + index_in_text * stride
    row_stops = np.minimum(row_starts + seq_len, text_stops[text_of_row])
    follows_a_row = (index_in_text > 0) | (first_row_start is not None)
    row_overlap_stops = np.where(follows_a_row, row_starts + seq_len - stride, row_starts)

    # A row gets a piece of each document that has tokens in it after the overlap.
    first_documents = np.searchsorted(document_stops, row_overlap_stops, side="right")
    piece_counts = np.maximum(0, np.searchsorted(document_starts, row_stops) - first_documents)
    rows, index_in_row = _expand_counts(piece_counts)
    documents = first_documents[rows] + index_in_row
    piece_starts = np.maximum(row_starts[rows], document_starts[documents])
    piece_stops = np.minimum(row_stops[rows], document_stops[documents])
    overlap_stops = np.maximum(row_overlap_stops[rows], piece_starts)

    pieces = np.zeros(len(rows), PIECE)
    pieces["example"] = examples[documents]
    pieces["start"] = piece_starts - document_starts[documents]
    pieces["stop"] = piece_stops - document_starts[documents]
    pieces["overlap"] = overlap_stops - piece_starts
    pieces["targets"] = np.minimum(piece_stops, document_stops[documents] - 1) - overlap_stops
    pieces["kind"] = DOCUMENT_CUT
    row_has_targets = np.bincount(rows, pieces["targets"])[rows] > 0
    return Rows.from_pieces(pieces[row_has_targets], rows[row_has_targets])


def count_document_rows(tokens: Any, seq_len: int, stride: int) -> Any:
    """Count the rows that a text of this length is cut into. `tokens` is a number or an array.

    The last token predicts nothing, so it alone never makes a row.
    """
    tokens_after_first_row = np.maximum(0, tokens - 1 - seq_len)
    return 1 + (tokens_after_first_row + stride - 1) // stride


def count_full_rows(tokens: Any, seq_len: int, stride: int) -> Any:
    """Count the rows of all `seq_len` tokens that a text of this length has. `tokens` is a number or an array."""
    return np.maximum(0, (tokens - seq_len) // stride + 1)


def _expand_counts(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Number items that come in groups: the counts [2, 3] give groups [0, 0, 1, 1, 1] and indexes [0, 1, 0, 1, 2]."""
    groups = np.repeat(np.arange(len(counts)), counts)
    group_starts = np.cumsum(counts) - counts
    return groups, np.arange(len(groups)) - group_starts[groups]
