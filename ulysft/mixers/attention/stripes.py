"""Divides the queries of a head among the team of ranks that shares it, so that all have the same amount of work.

Work is counted in attended (query, key) pairs. A stripe is a part of a span that goes to one member of the team.
"""

import heapq
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise

import torch

from ulysft.batch import Segment, position_offsets
from ulysft.mixers.all_to_all import SequenceParallelGroup, StripeExchange
from ulysft.mixers.attention.blocks import QuerySpan

# No more spans are cut once the busiest member has at most these multiples of the mean number of pairs and of queries.
_MAX_PAIR_IMBALANCE = 1.01
_MAX_QUERY_IMBALANCE = 1.1


def divide_queries(
    segments: Sequence[Segment], spans: Sequence[QuerySpan], window: int | None, team_size: int
) -> list[list[QuerySpan]]:
    """Return each team member's share of the spans, in ascending order. Their rows still count all queries.

    A kernel is fastest on long blocks. So only the costliest spans are cut into stripes, and twice as many in each
    attempt until the shares are balanced. The other spans are dealt out uncut.
    """
    offsets = position_offsets(segments)
    costs = {span: attended_pairs(span, offsets, window) for span in spans}
    total_cost = sum(costs.values())
    by_cost = sorted(spans, key=lambda span: -costs[span])
    striped_count = 0
    while True:
        shares = _deal_stripes(by_cost[:striped_count], offsets, window, team_size)
        max_pairs = _deal_whole_spans(by_cost[striped_count:], shares, offsets, window, costs)
        query_counts = [sum(len(span.tokens) for span in share) for share in shares]
        pairs_balanced = max_pairs * team_size <= _MAX_PAIR_IMBALANCE * total_cost
        queries_balanced = max(query_counts) * team_size <= _MAX_QUERY_IMBALANCE * sum(query_counts)
        if striped_count >= len(by_cost) or (pairs_balanced and queries_balanced):
            return [sorted(share, key=lambda span: span.first_row) for share in shares]
        striped_count = max(1, 2 * striped_count)


def plan_stripe_exchange(
    shares: Sequence[Sequence[QuerySpan]],
    sp_group: SequenceParallelGroup,
    queries_by_rank: Sequence[int],
    device: torch.device,
) -> tuple[StripeExchange, list[QuerySpan]]:
    """Plan the exchange that brings each team member the queries of its share.

    Before it, each rank holds the next `queries_by_rank[rank]` rows of the queries. This returns the exchange, and
    this rank's spans with the rows that they have after it.
    """
    member = sp_group.rank % len(shares)
    rows_by_rank = [range(start, stop) for start, stop in pairwise([0, *accumulate(queries_by_rank)])]
    rows_by_member = []
    for share in shares:
        rows_by_member.append([span.rows for span in share])
    # The padding at the end is in no span, but every row has to go somewhere.
    spanned_rows = sum(len(span.tokens) for share in shares for span in share)
    rows_by_member[0].append(range(spanned_rows, sum(queries_by_rank)))

    sent_by_member = [_local_rows(rows, rows_by_rank[sp_group.rank]) for rows in rows_by_member]
    received_by_rank = [_local_rows(rows_by_member[member], held_rows) for held_rows in rows_by_rank]
    order_parts = [torch.arange(rows.start, rows.stop, device=device) for sent in sent_by_member for rows in sent]
    stripes = StripeExchange(
        order=torch.cat([torch.arange(0, device=device), *order_parts]),  # `cat` needs at least one tensor.
        sent=[sum(map(len, sent)) for sent in sent_by_member],
        received=[sum(map(len, received)) for received in received_by_rank],
    )

    local_spans = []
    first_row = 0
    for span in shares[member]:
        local_spans.append(span._replace(first_row=first_row))
        first_row += len(span.tokens)
    return stripes, local_spans


def attended_pairs(span: QuerySpan, offsets: Sequence[int], window: int | None) -> int:
    """Count the (query, key) pairs of a span. `offsets` are from `position_offsets`."""

    def pairs_before(token: int) -> int:
        """Count the pairs of all of the example's queries before this token: a triangle, then a constant window."""
        position = token + offsets[span.segment]
        triangle_side = min(position, window or position)
        return triangle_side * (triangle_side + 1) // 2 + (position - triangle_side) * triangle_side

    return pairs_before(span.tokens.stop) - pairs_before(span.tokens.start)


def _deal_stripes(
    spans: Sequence[QuerySpan], offsets: Sequence[int], window: int | None, team_size: int
) -> list[list[QuerySpan]]:
    """Cut each span into stripes, and return those of each member."""
    shares: list[list[QuerySpan]] = [[] for _ in range(team_size)]
    for index, span in enumerate(spans):
        for member, stripe in _zigzag(span, offsets, window, team_size):
            # Each span starts at a different member, so that rounding does not always favor the same one.
            shares[(member + index) % team_size].append(stripe)
    return shares


def _deal_whole_spans(
    spans: Sequence[QuerySpan],
    shares: list[list[QuerySpan]],
    offsets: Sequence[int],
    window: int | None,
    costs: dict[QuerySpan, int],
) -> int:
    """Append each span to the share that has the fewest pairs so far. Return the pairs of the largest share."""
    loads = []
    for member, share in enumerate(shares):
        loads.append((sum(attended_pairs(stripe, offsets, window) for stripe in share), member))
    heapq.heapify(loads)
    for span in spans:
        pairs, member = loads[0]
        shares[member].append(span)
        heapq.heapreplace(loads, (pairs + costs[span], member))
    return max(pairs for pairs, _ in loads)


def _zigzag(
    span: QuerySpan, offsets: Sequence[int], window: int | None, team_size: int
) -> Iterator[tuple[int, QuerySpan]]:
    """Cut a span into stripes that give all members the same work, and yield each with its member.

    A query's cost grows linearly with its position. So the first stripe and the last together cost as much as the
    second and the last but one. Past the window the cost is constant, and one stripe for each member is enough.
    """
    tokens = span.tokens
    growing_count = len(tokens) if window is None else max(0, window - tokens.start - offsets[span.segment])
    in_order = list(range(team_size))
    there_and_back = in_order + in_order[::-1]
    for part, members in ((tokens[:growing_count], there_and_back), (tokens[growing_count:], in_order)):
        for index, member in enumerate(members):
            stripe = part[index * len(part) // len(members) : (index + 1) * len(part) // len(members)]
            if stripe:
                yield member, QuerySpan(span.segment, stripe, span.first_row + stripe.start - tokens.start)


def _local_rows(row_ranges: list[range], held_rows: range) -> list[range]:
    """Return the parts of the ranges that are in one rank's `held_rows`, counted from that rank's first row."""
    local_ranges = []
    for rows in row_ranges:
        start, stop = max(rows.start, held_rows.start), min(rows.stop, held_rows.stop)
        if start < stop:
            local_ranges.append(range(start - held_rows.start, stop - held_rows.start))
    return local_ranges
