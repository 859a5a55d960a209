"""Prepares one source: tokenizes it into the token cache, and plans its rows.

The row plan is cached under a separate key, so that changing a setting such as data.seq_len tokenizes nothing again.
"""

import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import astuple, dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash

from ulysft import migrations
from ulysft.config import Config
from ulysft.data.cache import files
from ulysft.data.cache.checked_array import map_array
from ulysft.data.cache.columns import label_name
from ulysft.data.cache.encoder import Encoder
from ulysft.data.cache.folders import cache_key, ensure_built
from ulysft.data.cache.token_cache import (
    ALSO_EVALUATED_MESSAGE,
    ALSO_EVALUATED_REASON,
    GROUP_ALSO_EVALUATED_MESSAGE,
    TOO_LONG_REASON,
    UNIFORM_GROUP_MESSAGE,
    UNIFORM_GROUP_REASON,
    Drop,
    TokenCache,
)
from ulysft.data.cache.tree import write_tree
from ulysft.data.cache.usage import hold
from ulysft.data.packing import sharing
from ulysft.data.packing.rows import PIECE, Rows
from ulysft.data.row_plan import UNUSED, RowPlan, copies_of_evaluation, has_sets, plan_rows
from ulysft.data.splitting.groups import groups_of, require_unambiguous_groups
from ulysft.pretrained.model_config import Pretrained
from ulysft.tasks import Task
from ulysft.tasks.base import LABEL, LABEL_NUMBER, PROMPT

# The settings of `data` that decide the rows of given examples.
ROW_SETTINGS = ("seq_len", "packing", "shuffle", "overlong", "stride", "eval_fraction")
# Raise this when the same file gives other examples. The token cache is then built again, beside the old one.
PARSER_VERSION = 5
# Raise this when the same examples give other rows, or when the files of a row plan change.
ROW_PLAN_VERSION = 4


class Label(NamedTuple):
    name: str
    source: str  # The file and line of the first record that has it.


@dataclass(frozen=True)
class PreparedSource:
    """A source's token cache, with the plan of its rows."""

    cache: TokenCache
    row_plan: RowPlan
    meta: dict[str, Any]
    folder: Path
    is_also_evaluated: np.ndarray  # Whether each example is left out because the evaluation data has it too.
    teaches_nothing: np.ndarray  # Whether it is left out because the task finds no differences in its group.

    def labels(self, split: int, *, only_non_numeric: bool) -> Iterator[Label]:
        """Yield each label that the examples of a split have, in the order in which they first occur."""
        cache = self.cache
        assert cache.records is not None
        is_wanted = self.row_plan.splits == split
        if only_non_numeric:
            is_wanted &= np.isnan(cache.task_columns[LABEL_NUMBER.name][:])
        examples = np.flatnonzero(is_wanted)
        _, firsts = np.unique(cache.task_columns[LABEL.name][:][examples], return_index=True)
        for example in np.sort(examples[firsts]).tolist():
            field = cache.files[cache.table["file"][example]].columns.renamed[LABEL.name]
            yield Label(label_name(cache.records.fields_of(example)[field], field), cache.source(example))

    def drops(self) -> Iterator[Drop]:
        """Yield every record and example that is left out."""
        with (self.folder / files.DROPS_FILE).open() as lines:
            yield from (Drop(*json.loads(line)) for line in lines)
        yield from self.cache.too_long_drops(self._is_too_long)
        message = ALSO_EVALUATED_MESSAGE if groups_of(self.cache) is None else GROUP_ALSO_EVALUATED_MESSAGE
        yield from self.cache.drops(self.is_also_evaluated, ALSO_EVALUATED_REASON, message)
        yield from self.cache.drops(self.teaches_nothing, UNIFORM_GROUP_REASON, UNIFORM_GROUP_MESSAGE)

    def drop_counts(self) -> Counter[str]:
        """Count the drops by their reason."""
        dropped_by_plan = {
            TOO_LONG_REASON: int(self._is_too_long.sum()),
            ALSO_EVALUATED_REASON: int(self.is_also_evaluated.sum()),
            UNIFORM_GROUP_REASON: int(self.teaches_nothing.sum()),
        }
        return Counter(self.meta["drops"]) + Counter(dropped_by_plan)

    @property
    def _is_too_long(self) -> np.ndarray:
        return (self.row_plan.splits == UNUSED) & ~self.is_also_evaluated & ~self.teaches_nothing


