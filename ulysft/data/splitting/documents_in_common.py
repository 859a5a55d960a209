"""Groups the records that are about one document, from their tokens alone, and so in any record format.

Shared text may also be an instruction or a system prompt. So each link between two records has a strength, and the
weaker links count only while the group that they make stays small.
"""

from collections import Counter
from collections.abc import Iterator
from enum import IntEnum

import numpy as np
import xxhash

from ulysft.batch import IGNORE
from ulysft.data.cache.prefixes import sort_by_tokens
from ulysft.data.cache.token_cache import TokenCache
from ulysft.data.packing.sharing import examples_of
from ulysft.data.splitting.passages import BOILERPLATE_SHARE, NGRAM, DisjointSets, shared_passages

# A passage of this many tokens that makes up most of two records' input is a document, however many records share it.
DOCUMENT_TOKENS = 32
# A group is small if it has at most this many records, or at most this share of them.
SMALL_GROUP, SMALL_GROUP_SHARE = 10, 0.05
# A system turn up to this length is an instruction, unless only a few records have it. A longer one may be a document.
SYSTEM_PROMPT_TOKENS = 256


class _Link(IntEnum):
    CERTAIN = 0  # A document makes up most of both records' input.
    LIKELY = 1  # A short passage does, or a passage makes up most of the first prompt of a longer conversation.
    PARTIAL = 2  # A long passage is a smaller part of the input, as one of several documents is.


def group_by_document(store: TokenCache, examples: np.ndarray, end_of_system: list[int], *, paired: bool) -> np.ndarray:
    """Return for each of `examples` the index of the first one that is about the same document.

    `end_of_system` are the tokens with which the chat template continues after a system turn, if there is a template.
    """
    count = len(examples)
    few = min(max(SMALL_GROUP, SMALL_GROUP_SHARE * count), count - 1)
    inputs = _Inputs(store, _common_system_prompts(store, examples, end_of_system, few), paired)
    sets_by_strength = [DisjointSets(count) for _ in _Link]
    for first, second, link in _links(inputs, examples):
        for sets in sets_by_strength[link:]:
            sets.join(first, second)

    groups = sets_by_strength[_Link.CERTAIN].roots()
    for sets in sets_by_strength[_Link.LIKELY :]:
        wider = sets.roots()
        groups = np.where(np.bincount(wider)[wider] <= few, wider, groups)
    return groups


class _Inputs:
    """Reads the parts of a record that are compared. `skipped` gives the length of each common system prompt."""

    def __init__(self, store: TokenCache, skipped: dict[int, int], paired: bool) -> None:
        self.store, self.skipped, self.paired = store, skipped, paired

    def whole(self, example: int) -> np.ndarray:
        """The record's tokens that are not learned. If it has hardly any, as in pretraining, all its tokens."""
        store, start = self.store, self.skipped.get(example, 0)
        if self.paired:
            tokens = store.ids(example, 0, int(store.table["trunk"][example]))
        else:
            example = examples_of(store.table, [example])[-1]  # A record's last example has all its turns.
            tokens = store.ids(example)[store.labels_of(example) == IGNORE]
        return (tokens if len(tokens) >= NGRAM else store.ids(example))[start:]

    def first_prompt(self, example: int) -> np.ndarray:
        return self.store.ids(example, self.skipped.get(example, 0), int(self.store.table["first"][example]))


def _common_system_prompts(
    store: TokenCache, examples: np.ndarray, end_of_system: list[int], few: float
) -> dict[int, int]:
    """Return the length of the system turn of each example that shares a short one with more than a `few` others."""
    if not end_of_system:
        return {}
    ending, found = np.array(end_of_system, np.int32).tobytes(), {}
    for example in examples.tolist():
        stop = min(int(store.table["first"][example]), SYSTEM_PROMPT_TOKENS + len(end_of_system))
        system, is_there, _ = store.ids(example, 0, stop).astype(np.int32).tobytes().partition(ending)
        if is_there:
            found[example] = xxhash.xxh3_64_intdigest(system), len(system) // 4
    counts = Counter(found.values())
    return {example: length for example, (digest, length) in found.items() if counts[digest, length] > few}


def _links(inputs: _Inputs, examples: np.ndarray) -> Iterator[tuple[int, int, _Link]]:
    """Yield pairs of indexes into `examples`, each with the strength of the evidence that they share a document."""
    for passage in shared_passages(examples, inputs.whole):
        link = _Link.CERTAIN if passage.length >= DOCUMENT_TOKENS else _Link.LIKELY
        yield passage.first, passage.second, link if passage.is_most else _Link.PARTIAL
    table = inputs.store.table
    has_later_input = table["part"].any() or (table["targets"] < table["length"] - table["first"] - NGRAM).any()
    if has_later_input and not inputs.paired:
        for passage in shared_passages(examples, inputs.first_prompt):
            yield passage.first, passage.second, _Link.LIKELY if passage.is_most else _Link.PARTIAL
    yield from _shared_prefixes(inputs, examples)


def _shared_prefixes(inputs: _Inputs, examples: np.ndarray) -> Iterator[tuple[int, int, _Link]]:
    """Link the examples whose prompts are mostly one prefix.

    This finds documents that differ from each other in only a few tokens, as those of a needle-in-a-haystack set do.
    The search for passages takes most of their text for boilerplate.
    """
    table = inputs.store.table
    prompts = table["trunk" if inputs.paired else "first"].astype(np.int64)
    prompts = np.where(prompts >= NGRAM, prompts, table["length"])
    order, common = sort_by_tokens(inputs.store, examples, prompts)
    common = common[1:]  # between each example and the next
    outliers = int(len(common) * (1 - BOILERPLATE_SHARE) / 2)
    system_prompts = np.array([inputs.skipped.get(example, 0) for example in order[1:].tolist()])
    preambles = np.maximum(common[outliers : len(common) - outliers].min(), system_prompts)
    shared = common - preambles
    is_most = (shared >= NGRAM) & (2 * shared >= np.minimum(prompts[order[:-1]], prompts[order[1:]]) - preambles)

    indexes = {example: index for index, example in enumerate(examples.tolist())}
    for at in np.flatnonzero(is_most).tolist():
        pair = order[at : at + 2].tolist()
        shorter_input = min(len(inputs.whole(example)) for example in pair) + system_prompts[at] - preambles[at]
        is_certain = shared[at] >= DOCUMENT_TOKENS and 2 * shared[at] >= shorter_input
        yield indexes[pair[0]], indexes[pair[1]], _Link.CERTAIN if is_certain else _Link.LIKELY
