"""A finished model or adapter that is only to be scored."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from ulysft.config import Config
from ulysft.errors import UserError
from ulysft.pretrained.adapter import CONFIG
from ulysft.pretrained.model_config import Pretrained, turn_off_attention_dropout
from ulysft.pretrained.weights import weight_files
from ulysft.remote.hub import Commits
from ulysft.tasks import BUILT_IN_TASKS


class FrozenModel(NamedTuple):
    config: Config  # the settings that load it, with those about training set aside
    pretrained: Pretrained

    def files(self) -> list[Path]:
        """The files that decide its output: the weights, and those of its adapter."""
        adapter = self.pretrained.adapter
        return [*weight_files(self.pretrained.source), *(adapter.files if adapter else ())]


def frozen_model(config: Config, commits: Commits | None = None) -> FrozenModel:
    """The model that the settings name. `model.name` may be an adapter here, which then wins over `model.adapter`.

    Unless the settings name a task, that of a reward model is `reward`.
    """
    model: dict[str, Any] = {"init": "pretrained", "freeze": None}
    if config.model.name and Path(config.model.name, CONFIG).is_file():
        model |= {"name": None, "adapter": config.model.name}
    config = config.with_(lora={"r": 0}, model=model, train={"grad_accum": None, "global_batch_size": None})
    pretrained = replace(Pretrained.read(config.model, commits), rebuilds_tokenizer=config.began_in_format_1)
    if pretrained.has_score_head and "task" not in config.model_fields_set:
        config = config.with_(task=next(name for name, task in BUILT_IN_TASKS.items() if task().has_score_head))
    if config.get_task().has_score_head and not pretrained.has_score_head:
        problem = f"task={config.task} needs a trained score head, and {pretrained.label} is a language model."
        raise UserError(problem, "Name a reward model, or score this one with task=dpo or task=sft.")
    turn_off_attention_dropout(pretrained.text)  # scoring has none
    return FrozenModel(config, pretrained)


def saved_reference(config: Config, commits: Commits | None = None) -> FrozenModel:
    """What `dpo.reference` names. No weights are read."""
    with about_the_reference():
        model = dict.fromkeys(("revision", "adapter", "tokenizer", "chat_template")) | {"name": config.dpo.reference}
        return frozen_model(config.with_(model=model), commits)


@contextmanager
def about_the_reference() -> Iterator[None]:
    try:
        yield
    except UserError as error:
        problem = error.problem.replace("model.name", "dpo.reference")
        raise UserError(problem if "dpo.reference" in problem else f"dpo.reference: {problem}", error.hint) from None
