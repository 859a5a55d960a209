"""Say whether a run fits on given hardware, with which settings, and how long it takes. Needs no weights or GPU."""

from __future__ import annotations

import argparse
import contextlib
import json
import shlex
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from ulysft.cli import options
from ulysft.errors import UserError
from ulysft.log import logger
from ulysft.planning.gpu_specs import DEFAULT_GPU, GPU_SPECS, GpuSpec
from ulysft.units import format_duration, format_size, parse_count, parse_size

if TYPE_CHECKING:
    from ulysft.planning.plan import Plan


# For a GPU that `--gpu` does not list. Each option has the fields of `GpuSpec` that it sets, their unit and its help.
_RATE_OPTIONS = {
    "--gpu-tflops": (("bf16", "fp32"), 1e12, "the GPU's peak TFLOP/s in the run's precision, without sparsity"),
    "--gpu-bandwidth": (("bandwidth",), 1e9, "the bandwidth of its memory, in GB/s"),
    "--gpu-link": (("link",), 1e9, "GB/s to the node's other GPUs, one way"),
    "--gpu-pcie": (("pcie",), 1e9, "GB/s to the host, one way"),
    "--gpu-network": (("network",), 1e9, "GB/s to other nodes, for each GPU"),
}
# No GPU comes near this many TFLOP/s or GB/s, so a larger number was given in another unit.
_LARGEST_RATE = 1e6


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_settings(parser)
    options.add_json(parser)
    add = parser.add_argument
    add("--nodes", default="1", metavar="N")
    add("--gpus-per-node", default="1", metavar="N")
    add("--gpu", type=_known_gpu, metavar="NAME", help=f"one of {', '.join(GPU_SPECS)} (default: {DEFAULT_GPU})")
    add("--gpu-memory", metavar="SIZE", help="of one GPU (default: that of --gpu), or `none` for CPU ranks")
    for option, (_, _, meaning) in _RATE_OPTIONS.items():
        add(option, type=_positive_number, metavar="N", help=f"{meaning} (default: that of --gpu)")
    add("--host-memory", metavar="SIZE", help="of one node (default: as much as it takes)")
    add("--check", action="store_true", help="exit with 2 if the run does not fit")


def run(args: argparse.Namespace) -> int:
    nodes, per_node = parse_count(args.nodes, "--nodes"), parse_count(args.gpus_per_node, "--gpus-per-node")
    (card, card_title), on_cpus = _card(args), args.gpu_memory == "none"
    if on_cpus and (args.gpu or card != GPU_SPECS[DEFAULT_GPU]):
        raise UserError("--gpu-memory none plans for CPUs.", f"Leave out --gpu and {', '.join(_RATE_OPTIONS)}.")
    device = None if on_cpus else parse_size(args.gpu_memory, "--gpu-memory") if args.gpu_memory else card.memory
    host = parse_size(args.host_memory, "--host-memory") if args.host_memory else None
    names_model = any(one.startswith(("model.name=", "model.adapter=")) for one in args.overrides)
    config = options.read_settings(args, or_example=not names_model)
    _progress("Loading the libraries")
    options.check_deepspeed(config)

    from ulysft.runtime.environment import import_deepspeed

    import_deepspeed()  # quietly, before Transformers does
    from ulysft.planning.memory import Hardware
    from ulysft.planning.plan import make_plan

    rates = None if on_cpus else card.rates(bf16=config.train.precision != "fp32")
    plan = make_plan(config, Hardware(nodes * per_node, per_node, device, host), rates, _progress)
    print(json.dumps(plan.as_json()) if args.json else _report(plan, card_title), flush=True)
    for warning in plan.warnings:
        logger.warning(warning)
    return 2 if args.check and not plan.footprint.fits else 0


def _card(args: argparse.Namespace) -> tuple[GpuSpec, str]:
    """Return the GPU that the options describe, and what the report calls it."""
    name, changes = args.gpu or DEFAULT_GPU, dict[str, Any]()
    for option, (fields, unit, _) in _RATE_OPTIONS.items():
        value = getattr(args, option.removeprefix("--").replace("-", "_"))
        if value is not None:
            changes |= dict.fromkeys(fields, value * unit)
    card = GPU_SPECS[name]
    if "pcie" in changes and not card.has_own_link:  # Such GPUs reach each other over PCIe.
        changes.setdefault("link", changes["pcie"] * card.link / card.pcie)
    return card._replace(**changes), "your GPU" if changes else name


