"""Refuses settings that contradict each other.

A check that needs a file, a device or Transformers is not here. It runs where that is opened.
"""

from collections.abc import Iterable, Mapping, Sequence

from ulysft.config.data_settings import ID_FIELD, RECORD_FIELDS, DataSettings
from ulysft.config.schema import Config
from ulysft.errors import UserError, suggest
from ulysft.redaction import public_url
from ulysft.shipped import shipped
from ulysft.tasks import BUILT_IN_TASKS, Column, Task, suggest_tasks
from ulysft.units import format_count

_TASK_OF_COLUMN = {column.name: name for name, task in BUILT_IN_TASKS.items() for column in task.columns}


def check_settings(config: Config) -> None:
    """Run the checks that hold for every command. `load_config` calls this."""
    task = config.get_task()
    # A command such as `ulysft score` takes its task from the model, so another task's column is no mistake yet.
    _check_data_reading(config, task, further_fields=_TASK_OF_COLUMN)
    _check_stride(config.data, task)
    _check_markers(config.data)
    if config.data.eval is not None and config.data.eval_fraction > 0:
        hint = "To use data.eval, set data.eval_fraction=0. To hold out a part of data.train, set data.eval=null."
        raise UserError("Both data.eval and data.eval_fraction are set.", hint)
    _refuse_sections_of_other_tasks(config, task)
    _check_trainable_weights(config)


def require_inputs(config: Config, *, eval_only: bool = False) -> None:
    """Require a model and data, for a command that reads the data or queues a job that will.

    This repeats some checks of `check_settings`, because a program may have built its `Config` without `load_config`.
    """
    if not config.model.adapter:  # An adapter names its own base model.
        config.model.required_name()
    has_data = config.data.train or (eval_only and config.data.eval)
    if not has_data:
        key = "data.eval" if eval_only else "data.train"
        raise UserError("No data is given.", f"Set {key} to a file, a glob, a folder, a URL or a Hub id.")
    task = config.get_task()
    _check_data_reading(config, task)
    if not eval_only:
        _check_best_metric(config, task)


def _check_best_metric(config: Config, task: Task) -> None:
    metric = config.train.keep_best
    prefixes = ["", *(f"{name}_" for name in config.data.eval_set_names)]
    metrics = [prefix + name for prefix in prefixes for name in ("loss", *task.eval_metrics)]
    if metric is not None and metric not in metrics:
        problem = f"train.keep_best={metric} is not a metric of task={config.task}.{suggest(metric, metrics)}"
        raise UserError(problem, f"The task's metrics are {', '.join(metrics)}.")


def _check_data_reading(config: Config, task: Task, further_fields: Iterable[str] = ()) -> None:
    """Check the settings without which the data cannot be read."""
    data = config.data
    if data.seq_len is None and (data.streaming or task.cuts_documents):
        cause = "data.streaming=true" if data.streaming else f"task={config.task}"
        hint = "Set data.seq_len to the number of tokens in a row, such as 8192."
        raise UserError(f"{cause} needs a fixed row length, but data.seq_len is not set.", hint)
    _check_weights(data)
    if data.streaming and data.eval_fraction:
        problem = "data.eval_fraction cannot be used with data.streaming=true, since a split needs to see all the data."
        raise UserError(problem, "Set data.eval to separate evaluation data instead.")
    if data.repeated_turns == "once":
        if task.paired or task.cuts_documents:
            problem = f"data.repeated_turns=once does not apply to task={config.task}."
            raise UserError(problem, "Remove data.repeated_turns.")
        if data.share_context != "tree":
            problem = "data.repeated_turns=once can find repeated turns only if the records are merged into trees."
            raise UserError(problem, "Set data.share_context=tree.")
    task.check_settings(config)
    _check_task_columns(config.task, task)
    _check_task_metrics(config.task, task)
    task_fields = [*(column.name for column in task.columns), *task.ignored_fields, *further_fields]
    _check_renamed_columns(data, task_fields)
    _check_sources(data, task_fields)
    _check_set_names(data, task)


def _check_set_names(data: DataSettings, task: Task) -> None:
    """Refuse a name that would give a set's metric the name of another, as `token` and `accuracy` would."""
    metrics = {"loss", *task.eval_metrics, *task.step_metrics, *task.optional_metrics}
    taken = set(metrics)
    for set_name in data.eval_set_names:
        names = {f"{set_name}_{metric}" for metric in metrics}
        if names & taken:
            problem = f"With the set {set_name} in data.eval, two metrics would be named eval_{min(names & taken)}."
            raise UserError(problem, "Give the set a different name.")
        taken |= names


def _check_sources(data: DataSettings, task_fields: list[str]) -> None:
    """Check each source's own settings, as they are once the `data` section has filled in the rest."""
    for key in ("train", "eval"):
        for source in data.sources(key):
            if source.model_fields_set == {"path"}:
                continue
            name = f"the source {public_url(source.path)} of data.{key}"
            if key == "eval" and source.weight is not None:
                raise UserError(f"There is a weight on {name}.", "Remove it. Each evaluation example counts once.")
            if key == "train" and source.name is not None:
                raise UserError(f"There is a name on {name}.", "Remove it. Only the sources of data.eval have names.")
            try:
                _check_renamed_columns(data.for_source(source), task_fields)
                _check_markers(data.for_source(source))
            except UserError as error:
                raise UserError(f"In the settings of {name}: {error.problem}", error.hint) from None


