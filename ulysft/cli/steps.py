"""Count a run's optimizer steps before it starts, and show the arithmetic.

If you know the size of the data, pass it with --tokens or --rows. No data is then read. A row is one sequence of up to
--seq-len tokens, and --tokens assumes that every row is full:

    ulysft steps --tokens 10M --seq-len 2048 --micro-batch-size 64 --world-size 8

Otherwise pass the run's settings. The data is then tokenized into the token cache, and its rows are counted after
packing. The options override the settings:

    ulysft steps --config run.yaml --world-size 8
"""

import argparse
import json
from dataclasses import asdict
from typing import Any, NamedTuple

from ulysft.cli.common import options, paths
from ulysft.errors import UserError
from ulysft.steps import StepPlan, plan_steps
from ulysft.units import format_count, parse_count

# The options that stand for a setting.
_SETTING_OF_OPTION = {
    "seq_len": "data.seq_len",
    "micro_batch_size": "train.micro_batch_size",
    "grad_accum": "train.grad_accum",
    "global_batch_size": "train.global_batch_size",
    "sequence_parallel": "train.sequence_parallel",
    "epochs": "train.epochs",
}


class _StepCount(NamedTuple):
    plan: StepPlan
    notes: tuple[str, ...] = ()  # Lines about the data.
    is_estimate: bool = False  # The size of the data is estimated from the beginning of a stream.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--tokens", metavar="N", help="the number of tokens in one pass over the data, such as 10M or 1.5B")
    add("--rows", metavar="N", help="the number of rows in one pass over the data, as an alternative to --tokens")
    add("--seq-len", metavar="N", help="the number of tokens in a row, such as 2048 or 128Ki; needed with --tokens")
    add("--micro-batch-size", metavar="N", help="the rows in each sequence-parallel group's micro-batch (default: 1)")
    add("--grad-accum", metavar="N", help="the number of micro-batches that are accumulated in a step (default: 1)")
    add(
        "--global-batch-size",
        metavar="N",
        help="the number of rows in a step, from which --grad-accum is derived (default: the product of the "
        "micro-batch size, the gradient accumulation and the data-parallel size)",
    )
    add("--world-size", metavar="N", help="the number of ranks (GPUs) on all nodes together (default: 1)")
    add("--gpus-per-node", metavar="N", help="the number of GPUs in one node (default: the world size, up to 8)")
    add(
        "--sequence-parallel",
        metavar="N",
        help="the number of ranks that share a row, node for all the GPUs of a node, or auto for the smallest size "
        "that leaves each GPU at most 16,384 tokens, up to one node (default: auto)",
    )
    add("--epochs", type=float, metavar="N", help="the number of passes over the data (default: 1)")
    options.add_settings(parser)
    options.add_json(parser)


def run(args: argparse.Namespace) -> None:
    batch_options = _given_options(args, *_SETTING_OF_OPTION)
    ranks: dict[str, Any] = {"world_size": 1, "gpus_per_node": None}
    ranks |= _given_options(args, "world_size", "gpus_per_node")
    data_size = _given_options(args, "tokens", "rows")
    if options.has_settings(args):
        overrides = [f"{_SETTING_OF_OPTION[name]}={value}" for name, value in batch_options.items()]
        args.overrides = [*args.overrides, *overrides]
        count = _count_from_settings(args, data_size, ranks)
    elif data_size:
        count = _StepCount(plan_steps(**data_size, **batch_options, **ranks))
    else:
        hint = "Pass the size of the data with --tokens or --rows, or a run's settings with --config."
        raise UserError("There is nothing to count.", hint)

    if args.json:
        print(json.dumps(asdict(count.plan) | {"estimate": count.is_estimate}), file=args.stdout)
    else:
        _print_count(count)


def _given_options(args: argparse.Namespace, *names: str) -> dict[str, Any]:
    """Return those of the named options that were given, with counts such as `10M` parsed."""
    given = {}
    for name in names:
        value = getattr(args, name)
        if value is None:
            continue
        is_count = name != "epochs" and not (name == "sequence_parallel" and value.isalpha())
        given[name] = parse_count(value, f"--{name.replace('_', '-')}") if is_count else value
    return given


def _count_from_settings(args: argparse.Namespace, data_size: dict[str, Any], ranks: dict[str, Any]) -> _StepCount:
    """Count the steps of a run's settings. Its data is read unless --tokens or --rows gives the size."""

    config = options.read_settings(args, or_example=not data_size)
    paths.check_model(config)
    if not data_size:
        paths.check_reference(config)
        paths.check_data(config)
    options.check_deepspeed(config)
    if data_size:
        from ulysft.pretrained.model_config import Pretrained

        heads = Pretrained.read(config.model).query_heads if config.model.name or config.model.adapter else None
        return _StepCount(config.plan(**data_size, **ranks, heads=heads))

    from ulysft.data import report
    from ulysft.data.corpus import open_corpus
    from ulysft.model.hf.frozen_model import reference_model

    if config.get_task().reference_name:
        reference_model(config)  # This fails for a reference model that cannot be read.
    corpus = open_corpus(config, progress=True)
    plan = corpus.plan(**ranks, estimate=True)
    notes = (*report.describe_data(corpus), *report.describe_reference_pass(config, corpus))
    return _StepCount(plan, notes, is_estimate=plan.rows is not None and corpus.rows is None)


def _print_count(count: _StepCount) -> None:
    plan = count.plan
    if count.notes:
        print(*count.notes, sep="\n", end="\n\n")
    equations = [line.partition(" = ") for line in plan.arithmetic]
    width = max(len(label) for label, _, _ in equations)
    for label, _, formula in equations:
        print(f"{label:{width}} = {formula}")

    result = f"{format_count(plan.max_steps, 'step')} of {format_count(plan.rows_per_step, 'row')}"
    if plan.tokens_per_step:
        result += f" (up to {format_count(plan.tokens_per_step, 'token')} per step)"
    print(f"\nThe run takes {'about ' if count.is_estimate else ''}{result}.")
    if count.is_estimate:
        print(f"This is an estimate from the start of the stream. To use it, set train.max_steps={plan.max_steps}.")
