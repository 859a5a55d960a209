"""Builds a checked `Config` from a YAML file and overrides, and writes one back as YAML."""

import json
import os
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException
from pydantic import ValidationError

from ulysft.config.error_messages import explain_validation_error, hint_for_errors
from ulysft.config.lora import lora_in_effect
from ulysft.config.overrides import Override, parse_overrides
from ulysft.config.schema import DEFAULT_WARMUP_RATIO, SETTING_FIELDS, Config
from ulysft.config.setting_types import ReadAs
from ulysft.config.validation import check_settings
from ulysft.config.yaml_file import read_yaml_file
from ulysft.errors import UserError
from ulysft.log import logger
from ulysft.redaction import public_url

FilePath = str | os.PathLike[str]

_PATH_SETTINGS = [key for key, field in SETTING_FIELDS.items() if ReadAs.PATH in field.metadata]


def load_config(
    path: FilePath | Mapping[str, Any] | None = None,
    overrides: Sequence[str] | Mapping[str, Any] = (),
    ds_config: FilePath | None = None,
) -> Config:
    """Load and check a run's settings. Raises `UserError` for any mistake.

    `path` is a YAML file, or the settings themselves as a mapping: `load_config({"model": {"name": ...}})`.
    `overrides` are applied on top, and are `key=value` strings or another mapping. A mapping may be nested or have
    dotted keys, and its `task` may be a subclass of `Task`. `ds_config` is the path of a DeepSpeed JSON, or the name
    of a shipped one.
    """
    changes: list[Override] = []
    if isinstance(path, Mapping):
        changes += parse_overrides(path)
        path = None
    changes += parse_overrides(overrides)
    if ds_config is not None:
        _warn_if_ds_config_is_overridden(changes, ds_config)
        changes.append(Override("ds_config", ds_config))

    settings = _merge_settings(path, changes)
    _expand_home_in_paths(settings)
    try:
        config = Config.model_validate(settings)
    except ValidationError as error:
        raise explain_validation_error(error, path, {change.key for change in changes}) from None
    config = _adopt_ds_json_literals(config)
    if "output_dir" not in settings:
        config = config.with_(output_dir=f"runs/{_default_run_name(path, config)}")
    check_settings(config)

    _, lora_notes = lora_in_effect(config)
    for note in [*config.deepspeed.notes, *lora_notes]:
        logger.warning(note, extra={"prefix": "note: "})
    return config


def to_yaml(config: Config) -> str:
    """Return YAML text that `load_config` reads back as the same settings."""
    settings = config.model_dump(mode="json")
    # An adapter brings its own rank, which the default would contradict. Without LoRA, a rank of 0 must not look as if
    # the user had chosen it. So in both cases only the keys that the user has set are written.
    if config.model.adapter or not config.lora.r:
        settings["lora"] = config.lora.model_dump(mode="json", exclude_unset=True)
    # `ulysft generate` samples once the user has set a temperature, even the default one.
    settings["sampling"] = config.sampling.model_dump(mode="json", exclude_unset=True)
    return dump_settings(settings)


def dump_settings(settings: Mapping[str, Any]) -> str:
    """Return nested settings as YAML, in which no text can be mistaken for a `${...}` reference."""
    return OmegaConf.to_yaml(_map_strings(settings, _escape_interpolation))


def to_public_yaml(config: Config) -> str:
    """Return the text of `to_yaml`, but without the secrets in the URLs of the data and the sampling server."""
    if config.sampling.server:
        config = config.with_(sampling={"server": public_url(config.sampling.server)})
    sources = config.data.model_dump(include={"train", "eval"})
    return to_yaml(config.with_(data={key: map_paths(value, public_url) for key, value in sources.items()}))


def map_paths(value: Any, change: Callable[[str], str]) -> Any:
    """Apply `change` to each path in a setting's value: a path, a source's mapping, or a list of these."""
    if isinstance(value, list):
        return [map_paths(entry, change) for entry in value]
    if isinstance(value, dict) and "path" in value:
        return value | {"path": map_paths(value["path"], change)}
    return change(value) if isinstance(value, str) else value


def _warn_if_ds_config_is_overridden(overrides: list[Override], ds_config: FilePath) -> None:
    """Warn if `ds_config=` and `--ds_config` name different JSONs, since one would expect the former to apply."""
    ignored = dict(overrides).get("ds_config", ds_config)
    if Path(str(ignored)).stem != Path(ds_config).stem:
        logger.warning(
            f"ds_config={ignored} is ignored, because the option --ds_config {ds_config} overrides it. "
            f"Write --ds_config {ignored} instead."
        )


