"""Describes a run's data in lines of text, for the commands to print.

A parameter called `statistics` is the result of `corpus_statistics`.
"""

import math
import re
from collections.abc import Iterator
from typing import Any

from ulysft.config import Config
from ulysft.data.cache.token_cache import describe_drops
from ulysft.data.chat.examples import LOST_THINKING, SPLIT_CONVERSATIONS
from ulysft.data.corpus import Corpus
from ulysft.data.formats.reading_notes import describe_reading
from ulysft.data.report.statistics import corpus_statistics, reading_counts
from ulysft.log import logger
from ulysft.tasks import Task
from ulysft.units import format_count

# Sharing prefixes is suggested if it would save at least this share of the tokens.
WORTH_SHARING = 0.1
# A prefix that saves fewer tokens than this for each record is likely only the header of a chat template.
LONGEST_HEADER = 64
HISTOGRAM_WIDTH = 40
_LABELLED_LINE = re.compile(r"(?P<label>\w[\w ]{,15}:) +(?P<text>.*)")


def describe_data(corpus: Corpus, *, drops_are_listed: bool = False) -> list[str]:
    """Return the lines that describe the data at the start of a command.

    A command that itself lists each record that was left out passes `drops_are_listed`.
    """
    statistics = corpus_statistics(corpus)
    lines: list[str] = []
    if statistics["train"] and not corpus.eval_only:
        lines += _describe_training_data(corpus, statistics)
    if statistics["split_conversations"]:
        conversations = format_count(statistics["split_conversations"], "conversation")
        lines.append(
            f"Turns: {conversations} had to be split into several examples, because the chat template rewrites "
            "earlier turns"
        )
    if statistics["eval"]:
        examples = _describe_examples(statistics["eval"], corpus.config.get_task())
        lines.append(f"Evaluation: {examples}, in {format_count(statistics['eval']['rows'], 'row')}")
    return lines + describe_dropped_and_trimmed(statistics, drops_are_listed=drops_are_listed)


def describe_reference_pass(config: Config, corpus: Corpus | None) -> list[str]:
    """Return a line on the reference model's pass, if the task has one. No count of steps or memory includes it."""
    task = config.get_task()
    if not task.needs_reference_pass(corpus.incomplete_columns if corpus else None):
        return []
    model = task.reference_name or "the starting model"
    if task.has_teacher:
        return [
            f"Teacher: {model} reads each {task.unit} once before the first step, "
            "and only its output head stays in memory"
        ]
    return [
        f"Reference: {model} scores each {task.unit} once before the first step, "
        "so only one model is in memory at a time"
    ]


def describe_dropped_and_trimmed(statistics: dict[str, Any], *, drops_are_listed: bool = False) -> list[str]:
    """Return a line on the examples that were trimmed and one on those that were left out, if there are any."""
    lines = []
    trimmed = sum(statistics[split]["trimmed"] for split in ("train", "eval") if statistics[split])
    if trimmed:
        lines.append(
            f"Trimmed: the beginning of the context was cut from {format_count(trimmed, 'example')} "
            "(data.overlong=trim_context)"
        )
    if statistics["left_out"]:
        where_listed = "" if drops_are_listed else "; `ulysft prepare` lists each one"
        lines.append(f"Left out: {describe_drops(statistics['left_out'])}{where_listed}")
    return lines


def align_labels(lines: list[str]) -> list[str]:
    """Pad lines of the form "Label: text", so that their texts begin in the same column. Other lines stay as is."""
    matches = [_LABELLED_LINE.fullmatch(line) for line in lines]
    width = max((len(match["label"]) for match in matches if match), default=0)
    return [
        f"{match['label']:{width}} {match['text']}" if match else line
        for line, match in zip(lines, matches, strict=True)
    ]


def draw_histogram(statistics: dict[str, Any], task: Task) -> list[str]:
    """Return a bar chart of the lengths of the training examples, or else of the evaluation examples."""
    buckets = (statistics["train"] or statistics["eval"])["histogram"]
    largest_count = max(bucket["examples"] for bucket in buckets)
    ranges = [f"{bucket['up_to'] // 2 + 1:,} to {bucket['up_to']:,} tokens" for bucket in buckets]
    range_width = max(map(len, ranges))
    count_width = len(f"{largest_count:,}")
    lines = ["Chosen and rejected answers by length, each with its prompt:" if task.paired else "Examples by length:"]
    for bucket, length_range in zip(buckets, ranges, strict=True):
        bar = "#" * math.ceil(bucket["examples"] * HISTOGRAM_WIDTH / largest_count)
        lines.append(f"  {length_range:>{range_width}}  {bucket['examples']:>{count_width},}  {bar}".rstrip())
    return lines


