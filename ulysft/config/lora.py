"""The LoRA settings as they apply to a task's head."""

from ulysft.config.schema import Config, LoraSettings
from ulysft.errors import UserError

EXPERTS = "experts"  # in `lora.target_modules`: the routed experts


def lora_in_effect(config: Config) -> tuple[LoraSettings, list[str]]:
    """Without what a model with a score head has no use for, and a note on each key that named it."""
    lora, task = config.lora, config.get_task()
    if lora.r and lora.dropout and EXPERTS in lora.target_names():
        problem = f"lora.dropout is {lora.dropout}, but PEFT has no dropout for adapters on routed experts."
        raise UserError(problem, "Set lora.dropout=0, or take experts out of lora.target_modules.")
    if not lora.r or not task.has_score_head:
        return lora, []
    why = f"task={config.task} has a score head in place of lm_head, and that is always trained whole"
    changes, notes = {}, []
    for key, names, unused in (
        ("target_modules", lora.target_names(), ("lm_head", "score")),
        ("modules_to_save", lora.modules_to_save, ("lm_head",)),
    ):
        if ignored := [name for name in names if name.rpartition(".")[2] in unused]:
            changes[key] = [name for name in names if name not in ignored]
            notes.append(f"Ignoring {' and '.join(ignored)} in lora.{key}: {why}.")
    if changes.get("target_modules") == []:
        hint = "Name the layers' modules, or set it to all-linear."
        raise UserError(f"lora.target_modules names only the head, but {why}.", hint)
    if (pattern := lora.target_pattern()) and "lm_head" in pattern.pattern:
        notes.append(f"Ignoring lm_head in lora.target_modules: {why}.")
    return lora.model_copy(update=changes), notes
