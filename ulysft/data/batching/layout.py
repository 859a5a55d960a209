"""Decides which examples are trained on, evaluated or too long, and plans the rows of both splits."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ulysft.config import Config
from ulysft.data.batching.rows import Rows, natural_seq_len, plan_documents, plan_examples, row_needs
from ulysft.data.sources.records import EVAL, TRAIN, UNMARKED
from ulysft.data.store.table import Store
from ulysft.errors import UserError
from ulysft.pretrained import Pretrained

TOO_LONG = 0  # as a side


class Layout(NamedTuple):
    seq_len: int
    sides: np.ndarray  # for each example: TRAIN, EVAL or TOO_LONG
    train: Rows
    eval: Rows


def plan_layout(
    store: Store, config: Config, pretrained: Pretrained, side: int, begin: int | None = None, more: bool = False
) -> Layout:
    """`side` takes the records that do not name their split. `begin` and `more` are those of `plan_documents`."""
    table, data, task = store.table, config.data, config.task
    fits = _fitting(store, config, pretrained)
    sides = np.where(table["split"] == UNMARKED, side, table["split"]).astype(np.uint8) * fits
    if data.eval_fraction and side == TRAIN:
        _hold_out(table, sides, data.eval_fraction)
    seq_len = data.seq_len or natural_seq_len(table, np.flatnonzero(fits), task)

    def plan(split: int) -> Rows:
        kept = np.flatnonzero(sides == split)
        if task != "pretrain":
            return plan_examples(table, kept, task, seq_len, packing=data.packing, mix=data.shuffle and split == TRAIN)
        rows = plan_documents(table, kept, seq_len, data.stride, packing=data.packing, begin=begin, more=more)
        lengths = rows.pieces["stop"] - rows.pieces["start"]
        if lengths.max(initial=0) > pretrained.max_positions:
            raise UserError(
                f"{store.source(rows.pieces['example'][lengths.argmax()])}: The document fills {lengths.max():,} "
                f"tokens of a row, too many for the model. Lower data.seq_len. {pretrained.mend_for_length(seq_len)}"
            )
        return rows

    return Layout(seq_len, sides, plan(TRAIN), plan(EVAL))


def _fitting(store: Store, config: Config, pretrained: Pretrained) -> np.ndarray:
    table, data = store.table, config.data
    if config.task == "pretrain":
        return np.ones(len(table), bool)
    needs = row_needs(table, config.task)
    beyond_model = table["length"] > pretrained.max_positions
    over = beyond_model | (needs > (data.seq_len or needs))
    if over.any() and data.overlong != "drop":
        example, longest = int(over.argmax()), int(needs.max())
        what = "pair" if config.task == "reward" and table["part"][example] else "example"
        problem = f"The {what} has {needs[example]:,} tokens, more than data.seq_len={data.seq_len}."
        mend = f"Set data.seq_len={longest}."
        if beyond_model.any():
            example, mend = int(beyond_model.argmax()), pretrained.mend_for_length(int(table["length"].max()))
            problem = f"The example has {table['length'][example]:,} tokens, more than the model has positions."
            mend += f" Also set data.seq_len={longest}." if longest > (data.seq_len or longest) else ""
        raise UserError(
            f"{store.source(example)}: {problem} Too long: {over.sum():,} of {len(table):,} examples, up to "
            f"{longest:,} tokens. {mend} Or set data.overlong to trim_context or drop."
        )
    if config.task != "reward":
        return ~over
    # A rejected answer needs its chosen one, and a chosen one some rejected answer.
    chosen = np.arange(len(table)) - table["part"]
    paired = ~over & ~over[chosen] & (table["part"] > 0)
    return paired | (np.bincount(chosen, paired, len(table)) > 0)


def _hold_out(table: np.ndarray, sides: np.ndarray, fraction: float) -> None:
    """Move whole documents to evaluation. Their hashes choose them, so the seed and the files' order do not."""
    free = (sides == TRAIN) & (table["split"] == UNMARKED)
    documents = np.unique(table["document"][free])
    if len(documents) < 2:
        raise UserError(
            f"data.eval_fraction={fraction} needs two documents or more with no split field, and there are "
            f"{len(documents)}: a document's questions stay on one side. Give data.eval instead, or more documents."
        )
    count = min(max(1, round(fraction * len(documents))), len(documents) - 1)
    sides[free & (table["document"] <= documents[count - 1])] = EVAL
