"""Finds separate records that begin with the same tokens, for data.share_context=true and for advice to the user.

The prompts form a tree, of which that setting takes one level: a shared prefix and its branches. So where a system
prompt leads to several documents, and each of those to several questions, the level that saves most is chosen.
"""

from collections import defaultdict
from typing import BinaryIO, NamedTuple

import numpy as np

from ulysft.data.cache.prefixes import sort_by_tokens
from ulysft.data.cache.token_cache import IN_PLACE, TOKEN_DTYPE, TokenCache
from ulysft.data.packing.rows import first_of_record
from ulysft.data.tokenization.labels import count_common_tokens

# A shorter prefix is only a template's opening words, and no reason to tie records to each other.
MIN_SHARED_PREFIX = 4
# Nor is a prefix that saves less than this share of their tokens.
MIN_SAVING = 0.05
# Each level reads its records again, so a chain of ever longer prompts would take quadratic time.
MAX_LEVELS = 32
# With sharing off, the search is only for advice. Among more than FEW_RECORDS, it skips prompts below LONG_PROMPT.
FEW_RECORDS = 5_000
LONG_PROMPT = 256


class PrefixGroup(NamedTuple):
    """Records that share a prefix."""

    prefix_length: int  # The length of that prefix.
    records: list[int]  # The index of each record's first example.
    saving: int  # The tokens that this saves, beyond what each record saves by sharing among its own examples.


class _Prompt(NamedTuple):
    """The tokens that all examples of a record begin with."""

    first_example: int
    length: int
    example_count: int
    record_tokens: int  # What the record takes by itself, with the prompt once.


def find_groups(cache: TokenCache, *, every_record: bool) -> list[PrefixGroup]:
    """Choose the groups that save most. Without `every_record`, the short prompts of a large dataset are skipped."""
    table = cache.table
    first_examples = np.flatnonzero(table["part"] == 0)
    lengths = table["record_prefix"][first_examples].astype(np.int64)
    example_counts = np.diff(first_examples, append=len(table))
    record_tokens = np.add.reduceat(table["length"], first_examples, dtype=np.int64) - (example_counts - 1) * lengths
    min_length = MIN_SHARED_PREFIX if every_record or len(first_examples) <= FEW_RECORDS else LONG_PROMPT
    is_candidate = lengths >= min_length
    fields = [values[is_candidate].tolist() for values in (first_examples, lengths, example_counts, record_tokens)]
    prompts = list(map(_Prompt, *fields))
    return _best_groups(cache, prompts, known_prefix=0, level=0) if len(prompts) > 1 else []


def _best_groups(cache: TokenCache, prompts: list[_Prompt], known_prefix: int, level: int) -> list[PrefixGroup]:
    """Make one group of prompts that agree in `known_prefix` tokens, unless deeper groups would save more."""
    prefix = _common_prefix_length(cache, prompts, known_prefix)
    saved_within_records = sum((prompt.example_count - 1) * prompt.length for prompt in prompts)
    saving = (sum(prompt.example_count for prompt in prompts) - 1) * prefix - saved_within_records

    deeper_groups = []
    if level < MAX_LEVELS:
        by_next_token = defaultdict(list)
        for prompt in prompts:
            if prompt.length > prefix:
                next_token = int(cache.ids(prompt.first_example, prefix, prefix + 1)[0])
                by_next_token[next_token].append(prompt)
        for branch in by_next_token.values():
            if len(branch) > 1:
                deeper_groups += _best_groups(cache, branch, prefix + 1, level + 1)

    is_worthwhile = prefix >= MIN_SHARED_PREFIX and saving >= MIN_SAVING * sum(
        prompt.record_tokens for prompt in prompts
    )
    if is_worthwhile and saving >= sum(group.saving for group in deeper_groups):
        return [PrefixGroup(prefix, [prompt.first_example for prompt in prompts], saving)]
    return deeper_groups


