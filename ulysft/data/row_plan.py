"""Decides which examples are trained on, evaluated or too long, and plans the rows of both splits."""

from functools import partial
from typing import NamedTuple

import numpy as np

from ulysft.config import Config
from ulysft.data.cache.evaluated import EvaluatedExamples, has_several_answers
from ulysft.data.cache.token_cache import TokenCache
from ulysft.data.packing.documents import plan_documents
from ulysft.data.packing.rows import Grouping, PairGrouping, Rows, natural_seq_len, plan_examples
from ulysft.data.packing.sharing import split_at_rope_switch
from ulysft.data.packing.trees import Forest, owned_tokens, turn_owners
from ulysft.data.sources.records import EVAL, TRAIN, UNMARKED
from ulysft.data.splitting.holdout import held_out
from ulysft.data.tokenization.vocabulary import Vocabulary
from ulysft.errors import UserError
from ulysft.pretrained.model_config import Pretrained

UNUSED = 0  # The side of an example that is too long, or excluded.


class RowPlan(NamedTuple):
    seq_len: int
    sides: np.ndarray  # for each example: TRAIN, EVAL or UNUSED
    train: Rows
    eval: Rows


def plan_rows(
    store: TokenCache,
    config: Config,
    pretrained: Pretrained,
    side: int,
    first_row_start: int | None = None,
    more_follow: bool = False,
    excluded: np.ndarray | None = None,
    vocabulary: Vocabulary | None = None,
) -> RowPlan:
    """`side` takes the records that do not name their split. `begin` and `more` are those of `plan_documents`.

    The examples that the mask `excluded` marks get no side. `data.eval_fraction` needs the `vocabulary`.
    """
    table, data, task = store.table, config.data, config.get_task()
    grouping = _grouping(config)
    if pretrained.rope_switch is not None:
        table = split_at_rope_switch(table, pretrained.rope_switch, paired=task.paired)
    fits = np.ones(len(table), bool) if task.cuts_documents else _fitting(store, table, config, pretrained, grouping)
    if excluded is not None and excluded.any():
        fits = grouping.usable(table, fits & ~excluded)
    sides = np.where(table["split"] == UNMARKED, side, table["split"]).astype(np.uint8) * fits
    if data.eval_fraction and side == TRAIN:
        sides[held_out(store, (sides == TRAIN) & (table["split"] == UNMARKED), config, vocabulary)] = EVAL
    forest = store.tree and partial(Forest.of, store, store.tree, task=task, rope_switch=pretrained.rope_switch)
    used = np.flatnonzero(fits)
    seq_len = data.seq_len or (forest(used).natural_seq_len() if forest else natural_seq_len(table, used, grouping))

    def plan(split: int) -> Rows:
        kept, mix, owners = np.flatnonzero(sides == split), data.shuffle and split == TRAIN, None
        if store.tree and data.repeated_turns == "once" and split == TRAIN:  # evaluation scores each example whole
            owners = turn_owners(store.tree, kept)
            kept = np.flatnonzero(owned_tokens(store.tree, owners))  # the others have nothing left to teach
        if not (data.weights and split == side == TRAIN):
            return rows_of(kept, mix, owners)
        entries = store.source_indexes(kept)  # a row has one weight, so it holds one source
        return Rows.joined([rows_of(kept[entries == entry], mix, owners) for entry in range(len(data.weights))])

    def rows_of(kept: np.ndarray, mix: bool, owners: np.ndarray | None) -> Rows:
        if forest:
            return forest(kept).rows(seq_len, packing=data.packing, mix=mix, owners=owners)
        if not task.cuts_documents:
            return plan_examples(table, kept, grouping, seq_len, packing=data.packing, mix=mix)
        rows = plan_documents(table, kept, data, first_row_start, more_follow)
        lengths = rows.pieces["stop"] - rows.pieces["start"]
        if lengths.max(initial=0) > pretrained.max_positions:
            raise UserError(
                f"{store.source(rows.pieces['example'][lengths.argmax()])}: The document fills {lengths.max():,} "
                f"tokens of a row, too many for the model.",
                f"Lower data.seq_len. {pretrained.hint_for_length(seq_len)}",
            )
        return rows

    return RowPlan(seq_len, sides, plan(TRAIN), plan(EVAL))


def _fitting(
    store: TokenCache, table: np.ndarray, config: Config, pretrained: Pretrained, grouping: Grouping
) -> np.ndarray:
    data, needs = config.data, grouping.needs(table)
    beyond_model = table["length"] > pretrained.max_positions
    over = beyond_model | (needs > (data.seq_len or needs))
    if over.any() and data.overlong != "drop":
        example, longest = int(over.argmax()), int(needs.max())
        what = config.get_task().unit if table["part"][example] else "example"
        problem = f"The {what} has {needs[example]:,} tokens, more than data.seq_len={data.seq_len}."
        if table["trunk"][example] < store.table["trunk"][example]:
            problem += (
                f" Its prompt counts twice: only some answers end within {pretrained.rope_switch:,} tokens, where the "
                "model's rotary frequencies change."
            )
        hint = f"Set data.seq_len={longest}."
        if beyond_model.any():
            example, hint = int(beyond_model.argmax()), pretrained.hint_for_length(int(table["length"].max()))
            problem = f"The example has {table['length'][example]:,} tokens, more than the model has positions."
            hint += f" Also set data.seq_len={longest}." if longest > (data.seq_len or longest) else ""
        raise UserError(
            f"{store.source(example)}: {problem} Too long: {over.sum():,} of {len(table):,} examples, up to "
            f"{longest:,} tokens.",
            f"{hint} Or set data.overlong to trim_context or drop.",
        )
    return grouping.usable(table, ~over)


def copies_of_evaluation(store: TokenCache, evaluation: TokenCache | None, config: Config) -> np.ndarray:
    """Whether each training example is also evaluated, in the `evaluation` store or in this same one."""
    table = store.table
    trained = table["split"] != EVAL
    parts = [(store, np.flatnonzero(~trained))]
    if evaluation is not None:
        parts.append((evaluation, np.arange(len(evaluation.table))))
    rows = np.concatenate([part.table[examples] for part, examples in parts])
    if not len(rows):
        return np.zeros(len(table), bool)
    copies = trained & np.isin(table["digest"], rows["digest"])
    if copies.all() and np.isin(rows["digest"], table["digest"]).all():  # data.eval is a copy of the training source.
        return np.zeros_like(copies)

    # Conversations that continue one another begin alike, so only those of one document have to be read.
    related = trained & ~copies & np.isin(table["document"], rows["document"])
    related &= has_several_answers(table) | np.isin(table["document"], rows["document"][has_several_answers(rows)])
    documents = table["document"][related]
    known = EvaluatedExamples(
        (part, example)
        for part, examples in parts
        for example in examples[np.isin(part.table["document"][examples], documents)].tolist()
    )
    copies[related] = [known.overlaps_stored(store, example) for example in np.flatnonzero(related).tolist()]
    return ~_grouping(config).usable(table, ~copies) if copies.any() else copies


def _grouping(config: Config) -> Grouping:
    return PairGrouping() if config.get_task().paired else Grouping()
