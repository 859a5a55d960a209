"""Translates an Axolotl recipe. `axolotl_datasets` has the part for its datasets."""

import math

from pydantic import PositiveInt

from ulysft.recipes import sources, trainer_arguments
from ulysft.recipes.axolotl_datasets import translate_datasets
from ulysft.recipes.ds_json import translate_ds_json
from ulysft.recipes.lora import leave_out_lora, translate_lora
from ulysft.recipes.other_keys import WRITE_GRPO_SETTINGS
from ulysft.recipes.preference import translate_dpo_loss
from ulysft.recipes.translation import RecipeSection

_DEFAULT_SEQUENCE_LEN = 512
# These plugins only provide faster kernels or evaluations. Any other may change the model or the loss.
_HARMLESS_PLUGINS = ("CutCrossEntropyPlugin", "LigerPlugin", "KernelsPlugin", "LMEvalPlugin", "SwanLabPlugin")


def translate(recipe: RecipeSection) -> None:
    """Translate all keys that have an equivalent."""
    translation = recipe.translation
    _translate_task(recipe)
    recipe.copy("output_dir", "output_dir", str)
    _translate_model(recipe)
    _translate_tokens(recipe)
    _translate_adapter(recipe)
    _check_plugins(recipe)

    trainer_arguments.translate_run_length(recipe, "num_epochs", default_epochs=1)
    trainer_arguments.translate_optimizer(recipe, "optimizer", default_lr=None)  # Axolotl requires a learning rate.
    _translate_lr_schedule(recipe)
    trainer_arguments.translate_precision(recipe)
    if recipe.get("float32", bool):
        recipe.translate("float32", "train.precision", "fp32")
    _translate_batch_size(recipe)

    has_plain_text = translate_datasets(recipe)
    _translate_rows(recipe, has_plain_text=has_plain_text)
    trainer_arguments.translate_saving(recipe)
    trainer_arguments.translate_evaluation(recipe)
    _translate_loggers(recipe)
    translate_ds_json(recipe, "deepspeed")
    if translation.task == "reward" and recipe.values.get("num_labels") == 1:
        recipe.leave_out("num_labels", "A reward model always has one output.")


def _translate_task(recipe: RecipeSection) -> None:
    """Set the task. `translate_datasets` changes it to pretraining if all the data is plain text."""
    settings = recipe.translation.settings
    method = recipe.get("rl", bool | str)
    if not method:
        settings["task"] = "reward" if recipe.get("reward_model", bool) else "sft"
        return
    settings["task"] = "dpo"
    if method == "ipo":
        recipe.translate("rl", "dpo.loss", "ipo")
    elif method == "grpo":
        recipe.refuse("rl", "Recipes for GRPO are not imported.", WRITE_GRPO_SETTINGS)
    elif method != "dpo":
        recipe.refuse("rl", f"ulysft has no {method} task.", "If the data has preference pairs, change it to dpo.")
    recipe.copy(recipe.spelling("rl_beta", "dpo_beta"), "dpo.beta", float)
    recipe.subsection("trl").copy("beta", "dpo.beta", float)
    translate_dpo_loss(recipe, "dpo_loss_type", "dpo_loss_weights")


def _translate_model(recipe: RecipeSection) -> None:
    recipe.copy("base_model", "model.name", str)
    recipe.copy(recipe.spelling("revision_of_model", "model_revision"), "model.revision", str)
    recipe.copy("tokenizer_config", "model.tokenizer", str)
    if recipe.get("reinit_weights", bool):
        recipe.translate("reinit_weights", "model.init", "random")
    if recipe.get("base_model_config") in (None, recipe.values.get("base_model")):
        recipe.leave_out("base_model_config", "The config always comes with the model.")
    else:
        reason = "ulysft would use the config that comes with base_model."
        recipe.refuse("base_model_config", reason, "Put the values that differ into overrides_of_model_config.")

    _translate_config_overrides(recipe)


