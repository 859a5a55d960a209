"""Finds the class that the `task` setting names: a built-in task, or one of the user's own."""

import sys
import traceback
from collections.abc import Callable
from importlib import import_module
from inspect import isabstract
from pathlib import Path
from types import ModuleType

from ulysft.errors import UserError, describe_error, suggest
from ulysft.tasks.base import ScoreHead, Task
from ulysft.tasks.classify import Classify
from ulysft.tasks.distill import Distill
from ulysft.tasks.dpo import Dpo
from ulysft.tasks.grpo import Grpo
from ulysft.tasks.pretrain import Pretrain
from ulysft.tasks.reward import Reward
from ulysft.tasks.sft import Sft

BUILT_IN_TASKS: dict[str, type[Task]] = {
    "sft": Sft,
    "pretrain": Pretrain,
    "dpo": Dpo,
    "reward": Reward,
    "grpo": Grpo,
    "distill": Distill,
    "classify": Classify,
}


class TaskNotFound(UserError):
    """The `task` setting does not lead to a usable class."""


def task_class(name: str) -> type[Task]:
    """Return the class for a built-in name, `package.module:Class` or `file.py:Class`.

    The last two run the user's code. So `name` must come from settings that the user has passed, and never from a
    checkpoint, an export or a run's record.
    """
    if name in BUILT_IN_TASKS:
        return BUILT_IN_TASKS[name]
    if name.lower() == "lora":
        raise TaskNotFound("LoRA is not a task.", "To train a LoRA adapter, set lora.r=16 instead.")
    location, _, class_name = name.rpartition(":")
    if not location or not class_name:
        hint = f"Set task to one of {', '.join(BUILT_IN_TASKS)}, or to your own class, as in task=file.py:MyTask."
        raise TaskNotFound(f"There is no task {name}.{suggest(name, BUILT_IN_TASKS)}", hint)
    task = getattr(_import_user_module(location), class_name, None)
    if task is None and location == "__main__":
        hint = f"Refer to the script by its path, as in task=path/to/script.py:{class_name}."
        raise TaskNotFound(f"The task {class_name} was defined in the script that started the run.", hint)
    if task is None:
        raise TaskNotFound(f"{location} has no class {class_name}.", "Check the class name in the task setting.")
    if not (isinstance(task, type) and issubclass(task, Task)):
        raise TaskNotFound(f"{name} is not a task.", f"Make {class_name} a subclass of ulysft.Task.")
    if isabstract(task):
        missing = ", ".join(sorted(task.__abstractmethods__))
        raise TaskNotFound(f"{name} does not define the method {missing}.", "Add that method to the class.")
    return task


def suggest_tasks(condition: Callable[[Task], object]) -> str:
    """Name the built-in tasks that meet a condition, for a hint: `task=sft or task=dpo`. Empty if none does.

    The tasks that would need a teacher or further fields in the records are not suggested.
    """
    tasks = {name: task() for name, task in BUILT_IN_TASKS.items() if not task.columns and not task.has_teacher}
    return " or ".join(f"task={name}" for name, task in tasks.items() if condition(task))


def task_for_head(head: ScoreHead) -> str:
    """Return the name of the built-in task that trains such a head."""
    return "classify" if head.predicts_labels else "reward"


def _import_user_module(location: str) -> ModuleType:
    """Import a file, or a module that is installed or is in the current directory.

    Its folder goes on `sys.path`, which lets it import its neighbors and lets the tokenizing processes import it.
    """
    file = Path(location).expanduser().absolute() if location.endswith(".py") else None
    if file and not file.is_file():
        raise TaskNotFound(f"{location} does not exist.", "Check the file's path in the task setting.")
    folder = str(file.parent if file else Path.cwd())
    if folder not in sys.path:
        sys.path.append(folder)  # It goes last, so that the user's files cannot hide a library.
    try:
        module = import_module(file.stem if file else location)
    except Exception as error:
        raise TaskNotFound(
            f"Importing {location} failed with {_describe(error)}", "Fix that error, or check the task setting."
        ) from None
    if file and not (getattr(module, "__file__", None) and file.samefile(str(module.__file__))):
        raise TaskNotFound(f"{location} has the same name as another Python module.", "Rename the file.")
    return module


def _describe(error: Exception) -> str:
    """Describe an error in the user's module, with the line at which that module's code raised it."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>"]
    return f"{describe_error(error)} See {frames[0].filename}:{frames[0].lineno}." if frames else describe_error(error)
