"""Which shape a record has, and the text or tokens of its examples with the answers marked."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ulysft.batch import IGNORE
from ulysft.config import Config
from ulysft.config.schema import DataSettings
from ulysft.data.examples.chat import Message, as_messages, stop_inside, texts_of
from ulysft.data.examples.vocabulary import Vocabulary
from ulysft.data.sources.records import MAX_RECORD_BYTES, BadRecord, Columns, parse_json, quote
from ulysft.data.sources.values import as_answer, as_ids, as_list, as_text, is_ids, without_ending, wrong_type
from ulysft.tasks import TASKS

Fields = dict[str, Any]
Span = tuple[int, int]

# Each question is tokenized with its whole document, so a record's examples together can be far larger than it is.
MAX_EXPANDED_CHARACTERS = 8 * MAX_RECORD_BYTES
# Arguments of `apply_chat_template` itself. Through them a record could bring a template of its own.
_NOT_OPTIONS = {"chat_template", "tokenize", "add_generation_prompt", "continue_final_message", "messages", "self"}


class TextDraft(NamedTuple):
    """An example still to be tokenized. Spans count characters."""

    text: str
    answers: list[Span] | None  # None: all of it
    context: Span = (0, 0)  # what `trim_context` may cut
    templated: bool = False  # the template wrote the special tokens; otherwise BOS and EOS are yet to come
    document: bool = False  # it begins with BOS, whatever the tokenizer's habit


class TokenDraft(NamedTuple):
    """An example that came as ids."""

    ids: np.ndarray
    labels: np.ndarray | None = None  # None: all of it
    untouched: bool = False  # `ids` is the file's whole cell, and can be read from there again
    document: bool = False  # BOS and EOS are yet to come


Draft = TextDraft | TokenDraft


class Shapes:
    def __init__(self, config: Config, vocabulary: Vocabulary) -> None:
        data, self.task = config.data, config.task
        self.marker, self.prompt_marker = data.marker, data.prompt_marker
        self.vocabulary, self.columns = vocabulary, Columns(data.columns)
        # A record may fit several shapes. The one that data.columns speaks of is the one that is meant.
        self._shapes = sorted(_shapes_of(self.task), key=lambda shape: not data.columns.keys() & set(shape[0]))

    def drafts(self, fields: Fields, record: Fields) -> Sequence[Draft]:
        """The examples of a record: one, one for each question, or the chosen and then each rejected."""
        fitting = [(names, build) for names, build in self._shapes if all(name in fields for name in names)]
        if not fitting:
            raise self._no_shape(record)
        # In a table of mixed shapes, the cells of the other shapes are empty.
        filled = (build for names, build in fitting if not _is_empty(fields[names[-1]]))
        return next(filled, fitting[0][1])(self, fields)

    def _no_shape(self, record: Fields) -> BadRecord:
        empty = self.columns.find(record).keys() - self.columns.pick(record).keys()
        seen = ", ".join(quote(name) + " (null)" * (name in empty) for name in list(record)[:30]) or "no fields"
        expected = "; ".join(" + ".join(names) for names, _ in _shapes_of(self.task))
        hint = "Name its fields in data.columns, as in data.columns.answer=output."
        for ours in self.columns.renamed.keys() - self.columns.find(record).keys():
            hint = f"It lacks {quote(self.columns.renamed[ours])}, which data.columns.{ours} names."
        for task in reversed(TASKS):
            if any(self.columns.pick(record).keys() >= set(names) for names, _ in _shapes_of(task)):
                hint = f"It would fit task={task}."
        return BadRecord("no known shape", f"The record has {seen}, but task={self.task} takes {expected}.", hint)

    def marked_text(self, fields: Fields) -> list[Draft]:
        text, eos = as_answer(fields["text"], "text"), self.vocabulary.eos
        if self.marker is None:
            return [TextDraft(without_ending(text, eos), None)]
        written, spans = "", []
        turns = text.split(self.prompt_marker) if self.prompt_marker else [text]
        for number, turn in enumerate(turns):
            asked, marker, answer = turn.rpartition(self.marker)
            written += (self.prompt_marker or "") * bool(number) + asked + marker
            if marker:
                answer = self._bare_answer(answer, "answer after the marker") + eos
                spans.append((len(written), len(written) + len(answer)))
            written += answer
        if not spans:
            hint = "Set data.marker to the words before an answer, or to null to learn the whole text."
            raise BadRecord("no marker", f"The text has no {quote(self.marker)}.", hint)
        return [TextDraft(written, spans, (0, spans[0][0] - len(self.marker)))]

    def completion(self, fields: Fields) -> list[Draft]:
        prompt, completion = fields["prompt"], fields["completion"]
        if _is_turns(prompt) or _is_turns(completion):
            before = _turns(prompt, "prompt", "user")
            return [self._conversation(before + _turns(completion, "completion", "assistant"), fields, len(before))]
        prompt = as_text(prompt, "prompt")
        return [self._joined(prompt, self._bare_answer(completion, "completion"), (0, len(prompt)))]

    def question(self, fields: Fields) -> list[Draft]:
        context = as_text(fields["context"], "context")
        return [self._asked(context, as_text(fields["question"], "question"), fields["answer"], fields)]

    def questions(self, fields: Fields) -> list[Draft]:
        context, wanted = as_text(fields["context"], "context"), "a list of objects with a question and an answer"
        pairs = as_list(fields["qa"], "qa", wanted)
        if len(pairs) * len(context) > MAX_EXPANDED_CHARACTERS:
            raise BadRecord(
                "too many questions",
                f"{len(pairs):,} questions times {len(context):,} characters is over the limit of "
                f"{MAX_EXPANDED_CHARACTERS:,}.",
                "Spread the questions over several records.",
            )
        drafts: list[Draft] = []
        for pair in pairs:
            named = pair | self.columns.pick(pair) if isinstance(pair, dict) else {}
            if named.get("question") is None or named.get("answer") is None:
                raise wrong_type("qa", [pair], wanted)
            drafts.append(self._asked(context, as_text(named["question"], "question"), named["answer"], fields))
        return drafts

    def alpaca(self, fields: Fields) -> list[Draft]:
        instruction, given = as_text(fields["instruction"], "instruction"), as_text(fields.get("input", ""), "input")
        return [self._exchange([instruction, given], given or instruction, fields["output"], fields)]

    def messages(self, fields: Fields) -> list[Draft]:
        name = "conversations" if _is_empty(fields.get("messages", "")) and "conversations" in fields else "messages"
        return [self._conversation(as_messages(fields[name], name), fields)]

    def given_ids(self, fields: Fields) -> list[TokenDraft]:
        name = "input_ids" if "input_ids" in fields else "token_ids"
        ids = as_ids(fields[name], name)
        beside = {}
        for key in ("labels", "completion_mask", "assistant_masks", "attention_mask"):
            if not _is_empty(fields.get(key, "")):
                beside[key] = as_ids(fields[key], key)
                if len(beside[key]) != len(ids):
                    problem = f"There are {len(ids):,} {name} but {len(beside[key]):,} {key}."
                    raise BadRecord("lengths differ", problem, "Give one for each token.")
        labels = beside.get("labels")
        for key in beside.keys() & {"completion_mask", "assistant_masks"}:
            labels = np.where(beside[key], (ids if labels is None else labels).astype(np.int64), IGNORE)
        untouched = "attention_mask" not in beside or bool(beside["attention_mask"].all())
        if not untouched:
            real = beside["attention_mask"] != 0
            ids, labels = ids[real], None if labels is None else labels[real]
        return [TokenDraft(ids, labels, untouched)]

    def document_ids(self, fields: Fields) -> list[Draft]:
        (draft,) = self.given_ids(fields)
        if draft.labels is not None and not np.array_equal(draft.labels[1:], draft.ids[1:]):
            problem = f"task={self.task} learns every token."
            raise BadRecord("labels in pretraining", problem, "For these labels, use task=sft.")
        return [draft._replace(labels=None, document="input_ids" not in fields)]

    def document(self, fields: Fields) -> list[Draft]:
        return [TextDraft(as_answer(fields["text"], "text"), None, document=True)]

    def preference(self, fields: Fields) -> list[Draft]:
        prompt, chosen, rejected = fields.get("prompt", fields.get("input", "")), fields["chosen"], fields["rejected"]
        several = isinstance(rejected, list) and not _is_turns(rejected) and not is_ids(rejected)
        answers = [("chosen", chosen), *(("rejected", one) for one in (rejected if several else [rejected]))]
        if len(answers) < 2:
            raise wrong_type("rejected", rejected, "an answer, or a list of them")
        if is_ids(chosen):
            before = [] if _is_empty(prompt) else [as_ids(prompt, "prompt")]
            return [TokenDraft(np.concatenate([*before, as_ids(answer, name)])) for name, answer in answers]
        if _is_turns(prompt) or _is_turns(chosen):
            return [self._scored_turns(prompt, _turns(answer, name, "assistant"), fields) for name, answer in answers]
        prompt = as_text(prompt, "prompt")
        texts = [without_ending(prompt + as_answer(answer, name), self.vocabulary.eos) for name, answer in answers]
        return [TextDraft(text, [], (0, len(prompt))) for text in texts]

    def _scored_turns(self, prompt: Any, answer: list[Message], fields: Fields) -> TextDraft:
        # Many sets repeat the prompt as the first turn of both answers.
        asked = [] if _is_empty(prompt) else _turns(prompt, "prompt", "user")
        whole = answer[: len(asked)] == asked or (answer[0]["role"] != "assistant" and isinstance(prompt, str))
        messages = _with_system(answer if whole else asked + answer, fields)
        text = self.vocabulary.chat.write(messages, **_template_options(fields))
        return TextDraft(text, [], _find(text, _longest_prompt(messages)), templated=True)

    def _asked(self, context: str, question: str, answer: Any, fields: Fields) -> TextDraft:
        if self.prompt_marker and not self.vocabulary.template:
            question = f"{self.prompt_marker} {question}"
        return self._exchange([context, question], context, answer, fields)

    def _exchange(self, parts: list[str], context: str, answer: Any, fields: Fields) -> TextDraft:
        asked = "\n\n".join(part for part in parts if part)
        if self.vocabulary.template:
            turns = [{"role": "user", "content": asked}, {"role": "assistant", "content": as_answer(answer, "answer")}]
            draft = self._conversation(turns, fields)
            return draft._replace(context=_find(draft.text, context))
        system = as_text(fields.get("system", ""), "system")
        prompt = "\n\n".join(part for part in (system, asked, self.marker or DataSettings().marker) if part)
        return self._joined(prompt, " " + self._bare_answer(answer, "answer"), _find(prompt, context))

    def _conversation(self, messages: list[Message], fields: Fields, given: int = 0) -> TextDraft:
        """The assistant's turns are answers, but for those among the first `given` messages."""
        unlearned = sum(message["role"] == "assistant" for message in messages[:given])
        text, spans = self.vocabulary.chat.turns(_with_system(messages, fields), **_template_options(fields))
        turns = [message for message in messages if message["role"] == "assistant"]
        spans = [span for span, turn in list(zip(spans, turns, strict=True))[unlearned:] if turn.get("weight") != 0]
        if not spans:
            raise BadRecord("nothing supervised", "The conversation has no assistant turn to learn.", "Add one.")
        return TextDraft(text, spans, _find(text, _longest_prompt(messages)), templated=True)

    def _joined(self, prompt: str, answer: str, context: Span) -> TextDraft:
        text = prompt + answer + self.vocabulary.eos
        return TextDraft(text, [(len(prompt), len(text))], context)

    def _bare_answer(self, value: Any, name: str) -> str:
        eos = self.vocabulary.eos
        answer = as_answer(without_ending(as_text(value, name), eos), name)
        if eos in answer:
            raise stop_inside(eos)
        return answer


