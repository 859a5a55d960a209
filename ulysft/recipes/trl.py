"""Translates a recipe for `trl sft`, `trl dpo` or `trl reward`. The defaults are those of TRL 1.20."""

from ulysft.config.data_settings import RECORD_FIELDS
from ulysft.data.formats.field_names import CONVERSATION_FIELDS
from ulysft.data.sources.find import first_local_record
from ulysft.recipes import sources, trainer_arguments
from ulysft.recipes.accelerate import translate_launch
from ulysft.recipes.lora import leave_out_lora, translate_lora
from ulysft.recipes.preference import translate_dpo_loss
from ulysft.recipes.sources import DataFiles, Dataset, Source
from ulysft.recipes.translation import RecipeSection

_DEFAULT_LEARNING_RATES = {"sft": 2e-5, "pretrain": 2e-5, "dpo": 1e-6, "reward": 1e-4}
IMPORTED_TASKS = list(_DEFAULT_LEARNING_RATES)
_DEFAULT_MAX_LENGTH = 1024
_SUPERVISED_LOSSES = ("nll", "chunked_nll")
_DPO_KEYS = ("beta", "loss_weights", "rpo_alpha", "precompute_ref_log_probs", "max_prompt_length")


def translate(recipe: RecipeSection, task: str | None) -> None:
    """Translate all keys that have an equivalent. `task` is None unless the user has named it."""
    translation = recipe.translation
    translation.settings["task"] = task or _infer_task(recipe)
    recipe.copy("output_dir", "output_dir", str)
    _translate_model(recipe)
    _translate_loss(recipe)

    trainer_arguments.translate_run_length(recipe, "num_train_epochs", default_epochs=3)
    trainer_arguments.translate_optimizer(recipe, "optim", _DEFAULT_LEARNING_RATES[translation.task])
    trainer_arguments.translate_lr_schedule(recipe, "lr_scheduler_type", default_schedule="linear")
    if "train.warmup_ratio" not in translation.settings:
        translation.set_default("train.warmup_steps", 0)
    trainer_arguments.translate_precision(recipe)
    recipe.copy("per_device_train_batch_size", "train.micro_batch_size", int, default=8)
    recipe.copy("gradient_accumulation_steps", "train.grad_accum", int)

    _translate_datasets(recipe)
    _translate_rows(recipe)
    trainer_arguments.translate_saving(recipe)
    trainer_arguments.translate_evaluation(recipe)
    if loggers := recipe.get("report_to", str | list[str]):
        trainer_arguments.translate_loggers(recipe, "report_to", [loggers] if isinstance(loggers, str) else loggers)
    translate_launch(recipe)


def _infer_task(recipe: RecipeSection) -> str:
    has_preference_loss = recipe.values.get("loss_type") not in (None, "dft", *_SUPERVISED_LOSSES)
    if has_preference_loss or any(recipe.has(name) for name in _DPO_KEYS):
        task = "dpo"
    elif recipe.has("center_rewards_coefficient") or recipe.values.get("lora_task_type") == "SEQ_CLS":
        task = "reward"
    else:
        task = "sft"
    recipe.translation.note_difference(
        f"A TRL recipe does not name its task. If this one is not for `trl {task}`, import it again with --task."
    )
    return task


def _translate_model(recipe: RecipeSection) -> None:
    recipe.copy("model_name_or_path", "model.name", str)
    recipe.copy("model_revision", "model.revision", str)
    template_path = recipe.get("chat_template_path", str, "")
    if template_path.endswith((".jinja", ".j2")):
        recipe.translate("chat_template_path", "model.chat_template", template_path)
    elif template_path:
        reason = "ulysft cannot take the chat template and the special tokens from another tokenizer."
        fix = "Save the template as a .jinja file and name that file. Then list its new tokens in model.add_tokens."
        recipe.refuse("chat_template_path", reason, fix)

    recipe.copy("load_in_4bit", "model.load_in_4bit", bool)
    if recipe.get("use_peft", bool):
        translate_lora(recipe, defaults={"r": 16, "alpha": 32, "dropout": 0.05})
    else:
        leave_out_lora(recipe, "Without `use_peft: true`, TRL trains no adapter.")


