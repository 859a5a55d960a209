"""Direct preference optimization (DPO).

An answer's reward is beta times the difference between its log-probabilities under the model and the reference model.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any, ClassVar, Self

from ulysft.batch import MicroBatch
from ulysft.tasks.base import Head, Result, TargetOutputs, count_by_example, sum_by_example, tokens_by_example
from ulysft.tasks.preference import Preference, negative_log_sigmoid


@dataclass(frozen=True)
class Dpo(Preference):
    beta: float = 0.1
    loss_type: str = "sigmoid"
    sft_weight: float = 0.0
    reference_name: str | None = None

    title = "direct preference optimization"
    record_formats = "answer pairs"
    eval_metrics: ClassVar = {"reward_margin": "max", "pair_accuracy": "max"}
    step_metrics = ("reward_margin", "pair_accuracy")
    lr_scale = 0.05  # At the learning rates of fine-tuning, both answers soon become unlikely.
    settings_section = "dpo"
    reference_setting = "dpo.reference"

    @classmethod
    def from_config(cls, config: Any) -> Self:
        settings = config.dpo
        return cls(settings.beta, settings.loss, settings.sft_weight, settings.reference)

    def before_training(self, run: Any, folder: Path | None, should_stop: Callable[[float], str | None]) -> str | None:
        # These need torch, which loading settings does not.
        from ulysft.tasks.reference.log_probs import LogProbs
        from ulysft.tasks.reference.scoring import ReferencePass

        return ReferencePass(run, LogProbs(folder)).attach(should_stop)

    def config_for_evaluation(self, config: Any, model_path: Path) -> Any:
        from ulysft.tasks.reference.log_probs import LogProbs
        from ulysft.tasks.reference.scoring import with_reference_of_its_run

        if self.reference_name:
            return config
        return with_reference_of_its_run(config, "dpo.reference", model_path, LogProbs.name)

    def loss(self, head: Head, batch: MicroBatch) -> Any:
        token_losses = head.gather(head.token_losses())  # An answer may be spread over several ranks.
        log_probs = -head.sum_by_example(token_losses)
        lengths = head.sum_by_example(token_losses.new_ones(len(token_losses)))
        pair_losses = self._pair_losses(log_probs - head.reference, lengths, head.pairs)
        # The supervised term is a mean over the step's chosen tokens, whereas the head divides by the step's pairs.
        sft_scale = self.sft_weight * batch["step"].examples / max(1, batch["step_chosen_tokens"])
        chosen_log_probs = log_probs[head.pairs[:, 0]]
        return head.share((pair_losses - sft_scale * chosen_log_probs).sum())

    def _pair_losses(self, log_ratios: Any, lengths: Any, pairs: Any) -> Any:
        if self.loss_type == "ipo":
            chosen, rejected = (log_ratios / lengths)[pairs.T]
            return (chosen - rejected - 1 / (2 * self.beta)).square()
        chosen, rejected = log_ratios[pairs.T]
        return negative_log_sigmoid(self.beta * (chosen - rejected))

    def results(self, batch: MicroBatch, outputs: TargetOutputs) -> Iterator[Result]:
        reference, pairs = batch["reference"], batch["pairs"]
        chosen, rejected = pairs.T
        log_probs = -reference.new_tensor(sum_by_example(batch, outputs["losses"]))
        lengths = reference.new_tensor(count_by_example(batch))
        rewards = self.beta * (log_probs - reference)
        results = self.pair_results(
            batch,
            loss=self._pair_losses(log_probs - reference, lengths, pairs),
            chosen_reward=rewards[chosen],
            rejected_reward=rewards[rejected],
            correct=rewards[chosen] > rewards[rejected],
            chosen_log_prob=log_probs[chosen],
            rejected_log_prob=log_probs[rejected],
            chosen_tokens=lengths[chosen].long(),
        )
        predicted = tokens_by_example(batch, outputs["predictions"])
        expected = tokens_by_example(batch, outputs["labels"])
        for result, example in zip(results, chosen.tolist(), strict=True):
            yield result | {"expected": expected[example], "predicted": predicted[example]}

    def summarize(self, results: Sequence[Result]) -> dict[str, float]:
        def mean(key: str) -> float:
            return fmean(result[key] for result in results)

        return super().summarize(results) | {
            "loss": mean("loss") - self.sft_weight * mean("chosen_log_prob") / mean("chosen_tokens"),
            "reward_margin": mean("chosen_reward") - mean("rejected_reward"),
        }

    def describe_example(self, part: int, tokens: int, targets: int) -> str:
        return f"{super().describe_example(part, tokens, targets)}, {targets:,} scored"

    def describe_settings(self) -> list[str]:
        supervised = f", plus {self.sft_weight:g} x the SFT loss of the chosen answers" if self.sft_weight else ""
        return [
            f"DPO: {self.loss_type} loss with beta {self.beta:g}{supervised}",
            f"Reference: {self.reference_name or 'the model that the run starts from'}",
        ]

    def mock_record(self, ids: Any, answer_tokens: int) -> dict[str, Any]:
        # Each answer repeats the prompt's last token, so the row has room for one token less.
        return super().mock_record(ids[1:], min(answer_tokens, (len(ids) - 2) // 2))
