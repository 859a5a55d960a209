"""Show a run's examples with the supervised part highlighted, then their trees, lengths, drops and packing."""

import argparse
import json
import os
import sys
from collections.abc import Iterator
from itertools import islice

from ulysft.cli import options
from ulysft.data import report
from ulysft.data.cache.token_cache import TokenCache
from ulysft.data.corpus import Corpus, open_corpus
from ulysft.data.sources.records import EVAL
from ulysft.data.tree_drawing import draw_trees
from ulysft.errors import UserError
from ulysft.log import logger

SHOWN = 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_settings(parser)
    options.add_json(parser)
    parser.add_argument(
        "--limit", type=int, metavar="N", help=f"examples and trees to show (default: {SHOWN}; with --json, all)"
    )
    parser.add_argument("--full", action="store_true", help="show long documents and large trees whole")


def run(args: argparse.Namespace) -> None:
    if args.limit is not None and args.limit < 0:
        raise UserError(f"--limit is {args.limit}.", "Give 0 or more.")
    config = options.read_settings(args)
    corpus = open_corpus(config, progress=True, eval_only=not config.data.train and bool(config.data.eval))
    if args.json:
        for store, example, held_out in islice(_examples(corpus), args.limit):
            ids, labels = store.ids(example).tolist(), store.labels_of(example).tolist()
            line = {"source": store.source(example), "input_ids": ids, "labels": labels}
            print(json.dumps(line | ({"split": "eval"} if held_out else {})))
        for warning in report.dropped_and_trimmed(report.figures(corpus)):
            logger.warning(warning)
        report.warn_of_reading(corpus)
        return

    coloured = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    mark, task = _in_green if coloured else report.in_brackets, config.get_task()
    print(f"What is {'scored' if task.paired else 'learned'} looks {mark('like this')}.\n")
    limit = SHOWN if args.limit is None else args.limit
    for store, example, held_out in islice(_examples(corpus), limit):
        title = task.describe_example(*store.table[["part", "length", "targets"]][example].item())
        print(f"--- {store.source(example)}{title}{', for evaluation' * held_out}")
        print(report.render(store, example, corpus.vocabulary, mark, None if args.full else report.KEPT), end="\n\n")
    for drawing in islice(draw_trees(corpus, mark, whole=args.full), limit):
        print(*drawing, sep="\n", end="\n\n")
    print(*report.summary(corpus), *report.histogram(report.figures(corpus)), sep="\n", flush=True)
    report.warn_of_reading(corpus)


def _examples(corpus: Corpus) -> Iterator[tuple[TokenCache, int, bool]]:
    """Each example that is used, and whether it is held out for evaluation."""
    for store, layout in corpus.stores():
        for example in layout.sides.nonzero()[0]:
            yield store, int(example), bool(layout.sides[example] == EVAL)


def _in_green(text: str) -> str:
    return f"\x1b[30;42m{text}\x1b[0m"  # as a background, so that white space shows too
