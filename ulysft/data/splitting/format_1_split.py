"""How release 0.1.0 told which records are about one document.

A run that `began_in_format_1` resumes with the evaluation split that these rules give.
"""

import numpy as np

from ulysft.data.packing.sharing import MIN_TRUNK, Group, examples_of

# A prefix was taken for a common preamble if more than this many records, and more than this share of all, had it.
MANY_QUESTIONS = 100
MANY_QUESTIONS_SHARE = 0.05


def mark_documents(table: np.ndarray, groups: list[Group]) -> None:
    """Give one `document` in the table to each group of records whose prompts are mostly their shared prefix."""
    record_count = int(np.count_nonzero(table["part"] == 0))
    max_questions = min(record_count - 1, max(MANY_QUESTIONS, MANY_QUESTIONS_SHARE * record_count))
    for group in groups:
        if len(group.records) > max_questions:
            continue
        mean_prompt_length = table["record_prefix"][group.records].mean()
        if 2 * group.trunk >= mean_prompt_length:
            examples = examples_of(table, group.records)
            table["document"][examples] = table["document"][examples].min()


def groups_without_prompts(table: np.ndarray, links: np.ndarray) -> list[Group]:
    """Group the records of a tree that have no prompt to tell their document, but are mostly one shared prefix.

    Such records are supervised from their start. Each is compared with the one before it in the order by tokens.
    """
    order = np.argsort(links["place"])
    lengths = table["length"][order]
    has_no_prompt = (table["record_prefix"][order] < MIN_TRUNK) & (table["part"][order] == 0)
    is_mostly_shared = 2 * links["common"][order] >= np.minimum(lengths, np.roll(lengths, 1))
    joins_previous = has_no_prompt & np.roll(has_no_prompt, 1) & is_mostly_shared
    joined_ranges = np.flatnonzero(np.diff(joins_previous, prepend=False, append=False)).reshape(-1, 2)
    return [Group(MIN_TRUNK, order[start - 1 : stop].tolist(), 0) for start, stop in joined_ranges.tolist()]
