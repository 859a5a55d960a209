"""Chooses the examples that `data.eval_fraction` evaluates, so that no document is on both sides of the split.

Records are about one document if they name the same one, as `context` does, or if `documents_in_common.py` finds that
they share it. Hashes decide which documents are held out, so neither the seed nor the order of the files matters.
"""

import numpy as np

from ulysft.config import Config
from ulysft.data.cache.token_cache import TokenCache
from ulysft.data.splitting.documents_in_common import DisjointSets, group_by_document
from ulysft.data.splitting.groups import groups_of
from ulysft.data.tokenization.vocabulary import Vocabulary
from ulysft.errors import UserError
from ulysft.log import waiting_for
from ulysft.units import format_count

# A split is refused if it holds out both this share of the data, and this many times as much as was asked for.
EXCESSIVE_SHARE = 0.4
EXCESSIVE_FACTOR = 3
_SCRAMBLE_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


def choose_eval_examples(
    cache: TokenCache, candidates: np.ndarray, config: Config, vocabulary: Vocabulary | None
) -> np.ndarray:
    """Return the indexes of the examples to evaluate, among those that the boolean mask `candidates` allows."""
    examples = np.flatnonzero(candidates)
    document_hashes, first_of_document, document_of_example = np.unique(
        cache.table["document"][examples], return_index=True, return_inverse=True
    )
    group_of_document = _group_documents(cache, examples[first_of_document], config, vocabulary)
    compared_groups = groups_of(cache)
    if compared_groups is not None:
        group_of_document = _join_compared(group_of_document, document_of_example, compared_groups[examples])
    held_out_groups = _choose_groups(group_of_document, document_hashes, config.data.eval_fraction)
    is_document_held_out = np.isin(group_of_document, held_out_groups)
    return examples[is_document_held_out[document_of_example]]


def _group_documents(
    cache: TokenCache, first_examples: np.ndarray, config: Config, vocabulary: Vocabulary | None
) -> np.ndarray:
    """Return each document's group, as the index of the group's first document. A document is given by one example."""
    # A run of release 0.1.0 has its groups in the `document` column already (see migrations.py).
    if len(first_examples) <= 1 or config.began_in_format_1:
        return np.arange(len(first_examples))
    end_of_system_turn = vocabulary.end_of_system_turn if vocabulary else []
    with waiting_for("the search for records that share a document"):
        return group_by_document(cache, first_examples, end_of_system_turn, paired=config.get_task().paired)


def _join_compared(group_of_document: np.ndarray, documents: np.ndarray, compared_groups: np.ndarray) -> np.ndarray:
    """Merge the groups of documents whose examples the task compares. The last two arrays have an item per example."""
    sets = DisjointSets(len(group_of_document))
    _, first_examples, group_indexes = np.unique(compared_groups, return_index=True, return_inverse=True)
    links = np.stack([documents, documents[first_examples[group_indexes]]], 1)
    for first, second in (*enumerate(group_of_document.tolist()), *np.unique(links, axis=0).tolist()):
        sets.join(first, second)
    return sets.roots()


def _choose_groups(group_of_document: np.ndarray, document_hashes: np.ndarray, fraction: float) -> np.ndarray:
    """Return the groups to hold out, which together have about `fraction` of the documents."""
    groups, group_sizes = np.unique(group_of_document, return_counts=True)
    if len(groups) < 2:
        raise UserError(
            f"data.eval_fraction={fraction} needs at least two documents, because records that share a document are "
            "never split between training and evaluation. The records without a split field have "
            f"{format_count(len(groups), 'document')}.",
            "Add more documents, or set data.eval to separate evaluation data.",
        )
    # A group's first document has its lowest hash, so without scrambling, large groups would always come first.
    group_hashes = document_hashes[groups]
    sort_keys = np.where(group_sizes > 1, group_hashes * _SCRAMBLE_MULTIPLIER, group_hashes)
    order = np.argsort(sort_keys, kind="stable")

    document_count = len(document_hashes)
    target_count = min(max(1, round(fraction * document_count)), document_count - 1)
    chosen = order[_take_up_to_target(group_sizes[order], target_count)]
    chosen_count = group_sizes[chosen].sum()
    share = chosen_count / document_count
    if share >= EXCESSIVE_SHARE and chosen_count > EXCESSIVE_FACTOR * target_count:
        raise UserError(
            f"data.eval_fraction={fraction} would hold out {share:.0%} of the data. Records that share most of their "
            "input are assumed to be about one document and stay in the same split, and the data has only "
            f"{len(groups)} such groups.",
            f"If the shared text is a document, set data.eval_fraction={share:.2f}. If it is only an instruction, "
            "split the data yourself and set data.eval.",
        )
    return groups[chosen]


def _take_up_to_target(sizes: np.ndarray, target: int) -> list[int]:
    """Go through the sizes, and take each that brings the total nearer to `target`. Return the indexes taken.

    At least one is taken, and at least one is left.
    """
    taken: list[int] = []
    total = 0
    for index, size in enumerate(sizes.tolist()):
        if total >= target or len(taken) == len(sizes) - 1:
            break
        if total + size / 2 <= target:
            taken.append(index)
            total += size
    return taken or [int(sizes.argmin())]
