"""Generate an answer for each prompt of the evaluation data, and compare it with the expected answer.

Set model.name to the model to use: a Hugging Face model, a LoRA adapter, a checkpoint, or a run's output folder.

    ulysft generate --config run.yaml model.name=runs/my-run/final

Decoding is greedy. The command prints the first few answers with the exact-match and token F1 scores, and writes all
answers to a JSONL file. Start it without a launcher: it runs in one process, and spreads the model over all visible
GPUs.
"""

import argparse
import json
import signal
import sys
from pathlib import Path
from typing import Any

from ulysft.cli.common import launch, options, paths
from ulysft.errors import UserError
from ulysft.runtime.environment import import_deepspeed, prepare_environment
from ulysft.topology import Launch
from ulysft.units import format_count, parse_count

_SHOWN_CHARACTERS = 100  # At most this much of each prompt and answer is printed.
_SCORE_HEADINGS = {"exact_match": "exact match", "token_f1": "token F1"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_settings(parser)
    options.add_json(parser)
    add = parser.add_argument
    add(
        "--output",
        type=Path,
        metavar="FILE",
        help="the new JSONL file to write the answers to (default: a new file in output_dir/generate)",
    )
    add(
        "--max-new-tokens",
        metavar="N",
        help="the most tokens to generate for one answer (default: twice the longest expected answer, and at least 32)",
    )
    add("--limit", metavar="N", help="answer only the first N prompts (default: all prompts)")
    add("--show", type=int, default=3, metavar="N", help="the number of answers to print (default: %(default)s)")
    add(
        "--chunk",
        default="1024",
        metavar="N",
        help="read each prompt N tokens at a time; a lower value uses less memory (default: %(default)s)",
    )


def run(args: argparse.Namespace) -> None:
    with launch.report_failure_once():
        world_size = Launch.from_environment().world_size
        if world_size > 1:
            hint = "Start the command without a launcher. It spreads the model over all visible GPUs by itself."
            raise UserError(f"`ulysft generate` runs in one process, but {world_size} processes were started.", hint)
    max_new_tokens = parse_count(args.max_new_tokens, "--max-new-tokens") if args.max_new_tokens else None
    limit = parse_count(args.limit, "--limit") if args.limit else None
    chunk = parse_count(args.chunk, "--chunk")
    config = options.read_settings(args)
    prepare_environment()
    paths.check_for_generation(config)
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
    place = answer["source"]
    if answer["part"]:
        place += f", example {answer['part'] + 1} of the record"
    if answer["turn"]:
        place += f", answer {answer['turn'] + 1} of the conversation"
    print(f"--- {place}")
    print(f"prompt:    ...{answer['prompt_end'][-_SHOWN_CHARACTERS:]!r}")
    for key in ("expected", "generated"):
        ellipsis = "..." if len(answer[key]) > _SHOWN_CHARACTERS else ""
        print(f"{key + ':':11}{answer[key][:_SHOWN_CHARACTERS]!r}{ellipsis}")
    print()


def _print_metrics(metrics: dict[str, Any]) -> None:
    from ulysft.training.metrics.text import table_by_length

    scores = ", ".join(f"{heading} {metrics[name]:.1%}" for name, heading in _SCORE_HEADINGS.items())
    print(f"Generated {format_count(metrics['examples'], 'answer')}: {scores}", end="\n\n")
    table = table_by_length(metrics["by_length"], "answer", _SCORE_HEADINGS, lambda name, value: f"{value:.1%}")
    print("\n".join(table), end="\n\n")
    if metrics["cut_off"]:
        answers, limit = format_count(metrics["cut_off"], "answer"), format_count(metrics["max_new_tokens"], "token")
        print(f"{answers} did not end within {limit}. To allow longer answers, raise --max-new-tokens.")
    print(f"The answers are in {metrics['results']}.")
