"""Decides which examples are trained on, evaluated or too long, and plans the rows of both splits."""

from typing import NamedTuple

import numpy as np

from ulysft.config import Config
from ulysft.config.data_settings import DataSettings
from ulysft.data.cache.evaluated import EvaluatedExamples, EvaluatedPrompts, has_several_answers
from ulysft.data.cache.token_cache import TokenCache
from ulysft.data.packing.documents import plan_documents
from ulysft.data.packing.record_trees import find_record_trees
from ulysft.data.packing.rows import Grouping, PairGrouping, Rows, default_seq_len, plan_examples
from ulysft.data.packing.sharing import split_at_rope_switch
from ulysft.data.packing.trees import Forest, owned_tokens, turn_owners
from ulysft.data.sources.records import EVAL, TRAIN, UNMARKED
from ulysft.data.splitting.groups import in_evaluated_groups
from ulysft.data.splitting.holdout import choose_eval_examples
from ulysft.data.tokenization.vocabulary import Vocabulary
from ulysft.errors import UserError
from ulysft.pretrained.model_config import Pretrained
from ulysft.units import format_count

UNUSED = 0  # This stands in for the split of an example that is too long, or excluded.


class RowPlan(NamedTuple):
    """The rows of a token cache's examples, for both splits."""

    seq_len: int
    splits: np.ndarray  # The split of each example: TRAIN, EVAL or UNUSED.
    train: Rows
    eval: Rows


def plan_rows(
    cache: TokenCache,
    config: Config,
    pretrained: Pretrained,
    default_split: int,
    *,
    excluded: np.ndarray | None = None,
    vocabulary: Vocabulary | None = None,
    first_row_start: int | None = None,
    more_follow: bool = False,
) -> RowPlan:
    """Give each example a split, and plan the rows of both splits.

    `default_split` takes the records that do not name their split. The examples in the mask `excluded` are not used.
    `data.eval_fraction` needs the `vocabulary`. A stream passes the last two arguments on to `plan_documents`.
    """
    data = config.data
    planner = _RowPlanner(cache, config, pretrained, first_row_start, more_follow)
    is_used = planner.usable_examples(excluded)
    is_unmarked = cache.table["split"] == UNMARKED
    splits = np.where(is_unmarked, default_split, cache.table["split"]).astype(np.uint8)
    splits[~is_used] = UNUSED
    if data.eval_fraction and default_split == TRAIN:
        splits[choose_eval_examples(cache, (splits == TRAIN) & is_unmarked, config, vocabulary)] = EVAL
    seq_len = data.seq_len or planner.default_seq_len(np.flatnonzero(is_used))

    # A stream reads each weighted source by itself, so its rows never mix sources.
    is_weighted = default_split == TRAIN and not data.streaming
    weighted_sources = len(data.source_weights or ()) if is_weighted else 0
    train_rows = planner.training_rows(np.flatnonzero(splits == TRAIN), seq_len, weighted_sources)
    evaluated = np.flatnonzero(splits == EVAL)
    if has_sets(data, default_split):  # A set's loss is summed over its own rows.
        sets = set_indexes(cache, data, evaluated)
        rows_by_set = [planner.rows(evaluated[sets == index], seq_len, mix=False) for index in np.unique(sets)]
        if rows_by_set:
            return RowPlan(seq_len, splits, train_rows, Rows.concatenate(rows_by_set))
    return RowPlan(seq_len, splits, train_rows, planner.rows(evaluated, seq_len, mix=False))


def has_sets(data: DataSettings, default_split: int) -> bool:
    """Whether a token cache is that of `data.eval`, and some of its sources have a name."""
    return default_split == EVAL and bool(data.eval_set_names)


def set_indexes(cache: TokenCache, data: DataSettings, examples: np.ndarray) -> np.ndarray:
    """Return the index in `data.eval_set_names` of each example's set. Those without a set come after the last."""
    names = [*data.eval_set_names, None]
    return np.array([names.index(source.name) for source in data.sources("eval")])[cache.source_indexes(examples)]