def prepare(
    encoder: Encoder,
    config: Config,
    pretrained: Pretrained,
    default_split: int,
    *,
    progress: bool,
    avoids_leaks: bool = False,
    evaluation: TokenCache | None = None,
) -> PreparedSource:
    """Open the token cache and the row plan of the encoder's files, and build whichever is missing.

    `default_split` takes the records that do not name their split. With `avoids_leaks`, copies of evaluation examples
    are left out: of this source's own, and of those in `evaluation`.
    """
    folder = config.data.cache_root() / _token_cache_key(encoder, config, pretrained)
    meta = ensure_built(folder, partial(_build_token_cache, encoder=encoder, progress=progress))
    for file_index, warning in meta.get("warnings", ()):  # They are as true of a cache that an earlier command built.
        encoder.files[file_index].warn(warning)
    cache = files.open_cache(folder, encoder)
    hold(folder, cache)

    is_also_evaluated = np.zeros(len(cache.table), bool)
    if avoids_leaks:
        is_also_evaluated = copies_of_evaluation(cache, evaluation, config)
    teaches_nothing = np.zeros(len(cache.table), bool)
    if PROMPT in encoder.task.columns:
        teaches_nothing = map_array(folder / files.TEACHES_NOTHING_FILE, bool) & ~is_also_evaluated
    excluded = is_also_evaluated | teaches_nothing

    def build_row_plan(new_folder: Path) -> dict[str, Any]:
        row_plan = plan_rows(cache, config, pretrained, default_split, excluded=excluded, vocabulary=encoder.vocabulary)
        return _write_row_plan(new_folder, row_plan)

    plan_folder = folder / f"rows-{_row_plan_key(encoder, config, pretrained, default_split, excluded)}"
    plan_meta = ensure_built(plan_folder, build_row_plan)
    row_plan = _open_row_plan(plan_folder, plan_meta)
    return PreparedSource(cache, row_plan, meta, folder, is_also_evaluated, teaches_nothing)


def possible_savings(cache: TokenCache, groups: list[sharing.PrefixGroup], encoder: Encoder) -> dict[str, int]:
    """Count the tokens that other values of data.share_context would save, for advice to the user.

    `true` is compared with sharing within each record, and `tree` with computing each example alone.
    """
    tree_would_help = not encoder.makes_tree and not encoder.task.cuts_documents
    return {
        "could_save": 0 if encoder.data.shares_between_records else sum(group.saving for group in groups),
        "tree_saving": sharing.tree_saving(cache) if tree_would_help else 0,
    }


def _build_token_cache(folder: Path, encoder: Encoder, progress: bool) -> dict[str, Any]:
    """Fill an empty folder with the token cache of the encoder's files, and return the cache's metadata."""
    meta = files.tokenize_files(folder, encoder, progress)
    if PROMPT in encoder.task.columns:
        _compute_advantages(folder, encoder)
    meta |= _find_shared_prefixes(folder, encoder)
    files.finish_cache(folder, encoder)
    return meta


def _compute_advantages(folder: Path, encoder: Encoder) -> None:
    """Have the task complete its columns, now that all records of each group are known."""
    cache = files.open_unfinished_cache(folder, encoder)
    require_unambiguous_groups(cache)
    columns = {name: np.asarray(values) for name, values in cache.task_columns.items()}
    encoder.task.compute_advantages(columns, cache.table).tofile(folder / files.TEACHES_NOTHING_FILE)