def _known_gpu(name: str) -> str:
    if name.lower() not in GPU_SPECS:
        fix = "For another GPU, name the most similar one, and give --gpu-memory, --gpu-tflops and --gpu-bandwidth"
        raise argparse.ArgumentTypeError(f"{name!r} is not one of {', '.join(GPU_SPECS)}. {fix}")
    return name.lower()


def _positive_number(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) < _LARGEST_RATE:
            return float(text)
    raise argparse.ArgumentTypeError(f"expected a positive number of TFLOP/s or GB/s, such as 64, got {text!r}")


def _progress(stage: str) -> None:
    logger.info(f"{stage}...")


def _report(plan: Plan, card: str) -> str:
    from ulysft.planning.advice import batch_changes

    model, footprint = plan.model, plan.footprint
    precision, dp = "bf16" if model.dtype.itemsize == 2 else "fp32", model.hardware.world_size // model.sp
    layout = f"{dp} data parallel x {model.sp} sequence parallel"
    lines = [f"{model.pretrained.name}, rows of {model.seq_len:,} tokens, {precision}, {layout} (simulated)"]
    lines.append(f"Parameters: {model.sizes.total:,}, of which {model.sizes.trained:,} are trained")
    lines += _table("Each GPU", footprint.device, format_size)
    lines += _table("Each node's host", footprint.host, format_size)
    if plan.duration:
        lines += _table(f"A step on {card} (estimate)", plan.duration.parts, _format_time)
    lines += ["", f"It {'fits' if footprint.fits else 'does not fit'}: {footprint.describe()}."]
    if footprint.fits:
        lines.append(f"Settings: {shlex.join(plan.settings)}")
    if plan.fastest and plan.fastest.changes:
        how, seconds = " ".join(map(str, plan.fastest.changes)), _format_time(plan.fastest.seconds)
        lines.append(f"It would {'be fastest' if footprint.fits else 'fit'} with: {how} (about {seconds} a step)")
    elif plan.remedy:
        lines.append(f"It would fit with: {' '.join(plan.remedy)}")
    if plan.nodes_needed:
        world = plan.nodes_needed * model.hardware.ranks_per_node
        batch = "".join(f" {one}" for one in batch_changes(replace(model, sp=world), model))
        lines.append(f"It would fit on {plan.nodes_needed} nodes, with train.sequence_parallel={world}{batch}.")
    longest = f"{plan.longest_row:,} tokens, with: {shlex.join(plan.longest_row_settings)}"
    lines.append(f"Longest row that fits: {longest if plan.longest_row else 'none.'}")
    if plan.steps:
        lines.append(f"Steps: {plan.steps.max_steps:,}, of {plan.steps.rows_per_step:,} rows each.")
    if plan.tokens_per_second is not None and footprint.fits:
        gpus = model.hardware.world_size
        each = f", or {plan.tokens_per_second / gpus:,.0f} for each GPU" if gpus > 1 else ""
        lines.append(f"Speed: about {plan.tokens_per_second:,.0f} tokens per second{each}.")
    if (seconds_in_all := plan.total_seconds) is not None:
        gpu_hours = seconds_in_all / 3600 * model.hardware.world_size
        estimate = f"about {_format_time(seconds_in_all)} on {card}, or {gpu_hours:,.1f} GPU hours"
        lines.append(f"Time: {estimate} (an estimate, without start-up, evaluation and saves).")
    checkpoint, peak = map(format_size, plan.storage)
    lines.append(f"Disk: {checkpoint} for a checkpoint, and up to {peak} in {model.config.output_dir}.")
    return "\n".join(lines + plan.notes)


def _table(title: str, parts: Mapping[str, float], show: Callable[[float], str]) -> list[str]:
    rows = [f"  {part:28}{show(value):>14}" for part, value in parts.items()]
    return ["", f"{title:30}{show(sum(parts.values())):>14}", *rows] if parts else []


def _format_time(seconds: float) -> str:
    return f"{seconds:.2f}s" if seconds < 10 else format_duration(seconds)
