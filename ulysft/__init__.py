"""Exact fine-tuning on very long documents. The public names load on first use, so counting steps needs no torch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ulysft.config import Config, load_config
    from ulysft.data.stream import RowStream
    from ulysft.errors import UserError
    from ulysft.steps import StepPlan, plan_steps
    from ulysft.training.loop import train

__version__ = "0.1.0"
__all__ = ["Config", "RowStream", "StepPlan", "UserError", "load_config", "plan_steps", "train"]

_HOMES = {
    "Config": "ulysft.config",
    "RowStream": "ulysft.data.stream",
    "StepPlan": "ulysft.steps",
    "UserError": "ulysft.errors",
    "load_config": "ulysft.config",
    "plan_steps": "ulysft.steps",
    "train": "ulysft.training.loop",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'ulysft' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
