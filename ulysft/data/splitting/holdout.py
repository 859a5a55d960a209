"""`data.eval_fraction`: chooses the examples that are evaluated, so that no document is on both sides of the split.

Records are about one document if they name the same one, as `context` does, or if `documents_in_common.py` finds that
they share it. Hashes decide which documents are held out, so the seed and the order of the files do not.
"""

import numpy as np

from ulysft.config import Config
from ulysft.data.cache.token_cache import TokenCache
from ulysft.data.splitting.documents_in_common import group_by_document
from ulysft.data.tokenization.vocabulary import Vocabulary
from ulysft.errors import UserError
from ulysft.log import waiting_for

# A split is refused if it holds out both this share of the data and this many times as much as was asked for.
EXCESSIVE_SHARE, EXCESSIVE_FACTOR = 0.4, 3
_SCRAMBLE = np.uint64(0x9E3779B97F4A7C15)


def held_out(store: TokenCache, candidates: np.ndarray, config: Config, vocabulary: Vocabulary | None) -> np.ndarray:
    """Return the indexes of the examples to evaluate, among those that the mask `candidates` allows."""
    fraction, examples = config.data.eval_fraction, np.flatnonzero(candidates)
    hashes, firsts, inverse = np.unique(store.table["document"][examples], return_index=True, return_inverse=True)
    groups = np.arange(len(hashes))
    if len(hashes) > 1 and not config.began_in_format_1:
        end_of_system = vocabulary.end_of_system_turn if vocabulary else []
        with waiting_for("the search for records that share a document"):
            groups = group_by_document(store, examples[firsts], end_of_system, paired=config.get_task().paired)
    roots, sizes = np.unique(groups, return_counts=True)
    if len(roots) < 2:
        raise UserError(
            f"data.eval_fraction={fraction} needs two documents or more with no split field, and there are "
            f"{len(roots)}: records that share a document stay on one side.",
            "Give data.eval instead, or more documents.",
        )
    # A group's root has its lowest hash, so without scrambling that, large groups would always come first.
    order = np.argsort(np.where(sizes > 1, hashes[roots] * _SCRAMBLE, hashes[roots]), kind="stable")
    wanted = min(max(1, round(fraction * len(hashes))), len(hashes) - 1)
    chosen = order[_choose_groups(sizes[order], wanted)]
    share = sizes[chosen].sum() / len(hashes)
    if share >= EXCESSIVE_SHARE and sizes[chosen].sum() > EXCESSIVE_FACTOR * wanted:
        raise UserError(
            f"data.eval_fraction={fraction} would hold out {share:.0%} of the data. The records form {len(roots)} "
            "groups that each share most of their input, and a group stays on one side in case that is a document.",
            f"If it is, set data.eval_fraction={share:.2f}. If it is an instruction, split the data with data.eval.",
        )
    return examples[np.isin(groups, roots[chosen])[inverse]]


def _choose_groups(sizes: np.ndarray, wanted: int) -> list[int]:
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
