"""Counts what a run's data holds. `ulysft prepare --json` prints these statistics, and `descriptions.py` words them."""

from collections import Counter
from typing import Any, NamedTuple

import numpy as np

from ulysft.data.cache.token_cache import TokenCache
from ulysft.data.chat.examples import LOST_THINKING, SPLIT_CONVERSATIONS
from ulysft.data.corpus import Corpus
from ulysft.data.packing.rows import WHOLE_EXAMPLE
from ulysft.data.row_plan import RowPlan
from ulysft.data.sources.records import EVAL, TRAIN
from ulysft.redaction import public_url


class ReadingCounts(NamedTuple):
    """What was noticed while the records of both splits were read."""

    unused_fields: Counter[str]
    notes: Counter[str]


def corpus_statistics(corpus: Corpus) -> dict[str, Any]:
    """Return the data's statistics as JSON values. For a stream, `train` describes its first window."""
    train = None
    possible_savings: dict[str, Any] = {}
    if corpus.stream is not None:
        train = _split_statistics(corpus.stream.first_window.cache, corpus.stream.first_window.row_plan, TRAIN)
        possible_savings = corpus.stream.possible_savings
    elif corpus.training is not None:
        if corpus.training.row_plan.train.size:
            train = _split_statistics(corpus.training.cache, corpus.training.row_plan, TRAIN)
        possible_savings = corpus.training.meta
    evaluation = None
    if corpus.evaluation is not None:
        evaluation = _split_statistics(corpus.evaluation.cache, corpus.evaluation.row_plan, EVAL)

    drop_counts = Counter[str]()
    for prepared in corpus.prepared:
        drop_counts += prepared.drop_counts()
    counts = reading_counts(corpus)
    already_saved = train["saved_by_sharing"] if train else 0
    if evaluation and corpus.evaluation is corpus.training:
        already_saved += evaluation["saved_by_sharing"]  # `tree_saving` covers the held-out examples too.
    return {
        "train": train,
        "eval": evaluation,
        "weights": _source_statistics(corpus),
        "unused_fields": dict(counts.unused_fields.most_common()),
        "split_conversations": counts.notes[SPLIT_CONVERSATIONS],
        "turns_that_lose_thinking": counts.notes[LOST_THINKING],
        "could_save_by_sharing": possible_savings.get("could_save", 0),
        "could_save_by_tree": max(0, possible_savings.get("tree_saving", 0) - already_saved),
        "left_out": dict(drop_counts.most_common()),
    }


def reading_counts(corpus: Corpus) -> ReadingCounts:
    """Sum the unused fields and the notes of each token cache, and of a stream's first window."""
    counts = ReadingCounts(Counter(), Counter())
    if corpus.stream:
        counts.unused_fields.update(corpus.stream.first_window.unused)
        counts.notes.update(corpus.stream.first_window.notes)
    for prepared in corpus.prepared:
        counts.unused_fields.update(prepared.meta.get("unused", {}))
        counts.notes.update(prepared.meta.get("notes", {}))
    return counts


def _split_statistics(cache: TokenCache, row_plan: RowPlan, split: int) -> dict[str, Any]:
    """Describe the examples and the rows of one split, TRAIN or EVAL."""
    table = cache.table
    in_split = row_plan.splits == split
    lengths = table["length"][in_split]
    rows = row_plan.train if split == TRAIN else row_plan.eval
    pieces = rows.pieces
    piece_lengths = (pieces["stop"] - pieces["start"]).astype(np.int64)
    tokens = int(piece_lengths.sum())
    supervised_tokens = int(pieces["targets"].sum(dtype=np.int64))

    # An example that shares a prefix starts after it, and so skips those tokens.
    skipped_tokens = pieces["start"][pieces["kind"] == WHOLE_EXAMPLE].sum(dtype=np.int64)

    repeated_tokens = 0
    repeated_examples = 0
    if rows.owners is not None:  # Under data.repeated_turns=once, a turn is learned in only one of its examples.
        repeated_tokens = int(table["targets"][in_split].sum()) - supervised_tokens
        repeated_examples = len(lengths) - len(pieces)

    return {
        "examples": len(lengths),
        "records": int(np.count_nonzero(table["part"][in_split] == 0)),
        "rows": rows.size,
        "seq_len": row_plan.seq_len,
        "tokens": tokens,
        "supervised_tokens": supervised_tokens,
        "saved_by_sharing": int(skipped_tokens),
        "repeated_tokens": repeated_tokens,
        "repeated_examples": repeated_examples,
        "fill": tokens / max(1, rows.size * row_plan.seq_len),
        "trimmed": int(np.count_nonzero(table["trimmed"][in_split])),
        "shortest": int(lengths.min()),
        "median": int(np.median(lengths)),
        "longest": int(lengths.max()),
        "histogram": _length_histogram(lengths),
    }


def _length_histogram(lengths: np.ndarray) -> list[dict[str, int]]:
    """Count the lengths in bins that end at powers of two, from the first bin that has any."""
    counts = np.bincount(np.ceil(np.log2(lengths)).astype(np.int64))
    first_power = np.flatnonzero(counts)[0]
    return [{"up_to": 2**power, "examples": int(counts[power])} for power in range(first_power, len(counts))]


def _source_statistics(corpus: Corpus) -> list[dict[str, Any]] | None:
    """Describe each source's part of an epoch under data.weights.

    The count of supervised tokens is a mean, since different epochs may take different rows of a source.
    """
    if corpus.mixture is None or corpus.training is None:
        return None
    data = corpus.config.data
    all_rows = corpus.training.row_plan.train
    sources: list[dict[str, Any]] = []
    for name, weight, share in zip(data.paths("train"), data.weights or (), corpus.mixture.shares, strict=True):
        row_range, rows_per_epoch = share
        pieces = all_rows.pieces[all_rows.starts[row_range.start] : all_rows.starts[row_range.stop]]
        supervised_tokens = int(pieces["targets"].sum(dtype=np.int64))
        sources.append(
            {
                "source": public_url(name),
                "weight": weight,
                "rows": len(row_range),
                "rows_per_epoch": rows_per_epoch,
                "supervised_tokens_per_epoch": round(supervised_tokens * rows_per_epoch / len(row_range)),
            }
        )
    total = sum(source["supervised_tokens_per_epoch"] for source in sources)
    for source in sources:
        source["supervised_share"] = source["supervised_tokens_per_epoch"] / total
    return sources
