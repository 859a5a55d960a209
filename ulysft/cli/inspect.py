"""Show the examples of a run as the model will see them, with the supervised tokens highlighted.

Use this command before training, to check that the records are read as you intend. After the examples, it summarizes
the data: the number and the lengths of the examples, how full the rows are, and what was left out. Where examples
share prefixes as a tree, it also draws the trees. It needs no GPU.

    ulysft inspect --config run.yaml --limit 5

With --json, it prints one line of JSON for each example instead, with the example's source, input_ids and unshifted
labels. The line of an evaluation example also has "split": "eval", and that of a rollout has its advantage.
"""

import argparse
import json
import os
import sys
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple, TextIO

from ulysft.cli.common import options, paths
from ulysft.data import report
from ulysft.data.cache.token_cache import TokenCache
from ulysft.data.corpus import Corpus, open_corpus
from ulysft.data.sources.records import EVAL
from ulysft.data.tree_drawing import draw_trees
from ulysft.errors import UserError
from ulysft.log import logger

_DEFAULT_LIMIT = 3


class _CachedExample(NamedTuple):
    """An example of the run, as its place in a token cache."""

    token_cache: TokenCache
    number: int
    is_eval: bool


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_settings(parser)
    options.add_json(parser)
    limit_help = f"show at most N examples and N trees (default: {_DEFAULT_LIMIT}, or all examples with --json)"
    parser.add_argument("--limit", type=int, metavar="N", help=limit_help)
    parser.add_argument(
        "--full", action="store_true", help="show long documents and large trees in full (default: shorten them)"
    )


def run(args: argparse.Namespace) -> None:
    if args.limit is not None and args.limit < 0:
        raise UserError(f"--limit cannot be negative, but it is {args.limit}.", "Pass 0 or more.")
    config = options.read_settings(args)
    paths.check_model(config)
    paths.check_data(config)
    eval_only = bool(config.data.eval) and not config.data.train
    corpus = open_corpus(config, progress=True, eval_only=eval_only)
    if args.json:
        _print_json_lines(corpus, args.limit, args.stdout)
    else:
        _print_text(corpus, _DEFAULT_LIMIT if args.limit is None else args.limit, full=args.full)
    report.log_reading_warnings(corpus)


def _print_json_lines(corpus: Corpus, limit: int | None, stdout: TextIO) -> None:
    """Print each example's tokens and labels as a line of JSON, and warn of what was dropped or trimmed."""
    for token_cache, example, is_eval in islice(_examples(corpus), limit):
        line: dict[str, Any] = {
            "source": token_cache.source(example),
            "input_ids": token_cache.ids(example).tolist(),
            "labels": token_cache.labels_of(example).tolist(),
        }
        line |= _task_values(corpus, token_cache, example)
        if is_eval:
            line["split"] = "eval"
        print(json.dumps(line), file=stdout)
    for warning in report.describe_dropped_and_trimmed(report.corpus_statistics(corpus)):
        logger.warning(warning)


def _print_text(corpus: Corpus, limit: int, *, full: bool) -> None:
    """Print the first examples and trees with their supervised tokens highlighted, and then the data's summary."""
    task = corpus.config.get_task()
    use_color = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    highlight = _on_green if use_color else report.in_brackets
    tokens_at_each_end = None if full else report.EDGE_TOKENS
    is_scored = task.paired or task.has_score_head
    marked_tokens = "The tokens that are scored" if is_scored else "The tokens that the model is trained to predict"
    if task.samples_rollouts:
        marked_tokens = "Each example is a prompt. The stop tokens, which stand where sampling begins,"
    print(f"{marked_tokens} are marked {highlight('like this')}.\n")

    for token_cache, example, is_eval in islice(_examples(corpus), limit):
        part, length, targets = token_cache.table[["part", "length", "targets"]][example].item()
        title = token_cache.source(example) + task.describe_example(part, length, targets)
        for name, value in _task_values(corpus, token_cache, example).items():
            title += f", {name} {_describe_value(value)}"
        if is_eval:
            title += " (evaluation data)"
        print(f"--- {title}")
        print(report.render_example(token_cache, example, corpus.vocabulary, highlight, tokens_at_each_end), end="\n\n")
    for tree_lines in islice(draw_trees(corpus, highlight, full=full), limit):
        print(*tree_lines, sep="\n", end="\n\n")
    summary = report.align_labels(report.describe_data(corpus))
    histogram = report.draw_histogram(report.corpus_statistics(corpus), corpus.config.get_task())
    print(*summary, "", *histogram, sep="\n", flush=True)


def _examples(corpus: Corpus) -> Iterator[_CachedExample]:
    """Yield each example that the run uses, in file order. Those that are dropped are left out."""
    for token_cache, row_plan in corpus.caches():
        for example in row_plan.splits.nonzero()[0]:
            yield _CachedExample(token_cache, int(example), is_eval=bool(row_plan.splits[example] == EVAL))


def _task_values(corpus: Corpus, token_cache: TokenCache, example: int) -> dict[str, str | float | list[float]]:
    task = corpus.config.get_task()
    columns = {column.name: token_cache.column_values(column, example).tolist() for column in task.columns}
    return dict(task.inspected_values(columns))


def _describe_value(value: str | float | list[float]) -> str:
    if isinstance(value, list):
        return f"{min(value):.4g} to {max(value):.4g}"
    return repr(value) if isinstance(value, str) else f"{value:.4g}"


def _on_green(text: str) -> str:
    """Highlight text in a terminal. The color is the background's, so that white space shows too."""
    return f"\x1b[30;42m{text}\x1b[0m"
