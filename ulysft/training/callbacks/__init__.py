"""The callbacks that decide when a run logs, saves, evaluates and stops. Read `base` first."""

from ulysft.distributed.stop_requests import StopRequests
from ulysft.training.callbacks.base import Callback
from ulysft.training.callbacks.best_model import KeepBestModel, Patience
from ulysft.training.callbacks.loggers import Logging
from ulysft.training.callbacks.schedules import EvaluationSchedule, SaveSchedule, StopOnSignalOrTimeLimit

__all__ = ["Callback", "built_in_callbacks"]


def built_in_callbacks(stops: StopRequests, logging: Logging) -> list[Callback]:
    """Return the callbacks that every run has beside its logging. Each does nothing if its setting is off."""
    return [
        SaveSchedule(),
        EvaluationSchedule(),
        StopOnSignalOrTimeLimit(stops.reason, lambda: logging.closing_seconds),
        KeepBestModel(),
        Patience(),  # It follows EvaluationSchedule, as it waits for an evaluation that is due.
    ]
