"""Fits the LoRA settings to the task's output head."""

from ulysft.config.schema import Config, LoraSettings
from ulysft.errors import UserError

EXPERTS = "experts"  # In `lora.target_modules`, this name stands for the routed experts.


def lora_in_effect(config: Config) -> tuple[LoraSettings, list[str]]:
    """Return the LoRA settings that apply to the run, and notes for the user on what was left out of them.

    Settings that were written for a language model often name `lm_head`. A model with a score head has none, so for
    such a task those entries are ignored.
    """
    lora = config.lora
    if not lora.r:
        return lora, []
    if lora.dropout and EXPERTS in lora.target_names():
        problem = f"lora.dropout is {lora.dropout}, but PEFT has no dropout for adapters on routed experts."
        raise UserError(problem, "Set lora.dropout=0, or remove experts from lora.target_modules.")
    if not config.get_task().has_score_head:
        return lora, []
    reason = f"task={config.task} replaces lm_head with a score head, which is always trained in full"
    return _without_head_modules(lora, reason)


def _without_head_modules(lora: LoraSettings, reason: str) -> tuple[LoraSettings, list[str]]:
    """Take the output head out of the lists of modules, with a note for each list that named it."""
    changes: dict[str, list[str]] = {}
    notes: list[str] = []

    def remove_heads(key: str, modules: list[str], head_names: tuple[str, ...]) -> None:
        ignored = [module for module in modules if module.rpartition(".")[2] in head_names]
        if ignored:
            changes[key] = [module for module in modules if module not in ignored]
            notes.append(f"Ignoring {' and '.join(ignored)} in lora.{key}: {reason}.")

    remove_heads("target_modules", lora.target_names(), ("lm_head", "score"))
    remove_heads("modules_to_save", lora.modules_to_save, ("lm_head",))
    if changes.get("target_modules") == []:
        hint = "Set lora.target_modules=all-linear, or list modules of the layers, such as q_proj."
        raise UserError(f"lora.target_modules lists only the output head, but {reason}.", hint)
    pattern = lora.target_pattern()
    if pattern and "lm_head" in pattern.pattern:
        notes.append(f"Ignoring lm_head in lora.target_modules: {reason}.")
    return lora.model_copy(update=changes), notes