def _merge_settings(path: FilePath | None, overrides: list[Override]) -> dict[str, Any]:
    """Apply the overrides to the file's settings, and resolve the file's `${...}` references."""
    merged = OmegaConf.create() if path is None else read_yaml_file(Path(path))
    try:
        for key, value in overrides:
            _require_index_for_list(merged, key)
            OmegaConf.update(merged, key, _map_strings(value, _escape_interpolation), merge=True)
        settings: Any = OmegaConf.to_container(merged, resolve=True, throw_on_missing=True)
    except (OmegaConfBaseException, ValueError) as error:
        culprit = getattr(error, "full_key", None) or path or "A setting"
        problem = f"{culprit}: {str(error).splitlines()[0]}."
        hint = "Check the value. In a YAML file, ${key} refers to a different setting, and \\${ is a literal ${."
        if isinstance(error, MissingMandatoryValue):
            hint = "Set a value in place of ???, in the file or on the command line."
        raise UserError(problem, hint) from None
    # A section whose keys are all commented out reads as null, which stands for its defaults.
    return {key: value for key, value in settings.items() if value is not None or key not in Config.model_fields}


def _require_index_for_list(settings: Any, key: str) -> None:
    """Refuse an override such as `data.train.weight=2` that does not say which entry of a list it means."""
    parent, _, name = key.rpartition(".")
    if parent and not name.lstrip("-").isdecimal():
        value = OmegaConf.select(settings, parent, throw_on_resolution_failure=False)
        if OmegaConf.is_list(value):
            hint = f"Give the entry's index, which counts from 0, as in {parent}.0.{name}."
            raise UserError(f"{key} cannot be set, because {parent} is a list.", hint)


def _expand_home_in_paths(settings: dict[str, Any]) -> None:
    """Replace a leading `~` in each setting that is a path. A shell does not do so in a file or in a list."""
    for key in _PATH_SETTINGS:
        section_name, _, name = key.rpartition(".")
        section = settings.get(section_name) if section_name else settings
        if isinstance(section, dict) and name in section:
            section[name] = map_paths(section[name], os.path.expanduser)


def _escape_interpolation(text: str) -> str:
    """Keep OmegaConf from reading `${...}` in the text as a reference."""
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)


def _map_strings(value: Any, transform: Callable[[str], str]) -> Any:
    """Return a copy of nested mappings and lists in which `transform` is applied to each string and path."""
    if isinstance(value, Mapping):
        return {key: _map_strings(item, transform) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_map_strings(item, transform) for item in value]
    if isinstance(value, str | os.PathLike):
        return transform(os.fspath(value))
    return value


def _adopt_ds_json_literals(config: Config) -> Config:
    """Take each literal of the DeepSpeed JSON whose setting the user left unset, and refuse one that disagrees."""
    ds_json = config.deepspeed
    conflict_hint = 'Write "auto" for that key in the JSON, so that the setting applies.'
    for json_key, setting, value in ds_json.literals():
        try:
            adopted = config.with_(train={setting: value})
        except ValidationError as error:
            raise UserError(f"{ds_json.path}: {json_key} is {value!r}.", hint_for_errors(error.errors())) from None
        user_value = getattr(config.train, setting)
        is_set = setting in config.train.model_fields_set and user_value not in (None, "auto")
        if setting == "precision" and user_value == "fp8" and value == "bf16":  # To DeepSpeed, an FP8 run is in bf16.
            continue
        if is_set and user_value != getattr(adopted.train, setting):
            literal = f"{ds_json.as_written(json_key)} to {json.dumps(ds_json.get(json_key))}"
            # A scheduler's type cannot be "auto".
            hint = (
                f"Leave train.{setting} unset, or change the JSON." if json_key == "scheduler.type" else conflict_hint
            )
            raise UserError(f"{ds_json.path} sets {literal}, but train.{setting} is {user_value}.", hint)
        config = adopted

    warmup_key = "scheduler.params.warmup_num_steps"
    if ds_json.get(warmup_key) is not None and config.train.warmup_ratio not in (0, DEFAULT_WARMUP_RATIO):
        raise UserError(
            f"{ds_json.path} sets {warmup_key}, but train.warmup_ratio also sets the warm-up.", conflict_hint
        )
    return config


def _default_run_name(path: FilePath | None, config: Config) -> str:
    """Name the run after its settings file, or else after its first source of data."""
    train_sources = config.data.paths("train") or ["run"]
    file_name = Path(path or public_url(train_sources[0])).name
    # A suffix begins with a letter, so that llama-3.1-8b.yaml keeps its version.
    stem = re.sub(r"(\.[A-Za-z]\w*)+$", "", file_name)
    return re.sub(r"[^\w.-]+", "-", stem).strip("-.") or "run"
