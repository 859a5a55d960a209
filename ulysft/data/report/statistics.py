"""Counts what a run's data holds. `ulysft prepare --json` prints these statistics, and `descriptions.py` words them."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ulysft.data.cache.annotations import without_annotations
from ulysft.data.chat.examples import LOST_THINKING, SPLIT_CONVERSATIONS
from ulysft.data.corpus import Corpus
from ulysft.data.packing.mixture import weighted_row_count
from ulysft.data.packing.rows import DOCUMENT_CUT
from ulysft.data.prepared import PreparedSource
from ulysft.data.sources.records import EVAL, TRAIN
from ulysft.data.streaming.windows import Window
from ulysft.redaction import public_url


class ReadingCounts(NamedTuple):
    """What was noticed while the records of both splits were read."""

    unused_fields: Counter[str]
    notes: Counter[str]


class _SourceSize(NamedTuple):
    rows: int
    supervised_tokens_per_row: float
    is_estimate: bool  # The length of a streamed source may have to be estimated from its first window.


def corpus_statistics(corpus: Corpus) -> dict[str, Any]:
    """Return the data's statistics as JSON values. For a stream, `train` describes its first windows."""
    train = None
    possible_savings: dict[str, Any] = {}
    if corpus.stream is not None:
        train = _split_statistics(corpus.stream.first_windows, TRAIN)
        possible_savings = corpus.stream.possible_savings
    elif corpus.training is not None:
        if corpus.training.row_plan.train.size:
            train = _split_statistics([corpus.training], TRAIN)
        possible_savings = corpus.training.meta
    evaluation = None
    if corpus.evaluation is not None:
        evaluation = _split_statistics([corpus.evaluation], EVAL)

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
    """Sum the unused fields and the notes of each token cache, and of a stream's first windows."""
    counts = ReadingCounts(Counter(), Counter())
    for window in corpus.stream.first_windows if corpus.stream else ():
        counts.unused_fields.update(window.unused)
        counts.notes.update(window.notes)
    for prepared in corpus.prepared:
        counts.unused_fields.update(prepared.meta.get("unused", {}))
        counts.notes.update(prepared.meta.get("notes", {}))
    unused_fields = without_annotations(counts.unused_fields, corpus.config.train.eval_group_by)
    return counts._replace(unused_fields=Counter(unused_fields))


def _split_statistics(parts: Sequence[PreparedSource | Window], split: int) -> dict[str, Any]:
    """Describe the examples and the rows that token caches or windows have in one split, TRAIN or EVAL."""

    def field_of_examples(name: str) -> np.ndarray:
        return np.concatenate([part.cache.table[name][part.row_plan.splits == split] for part in parts])

    lengths = field_of_examples("length")
    seq_len = parts[0].row_plan.seq_len
    rows_by_part = [part.row_plan.train if split == TRAIN else part.row_plan.eval for part in parts]
    row_count = sum(rows.size for rows in rows_by_part)
    pieces = np.concatenate([rows.pieces for rows in rows_by_part])
    piece_lengths = (pieces["stop"] - pieces["start"]).astype(np.int64)
    tokens = int(piece_lengths.sum())
    supervised_tokens = int(pieces["targets"].sum(dtype=np.int64))

    # An example that shares a prefix starts after it, and so skips those tokens.
    skipped_tokens = pieces["start"][pieces["kind"] != DOCUMENT_CUT].sum(dtype=np.int64)

    repeated_tokens = 0
    repeated_examples = 0
    if rows_by_part[0].owners is not None:  # Under data.repeated_turns=once, only one example learns a turn.
        repeated_tokens = int(field_of_examples("targets").sum()) - supervised_tokens
        repeated_examples = len(lengths) - len(pieces)

    return {
        "examples": len(lengths),
        "records": int(np.count_nonzero(field_of_examples("part") == 0)),
        "rows": row_count,
        "seq_len": seq_len,
        "tokens": tokens,
        "supervised_tokens": supervised_tokens,
        "saved_by_sharing": int(skipped_tokens),
        "shares_as_tree": any(rows.has_deep_trees for rows in rows_by_part),
        "repeated_tokens": repeated_tokens,
        "repeated_examples": repeated_examples,
        "fill": tokens / max(1, row_count * seq_len),
        "trimmed": int(np.count_nonzero(field_of_examples("trimmed"))),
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
    """Describe each source's part of an epoch, if the sources have weights.

    The count of supervised tokens is a mean, since different epochs may take different rows of a source.
    """
    data = corpus.config.data
    if not data.source_weights or corpus.eval_only:
        return None
    sources: list[dict[str, Any]] = []
    for name, weight, size in zip(data.paths("train"), data.source_weights, _source_sizes(corpus), strict=True):
        rows_per_epoch = weighted_row_count(size.rows, weight)
        sources.append(
            {
                "source": public_url(name),
                "weight": weight,
                "rows": size.rows,
                "is_estimate": size.is_estimate,
                "rows_per_epoch": rows_per_epoch,
                "supervised_tokens_per_epoch": round(size.supervised_tokens_per_row * rows_per_epoch),
            }
        )
    total = sum(source["supervised_tokens_per_epoch"] for source in sources)
    for source in sources:
        source["supervised_share"] = source["supervised_tokens_per_epoch"] / total
    return sources


def _source_sizes(corpus: Corpus) -> list[_SourceSize]:
    sizes = []
    if corpus.stream is not None:
        for reader, _ in corpus.stream.sources:
            rows = reader.first_window.row_plan.train
            supervised_tokens = int(rows.pieces["targets"].sum(dtype=np.int64))
            sizes.append(_SourceSize(reader.estimated_rows, supervised_tokens / rows.size, reader.rows is None))
    elif corpus.mixture is not None and corpus.training is not None:
        all_rows = corpus.training.row_plan.train
        for row_range, _ in corpus.mixture.shares:
            pieces = all_rows.pieces[all_rows.starts[row_range.start] : all_rows.starts[row_range.stop]]
            supervised_tokens = int(pieces["targets"].sum(dtype=np.int64))
            sizes.append(_SourceSize(len(row_range), supervised_tokens / len(row_range), is_estimate=False))
    return sizes
