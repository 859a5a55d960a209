"""`model.freeze`: the parameters that full tuning leaves as they are."""

import re
from typing import Any

from ulysft.config.schema import ModelSettings
from ulysft.errors import UserError
from ulysft.model.added_tokens import embedding_modules


def freeze(model: Any, settings: ModelSettings) -> None:
    """A tied parameter is frozen by either of its names."""
    if settings.freeze is None:
        return
    named, setting = dict(model.named_parameters(remove_duplicate=False)), f"model.freeze={settings.freeze}"
    frozen = [name for name in named if re.search(settings.freeze, name)]
    for name in frozen:
        named[name].requires_grad_(False)
    if not frozen:
        first, second, *_, last = named
        raise UserError(f"{setting} matches no parameter.", f"Their names are such as {first}, {second} and {last}.")
    if not any(parameter.requires_grad for parameter in named.values()):
        raise UserError(f"{setting} leaves nothing to train.", "It matches anywhere in a name: narrow it.")
    if "score.weight" in frozen:
        raise UserError(f"{setting} matches score.weight, and the score head is always trained.", "Narrow it.")
    for name, module in embedding_modules(model).items():
        if settings.add_tokens and not module.weight.requires_grad:
            raise UserError(f"{setting} matches {name}, so model.add_tokens would not be learned.", "Narrow it.")
