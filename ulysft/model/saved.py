"""A finished model or adapter that is only to be scored."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from ulysft.config import Config
from ulysft.errors import UserError
from ulysft.model.weights import weight_files, weights_digest
from ulysft.pretrained import Pretrained, turn_off_attention_dropout
from ulysft.remote.hub import Commits


class Saved(NamedTuple):
    config: Config  # the settings that load it, with those about training set aside
    pretrained: Pretrained
    adapter: str | None

    def digest(self) -> str:
        adapter = sorted(Path(self.adapter).glob("adapter_*")) if self.adapter else []
        return weights_digest([*weight_files(self.pretrained.source), *adapter])


def as_saved(config: Config, commits: Commits | None = None) -> Saved:
    """The model, or the adapter on its base, that `model.name` names."""
    config = config.with_(
        lora={"r": 0}, model={"init": "pretrained"}, train={"grad_accum": None, "global_batch_size": None}
    )
    folder, adapter = Path(config.model.name or ""), None
    if config.model.name and (folder / "adapter_config.json").is_file():
        own_tokenizer = str(folder) if (folder / "tokenizer_config.json").is_file() else None
        adapter, tokenizer = str(folder), config.model.tokenizer or own_tokenizer
        config = config.with_(model=_base_of(folder, config.model.revision) | {"tokenizer": tokenizer})
    pretrained = Pretrained.read(config.model, commits)
    if adapter and (folder / "config.json").is_file():  # it was trained with a changed config
        pretrained = replace(pretrained, config=type(pretrained.config).from_pretrained(folder))
    turn_off_attention_dropout(pretrained.text)  # scoring has none
    return Saved(config, pretrained, adapter)


def saved_reference(config: Config, commits: Commits | None = None) -> Saved:
    """What `dpo.reference` names. No weights are read."""
    with about_the_reference():
        model = {"name": config.dpo.reference, "revision": None, "tokenizer": None, "chat_template": None}
        return as_saved(config.with_(model=model), commits)


@contextmanager
def about_the_reference() -> Iterator[None]:
    try:
        yield
    except UserError as error:
        problem = error.problem.replace("model.name", "dpo.reference")
        raise UserError(problem if "dpo.reference" in problem else f"dpo.reference: {problem}", error.hint) from None


def _base_of(adapter: Path, revision: str | None) -> dict[str, str | None]:
    """The commit that it was trained on comes before `revision`, a branch that may have moved since."""
    try:
        saved = json.loads((adapter / "adapter_config.json").read_text())
        return {"name": saved["base_model_name_or_path"], "revision": saved.get("revision") or revision}
    except (ValueError, KeyError):
        raise UserError(f"{adapter / 'adapter_config.json'} names no base_model_name_or_path.", "Add it.") from None
