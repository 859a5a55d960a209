"""Show a run's examples with the supervised part highlighted, then their lengths, the drops and the packing."""

from __future__ import annotations

import argparse
import json
import os
import sys
from collections.abc import Iterator
from itertools import islice
from typing import TYPE_CHECKING

from ulysft.cli import options
from ulysft.errors import UserError

if TYPE_CHECKING:
    from ulysft.data.corpus import Corpus
    from ulysft.data.store.table import Store

SHOWN = 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_settings(parser)
    options.add_json(parser)
    parser.add_argument("--limit", type=int, metavar="N", help=f"examples to show (default: {SHOWN}; with --json, all)")
    parser.add_argument("--full", action="store_true", help="show long documents whole")


def run(args: argparse.Namespace) -> None:
    from ulysft.data import report
    from ulysft.data.corpus import open_corpus

    if args.limit is not None and args.limit < 0:
        raise UserError(f"--limit is {args.limit}. Give 0 or more.")
    config = options.read_settings(args)
    corpus = open_corpus(config, progress=True, eval_only=not config.data.train and bool(config.data.eval))
    if args.json:
        for store, example, held_out in islice(_examples(corpus), args.limit):
            ids, labels = store.ids(example).tolist(), store.labels_of(example).tolist()
            line = {"source": store.source(example), "input_ids": ids, "labels": labels}
            print(json.dumps(line | ({"split": "eval"} if held_out else {})))
        for warning in report.losses(report.figures(corpus)):
            print(warning, file=sys.stderr)
        return

    coloured = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    mark = _in_green if coloured else report.in_brackets
    print(f"What is {'scored' if config.task == 'reward' else 'learned'} looks {mark('like this')}.\n")
    for store, example, held_out in islice(_examples(corpus), SHOWN if args.limit is None else args.limit):
        print(f"--- {_title(store, example, config.task)}{', for evaluation' * held_out}")
        print(report.render(store, example, corpus.vocabulary, mark, None if args.full else report.KEPT), end="\n\n")
    print(*corpus.summary(), *report.histogram(report.figures(corpus)), sep="\n")


def _examples(corpus: Corpus) -> Iterator[tuple[Store, int, bool]]:
    """Each example that is used, and whether it is held out for evaluation."""
    from ulysft.data.sources.records import EVAL

    for store, layout in corpus.stores():
        for example in layout.sides.nonzero()[0]:
            yield store, int(example), bool(layout.sides[example] == EVAL)


def _title(store: Store, example: int, task: str) -> str:
    row = store.table[example]
    if task == "reward":
        return f"{store.source(example)}, {'rejected' if row['part'] else 'chosen'}: {row['length']:,} tokens"
    part = f", question {row['part'] + 1}" if row["head"] and row["part"] else ""
    return f"{store.source(example)}{part}: {row['length']:,} tokens, {row['targets']:,} supervised"


def _in_green(text: str) -> str:
    return f"\x1b[30;42m{text}\x1b[0m"  # as a background, so that white space shows too
