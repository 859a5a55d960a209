"""Says which modules have adapters or run in FP8, and how the experts run, for the plan and a run's summary."""

from ulysft.model.memory_config import MemoryConfig
from ulysft.model.weight_formats import Unquantized
from ulysft.planning.memory import MemoryModel
from ulysft.units import format_size


def describe_adapters_and_experts(model: MemoryModel, memory: MemoryConfig) -> dict[str, str]:
    """Return each fact that applies to the run, by its label."""
    counts, routings = model.param_counts, model.model_spec.routings
    facts = {}
    if counts.adapted_modules or counts.adapts_experts:
        adapted = ", ".join([*counts.adapted_modules, *(["the routed experts"] if counts.adapts_experts else [])])
        facts["LoRA"] = f"on {adapted}"
        if routings and not counts.adapts_experts:
            facts["LoRA"] += "; not on the routed experts"

    if routings:
        details = [f"{routings[0].active} of {routings[0].experts} for each token"]
        if all(routing.cut for routing in routings):
            details.append(f"run in slices of {memory.experts_per_slice}")
        if weight_format := counts.expert_format:
            form = "unquantized" if weight_format == Unquantized() else f"in {weight_format.title}"
            details.append(f"frozen and held {form} ({format_size(counts.packed_bytes(model.dtype))})")
        facts["Experts"] = ", ".join(details)
    if model.router_aux_loss:
        facts["Routers"] = f"the load-balancing loss is on, with a weight of {model.router_aux_loss:g}"
    if memory.fp8:
        share = sum(layer.in_fp8 for layer in counts.layers) / sum(layer.active for layer in counts.layers)
        facts["FP8"] = f"in {share:.0%} of the layers' matrix products"
        if not share:
            facts["FP8"] += ", so train.precision=fp8 has no effect"
    return facts