def _translate_config_overrides(recipe: RecipeSection) -> None:
    """Translate the changes to the model's config. Those that concern RoPE go to `model.rope`."""
    recipe.copy("rope_scaling", "model.rope", dict)
    overrides_key = recipe.spelling("overrides_of_model_config", "model_config")
    overrides = recipe.subsection(overrides_key)
    overrides.copy(overrides.spelling("rope_parameters", "rope_scaling"), "model.rope", dict)
    if theta := overrides.get("rope_theta", float):
        if rope := recipe.translation.settings.get("model.rope"):
            overrides.translate("rope_theta", "model.rope", rope | {"rope_theta": theta})
        else:
            reason = "ulysft changes it only together with the type of RoPE, which the recipe does not give."
            fix = "Add the model's rope_scaling beside it, which is {rope_type: default} if the model has none."
            overrides.refuse("rope_theta", reason, fix)

    other_names = [name for name in overrides.values if name not in overrides.read_names]
    if other_names:
        recipe.translate(overrides_key, "model.config", {name: overrides.get(name) for name in other_names})


def _translate_tokens(recipe: RecipeSection) -> None:
    special_tokens = recipe.subsection("special_tokens")
    tokens = [*recipe.get("tokens", list[str], []), *special_tokens.get("additional_special_tokens", list[str], [])]
    if tokens:
        recipe.translate("tokens", "model.add_tokens", tokens)


def _translate_adapter(recipe: RecipeSection) -> None:
    adapter = recipe.get("adapter", bool | str)
    if recipe.get("load_in_4bit", bool) or adapter == "qlora":
        recipe.translate("load_in_4bit", "model.load_in_4bit", True)
    recipe.copy("quantize_moe_experts", "model.quantize_experts", bool)
    if not adapter:
        reason = "Without `adapter`, Axolotl trains no adapter."
        leave_out_lora(recipe, reason)
        recipe.leave_out("lora_model_dir", reason)
        return
    if adapter not in ("lora", "qlora"):
        recipe.refuse("adapter", f"ulysft's only kind of adapter is LoRA, and not {adapter}.", "Change it to lora.")
    if adapter_folder := recipe.get("lora_model_dir", str):
        recipe.translate("lora_model_dir", "model.adapter", adapter_folder)
        leave_out_lora(recipe, "The adapter in lora_model_dir has its own rank and modules.")
    else:
        translate_lora(recipe, defaults={"dropout": 0.0})


def _check_plugins(recipe: RecipeSection) -> None:
    plugins = recipe.get("plugins", list[str], [])
    if unknown_plugins := [name for name in plugins if name.rpartition(".")[2] not in _HARMLESS_PLUGINS]:
        reason = f"ulysft cannot run {' or '.join(unknown_plugins)}, which may change the model or the loss."
        recipe.refuse("plugins", reason, "A custom task or a callback may be able to do the same.")
    else:
        recipe.leave_out("plugins", "These plugins provide only kernels or reports.")


def _translate_lr_schedule(recipe: RecipeSection) -> None:
    translation = recipe.translation
    trainer_arguments.translate_lr_schedule(recipe, "lr_scheduler", default_schedule="cosine")
    if translation.settings["train.lr_schedule"] == "cosine":
        recipe.copy("cosine_min_lr_ratio", "train.min_lr_ratio", float)
    else:
        recipe.leave_out("cosine_min_lr_ratio", "The schedule is not a cosine.")

    if "train.warmup_steps" in translation.settings or "train.warmup_ratio" in translation.settings:
        return
    # By default, Axolotl warms up for 3% of the steps, but for at most 100.
    if max_steps := translation.settings.get("train.max_steps"):
        translation.set_default("train.warmup_steps", min(int(0.03 * max_steps), 100))
    else:
        translation.set_default("train.warmup_ratio", 0.03)
        translation.note_difference(
            "Axolotl limits its default warm-up to 100 steps. If the run has over 3,333 steps, set "
            "train.warmup_steps=100."
        )