_Shape = tuple[tuple[str, ...], Callable[[Shapes, Fields], Sequence[Draft]]]
# By a task's `shapes`. Where a record fits several, the first wins: sets often carry a `text` made from other fields.
SHAPES: dict[str, list[_Shape]] = {
    "documents": [
        (("input_ids",), Shapes.document_ids),
        (("token_ids",), Shapes.document_ids),
        (("text",), Shapes.document),
    ],
    "pairs": [(("chosen", "rejected"), Shapes.preference)],
    "answers": [
        (("input_ids",), Shapes.given_ids),
        (("token_ids",), Shapes.given_ids),
        (("messages",), Shapes.messages),
        (("conversations",), Shapes.messages),
        (("context", "qa"), Shapes.questions),
        (("context", "question", "answer"), Shapes.question),
        (("prompt", "completion"), Shapes.completion),
        (("instruction", "output"), Shapes.alpaca),
        (("text",), Shapes.marked_text),
    ],
}


def _shapes_of(task: str) -> list[_Shape]:
    return SHAPES[TASKS[task].shapes]


def _is_empty(value: Any) -> bool:
    return isinstance(value, str | list) and not value


def _is_turns(value: Any) -> bool:
    return isinstance(value, dict) or (isinstance(value, list) and bool(value) and isinstance(value[0], dict))


