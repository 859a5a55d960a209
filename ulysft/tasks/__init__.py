"""Everything that differs between tasks. Read `base` first. A built-in task is a module here, listed in `registry`."""

from ulysft.tasks.base import Column, Head, Task
from ulysft.tasks.registry import BUILT_IN_TASKS, suggest_tasks, task_class, task_for_head

__all__ = ["BUILT_IN_TASKS", "Column", "Head", "Task", "suggest_tasks", "task_class", "task_for_head"]
