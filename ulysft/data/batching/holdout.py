"""`data.eval_fraction`: chooses the examples that are evaluated, so that no document is on both sides of the split.

Records are about one document if they name the same one, as `context` does, or if `passages.py` finds that they share
most of their input. Hashes decide which documents are held out, so the seed and the order of the files do not.
"""

from collections.abc import Iterator
from functools import partial

import numpy as np

from ulysft.batch import IGNORE
from ulysft.config import Config
from ulysft.data.batching.passages import BOILERPLATE_SHARE, NGRAM, DisjointSets, shared_passages
from ulysft.data.store.prefixes import sort_by_tokens
from ulysft.data.store.table import Store
from ulysft.errors import UserError
from ulysft.log import waiting_for
from ulysft.tasks import TASKS

# A passage of this many tokens that makes up most of two records' whole input is a document, however many share it.
DOCUMENT_TOKENS = 32
# A shorter passage, or one that fills only the first prompt of a long trace, may be an instruction or an agent's system
# prompt. It counts as a document unless it joins all the records, or more than both of these limits.
MANY_RECORDS, MANY_RECORDS_SHARE = 10, 0.05
_SCRAMBLE = np.uint64(0x9E3779B97F4A7C15)


def held_out(store: Store, candidates: np.ndarray, config: Config) -> np.ndarray:
    """Return the indexes of the examples to evaluate, among those that the mask `candidates` allows."""
    fraction, examples = config.data.eval_fraction, np.flatnonzero(candidates)
    hashes, firsts, inverse = np.unique(store.table["document"][examples], return_index=True, return_inverse=True)
    groups = np.arange(len(hashes))
    if len(hashes) > 1 and not config.began_in_format_1:
        with waiting_for("the search for records that share a document"):
            groups = _group_by_passages(store, examples[firsts], paired=TASKS[config.task].paired)
    leaders, sizes = np.unique(groups, return_counts=True)
    if len(leaders) < 2:
        raise UserError(
            f"data.eval_fraction={fraction} needs two documents or more with no split field, and there are "
            f"{len(leaders)}: records that share a document stay on one side.",
            "Give data.eval instead, or more documents.",
        )
    # A group's leader has its lowest hash, so without scrambling that, large groups would always come first.
    order = np.argsort(np.where(sizes > 1, hashes[leaders] * _SCRAMBLE, hashes[leaders]), kind="stable")
    wanted = min(max(1, round(fraction * len(hashes))), len(hashes) - 1)
    chosen = leaders[order[_fill(sizes[order], wanted)]]
    return examples[np.isin(groups, chosen)[inverse]]


def _fill(sizes: np.ndarray, wanted: int) -> list[int]:
    """Take each group in turn if that brings the total nearer to `wanted`. At least one is taken, and one is left."""
    taken: list[int] = []
    total = 0
    for index, size in enumerate(sizes.tolist()):
        if total >= wanted or len(taken) == len(sizes) - 1:
            break
        if total + size / 2 <= wanted:
            taken.append(index)
            total += size
    return taken or [int(sizes.argmin())]


def _group_by_passages(store: Store, examples: np.ndarray, *, paired: bool) -> np.ndarray:
    """Return for each of `examples` the first one of them that is about the same document."""
    table, count = store.table, len(examples)
    certain, possible = DisjointSets(count), DisjointSets(count)

    def join(first: int, second: int, *, is_certain: bool) -> None:
        possible.join(first, second)
        if is_certain:
            certain.join(first, second)

    for first, second, tokens in shared_passages(examples, partial(_whole_input, store, paired)):
        join(first, second, is_certain=tokens >= DOCUMENT_TOKENS)
    has_later_input = table["part"].any() or (table["targets"] < table["length"] - table["first"] - NGRAM).any()
    if has_later_input and not paired:
        for first, second, _ in shared_passages(examples, partial(_first_prompt, store)):
            join(first, second, is_certain=False)
    for first, second, is_certain in _shared_prefixes(store, examples, paired=paired):
        join(first, second, is_certain=is_certain)
    groups = possible.leaders()
    largest_plausible = min(max(MANY_RECORDS, MANY_RECORDS_SHARE * count), count - 1)
    is_plausible = np.bincount(groups)[groups] <= largest_plausible
    return np.where(is_plausible, groups, certain.leaders())


def _shared_prefixes(store: Store, examples: np.ndarray, *, paired: bool) -> Iterator[tuple[int, int, bool]]:
    """Yield indexes into `examples` whose prompts are mostly one prefix, and whether that is certainly a document.

    This finds documents that differ from each other in only a few tokens, as those of a needle-in-a-haystack set do.
    The search for passages takes most of their text for boilerplate.
    """
    table = store.table
    prompts = table["trunk" if paired else "first"].astype(np.int64)
    prompts = np.where(prompts >= NGRAM, prompts, table["length"])
    order, common = sort_by_tokens(store, examples, prompts)
    common = common[1:]  # between each example and the next
    outliers = int(len(common) * (1 - BOILERPLATE_SHARE) / 2)
    preamble = common[outliers : len(common) - outliers].min()
    shared = common - preamble
    is_most = (shared >= NGRAM) & (2 * shared >= np.minimum(prompts[order[:-1]], prompts[order[1:]]) - preamble)

    indexes = {example: index for index, example in enumerate(examples.tolist())}
    for at in np.flatnonzero(is_most).tolist():
        pair = order[at : at + 2].tolist()
        shorter_input = min(len(_whole_input(store, paired, example)) for example in pair)
        is_certain = shared[at] >= DOCUMENT_TOKENS and 2 * shared[at] >= shorter_input - preamble
        yield indexes[pair[0]], indexes[pair[1]], is_certain


def _whole_input(store: Store, paired: bool, example: int) -> np.ndarray:
    """The record's tokens that are not learned. If it has hardly any, as in pretraining, all its tokens."""
    table = store.table
    if paired:
        tokens = store.ids(example, 0, int(table["trunk"][example]))
    else:
        while example + 1 < len(table) and table["part"][example + 1]:  # The last example has all the turns.
            example += 1
        tokens = store.ids(example)[store.labels_of(example) == IGNORE]
    return tokens if len(tokens) >= NGRAM else store.ids(example)


def _first_prompt(store: Store, example: int) -> np.ndarray:
    return store.ids(example, 0, int(store.table["first"][example]))