def _common_prefix_length(cache: TokenCache, prompts: list[_Prompt], known_prefix: int) -> int:
    common_ids = cache.ids(prompts[0].first_example, known_prefix, min(prompt.length for prompt in prompts))
    for prompt in prompts[1:]:
        if not len(common_ids):
            break
        ids = cache.ids(prompt.first_example, known_prefix, known_prefix + len(common_ids))
        common_ids = common_ids[: count_common_tokens(common_ids, ids)]
    return known_prefix + len(common_ids)


def is_worth_sharing(common: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Whether each example, in the order by tokens, has enough in common with the one before it to join its row."""
    shorter_lengths = np.minimum(lengths, np.roll(lengths, 1))
    return common >= np.maximum(MIN_SHARED_PREFIX, MIN_SAVING * shorter_lengths)


def tree_saving(cache: TokenCache) -> int:
    """Count the most tokens that data.share_context=tree would save, against computing each example alone."""
    lengths = cache.table["length"]
    min_length = MIN_SHARED_PREFIX if len(lengths) <= FEW_RECORDS else LONG_PROMPT
    order, common = sort_by_tokens(cache, np.flatnonzero(lengths >= min_length), lengths)
    # The token before a fork is not shared, as it has another label in each branch.
    is_fork = common < np.roll(lengths[order], 1)
    shared = np.where(is_fork, common - 1, common)
    return int(shared[is_worth_sharing(shared, lengths[order])].sum())


def examples_of(table: np.ndarray, records: list[int]) -> list[int]:
    """Return all examples of some records, each of which is given by its first example."""
    parts = table["part"]
    examples: list[int] = []
    for first_example in records:
        stop = first_example + 1
        while stop < len(parts) and parts[stop] > 0:
            stop += 1
        examples.extend(range(first_example, stop))
    return examples


def join_groups(table: np.ndarray, groups: list[PrefixGroup]) -> None:
    """Write the groups into the table. Until then, each record is a separate group there."""
    for group in groups:
        examples = examples_of(table, group.records)
        table["group"][examples] = group.records[0]
        table["group_prefix"][examples] = group.prefix_length


def split_at_rope_switch(table: np.ndarray, rope_switch: int, *, paired: bool) -> np.ndarray:
    """Return a copy of the table in which examples of up to `rope_switch` tokens share no prefix with longer ones.

    Longrope rotates all tokens of a longer example by other frequencies, so no prefix can serve both. The answers of a
    pair must stay in one row, so where they lie on both sides of `rope_switch` they stay one group, without a prefix.
    """
    table = np.array(table)
    is_long = table["length"] > rope_switch
    records = first_of_record(table)
    straddles = np.zeros(len(table), bool)
    if paired:
        straddles = np.isin(records, records[is_long != is_long[records]])
    # Each number becomes three: for a group's short examples, for its long ones, and for a record that straddles.
    table["group"] = np.where(straddles, 3 * records + 2, 3 * table["group"] + is_long)
    table["record_prefix"][straddles] = 0
    table["group_prefix"][straddles] = 0
    return table


def write_prefixes_once(cache: TokenCache, tokens_file: BinaryIO) -> None:
    """Write the tokens again with each group's prefix only once, and point the table at the new file."""
    table = cache.table
    has_company = np.bincount(table["group"])[table["group"]] > 1
    prefix_starts: dict[int, int] = {}
    tokens_written = 0
    for example in np.flatnonzero(table["tokens_start"] != IN_PLACE).tolist():
        entry = table[example]
        ids = cache.ids(example)
        group = int(entry["group"])
        prefix = int(entry["group_prefix"]) if has_company[example] else 0
        if prefix and group not in prefix_starts:
            prefix_starts[group] = tokens_written
            tokens_written += tokens_file.write(ids[:prefix].tobytes()) // TOKEN_DTYPE.itemsize
        entry["borrowed"] = prefix
        entry["borrowed_start"] = prefix_starts.get(group, 0)
        entry["tokens_start"] = tokens_written
        tokens_written += tokens_file.write(ids[prefix:].tobytes()) // TOKEN_DTYPE.itemsize
