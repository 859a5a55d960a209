"""Groups the records that are about one document. It looks only at their tokens, and so works for any record format.

Shared text may also be an instruction or a system prompt. So each link between two records has a strength, and the
weaker links count only while the group that they make stays small.
"""

from collections import Counter
from collections.abc import Iterator
from enum import IntEnum
from typing import NamedTuple

import numpy as np
import xxhash

from ulysft.batch import IGNORE
from ulysft.data.cache.prefixes import sort_by_tokens
from ulysft.data.cache.token_cache import TokenCache
from ulysft.data.packing.sharing import examples_of
from ulysft.data.splitting.passages import BOILERPLATE_SHARE, NGRAM_TOKENS, shared_passages

# A passage of this many tokens that makes up most of two records' input is a document, however many records share it.
DOCUMENT_TOKENS = 32
# A group is small if it has at most this many records, or at most this share of them.
SMALL_GROUP_RECORDS = 10
SMALL_GROUP_SHARE = 0.05
# A system turn up to this length is an instruction, unless only a few records have it. A longer one may be a document.
SYSTEM_PROMPT_TOKENS = 256


class _Strength(IntEnum):
    """How strong the evidence is that two records share a document. The strongest comes first."""

    CERTAIN = 0  # A document makes up most of both records' input.
    LIKELY = 1  # A short passage does, or a passage makes up most of the first prompt of a longer conversation.
    PARTIAL = 2  # A long passage is a smaller part of the input, as one of several documents is.


class _Link(NamedTuple):
    """Evidence that two records share a document. The records are indexes into the examples that are grouped."""

    first_record: int
    second_record: int
    strength: _Strength


class _SystemPrompt(NamedTuple):
    digest: int
    length: int


def group_by_document(
    cache: TokenCache, examples: np.ndarray, end_of_system_turn: list[int], *, paired: bool
) -> np.ndarray:
    """Return, for each of `examples`, the index of the first of them that is about the same document.

    `end_of_system_turn` are the tokens with which the chat template continues after a system turn, if there is one.
    """
    count = len(examples)
    small_group_size = min(max(SMALL_GROUP_RECORDS, SMALL_GROUP_SHARE * count), count - 1)
    system_prompt_lengths = _find_common_system_prompts(cache, examples, end_of_system_turn, small_group_size)
    inputs = _RecordInputs(cache, system_prompt_lengths, paired)

    # The sets of each strength are joined by the links that are at least as strong.
    sets_by_strength = [DisjointSets(count) for _ in _Strength]
    for link in _find_links(inputs, examples):
        for sets in sets_by_strength[link.strength :]:
            sets.join(link.first_record, link.second_record)

    groups = sets_by_strength[_Strength.CERTAIN].roots()
    for sets in sets_by_strength[_Strength.LIKELY :]:
        wider_groups = sets.roots()
        is_small = np.bincount(wider_groups)[wider_groups] <= small_group_size
        groups = np.where(is_small, wider_groups, groups)
    return groups


class _RecordInputs:
    """Reads the parts of a record that are compared. They begin after its system prompt, if that is a common one."""

    def __init__(self, cache: TokenCache, system_prompt_lengths: dict[int, int], paired: bool) -> None:
        self.cache = cache
        self.paired = paired
        self._system_prompt_lengths = system_prompt_lengths

    def system_prompt_length(self, example: int) -> int:
        return self._system_prompt_lengths.get(example, 0)

    def all_input(self, example: int) -> np.ndarray:
        """Return the record's tokens that are not learned. If it has hardly any, as in plain text, return all."""
        cache = self.cache
        start = self.system_prompt_length(example)
        if self.paired:
            tokens = cache.ids(example, 0, int(cache.table["record_prefix"][example]))
        else:
            example = examples_of(cache.table, [example])[-1]  # A record's last example has all of its turns.
            tokens = cache.ids(example)[cache.labels_of(example) == IGNORE]
        if len(tokens) < NGRAM_TOKENS:
            tokens = cache.ids(example)
        return tokens[start:]

    def first_prompt(self, example: int) -> np.ndarray:
        """Return the tokens before the first supervised one."""
        return self.cache.ids(example, self.system_prompt_length(example), int(self.cache.table["first"][example]))


