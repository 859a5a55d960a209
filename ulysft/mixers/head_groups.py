"""Deals a layer's heads out to the ranks, and divides each rank's heads into groups.

The all-to-all works in rounds. In each round every rank gets one group of heads, so only that group has to be in memory
for all tokens.
"""

import math
from itertools import groupby, zip_longest
from typing import NamedTuple


class HeadGroup(NamedTuple):
    """The heads that one rank takes in one round. The default is an empty group, for a rank that has none left.

    One kernel call can take them all, because each of the key/value heads has the same number of the query heads.
    """

    q: range = range(0)
    kv: range = range(0)
    opens_kv: bool = False  # This is the first group to use these key/value heads, so they are received with it.
    closes_kv: bool = False  # This is the last group to use them, so their gradients are sent back with it.
    team_size: int = 1  # The number of ranks that have these query heads, each for a part of the queries.


def assign_head_groups(
    heads: int, kv_heads: int, ranks: int, groups: int, split: bool = False
) -> list[list[HeadGroup]]:
    """Return each rank's head group for each round, indexed as [round][rank].

    No group has more than 1 / `groups` of the busiest rank's heads, rounded up. A rank that needs fewer rounds than
    another gets empty groups.

    Without `split`, the ranks' numbers of heads differ by at most one. With it, all ranks get the same number of whole
    heads, and in the last rounds each team of consecutive ranks shares the heads that are left over.
    """
    queries_per_kv = heads // kv_heads
    max_group_size = math.ceil(heads / (ranks * groups))
    if split and heads % ranks:
        return _rounds_with_teams(heads, ranks, queries_per_kv, max_group_size)
    heads_by_rank = _split_evenly(range(heads), ranks)
    return _by_round([_make_groups(rank_heads, queries_per_kv, max_group_size) for rank_heads in heads_by_rank])


def assign_all_heads_to_all_ranks(heads: int, ranks: int) -> list[list[HeadGroup]]:
    """Return the one round of a mixer that divides its queries among the ranks, and not its heads."""
    return [[HeadGroup(range(heads), range(heads), opens_kv=True, closes_kv=True, team_size=ranks)] * ranks]


def _rounds_with_teams(heads: int, ranks: int, queries_per_kv: int, max_group_size: int) -> list[list[HeadGroup]]:
    """Return the rounds in which each rank has heads to itself, followed by those in which teams share heads."""
    team_count = math.gcd(heads, ranks)
    team_size = ranks // team_count
    private_count = heads // ranks
    private_by_rank, shared_by_rank = [], []
    for team_heads in _split_evenly(range(heads), team_count):
        # The shared heads are taken from the middle of the team's heads, because there they most often have a
        # key/value head that the members hold already.
        shared_start = team_size // 2 * private_count
        shared_stop = shared_start + len(team_heads) - team_size * private_count
        for member in range(team_size):
            start = member * private_count
            if member >= team_size // 2:
                start += shared_stop - shared_start
            private = _make_groups(team_heads[start : start + private_count], queries_per_kv, max_group_size)
            shared = _make_groups(team_heads[shared_start:shared_stop], queries_per_kv, max_group_size)
            if private and private[-1].kv == shared[0].kv:
                # The rank keeps these key/value heads, and does not receive them a second time.
                private[-1] = private[-1]._replace(closes_kv=False)
                shared[0] = shared[0]._replace(opens_kv=False)
            private_by_rank.append(private)
            shared_by_rank.append(shared)

    rounds = _by_round(private_by_rank)
    for round_groups in _by_round(shared_by_rank):
        rounds.append([group._replace(team_size=team_size) for group in round_groups])
    return rounds


def _by_round(groups_by_rank: list[list[HeadGroup]]) -> list[list[HeadGroup]]:
    """Transpose [rank][round] to [round][rank], with empty groups for the ranks that finish early."""
    return [list(round_groups) for round_groups in zip_longest(*groups_by_rank, fillvalue=HeadGroup())]


def _make_groups(query_heads: range, queries_per_kv: int, max_group_size: int) -> list[HeadGroup]:
    """Divide one rank's query heads into groups, in the order of the rounds.

    The rank may have only some of the query heads of its first and last key/value head. Those cannot share a group with
    the others, so the heads are first divided into stretches whose key/value heads have equally many query heads.
    """
    query_counts = {kv: len(list(heads)) for kv, heads in groupby(query_heads, lambda head: head // queries_per_kv)}
    stretches = []
    start = query_heads.start
    for query_count, kv_heads in groupby(query_counts, lambda kv: query_counts[kv]):
        stop = start + query_count * len(list(kv_heads))
        stretch_kv = range(start // queries_per_kv, (stop - 1) // queries_per_kv + 1)
        stretches.append(_groups_of_stretch(range(start, stop), stretch_kv, max_group_size))
        start = stop
    # Ranks wait for each other in every round, so they all take their largest groups first.
    stretches.sort(key=lambda stretch: -len(stretch[0].q))
    return [group for stretch in stretches for group in stretch]


def _groups_of_stretch(query_heads: range, kv_heads: range, max_group_size: int) -> list[HeadGroup]:
    """Divide heads into groups, where every key/value head has the same number of the query heads.

    A group takes several key/value heads if their query heads fit. If not even those of one fit, they are spread over
    consecutive groups, of which the first opens the key/value head and the last closes it.
    """
    queries_per_kv = len(query_heads) // len(kv_heads)
    kv_per_group = max(1, max_group_size // queries_per_kv)
    groups_per_kv = math.ceil(queries_per_kv / max_group_size)
    groups = []
    start = query_heads.start
    for kv in _split_evenly(kv_heads, math.ceil(len(kv_heads) / kv_per_group)):
        stop = start + queries_per_kv * len(kv)
        for index, q in enumerate(_split_evenly(range(start, stop), groups_per_kv)):
            groups.append(HeadGroup(q, kv, opens_kv=index == 0, closes_kv=index == groups_per_kv - 1))
        start = stop
    return groups


def _split_evenly(heads: range, parts: int) -> list[range]:
    """Split a range into consecutive parts whose lengths differ by at most one. The longer ones come first."""
    size, remainder = divmod(len(heads), parts)
    starts = [part * size + min(part, remainder) for part in range(parts + 1)]
    return [heads[starts[part] : starts[part + 1]] for part in range(parts)]
