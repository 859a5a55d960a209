"""Works out which base model the settings mean, from `model.name`, `model.revision` and `model.adapter`."""

from pathlib import Path

from ulysft.config.schema import ModelSettings
from ulysft.errors import UserError, missing_path_error
from ulysft.log import logger
from ulysft.pretrained.adapter import ADAPTER_CONFIG_FILE, BASE_MODEL_KEY, SavedAdapter
from ulysft.remote import hub
from ulysft.topology import Launch


class BaseModelNotFound(UserError):
    """The folder of the model that an adapter was trained on does not exist."""


def is_adapter_or_run(name: str) -> bool:
    """Return whether a folder is an adapter, a checkpoint or a run's output folder."""
    return any(Path(name, file).exists() for file in (ADAPTER_CONFIG_FILE, "checkpoint.json", "run.json"))


def refuse_mistyped_path(key: str, name: str | None) -> None:
    """Refuse a model's name that looks like a path, if nothing is there and it is not a model on the Hub either.

    This needs no Transformers. `key` is the setting or the option that has the name.
    """
    if name and hub.is_mistyped_path(name) and not _may_be_on_hub(name):
        raise missing_path_error(key, name, "a local folder, or to a Hugging Face Hub id such as org/model")


def _may_be_on_hub(name: str) -> bool:
    """Return whether a name that looks like a path may be a Hub id, as `org/model` may be beside a folder `org`."""
    repository, _ = hub.split_revision(name)
    if hub.is_folder(name) or repository.count("/") != 1:
        return False
    from huggingface_hub.constants import HF_HUB_CACHE

    # A run may use a cached model at any commit without asking the Hub. Of several ranks, only one may ask.
    is_cached = Path(HF_HUB_CACHE, f"models--{repository.replace('/', '--')}").exists()
    if is_cached or Launch.from_environment().world_size > 1:
        return True
    try:
        hub.model_file(name, "config.json")
    except UserError as error:
        return isinstance(error, hub.HubUnavailable)
    return True


def refuse_run_folder(key: str, name: str | None) -> None:
    """Refuse a checkpoint or a run's output folder where the setting `key` needs a model or an adapter."""
    if not name:
        return
    if Path(name, "checkpoint.json").is_file():
        hint = (
            f"Run `ulysft export {name} FOLDER`, and set {key} to that FOLDER. "
            "To resume the checkpoint's run instead, set train.resume."
        )
        raise UserError(f"{key}={name} is a checkpoint, and not an exported model.", hint)
    if Path(name, "run.json").is_file() and not Path(name, "config.json").exists():
        final = Path(name, "final")
        hint = f"Set {key} to one of the run's exports, such as {final}."
        if key == "model.name" and (final / ADAPTER_CONFIG_FILE).is_file():
            hint = f"The run trained a LoRA adapter, so set model.adapter={final} instead of model.name."
        raise UserError(f"{key}={name} is the output_dir of a run, and not an exported model.", hint)


def base_model_name(settings: ModelSettings, adapter: SavedAdapter | None) -> str:
    """Return the base model's folder or hub id, followed by `@revision` if one is asked for."""
    if adapter is None:
        return _name_with_revision(settings)
    if not settings.name or adapter.was_trained_on(settings.name):
        return _name_with_revision(_with_base_of_adapter(settings, adapter))
    # An export of ours has a digest of its base, and is checked against that when the weights are read.
    if "run" not in adapter.export_record:
        logger.warning(
            f"model.adapter={settings.adapter} was trained on {adapter.peft_config.get(BASE_MODEL_KEY)}, but is "
            f"applied to model.name={settings.name}. "
            "If the adapter is already merged into that model, set model.adapter=null."
        )
    return _name_with_revision(settings)


def _with_base_of_adapter(settings: ModelSettings, adapter: SavedAdapter) -> ModelSettings:
    """Fill in the name and the commit of the model that the adapter was trained on.

    That commit overrides `model.revision`, which may be a branch that has moved since. It does not override a
    revision in the name itself.
    """
    name = settings.name or adapter.base_model_name
    if not settings.name and hub.is_mistyped_path(name):
        problem = f"The adapter {adapter.source} was trained on the base model {name}, which does not exist."
        hint = (
            f"If the base model has moved, set model.name to its new location, and set model.adapter={adapter.source}."
        )
        raise BaseModelNotFound(problem, hint)
    _, revision_in_name = hub.split_revision(name)
    adapter_revision = None if revision_in_name else adapter.peft_config.get("revision")
    return settings.model_copy(update={"name": name, "revision": adapter_revision or settings.revision})


def _name_with_revision(settings: ModelSettings) -> str:
    """Join `model.name`, which may itself end in `@revision`, with `model.revision`."""
    name, revision_in_name = hub.split_revision(settings.required_name())
    if settings.revision and hub.is_folder(name):
        logger.warning(f"model.revision={settings.revision} is ignored, because model.name={name} is a local folder.")
        return name
    if revision_in_name and settings.revision not in (None, revision_in_name):
        raise UserError(
            f"model.name={settings.name} contradicts model.revision={settings.revision}.",
            "Set the revision in only one of the two settings.",
        )
    revision = revision_in_name or settings.revision
    return f"{name}@{revision}" if revision else name
