"""Exact fine-tuning on very long documents.

The public names are imported on first use, so that loading settings and counting steps need no torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ulysft.config import Config, load_config
    from ulysft.data.row_stream import RowStream
    from ulysft.errors import UserError
    from ulysft.generation.answers import generate
    from ulysft.scoring.score import score
    from ulysft.steps import StepPlan, plan_steps
    from ulysft.tasks import Column, Task
    from ulysft.training.callbacks import Callback
    from ulysft.training.standalone_evaluation import evaluate
    from ulysft.training.state import Outcome
    from ulysft.training.trainer import Trainer, train

__version__ = "0.2.0"
__all__ = [
    "Callback",
    "Column",
    "Config",
    "Outcome",
    "RowStream",
    "StepPlan",
    "Task",
    "Trainer",
    "UserError",
    "evaluate",
    "generate",
    "load_config",
    "plan_steps",
    "score",
    "train",
]

_NAMES_BY_MODULE = {
    "config": ("Config", "load_config"),
    "data.row_stream": ("RowStream",),
    "errors": ("UserError",),
    "generation.answers": ("generate",),
    "scoring.score": ("score",),
    "steps": ("StepPlan", "plan_steps"),
    "tasks": ("Column", "Task"),
    "training.callbacks": ("Callback",),
    "training.standalone_evaluation": ("evaluate",),
    "training.state": ("Outcome",),
    "training.trainer": ("Trainer", "train"),
}


def __getattr__(name: str) -> Any:
    for module, names in _NAMES_BY_MODULE.items():
        if name in names:
            return getattr(import_module(f"ulysft.{module}"), name)
    raise AttributeError(f"module 'ulysft' has no attribute {name!r}")
