"""Marks the parameters that full fine-tuning leaves unchanged, such as those that `model.freeze` names."""

import re
from typing import Any

from ulysft.config.schema import ModelSettings
from ulysft.errors import UserError
from ulysft.mixers.registry import untrained_modules
from ulysft.model.added_tokens import embedding_modules


def freeze(model: Any, settings: ModelSettings) -> None:
    """Freeze the parameters whose names match `model.freeze`, and refuse a pattern that cannot be what was meant.

    A tied parameter has two names, and is frozen if either matches.
    """
    # The modules to which no loss gives a gradient need no optimizer state. But only trained weights are saved, and a
    # random model has no files from which its export could take the others.
    if settings.init == "pretrained":
        for module in untrained_modules(model):
            module.requires_grad_(False)
    if settings.freeze is None:
        return
    parameters = dict(model.named_parameters(remove_duplicate=False))
    frozen_names = [name for name in parameters if re.search(settings.freeze, name)]
    for name in frozen_names:
        parameters[name].requires_grad_(False)

    setting = f"model.freeze={settings.freeze}"
    if not frozen_names:
        first, second, *_, last = parameters
        raise UserError(
            f"{setting} matches no parameter.",
            f"Set it to a regular expression for parameter names such as {first}, {second} and {last}.",
        )
    if not any(parameter.requires_grad for parameter in parameters.values()):
        raise UserError(
            f"{setting} matches every parameter, which leaves nothing to train.",
            "Use a narrower pattern. The pattern can match anywhere in a parameter's name.",
        )
    if "score.weight" in frozen_names:
        raise UserError(
            f"{setting} matches score.weight, but the score head must be trained.",
            "Use a pattern that does not match score.weight.",
        )
    for name, module in embedding_modules(model).items():
        if settings.add_tokens and not module.weight.requires_grad:
            raise UserError(
                f"{setting} matches {name}, so the tokens in model.add_tokens would not be learned.",
                f"Use a pattern that does not match {name}.",
            )
