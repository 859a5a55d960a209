"""Translates Axolotl's datasets. Each has a `type`, which says how its records become a prompt and an answer."""

import os
from dataclasses import replace

from ulysft.recipes import alpaca, sources
from ulysft.recipes.sources import DataFiles, Dataset, Source
from ulysft.recipes.translation import RecipeSection

_PLAIN_TEXT_TYPES = ("completion", "pretrain")
_CHAT_TYPES = ("chat_template", "chat_template.default", "chat_template.argilla_chat", "bradley_terry.chat_template")
_USE_A_TRANSFORM = "Pass --ignore, and write a function for data.transform that builds the same prompts."

# These tables list what ulysft understands in a turn without being told. See "The keys of a turn" in the manual.
_TURN_KEYS = {
    "role": ("role", "from"),
    "content": ("content", "value", "text"),
    "training": ("train", "training", "loss", "loss_mask", "loss_weight", "weight"),
    "thinking": ("reasoning_content", "reasoning", "thinking"),
}
_ROLES = {
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "chatgpt", "model", "bot"),
    "system": ("system", "developer"),
    "tool": ("tool", "observation", "function", "ipython", "environment"),
}


def translate_datasets(recipe: RecipeSection) -> bool:
    """Translate the training and evaluation data, and the chat template. Returns whether any data is plain text."""
    translation = recipe.translation
    is_pretraining = recipe.has("pretraining_dataset")
    if is_pretraining:
        recipe.leave_out("datasets", "It is overridden by pretraining_dataset.")
    if recipe.get("streaming", bool) or is_pretraining:
        translation.settings["data.streaming"] = True
    train_entries = recipe.entries("pretraining_dataset" if is_pretraining else "datasets")
    eval_entries = recipe.entries("test_datasets")
    entries = [*train_entries, *eval_entries]
    if is_pretraining:
        for entry in train_entries:
            entry.values["type"] = entry.values.get("type") or "pretrain"

    is_plain_text = [entry.values.get("type") in _PLAIN_TEXT_TYPES for entry in entries]
    if translation.task == "sft" and entries and all(is_plain_text):
        translation.settings["task"] = "pretrain"
    train = [source for entry in train_entries for source in _sources_of(entry, for_training=True)]
    evaluation = [source for entry in eval_entries for source in _sources_of(entry, for_training=False)]
    sources.set_sources(translation, train, evaluation)
    sources.translate_holdout(recipe, "val_set_size")

    _translate_chat_template(recipe, [entry for entry in entries if entry.values.get("type") in _CHAT_TYPES])
    if translation.task == "sft" and recipe.get("train_on_inputs", bool):
        reason = "Axolotl then trains on the prompts too, but ulysft trains only on the answers."
        recipe.refuse("train_on_inputs", reason, "Join each prompt and its answer, and use `type: completion`.")
    else:
        recipe.leave_out("train_on_inputs", "It changes nothing in this recipe.")
    return any(is_plain_text)


def _sources_of(entry: RecipeSection, *, for_training: bool) -> list[Source]:
    path = entry.get("path", str, "")
    data_files = entry.get("data_files", DataFiles)
    is_local_folder = os.path.isdir(path)
    if data_files and is_local_folder:
        path = ""  # Axolotl does not look for the files inside a local folder, but in the current directory.
    dataset = Dataset(
        entry,
        path,
        split=entry.get("split", str, "train" if for_training or is_local_folder else "test"),
        revision=entry.get("revision", str),
        data_files=data_files,
        settings=_record_settings(entry),
    )
    subsets = entry.get("name", str | list[str])
    return [
        source
        for subset in (subsets if isinstance(subsets, list) else [subsets])
        for source in replace(dataset, subset=subset).to_sources(for_training=for_training)
    ]


def _record_settings(entry: RecipeSection) -> Source:
    """Return the settings with which ulysft reads the records as the dataset's `type` does."""
    translation = entry.translation
    dataset_type = entry.get("type", str | dict)
    settings: Source = {}
    columns = {}
    if dataset_type in _PLAIN_TEXT_TYPES:
        columns = _columns(entry, {"text": entry.spelling("field", "text_column")})
        if translation.task == "sft":
            settings["marker"] = None
    elif dataset_type in _CHAT_TYPES:
        columns = _columns(entry, {name: f"field_{name}" for name in ("messages", "tools", "chosen", "rejected")})
        # A `question` goes through the chat template whether it is a string or a list of turns.
        if dataset_type == "bradley_terry.chat_template":
            columns["question"] = "input"
        elif dataset_type == "chat_template.default" and "messages" in columns:
            columns["question"] = columns.pop("messages")
        _check_turns(entry)
    elif dataset_type == "alpaca":
        settings["transform"] = alpaca.TRANSFORM_NAME
    elif isinstance(dataset_type, dict) or dataset_type == "user_defined.default":
        owner = entry.subsection("type") if isinstance(dataset_type, dict) else entry
        columns = _custom_pair_columns(owner) if translation.trains_on_pairs else _custom_prompt_columns(owner)
    elif dataset_type not in (None, "", "passthrough.default"):  # Without a type, the records are used as they are.
        reason = f"ulysft does not have the prompt format {dataset_type}, and would detect the record format itself."
        entry.refuse("type", reason, _USE_A_TRANSFORM)
        columns = _columns(entry, {name: f"field_{name}" for name in ("messages", "chosen", "rejected")})
    if columns:
        settings["columns"] = columns
    return settings


