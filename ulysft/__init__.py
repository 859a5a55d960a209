"""Exact fine-tuning on very long documents. The public names load on first use, so counting steps needs no torch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ulysft.config import Config, load_config
    from ulysft.data.row_stream import RowStream
    from ulysft.errors import UserError
    from ulysft.steps import StepPlan, plan_steps
    from ulysft.training.loop import train

__version__ = "0.2.0"
__all__ = ["Config", "RowStream", "StepPlan", "UserError", "load_config", "plan_steps", "train"]

_HOMES = {
    "config": ("Config", "load_config"),
    "data.row_stream": ("RowStream",),
    "errors": ("UserError",),
    "steps": ("StepPlan", "plan_steps"),
    "training.loop": ("train",),
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"ulysft.{module}"), name)
    raise AttributeError(f"module 'ulysft' has no attribute {name!r}")
