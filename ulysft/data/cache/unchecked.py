"""A store of release 0.1.0 has no checksums. Its examples have digests, though, and a sample shows gross damage."""

import numpy as np
import xxhash

from ulysft.data.cache.token_cache import IN_PLACE, TokenCache, content_of

SAMPLE = 64


def seems_whole(store: TokenCache, content: str) -> bool:
    """`content` is the digest of the table, from the store's record."""
    table = store.table
    if xxhash.xxh3_128_hexdigest(content_of(table)) != content:
        return False
    stored = np.flatnonzero(table["tail_at"] != IN_PLACE)
    for example in stored[:: max(1, len(stored) // SAMPLE)].tolist():
        first, stop, digest = table[["first", "stop", "digest"]][example].item()
        plain = xxhash.xxh3_64_intdigest(store.ids(example).astype("<i4").tobytes(), first << 32 | stop)
        labelled = xxhash.xxh3_64_intdigest(store.labels_of(example, first, stop).astype("<i4").tobytes(), plain)
        if digest not in (plain, labelled):
            return False
    return True
