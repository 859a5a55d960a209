"""Generate an answer for each prompt of the evaluation data, or for your own prompts.

Set model.name to the model to use: a Hugging Face model, a LoRA adapter, a checkpoint, or a run's output folder.

    ulysft generate --config run.yaml model.name=runs/my-run/final
    ulysft generate model.name=runs/my-run/final --prompt "Who signed the log?"
    ulysft generate model.name=runs/my-run/final data.eval=questions.jsonl --samples 8 --keep correct

Decoding is greedy, unless you set sampling.temperature or sampling.top_p, or pass --samples. Where a record has an
answer, the generated one is compared with it. The answers go to a JSONL file, which `ulysft train` reads as it is. If
the command is stopped or killed, run it again to resume.

Start it without a launcher: it runs in one process, and spreads the model over all visible GPUs. With
sampling.server=URL, it loads no weights, and an OpenAI-compatible server writes the answers.
"""

import argparse
import json
import re
import signal
import sys
from typing import Any

from ulysft.cli.common import launch, options, paths
from ulysft.errors import UserError
from ulysft.log import logger
from ulysft.runtime.environment import import_deepspeed, prepare_environment
from ulysft.topology import Launch
from ulysft.units import format_count, parse_count

_SHOWN_CHARACTERS = 100  # At most this much of each prompt and answer is printed.
_SCORES = ("exact_match", "token_f1")
_TERMINAL_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # A terminal would obey these, so they are escaped.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_settings(parser)
    options.add_json(parser)
    add = parser.add_argument
    options.add_output(
        parser, "the new JSONL file to write the answers to (default: a new file in output_dir/generate)"
    )
    add(
        "--prompt",
        action="append",
        default=[],
        metavar="TEXT",
        help="answer this prompt in place of the evaluation data, and print the whole answer; may be repeated",
    )
    add("--samples", default="1", metavar="N", help="sample N answers for each prompt (default: %(default)s)")
    add("--greedy", action="store_true", help="decode greedily, even if the settings have a temperature")
    add(
        "--keep",
        choices=("all", "correct", "best"),
        default="all",
        help="the answers to write: all, those that match the expected answer, or for each prompt the one that the "
        "reward function rates highest (default: %(default)s)",
    )
    add(
        "--reward-function",
        metavar="FILE.py:FUNCTION",
        help="your function that rates each answer (default: that of online training, if the settings have one)",
    )
    add(
        "--max-new-tokens",
        metavar="N",
        help="the most tokens to generate for one answer (default: sampling.max_new_tokens; if that is not set and "
        "greedy answers are compared with expected ones, twice the longest of those, and at least 32)",
    )
    add("--limit", metavar="N", help="answer only the first N prompts (default: all prompts)")
    add("--show", type=int, default=3, metavar="N", help="the number of answers to print (default: %(default)s)")
    add(
        "--chunk",
        default="1024",
        metavar="N",
        help="read each prompt N tokens at a time; a lower value uses less memory (default: %(default)s)",
    )
    add("--served-model", metavar="NAME", help="the server's name for the model (default: found in its list of models)")
    add(
        "--concurrency",
        default="16",
        metavar="N",
        help="the most requests that the server gets at a time (default: %(default)s)",
    )


