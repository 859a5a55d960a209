"""Group relative policy optimization (GRPO): a clipped policy gradient on rollouts that have rewards.

Clipping is not linear, so a token that several rollouts share gets one term of the loss for each of them. The losses
and their denominators are those of TRL's `GRPOTrainer`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from ulysft.batch import MicroBatch, StepInfo, targets_by_example_token
from ulysft.errors import UserError
from ulysft.tasks.base import (
    GROUP,
    PROMPT,
    Column,
    Head,
    Result,
    RolloutSpec,
    TargetOutputs,
    Task,
    count_by_example,
)

if TYPE_CHECKING:
    import numpy as np
    from torch import Tensor

REWARD = Column("reward", optional=True)
ADVANTAGE = Column("advantage", per="token", optional=True, kind="number or list")
LOG_PROBS = Column("logprobs", per="token", optional=True)
ROLLOUT_COLUMNS: Sequence[Column] = (REWARD, ADVANTAGE, LOG_PROBS, GROUP, PROMPT)
# A run adds this column to its micro-batches. It is NaN for the rollouts that the reference model has not scored.
REFERENCE_LOG_PROBS = Column("reference_logprobs", per="token", optional=True)

DEFAULT_CLIP = (0.2, 0.28)
_DEFAULT_CISPO_CAP = 5.0  # TRL recommends this value, from the ScaleRL paper.
_STD_OFFSET = 1e-4
_MAX_LOG_PROB = 1e-3  # Rounding can put a certain token's log-probability just above zero.
_STEP_METRICS: tuple[str, ...] = ("reward", "clip_fraction", "kl", "logprob_gap")
_ONLINE_SETTINGS = ("rollout", "num_generations")


class _TokenTerms(NamedTuple):
    """Each field has a value for each supervised token of each rollout."""

    losses: Tensor
    is_clipped: Tensor
    kl: Tensor
    log_ratios: Tensor


@dataclass(frozen=True)
class Grpo(Task):
    """Trains on rollouts from files. With `grpo.reward`, `from_config` returns an `OnlineGrpo` instead."""

    loss_type: str = "dapo"
    clip: tuple[float, float] = DEFAULT_CLIP
    beta: float = 0.0
    scale_rewards: bool = True
    reference_name: str | None = None
    temperature: float = 1.0
    max_new_tokens: int = 512
    is_streamed: bool = False

    title = "group relative policy optimization"
    columns = ROLLOUT_COLUMNS
    unit = "rollout"
    lr_scale = 0.05
    shares_as_tree = True
    learns_from_bad_answers = True
    ignored_fields = ("completion_text", "prompt_source", "policy_step")
    eval_metrics: ClassVar = {"clip_fraction": "min", "logprob_gap": "min"}
    step_metrics = optional_metrics = _STEP_METRICS
    settings_section = "grpo"
    reference_setting = "grpo.reference"

    @classmethod
    def from_config(cls, config: Any) -> Any:
        grpo, sampling = config.grpo, config.sampling
        settings = {
            "loss_type": grpo.loss,
            "clip": grpo.clip,
            "beta": grpo.beta,
            "scale_rewards": grpo.scale_rewards,
            "reference_name": grpo.reference,
            "temperature": sampling.temperature,
            "max_new_tokens": sampling.max_new_tokens,
            "is_streamed": config.data.streaming,
        }
        if grpo.reward is None:
            return cls(**settings)
        rollout_spec = RolloutSpec(
            rollouts=grpo.num_generations,
            max_new_tokens=sampling.max_new_tokens,
            is_in_job=sampling.server is None,
            keeps_starting_weights=grpo.beta > 0,
        )
        reward_function = None if grpo.rollout else grpo.reward
        return OnlineGrpo(**settings, sampling=rollout_spec, reward_function=reward_function)

    def check_settings(self, config: Any) -> None:
        if self.loss_type == "cispo" and self._cispo_cap <= 1:
            raise UserError(
                f"grpo.loss=cispo caps the probability ratio at the second number of grpo.clip, and a cap of "
                f"{self.clip[1]:g} would clip even the tokens whose probability has not changed.",
                "Set a cap above 1, as in 'grpo.clip=[0,5]'.",
            )
        if self.temperature == 0:
            problem = "sampling.temperature is 0, but the loss of task=grpo divides the logits by it."
            raise UserError(problem, "Set it above 0. For greedy answers from `ulysft generate`, pass --greedy.")
        if config.data.repeated_turns == "once":
            problem = "data.repeated_turns=once does not apply to task=grpo, where each rollout weights a turn itself."
            raise UserError(problem, "Remove data.repeated_turns.")
        if self.sampling:
            return
        for name in _ONLINE_SETTINGS:
            if name in config.grpo.model_dump(exclude_defaults=True):
                key = f"grpo.{name}"
                hint = f"To train online, set grpo.reward. To train on rollouts from files, remove {key}."
                raise UserError(f"{key} applies only to online training, but grpo.reward is not set.", hint)

    def settings_for_identity(self, config: Any) -> dict[str, dict[str, Any]]:
        grpo = config.grpo.model_dump(mode="json")
        for key in ("reward", "rollout"):  # A function counts by its name, so that its file may move or get a fix.
            grpo[key] = grpo[key] and grpo[key].rpartition(":")[2]
        return {"grpo": grpo, "sampling": config.sampling.model_dump(mode="json", exclude={"server"})}

    # The data.

    def check_record(self, values: Mapping[str, Any]) -> None:
        if _is_absent(values[ADVANTAGE.name]):
            if _is_absent(values[REWARD.name]):
                raise UserError(
                    "The rollout has neither a reward nor an advantage.",
                    "Give it a number in the field reward, or name that field with data.columns.reward=FIELD. If the "
                    "records are prompts, set grpo.reward to your reward function.",
                )
            if self.is_streamed:
                raise UserError(
                    "The rollout has a reward but no advantage, and a stream cannot compare it with the rest of its "
                    "group.",
                    "Remove data.streaming, or give each rollout its advantage.",
                )
        log_probs = values[LOG_PROBS.name]
        if not _is_absent(log_probs) and log_probs.max(initial=0) > _MAX_LOG_PROB:
            problem = f"The field logprobs holds {log_probs.max():g}, but a log-probability cannot be above 0."
            raise UserError(problem, "Give the natural logarithm of each token's probability.")

    def compute_advantages(self, columns: Mapping[str, np.ndarray], table: np.ndarray) -> np.ndarray:
        import numpy as np

        rewards, advantages = columns[REWARD.name], columns[ADVANTAGE.name]
        distinct_groups, groups = np.unique(columns[GROUP.name], return_inverse=True)
        # A rollout may be several examples, and counts only once.
        is_counted = (table["part"] == 0) & ~np.isnan(rewards)
        counted_groups, counted_rewards = groups[is_counted], rewards[is_counted]

        def sum_by_group(values: np.ndarray | None) -> np.ndarray:
            return np.bincount(counted_groups, values, len(distinct_groups))

        sizes = sum_by_group(None)
        means = sum_by_group(counted_rewards) / np.maximum(1, sizes)
        variances = sum_by_group((counted_rewards - means[counted_groups]) ** 2) / np.maximum(1, sizes - 1)
        one_reward_per_group = np.zeros(len(distinct_groups))
        one_reward_per_group[counted_groups] = counted_rewards
        is_uniform = (sum_by_group(counted_rewards != one_reward_per_group[counted_groups]) == 0)[groups]
        group_advantages = np.where(is_uniform, 0.0, rewards - means[groups])
        if self.scale_rewards:
            group_advantages /= np.sqrt(variances[groups]) + _STD_OFFSET

        stops = np.cumsum(table["targets"], dtype=np.int64)
        starts = stops - table["targets"]
        lacks_advantage = np.isnan(advantages[starts])
        for example in np.flatnonzero(lacks_advantage).tolist():
            advantages[starts[example] : stops[example]] = group_advantages[example]
        if self.beta:  # The KL term learns from every rollout.
            return np.zeros(len(table), bool)
        return lacks_advantage & is_uniform

    def cache_key_settings(self) -> list[Any]:
        return [self.scale_rewards, self.beta > 0, self.is_streamed]

    def inspected_values(self, columns: Mapping[str, list[float]]) -> dict[str, float | list[float]]:
        (reward,), advantages = columns[REWARD.name], columns[ADVANTAGE.name]
        values: dict[str, float | list[float]] = {} if math.isnan(reward) else {"reward": reward}
        return values | {"advantage": advantages[0] if len(set(advantages)) == 1 else advantages}

    def mock_record(self, ids: Any, answer_tokens: int) -> dict[str, Any]:
        return super().mock_record(ids, answer_tokens) | {"advantage": 1.0 if ids[0] % 2 else -1.0}

    # The reference model.

    @property
    def batch_columns(self) -> Sequence[Column]:
        return (*ROLLOUT_COLUMNS, REFERENCE_LOG_PROBS)

    def needs_reference_pass(self, incomplete_columns: frozenset[str] | None) -> bool:
        return self.beta > 0 or incomplete_columns is None or LOG_PROBS.name in incomplete_columns

    def before_training(self, run: Any, folder: Path | None, should_stop: Callable[[float], str | None]) -> str | None:
        if not self.needs_reference_pass(run.spec.corpus.incomplete_columns):
            return None
        # These need torch, which loading settings does not.
        from ulysft.tasks.reference.scoring import ReferencePass
        from ulysft.tasks.reference.token_log_probs import TokenLogProbs

        log_probs = TokenLogProbs(run, folder, REFERENCE_LOG_PROBS, unless_given=None if self.beta else LOG_PROBS)
        return ReferencePass(run, log_probs).attach(should_stop)

    def config_for_evaluation(self, config: Any, model_path: Path) -> Any:
        from ulysft.tasks.reference.scoring import record_of_its_run, with_reference_of_its_run
        from ulysft.tasks.reference.token_log_probs import TokenLogProbs

        # A model that no run has scored rollouts for, such as a base model, is its own reference.
        if self.reference_name or not record_of_its_run(model_path, TokenLogProbs.name):
            return config
        return with_reference_of_its_run(config, "grpo.reference", model_path, TokenLogProbs.name)

    # The loss.

    def denominator(self, step: StepInfo) -> int:
        if self.loss_type == "gspo":
            return step.examples
        if self.loss_type == "dr_grpo":
            return step.examples * self.max_new_tokens
        return step.supervised_tokens

    def loss(self, head: Head, batch: MicroBatch) -> Any:
        log_probs = -head.by_example_token(head.gather(head.token_losses())).double()
        lengths = head.sum_by_example(log_probs.new_ones(len(batch["targets"]))).long()
        return head.share(self._token_terms(log_probs, head.columns, lengths).losses.sum())

    def _token_terms(self, log_probs: Tensor, columns: Mapping[str, Tensor], lengths: Tensor) -> _TokenTerms:
        """Compute the loss of each token. `lengths` has the number of supervised tokens of each rollout."""

        def for_each_token(values: Tensor) -> Tensor:
            return values.repeat_interleave(lengths, output_size=len(log_probs))

        advantages, sampled = columns[ADVANTAGE.name], columns[LOG_PROBS.name]
        reference = columns.get(REFERENCE_LOG_PROBS.name, sampled.new_full(sampled.shape, math.nan))
        log_ratios = log_probs - reference.where(sampled.isnan(), sampled)
        if self.loss_type == "gspo":  # The ratio of a rollout is the geometric mean of its tokens' ratios.
            totals = log_ratios.cumsum(0)[lengths.cumsum(0) - 1]
            ratios = for_each_token((totals.diff(prepend=totals.new_zeros(1)) / lengths).exp())
        else:
            ratios = log_ratios.exp()

        if self.loss_type == "cispo":
            losses = -ratios.clamp(max=self._cispo_cap).detach() * advantages * log_probs
            is_clipped = (ratios > self._cispo_cap) & (advantages > 0)
        else:
            lowest, highest = 1 - self.clip[0], 1 + self.clip[1]
            losses = -(ratios * advantages).minimum(ratios.clamp(lowest, highest) * advantages)
            is_clipped = ((ratios < lowest) & (advantages < 0)) | ((ratios > highest) & (advantages > 0))

        # This is Schulman's k3 estimator. The ratio corrects it for tokens that another policy has sampled.
        reference_log_ratios = reference - log_probs
        kl = (reference_log_ratios.exp() - reference_log_ratios - 1) * log_ratios.exp()
        if self.beta:
            losses = losses + self.beta * kl
        if self.loss_type == "gspo":
            losses = losses / for_each_token(lengths)
        return _TokenTerms(losses, is_clipped, kl, log_ratios)

    @property
    def _cispo_cap(self) -> float:
        return _DEFAULT_CISPO_CAP if self.clip == DEFAULT_CLIP else self.clip[1]

    # The metrics.

    def results(self, batch: MicroBatch, outputs: TargetOutputs) -> Iterator[Result]:
        columns, lengths = batch["columns"], count_by_example(batch)
        advantages = columns[ADVANTAGE.name]
        log_probs = -advantages.new_tensor(outputs["losses"])[targets_by_example_token(batch["example_targets"])]
        terms = self._token_terms(log_probs, columns, batch["targets"].new_tensor(lengths))
        values_by_token = {
            "advantage": advantages,
            "log_prob": log_probs,
            "clip_fraction": terms.is_clipped.double(),
            "kl": terms.kl,
            "logprob_gap": terms.log_ratios.abs(),
        }
        means = {
            name: [float(part.mean()) for part in values.split(lengths)] for name, values in values_by_token.items()
        }
        means["reward"] = columns[REWARD.name].tolist()
        for index, example in enumerate(batch["examples"]):
            known = {name: values[index] for name, values in means.items() if name not in ("reward", "kl")}
            known |= {name: means[name][index] for name in ("reward", "kl") if not math.isnan(means[name][index])}
            yield example._asdict() | {"supervised_tokens": lengths[index]} | known

    def summarize(self, results: Sequence[Result]) -> dict[str, float]:
        metrics = {}
        rewards = [result["reward"] for result in results if "reward" in result and not result["part"]]
        if rewards:
            metrics["reward"] = fmean(rewards)
        for name in ("clip_fraction", "kl", "logprob_gap"):
            known = [result for result in results if name in result]
            if known:
                tokens = [result["supervised_tokens"] for result in known]
                metrics[name] = fmean([result[name] for result in known], weights=tokens)
        return metrics

    def describe_settings(self) -> list[str]:
        if self.loss_type == "cispo":
            clipping = f"ratios capped at {self._cispo_cap:g}"
        else:
            clipping = f"ratios clipped to between {1 - self.clip[0]:g} and {1 + self.clip[1]:g}"
        reference = self.reference_name or "the starting model"
        kl_term = f", plus {self.beta:g} x the KL from {reference}" if self.beta else ""
        return [f"GRPO: {self.loss_type} loss at temperature {self.temperature:g}, with {clipping}{kl_term}"]


@dataclass(frozen=True)
class OnlineGrpo(Grpo):
    """Trains on rollouts that each step samples for the prompts of the data. `tasks/online/` does the sampling."""

    sampling: RolloutSpec | None = None
    reward_function: str | None = None

    record_formats = "prompts"
    columns = ()
    unit = "prompt"
    eval_metrics: ClassVar = {"reward": "max"}
    step_metrics = optional_metrics = (*_STEP_METRICS, "uniform_fraction", "truncated_fraction")

    def check_settings(self, config: Any) -> None:
        super().check_settings(config)
        unsupported = {
            "grpo.reference": self.reference_name is not None,
            "data.streaming": self.is_streamed,
            "data.turns": config.data.turns != "auto",
        }
        for key, is_set in unsupported.items():
            if is_set:
                raise UserError(
                    f"{key} cannot be used in online training, which grpo.reward turns on.", f"Remove {key}."
                )

    def cache_key_settings(self) -> list[Any]:
        return []

    def inspected_values(self, columns: Mapping[str, list[float]]) -> dict[str, float | list[float]]:
        return {}

    def describe_example(self, part: int, tokens: int, targets: int) -> str:
        return f": a prompt of {tokens - targets:,} tokens"

    def mock_record(self, ids: Any, answer_tokens: int) -> dict[str, Any]:
        assert self.sampling is not None
        sampled_tokens = self.sampling.row_length(0, self.sampling.rollouts)
        return {"input_ids": ids[: max(1, len(ids) - sampled_tokens)]}

    def needs_reference_pass(self, incomplete_columns: frozenset[str] | None) -> bool:
        return False

    def before_training(self, run: Any, folder: Path | None, should_stop: Callable[[float], str | None]) -> str | None:
        from ulysft.tasks.online.rollouts import OnlineRollouts  # It needs torch, which loading settings does not.

        run.rollouts = OnlineRollouts(run, folder, should_stop)
        return None

    def config_for_evaluation(self, config: Any, model_path: Path) -> Any:
        return config

    def describe_settings(self) -> list[str]:
        assert self.sampling is not None
        sampler = "Transformers, in this job" if self.sampling.is_in_job else "the vLLM server, one step ahead"
        return [*super().describe_settings(), f"Sampler: {sampler}"]


def _is_absent(value: Any) -> bool:
    return isinstance(value, float) and math.isnan(value)
