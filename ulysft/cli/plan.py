"""Estimate whether a run fits in memory on the given hardware, which settings it needs, and how long it takes.

This command needs no GPU and no weights, only the model's config. If the data is not available yet, set data.seq_len
to the row length. Memory is simulated, and times are estimated from the GPU's data sheet.

    ulysft plan --config run.yaml --nodes 4 --gpus-per-node 8 --gpu h100 --host-memory 1TB

For a GPU that --gpu does not list, choose the most similar GPU, and replace its numbers with --gpu-memory, --gpu-tflops
and the other --gpu options.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import shlex
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

from ulysft.cli.common import options, paths
from ulysft.errors import UserError
from ulysft.log import logger
from ulysft.planning.gpu_specs import DEFAULT_GPU, GPU_SPECS, GpuSpec
from ulysft.units import format_count, format_duration, format_size, parse_count, parse_size

if TYPE_CHECKING:
    from ulysft.planning.plan import Plan


class _RateOption(NamedTuple):
    """An option that describes a GPU which `--gpu` does not list."""

    fields: tuple[str, ...]  # The fields of `GpuSpec` that it sets.
    unit: float
    help: str


_RATE_OPTIONS = {
    "--gpu-tflops": _RateOption(
        ("bf16_flops", "fp32_flops"),
        1e12,
        "the GPU's peak speed in TFLOP/s, in the run's precision and without sparsity",
    ),
    "--gpu-bandwidth": _RateOption(("bandwidth",), 1e9, "the bandwidth of the GPU's memory, in GB/s"),
    "--gpu-link": _RateOption(("link",), 1e9, "the one-way bandwidth between the GPUs of a node, in GB/s"),
    "--gpu-pcie": _RateOption(("pcie",), 1e9, "the one-way bandwidth between a GPU and the host, in GB/s"),
    "--gpu-network": _RateOption(("network",), 1e9, "the one-way bandwidth of each GPU to other nodes, in GB/s"),
}
# No GPU comes near this many TFLOP/s or GB/s, so a larger number must be in the wrong unit.
_LARGEST_RATE = 1e6

# The report's label and explanation for each part of the memory and of a step's time, by its key in the JSON output.
_PARTS = {
    "weights": ("weights", "the weights that the model computes with"),
    "packed experts": ("packed experts", "the frozen routed experts, in the format in which they are held"),
    "float32 routers": ("float32 routers", "the routers' weights that compute in float32"),
    "4-bit scales": ("4-bit scales", "the scales of the quantized weights"),
    "gradients": ("gradients", "the fp32 gradients of the trained weights"),
    "master weights": ("master weights", "the optimizer's fp32 copy of the trained weights"),
    "Adam's moments": ("Adam's moments", "the optimizer's state"),
    "pinned buffers' slack": ("pinned buffers' slack", "lost because PyTorch rounds up pinned buffers"),
    "kept activations": ("layer inputs and outputs", "each layer's input and attention output, for the backward pass"),
    "activations inside layers": ("kept activations", "kept to avoid recomputation (memory.keep_activations)"),
    "working activations": ("working activations", "temporary tensors of the layer that is running"),
    "teacher": ("teacher", "the teacher's output head, and its hidden states for one micro-batch"),
    "sampler": ("sampler", "what the sampler's copy of the model and its cache need beyond the activations"),
    "starting weights": ("starting weights", "a copy of the trained weights from before step 1, for the KL term"),
    "ZeRO's buffers": ("ZeRO's buffers", "gathered weights, and gradients before they are reduced"),
    "CUDA context": ("CUDA context", "an allowance for CUDA, NCCL and cuBLAS"),
    "processes": ("Python processes", "an allowance for Python and the libraries of each rank"),
    "matrix products": ("matrix products", "projections, MLPs and the output head"),
    "element-wise work": ("element-wise work", "norms, activation functions and the loss"),
    "expanding experts": ("expanding experts", "turning each slice of packed experts into plain weights"),
    "gathering experts": ("gathering experts", "waiting for the next slice of packed experts"),
    "attention": ("attention", "the attention kernel"),
    "the exchange": ("all-to-all", "waiting for the communication of sequence parallelism"),
    "offloaded activations": ("offloaded activations", "waiting for copies to and from host memory"),
    "ZeRO's traffic": ("ZeRO's traffic", "waiting for weights to be gathered and gradients to be reduced"),
    "the reference model": ("reference model", "a forward pass with the starting weights, for the KL term"),
    "the update": ("optimizer step", "updating the weights"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_settings(parser)
    options.add_json(parser)
    add = parser.add_argument
    add("--nodes", default="1", metavar="N", help="the number of nodes (default: %(default)s)")
    add("--gpus-per-node", default="1", metavar="N", help="the number of GPUs on each node (default: %(default)s)")
    add(
        "--gpu",
        type=_parse_gpu_name,
        metavar="NAME",
        help=f"the type of GPU, which sets its memory and speed: {', '.join(GPU_SPECS)} (default: {DEFAULT_GPU})",
    )
    add(
        "--gpu-memory",
        metavar="SIZE",
        help="the memory of one GPU, such as 40GB, or `none` to plan for CPU ranks (default: taken from --gpu)",
    )
    for flag, option in _RATE_OPTIONS.items():
        add(flag, type=_parse_rate, metavar="N", help=f"{option.help} (default: taken from --gpu)")
    add("--host-memory", metavar="SIZE", help="the host memory (RAM) of one node, such as 1TB (default: unlimited)")
    add("--check", action="store_true", help="exit with status 2 if the run does not fit in memory")


def run(args: argparse.Namespace) -> int:
    nodes = parse_count(args.nodes, "--nodes")
    gpus_per_node = parse_count(args.gpus_per_node, "--gpus-per-node")
    gpu_spec = _gpu_spec(args)
    host_memory = parse_size(args.host_memory, "--host-memory") if args.host_memory else None
    names_model = any(override.startswith(("model.name=", "model.adapter=")) for override in args.overrides)
    config = options.read_settings(args, or_example=not names_model)
    paths.check_model(config)
    paths.check_reference(config)
    if config.data.seq_len is None:  # With a row length, the plan does without data that it cannot read.
        paths.check_data(config)
    _show_progress("Loading the libraries")
    options.check_deepspeed(config)

    from ulysft.runtime.environment import import_deepspeed

    import_deepspeed()  # This imports it quietly, before Transformers would do so loudly.
    from ulysft.planning.footprint import Hardware
    from ulysft.planning.plan import make_plan

    device_memory = gpu_spec.memory if gpu_spec else None
    hardware = Hardware(nodes * gpus_per_node, gpus_per_node, device_memory, host_memory, gpu_spec=gpu_spec)
    plan = make_plan(config, hardware, _show_progress)
    gpu_title = "with the speeds that you set" if _given_rates(args) else args.gpu or DEFAULT_GPU
    print(json.dumps(plan.as_json()) if args.json else _report(plan, gpu_title), file=args.stdout, flush=True)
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
            problem = "--gpu-memory none plans for CPU ranks, but other options describe a GPU."
            raise UserError(problem, "Remove --gpu and the other --gpu-* options.")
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
        fix = "Choose the most similar GPU, and adjust it with --gpu-memory, --gpu-tflops and --gpu-bandwidth"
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
    """Write the plan for people to read: the verdict first, and then a titled section for each part of the plan."""
    footprint, duration = plan.footprint, plan.duration
    sections = [
        list(_describe_verdict(plan)),
        _labelled("Run", _describe_run(plan, gpu_title)),
        _table("Memory on each GPU (simulated)", footprint.device, format_size),
        _table("Host memory on each node (simulated)", footprint.host, format_size),
        _table("Time of one step (estimated)", duration.parts if duration else {}, _format_time),
        _labelled("Speed and disk space (estimated)", _describe_cost(plan)),
    ]
    if footprint.fits:
        sections.append(["Settings that this plan uses, with each `auto` resolved", f"  {shlex.join(plan.settings)}"])
    sections.append(_describe_longest_row(plan))
    if plan.notes:
        sections.append(["Notes", *(f"  - {note}" for note in plan.notes)])
    return "\n\n".join("\n".join(section) for section in sections if section)


def _describe_verdict(plan: Plan) -> Iterator[str]:
    """Yield the lines on whether the run fits, and on other settings that would be faster or fit."""
    from ulysft.planning.advice import batch_changes

    model, fits = plan.model, plan.footprint.fits
    yield f"The run {'fits' if fits else 'does not fit'} in memory."
    yield f"It needs an estimated {plan.footprint.describe()}."
    if plan.fastest and plan.fastest.changes:
        outcome = "is faster" if fits else "fits"
        yield f"The run {outcome} with these overrides, at about {_format_time(plan.fastest.seconds)} per step:"
        yield f"  {' '.join(map(str, plan.fastest.changes))}"
    elif plan.ways_to_fit.overrides:
        yield "The run fits with these overrides:"
        yield f"  {' '.join(plan.ways_to_fit.overrides)}"
    if plan.ways_to_fit.nodes:
        world_size = plan.ways_to_fit.nodes * model.hardware.ranks_per_node
        changes = [f"train.sequence_parallel={world_size}", *batch_changes(replace(model, sp=world_size), model)]
        subject = "Alternatively, the run" if plan.ways_to_fit.overrides else "The run"
        yield f"{subject} fits on {plan.ways_to_fit.nodes} nodes with these overrides:"
        yield f"  {' '.join(map(str, changes))}"


def _describe_run(plan: Plan, gpu_title: str) -> dict[str, str]:
    """Return what the plan is for, by label."""
    from ulysft.planning.plan import describe_adapters_and_experts

    model = plan.model
    hardware, counts = model.hardware, model.param_counts
    nodes = format_count(hardware.world_size // hardware.ranks_per_node, "node")
    ranks = format_count(hardware.ranks_per_node, "GPU" if hardware.has_gpus else "CPU rank")
    trained = "all of them" if counts.trained == counts.total else f"of which {counts.trained:,} are"
    facts = {
        "Model": f"{model.pretrained.name}, in {model.precision}",
        "Parameters": f"{counts.total:,}, {trained} trained",
        **describe_adapters_and_experts(model, plan.footprint.memory),
        "Hardware": f"{nodes} of {ranks} ({gpu_title})" if hardware.has_gpus else f"{nodes} of {ranks}",
        "Parallelism": f"{hardware.world_size // model.sp} data parallel x {model.sp} sequence parallel",
        "Row length": f"up to {format_count(model.seq_len, 'token')}",
    }
    if plan.steps:
        steps, rows = format_count(plan.steps.max_steps, "step"), format_count(plan.steps.rows_per_step, "row")
        facts["Steps"] = f"{steps}, with {rows} per step"
    return facts


def _describe_cost(plan: Plan) -> dict[str, str]:
    """Return the speed and the total time, as far as these are known, and the disk space."""
    gpus = plan.model.hardware.world_size
    facts = {}
    if plan.tokens_per_second is not None and plan.footprint.fits:
        per_gpu = f", or {plan.tokens_per_second / gpus:,.0f} for each GPU" if gpus > 1 else ""
        facts["Speed"] = f"about {plan.tokens_per_second:,.0f} tokens per second{per_gpu}"
    if plan.total_seconds is not None:
        total = f"about {_format_time(plan.total_seconds)}, or {plan.total_seconds / 3600 * gpus:,.1f} GPU hours"
        facts["Total time"] = f"{total} (without start-up, evaluations and saves)"
    if plan.reference_seconds is not None:
        label = "Teacher" if plan.model.teacher else "Reference"
        facts[label] = f"about {_format_time(plan.reference_seconds)} of that total, before the first step"
    facts["Checkpoint"] = f"{format_size(plan.storage.checkpoint)} each"
    facts["Disk space"] = f"up to {format_size(plan.disk_bytes)} in {plan.model.config.output_dir}"
    if parts := [f"{format_size(size)} for {part}" for part, size in plan.storage_of_task.items()]:
        facts["Disk space"] += f", including {' and '.join(parts)}"
    return facts


def _describe_longest_row(plan: Plan) -> list[str]:
    longest = plan.longest_row
    if not longest.tokens:
        return ["Longest row that fits: none. With these settings, even a short row needs too much memory."]
    heading = f"Longest row that fits: {format_count(longest.tokens, 'token')}, with these overrides"
    return [heading, f"  {shlex.join(longest.settings)}"]


def _labelled(title: str, facts: Mapping[str, str]) -> list[str]:
    return [title, *(f"  {label + ':':14}{fact}" for label, fact in facts.items())]


def _table(title: str, parts: Mapping[str, float], format_value: Callable[[float], str]) -> list[str]:
    """Return the lines of a table: the title, each part with its meaning, and the total. No parts give no table."""
    if not parts:
        return []
    lines = [title]
    for key, value in [*parts.items(), ("total", sum(parts.values()))]:
        label, meaning = _PARTS.get(key, (key, ""))
        lines.append(f"  {label:26}{format_value(value):>12}   {meaning}".rstrip())
    return lines


def _format_time(seconds: float) -> str:
    return f"{seconds:.2f}s" if seconds < 10 else format_duration(seconds)
