"""Keeps each group of records that a task compares on one side of the split into training and evaluation data."""

from collections import defaultdict

import numpy as np

from ulysft.data.cache.token_cache import TokenCache
from ulysft.data.sources.records import EVAL
from ulysft.errors import UserError
from ulysft.tasks.base import GROUP, PROMPT


def groups_of(cache: TokenCache) -> np.ndarray | None:
    """Return the hash of each example's group, or None if the task has no groups."""
    if PROMPT.name not in cache.task_columns:
        return None
    return np.asarray(cache.task_columns[GROUP.name]).astype(np.int64)


def require_unambiguous_groups(cache: TokenCache) -> None:
    """Refuse a group whose name two files use for different prompts, as happens if each file numbers its own groups."""
    groups, prompts = _groups_and_prompts(cache).T
    files = cache.table["file"]
    in_file, first_examples = np.unique(np.stack([groups, files], 1), axis=0, return_index=True)
    spans_files = np.isin(groups, in_file[1:, 0][np.diff(in_file[:, 0]) == 0])
    prompts_in_file: dict[tuple[int, int], set[int]] = defaultdict(set)
    for example in np.flatnonzero(spans_files).tolist():
        prompts_in_file[groups[example], files[example]].add(prompts[example])

    first_of_group: dict[int, int] = {}
    for example in sorted(first_examples[spans_files[first_examples]].tolist()):
        group = groups[example]
        earlier = first_of_group.setdefault(group, example)
        if prompts_in_file[group, files[example]].isdisjoint(prompts_in_file[group, files[earlier]]):
            raise UserError(
                f"{cache.source(example)}: The record has the same group as {cache.source(earlier)}, but the two files "
                "have different prompts in that group, so unrelated rollouts would be compared.",
                "Give each group a name that no other group has, in any file. To compare the rollouts that have the "
                "same prompt instead, set 'data.ignore_fields=[group]'. If the rollouts do belong together, put them "
                "in one file.",
            )


def in_evaluated_groups(cache: TokenCache, evaluation: TokenCache | None) -> np.ndarray:
    """Return the mask of the training examples whose group has an example in `evaluation`, or one marked for it."""
    groups = groups_of(cache)
    is_trained = cache.table["split"] != EVAL
    if groups is None:
        return np.zeros_like(is_trained)
    evaluated_groups = groups[~is_trained]
    if evaluation is not None:
        # Separate files may number their groups alike, so a group there is the same only if it has the same prompt.
        pairs = (np.unique(_groups_and_prompts(source), axis=0) for source in (cache, evaluation))
        distinct_pairs, counts = np.unique(np.concatenate(list(pairs)), axis=0, return_counts=True)
        evaluated_groups = np.append(evaluated_groups, distinct_pairs[counts > 1, 0])
    return is_trained & np.isin(groups, evaluated_groups)


def _groups_and_prompts(cache: TokenCache) -> np.ndarray:
    return np.stack([np.asarray(cache.task_columns[column.name]) for column in (GROUP, PROMPT)], 1).astype(np.int64)
