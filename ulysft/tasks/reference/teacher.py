"""What distillation keeps of its teacher: its last hidden state at each target, and its output head.

Those give the teacher's logits over the whole vocabulary, which would take about 30 times as much space to store.
"""

import json
import zlib
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from ulysft.batch import MicroBatch, Teacher
from ulysft.model.added_tokens import refresh_rows
from ulysft.model.tracing.logit_transform import LogitTransform
from ulysft.runtime import disk
from ulysft.tasks.reference.target_values import TargetValues
from ulysft.training.run import Run


class TeacherStates(TargetValues):
    name = "teacher-states"
    description = "the hidden states of the teacher"

    def __init__(self, run: Run, folder: Path | None) -> None:
        assert run.spec.reference is not None
        super().__init__(run, folder, run.spec.reference.pretrained.text_config.hidden_size, run.setup.dtype)
        self._head_file = self.values_folder / "head.safetensors"

    def keep_usable(self, entries: np.ndarray) -> np.ndarray:
        return super().keep_usable(entries if self._head_file.exists() else entries[:0])

    def begin(self, scorer: Run) -> None:
        """Save the head, so that a resumed run need not load the teacher."""
        model = scorer.engine.model
        head, tensors = model.submodules.head, {}
        with scorer.engine.gathered(head):
            refresh_rows(head)
            if scorer.ranks.is_rank0:
                parameters = {"weight": head.weight, "bias": head.bias}
                tensors = {
                    name: value.detach().cpu().clone() for name, value in parameters.items() if value is not None
                }

        @disk.writing(self._head_file)
        def save() -> None:
            metadata = {"transform": json.dumps(model.model_spec.logit_transform), "crc32": _checksum(tensors)}
            save_file(tensors, disk.temporary_path(self._head_file), metadata)
            disk.commit(self._head_file)

        scorer.ranks.run_on_rank0(save)

    def compute(self, scorer: Run, batch: MicroBatch) -> list[tuple[Any, ...]]:
        hidden_states, _ = scorer.engine(batch=batch, scale=1.0, read_head=lambda head: head.hidden_states)
        return scorer.ranks.run_on_all_ranks(partial(self.write, batch, hidden_states))

    def fill_in(self, batch: MicroBatch) -> None:
        weight, bias, transform = self._head
        batch["teacher"] = Teacher(self.read(batch, self.local_targets(batch)), weight, bias, *transform)

    @cached_property
    def _head(self) -> tuple[Tensor, Tensor | None, LogitTransform]:
        """The head's weight and bias on this rank's device, and the transform of its logits."""
        try:
            with safe_open(self._head_file, "pt") as file:
                metadata = file.metadata() or {}
                tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        except (OSError, SafetensorError) as error:
            raise self.damage_error(self._head_file, f"cannot be read ({error})") from None
        if metadata.get("crc32") != _checksum(tensors):
            raise self.damage_error(self._head_file, "has changed since it was written")
        on_device = {name: tensor.to(self.run.ranks.device, copy=True) for name, tensor in tensors.items()}
        transform = LogitTransform(*json.loads(metadata["transform"])).at_temperature(self.run.spec.task.temperature)
        return on_device["weight"], on_device.get("bias"), transform


def _checksum(tensors: dict[str, Tensor]) -> str:
    crc32 = 0
    for name in sorted(tensors):
        crc32 = zlib.crc32(tensors[name].view(torch.uint8).numpy().data, crc32)
    return str(crc32)
