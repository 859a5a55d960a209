"""Works out which base model the settings mean, from `model.name`, `model.revision` and `model.adapter`."""

from pathlib import Path

from ulysft.config.schema import ModelSettings
from ulysft.errors import UserError
from ulysft.log import logger
from ulysft.pretrained.adapter import BASE_MODEL_KEY, SavedAdapter
from ulysft.remote import hub


def refuse_run_folder(key: str, name: str | None) -> None:
    """Refuse a checkpoint or a run's output folder where the setting `key` needs a model or an adapter."""
    if not name:
        return
    if Path(name, "checkpoint.json").is_file():
        hint = f"Make a model of it with `ulysft export {name} FOLDER`, or continue its run with train.resume."
        raise UserError(f"{key}={name} is a checkpoint.", hint)
    if Path(name, "run.json").is_file() and not Path(name, "config.json").exists():
        raise UserError(f"{key}={name} is a run's folder.", f"Name its result, such as {Path(name, 'final')}.")


def base_model_name(settings: ModelSettings, adapter: SavedAdapter | None) -> str:
    """Return the base model's folder or hub id, followed by `@revision` if one is asked for."""
    if adapter is None:
        return _name_with_revision(settings)
    if not settings.name or adapter.was_trained_on(settings.name):
        return _name_with_revision(_with_base_of_adapter(settings, adapter))
    # An export of ours has a digest of its base, and is checked against that when the weights are read.
    if "run" not in adapter.export_record:
        logger.warning(
            f"model.adapter={settings.adapter} was trained on {adapter.peft_config.get(BASE_MODEL_KEY)}, and is put on "
            f"model.name={settings.name}. If that has the adapter merged already, set model.adapter=null."
        )
    return _name_with_revision(settings)


def _with_base_of_adapter(settings: ModelSettings, adapter: SavedAdapter) -> ModelSettings:
    """Fill in the name and the commit of the model that the adapter was trained on.

    That commit overrides `model.revision`, which may be a branch that has moved since. It does not override a
    revision in the name itself.
    """
    name = settings.name or adapter.base_model_name
    if not settings.name and hub.is_mistyped_path(name):
        problem = f"The adapter {adapter.source} was trained on {name}, which does not exist."
        raise UserError(problem, "Give the place that it has moved to as model.name, and the adapter as model.adapter.")
    _, revision_in_name = hub.split_revision(name)
    adapter_revision = None if revision_in_name else adapter.peft_config.get("revision")
    return settings.model_copy(update={"name": name, "revision": adapter_revision or settings.revision})


def _name_with_revision(settings: ModelSettings) -> str:
    """Join `model.name`, which may itself end in `@revision`, with `model.revision`."""
    name, revision_in_name = hub.split_revision(settings.required_name())
    if settings.revision and hub.is_folder(name):
        logger.warning(f"model.revision={settings.revision} is not used, since model.name={name} is a folder.")
        return name
    if revision_in_name and settings.revision not in (None, revision_in_name):
        raise UserError(f"model.name={settings.name} contradicts model.revision={settings.revision}.", "Keep one.")
    revision = revision_in_name or settings.revision
    return f"{name}@{revision}" if revision else name
