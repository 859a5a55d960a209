"""Say whether a run fits on given hardware, with which settings, and how long it takes. Needs no weights or GPU."""

from __future__ import annotations

import argparse
import contextlib
import json
import shlex
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

from ulysft.cli import options
from ulysft.errors import UserError
from ulysft.log import logger
from ulysft.planning.gpu_specs import DEFAULT_GPU, GPU_SPECS, GpuSpec
from ulysft.units import format_duration, format_size, parse_count, parse_size

if TYPE_CHECKING:
    from ulysft.planning.plan import Plan


class _RateOption(NamedTuple):
    """An option that describes a GPU which `--gpu` does not list."""

    fields: tuple[str, ...]  # The fields of `GpuSpec` that it sets.
    unit: float
    help: str


_RATE_OPTIONS = {
    "--gpu-tflops": _RateOption(
        ("bf16_flops", "fp32_flops"), 1e12, "the GPU's peak TFLOP/s in the run's precision, without sparsity"
    ),
    "--gpu-bandwidth": _RateOption(("bandwidth",), 1e9, "the bandwidth of its memory, in GB/s"),
    "--gpu-link": _RateOption(("link",), 1e9, "GB/s to the node's other GPUs, one way"),
    "--gpu-pcie": _RateOption(("pcie",), 1e9, "GB/s to the host, one way"),
    "--gpu-network": _RateOption(("network",), 1e9, "GB/s to other nodes, for each GPU"),
}
# No GPU comes near this many TFLOP/s or GB/s, so a larger number was given in another unit.
_LARGEST_RATE = 1e6


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_settings(parser)
    options.add_json(parser)
    add = parser.add_argument
    add("--nodes", default="1", metavar="N")
    add("--gpus-per-node", default="1", metavar="N")
    add("--gpu", type=_parse_gpu_name, metavar="NAME", help=f"one of {', '.join(GPU_SPECS)} (default: {DEFAULT_GPU})")
    add("--gpu-memory", metavar="SIZE", help="of one GPU (default: that of --gpu), or `none` for CPU ranks")
    for flag, option in _RATE_OPTIONS.items():
        add(flag, type=_parse_rate, metavar="N", help=f"{option.help} (default: that of --gpu)")
    add("--host-memory", metavar="SIZE", help="of one node (default: as much as it takes)")
    add("--check", action="store_true", help="exit with 2 if the run does not fit")


def run(args: argparse.Namespace) -> int:
    nodes = parse_count(args.nodes, "--nodes")
    gpus_per_node = parse_count(args.gpus_per_node, "--gpus-per-node")
    gpu_spec = _gpu_spec(args)
    host_memory = parse_size(args.host_memory, "--host-memory") if args.host_memory else None
    names_model = any(override.startswith(("model.name=", "model.adapter=")) for override in args.overrides)
    config = options.read_settings(args, or_example=not names_model)
    _show_progress("Loading the libraries")
    options.check_deepspeed(config)

    from ulysft.runtime.environment import import_deepspeed

    import_deepspeed()  # This imports it quietly, before Transformers would do so loudly.
    from ulysft.planning.footprint import Hardware
    from ulysft.planning.plan import make_plan

    device_memory = gpu_spec.memory if gpu_spec else None
    hardware = Hardware(nodes * gpus_per_node, gpus_per_node, device_memory, host_memory, gpu_spec=gpu_spec)
    plan = make_plan(config, hardware, _show_progress)
    gpu_title = "your GPU" if _given_rates(args) else args.gpu or DEFAULT_GPU
    print(json.dumps(plan.as_json()) if args.json else _report(plan, gpu_title), flush=True)
    for warning in plan.warnings:
        logger.warning(warning)
    return UserError.status if args.check and not plan.footprint.fits else 0


def _gpu_spec(args: argparse.Namespace) -> GpuSpec | None:
    """Return the GPU that the options describe, or None if they ask for CPU ranks."""
    listed = GPU_SPECS[args.gpu or DEFAULT_GPU]
    changes = _given_rates(args)
    if "pcie" in changes and not listed.has_dedicated_link:  # Such GPUs reach each other over PCIe.
        changes.setdefault("link", changes["pcie"] * listed.link / listed.pcie)
    gpu_spec = listed._replace(**changes)
    if args.gpu_memory == "none":
        if args.gpu or gpu_spec != listed:
            raise UserError("--gpu-memory none plans for CPUs.", f"Leave out --gpu and {', '.join(_RATE_OPTIONS)}.")
        return None
    if args.gpu_memory:
        return gpu_spec._replace(memory=parse_size(args.gpu_memory, "--gpu-memory"))
    return gpu_spec


def _given_rates(args: argparse.Namespace) -> dict[str, Any]:
    """Return the fields of `GpuSpec` that the rate options set."""
    fields: dict[str, Any] = {}
    for flag, option in _RATE_OPTIONS.items():
        value = getattr(args, flag.removeprefix("--").replace("-", "_"))
        if value is not None:
            fields |= dict.fromkeys(option.fields, value * option.unit)
    return fields


