"""How release 0.1.0 told which records are about one document. Its runs resume with the split that this gives."""

import numpy as np

from ulysft.data.packing.sharing import MIN_TRUNK, Group, examples_of

# More records than this under one prefix, and more than this share of all, were taken to have a common preamble.
MANY_QUESTIONS, MANY_QUESTIONS_SHARE = 100, 0.05


def mark_documents(table: np.ndarray, groups: list[Group]) -> None:
    """Records whose prompts are mostly one shared prefix are questions about one document."""
    records = int(np.count_nonzero(table["part"] == 0))
    most = min(records - 1, max(MANY_QUESTIONS, MANY_QUESTIONS_SHARE * records))
    for group in groups:
        if len(group.records) <= most and 2 * group.trunk >= table["trunk"][group.records].mean():
            examples = examples_of(table, group.records)
            table["document"][examples] = table["document"][examples].min()


def groups_without_prompts(table: np.ndarray, links: np.ndarray) -> list[Group]:
    """Records that are supervised from their start have no prompt to tell their document, but may be mostly alike."""
    order = np.argsort(links["place"])
    lengths, bare = table["length"][order], (table["trunk"] < MIN_TRUNK)[order] & (table["part"][order] == 0)
    alike = bare & np.roll(bare, 1) & (2 * links["common"][order] >= np.minimum(lengths, np.roll(lengths, 1)))
    runs = np.flatnonzero(np.diff(alike, prepend=False, append=False)).reshape(-1, 2)
    return [Group(MIN_TRUNK, order[start - 1 : stop].tolist(), 0) for start, stop in runs.tolist()]
