"""Translates the recipe's DeepSpeed JSON into `ds_config`. The JSON overrides the keys translated before it."""

import json
import re
import tempfile
from pathlib import Path
from typing import Any

from ulysft.config.deepspeed.json_file import DeepSpeedJson
from ulysft.errors import UserError
from ulysft.recipes.translation import RecipeSection, find_file

# `axolotl fetch deepspeed_configs` downloads these files, which set only the ZeRO stage, offloading and precision.
_AXOLOTL_FILE = re.compile(
    r"(.*/)?deepspeed_configs/zero([12](_torch_compile)?|3(_bf16(_cpuoffload_(all|params))?)?)\.json"
)
_AUTO_CHOOSES = "ulysft then picks a bundled JSON that fits in memory."


def translate_ds_json(section: RecipeSection, name: str) -> None:
    """Translate a key that holds the path of a DeepSpeed JSON, or its content."""
    value = section.get(name, str | dict)
    if not value:
        return
    try:
        if isinstance(value, dict):
            _translate_inline_json(section, name, value)
        else:
            _translate_json_file(section, name, value)
    except UserError as error:
        section.refuse(name, error.problem, f"{error.hint} Or ignore the key. {_AUTO_CHOOSES}")


def bundled_json(stage: int, *, offloads: bool) -> str:
    """Return the name of the bundled JSON that is nearest to a ZeRO stage, with or without offloading."""
    if offloads:
        return "zero3_ulysses"
    return "zero3_no_offload" if stage == 3 else "zero2"


def _translate_json_file(section: RecipeSection, name: str, file_name: str) -> None:
    translation = section.translation
    path = find_file(file_name, translation.path)
    if path is None:
        if translation.trainer == "Axolotl" and _AXOLOTL_FILE.fullmatch(file_name):
            reason = "The file was not found. Axolotl's file of that name affects only memory and speed."
            section.leave_out(name, f"{reason} {_AUTO_CHOOSES}")
            return
        problem = f"{file_name} was not found, and it may set the optimizer, the schedule or the batch size."
        raise UserError(problem, "Run the import in the folder in which the path is valid.")

    ds_json = DeepSpeedJson.read(str(path))
    section.translate(name, "ds_config", str(path))
    _adopt_literals(section, name, ds_json)
    for note in ds_json.notes:
        translation.note_difference(note)


def _translate_inline_json(section: RecipeSection, name: str, content: dict[str, Any]) -> None:
    """Copy the values that affect training into settings, because `ds_config` takes only a file."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "inline.json")
        path.write_text(json.dumps(content, default=str))
        try:
            ds_json = DeepSpeedJson.read(str(path))
        except UserError as error:
            raise UserError(error.problem.replace(f"{path}: ", "").replace(str(path), "It"), error.hint) from None

    _adopt_literals(section, name, ds_json)
    bundled_name = bundled_json(ds_json.stage, offloads=ds_json.offloads_optimizer or ds_json.offloads_parameters)
    section.translate(name, "ds_config", bundled_name)
    section.translation.note_difference(
        f"The DeepSpeed config in the recipe becomes settings and the bundled JSON {bundled_name}. To keep its bucket "
        "sizes and other tuning, save it as a JSON file, and set ds_config to that file."
    )


def _adopt_literals(section: RecipeSection, name: str, ds_json: DeepSpeedJson) -> None:
    """Turn each value of the JSON other than "auto" into its setting, in place of what the recipe says."""
    translation = section.translation
    reason = "It is overridden by the DeepSpeed JSON."
    for literal in ds_json.literals():
        setting = f"train.{literal.setting}"
        if translation.settings.get(setting) != literal.value:
            translation.unset(setting, reason)
            section.translate(name, setting, literal.value)
        if setting == "train.warmup_steps":
            translation.unset("train.warmup_ratio", reason)
