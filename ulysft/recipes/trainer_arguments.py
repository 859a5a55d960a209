"""Translates the keys that both trainers hand to Transformers' `TrainingArguments`, under nearly the same names."""

import math
import re

from pydantic import PositiveFloat

from ulysft.recipes.translation import RecipeSection

_LR_SCHEDULES = {
    **dict.fromkeys(("cosine", "cosine_with_min_lr", "cosine_warmup_with_min_lr"), "cosine"),
    **dict.fromkeys(("constant", "constant_with_warmup"), "constant"),
    "linear": "linear",
}
# Other optimizers have "adamw" in their names too, such as `schedule_free_adamw`, but compute different updates.
_ADAMW = re.compile(r"(paged_|ao_|optimi_)?adamw(_\w+)?")
_QUANTIZED_STATES = re.compile(r".*(4bit|8bit|fp8)")
_LOGGERS = ("tensorboard", "wandb", "mlflow")
_TRAINER_SEED = 42


def translate_run_length(recipe: RecipeSection, epochs_key: str, default_epochs: int) -> None:
    max_steps = recipe.get("max_steps", int, 0)
    if max_steps > 0:
        recipe.translate("max_steps", "train.max_steps", max_steps)
        recipe.leave_out(epochs_key, "It is overridden by max_steps.")
    else:
        recipe.leave_out("max_steps", "Its value turns the limit off.")
        recipe.copy(epochs_key, "train.epochs", int | float, default=default_epochs)
    recipe.copy("seed", "train.seed", default=_TRAINER_SEED)


def translate_optimizer(recipe: RecipeSection, optimizer_key: str, default_lr: float | None) -> None:
    """Translate the optimizer and its arguments. Apart from the learning rate, their defaults are the same as ours."""
    optimizer = recipe.get(optimizer_key, str, "adamw")
    if not _ADAMW.fullmatch(optimizer):
        fix = "Change it to adamw_torch, and choose a learning rate that suits AdamW."
        recipe.refuse(optimizer_key, f"ulysft's only optimizer is AdamW, and not {optimizer}.", fix)
    elif _QUANTIZED_STATES.fullmatch(optimizer):
        reason = "ulysft uses AdamW with fp32 states, which it partitions or offloads instead of quantizing them."
        recipe.leave_out(optimizer_key, reason)
    else:
        recipe.leave_out(optimizer_key, "ulysft always uses AdamW.")

    recipe.copy("learning_rate", "train.lr", float, default=default_lr)
    recipe.copy("weight_decay", "train.weight_decay", float)
    recipe.copy("max_grad_norm", "train.max_grad_norm", float)
    recipe.copy("router_aux_loss_coef", "train.router_aux_loss", float)
    recipe.copy("adam_epsilon", "train.adam_eps", float)
    if recipe.has("adam_beta1") or recipe.has("adam_beta2"):
        betas = [recipe.get("adam_beta1", float, 0.9), recipe.get("adam_beta2", float, 0.999)]
        recipe.translate("adam_beta1" if recipe.has("adam_beta1") else "adam_beta2", "train.adam_betas", betas)


def translate_lr_schedule(recipe: RecipeSection, schedule_key: str, default_schedule: str) -> None:
    """Translate the schedule and its warm-up. The caller fills in the warm-up if the recipe has none."""
    translation = recipe.translation
    schedule = recipe.get(schedule_key, str)
    if schedule in _LR_SCHEDULES:
        recipe.translate(schedule_key, "train.lr_schedule", _LR_SCHEDULES[schedule])
    elif schedule is not None:
        fix = f"Change it to one of {', '.join(_LR_SCHEDULES)}."
        recipe.refuse(schedule_key, f"ulysft has no {schedule} schedule.", fix)
    translation.set_default("train.lr_schedule", default_schedule)

    arguments = recipe.subsection("lr_scheduler_kwargs")
    arguments.copy("min_lr_rate", "train.min_lr_ratio", float)
    if translation.settings.get("train.lr") and (min_lr := arguments.get("min_lr", float)):
        arguments.translate("min_lr", "train.min_lr_ratio", round(min_lr / translation.settings["train.lr"], 12))

    if schedule == "constant":
        translation.settings["train.warmup_steps"] = 0
        for name in ("warmup_steps", "warmup_ratio"):
            recipe.leave_out(name, "Transformers' constant schedule has no warm-up.")
    else:
        _translate_warmup(recipe)


def _translate_warmup(recipe: RecipeSection) -> None:
    steps = recipe.get("warmup_steps", int | float)
    if not steps and recipe.has("warmup_ratio"):
        recipe.leave_out("warmup_steps", "It is overridden by warmup_ratio.")
        recipe.copy("warmup_ratio", "train.warmup_ratio", float)
    elif steps is not None:
        recipe.leave_out("warmup_ratio", "It is overridden by warmup_steps.")
        # Transformers reads a number below 1 as a fraction of the run.
        recipe.translate("warmup_steps", "train.warmup_ratio" if 0 < steps < 1 else "train.warmup_steps", steps)


