"""Say whether a run fits in memory on given hardware, and with which settings. Needs no weights and no GPU."""

from __future__ import annotations

import argparse
import json
from typing import TYPE_CHECKING

from ulysft.cli import options
from ulysft.units import format_size, parse_count, parse_size

if TYPE_CHECKING:
    from ulysft.planning.plan import Plan


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_settings(parser)
    options.add_json(parser)
    parser.add_argument("--nodes", default="1", metavar="N")
    parser.add_argument("--gpus-per-node", default="1", metavar="N")
    parser.add_argument("--gpu-memory", default="80GB", metavar="SIZE", help="of one GPU, or `none` for CPU ranks")
    parser.add_argument("--host-memory", metavar="SIZE", help="of one node (default: as much as it takes)")


def run(args: argparse.Namespace) -> None:
    nodes, per_node = parse_count(args.nodes, "--nodes"), parse_count(args.gpus_per_node, "--gpus-per-node")
    device = None if args.gpu_memory == "none" else parse_size(args.gpu_memory, "--gpu-memory")
    host = parse_size(args.host_memory, "--host-memory") if args.host_memory else None
    config = options.read_settings(args, or_example=not any(one.startswith("model.name=") for one in args.overrides))
    options.check_deepspeed(config)

    from ulysft.runtime.environment import import_deepspeed

    import_deepspeed()  # quietly, before Transformers does
    from ulysft.planning.memory import Hardware
    from ulysft.planning.plan import make_plan

    plan = make_plan(config, Hardware(nodes * per_node, per_node, device, host))
    print(json.dumps(plan.as_json()) if args.json else _report(plan))


def _report(plan: Plan) -> str:
    model, footprint = plan.model, plan.footprint
    precision, dp = "bf16" if model.dtype.itemsize == 2 else "fp32", model.hardware.world_size // model.sp
    layout = f"{dp} data parallel x {model.sp} sequence parallel"
    lines = [f"{model.config.model.name}, rows of {model.seq_len:,} tokens, {precision}, {layout} (simulated)"]
    for title, parts in (("Each GPU", footprint.device), ("Each node's host", footprint.host)):
        if parts:
            lines += ["", f"{title:24}{format_size(sum(parts.values())):>14}"]
            lines += [f"  {part:22}{format_size(size):>14}" for part, size in parts.items()]
    lines += ["", f"It {'fits' if footprint.fits else 'does not fit'}: {footprint.describe()}."]
    if footprint.fits:
        lines.append(f"Settings: {' '.join(plan.settings)}")
    if plan.remedy:
        lines.append(f"It would with: {' '.join(plan.remedy)}")
    if plan.nodes_needed:
        lines.append(f"It would on {plan.nodes_needed} nodes, with train.sequence_parallel as high as the heads allow.")
    longest = f"{plan.longest_row:,} tokens" if plan.longest_row else "none"
    lines.append(f"Longest row that fits with these settings: {longest}.")
    if plan.steps:
        lines.append(f"Steps: {plan.steps.max_steps:,}, of {plan.steps.rows_per_step:,} rows each.")
    return "\n".join(lines + plan.notes)
