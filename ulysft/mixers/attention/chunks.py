"""Attention within chunks, as in Llama 4: a token sees only the earlier tokens of its own chunk of the example."""

from collections.abc import Sequence
from itertools import pairwise

from ulysft.batch import Segment, position_offsets


def cut_into_chunks(segments: Sequence[Segment], chunk: int | None) -> Sequence[Segment]:
    """Return segments on which plain causal attention equals attention within chunks on the given ones.

    A chunk begins at every position of an example that is a multiple of `chunk`. Segments are cut there, and a part
    that begins a chunk has no shared prefix. In a tree, such a part may lie between two branches of an earlier chunk.
    """
    if chunk is None:
        return segments
    parts: list[Segment] = []
    last_parts: list[int] = []  # For each segment, the index of its last part.
    for segment, offset in zip(segments, position_offsets(segments), strict=True):
        tokens_before_in_chunk = (segment.start + offset) % chunk
        cuts = range(segment.start + chunk - tokens_before_in_chunk, segment.stop, chunk)
        prefix = last_parts[segment.trunk] if segment.trunk is not None and tokens_before_in_chunk else None
        for start, stop in pairwise([segment.start, *cuts, segment.stop]):
            parts.append(Segment(start, stop - start, prefix))
            prefix = None
        last_parts.append(len(parts) - 1)
    return parts
