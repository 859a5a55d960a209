"""The records that `generate` reads and writes, against the examples that training makes of answered records."""

import json
from contextlib import closing
from datetime import date

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.data import templates
from tests.data.support import Desk, answered, ulysft
from ulysft.batch import IGNORE
from ulysft.data.tokenization.vocabulary import Vocabulary
from ulysft.errors import UserError
from ulysft.generation.output import AnswerLineBuilder
from ulysft.generation.prompts import Answer, Decoding
from ulysft.generation.rating import Rater
from ulysft.generation.reading import PromptReader
from ulysft.pretrained.model_config import Pretrained
from ulysft.tasks.online.rewards import RewardFunction

QWEN = templates.template("qwen2_5")
DOCUMENT = "The keeper rowed to the island. " * 80  # Long enough for its questions to be rendered with an abridged one.
USER, REPLY = {"role": "user", "content": "Lit?"}, {"role": "assistant", "content": "No."}
UNLEARNED = REPLY | {"train": False}
# Each record without an answer, and one from which training makes the same prompts.
UNANSWERED = {
    "question": (
        {"question": "Lit?", "system": "Be brief."},
        {"question": "Lit?", "system": "Be brief.", "answer": "A"},
    ),
    "null answer": (
        {"context": "Dark.", "query": "Lit?", "answer": None},
        {"context": "Dark.", "query": "Lit?", "answer": "A"},
    ),
    "alpaca": (
        {"instruction": "Do", "input": "it", "output": " "},
        {"instruction": "Do", "input": "it", "output": "A"},
    ),
    "choices": ({"question": "Lit?", "choices": ["L", "t"]}, {"question": "Lit?", "choices": ["L", "t"], "answer": 1}),
    "fields of choices": (
        {"question": "Lit?", "A": "y", "B": "n"},
        {"question": "Lit?", "A": "y", "B": "n", "answer": "B"},
    ),
    "prompt": ({"prompt": "Lit:"}, {"prompt": "Lit:", "completion": " A"}),
    "text": ({"text": "Lit:"}, {"prompt": "Lit:", "completion": " A"}),
    "marker": ({"text": "Lit? ### Answer:"}, {"text": "Lit? ### Answer: A"}),
    "ids": ({"input_ids": [70, 71]}, answered([70, 71], [72])),
    "ids without targets": (answered([70, 71], []), answered([70, 71], [72])),
    "history": ({"messages": [USER, REPLY, USER]}, {"messages": [USER, UNLEARNED, USER, REPLY]}),
    "empty turn": ({"messages": [USER, REPLY | {"content": ""}]}, {"messages": [USER, REPLY]}),
    "prompt of messages": ({"prompt": [USER]}, {"messages": [USER, REPLY]}),
    "questions": (
        {"context": DOCUMENT, "qa": ["Who?", {"question": "Where?"}, {"question": "How?", "answers": []}]},
        {"context": DOCUMENT, "qa": [{"question": text, "answer": "A"} for text in ("Who?", "Where?", "How?")]},
    ),
    "parallel lists": (
        {"context": "Dark.", "question": ["Who?", "How?"]},
        {"context": "Dark.", "question": ["Who?", "How?"], "answer": ["A", "B"]},
    ),
}


@pytest.fixture
def desk(tmp_path):
    return templates.use_any_template(Desk(tmp_path))


def read(desk, records, texts=(), *, as_eval=True, **settings):
    """Return the prompts, and a function that gives a line for each with the same answer."""
    config = desk.config(records, **settings)
    if as_eval:
        config = config.with_(data={"eval": config.data.train})
    pretrained = Pretrained.read(config.model)
    vocabulary = Vocabulary(config.model, pretrained)
    prompts = PromptReader(config, pretrained, vocabulary, texts, 8).read(None, uses_all_fields=False)

    def lines(text, stopped=True):
        maker, token_ids = AnswerLineBuilder(config, pretrained, vocabulary), vocabulary.backend.encode(text).ids
        results = ({"token_ids": token_ids + [prompt.last_token] * stopped} for prompt in prompts)
        shared = {"text": text, "generated": text, "stopped": stopped, "expected": "Other", "reward": 1.0}
        return json.loads(
            json.dumps([maker.line(prompt, result | shared) for prompt, result in zip(prompts, results, strict=True)])
        )

    return prompts, lines


def trained_prompts(desk, records, **settings):
    return [
        ids[:at]
        for ids, labels in desk.examples(records, **settings)
        for at in range(1, len(ids))
        if labels[at] != IGNORE and labels[at - 1] == IGNORE
    ]


def check_lines(desk, prompts, lines, answer, **settings):
    """Training must see each line's prompt as the model did, learn only its answer, and use every field."""
    assert trained_prompts(desk, lines, **settings) == [prompt.ids.tolist() for prompt in prompts]
    stop_tokens = [desk.tokenizer.decode([prompt.last_token]) for prompt in prompts]
    assert desk.learned(lines, **settings) == [[answer + stop] for stop in stop_tokens]
    assert not desk.corpus(lines, **settings).training.meta["unused"]


