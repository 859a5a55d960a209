"""Write a model's own answers to the evaluation data. model.name= may be a model, an adapter or a checkpoint."""

import argparse
import json
import signal
import sys
from pathlib import Path
from typing import Any

from ulysft.cli import launch, options
from ulysft.errors import UserError
from ulysft.runtime.environment import import_deepspeed, prepare_environment
from ulysft.topology import Launch
from ulysft.units import parse_count

_WIDTH = 100  # characters of each text that is shown


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_settings(parser)
    options.add_json(parser)
    add = parser.add_argument
    add("--output", type=Path, metavar="FILE", help="for the answers (default: a new file in output_dir/generate)")
    add("--max-new-tokens", metavar="N", help="default: twice the longest expected answer, and at least 32")
    add("--limit", metavar="N", help="only the first N answers")
    add("--show", type=int, default=3, metavar="N", help="answers to print (default: %(default)s)")
    add("--chunk", default="1024", metavar="N", help="prompt tokens that are read at once (default: %(default)s)")


def run(args: argparse.Namespace) -> None:
    with launch.one_message():
        if (ranks := Launch.from_environment().world_size) > 1:
            hint = "Start it without a launcher: it spreads the model over the GPUs that it sees."
            raise UserError(f"`ulysft generate` runs in one process, and {ranks} were started.", hint)
    counts: dict[str, Any] = {name: getattr(args, name) for name in ("max_new_tokens", "limit", "chunk")}
    counts = {name: text and parse_count(text, f"--{name.replace('_', '-')}") for name, text in counts.items()}
    config = options.read_settings(args)
    prepare_environment()
    import_deepspeed()  # quietly, before Transformers does
    from ulysft.generation.answers import generate

    before = signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))  # to write what it has
    try:
        figures, results = generate(config, args.output, **counts)
    finally:
        signal.signal(signal.SIGTERM, before)
    if args.json:
        print(json.dumps(figures))
        return
    for result in results[: max(0, args.show)]:
        print(f"--- {result['source']}, part {result['part']}, turn {result['turn']}")
        print(f"prompt:    ...{result['prompt_end'][-_WIDTH:]!r}")
        for key in ("expected", "generated"):
            print(f"{key + ':':11}{result[key][:_WIDTH]!r}{'...' * (len(result[key]) > _WIDTH)}")
    print(f"{figures['examples']:,} answer{'s' * (figures['examples'] > 1)}: {_describe(figures)}")
    for some in figures["by_length"]:
        print(f"  {some['examples']:>7,} up to {some['up_to']:>9,} tokens: {_describe(some)}")
    if figures["cut_off"]:
        print(f"{figures['cut_off']:,} had not ended after {figures['max_new_tokens']:,} tokens; see --max-new-tokens.")
    print(f"The answers are in {figures['results']}.")


def _describe(figures: dict[str, Any]) -> str:
    return f"exact match {figures['exact_match']:.1%}, token F1 {figures['token_f1']:.1%}"