class _RowPlanner:
    """Chooses among the ways of making rows: cut documents, trees, or uncut examples with one level of sharing."""

    def __init__(
        self, cache: TokenCache, config: Config, pretrained: Pretrained, first_row_start: int | None, more_follow: bool
    ) -> None:
        self._cache = cache
        self._data = config.data
        self._task = config.get_task()
        self._pretrained = pretrained
        self._first_row_start = first_row_start
        self._more_follow = more_follow
        self._grouping = _grouping_for(config)
        self._table = cache.table
        if pretrained.rope_switch is not None:
            self._table = split_at_rope_switch(cache.table, pretrained.rope_switch, paired=self._task.paired)
        if self._task.sampling:
            self._table = np.array(self._table)
            self._table["length"] += self._task.sampling.room_after_prompt
        self._record_trees = find_record_trees(cache) if self._data.share_context == "auto" else None
        self._plans_trees = cache.tree is not None or self._record_trees is not None

    def usable_examples(self, excluded: np.ndarray | None) -> np.ndarray:
        """Return the mask of the examples to use. One that is too long is an error, unless data.overlong=drop."""
        table = self._table
        is_usable = np.ones(len(table), bool)
        if not self._task.cuts_documents:
            row_lengths = self._grouping.min_row_lengths(table)
            is_too_long = table["length"] > self._pretrained.max_positions
            if self._data.seq_len:
                is_too_long |= row_lengths > self._data.seq_len
            if is_too_long.any() and self._data.overlong != "drop":
                raise self._too_long_error(is_too_long, row_lengths)
            is_usable = self._grouping.usable(table, ~is_too_long)
        if excluded is not None and excluded.any():
            is_usable = self._grouping.usable(table, is_usable & ~excluded)
        return is_usable

    def default_seq_len(self, examples: np.ndarray) -> int:
        if sampling := self._task.sampling:
            longest_prompt = int(self._cache.table["length"][examples].max(initial=2)) - 1
            return sampling.row_length(longest_prompt, sampling.rollouts)
        if self._cache.tree is not None:
            return self._forest(examples).default_seq_len()
        if self._record_trees is None:
            return default_seq_len(self._table, examples, self._grouping)
        needs_tree = self._record_trees.needs_tree[examples]
        for_other_records = default_seq_len(self._table, examples[~needs_tree], self._grouping)
        return max(self._forest(examples[needs_tree]).default_seq_len(), for_other_records)

    def training_rows(self, examples: np.ndarray, seq_len: int, weighted_sources: int) -> Rows:
        """Plan rows under the settings that only apply to training. `weighted_sources` is 0 without weights."""
        tree = self._cache.tree
        if tree is None or self._data.repeated_turns == "each":
            return self._rows_by_source(examples, seq_len, weighted_sources)
        owners = turn_owners(tree, examples)
        targets = owned_tokens(tree, owners)
        # An example that owns no turn has nothing left to teach.
        rows = self._rows_by_source(np.flatnonzero(targets), seq_len, weighted_sources)
        rows.pieces["targets"] = targets[rows.pieces["example"]]
        return rows._replace(owners=owners)

    def rows(self, examples: np.ndarray, seq_len: int, *, mix: bool) -> Rows:
        packing = self._data.packing
        if self._task.cuts_documents:
            return self._document_rows(examples, seq_len)
        if self._task.sampling:  # Each prompt counts as a row. Its rollouts are packed once they have been sampled.
            return plan_examples(self._cache.table, examples, self._grouping, seq_len, packing=False, mix=mix)
        if self._plans_trees:
            return self._forest(examples).plan_rows(seq_len, packing=packing, mix=mix)
        return plan_examples(self._table, examples, self._grouping, seq_len, packing=packing, mix=mix)

    def _rows_by_source(self, examples: np.ndarray, seq_len: int, weighted_sources: int) -> Rows:
        mix = self._data.shuffle
        if not weighted_sources:
            return self.rows(examples, seq_len, mix=mix)
        # A row has one weight, so it holds examples of only one source.
        sources = self._cache.source_indexes(examples)
        return Rows.concatenate(
            [self.rows(examples[sources == source], seq_len, mix=mix) for source in range(weighted_sources)]
        )

    def _forest(self, examples: np.ndarray) -> Forest:
        trees = self._cache.tree or self._record_trees
        assert trees is not None
        table, rope_switch = self._cache.table, self._pretrained.rope_switch
        return Forest(table, trees.links, examples, self._task, rope_switch, within_records=self._cache.tree is None)

    def _document_rows(self, examples: np.ndarray, seq_len: int) -> Rows:
        rows = plan_documents(self._table, examples, self._data, self._first_row_start, self._more_follow)
        piece_lengths = rows.pieces["stop"] - rows.pieces["start"]
        if piece_lengths.max(initial=0) > self._pretrained.max_positions:
            where = self._cache.source(rows.pieces["example"][piece_lengths.argmax()])
            raise UserError(
                f"{where}: The document takes up {piece_lengths.max():,} tokens of one row, which is more than the "
                "model supports.",
                f"Set data.seq_len to at most {self._pretrained.max_positions}. "
                f"{self._pretrained.hint_for_length(seq_len)}",
            )
        return rows

    def _too_long_error(self, is_too_long: np.ndarray, row_lengths: np.ndarray) -> UserError:
        """Describe the first example that is too long for the model, or else the first that is too long for a row."""
        table, seq_len, pretrained = self._table, self._data.seq_len, self._pretrained
        longest = int(row_lengths.max())
        exceeds_model = table["length"] > pretrained.max_positions
        if exceeds_model.any():
            example = int(exceeds_model.argmax())
            problem = f"The example has {table['length'][example]:,} tokens, which is more than the model supports."
            hint = pretrained.hint_for_length(int(table["length"].max()))
            if seq_len and longest > seq_len:
                hint += f" Also set data.seq_len={longest}."
        else:
            example = int(is_too_long.argmax())
            unit = self._task.unit if table["part"][example] else "example"
            problem = f"The {unit} has {row_lengths[example]:,} tokens, more than data.seq_len={seq_len}."
            if table["record_prefix"][example] < self._cache.table["record_prefix"][example]:
                problem += (
                    " Its prompt counts twice, because the model changes its RoPE frequencies at "
                    f"{pretrained.rope_switch:,} tokens and only some of the answers end before that."
                )
            hint = f"Set data.seq_len={longest}."
        if self._task.sampling:
            problem += f" That includes sampling.max_new_tokens={self._task.sampling.max_new_tokens}."
        too_long = int(is_too_long.sum())
        return UserError(
            f"{self._cache.source(example)}: {problem} In all, {too_long:,} of {format_count(len(table), 'example')} "
            f"{'is' if too_long == 1 else 'are'} too long, and the longest has {longest:,} tokens.",
            f"{hint} To shorten or skip long examples instead, set data.overlong to trim_context or drop.",
        )