@pytest.mark.parametrize("name", UNANSWERED)
def test_a_record_without_an_answer_gets_the_prompt_of_training_and_comes_back_as_text(desk, name):
    record, with_answer = UNANSWERED[name]
    prompts, lines = read(desk, [record], **QWEN)
    assert [prompt.ids.tolist() for prompt in prompts] == trained_prompts(desk, [with_answer], **QWEN)
    assert [prompt.answer for prompt in prompts] == [None] * len(prompts)
    check_lines(desk, prompts, lines("Yes."), "Yes.", **QWEN)
    assert name.startswith("ids") or not any("input_ids" in line for line in lines("Yes."))


@pytest.mark.parametrize(
    ("name", "answer"),
    [
        ("qwen2_5", "Yes."),
        ("qwen2_5", '<tool_call>\n{"name": "tide", "arguments": {}}\n</tool_call>'),
        ("llama3_1", "Yes."),
        ("qwen3", "<think>\nHm.\n</think>\n\nYes."),
    ],
)
def test_each_turn_of_a_conversation_with_tools_comes_back_as_messages(desk, name, answer):
    records, settings = [templates.chat(2, calls=1)], templates.template(name)
    prompts, lines = read(desk, records, **settings)
    assert [prompt.ids.tolist() for prompt in prompts] == trained_prompts(desk, records, **settings)
    written = lines(answer)
    check_lines(desk, prompts, written, answer, **settings)
    assert [len(line["messages"]) for line in written] == [2, 4, 6, 8]
    assert not any("input_ids" in line for line in written)


def test_answered_and_unanswered_questions_mix_and_keep_their_id_and_their_document(desk):
    questions = [{"question": "Who?", "answer": "He"}, {"question": "How?"}, {"question": "Why?", "answer": "So"}]
    prompts, lines = read(desk, [{"id": [1, "a"], "context": DOCUMENT, "qa": questions}, {"query": "Lit?"}], **QWEN)
    expected = [None if prompt.answer is None else desk.tokenizer.decode(prompt.answer[:-1]) for prompt in prompts]
    assert expected == ["He", None, "So", None] and prompts[2].record["answer"] == "So"
    written = lines("Yes.")
    assert [(line.get("id"), line.get("context"), line["question"]) for line in written] == [
        *(([1, "a"], DOCUMENT, item["question"]) for item in questions),
        (None, None, "Lit?"),
    ]
    assert len({line["group"] for line in written}) == 4


def test_a_line_has_the_name_of_its_set_and_an_id_from_any_field(desk):
    records = [{"context": "Dark.", "qa": [{"key": "a", "question": "Who?"}, {"key": "b", "question": "How?"}]}]
    sources = [{"path": desk.write(records), "name": "long", "columns": {"id": "qa.key"}}]
    prompts, lines = read(desk, "unread.jsonl", as_eval=False, eval=sources, **QWEN)
    assert [(line["id"], line["set"]) for line in lines("Yes.")] == [("a", "long"), ("b", "long")]
    check_lines(desk, prompts, lines("Yes."), "Yes.", **QWEN)


def test_the_reward_function_gets_only_the_messages_before_each_answer(desk):
    source = "def count(prompts, completions):\n    return [len(prompts[0] + completions[0])]\n"
    prompts, _ = read(desk, [templates.chat(3)], **QWEN)
    config = desk.config("unread.jsonl", **QWEN)
    vocabulary = Vocabulary(config.model, Pretrained.read(config.model))
    with closing(RewardFunction(f"{desk.write(source, 'turns.py')}:count")) as function:
        rater = Rater(vocabulary, Decoding(None, 1, 0, 1, []), function, answers_in_fields=False)
        assert [rater.rate(prompt, [Answer([70], "", False)])[0]["reward"] for prompt in prompts] == [2, 4, 6]


@pytest.mark.parametrize(("marker", "key"), [("### Answer:", "answer"), ("A:", "completion")])
def test_without_a_template_the_line_does_not_depend_on_the_marker_that_was_set(desk, marker, key):
    desk.use_model()
    prompts, lines = read(desk, [{"context": "Dark.", "question": "Lit?"}], marker=marker)
    assert desk.tokenizer.decode(prompts[0].ids).endswith(f"Lit?\n\n{marker}")
    assert key in lines(" Yes.")[0]
    check_lines(desk, prompts, lines(" Yes."), " Yes.")


def test_the_settings_of_the_answered_data_also_read_the_answers(desk):
    settings = QWEN | {"columns": {"question": "ask", "answer": "info.gold"}}
    prompts, lines = read(desk, [{"ask": "Lit?", "info": {"gold": "No."}}, {"ask": "Wet?"}], **settings)
    assert [prompt.answer is None for prompt in prompts] == [False, True]
    for reading_settings in (settings, QWEN):
        check_lines(desk, prompts, lines("Yes."), "Yes.", **reading_settings)


def test_a_prompt_that_text_would_change_keeps_its_tokens_and_another_tokenizer_reads_the_text(desk):
    prompts, lines = read(desk, [{"prompt": "Lit <|im_"}])
    (line,) = lines("start|> now")  # Together, the two texts spell one token.
    check_lines(desk, prompts, [line], "start|> now")
    desk.use_model()
    assert desk.learned([line]) == [["<|im_start|> now</s>"]]


