"""Reads a run's saved settings as plain values, and compares those of several runs.

The settings are never loaded as a `Config`, because that would import a custom task.
"""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ulysft.config.yaml_loader import YAML_ERRORS, load_yaml
from ulysft.redaction import public_url, redact
from ulysft.report.metrics import shorten
from ulysft.tracking.sender import RESOLVED_SETTINGS

_MAX_VALUE_CHARACTERS = 2000


class SettingRow(NamedTuple):
    key: str
    values: list[str | None]  # One for each run. It is None if that run did not save the setting.
    differs: bool


def read_settings(folder: Path, notices: list[str]) -> dict[str, Any]:
    """Return the settings by their dotted keys, without the secrets in their URLs.

    Earlier releases saved only config.yaml, which may hold secrets.
    """
    path = next((folder / name for name in (RESOLVED_SETTINGS, "config.yaml") if (folder / name).is_file()), None)
    if path is None:
        return {}
    try:
        sections = load_yaml(path.read_text(encoding="utf-8"))
    except YAML_ERRORS:  # The parser's message is not shown, since it quotes the file.
        sections = None
    if not isinstance(sections, dict):
        notices.append(f"{path} is damaged, so the report does not show this run's settings.")
        return {}
    settings: dict[str, Any] = {}
    for name, section in _without_secrets(sections).items():
        if isinstance(section, dict):
            settings |= {f"{name}.{key}": value for key, value in section.items()}
        else:
            settings[name] = section
    return settings


def compare_settings(settings_of_runs: Sequence[dict[str, Any]]) -> list[SettingRow]:
    """Return a row for each setting. `output_dir` does not count as a difference, since each run has its own."""
    rows = []
    for key in dict.fromkeys(key for settings in settings_of_runs for key in settings):
        texts = [as_text(settings[key]) if key in settings else None for settings in settings_of_runs]
        shown = [text and shorten(text, _MAX_VALUE_CHARACTERS) for text in texts]
        rows.append(SettingRow(key, shown, differs=len(set(texts)) > 1 and key != "output_dir"))
    return rows


def as_text(value: Any) -> str:
    """Return a text as it is, and any other value as JSON."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _without_secrets(value: Any) -> Any:
    if isinstance(value, dict):
        return {_without_secrets(str(key)): _without_secrets(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_without_secrets(item) for item in value]
    return redact(public_url(value)) if isinstance(value, str) else value