def copies_of_evaluation(cache: TokenCache, evaluation: TokenCache | None, config: Config) -> np.ndarray:
    """Return the mask of the training examples that are also evaluated, in `evaluation` or in this same cache."""
    table = cache.table
    is_trained = table["split"] != EVAL
    evaluated = [(cache, np.flatnonzero(~is_trained))]
    if evaluation is not None:
        evaluated.append((evaluation, np.arange(len(evaluation.table))))
    evaluated_table = np.concatenate([eval_cache.table[examples] for eval_cache, examples in evaluated])
    if not len(evaluated_table):
        return np.zeros(len(table), bool)
    is_copy = is_trained & np.isin(table["digest"], evaluated_table["digest"])
    if is_copy.all() and np.isin(evaluated_table["digest"], table["digest"]).all():
        return np.zeros_like(is_copy)  # data.eval is a copy of the training source, which is a deliberate choice.
    is_copy |= in_evaluated_groups(cache, evaluation)
    generated = np.flatnonzero(is_trained & ~is_copy & table["generated"]).tolist()
    if generated:
        prompts = EvaluatedPrompts((other, example) for other, examples in evaluated for example in examples.tolist())
        is_copy[generated] = [cache.ids(example, 0, int(table["first"][example])) in prompts for example in generated]

    # Conversations that continue one another have the same document, and the longer of them has several answers.
    # So only the examples that meet both conditions have to be read.
    documents_with_several_answers = evaluated_table["document"][has_several_answers(evaluated_table)]
    may_overlap = is_trained & ~is_copy & np.isin(table["document"], evaluated_table["document"])
    may_overlap &= has_several_answers(table) | np.isin(table["document"], documents_with_several_answers)
    related_examples = []
    for eval_cache, examples in evaluated:
        is_related = np.isin(eval_cache.table["document"][examples], table["document"][may_overlap])
        related_examples += [(eval_cache, example) for example in examples[is_related].tolist()]
    related = EvaluatedExamples(related_examples)
    is_copy[may_overlap] = [related.overlaps_cached(cache, example) for example in np.flatnonzero(may_overlap).tolist()]
    if not is_copy.any():
        return is_copy
    return ~_grouping_for(config).usable(table, ~is_copy)  # An answer that has lost its partner is left out too.


def _grouping_for(config: Config) -> Grouping:
    return PairGrouping() if config.get_task().paired else Grouping()
