"""The state of an import: the settings so far, and what has become of each key of the recipe."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import TypeAdapter, ValidationError

from ulysft.config.error_messages import hint_for_errors
from ulysft.config.schema import Config
from ulysft.config.setting_types import takes_numbers_but_no_boolean
from ulysft.errors import UserError


class Refusal(NamedTuple):
    """Why a key cannot be imported, and what the user can do about it. Both are whole sentences."""

    reason: str
    fix: str = "Remove it to train without it."


@dataclass
class Translation:
    """What an import has produced so far.

    A *key* belongs to the recipe, and is written with its path, as in `datasets.0.split`. A *setting* is one of ours.
    """

    path: Path
    trainer: str  # "Axolotl" or "TRL".
    ignored_keys: Collection[str]  # The user has named these with --ignore.
    removed_keys: Collection[str] = ()  # These are treated as if the recipe did not have them.
    settings: dict[str, Any] = field(default_factory=dict)  # The value of each dotted setting.
    origins: dict[str, str] = field(default_factory=dict)  # The key from which each setting was copied, if any.
    defaults: list[str] = field(default_factory=list)  # The settings that hold the other trainer's defaults.
    left_out: dict[str, str] = field(default_factory=dict)  # The reason for each key that is left out.
    refusals: dict[str, Refusal] = field(default_factory=dict)  # This includes the keys that the user ignores.
    differences: list[str] = field(default_factory=list)  # These say how the run will differ from the recipe's.
    sliced_paths: set[str] = field(default_factory=set)  # The sources of which the recipe takes a slice.
    sections: list["RecipeSection"] = field(default_factory=list)

    @property
    def task(self) -> str:
        return self.settings["task"]

    @property
    def trains_on_pairs(self) -> bool:
        return self.task in ("dpo", "reward")

    @property
    def has_eval_data(self) -> bool:
        return bool(self.settings.get("data.eval") or self.settings.get("data.eval_fraction"))

    def set_default(self, setting: str, value: Any) -> None:
        """Write out the other trainer's default for a setting that the recipe does not give."""
        if setting not in self.settings:
            self.settings[setting] = value
            self.defaults.append(setting)

    def unset(self, setting: str, reason: str) -> None:
        """Remove a setting again, and list the key that it came from as left out."""
        self.settings.pop(setting, None)
        if setting in self.defaults:
            self.defaults.remove(setting)
        if setting in self.origins:
            self.left_out[self.origins.pop(setting)] = reason

    def note_difference(self, text: str) -> None:
        if text not in self.differences:
            self.differences.append(text)


class RecipeSection:
    """A mapping in the recipe, such as its top level or one dataset. It records which of its keys have been read.

    A key whose value is null counts as absent. `other_keys` decides about the keys that are never read, so whoever
    reads a key must use it, leave it out or refuse it.
    """

    def __init__(self, values: Mapping[Any, Any], translation: Translation, prefix: str = "") -> None:
        named_values = {str(name): value for name, value in values.items()}
        self.values = {
            name: value for name, value in named_values.items() if prefix + name not in translation.removed_keys
        }
        self.translation = translation
        self.prefix = prefix
        self.read_names: set[str] = set()
        translation.sections.append(self)

    def key(self, name: str) -> str:
        """Return the path of one of this section's keys, as messages show it and as --ignore takes it."""
        return self.prefix + name

    def has(self, name: str) -> bool:
        return self.values.get(name) is not None

    def spelling(self, *names: str) -> str:
        """Return the name under which the recipe gives a key that has several, or else the first name."""
        given_names = [name for name in names if self.has(name)] or [names[0]]
        for name in given_names[1:]:
            self.leave_out(name, f"It is overridden by {given_names[0]}.")
        return given_names[0]

    def get(self, name: str, value_type: Any = Any, default: Any = None) -> Any:
        """Return a key's value as `value_type`. A value of another type is refused, and then `default` is returned."""
        self.read_names.add(name)
        if not self.has(name):
            return default
        value = self.values[name]
        if isinstance(value, bool) and takes_numbers_but_no_boolean(value_type):
            self.refuse(name, "Its value is not valid.", "Expected a number, got a boolean.")
            return default
        try:
            return TypeAdapter(value_type, config={"coerce_numbers_to_str": True}).validate_python(value)
        except ValidationError as error:
            self.refuse(name, "Its value is not valid.", hint_for_errors(error.errors()))
            return default

    def copy(self, name: str, setting: str, value_type: Any = Any, *, default: Any = None) -> None:
        """Copy a key's value to a setting that means the same. `default` is the other trainer's."""
        value = self.get(name, value_type)
        if value is not None:
            self.translate(name, setting, value)
        elif default is not None:
            self.translation.set_default(setting, default)

    def translate(self, name: str, setting: str, value: Any) -> None:
        """Give a setting the value that a key stands for. The key is refused if the setting does not take the value."""
        section_name, _, setting_name = setting.rpartition(".")
        try:
            Config.model_validate({section_name: {setting_name: value}} if section_name else {setting: value})
        except ValidationError as error:
            self.refuse(name, f"Its value is not valid for {setting}.", hint_for_errors(error.errors()))
            return
        self.translation.settings[setting] = value
        self.translation.origins[setting] = self.key(name)

    def leave_out(self, name: str, reason: str) -> None:
        """List a key as left out, if the recipe has it."""
        self.read_names.add(name)
        if self.has(name):
            self.translation.left_out[self.key(name)] = reason

    def refuse(self, name: str, reason: str, fix: str) -> None:
        """Refuse a key. The caller continues as well as it can, because the user may have chosen to ignore the key."""
        self.read_names.add(name)
        self.translation.refusals.setdefault(self.key(name), Refusal(reason, fix))

    def subsection(self, name: str) -> "RecipeSection":
        """Return the mapping under a key. It is empty if the key is absent."""
        return RecipeSection(self.get(name, dict, {}), self.translation, f"{self.key(name)}.")

    def entries(self, name: str) -> list["RecipeSection"]:
        """Return the datasets that a key lists. Each has a `path`."""
        entries = self.get(name) or []
        if not isinstance(entries, list):
            entries = [entries]
        sections = []
        for index, entry in enumerate(entries):
            key = f"{self.key(name)}.{index}"
            values = {"path": entry} if isinstance(entry, str) else entry
            if not isinstance(values, dict) or not values.get("path"):
                hint = "Write each dataset as a mapping with a path, as in `- path: org/name`."
                raise UserError(f"{self.translation.path}: {key} has no path.", hint)
            sections.append(RecipeSection(values, self.translation, f"{key}."))
        return sections


def find_file(name: str, recipe_path: Path) -> Path | None:
    """Find a file that a recipe names: in the current directory, or else in or above the recipe's folder.

    The other trainers look only in the current directory, which is usually the top of the recipe's repository.
    """
    try:
        path = Path(name).expanduser()
        candidates = [path, *(folder / path for folder in recipe_path.absolute().parents)]
        return next((candidate for candidate in candidates if candidate.is_file()), None)
    except (OSError, RuntimeError):  # The name is too long for a path, or begins with an unknown ~user.
        return None