def _turns(value: Any, name: str, role: str) -> list[Message]:
    if _is_turns(value):
        return as_messages([value] if isinstance(value, dict) else value, name)
    return [{"role": role, "content": as_text(value, name)}]


def _with_system(messages: list[Message], fields: Fields) -> list[Message]:
    if _is_empty(fields.get("system", "")) or messages[0]["role"] == "system":
        return messages
    return [{"role": "system", "content": as_text(fields["system"], "system")}, *messages]


def _template_options(fields: Fields) -> dict[str, Any]:
    options = fields.get("chat_template_kwargs") or {}
    options = parse_json(options) if isinstance(options, str) else options
    if not isinstance(options, dict):
        raise wrong_type("chat_template_kwargs", options, "an object")
    for key in options.keys() & _NOT_OPTIONS:
        hint = "Remove it."
        raise BadRecord("wrong type", f"chat_template_kwargs sets {key}, which is not a template's variable.", hint)
    tools = fields.get("tools", "")
    return options if _is_empty(tools) or tools == "[]" else options | {"tools": as_list(tools, "tools", "a list")}


def _longest_prompt(messages: list[Message]) -> str:
    first = next((at for at, message in enumerate(messages) if message["role"] == "assistant"), len(messages))
    return max((text for message in messages[:first] for text in texts_of(message)), key=len, default="")


def _find(text: str, context: str) -> Span:
    # From the right: a short context may also occur in the template's own opening words.
    start = text.rfind(context := context.strip())
    return (start, start + len(context)) if start >= 0 and context else (0, 0)
