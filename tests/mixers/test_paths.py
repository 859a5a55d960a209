"""The tables of paths and groups, against lists of each token's path on random forests."""

import random

import pytest
import torch

from ulysft.batch import Segment
from ulysft.mixers.attention.blocks import tokens_from_root
from ulysft.mixers.paths import NO_TOKEN, Groups, Paths

CPU = torch.device("cpu")


def random_forest(rng):
    """Return segments in depth-first order, and the path of each of their tokens."""
    segments, open_segments, paths = [], [], []
    for index in range(rng.randint(1, 12)):
        del open_segments[rng.randint(0, len(open_segments)) :]
        parent = open_segments[-1] if open_segments else None
        segment = Segment(len(paths), rng.randint(1, 9), parent)
        prefix = tokens_from_root(segments, parent)
        paths += [[*prefix, *range(segment.start, token + 1)] for token in range(segment.start, segment.stop)]
        segments.append(segment)
        open_segments.append(index)
    return segments, paths


@pytest.mark.parametrize("seed", range(20))
def test_the_tables_describe_each_path(seed):
    rng = random.Random(seed)
    segments, paths = random_forest(rng)
    paths += [[len(paths)], [len(paths) + 1]]  # Two tokens of padding.
    tables, count = Paths(segments, len(paths), CPU), rng.randint(1, 20)
    tokens = torch.arange(len(paths), dtype=torch.int32)
    assert tables.positions[tokens].tolist() == [len(path) - 1 for path in paths]
    assert tables.last_tokens(tokens, count).tolist() == [(path[::-1] + [NO_TOKEN] * count)[:count] for path in paths]
    assert tables.last_tokens(torch.tensor([NO_TOKEN]), count).tolist() == [[NO_TOKEN] * count]
    for token, path in enumerate(paths):
        assert [other for other in range(token + 1) if token < tables.subtree_stops[other]] == path


@pytest.mark.parametrize("seed", range(20))
def test_every_group_on_a_path_is_a_candidate(seed):
    rng = random.Random(seed)
    segments, paths = random_forest(rng)
    size = rng.randint(1, 5)
    groups = Groups(segments, size, CPU)
    ends = groups.ends.tolist()
    assert ends == [token for token, path in enumerate(paths) if len(path) % size == 0]
    for token, path in enumerate(paths):
        candidates = [ends[index] for index in groups.candidates(token, token)]
        assert set(path[size - 1 :: size]) <= set(candidates)
        assert all(path[0] <= end <= token for end in candidates)