def _columns(section: RecipeSection, keys: dict[str, str]) -> dict[str, str]:
    """Return entries for `data.columns`. `keys` maps each of our fields to the key that may rename it."""
    names = {field: section.get(key, str, field) for field, key in keys.items()}
    return {field: name for field, name in names.items() if name != field}


def _custom_prompt_columns(prompt_type: RecipeSection) -> dict[str, str]:
    """Translate a prompt format that the recipe defines. Only one that adds no text to the fields is exact."""
    _refuse_added_text(prompt_type, {"format": "{instruction}", "no_input_format": "{instruction}"})
    for name in ("system_prompt", "field_system"):
        if prompt_type.get(name):
            prompt_type.refuse(name, "ulysft would leave this system prompt out.", _USE_A_TRANSFORM)
    prompt_type.leave_out("system_format", "The prompt has no system prompt.")
    columns = {
        "prompt": prompt_type.get("field_instruction", str, "instruction"),
        "completion": prompt_type.get("field_output", str, "output"),
    }
    if "{input}" in str(prompt_type.values.get("format")):
        columns["context"] = prompt_type.get("field_input", str, "input")
    else:
        prompt_type.leave_out("field_input", "The format does not use this field.")
    return columns


def _custom_pair_columns(pair_type: RecipeSection) -> dict[str, str]:
    parts = ("prompt", "chosen", "rejected")
    _refuse_added_text(pair_type, {f"{part}_format": f"{{{part}}}" for part in parts})
    return _columns(pair_type, {part: f"field_{part}" for part in (*parts, "system")})


def _refuse_added_text(section: RecipeSection, plain_formats: dict[str, str]) -> None:
    for name, plain_format in plain_formats.items():
        if section.get(name, str, plain_format) != plain_format:
            section.refuse(name, "ulysft would join the fields without this format's text.", _USE_A_TRANSFORM)


def _check_turns(entry: RecipeSection) -> None:
    """Refuse the keys under which ulysft would read a turn differently, or train on other turns."""
    mappings = entry.subsection("message_property_mappings")
    for section, name, meaning in (
        (mappings, "role", "role"),
        (mappings, "content", "content"),
        (entry, "message_field_role", "role"),
        (entry, "message_field_content", "content"),
        (entry, "message_field_training", "training"),
        (entry, "field_thinking", "thinking"),
    ):
        known_keys = _TURN_KEYS[meaning]
        if section.get(name, str) in (None, *known_keys):
            section.leave_out(name, "ulysft recognizes this key of a turn.")
        else:
            reason = f"ulysft would not find it, because it looks only for {', '.join(known_keys)} in a turn."
            section.refuse(name, reason, "Pass --ignore, and rename the key in a function for data.transform.")

    roles = entry.get("roles", dict[str, list[str]], {})
    if unknown_roles := [name for role, names in roles.items() for name in names if name not in _ROLES.get(role, ())]:
        reason = f"ulysft does not read {' or '.join(unknown_roles)} as that role."
        entry.refuse("roles", reason, "Pass --ignore, and rename the roles in a function for data.transform.")
    else:
        entry.leave_out("roles", "ulysft recognizes these roles.")

    same_turns = "ulysft always trains on each assistant turn, and on the token that ends it."
    trained_roles = entry.get("roles_to_train", list[str], ["assistant"])
    if trained_roles and set(trained_roles) <= set(_ROLES["assistant"]):
        entry.leave_out("roles_to_train", same_turns)
    else:
        entry.refuse("roles_to_train", same_turns, "To skip an assistant turn, give it `train: false` in the data.")
    for name in ("train_on_eos", "train_on_eot"):
        if entry.get(name, default="turn") == "turn":
            entry.leave_out(name, same_turns)
        else:
            entry.refuse(name, same_turns, "Change it to turn.")


def _translate_chat_template(recipe: RecipeSection, chat_entries: list[RecipeSection]) -> None:
    """Translate the chat template, which a dataset may choose for itself in Axolotl. A run of ours has only one."""
    translation = recipe.translation
    if chat_entries and translation.task == "sft":
        translation.set_default("data.turns", "whole")
    for section in (recipe, *chat_entries):
        name = section.get("chat_template", str, "jinja")
        template = section.get("chat_template_jinja", str)
        if name == "jinja" and template:
            if translation.settings.get("model.chat_template", template) == template:
                section.translate("chat_template_jinja", "model.chat_template", template)
            else:
                reason = "ulysft uses one chat template for all the data."
                section.refuse("chat_template_jinja", reason, "Give all datasets the same template.")
            continue

        section.leave_out("chat_template_jinja", "It applies only to `chat_template: jinja`.")
        if name == "jinja" or name.startswith("tokenizer_default"):
            section.leave_out("chat_template", "ulysft uses the tokenizer's chat template.")
        elif not chat_entries:
            section.leave_out("chat_template", "No dataset uses it. The export keeps the tokenizer's chat template.")
        else:
            reason = f"ulysft does not have Axolotl's template {name}, and would use the tokenizer's."
            fix = (
                "Pass --ignore if the tokenizer's template is the one that you want. Otherwise change it to jinja, and "
                "give the template's file as chat_template_jinja."
            )
            section.refuse("chat_template", reason, fix)
