"""From a YAML file and `key=value` overrides to a checked `Config`."""

import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import ValidationError

from ulysft.config.lora import lora_in_effect
from ulysft.config.mistakes import explain, hint_for
from ulysft.config.reading import read_settings_file
from ulysft.config.scalars import respell
from ulysft.config.schema import Config
from ulysft.config.spaces import refuse_unusual_spaces
from ulysft.config.validation import check_settings
from ulysft.errors import UserError
from ulysft.log import logger
from ulysft.redaction import public_url
from ulysft.shipped import shipped

# On the command line these are text as typed. As YAML, `### Answer:` would be a comment and `007` a number.
_TEXT_KEYS = re.compile(
    r"output_dir|ds_config|model\.(name|adapter|tokenizer|chat_template|freeze)|train\.resume|dpo\.reference"
    r"|data\.(train|eval|marker|prompt_marker|encoding|cache_dir|columns\..+)"
)
_PATH_KEYS = re.compile(
    r"output_dir|ds_config|model\.(name|adapter|tokenizer)|train\.resume|dpo\.reference|data\.(train|eval|cache_dir)"
)


def load_config(
    path: str | os.PathLike[str] | None = None,
    overrides: Sequence[str] | Mapping[str, Any] = (),
    ds_config: str | os.PathLike[str] | None = None,
) -> Config:
    """Read the YAML file at `path`, then apply `overrides`: `key=value` strings, or a mapping, nested or dotted.

    `ds_config` is a DeepSpeed JSON's path or a shipped one's name. Raises `UserError` for any mistake.
    """
    from_file = _read_yaml(Path(path)) if path is not None else OmegaConf.create()
    changes = list(overrides.items() if isinstance(overrides, Mapping) else map(_parse_override, overrides))
    if ds_config is not None:
        if Path(str(other := dict(changes).get("ds_config", ds_config))).stem != Path(ds_config).stem:
            logger.warning(f"ds_config={other} is not used, since --ds_config wins. Write --ds_config {other} instead.")
        changes.append(("ds_config", ds_config))
    try:
        for key, value in changes:
            OmegaConf.update(from_file, key, _map_text(value, _escape), merge=True)
        values: Any = OmegaConf.to_container(from_file, resolve=True, throw_on_missing=True)
    except (OmegaConfBaseException, ValueError) as error:
        problem = f"{getattr(error, 'full_key', None) or path or 'A setting'}: {str(error).splitlines()[0]}."
        raise UserError(problem, "Give it a value; in the YAML file, write \\${ for a literal ${.") from None

    # A section whose keys are all commented out reads as null.
    values = {key: value for key, value in values.items() if value is not None or key not in Config.model_fields}
    for section, key, name in _leaves(values):
        if _PATH_KEYS.fullmatch(name):
            section[key] = _map_text(section[key], os.path.expanduser)
    typed = {key for key, _ in changes}
    config = _validate(values, lambda key: "" if path is None or key in typed else f"{path}: ")
    config = _adopt_literals(config)
    if "output_dir" not in values:
        config = config.with_(output_dir=f"runs/{_run_name(path, config)}")
    check_settings(config)
    for note in [*config.deepspeed.notes, *lora_in_effect(config)[1]]:
        logger.warning(note, extra={"prefix": "note: "})
    return config


def to_yaml(config: Config) -> str:
    """Text that `load_config` reads back as the same settings."""
    values = config.model_dump(mode="json")
    # An adapter brings its own rank, which the default would contradict. And a rank of 0 must not seem to be a choice.
    if config.model.adapter or not config.lora.r:
        values["lora"] = config.lora.model_dump(mode="json", exclude_unset=True)
    return OmegaConf.to_yaml(_map_text(values, _escape))


def to_public_yaml(config: Config) -> str:
    """Like `to_yaml`, but without the secrets in the data's URLs."""
    sources = _map_text(config.data.model_dump(include={"train", "eval"}), public_url)
    return to_yaml(config.with_(data=sources))


