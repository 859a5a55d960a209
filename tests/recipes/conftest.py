from pathlib import Path

import pytest
import yaml

from tests.data.support import ulysft
from ulysft import load_config

AXOLOTL = {
    "base_model": "acme/lighthouse",
    "datasets": [{"path": "chats.jsonl", "type": "chat_template"}],
    "learning_rate": 1e-4,
}
TRL = {"model_name_or_path": "acme/lighthouse", "dataset_name": "acme/chats", "assistant_only_loss": True}


class Imported:
    """The outcome of `ulysft import recipe.yaml`, for a recipe that is given as a mapping or as text."""

    def __init__(self, recipe, *options):
        text = recipe if isinstance(recipe, str) else yaml.safe_dump(recipe, sort_keys=False)
        Path("recipe.yaml").write_text(text, encoding="utf-8")
        self.status, self.out, self.err = ulysft("import", "recipe.yaml", *options)

    @property
    def config(self):
        """The settings that `ulysft train` would read from the output."""
        assert self.status == 0, self.err
        Path("imported.yaml").write_text(self.out, encoding="utf-8")
        return load_config("imported.yaml")

    def values(self, *settings):
        dumped = self.config.model_dump(mode="json")
        sections_and_names = (setting.rpartition(".")[::2] for setting in settings)
        return {
            setting: (dumped[section] if section else dumped)[name]
            for setting, (section, name) in zip(settings, sections_and_names, strict=True)
        }

    def assert_settings(self, expected):
        assert self.values(*expected) == expected

    @property
    def comments(self):
        """All comments, joined into one line."""
        assert self.status == 0, self.err
        return " ".join(line.lstrip("# ") for line in self.out.splitlines() if line.startswith("#"))

    @property
    def refused(self):
        """The reason and the fix for each refused key."""
        assert (self.status, self.out) == (2, "")
        return dict(line.strip().split(": ", 1) for line in self.err.splitlines() if line.startswith("  "))


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def imported():
    return Imported


@pytest.fixture
def axolotl():
    """Import a minimal Axolotl recipe with further keys."""
    return lambda keys, *options: Imported(AXOLOTL | keys, *options)


@pytest.fixture
def trl():
    """Import a minimal TRL recipe with further keys."""
    return lambda keys, *options: Imported(TRL | keys, *options)