def _check_weights(data: DataSettings) -> None:
    if data.weights is None:
        return
    if any(source.weight for source in data.sources("train")):
        problem = "data.weights is set, but an entry of data.train also has a weight of its own."
        raise UserError(problem, "Remove data.weights, and give each entry its weight.")
    sources = data.sources("train")
    if sources and len(data.weights) != len(sources):
        weight_count = format_count(len(data.weights), "entry", "entries")
        problem = f"data.weights has {weight_count}, but data.train has {len(sources)}."
        raise UserError(problem, "List one weight for each entry of data.train. A glob or a folder is one entry.")


def _check_task_columns(task_name: str, task: Task) -> None:
    """Check the columns that a task declares. They are the user's code, so nothing has checked their types."""
    if not isinstance(task.columns, Sequence) or not all(isinstance(column, Column) for column in task.columns):
        problem = f"The columns of task={task_name} are {task.columns!r}."
        raise UserError(problem, 'Expected a list of ulysft.Column, as in columns = [Column("weight")].')
    names = [column.name for column in task.columns]
    for column in task.columns:
        subject = f"The column {column.name} of task={task_name}"
        if column.name in RECORD_FIELDS:
            hint = f"Give the column a different name, such as {column.name}_value."
            raise UserError(f"{subject} has the name of a field that ulysft reads itself.", hint)
        if names.count(column.name) > 1:
            raise UserError(f"{subject} is declared twice.", "Remove one of the two declarations.")
        if column.per not in ("example", "token"):
            raise UserError(f"{subject} has per={column.per!r}.", 'Expected per="example" or per="token".')


def _check_task_metrics(task_name: str, task: Task) -> None:
    metrics = task.eval_metrics
    if not isinstance(metrics, Mapping) or any(direction not in ("max", "min") for direction in metrics.values()):
        hint = """Map each metric to "max" or "min", whichever is better, as in {"perplexity": "min"}."""
        raise UserError(f"The eval_metrics of task={task_name} are {metrics!r}.", hint)


def _check_renamed_columns(data: DataSettings, task_fields: list[str]) -> None:
    """Require each key of `data.columns` to be a field of the record formats or one of the task's columns."""
    known_fields = [*RECORD_FIELDS, ID_FIELD, *task_fields]
    for field, name_in_data in data.columns.items():
        if field in known_fields:
            continue
        problem = f"data.columns.{field} is not a field that ulysft reads.{suggest(field, known_fields)}"
        if field in _TASK_OF_COLUMN:
            problem = f"data.columns.{field} is set, but only task={_TASK_OF_COLUMN[field]} reads the field {field}."
            hint = f"Set task={_TASK_OF_COLUMN[field]}, or remove data.columns.{field}."
        elif name_in_data in known_fields:
            hint = f"The key is ulysft's name, and the value is your data's: data.columns.{name_in_data}={field}."
        else:
            hint = f"The fields are listed in {shipped('docs', 'reference', 'record-formats.md')}."
        raise UserError(problem, hint)


def _check_stride(data: DataSettings, task: Task) -> None:
    if data.stride is None:
        return
    if not task.cuts_documents:
        suitable_tasks = suggest_tasks(lambda candidate: candidate.cuts_documents)
        raise UserError(
            f"data.stride applies to {suitable_tasks} only.", f"Remove data.stride, or set {suitable_tasks}."
        )
    if data.seq_len and data.stride > data.seq_len:
        problem = f"data.stride={data.stride} is more than data.seq_len={data.seq_len}, so the rows would skip tokens."
        raise UserError(problem, f"Set data.stride to {data.seq_len} or less.")


def _check_markers(data: DataSettings) -> None:
    if data.prompt_marker is not None and data.marker in (None, data.prompt_marker):
        problem = f"data.prompt_marker is set, but data.marker is {'the same text' if data.marker else 'null'}."
        hint = "Set data.marker to the text that begins an answer, and data.prompt_marker to the text that ends it."
        raise UserError(problem, hint)


def _refuse_sections_of_other_tasks(config: Config, task: Task) -> None:
    """Refuse a changed setting in another task's section, since it would have no effect."""
    for other_name, other_task in BUILT_IN_TASKS.items():
        section = other_task.settings_section
        if section is None or section == task.settings_section:
            continue
        changed_settings = list(getattr(config, section).model_dump(exclude_defaults=True))
        if changed_settings:
            key = f"{section}.{changed_settings[0]}"
            problem = f"{key} is set, but the task is {config.task}."
            raise UserError(problem, f"Set task={other_name}, or remove {key}.")


def _check_trainable_weights(config: Config) -> None:
    """Check that LoRA, freezing and random initialization agree on which weights are trained."""
    model, lora = config.model, config.lora
    uses_lora = bool(lora.r or model.adapter)
    if lora.model_fields_set and "r" not in lora.model_fields_set and not model.adapter:
        problem = f"lora.{min(lora.model_fields_set)} is set, but lora.r is not, so LoRA would be off."
        raise UserError(problem, "Set lora.r to the adapter's rank, such as 16. For full fine-tuning, set lora.r=0.")
    if model.init == "random" and uses_lora:
        hint = "Remove lora.r and model.adapter, or set model.init=pretrained."
        raise UserError(
            "LoRA cannot be used with model.init=random, because an adapter needs a saved base model.", hint
        )
    if lora.r:
        lora.target_pattern()  # This raises for a malformed regular expression.
    if model.freeze and uses_lora:
        hint = "Remove model.freeze, and choose the modules to train with lora.target_modules."
        raise UserError("model.freeze cannot be used with LoRA, which already freezes the model's weights.", hint)
    if model.freeze and model.init == "random":
        problem = "model.freeze cannot be used with model.init=random, because the frozen weights would stay random."
        raise UserError(problem, "Remove model.freeze, or set model.init=pretrained.")
