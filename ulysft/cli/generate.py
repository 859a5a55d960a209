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

_SHOWN_CHARACTERS = 100  # Of each prompt and answer.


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
    with launch.report_failure_once():
        world_size = Launch.from_environment().world_size
        if world_size > 1:
            hint = "Start it without a launcher: it spreads the model over the GPUs that it sees."
            raise UserError(f"`ulysft generate` runs in one process, and {world_size} were started.", hint)
    max_new_tokens = parse_count(args.max_new_tokens, "--max-new-tokens") if args.max_new_tokens else None
    limit = parse_count(args.limit, "--limit") if args.limit else None
    chunk = parse_count(args.chunk, "--chunk")
    config = options.read_settings(args)
    prepare_environment()
    import_deepspeed()  # This imports it quietly, before Transformers does.
    from ulysft.generation.answers import generate

    # SIGTERM becomes an exception, so that the answers so far are written.
    previous_handler = signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    try:
        metrics = generate(config, output=args.output, max_new_tokens=max_new_tokens, limit=limit, chunk=chunk)
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
    answers = metrics.pop("answers")
    if args.json:
        print(json.dumps(metrics))
        return
    for answer in answers[: max(0, args.show)]:
        _print_answer(answer)
    _print_metrics(metrics)


def _print_answer(answer: dict[str, Any]) -> None:
    print(f"--- {answer['source']}, part {answer['part']}, turn {answer['turn']}")
    print(f"prompt:    ...{answer['prompt_end'][-_SHOWN_CHARACTERS:]!r}")
    for key in ("expected", "generated"):
        ellipsis = "..." if len(answer[key]) > _SHOWN_CHARACTERS else ""
        print(f"{key + ':':11}{answer[key][:_SHOWN_CHARACTERS]!r}{ellipsis}")


def _print_metrics(metrics: dict[str, Any]) -> None:
    noun = "answers" if metrics["examples"] > 1 else "answer"
    print(f"{metrics['examples']:,} {noun}: {_describe_scores(metrics)}")
    for bucket in metrics["by_length"]:
        print(f"  {bucket['examples']:>7,} up to {bucket['up_to']:>9,} tokens: {_describe_scores(bucket)}")
    if metrics["cut_off"]:
        print(f"{metrics['cut_off']:,} had not ended after {metrics['max_new_tokens']:,} tokens; see --max-new-tokens.")
    print(f"The answers are in {metrics['results']}.")


def _describe_scores(metrics: dict[str, Any]) -> str:
    return f"exact match {metrics['exact_match']:.1%}, token F1 {metrics['token_f1']:.1%}"