def _translate_loss(recipe: RecipeSection) -> None:
    if recipe.translation.task == "dpo":
        recipe.copy("beta", "dpo.beta", float)
        translate_dpo_loss(recipe, "loss_type", "loss_weights")
    elif recipe.get("loss_type", default="nll") in _SUPERVISED_LOSSES:
        recipe.leave_out("loss_type", "This is the loss that ulysft computes.")
    else:
        recipe.refuse("loss_type", "ulysft has no such loss for this task.", "For a DPO recipe, pass --task dpo.")


def _translate_datasets(recipe: RecipeSection) -> None:
    translation = recipe.translation
    streaming_key = "streaming" if recipe.has("datasets") else "dataset_streaming"
    if recipe.get(streaming_key, bool):
        recipe.translate(streaming_key, "data.streaming", True)

    train: list[Dataset] = []
    evaluation: list[Dataset] = []
    if entries := recipe.entries("datasets"):
        train = [_read_mixture_entry(entry, is_only_entry=len(entries) == 1) for entry in entries]
        sources.translate_holdout(recipe, "test_split_size")
        for name in ("dataset_name", "dataset_config", "dataset_train_split", "dataset_test_split"):
            recipe.leave_out(name, "It is overridden by datasets.")
    elif path := recipe.get("dataset_name", str):
        subset = recipe.get("dataset_config", str)
        train_split = recipe.get("dataset_train_split", str, "train")
        train = [Dataset(recipe, path, train_split, "dataset_train_split", subset)]
        strategy = recipe.values.get(recipe.spelling("eval_strategy", "evaluation_strategy"))
        if strategy and strategy != "no":
            test_split = recipe.get("dataset_test_split", str, "test")
            evaluation = [Dataset(recipe, path, test_split, "dataset_test_split", subset)]
        else:
            recipe.leave_out("dataset_test_split", "Without eval_strategy, TRL does not evaluate.")

    train_sources = [source for dataset in train for source in dataset.to_sources(for_training=True)]
    eval_sources = [source for dataset in evaluation for source in dataset.to_sources(for_training=False)]
    if not translation.trains_on_pairs:
        _translate_supervision(recipe, [*train_sources, *eval_sources])
    sources.set_sources(translation, train_sources, eval_sources)


def _read_mixture_entry(entry: RecipeSection, *, is_only_entry: bool) -> Dataset:
    dataset = Dataset(
        entry,
        path=entry.get("path", str, ""),
        split=entry.get("split", str, "train"),
        subset=entry.get("name", str),
        data_files=entry.get("data_files", DataFiles),
        data_dir=entry.get("data_dir", str),
    )
    # Mapping a field to itself makes ulysft prefer the record format that has this field.
    if columns := {name: name for name in entry.get("columns", list[str], []) if name in RECORD_FIELDS}:
        dataset.settings["columns"] = columns
    if entry.has("columns"):
        entry.translation.note_difference(
            f"The columns that {entry.key('columns')} does not list are still read. If `ulysft inspect` shows one of "
            "them in an example, add it to data.ignore_fields."
        )
    if is_only_entry:
        entry.leave_out("fraction", "The only dataset of a mixture is read in full.")
    elif entry.has("fraction"):
        reason = "It is a share of the mixture, whereas ulysft's weights count the passes over each source."
        fix = "Pass --ignore, and give each source a weight: the records that you want from it, divided by all it has."
        entry.refuse("fraction", reason, fix)
    return dataset


