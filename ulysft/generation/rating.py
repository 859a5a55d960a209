"""Rates a prompt's answers by the expected answer and by the user's reward function, and chooses those to keep."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any, Literal

from ulysft.data.chat.adapters.messages import holds_messages, without_final_answer
from ulysft.data.formats.field_names import ANSWER_FIELDS
from ulysft.data.formats.generation.answer_lines import FUNCTION_VALUE_KEY
from ulysft.data.tokenization.vocabulary import Vocabulary
from ulysft.generation import metrics
from ulysft.generation.output import as_messages
from ulysft.generation.prompts import Answer, Decoding, Prompt
from ulysft.sampling import episodes
from ulysft.tasks.base import Result
from ulysft.tasks.online.rewards import Group, RewardFunction, prompt_in
from ulysft.training.metrics.breakdowns import summarize_by_length

Keep = Literal["all", "correct", "best"]


class Rater:
    """Turns answers into results, which the progress file stores. They do not repeat the prompt, which may be long.

    With `answers_in_fields`, the task's formats read only the prompt, so an expected answer is in the record's fields.
    """

    def __init__(
        self, vocabulary: Vocabulary, decoding: Decoding, function: RewardFunction | None, *, answers_in_fields: bool
    ) -> None:
        self._vocabulary = vocabulary
        self._decoding = decoding
        self._function = function
        self._answers_in_fields = answers_in_fields

    def expected(self, prompt: Prompt) -> str | None:
        if prompt.answer is not None:
            return self._decode(prompt.answer.tolist())
        if not self._answers_in_fields:
            return None
        values = (_fields_of(prompt).get(name) for name in ANSWER_FIELDS)
        return next((str(value) for value in values if isinstance(value, str | int) and str(value).strip()), None)

    def rate(self, prompt: Prompt, answers: Sequence[Answer]) -> list[Result]:
        expected = self.expected(prompt)
        results: list[Result] = []
        for sample, answer in enumerate(answers):
            generated = self._decode(answer.token_ids)
            result = {
                "sample": sample,
                "tokens": prompt.length + (0 if prompt.answer is None else len(prompt.answer)),
                **({} if expected is None else {"expected": expected}),
                "generated": generated,
                **answer._asdict(),
            }
            if expected is not None:
                result["exact_match"] = metrics.exact_match(generated, expected)
                result["token_f1"] = metrics.token_f1(generated, expected)
            results.append(result)
        if self._function:
            (values,) = self._function.score([self._as_group(prompt, answers)])
            for result, value in zip(results, values, strict=True):
                result[FUNCTION_VALUE_KEY] = value
        return results

    def _as_group(self, prompt: Prompt, answers: Sequence[Answer]) -> Group:
        """Give the reward function what online training gives it."""
        ids, fields = prompt.ids.tolist(), _fields_of(prompt)
        given = prompt_in(fields)
        if isinstance(given, list) and self._answers_in_fields:
            given = without_final_answer(given)
        elif holds_messages(given) and prompt.text:  # The record may go on after the turn that has been answered.
            given = as_messages(prompt.text, str(self._vocabulary.template_source))
        elif not isinstance(given, str):
            given = self._vocabulary.decode(ids)
        rollouts = []
        for answer in answers:
            text = self._decode(answer.token_ids)
            messages: list[Any] = [{"role": "assistant", "content": text}]
            is_sampled = [True] * len(answer.token_ids)
            rollouts.append(episodes.Rollout(answer.token_ids, is_sampled, [], text, messages, not answer.stopped, {}))
        return Group(episodes.Prompt(prompt.source, ids, prompt.record, {}), given, rollouts)

    def _decode(self, token_ids: list[int]) -> str:
        return self._vocabulary.decode(self._decoding.without_stop(token_ids))


def results_to_keep(results: Sequence[Result], keep: Keep) -> list[Result]:
    """Choose among one prompt's results. Only `all` keeps an answer that is cut off or empty, or one twice."""
    if keep == "all":
        return list(results)
    distinct: dict[str, Result] = {}
    for result in results:
        if result["stopped"] and result["generated"].strip():
            distinct.setdefault(result["generated"].strip(), result)
    if keep == "correct":
        return [result for result in distinct.values() if result.get("exact_match")]
    return sorted(distinct.values(), key=lambda result: -result[FUNCTION_VALUE_KEY])[:1]


def summarize(groups: Sequence[Sequence[Result]]) -> dict[str, Any]:
    """Return the metrics of all answers, kept or not. Each group has the results of one prompt."""
    results = [result for group in groups for result in group]
    summary: dict[str, Any] = {"prompts": len(groups)}
    if compared := [result for result in results if "expected" in result]:
        summary |= summarize_by_length(metrics.summarize, compared)
        matches = [[result["exact_match"] for result in group] for group in groups if "expected" in group[0]]
        summary["any_exact_match"] = fmean(map(any, matches))
    if FUNCTION_VALUE_KEY in results[0]:
        summary[FUNCTION_VALUE_KEY] = fmean(result[FUNCTION_VALUE_KEY] for result in results)
    cut_off = sum(not result["stopped"] for result in results)
    return summary | {"examples": len(results), "compared": len(compared), "cut_off": cut_off}


def _fields_of(prompt: Prompt) -> dict[str, Any]:
    """Return the fields of a prompt's record under their usual names."""
    return prompt.cache.files[prompt.cache.table["file"][prompt.example]].columns.pick(prompt.record)
