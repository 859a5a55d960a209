"""Translates the LoRA keys, which the two trainers name almost alike."""

from ulysft.recipes.translation import RecipeSection

LORA_KEYS = (
    *("lora_r", "lora_alpha", "lora_dropout", "lora_target_modules", "lora_target_linear", "lora_modules_to_save"),
    *("use_rslora", "peft_use_rslora"),
)
# PEFT adapts these modules of Llama, Mistral, Qwen and Gemma if it is given none.
_PEFT_DEFAULT_MODULES = ["q_proj", "v_proj"]


def translate_lora(recipe: RecipeSection, defaults: dict[str, float]) -> None:
    """Translate the keys of a new adapter. `defaults` has the trainer's defaults for `r`, `alpha` and `dropout`."""
    translation = recipe.translation
    for name, value_type in (("r", int), ("alpha", int | float), ("dropout", float)):
        key = f"lora_{name}"
        if name not in defaults and not recipe.has(key):
            recipe.refuse(key, f"It is missing, and {translation.trainer} has no default for it.", "Add it.")
        recipe.copy(key, f"lora.{name}", value_type, default=defaults.get(name))
    recipe.copy(recipe.spelling("use_rslora", "peft_use_rslora"), "lora.use_rslora", bool)
    recipe.copy("lora_modules_to_save", "lora.modules_to_save", list[str])
    _translate_target_modules(recipe)

    if translation.trains_on_pairs and recipe.get("disable_dropout", bool, True):
        reason = f"{translation.trainer} turns all dropout off when it trains on preference pairs."
        translation.unset("lora.dropout", reason)


def _translate_target_modules(recipe: RecipeSection) -> None:
    translation = recipe.translation
    modules = recipe.get("lora_target_modules", str | list[str]) or []
    if recipe.get("lora_target_linear", bool):
        names = [modules] if isinstance(modules, str) else modules
        recipe.translate("lora_target_linear", "lora.target_modules", ["all-linear", *names] if names else "all-linear")
    elif modules:
        # TRL passes a list of one entry to PEFT as a string, which may be `all-linear` or a regular expression.
        is_one_entry = translation.trainer == "TRL" and isinstance(modules, list) and len(modules) == 1
        recipe.translate("lora_target_modules", "lora.target_modules", modules[0] if is_one_entry else modules)
    else:
        translation.set_default("lora.target_modules", _PEFT_DEFAULT_MODULES)
        translation.note_difference(
            "The recipe leaves LoRA's modules to PEFT, which chooses q_proj and v_proj for Llama, Mistral, Qwen and "
            "Gemma. For a different model, check lora.target_modules."
        )


def leave_out_lora(recipe: RecipeSection, reason: str) -> None:
    for name in LORA_KEYS:
        recipe.leave_out(name, reason)
