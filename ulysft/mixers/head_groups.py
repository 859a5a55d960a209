"""Which heads each rank attends with, and in which groups they pass through the exchange."""

import math
from itertools import groupby, zip_longest
from typing import NamedTuple


class HeadGroup(NamedTuple):
    """Query heads that one kernel call can take: the same number of them for each of their key/value heads."""

    q: range = range(0)
    kv: range = range(0)
    opens: bool = False  # the first group to use these key/value heads: they are received with it
    closes: bool = False  # the last one: their gradients go back with it
    team: int = 1  # the ranks that have these query heads, each for a part of the queries


def share_heads(heads: int, kv_heads: int, ranks: int, groups: int, split: bool = False) -> list[list[HeadGroup]]:
    """For each turn, each rank's group. No group has more than a `groups`-th of the busiest rank's heads.

    Ranks differ by at most one head, and one that needs fewer turns than another has empty groups. With `split` they
    have as many each, and in the last turns each team of consecutive ranks shares the heads that are left over.
    """
    per_kv, most = heads // kv_heads, -(-heads // (ranks * groups))
    if not split or heads % ranks == 0:
        return _in_turns([_group(share, per_kv, most) for share in _evenly(range(heads), ranks)])
    teams, each = math.gcd(heads, ranks), heads // ranks
    team, whole, shared = ranks // teams, [], []
    for own in _evenly(range(heads), teams):
        # In the middle of the team's heads, they most often have a key/value head that its ranks hold already.
        start, count = team // 2 * each, len(own) - team * each
        for first in (member * each + count * (member >= team // 2) for member in range(team)):
            alone = _group(own[first : first + each], per_kv, most)
            together = _group(own[start : start + count], per_kv, most)
            if alone and alone[-1].kv == together[0].kv:
                alone[-1], together[0] = alone[-1]._replace(closes=False), together[0]._replace(opens=False)
            whole.append(alone)
            shared.append(together)
    return _in_turns(whole) + [[group._replace(team=team) for group in turn] for turn in _in_turns(shared)]


def _in_turns(by_rank: list[list[HeadGroup]]) -> list[list[HeadGroup]]:
    return [list(turn) for turn in zip_longest(*by_rank, fillvalue=HeadGroup())]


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
