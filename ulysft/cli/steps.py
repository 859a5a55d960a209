"""Count a run's optimizer steps: from --tokens or --rows, or from a run's settings, whose data is then counted."""

import argparse
import json
from dataclasses import asdict
from typing import Any, NamedTuple

from ulysft.cli import options
from ulysft.errors import UserError
from ulysft.steps import StepPlan, plan_steps
from ulysft.units import parse_count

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
    add("--tokens", metavar="N", help="tokens in one pass over the data, such as 10M or 1.5B")
    add("--rows", metavar="N", help="rows in one pass over the data")
    add("--seq-len", metavar="N", help="tokens in a row, such as 2048 or 128Ki")
    add("--micro-batch-size", metavar="N", help="rows that a group of ranks takes at once (default: 1)")
    add("--grad-accum", metavar="N", help="micro-batches in a step (default: 1)")
    add("--global-batch-size", metavar="N", help="rows in a step; --grad-accum is then derived")
    add("--world-size", metavar="N", help="ranks on all nodes together (default: 1)")
    add("--gpus-per-node", metavar="N", help="default: the world size, up to 8")
    add("--sequence-parallel", metavar="N", help="ranks that share a row: a number, node or auto (default: auto)")
    add("--epochs", type=float, metavar="N", help="default: 1")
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
        raise UserError("There is nothing to count.", "Give --tokens or --rows, or a run's settings with --config.")

    if args.json:
        print(json.dumps(asdict(count.plan) | {"estimate": count.is_estimate}))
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
    notes = (*report.describe_data(corpus), *report.describe_reference_pass(config))
    return _StepCount(plan, notes, is_estimate=plan.rows is not None and corpus.rows is None)


def _print_count(count: _StepCount) -> None:
    plan = count.plan
    print(*count.notes, *plan.arithmetic, sep="\n")
    result = f"{_quantity(plan.max_steps, 'step')} of {_quantity(plan.rows_per_step, 'row')}"
    if plan.tokens_per_step:
        result += f" (up to {plan.tokens_per_step:,} tokens)"
    if count.is_estimate:
        print(f"About {result}")
        print(f"This is an estimate from the stream's beginning. To run it, set train.max_steps={plan.max_steps}.")
    else:
        print(result)


def _quantity(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"
