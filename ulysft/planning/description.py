"""Says which modules have adapters, and how the routed experts run, for both the plan and a run's summary."""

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
            facts["LoRA"] += "; not on the routed experts (add `experts` to lora.target_modules)"

    if routings:
        details = [f"{routings[0].active} of {routings[0].experts} for each token"]
        if all(routing.cut for routing in routings):
            details.append(f"run in slices of {memory.experts_per_slice}")
        if weight_format := counts.expert_format:
            form = "unquantized" if weight_format == Unquantized() else f"in {weight_format.title}"
            details.append(f"frozen and held {form} ({format_size(counts.packed_bytes(model.dtype))})")
        facts["Experts"] = ", ".join(details)
    if model.router_aux_loss:
        facts["Routers"] = f"trained with the load-balancing loss, at a weight of {model.router_aux_loss:g}"
    return facts