def test_cut_off_and_empty_answers_are_left_out_of_training(desk):
    _, lines = read(desk, [{"question": "Lit?"}], **QWEN)
    written = [*lines("Yes, and", stopped=False), *lines(" "), *lines("No.")]
    assert desk.learned(written, **QWEN) == [["No.<|im_end|>"]]
    assert "generated answer was cut off" in ulysft("inspect", *desk.argv(written, **QWEN)).out
    assert len(desk.learned(written, ignore_fields=["stopped"], **QWEN)) == 2
    as_in_a_table = [line | {"stopped": str(line["stopped"]), "generate_format": "1", "score": 2} for line in written]
    assert desk.learned(as_in_a_table, **QWEN) == [["No.<|im_end|>"]]
    assert not desk.corpus(as_in_a_table, **QWEN).training.meta["unused"]
    assert "generate_format 2" in desk.refusal([written[2] | {"generate_format": 2}], **QWEN)


def test_the_lines_are_rollouts_too(desk):
    _, lines = read(desk, [{"question": "Lit?"}], **QWEN)
    corpus = desk.corpus([lines("Yes.")[0], lines("No.")[0] | {"reward": 0.0}], task="grpo", **QWEN)
    advantages = corpus.training.cache.task_columns["advantage"][:]
    assert advantages[0] > 0 > advantages[-1] and not corpus.training.meta["unused"]


@pytest.mark.parametrize(
    "task",
    [
        {"task": "pretrain", "seq_len": 16},
        {"task": "dpo"},
        {"task": "distill", "distill__teacher": "any"},
        {"task": "grpo", "sampling__top_p": 0.5, "sampling__server": "http://127.0.0.1:1"},
        {"task": "grpo", "grpo__reward": "rewards.py:reward"},
    ],
    ids=lambda task: " ".join(task),
)
def test_the_settings_of_any_task_answer_a_question(desk, task):
    expected = trained_prompts(desk, [{"question": "Lit?", "answer": "No."}], **QWEN)
    for records, texts in (([{"question": "Lit?"}], ()), ("unread.jsonl", ["Lit?"])):
        assert [prompt.ids.tolist() for prompt in read(desk, records, texts, **task, **QWEN)[0]] == expected


@pytest.mark.parametrize("task", [{}, {"task": "grpo", "grpo__reward": "rewards.py:reward"}])
def test_only_the_examples_that_training_holds_out_are_answered(desk, task):
    """All records come from one line, so their place in the file cannot tell them apart."""
    transform = desk.write("def unpack(record):\n    return record['items']\n", "unpack.py")
    items = [{"context": f"Page {number}.", "question": "Lit?", "answer": "No."} for number in range(10)]
    data, settings = desk.write([{"items": items}]), QWEN | task | {"transform": f"{transform}:unpack"}
    prompts, _ = read(desk, data, as_eval=False, eval_fraction=0.3, **settings)
    source = desk.corpus(data, eval_fraction=0.3, **settings).evaluation
    held_out = source.row_plan.eval.pieces["example"]
    expected = [source.cache.ids(example, 0, source.cache.table["first"][example]).tolist() for example in held_out]
    assert len(prompts) == 3 and sorted(prompt.ids.tolist() for prompt in prompts) == sorted(expected)


def test_a_table_gives_all_of_its_columns(desk, tmp_path):
    pq.write_table(
        pa.table({"id": [date(2020, 1, 2)], "question": ["Lit?"], "notes": [DOCUMENT]}), tmp_path / "table.parquet"
    )
    prompts, lines = read(desk, str(tmp_path / "table.parquet"), **QWEN)
    assert prompts[0].record["notes"] == DOCUMENT and lines("Yes.")[0]["id"] == "2020-01-02"


def test_a_prompt_that_is_too_long_is_refused_dropped_or_trimmed_to_leave_room(desk):
    records = [{"context": DOCUMENT, "question": "Lit?"}, {"question": "Wet?"}]
    settings = QWEN | {"model__config": {"max_position_embeddings": 300}}
    with pytest.raises(UserError, match=r"jsonl:1: The prompt has .* no room"):
        read(desk, records, **settings)
    assert len(read(desk, records, overlong="drop", **settings)[0]) == 1
    prompts, lines = read(desk, records, overlong="trim_context", **settings)
    assert prompts[0].length == 300 - 8
    check_lines(desk, prompts, lines("Yes."), "Yes.", **settings)


@pytest.mark.parametrize(
    ("bad_line", "message"),
    [('{"question": ', "not valid JSON"), ('{"messages": 3}', "must be a list"), ('{"other": "x"}', "format")],
)
def test_a_bad_record_is_named_or_skipped(desk, bad_line, message):
    data = desk.write(f'{{"question": "Lit?"}}\n{bad_line}\n')
    with pytest.raises(UserError, match=f"jsonl:2: .*{message}"):
        read(desk, data, **QWEN)
    assert len(read(desk, data, bad_records="skip", **QWEN)[0]) == 1