def translate_precision(recipe: RecipeSection) -> None:
    """Translate `bf16` and `fp16`. Both trainers use bf16 by default where the GPU has it, as ulysft does."""
    bf16 = recipe.get("bf16", bool | str)
    if recipe.get("fp16", bool) and bf16 is not True:
        for name in ("fp16", "bf16"):
            recipe.leave_out(name, "ulysft has no fp16. It uses bf16 on a GPU that supports it, and otherwise fp32.")
        return
    recipe.leave_out("fp16", "ulysft never uses fp16.")
    if isinstance(bf16, bool):
        recipe.translate("bf16", "train.precision", "bf16" if bf16 else "fp32")
    elif bf16 in ("auto", "full"):
        recipe.translate("bf16", "train.precision", "auto")
    elif bf16 is not None:
        recipe.refuse("bf16", "Its value is not valid.", "Expected true, false or auto.")


def translate_saving(recipe: RecipeSection) -> None:
    _translate_interval(recipe, "train.save_every", "save_strategy", "save_steps", "saves_per_epoch")
    recipe.copy("save_total_limit", "train.keep_checkpoints", int)
    if isinstance(recipe.get("resume_from_checkpoint"), str):
        reason = f"ulysft cannot resume a checkpoint of {recipe.translation.trainer}, so the run would start afresh."
        fix = "To continue from its weights, remove this key, and name the checkpoint as the model or the adapter."
        recipe.refuse("resume_from_checkpoint", reason, fix)
    else:
        recipe.leave_out("resume_from_checkpoint", "Running the same command again always resumes the run.")


def translate_evaluation(recipe: RecipeSection) -> None:
    """Translate when the run evaluates, and how it selects the best model. The data must be translated first."""
    strategy_key = recipe.spelling("eval_strategy", "evaluation_strategy")
    best_model_keys = ("load_best_model_at_end", "metric_for_best_model", "greater_is_better")
    if not recipe.translation.has_eval_data:
        schedule_keys = (strategy_key, "eval_steps", "evals_per_epoch", "eval_on_start")
        for name in (*schedule_keys, "early_stopping_patience", *best_model_keys):
            recipe.leave_out(name, "The recipe evaluates on no data.")
        return
    _translate_interval(recipe, "train.eval_every", strategy_key, "eval_steps", "evals_per_epoch")
    recipe.copy("eval_on_start", "train.eval_on_start", bool)
    if patience := recipe.get("early_stopping_patience", int):
        recipe.translate("early_stopping_patience", "train.patience", patience)
    if not recipe.get("load_best_model_at_end", bool) and not patience:
        for name in best_model_keys:
            recipe.leave_out(name, "The recipe does not select a best model.")
        return

    metric = recipe.get("metric_for_best_model", str, "loss").removeprefix("eval_")
    if metric != "loss":
        fix = "Change it to loss, and then set train.keep_best to one of the metrics that ulysft logs."
        recipe.refuse("metric_for_best_model", f"ulysft would select the best model by its loss, not by {metric}.", fix)
    recipe.leave_out("greater_is_better", "ulysft knows in which direction each metric improves.")
    recipe.translation.settings["train.keep_best"] = "loss"
    recipe.translation.note_difference("The best model is exported to best/ in output_dir, and the last one to final/.")


def _translate_interval(recipe: RecipeSection, setting: str, strategy_key: str, steps_key: str, count_key: str) -> None:
    """Translate how often to save or to evaluate. `count_key` is Axolotl's number of times in an epoch."""
    translation = recipe.translation
    strategy = recipe.get(strategy_key, bool | str)
    steps = recipe.get(steps_key, PositiveFloat)
    times_per_epoch = recipe.get(count_key, int)
    max_steps = translation.settings.get("train.max_steps")

    if strategy in (False, "no"):  # YAML reads an unquoted `no` as false.
        recipe.translate(strategy_key, setting, None)
        for name in (steps_key, count_key):
            recipe.leave_out(name, f"It is overridden by {strategy_key}.")
    elif (strategy == "epoch" or times_per_epoch) and not translation.settings.get("data.streaming"):
        recipe.translate(count_key if times_per_epoch else strategy_key, setting, "epoch")
        recipe.leave_out(steps_key, "The recipe also gives an interval in epochs.")
        if times_per_epoch and times_per_epoch > 1:
            translation.note_difference(
                f"{setting} is once an epoch, and not {times_per_epoch} times. For more, set it to a number of steps."
            )
    elif steps and steps >= 1:
        recipe.translate(steps_key, setting, int(steps))
    elif steps and max_steps:  # Transformers reads a number below 1 as a fraction of the run.
        recipe.translate(steps_key, setting, math.ceil(steps * max_steps))
    else:
        for name in (strategy_key, steps_key, count_key):
            recipe.leave_out(name, f"The recipe gives no fixed number of steps, so {setting} keeps its default.")


def translate_loggers(recipe: RecipeSection, key: str, names: list[str]) -> None:
    """Set `train.report_to` to the trackers that ulysft has among `names`, which come from `key`."""
    recipe.translate(key, "train.report_to", [name for name in _LOGGERS if name in names])
    if other_names := [name for name in names if name not in (*_LOGGERS, "none")]:
        recipe.translation.note_difference(
            f"Nothing is reported to {' or '.join(other_names)}. train.report_to takes {', '.join(_LOGGERS)}."
        )
