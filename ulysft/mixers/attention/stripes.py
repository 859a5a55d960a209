"""Divides the queries of a head among the ranks that share it, so that each attends to as many (query, key) pairs."""

import heapq
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise

import torch

from ulysft.batch import Segment
from ulysft.mixers.all_to_all import SequenceParallelGroup, Stripes
from ulysft.mixers.attention.blocks import QuerySpan

# The busiest rank's share over the mean, in pairs and in queries, up to which no more spans are cut.
_EVEN_PAIRS, _EVEN_QUERIES = 1.01, 1.1


def divide(
    segments: Sequence[Segment], spans: Sequence[QuerySpan], window: int | None, team: int
) -> list[list[QuerySpan]]:
    """For each of the `team` ranks, its parts of the spans, ascending. Their `at` is still a row among all queries.

    The costliest spans are cut into stripes, and the others dealt out whole: a kernel is fastest on long blocks.
    """
    before = keys_before(segments)
    costs = {span: attended(span, before, window) for span in spans}
    order, striped = sorted(spans, key=lambda span: -costs[span]), 0
    while True:
        shares: list[list[QuerySpan]] = [[] for _ in range(team)]
        for number, span in enumerate(order[:striped]):
            for place, stripe in _zigzag(span, before, window, team):
                shares[(place + number) % team].append(stripe)
        loads = [(sum(attended(one, before, window) for one in own), rank) for rank, own in enumerate(shares)]
        heapq.heapify(loads)
        for span in order[striped:]:
            load, rank = loads[0]
            shares[rank].append(span)
            heapq.heapreplace(loads, (load + costs[span], rank))
        queries = [sum(len(one.tokens) for one in own) for own in shares]
        even = max(loads)[0] * team <= _EVEN_PAIRS * sum(costs.values())
        if striped >= len(order) or (even and max(queries) * team <= _EVEN_QUERIES * sum(queries)):
            return [sorted(own, key=lambda span: span.at) for own in shares]
        striped = max(1, 2 * striped)


def route(
    shares: Sequence[Sequence[QuerySpan]], peers: SequenceParallelGroup, queries: Sequence[int], device: torch.device
) -> tuple[Stripes, list[QuerySpan]]:
    """How this rank exchanges the queries, of which each peer holds `queries`, and its spans as they then lie."""
    member, bounds = peers.rank % len(shares), list(pairwise([0, *accumulate(queries)]))
    rows = [[range(span.at, span.at + len(span.tokens)) for span in own] for own in shares]
    rows[0].append(range(sum(len(run) for own in rows for run in own), sum(queries)))  # padding, which is in no span

    def within(runs: list[range], low: int, high: int) -> list[range]:
        return [part for run in runs if (part := range(max(run.start, low) - low, min(run.stop, high) - low))]

    sent = [within(own, *bounds[peers.rank]) for own in rows]
    parts = [torch.arange(run.start, run.stop, device=device) for own in sent for run in own]
    stripes = Stripes(
        order=torch.cat([torch.arange(0, device=device), *parts]),
        sent=[sum(map(len, own)) for own in sent],
        received=[sum(map(len, within(rows[member], *bound))) for bound in bounds],
    )
    starts = accumulate((len(span.tokens) for span in shares[member]), initial=0)
    return stripes, [span._replace(at=at) for span, at in zip(shares[member], starts, strict=False)]


def keys_before(segments: Sequence[Segment]) -> list[int]:
    """For each segment, what to add to a token's index to get the number of keys that precede it."""
    depths: list[int] = []
    for one in segments:
        depths.append(0 if one.trunk is None else depths[one.trunk] + segments[one.trunk].length)
    return [depth - one.start for depth, one in zip(depths, segments, strict=True)]


def attended(span: QuerySpan, before: Sequence[int], window: int | None) -> int:
    """The (query, key) pairs of a span."""

    def up_to(token: int) -> int:
        count = token + before[span.segment]
        growing = min(count, window or count)
        return growing * (growing + 1) // 2 + (count - growing) * growing

    return up_to(span.tokens.stop) - up_to(span.tokens.start)


def _zigzag(span: QuerySpan, before: Sequence[int], window: int | None, team: int) -> Iterator[tuple[int, QuerySpan]]:
    """A query's cost grows linearly, so the first stripe with the last costs what the second does with the last but
    one. Past the window it is constant, and one stripe for each rank will do.
    """
    tokens = span.tokens
    growing = len(tokens) if window is None else max(0, window - tokens.start - before[span.segment])
    for run, places in ((tokens[:growing], [*range(team), *reversed(range(team))]), (tokens[growing:], range(team))):
        for number, place in enumerate(places):
            if stripe := run[number * len(run) // len(places) : (number + 1) * len(run) // len(places)]:
                yield place, QuerySpan(span.segment, stripe, span.at + stripe.start - tokens.start)