def _find_common_system_prompts(
    cache: TokenCache, examples: np.ndarray, end_of_system_turn: list[int], small_group_size: float
) -> dict[int, int]:
    """Return the length of each example's system turn, if it is short and more than a small group has the same."""
    if not end_of_system_turn:
        return {}
    # The tokens are searched as bytes, which is much faster than comparing arrays at each position.
    ending_bytes = np.array(end_of_system_turn, np.int32).tobytes()
    token_bytes = np.dtype(np.int32).itemsize
    system_prompts = {}
    for example in examples.tolist():
        stop = min(int(cache.table["first"][example]), SYSTEM_PROMPT_TOKENS + len(end_of_system_turn))
        prompt_bytes = cache.ids(example, 0, stop).astype(np.int32).tobytes()
        end = prompt_bytes.find(ending_bytes)
        if end >= 0:
            system_prompts[example] = _SystemPrompt(xxhash.xxh3_64_intdigest(prompt_bytes[:end]), end // token_bytes)
    counts = Counter(system_prompts.values())
    return {example: prompt.length for example, prompt in system_prompts.items() if counts[prompt] > small_group_size}


def _find_links(inputs: _RecordInputs, examples: np.ndarray) -> Iterator[_Link]:
    """Link the records that share a passage of their input or of their first prompt, or share a prefix."""
    for passage in shared_passages(examples, inputs.all_input):
        if not passage.is_most_of_record:
            strength = _Strength.PARTIAL
        elif passage.length >= DOCUMENT_TOKENS:
            strength = _Strength.CERTAIN
        else:
            strength = _Strength.LIKELY
        yield _Link(passage.first_record, passage.second_record, strength)

    if not inputs.paired and _has_input_after_first_prompt(inputs.cache.table):
        for passage in shared_passages(examples, inputs.first_prompt):
            strength = _Strength.LIKELY if passage.is_most_of_record else _Strength.PARTIAL
            yield _Link(passage.first_record, passage.second_record, strength)

    yield from _link_shared_prefixes(inputs, examples)


def _has_input_after_first_prompt(table: np.ndarray) -> bool:
    """Whether any record has several examples, or tokens that are not learned between or after its answers."""
    later_input_tokens = table["length"] - table["first"] - table["targets"]
    return bool(table["part"].any() or (later_input_tokens > NGRAM_TOKENS).any())


def _link_shared_prefixes(inputs: _RecordInputs, examples: np.ndarray) -> Iterator[_Link]:
    """Link the examples whose prompts are mostly one prefix.

    This finds documents that differ from each other in only a few tokens, as in a needle-in-a-haystack dataset.
    The search for passages treats most of their text as boilerplate.
    """
    table = inputs.cache.table
    prompt_lengths = table["record_prefix" if inputs.paired else "first"].astype(np.int64)
    prompt_lengths = np.where(prompt_lengths >= NGRAM_TOKENS, prompt_lengths, table["length"])
    sorted_examples, common_with_previous = sort_by_tokens(inputs.cache, examples, prompt_lengths)

    # The arrays from here on have an item for each pair of neighbors in that order.
    common_lengths = common_with_previous[1:]
    # The preamble is the prefix that nearly all records have. The few that lack it sort to either end.
    outlier_count = int(len(common_lengths) * (1 - BOILERPLATE_SHARE) / 2)
    general_preamble = common_lengths[outlier_count : len(common_lengths) - outlier_count].min()
    system_prompt_lengths = np.array([inputs.system_prompt_length(example) for example in sorted_examples[1:].tolist()])
    preambles = np.maximum(general_preamble, system_prompt_lengths)
    shared_lengths = common_lengths - preambles
    shorter_prompts = np.minimum(prompt_lengths[sorted_examples[:-1]], prompt_lengths[sorted_examples[1:]]) - preambles
    is_most_of_prompt = (shared_lengths >= NGRAM_TOKENS) & (2 * shared_lengths >= shorter_prompts)

    record_of_example = {example: record for record, example in enumerate(examples.tolist())}
    for pair in np.flatnonzero(is_most_of_prompt).tolist():
        first, second = sorted_examples[pair : pair + 2].tolist()
        shorter_input = min(len(inputs.all_input(first)), len(inputs.all_input(second)))
        shorter_input += system_prompt_lengths[pair] - preambles[pair]  # Only the system prompt was left out so far.
        is_document = shared_lengths[pair] >= DOCUMENT_TOKENS and 2 * shared_lengths[pair] >= shorter_input
        strength = _Strength.CERTAIN if is_document else _Strength.LIKELY
        yield _Link(record_of_example[first], record_of_example[second], strength)


class DisjointSets:
    """A union-find structure over the numbers below `count`. The root of each set is its lowest member."""

    def __init__(self, count: int) -> None:
        self._parents = list(range(count))

    def join(self, first: int, second: int) -> None:
        lower_root, higher_root = sorted((self._root(first), self._root(second)))
        self._parents[higher_root] = lower_root

    def roots(self) -> np.ndarray:
        """Return the root of each member's set."""
        return np.array([self._root(member) for member in range(len(self._parents))])

    def _root(self, member: int) -> int:
        parents = self._parents
        while parents[member] != member:
            parents[member] = parents[parents[member]]
            member = parents[member]
        return member