def _parse_gpu_name(name: str) -> str:
    if name.lower() not in GPU_SPECS:
        fix = "For another GPU, name the most similar one, and give --gpu-memory, --gpu-tflops and --gpu-bandwidth"
        raise argparse.ArgumentTypeError(f"{name!r} is not one of {', '.join(GPU_SPECS)}. {fix}")
    return name.lower()


def _parse_rate(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) < _LARGEST_RATE:
            return float(text)
    raise argparse.ArgumentTypeError(f"expected a positive number of TFLOP/s or GB/s, such as 64, got {text!r}")


def _show_progress(stage: str) -> None:
    logger.info(f"{stage}...")


def _report(plan: Plan, gpu_title: str) -> str:
    """Write the plan for people to read."""
    model, footprint = plan.model, plan.footprint
    precision = "bf16" if model.dtype.itemsize == 2 else "fp32"
    layout = f"{model.hardware.world_size // model.sp} data parallel x {model.sp} sequence parallel"
    lines = [
        f"{model.pretrained.name}, rows of {model.seq_len:,} tokens, {precision}, {layout} (simulated)",
        f"Parameters: {model.param_counts.total:,}, of which {model.param_counts.trained:,} are trained",
    ]
    lines += _table("Each GPU", footprint.device, format_size)
    lines += _table("Each node's host", footprint.host, format_size)
    if plan.duration:
        lines += _table(f"A step on {gpu_title} (estimate)", plan.duration.parts, _format_time)
    lines.append("")
    lines += _describe_fit(plan)
    lines += _describe_time(plan, gpu_title)
    checkpoint, peak = format_size(plan.storage.checkpoint), format_size(plan.storage.peak)
    lines.append(f"Disk: {checkpoint} for a checkpoint, and up to {peak} in {model.config.output_dir}.")
    return "\n".join(lines + plan.notes)


def _describe_fit(plan: Plan) -> Iterator[str]:
    """Yield the lines on whether the run fits, and on other settings that would be faster or fit."""
    from ulysft.planning.advice import batch_changes

    model, fits = plan.model, plan.footprint.fits
    yield f"It {'fits' if fits else 'does not fit'}: {plan.footprint.describe()}."
    if fits:
        yield f"Settings: {shlex.join(plan.settings)}"
    if plan.fastest and plan.fastest.changes:
        overrides = " ".join(map(str, plan.fastest.changes))
        step_time = _format_time(plan.fastest.seconds)
        yield f"It would {'be fastest' if fits else 'fit'} with: {overrides} (about {step_time} a step)"
    elif plan.ways_to_fit.overrides:
        yield f"It would fit with: {' '.join(plan.ways_to_fit.overrides)}"
    if plan.ways_to_fit.nodes:
        world_size = plan.ways_to_fit.nodes * model.hardware.ranks_per_node
        changes = [f"train.sequence_parallel={world_size}", *batch_changes(replace(model, sp=world_size), model)]
        yield f"It would fit on {plan.ways_to_fit.nodes} nodes, with {' '.join(map(str, changes))}."
    longest = plan.longest_row
    if longest.tokens:
        yield f"Longest row that fits: {longest.tokens:,} tokens, with: {shlex.join(longest.settings)}"
    else:
        yield "Longest row that fits: none."


def _describe_time(plan: Plan, gpu_title: str) -> Iterator[str]:
    """Yield the lines on the steps, the speed and the total time, as far as these are known."""
    gpus = plan.model.hardware.world_size
    if plan.steps:
        yield f"Steps: {plan.steps.max_steps:,}, of {plan.steps.rows_per_step:,} rows each."
    if plan.tokens_per_second is not None and plan.footprint.fits:
        per_gpu = f", or {plan.tokens_per_second / gpus:,.0f} for each GPU" if gpus > 1 else ""
        yield f"Speed: about {plan.tokens_per_second:,.0f} tokens per second{per_gpu}."
    if plan.total_seconds is not None:
        gpu_hours = plan.total_seconds / 3600 * gpus
        estimate = f"about {_format_time(plan.total_seconds)} on {gpu_title}, or {gpu_hours:,.1f} GPU hours"
        yield f"Time: {estimate} (an estimate, without start-up, evaluation and saves)."


def _table(title: str, parts: Mapping[str, float], format_value: Callable[[float], str]) -> list[str]:
    """Return the lines of a table: the title with the total, and then each part. Without parts there is no table."""
    if not parts:
        return []
    heading = f"{title:30}{format_value(sum(parts.values())):>14}"
    rows = [f"  {part:28}{format_value(value):>14}" for part, value in parts.items()]
    return ["", heading, *rows]


def _format_time(seconds: float) -> str:
    return f"{seconds:.2f}s" if seconds < 10 else format_duration(seconds)
