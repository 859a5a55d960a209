"""Sorts examples by their tokens. With what each has in common with the one before it, that is their prefix tree."""

from itertools import groupby

import numpy as np

from ulysft.data.cache.token_cache import TokenCache
from ulysft.data.tokenization.labels import common_prefix

# Tokens are read a block at a time, and only for as long as examples agree. Blocks grow until so many are in memory.
FIRST_BLOCK, GROWTH, IN_MEMORY = 32, 8, 2**24


def sort_by_tokens(store: TokenCache, examples: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The examples in order, and how many leading tokens each has in common with the one before it.

    `lengths` says for each example of the store how many of its tokens count. A prefix comes before what continues it.
    """
    order, common = examples.copy(), np.zeros(len(examples), np.int64)
    pending = [(0, len(order), 0, FIRST_BLOCK)] if len(order) > 1 else []
    while pending:
        low, high, known, size = pending.pop()
        members = order[low:high]
        ends, heads_at = lengths[members], store.table["borrowed_start"][members]
        if (heads_at == heads_at[0]).all():  # a document is not read again for each of its questions
            known = max(known, int(min(store.table["borrowed"][members].min(), ends.min())))
        blocks = [
            store.ids(example, known, min(known + size, end)).astype(np.int32, copy=False).tobytes()
            for example, end in zip(members.tolist(), ends.tolist(), strict=True)
        ]
        ranked = sorted(range(len(blocks)), key=blocks.__getitem__)
        order[low:high], before = members[ranked], None
        for block, alike in groupby(ranked, blocks.__getitem__):
            tokens, count = np.frombuffer(block, np.int32), sum(1 for _ in alike)
            if before is not None:
                common[low] = known + common_prefix(before, tokens)
            if count > 1 and len(tokens) == size:
                more = max(FIRST_BLOCK, min(GROWTH * size, IN_MEMORY // count))
                pending.append((low, low + count, known + size, more))
            elif count > 1:
                common[low + 1 : low + count] = known + len(tokens)
            low, before = low + count, tokens
    return order, common