def _translate_supervision(recipe: RecipeSection, all_sources: list[Source]) -> None:
    """Translate which tokens are trained on. In TRL that depends on the format of the records."""
    translation = recipe.translation
    text_field = recipe.get("dataset_text_field", str, "text")
    # Recipes for conversations often spell out the default, so only another name shows that the data is plain text.
    is_plain_text = text_field not in ("text", *CONVERSATION_FIELDS)
    if is_plain_text:
        for source in all_sources:
            source["columns"] = source.get("columns", {}) | {"text": text_field}
    if translation.task == "pretrain":
        return
    translation.set_default("data.marker", None)  # TRL trains on all of a record's `text`.
    translation.set_default("data.turns", "whole")

    completion_only = recipe.get("completion_only_loss", bool)
    assistant_only = recipe.get("assistant_only_loss", bool)
    if completion_only is False and not assistant_only and not is_plain_text:
        reason = "TRL then trains on the prompts too, but ulysft trains only on the completions."
        recipe.refuse("completion_only_loss", reason, "Join each prompt and its completion in a `text` field.")
    elif not (assistant_only or is_plain_text) and _may_train_on_user_turns(all_sources, completion_only):
        reason = (
            "Without `assistant_only_loss: true`, TRL trains on all turns of a conversation, but ulysft trains only on "
            "the assistant's."
        )
        fix = (
            "Nothing changes for records with `text`, or with `prompt` and `completion`, so pass --ignore for those. "
            "For preference pairs, pass --task."
        )
        recipe.refuse("assistant_only_loss", reason, fix)
    else:
        for name in ("completion_only_loss", "assistant_only_loss"):
            recipe.leave_out(name, "ulysft always trains only on the completion, or on the assistant's turns.")


def _may_train_on_user_turns(all_sources: list[Source], completion_only: bool | None) -> bool:
    """Whether the records may be whole conversations. Only a local dataset is opened to find out."""
    for source in all_sources:
        fields = first_local_record(source["path"]).keys()
        if "input_ids" in fields or {"prompt", "completion"} <= fields:
            continue
        if not fields.isdisjoint(CONVERSATION_FIELDS):  # TRL does not apply completion_only_loss to these.
            return True
        if "text" not in fields and not completion_only:
            return True
    return False


def _translate_rows(recipe: RecipeSection) -> None:
    """Translate the length limit, the packing and the order of the examples."""
    translation = recipe.translation
    recipe.copy("packing", "data.packing", bool, default=False)
    if translation.task == "pretrain":
        recipe.leave_out("packing_strategy", "ulysft joins the documents, and cuts the result into rows.")
        translation.note_difference("A long document continues in the next row, and attention never crosses documents.")
    elif translation.settings.get("data.packing") and recipe.get("packing_strategy", str, "bfd") not in ("bfd", "ffd"):
        reason = "It splits examples between rows, which ulysft does only with plain text."
        recipe.refuse("packing_strategy", reason, "For plain text, pass --task pretrain. Otherwise change it to bfd.")
    else:
        recipe.leave_out("packing_strategy", "When ulysft packs, it keeps each example in one piece.")

    length_key = recipe.spelling("max_length", "max_seq_length")
    if length_key in recipe.values and not recipe.has(length_key):
        recipe.leave_out("truncation_mode", f"{length_key} is null, so nothing is truncated.")
    else:
        sources.translate_length_limit(recipe, length_key, _DEFAULT_MAX_LENGTH)
        _translate_truncation(recipe)

    is_sequential = recipe.get("train_sampling_strategy", str) == "sequential"
    if is_sequential and not recipe.get("shuffle_dataset", bool):
        recipe.translate("train_sampling_strategy", "data.shuffle", False)
    else:
        for name in ("train_sampling_strategy", "shuffle_dataset"):
            recipe.leave_out(name, "ulysft shuffles the rows in each epoch.")


def _translate_truncation(recipe: RecipeSection) -> None:
    translation = recipe.translation
    keeps_end = recipe.get("truncation_mode", str) == "keep_end"
    if translation.task == "pretrain":
        recipe.leave_out("truncation_mode", "No document is too long for pretraining.")
    elif translation.task == "reward":
        translation.set_default("data.overlong", "drop")
    elif keeps_end:
        recipe.translate("truncation_mode", "data.overlong", "trim_context")
    else:
        sources.refuse_overlong_examples(translation)
