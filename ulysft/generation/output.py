"""Makes each answer a line that is training data: a record with the prompt and the generated answer.

The record is text, so that a model with another tokenizer can read it. Each one is tokenized as training would. If no
text gives back the tokens of the prompt, the line gets token ids as well.
"""

import json
from collections.abc import Iterator
from typing import Any

import numpy as np
import xxhash

from ulysft.batch import IGNORE
from ulysft.config import Config
from ulysft.config.data_settings import DataSettings
from ulysft.data.cache.annotations import as_json
from ulysft.data.cache.encoder import Encoder
from ulysft.data.chat.conversation import Turn
from ulysft.data.field_usage import Fields
from ulysft.data.formats.generation.answer_lines import FORMAT, FORMAT_KEY, tokenizer_digest
from ulysft.data.formats.prompts import join_paragraphs
from ulysft.data.sources.records import Record
from ulysft.data.tokenization.vocabulary import Vocabulary
from ulysft.generation.parsing import TextPrompt
from ulysft.generation.prompts import Prompt
from ulysft.generation.reading import answer_spans, file_in_memory, in_memory_cache, with_default_task
from ulysft.pretrained.model_config import Pretrained
from ulysft.tasks.base import Result

PROMPT_END_TOKENS = 48  # A line shows this many tokens of its prompt's end.


class AnswerLineBuilder:
    """Makes the lines of the file of answers. They are checked under the default data settings."""

    def __init__(self, config: Config, pretrained: Pretrained, vocabulary: Vocabulary) -> None:
        data = DataSettings(bad_records="skip")
        config = with_default_task(config).model_copy(update={"data": data})
        self._encoder = Encoder(config, vocabulary, pretrained, [file_in_memory("answers", data)], copy_ids=True)
        self._vocabulary = vocabulary
        self._has_tokenizer = vocabulary.token_ids_by_text() is not None

    def line(self, prompt: Prompt, result: Result) -> Result:
        ids = prompt.ids
        line = _json_value(prompt.annotations) | {
            "source": prompt.source,
            "part": int(prompt.cache.table["part"][prompt.example]),
            "turn": prompt.turn,
            "group": xxhash.xxh3_64_hexdigest(ids.astype("<i4").tobytes()),
            "prompt_end": self._vocabulary.decode(ids[-PROMPT_END_TOKENS:].tolist()),
        }
        line |= {key: value for key, value in result.items() if key not in ("token_ids", "text")}
        return line | {FORMAT_KEY: FORMAT} | self._record(prompt, result["text"], result["token_ids"])

    def _record(self, prompt: Prompt, text: str, token_ids: list[int]) -> Fields:
        def as_token_ids() -> Fields:
            return {"input_ids": prompt.ids.tolist() + token_ids, "labels": [IGNORE] * prompt.length + token_ids}

        if not self._has_tokenizer:
            return as_token_ids()
        candidates = list(self._text_records(prompt, text))
        if not text.strip():  # Only a task that learns from bad answers reads such a line.
            return candidates[0][0]
        for record, is_stripped in candidates:
            answer = self._read_answer(record, prompt)
            if answer is not None and (answer.strip() == text.strip() if is_stripped else answer == text):
                return record
        return candidates[0][0] | as_token_ids() | {"tokenizer": tokenizer_digest(self._vocabulary)}

    def _text_records(self, prompt: Prompt, text: str) -> Iterator[tuple[Fields, bool]]:
        """Yield the records that may hold an answer, the best first, and whether each has stripped the answer.

        A template may trim a turn's white space, and a marker brings a space of its own.
        """
        has_template = bool(self._vocabulary.template_source)
        if prompt.text is not None:
            for answer, is_stripped in ((text, False), (text.strip(), True)):
                if record := _as_question_and_answer(prompt.text, answer):
                    yield record, is_stripped
                if has_template:
                    yield _as_conversation(prompt.text, answer, str(self._vocabulary.template_source)), is_stripped
        if prompt.text is None or not has_template:
            ids, leading_ids = prompt.ids.tolist(), self._vocabulary.leading_ids
            own_ids = ids[len(leading_ids) :] if ids[: len(leading_ids)] == leading_ids else ids
            yield {"prompt": self._vocabulary.decode(own_ids), "completion": text}, False

    def _read_answer(self, record: Fields, prompt: Prompt) -> str | None:
        """Return the answer that training would learn from a record, or None unless it follows exactly this prompt."""
        chunk = self._encoder([Record(0, 1, 0, 0, record)])
        if len(chunk.table) != 1 or chunk.unused_fields:
            return None
        cache = in_memory_cache(chunk, self._encoder.files)
        (start, labels), *further_answers = answer_spans(cache, 0)
        if further_answers or not np.array_equal(cache.ids(0, 0, start), prompt.ids):
            return None
        return prompt.continuation(labels[:-1].tolist(), self._vocabulary)


def _as_question_and_answer(prompt: TextPrompt, answer: str) -> Fields | None:
    """Return a record with a question and its answer, or None if the prompt has earlier turns.

    `context` stays a field of its own, so that training can share the document, and split the data by it.
    """
    question, turns = prompt.question, prompt.turns
    if question is None or len(turns) > 1 or any(turn.role != "system" or not turn.is_text_only for turn in turns):
        return None
    fields = {"system": turns[0].text if turns else "", "context": question.context}
    text = join_paragraphs(question.instruction, question.question, question.input)
    filled_fields = {name: value for name, value in fields.items() if value}
    return filled_fields | {"question": text, "answer": answer} | _template_fields(prompt)


def _as_conversation(prompt: TextPrompt, answer: str, template_source: str) -> Fields:
    messages = [*as_messages(prompt, template_source), {"role": "assistant", "content": answer}]
    return {"messages": messages} | _template_fields(prompt)


def as_messages(prompt: TextPrompt, template_source: str) -> list[Fields]:
    turns = [*prompt.turns, Turn("user", prompt.question.text)] if prompt.question else prompt.turns
    return [_as_message(turn, template_source) for turn in turns if turn.text or not turn.template_options]


def _as_message(turn: Turn, template_source: str) -> Fields:
    """Write a turn of the prompt in OpenAI's format. An earlier answer is marked, so that it is not trained on."""
    content = turn.content if isinstance(turn.content, str) else [{"type": "text", "text": part} for part in turn.parts]
    fields = {"reasoning_content": turn.thinking, "tool_calls": turn.tool_calls, **turn.call_reference}
    message: Fields = {"role": turn.role, "content": content} | {key: value for key, value in fields.items() if value}
    message |= {key: value for key, value in turn.extra_fields.items() if key in template_source}
    return _json_value(message | {"train": False} if turn.role == "assistant" else message)


def _template_fields(prompt: TextPrompt) -> Fields:
    options = dict(prompt.options)
    for turn in prompt.turns:
        options = turn.template_options | options
    fields = {"tools": options.pop("tools", None), "chat_template_kwargs": options}
    return _json_value({name: value for name, value in fields.items() if value})


def _json_value(value: Any) -> Any:
    """Return a value of a table's cell as JSON has it. Dates and the like become text."""
    return json.loads(as_json(value))
