"""Distillation: the KL divergence from a teacher's distribution over the whole vocabulary, at the supervised tokens."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from ulysft.batch import MicroBatch
from ulysft.errors import UserError
from ulysft.tasks.base import Head
from ulysft.tasks.sft import Sft


@dataclass(frozen=True)
class Distill(Sft):
    reference_name: str | None = None
    loss_type: str = "forward_kl"
    temperature: float = 1.0
    teacher_rope: dict[str, Any] | None = None

    title = "distillation"
    settings_section = "distill"
    reference_setting = "distill.teacher"
    has_teacher = True

    @classmethod
    def from_config(cls, config: Any) -> Self:
        settings = config.distill
        return cls(settings.teacher, settings.loss, settings.temperature, settings.teacher_rope)

    def check_settings(self, config: Any) -> None:
        if self.reference_name is None:
            hint = "Set distill.teacher to a model that has the same tokenizer as the trained one."
            raise UserError("task=distill needs a teacher, but distill.teacher is not set.", hint)

    def before_training(self, run: Any, folder: Path | None, should_stop: Callable[[float], str | None]) -> str | None:
        # These need torch, which loading settings does not.
        from ulysft.tasks.reference.scoring import ReferencePass
        from ulysft.tasks.reference.teacher import TeacherStates

        return ReferencePass(run, TeacherStates(run, folder)).attach(should_stop)

    def loss(self, head: Head, batch: MicroBatch) -> Any:
        return head.divergence_from_teacher(reverse=self.loss_type == "reverse_kl")

    def describe_settings(self) -> list[str]:
        direction = "reverse" if self.loss_type == "reverse_kl" else "forward"
        return [f"Teacher: {self.reference_name}, with the {direction} KL at temperature {self.temperature:g}"]
