"""Which heads each rank attends with, and in which groups they pass through the exchange."""

from itertools import groupby
from typing import NamedTuple


class HeadGroup(NamedTuple):
    """Query heads that one kernel call can take: the same number of them for each of their key/value heads."""

    q: range = range(0)
    kv: range = range(0)
    opens: bool = False  # the first group to use these key/value heads: they are received with it
    closes: bool = False  # the last one: their gradients go back with it


def share_heads(heads: int, kv_heads: int, ranks: int, groups: int) -> list[list[HeadGroup]]:
    """For each turn, each rank's group. No group has more than a `groups`-th of the busiest rank's heads.

    Ranks differ by at most one head. One that needs fewer turns than another ends with empty groups.
    """
    shares = _evenly(range(heads), ranks)
    most = -(-len(shares[0]) // groups)
    by_rank = [_group(share, heads // kv_heads, most) for share in shares]
    turns = max(map(len, by_rank))
    return [[own[turn] if turn < len(own) else HeadGroup() for own in by_rank] for turn in range(turns)]


def _group(share: range, per_kv: int, most: int) -> list[HeadGroup]:
    bundles = [(kv, len(list(members))) for kv, members in groupby(share, lambda head: head // per_kv)]
    runs = []
    at = share.start
    for size, alike in groupby(bundles, lambda bundle: bundle[1]):
        kvs = [kv for kv, _ in alike]
        run = []
        for kv in _evenly(range(kvs[0], kvs[-1] + 1), -(-len(kvs) // max(1, most // size))):
            parts = _evenly(range(at, at + size * len(kv)), -(-size // most))
            run += [HeadGroup(q, kv, q is parts[0], q is parts[-1]) for q in parts]
            at += size * len(kv)
        runs.append(run)
    # Ranks wait for each other at every turn, so all take their largest groups first.
    return [group for run in sorted(runs, key=lambda run: -len(run[0].q)) for group in run]


def _evenly(whole: range, parts: int) -> list[range]:
    size, extra = divmod(len(whole), parts)
    return [whole[n * size + min(n, extra) : (n + 1) * size + min(n + 1, extra)] for n in range(parts)]
