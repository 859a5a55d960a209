"""Direct preference optimization. An answer's reward is beta times its log-probability over the reference model's."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any, Self

from ulysft.batch import MicroBatch
from ulysft.tasks.base import Head, Loss, Result, count_by_example, sums_by_example, tokens_by_example
from ulysft.tasks.preference import Preference, sigmoid_loss


@dataclass(frozen=True)
class Dpo(Preference):
    beta: float = 0.1
    ipo: bool = False
    sft_weight: float = 0.0

    title = "direct preference optimization"
    shapes = "answer pairs"
    learns_to_stop = True
    has_reference = True
    shown = logged = ("reward_margin", "pair_accuracy")
    lr_scale = 0.05  # at the rates of fine-tuning, both answers soon become unlikely

    def configured(self, config: Any) -> Self:
        return replace(self, beta=config.dpo.beta, ipo=config.dpo.loss == "ipo", sft_weight=config.dpo.sft_weight)

    def describe_example(self, part: int, tokens: int, targets: int) -> str:
        return f"{super().describe_example(part, tokens, targets)}, {targets:,} scored"

    def mock_record(self, ids: Any, answer: int) -> dict[str, Any]:
        return super().mock_record(ids[1:], min(answer, (len(ids) - 2) // 2))  # each answer has the prompt's last token

    def loss(self, head: Head, batch: MicroBatch, weight: float) -> Loss:
        (own, choices), count = head.token_losses(), len(batch["examples"])
        losses = head.gather(own)  # an answer may lie on several ranks
        log_probs, lengths = -head.by_example(losses, count), head.by_example(losses.new_ones(len(losses)), count)
        total = self._pair_losses(log_probs - head.reference, lengths, head.pairs)
        # The supervised term is a mean over the step's chosen tokens, and `weight` divides by its pairs.
        by_token = self.sft_weight * batch["step"].examples / max(1, batch["step_chosen_tokens"])
        return head.share((total - by_token * log_probs[head.pairs[:, 0]]).sum() * weight), own, choices, head.labels

    def log_probs(self, batch: MicroBatch, figures: list[list[float]]) -> list[float]:
        return [-loss for loss in sums_by_example(batch, figures[0])]

    def results(self, batch: MicroBatch, figures: list[list[float]]) -> Iterator[Result]:
        reference, pairs = batch["reference"], batch["pairs"]
        log_probs, lengths = map(reference.new_tensor, (self.log_probs(batch, figures), count_by_example(batch)))
        chosen, rejected = self.beta * (log_probs - reference)[pairs.T]
        predicted, expected = (tokens_by_example(batch, ids) for ids in figures[1:])
        results = self.by_pair(
            batch,
            loss=self._pair_losses(log_probs - reference, lengths, pairs),
            chosen_reward=chosen,
            rejected_reward=rejected,
            correct=chosen > rejected,
            chosen_log_prob=log_probs[pairs[:, 0]],
            rejected_log_prob=log_probs[pairs[:, 1]],
            chosen_tokens=lengths[pairs[:, 0]].long(),
        )
        for result, example in zip(results, pairs[:, 0].tolist(), strict=True):
            yield result | {"expected": expected[example], "predicted": predicted[example]}

    def summarize(self, results: Sequence[Result]) -> dict[str, float]:
        def mean(key: str) -> float:
            return fmean(result[key] for result in results)

        return super().summarize(results) | {
            "loss": mean("loss") - self.sft_weight * mean("chosen_log_prob") / mean("chosen_tokens"),
            "reward_margin": mean("chosen_reward") - mean("rejected_reward"),
        }

    def _pair_losses(self, log_ratios: Any, lengths: Any, pairs: Any) -> Any:
        chosen, rejected = (log_ratios / lengths if self.ipo else log_ratios)[pairs.T]
        if self.ipo:
            return (chosen - rejected - 1 / (2 * self.beta)).square()
        return sigmoid_loss(self.beta * (chosen - rejected))
