"""Reads a recipe, has its trainer's module translate it, and refuses it if a key would be lost."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from ulysft.config import load_config
from ulysft.config.trainer_names import trainer_of_recipe
from ulysft.config.yaml_file import read_plain_yaml
from ulysft.errors import UserError, suggest
from ulysft.recipes import axolotl, trl
from ulysft.recipes.other_keys import account_for_unread_keys
from ulysft.recipes.output import refusal_error
from ulysft.recipes.translation import RecipeSection, Translation


def import_recipe(path: Path, ignored_keys: Collection[str] = (), task: str | None = None) -> Translation:
    """Translate an Axolotl or TRL recipe. Raises a `UserError` that lists every key that cannot be imported.

    `ignored_keys` are left out although that changes what is learned. `task` is for TRL, whose recipes do not name one.
    """
    values = read_plain_yaml(path)
    trainer = _require_trainer(values, path)
    if task and trainer == "Axolotl":
        raise UserError(f"{path} is an Axolotl recipe, which names its own task.", "Remove --task.")

    translation = _translate(values, Translation(path, trainer, ignored_keys), task)
    # A refused key is ignored by its translator, which knows what can be kept of it. Any other key is removed.
    keys_to_remove = [key for key in ignored_keys if key not in translation.refusals]
    if keys_to_remove:
        _require_keys(keys_to_remove, translation)
        translation = _translate(values, Translation(path, trainer, ignored_keys, keys_to_remove), task)
        translation.left_out |= dict.fromkeys(keys_to_remove, "You passed --ignore.")

    if translation.refusals.keys() - set(ignored_keys):
        raise refusal_error(translation)
    _check_settings_together(translation)
    return translation


def _require_trainer(values: dict[Any, Any], path: Path) -> str:
    if trainer := trainer_of_recipe(values):
        return trainer
    if "compute_environment" in values or "distributed_type" in values:
        hint = f"Import the TRL recipe that goes with it, and add `accelerate_config: {path}` to that recipe."
        raise UserError(f"{path} is a config for `accelerate launch`, which names no model and no data.", hint)
    problem = f"{path} is neither an Axolotl nor a TRL recipe, because it has no base_model and no model_name_or_path."
    raise UserError(problem, "If it already holds ulysft's settings, pass it to `ulysft train --config`.")


def _translate(values: dict[Any, Any], translation: Translation, task: str | None) -> Translation:
    recipe = RecipeSection(values, translation)
    if translation.trainer == "Axolotl":
        axolotl.translate(recipe)
    else:
        trl.translate(recipe, task)
    account_for_unread_keys(translation)
    for setting in ("model.name", "data.train"):
        if setting not in translation.settings:
            translation.note_difference(f"The recipe gives no value for {setting}, so set it before you train.")
    return translation


def _require_keys(keys: list[str], translation: Translation) -> None:
    """Refuse an argument of --ignore that is not in the recipe, since it is probably misspelt."""
    recipe_keys = [section.key(name) for section in translation.sections for name in section.values]
    for key in keys:
        if key not in recipe_keys:
            suggestion = suggest(key, [*recipe_keys, *translation.refusals])
            hint = "Write a nested key with its path, as in datasets.0.split."
            raise UserError(f"--ignore {key} is not a key of {translation.path}.{suggestion}", hint)


def _check_settings_together(translation: Translation) -> None:
    """Load the settings as `ulysft train` will, which finds those that contradict each other."""
    try:
        load_config(translation.settings)
    except UserError as error:
        named_settings = re.findall(r"\w+\.\w+", error.problem)
        origins = [
            f"{setting} comes from {key}" for setting, key in translation.origins.items() if setting in named_settings
        ]
        hint = f"In the recipe, {' and '.join(origins)}. {error.hint}" if origins else error.hint
        raise UserError(f"{translation.path} gives settings that ulysft refuses: {error.problem}", hint) from None