def _find_shared_prefixes(folder: Path, encoder: Encoder) -> dict[str, int]:
    """Find the prefixes that records share, and store each once if data.share_context asks for that.

    It changes the table in place, writes replacements for the arrays, and returns `possible_savings`.
    """
    cache = files.open_unfinished_cache(folder, encoder)
    shares_context = encoder.data.shares_between_records
    groups = sharing.find_groups(cache, every_record=shares_context)
    if encoder.began_in_format_1:
        migrations.mark_documents(cache.table, [(group.prefix_length, group.records) for group in groups])
    savings = possible_savings(cache, groups, encoder)

    if encoder.makes_tree:
        with (
            files.open_replacement(folder, files.TOKENS_FILE) as tokens_file,
            files.open_replacement(folder, files.LABELS_FILE) as labels_file,
        ):
            tree = write_tree(cache, tokens_file, labels_file)
        if encoder.began_in_format_1:
            migrations.mark_documents_without_prompts(cache.table, tree.links)
        tree.links.tofile(folder / files.LINKS_FILE)
        tree.turns.tofile(folder / files.TURNS_FILE)
    elif shares_context and groups:
        sharing.join_groups(cache.table, groups)
        with files.open_replacement(folder, files.TOKENS_FILE) as tokens_file:
            sharing.write_prefixes_once(cache, tokens_file)
    return savings


def _token_cache_key(encoder: Encoder, config: Config, pretrained: Pretrained) -> str:
    """Hash everything that decides which examples the encoder's files give."""
    data, task = config.data, encoder.task
    sharing_between_records = data.share_context if data.shares_between_records else False
    settings: list[Any] = [config.task, encoder.only_split, data.bad_records, data.min_length, sharing_between_records]
    if any(file.has_fields for file in encoder.files):
        settings += [PARSER_VERSION, data.turns, encoder.group_by, encoder.vocabulary.trailing_ids]
    if config.began_in_format_1:
        settings.append("format 1")
    # A task's name does not decide these: a user's class can change, and `ulysft score` reads the records its own way.
    settings.append([task.record_formats, task.paired, task.cuts_documents, task.has_score_head, task.adds_eos])
    settings.append([task.keeps_records, task.learns_from_bad_answers, task.ignored_fields])
    settings += [astuple(column) for column in task.columns]
    settings += task.cache_key_settings()
    if encoder.trims_context or encoder.cuts_files:
        settings += [data.seq_len, encoder.trims_context, *_length_limits(pretrained, task)]
    sources = [[file.identity(), file.options.identity()] for file in encoder.files]
    return cache_key(sources, encoder.vocabulary.identity(), settings)


def _row_plan_key(
    encoder: Encoder, config: Config, pretrained: Pretrained, default_split: int, excluded: np.ndarray
) -> str:
    """Hash everything that decides the rows of a token cache's examples."""
    data = config.data
    return cache_key(
        ROW_PLAN_VERSION,
        default_split,
        _length_limits(pretrained, encoder.task),
        [getattr(data, name) for name in ROW_SETTINGS],
        data.share_context,
        data.repeated_turns,
        [file.entry for file in encoder.files] if data.source_weights else None,
        *([data.sources("eval")[file.entry].name for file in encoder.files] if has_sets(data, default_split) else ()),
        xxhash.xxh3_64_hexdigest(excluded.tobytes()),
    )


def _length_limits(pretrained: Pretrained, task: Task) -> list[int]:
    limits = [pretrained.max_positions]
    if pretrained.rope_switch:
        limits.append(pretrained.rope_switch)
    if task.sampling:
        limits += [task.sampling.rollouts, task.sampling.max_new_tokens]
    return limits


def _write_row_plan(folder: Path, row_plan: RowPlan) -> dict[str, Any]:
    """Write a row plan's arrays, and return its metadata."""
    row_plan.splits.tofile(folder / "sides.bin")
    for name, rows in (("train", row_plan.train), ("eval", row_plan.eval)):
        rows.pieces.tofile(folder / f"{name}-pieces.bin")
        rows.starts.astype("<i8").tofile(folder / f"{name}-rows.bin")
        if rows.owners is not None:
            rows.owners.astype("<i8").tofile(folder / f"{name}-owners.bin")
    return {"seq_len": row_plan.seq_len}


def _open_row_plan(folder: Path, meta: dict[str, Any]) -> RowPlan:
    def open_rows(name: str) -> Rows:
        owners_path = folder / f"{name}-owners.bin"
        return Rows(
            pieces=map_array(folder / f"{name}-pieces.bin", PIECE),
            starts=map_array(folder / f"{name}-rows.bin", "<i8"),
            owners=map_array(owners_path, "<i8") if owners_path.name in meta["sizes"] else None,
        )

    return RowPlan(meta["seq_len"], map_array(folder / "sides.bin", "u1"), open_rows("train"), open_rows("eval"))
