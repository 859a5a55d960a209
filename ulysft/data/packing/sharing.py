"""Finds separate records that begin with the same tokens.

The prompts form a tree, of which data.share_context=true takes one level: a trunk and its branches. So where a system
prompt leads to several documents, and each of those to several questions, the level that saves most is chosen.
"""

from collections import defaultdict
from typing import BinaryIO, NamedTuple

import numpy as np

from ulysft.data.cache.prefixes import sort_by_tokens
from ulysft.data.cache.token_cache import IN_PLACE, TokenCache
from ulysft.data.tokenization.labels import common_prefix

# Less than this is a template's opening words, and no reason to tie records to each other.
MIN_TRUNK = 4
MIN_SAVING = 0.05
# Each level reads its records again, so a chain of ever longer prompts would take quadratic time.
MAX_LEVELS = 32
# With sharing off, the search is only advice. In a large set it leaves out prompts too short to matter.
FEW_RECORDS, LONG_PROMPT = 5_000, 256


class Group(NamedTuple):
    trunk: int
    records: list[int]  # the index of each one's first example
    saving: int  # in tokens, beyond what the records save alone


class _Prompt(NamedTuple):
    example: int
    length: int
    examples: int
    tokens: int  # of the record alone, its own trunk once


def find_groups(store: TokenCache, *, every_record: bool) -> list[Group]:
    table = store.table
    starts = np.flatnonzero(table["part"] == 0)
    lengths, counts = table["trunk"][starts].astype(np.int64), np.diff(starts, append=len(table))
    tokens = np.add.reduceat(table["length"], starts, dtype=np.int64) - (counts - 1) * lengths
    wanted = lengths >= (MIN_TRUNK if every_record or len(starts) <= FEW_RECORDS else LONG_PROMPT)
    prompts = list(map(_Prompt, *(column[wanted].tolist() for column in (starts, lengths, counts, tokens))))
    return _best_groups(store, prompts, 0, 0) if len(prompts) > 1 else []


def _best_groups(store: TokenCache, prompts: list[_Prompt], known: int, level: int) -> list[Group]:
    """`prompts` agree in their first `known` tokens."""
    common = store.ids(prompts[0].example, known, min(prompt.length for prompt in prompts))
    for prompt in prompts[1:]:
        if len(common):
            common = common[: common_prefix(common, store.ids(prompt.example, known, known + len(common)))]
    trunk = known + len(common)
    alone = sum((prompt.examples - 1) * prompt.length for prompt in prompts)
    saving = (sum(prompt.examples for prompt in prompts) - 1) * trunk - alone

    forks = defaultdict(list)
    for prompt in prompts if level < MAX_LEVELS else ():
        if prompt.length > trunk:
            forks[int(store.ids(prompt.example, trunk, trunk + 1)[0])].append(prompt)
    below = [
        group for fork in forks.values() if len(fork) > 1 for group in _best_groups(store, fork, trunk + 1, level + 1)
    ]
    worthwhile = trunk >= MIN_TRUNK and saving >= MIN_SAVING * sum(prompt.tokens for prompt in prompts)
    if worthwhile and saving >= sum(group.saving for group in below):
        return [Group(trunk, [prompt.example for prompt in prompts], saving)]
    return below


def worth_tying(common: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Whether each example, in the order by tokens, has enough in common with the one before it to seek its row."""
    return common >= np.maximum(MIN_TRUNK, MIN_SAVING * np.minimum(lengths, np.roll(lengths, 1)))


def tree_saving(store: TokenCache) -> int:
    """The most tokens that data.share_context=tree would save, against each example alone."""
    lengths = store.table["length"]
    examples = np.flatnonzero(lengths >= (MIN_TRUNK if len(lengths) <= FEW_RECORDS else LONG_PROMPT))
    order, common = sort_by_tokens(store, examples, lengths)
    shared = common - (common < np.roll(lengths[order], 1))
    return int(shared[worth_tying(shared, lengths[order])].sum())


def examples_of(table: np.ndarray, records: list[int]) -> list[int]:
    parts, examples = table["part"], []
    for example in records:
        examples.append(example)
        while (example := example + 1) < len(parts) and parts[example]:
            examples.append(example)
    return examples


def join_groups(table: np.ndarray, groups: list[Group]) -> None:
    for group in groups:
        examples = examples_of(table, group.records)
        table["group"][examples], table["group_prefix"][examples] = group.records[0], group.trunk


def split_at_rope_switch(table: np.ndarray, switch: int, *, paired: bool) -> np.ndarray:
    """A copy in which examples of up to `switch` tokens share no trunk with longer ones.

    Longrope turns all of a longer example by other frequencies, so no trunk serves both. The answers of a pair must
    stay in one row, and where they lie on both sides they have no trunk.
    """
    table, long = np.array(table), table["length"] > switch
    records = np.arange(len(table)) - table["part"]
    mixed = np.isin(records, records[long != long[records]]) & paired
    table["group"] = np.where(mixed, 3 * records + 2, 3 * table["group"] + long)
    table["trunk"][mixed] = table["group_prefix"][mixed] = 0
    return table


def write_prefixes_once(store: TokenCache, out: BinaryIO) -> None:
    """Write the tokens again, with each group's trunk once, and point the table at the new file."""
    table, written = store.table, 0
    trunks: dict[int, int] = {}
    shares = np.bincount(table["group"])[table["group"]] > 1
    for example in np.flatnonzero(table["tokens_start"] != IN_PLACE).tolist():
        row, ids = table[example], store.ids(example)
        group, head = int(row["group"]), int(row["group_prefix"]) if shares[example] else 0
        if head and group not in trunks:
            trunks[group] = written
            written += out.write(ids[:head].tobytes()) // 4
        row["borrowed"], row["borrowed_start"], row["tokens_start"] = head, trunks.get(group, 0), written
        written += out.write(ids[head:].tobytes()) // 4