def _read_yaml(path: Path) -> DictConfig:
    text = read_settings_file(path)
    refuse_unusual_spaces(text, path)
    if unquoted := re.search(r"^[ \t]*((?:prompt_)?marker):[ \t]+(#.*?)\s*$", text, re.MULTILINE):
        line = text.count("\n", 0, unquoted.start()) + 1
        hint = f'Write {unquoted[1]}: "{unquoted[2]}", or {unquoted[1]}: null for none.'
        raise UserError(f"{path}:{line}: YAML reads an unquoted # as a comment.", hint)
    try:
        if not isinstance(yaml.compose(text), yaml.MappingNode | None):
            hint = f"Write `key: value` lines, as in {shipped('examples', 'demo.yaml')}."
            raise UserError(f"{path} does not hold settings.", hint)
        loaded = OmegaConf.create(respell(text))
    except (yaml.YAMLError, OmegaConfBaseException, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        problem = getattr(error, "problem", None) or str(error).splitlines()[0]
        hint = "Check its indents and quotes."
        raise UserError(f"{path}{f':{mark.line + 1}' if mark else ''} is not valid YAML: {problem}.", hint) from None
    assert isinstance(loaded, DictConfig)
    return loaded


def _parse_override(override: str) -> tuple[str, Any]:
    key, equals, text = override.partition("=")
    if not equals or not re.fullmatch(r"\w+(\.[\w -]+)*", key):
        hint = "Write key=value, as in train.lr=1e-5; a file goes after --config."
        raise UserError(f"{override!r} is not a setting.", hint)
    listed = key in ("data.train", "data.eval") and text.startswith("[") and text.endswith("]")
    quoted = len(text) > 1 and text[0] == text[-1] and text[0] in "'\""
    if _TEXT_KEYS.fullmatch(key) and not (listed or quoted or text == "null"):
        return key, text
    try:
        parsed: Any = OmegaConf.to_container(OmegaConf.from_dotlist([f"value={respell(text, key)}"]))
    except (yaml.YAMLError, OmegaConfBaseException, RecursionError):
        hint = "Write a list as [a,b] and a table as {a: 1}."
        raise UserError(f"Cannot read the value in {override!r}.", hint) from None
    return key, parsed["value"]


def _escape(text: str) -> str:
    """Keep OmegaConf from reading `${...}` in the text as a reference."""
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)


def _map_text(value: Any, change: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _map_text(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_map_text(item, change) for item in value]
    return change(os.fspath(value)) if isinstance(value, str | os.PathLike) else value


def _leaves(values: dict[str, Any]) -> Iterator[tuple[dict[str, Any], str, str]]:
    for name, value in values.items():
        if isinstance(value, dict):
            yield from ((value, key, f"{name}.{key}") for key in value)
        else:
            yield values, name, str(name)


def _validate(values: dict[str, Any], origin: Any) -> Config:
    try:
        return Config.model_validate(values)
    except ValidationError as failure:
        raise explain(failure.errors(), origin) from None


def _adopt_literals(config: Config) -> Config:
    """Take each literal of the DeepSpeed JSON where the user left our key unset; refuse where the two disagree."""
    source, hint = config.deepspeed, 'Remove one of them, or write "auto" in the JSON.'
    for theirs, ours, value in source.literals():
        try:
            adopted = config.with_(train={ours: value})
        except ValidationError as error:
            raise UserError(f"{source.path}: {theirs} is {value!r}.", hint_for(error.errors())) from None
        own = getattr(config.train, ours)
        if ours in config.train.model_fields_set and own not in (None, "auto", getattr(adopted.train, ours)):
            literal = f"{source.as_written(theirs)} to {json.dumps(source.get(theirs))}"
            raise UserError(f"{source.path} sets {literal}, but train.{ours} is {own}.", hint)
        config = adopted
    key = "scheduler.params.warmup_num_steps"
    if source.get(key) is not None and config.train.warmup_ratio not in (0, 0.03):
        raise UserError(f"{source.path} sets {key}, but train.warmup_ratio is set too.", hint)
    return config


def _run_name(path: str | os.PathLike[str] | None, config: Config) -> str:
    source = path or public_url(next(iter(config.data.sources("train")), "run"))
    stem = re.sub(r"(\.[A-Za-z]\w*)+$", "", Path(source).name)  # llama-3.1-8b.yaml keeps its version
    return re.sub(r"[^\w.-]+", "-", stem).strip("-.") or "run"
