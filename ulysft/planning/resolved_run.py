"""The result of `preflight`: a checked run, with its DeepSpeed JSON and its memory settings chosen."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch

from ulysft.config import Config
from ulysft.config.deepspeed.json_file import AUTO
from ulysft.data.corpus import Corpus
from ulysft.errors import UserError
from ulysft.log import logger
from ulysft.model.hf.frozen_model import FrozenModel
from ulysft.model.hf.loading import choose_dtype
from ulysft.model.hf.router_loss import router_aux_loss_weight
from ulysft.model.memory_config import MemoryConfig
from ulysft.planning.advice import hint_to_fit
from ulysft.planning.ds_choice import advice_to_switch_json, choose_ds_config, choose_for_evaluation, much_faster_json
from ulysft.planning.footprint import Footprint, Hardware
from ulysft.planning.gpu_specs import Rates
from ulysft.planning.memory import MemoryModel
from ulysft.planning.work import Work, step_work, supervised_share
from ulysft.pretrained.model_config import Pretrained
from ulysft.steps import StepPlan

# The row length to assume when only the unread data could tell it. A run that does not fit with such short rows will
# not fit with any.
_SHORT_ROW = 256


class Fit(NamedTuple):
    """How a run uses its hardware, with no setting left on `auto`."""

    model: MemoryModel  # Its settings name the DeepSpeed JSON that was chosen.
    memory: MemoryConfig
    footprint: Footprint | None  # None if the run only evaluates.


@dataclass(frozen=True)
class ResolvedRun:
    """A run that has passed its checks.

    `fit` traces the model, which takes seconds, so it is computed on first use. A run that turns out to be finished
    already never needs it.
    """

    config: Config  # The settings, completed with those that the model's adapter brings.
    hardware: Hardware
    pretrained: Pretrained
    reference: FrozenModel | None  # The reference model, if the settings name one.
    trains: bool  # False if the run only evaluates.
    corpus: Corpus | None  # None if the data was not read.
    data_error: UserError | None  # Why the data could not be read, where it is optional.
    plan: StepPlan | None  # None if neither the data nor the settings give the number of steps.

    @property
    def dtype(self) -> torch.dtype:
        return choose_dtype(self.config, self.hardware.device, is_planned=not self.hardware.started)

    @cached_property
    def router_aux_loss(self) -> float:
        """The weight of the routers' load-balancing loss, which is zero if that is not trained."""
        return router_aux_loss_weight(self.config, self.pretrained) if self.trains else 0.0

    @property
    def seq_len(self) -> int:
        """The most tokens that a row may have."""
        if self.corpus:
            return self.corpus.seq_len
        return self.config.data.seq_len or _SHORT_ROW

    @property
    def rates(self) -> Rates | None:
        """How fast a GPU works in the run's precision. Without rates, as on CPUs, no time is estimated."""
        gpu_spec = self.hardware.gpu_spec
        return gpu_spec.rates(bf16=self.dtype == torch.bfloat16) if gpu_spec else None

    @cached_property
    def memory_model(self) -> MemoryModel:
        """The memory model of the settings as they were given, with `ds_config` perhaps still on `auto`."""
        supervised = supervised_share(self.config, self.corpus, self.plan)
        model = MemoryModel.of(
            self.config, self.pretrained, self.hardware, self.seq_len, supervised, trains=self.trains
        )
        if self.reference and self.config.get_task().has_teacher:
            model = replace(model, teacher=self.reference.pretrained)
        # A reference model is run in the layout of the trained model, whatever its own heads would choose.
        return replace(model, sp=self.plan.sequence_parallel) if self.plan else model

    @cached_property
    def work(self) -> Work:
        """The work of the mean training step."""
        model = self.memory_model
        return step_work(self.config, self.corpus, self.plan or model.step_layout(), model.supervised_share)

    @property
    def has_reference_pass(self) -> bool:
        return self.config.get_task().needs_reference_pass(self.corpus.incomplete_columns if self.corpus else None)

    @property
    def scored_steps(self) -> int:
        """The number of steps whose rows the reference pass reads. It reads a row only once, however many epochs."""
        if self.plan is None or not self.has_reference_pass:
            return 0
        return min(self.plan.max_steps, self.plan.steps_per_epoch or self.plan.max_steps)

    @cached_property
    def fit(self) -> Fit:
        """The fastest choices for `auto` with which the run fits, or else those that come closest."""
        if not self.trains:
            model = choose_for_evaluation(self.memory_model)
            return Fit(model, model.memory_config(), None)
        work = self.work if self.rates else None
        model = choose_ds_config(self.memory_model, work, self.rates)
        footprint = model.footprint()
        return Fit(model, footprint.memory, footprint)

    def require_fit(self) -> Fit:
        """Return `fit`, but refuse a training run that does not fit, unless `memory.check` is off.

        If the settings name a DeepSpeed JSON and another one would be much faster, this logs a note.
        """
        config, fit = self.config, self.fit
        if fit.footprint is None:
            return fit
        if not fit.footprint.fits and config.memory.check:
            hint = (
                f"{hint_to_fit(self.memory_model)}. "
                "`ulysft plan` shows what uses the memory. To start the run anyway, set memory.check=false."
            )
            raise UserError(f"The run does not fit in memory: it needs {fit.footprint.describe()}.", hint)
        if self.rates and config.ds_config != AUTO:
            faster = much_faster_json(fit.model, self.work, self.rates)
            if faster:
                logger.warning(advice_to_switch_json(faster, config.deepspeed), extra={"prefix": "note: "})
        return fit