def _translate_batch_size(recipe: RecipeSection) -> None:
    """Keep the number of rows in a step the same as Axolotl's on the same number of GPUs."""
    translation = recipe.translation
    recipe.copy("micro_batch_size", "train.micro_batch_size", int, default=1)
    recipe.copy("gradient_accumulation_steps", "train.grad_accum", int)
    if "train.grad_accum" in translation.settings:
        recipe.leave_out("batch_size", "It is overridden by gradient_accumulation_steps.")
    elif rows_per_gpu := recipe.get("batch_size", int):
        micro_batch_size = translation.settings.get("train.micro_batch_size", 1)
        recipe.translate("batch_size", "train.grad_accum", rows_per_gpu // micro_batch_size)

    # The GPUs of a tensor-parallel group work on the same rows too, so they join the sequence-parallel group.
    context_key = recipe.spelling("context_parallel_size", "sequence_parallel_degree")
    group_size = math.prod(recipe.get(name, PositiveInt, 1) for name in (context_key, "tensor_parallel_size"))
    if recipe.has(context_key) or recipe.has("tensor_parallel_size"):
        recipe.translate(context_key, "train.sequence_parallel", group_size)
    # With `auto`, long rows would be shared by several GPUs, and a step would have fewer rows than in Axolotl.
    translation.set_default("train.sequence_parallel", 1)


def _translate_rows(recipe: RecipeSection, *, has_plain_text: bool) -> None:
    """Translate the length limit, the packing and the order of the examples."""
    translation = recipe.translation
    sources.translate_length_limit(recipe, "sequence_len", _DEFAULT_SEQUENCE_LEN)
    if translation.trains_on_pairs or not recipe.get("min_sample_len", int):
        recipe.leave_out("min_sample_len", "It leaves out no example in this recipe.")
    else:
        recipe.copy("min_sample_len", "data.min_length", int)
    if recipe.has("pretraining_dataset") and not recipe.get("sample_packing", bool):
        recipe.copy("pretraining_sample_concatenation", "data.packing", bool, default=True)
    else:
        recipe.copy("sample_packing", "data.packing", bool, default=False)
        recipe.leave_out("pretraining_sample_concatenation", "It is overridden by sample_packing.")

    strategy_key = "excess_length_strategy"
    strategy = recipe.get(strategy_key, str)
    if translation.task == "pretrain":
        recipe.leave_out(strategy_key, "No document is too long for pretraining.")
        if translation.settings.get("data.packing"):
            translation.note_difference(
                "Documents are cut at other places, because ulysft joins them end to end, and then cuts the rows."
            )
    elif strategy == "truncate" or has_plain_text or translation.task == "reward":
        sources.refuse_overlong_examples(translation)
    elif strategy is None:
        translation.set_default("data.overlong", "drop")
    else:
        recipe.translate(strategy_key, "data.overlong", "error" if strategy == "raise" else strategy)

    # Unless the data is streamed, Axolotl's sampler shuffles even the datasets that were merged in order.
    is_sequential = translation.settings.get("data.streaming") or recipe.get("curriculum_sampling", bool)
    if is_sequential and not recipe.get("shuffle_merged_datasets", bool, True):
        recipe.translate("shuffle_merged_datasets", "data.shuffle", False)
    else:
        for name in ("shuffle_merged_datasets", "curriculum_sampling"):
            recipe.leave_out(name, "ulysft shuffles the rows in each epoch.")


def _translate_loggers(recipe: RecipeSection) -> None:
    # Naming a project or an experiment turns its tracker on.
    is_used = {
        "tensorboard": recipe.get("use_tensorboard", bool),
        "wandb": recipe.get("use_wandb", bool) or recipe.has("wandb_project"),
        "mlflow": recipe.get("use_mlflow", bool) or recipe.has("mlflow_experiment_name"),
    }
    if names := [name for name, used in is_used.items() if used]:
        trainer_arguments.translate_loggers(recipe, f"use_{names[0]}", names)
