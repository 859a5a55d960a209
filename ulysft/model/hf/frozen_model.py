"""Describes a finished model or adapter that is only run and never trained: for evaluation, or as a reference."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from ulysft.config import Config
from ulysft.errors import UserError
from ulysft.pretrained.adapter import ADAPTER_CONFIG_FILE
from ulysft.pretrained.model_config import Pretrained, turn_off_attention_dropout
from ulysft.pretrained.model_name import BaseModelNotFound
from ulysft.pretrained.weights import weight_files
from ulysft.remote.hub import Commits
from ulysft.tasks import BUILT_IN_TASKS, suggest_tasks, task_for_head
from ulysft.tasks.base import ScoreHead

# A reference is loaded by passing its name to the ordinary loader as this setting.
_MODEL_SETTING = "model.name"


class FrozenModel(NamedTuple):
    """All that is needed to load a model that will not be trained. It holds no weights."""

    config: Config  # The settings that load it, without those that only concern training.
    pretrained: Pretrained

    def files(self) -> list[Path]:
        """Return the files that decide the model's output: its weights, and those of its adapter."""
        adapter = self.pretrained.adapter
        adapter_files = adapter.files if adapter else []
        return [*weight_files(self.pretrained.source), *adapter_files]


def frozen_model(config: Config, commits: Commits | None = None, *, infer_task: bool = False) -> FrozenModel:
    """Describe the model that the settings name. No weights are read.

    Here `model.name` may be an adapter, which then overrides `model.adapter`. If the model has a score head and the
    settings name no task, the task becomes the built-in one that trains such a head. With `infer_task`, that also
    replaces a task that the settings name.
    """
    config = _without_training_settings(config)
    pretrained = replace(Pretrained.read(config.model, commits), rebuilds_tokenizer=config.began_in_format_1)
    head = pretrained.score_head
    if head and ("task" not in config.model_fields_set or (infer_task and not _may_be_its_task(config, head))):
        config = config.with_(task=task_for_head(head))
    if config.get_task().has_score_head and not pretrained.has_score_head:
        alternatives = suggest_tasks(lambda task: not task.has_score_head and not task.cuts_documents)
        problem = f"task={config.task} needs a trained score head, but {pretrained.display_name} is a language model."
        raise UserError(problem, f"Set model.name to a model that has one, or evaluate this model with {alternatives}.")
    turn_off_attention_dropout(pretrained.text_config)  # Scores must not be random.
    return FrozenModel(pretrained.with_head_settings(config), pretrained)


def _may_be_its_task(config: Config, head: ScoreHead) -> bool:
    """Whether the settings' task may know more than the head says: it is the user's own, or the head has no config."""
    return config.get_task().has_score_head and (config.task not in BUILT_IN_TASKS or not head.labels)


def _without_training_settings(config: Config) -> Config:
    """Reset the settings that only concern training, and move an adapter from `model.name` to `model.adapter`."""
    model: dict[str, Any] = {"init": "pretrained", "freeze": None}
    names_an_adapter = config.model.name and Path(config.model.name, ADAPTER_CONFIG_FILE).is_file()
    if names_an_adapter:
        model |= {"name": None, "adapter": config.model.name}
    return config.with_(lora={"r": 0}, model=model, train={"grad_accum": None, "global_batch_size": None})


def reference_model(config: Config, commits: Commits | None = None) -> FrozenModel:
    """Describe the reference model that the task's settings name. No weights are read."""
    task = config.get_task()
    model: dict[str, Any] = {
        "name": task.reference_name,
        # The run's values of these settings describe the model that is trained.
        "revision": None,
        "adapter": None,
        "tokenizer": None,
        "chat_template": None,
    }
    if task.has_teacher:  # The settings that change the trained model do not apply to the teacher.
        model |= {"rope": task.teacher_rope, "config": {}, "add_tokens": [], "load_in_4bit": False}
    with blaming_the_reference(config):
        return frozen_model(config.with_(model=model), commits)


@contextmanager
def blaming_the_reference(config: Config) -> Iterator[None]:
    """Attribute any `UserError` of the block to the setting that names the task's reference model.

    The loader knows every model as `model.name`, which is not the setting that the user has to fix here. So the
    message starts with the reference's setting, and has it wherever the loader wrote `model.name`.
    """
    try:
        yield
    except UserError as error:
        setting = config.get_task().reference_setting or _MODEL_SETTING
        problem = error.problem.replace(_MODEL_SETTING, setting)
        hint = error.hint.replace(_MODEL_SETTING, setting)
        if config.get_task().has_teacher:
            problem, hint = (text.replace("model.rope", f"{setting}_rope") for text in (problem, hint))
        if isinstance(error, BaseModelNotFound):  # A reference has one setting, so it cannot name a base separately.
            hint = "If the base model has moved, create a symbolic link from that path to its new location."
        raise UserError(f"Cannot use {setting}: {problem}", hint) from None
