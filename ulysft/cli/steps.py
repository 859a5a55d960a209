"""Count a run's optimizer steps: from --tokens or --rows, or from a run's settings, whose data is then counted."""

import argparse
import json
from dataclasses import asdict
from typing import Any

from ulysft.cli import options
from ulysft.errors import UserError
from ulysft.steps import StepPlan, plan_steps
from ulysft.units import parse_count

# Each of these options stands for a setting.
_TRAIN = ("micro_batch_size", "grad_accum", "global_batch_size", "sequence_parallel", "epochs")
_SETTINGS = {"seq_len": "data.seq_len"} | {name: f"train.{name}" for name in _TRAIN}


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
    batch = _given(args, *_SETTINGS)
    ranks: dict[str, Any] = {"world_size": 1, "gpus_per_node": None} | _given(args, "world_size", "gpus_per_node")
    size = _given(args, "tokens", "rows")
    notes: list[str] = []
    estimate = False
    if options.has_settings(args):
        args.overrides = [*args.overrides, *(f"{_SETTINGS[name]}={value}" for name, value in batch.items())]
        plan, notes, estimate = _from_settings(args, size, ranks)
    elif size:
        plan = plan_steps(**size, **batch, **ranks)
    else:
        raise UserError("There is nothing to count.", "Give --tokens or --rows, or a run's settings with --config.")

    if args.json:
        print(json.dumps(asdict(plan) | {"estimate": estimate}))
        return
    print(*notes, *plan.arithmetic, sep="\n")
    each = f"{plan.rows_per_step:,} row{'s' * (plan.rows_per_step != 1)}"
    each += f" (up to {plan.tokens_per_step:,} tokens)" if plan.tokens_per_step else ""
    print(f"{'About ' * estimate}{plan.max_steps:,} step{'s' * (plan.max_steps != 1)} of {each}")
    if estimate:
        print(f"This is an estimate from the stream's beginning. To run it, set train.max_steps={plan.max_steps}.")


def _given(args: argparse.Namespace, *names: str) -> dict[str, Any]:
    given = {name: value for name in names if (value := getattr(args, name)) is not None}
    for name, value in given.items():
        if name != "epochs" and not (name == "sequence_parallel" and value.isalpha()):
            given[name] = parse_count(value, f"--{name.replace('_', '-')}")
    return given


def _from_settings(
    args: argparse.Namespace, size: dict[str, Any], ranks: dict[str, Any]
) -> tuple[StepPlan, list[str], bool]:
    """The plan, lines about the data, and whether the plan is an estimate."""
    config = options.read_settings(args, or_example=not size)
    options.check_deepspeed(config)
    if size:
        from ulysft.pretrained.model_config import Pretrained

        heads = Pretrained.read(config.model).heads if config.model.name or config.model.adapter else None
        return config.plan(**size, **ranks, heads=heads), [], False

    from ulysft.data import report
    from ulysft.data.corpus import open_corpus
    from ulysft.model.hf.frozen_model import saved_reference

    if config.dpo.reference:
        saved_reference(config)
    corpus = open_corpus(config, progress=True)
    plan = corpus.plan(**ranks, estimate=True)
    return plan, report.summary(corpus) + report.reference_pass(config), plan.rows is not None and corpus.rows is None