def template_options(corpus: Corpus) -> list[str]:
    """Return the chat template's variables that were turned on for training, and that inference needs too."""
    return sorted(reading_counts(corpus).notes.keys() - {SPLIT_CONVERSATIONS, LOST_THINKING})


def log_reading_warnings(corpus: Corpus) -> None:
    """Log a warning for what may surprise the user in how the records were read, such as unused fields."""
    counts = reading_counts(corpus)
    for warning in describe_reading(counts.unused_fields, counts.notes, corpus.config.data):
        logger.warning(warning)


def _describe_training_data(corpus: Corpus, statistics: dict[str, Any]) -> Iterator[str]:
    task = corpus.config.get_task()
    is_tree = statistics["train"]["shares_as_tree"]
    examples = _describe_examples(statistics["train"], task)
    if corpus.stream:
        files = format_count(len(corpus.stream.files), "file")
        if len(corpus.stream.sources) > 1:
            yield f"Data: streamed from {files}; the sources' first windows of records have {examples}"
        else:
            yield f"Data: streamed from {files}; the first window of records has {examples}"
    else:
        yield f"Data: {examples}"
    if task.sampling:
        yield (
            f"Rows: each prompt counts as one row of a step, and gets {task.sampling.rollouts} rollouts of up to "
            f"{format_count(task.sampling.max_new_tokens, 'token')}, packed {corpus.seq_len:,} tokens at a time"
        )
    else:
        yield f"Rows: {_describe_rows(statistics['train'])}"
        yield f"Tokens: {_describe_tokens(statistics['train'], task, is_tree)}"
        for line in _describe_sharing(statistics, is_tree):
            yield f"Prefix sharing: {line}"
    for source in statistics["weights"] or ():
        about = "about " if source["is_estimate"] else ""
        yield (
            f"Source: {source['source']} has {about}{format_count(source['rows'], 'row')} and weight "
            f"{source['weight']:g}, so it adds {about}{format_count(source['rows_per_epoch'], 'row')} to each epoch "
            f"({source['supervised_share']:.1%} of the supervised tokens)"
        )


def _describe_examples(split: dict[str, Any], task: Task) -> str:
    count, unit = task.describe_data(split["examples"], split["records"])
    if split["shortest"] == split["longest"]:
        return f"{format_count(count, unit)} of {format_count(split['longest'], 'token')}"
    lengths = f"{split['shortest']:,} to {split['longest']:,} tokens (median {split['median']:,})"
    return f"{format_count(count, unit)} of {lengths}"


def _describe_rows(split: dict[str, Any]) -> str:
    return f"{format_count(split['rows'], 'row')} of up to {split['seq_len']:,} tokens, {split['fill']:.1%} full"


def _describe_tokens(split: dict[str, Any], task: Task, is_tree: bool) -> str:
    tokens = split["tokens"]
    text = f"{tokens:,} in total"
    if task.has_score_head:
        return text
    text += f", {split['supervised_tokens']:,} supervised"
    if not is_tree:  # In a tree, one token may be supervised many times, so a share would mean nothing.
        text += f" ({split['supervised_tokens'] / tokens:.1%})"
    return text


def _describe_sharing(statistics: dict[str, Any], is_tree: bool) -> Iterator[str]:
    """Yield what data.share_context saves, and what its other values would save if that is worth having."""
    train = statistics["train"]
    tokens = train["tokens"]
    saved = train["saved_by_sharing"]
    if saved or is_tree:
        method = "the tree of shared prefixes" if is_tree else "computing each shared prefix once"
        yield f"{method} saves {format_count(saved, 'token')} ({(saved + tokens) / tokens:.1f}x fewer to compute)"
    if train["repeated_tokens"]:
        line = (
            f"data.repeated_turns=once leaves out {format_count(train['repeated_tokens'], 'repeated supervised token')}"
        )
        if train["repeated_examples"]:
            line += f", and {format_count(train['repeated_examples'], 'example')} in which every turn is a repeat"
        yield line

    prefix_saving = statistics["could_save_by_sharing"]
    tree_saving = statistics["could_save_by_tree"]
    if prefix_saving >= max(WORTH_SHARING * tokens, LONGEST_HEADER * train["records"]):
        cost = "but records with the same prefix would be trained on in the same step"
        yield f"data.share_context=true would save up to {format_count(prefix_saving, 'token')}, {cost}"
    if tree_saving - prefix_saving >= WORTH_SHARING * (tokens - prefix_saving):
        saving = format_count(tree_saving, "more token" if saved else "token")
        yield f"data.share_context=tree would save up to {saving}"