def run(args: argparse.Namespace) -> None:
    with launch.report_failure_once():
        world_size = Launch.from_environment().world_size
        if world_size > 1:
            hint = "Start the command without a launcher. It spreads the model over all visible GPUs by itself."
            raise UserError(f"`ulysft generate` runs in one process, but {world_size} processes were started.", hint)
    counts: dict[str, Any] = {
        name: parse_count(getattr(args, name), f"--{name.replace('_', '-')}")
        for name in ("samples", "max_new_tokens", "limit", "chunk", "concurrency")
        if getattr(args, name) is not None
    }
    names_a_model = any(override.startswith(("model.name=", "model.adapter=")) for override in args.overrides)
    config = options.read_settings(args, or_example=not (args.prompt and names_a_model))
    prepare_environment()
    if args.prompt:
        paths.check_finished_model(config)
    else:
        paths.check_for_generation(config)
    import_deepspeed()  # This imports it quietly, before Transformers does.
    from ulysft.generation.answers import generate

    # SIGTERM becomes an exception, so that the answers so far are written.
    previous_handler = signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    try:
        metrics = generate(
            config,
            output=args.output,
            prompts=args.prompt,
            greedy=args.greedy,
            keep=args.keep,
            reward_function=args.reward_function,
            served_model=args.served_model,
            **counts,
        )
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
    answers = metrics.pop("answers")
    if args.json:
        print(json.dumps(metrics), file=args.stdout)
    elif args.prompt:
        _print_whole_answers(answers, has_several=metrics["examples"] > 1)
        for line in _describe_outcome(metrics):
            logger.info(line)
    else:
        for answer in answers[: max(0, args.show)]:
            _print_answer(answer, has_samples=counts["samples"] > 1)
        _print_metrics(metrics)
        print("\n".join(_describe_outcome(metrics)))


def _print_whole_answers(answers: list[dict[str, Any]], *, has_several: bool) -> None:
    for answer in answers:
        if has_several:
            print(f"--- {answer['source']}, sample {answer['sample'] + 1}")
        print(_TERMINAL_CONTROL.sub(lambda match: ascii(match[0])[1:-1], answer["generated"]))


def _print_answer(answer: dict[str, Any], *, has_samples: bool) -> None:
    place = answer["source"]
    if answer["part"]:
        place += f", example {answer['part'] + 1} of the record"
    if answer["turn"]:
        place += f", answer {answer['turn'] + 1} of the conversation"
    if has_samples:
        place += f", sample {answer['sample'] + 1}"
    print(f"--- {place}")
    print(f"prompt:    ...{answer['prompt_end'][-_SHOWN_CHARACTERS:]!r}")
    for key in ("expected", "generated") if "expected" in answer else ("generated",):
        ellipsis = "..." if len(answer[key]) > _SHOWN_CHARACTERS else ""
        print(f"{key + ':':11}{answer[key][:_SHOWN_CHARACTERS]!r}{ellipsis}")
    print()


def _print_metrics(metrics: dict[str, Any]) -> None:
    from ulysft.training.metrics.text import describe_metric, table_by_length

    summary = f"Generated {format_count(metrics['examples'], 'answer')}"
    has_samples = metrics["examples"] > metrics["prompts"]
    if has_samples:
        summary += f" to {format_count(metrics['prompts'], 'prompt')}"
    if not metrics["compared"]:
        print(f"{summary}.")
        return
    if metrics["compared"] < metrics["examples"]:
        summary += f", and compared {metrics['compared']:,} with an expected answer"
    scores = ", ".join(describe_metric(name, metrics[name]) for name in _SCORES)
    if has_samples:
        scores += f", exact match in any sample {metrics['any_exact_match']:.1%}"
    print(f"{summary}: {scores}", end="\n\n")
    table = table_by_length(metrics["by_length"], "answer", _SCORES)
    print("\n".join(table), end="\n\n")


def _describe_outcome(metrics: dict[str, Any]) -> list[str]:
    from ulysft.data.formats.generation.answer_lines import FUNCTION_VALUE_KEY

    lines = []
    if FUNCTION_VALUE_KEY in metrics:
        lines.append(f"The reward function gave {metrics[FUNCTION_VALUE_KEY]:.4f} on average.")
    if metrics["cut_off"]:
        answers, limit = format_count(metrics["cut_off"], "answer"), format_count(metrics["max_new_tokens"], "token")
        lines.append(f"{answers} did not end within {limit}. To allow longer answers, raise --max-new-tokens.")
    if metrics["kept"] < metrics["examples"]:
        return [*lines, f"Kept {metrics['kept']:,} of the {metrics['examples']:,} answers, in {metrics['results']}."]
    return [*lines, f"The answers are in {metrics['results']}."]
