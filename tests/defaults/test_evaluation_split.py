"""Evaluation data is never trained on, at any size and in any record format."""

import random
import string

import numpy as np
import pytest

from tests.data.support import answered, run_ranks
from tests.data.templates import template, use_any_template

TRAINED, EVALUATED = 1, 2


def prose(words, seed):
    rng = random.Random(seed)
    return " ".join("".join(rng.choices(string.ascii_lowercase, k=5)) for _ in range(words))


def chat(*said, system=None):
    turns = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(said)]
    return {"messages": [{"role": "system", "content": system}] * bool(system) + turns}


def sides(desk, records, fraction, **settings):
    use_any_template(desk)
    training = desk.corpus(records, eval_fraction=fraction, **template("qwen2_5"), **settings).training
    return np.asarray(training.row_plan.splits)[training.cache.table["part"] == 0]


FORMATS = {
    "chat": lambda document, question: chat(f"{document}\n{question}", "Yes."),
    "question first": lambda document, question: chat(f"{question}\n{document}", "Yes."),
    "question on both sides": lambda document, question: chat(f"{question} {document} Again: {question}", "Yes."),
    "system turn": lambda document, question: chat(question, "Yes.", system=f"{document} {document[::-1]}"),
    "later turn": lambda document, question: chat(question, "Show me.", document, "Yes."),
    "long system prompt": lambda document, question: chat(f"{document} {question}", "Yes.", system=prose(200, -1)),
    "alpaca": lambda document, question: {"instruction": question, "input": document, "output": "Yes."},
    "prompt": lambda document, question: {"prompt": f"{question} {document}", "completion": "Yes."},
    "marked text": lambda document, question: {"text": f"{document} {question} ### Answer: Yes."},
    "token ids": lambda document, question: answered(f"{question} {document}".encode(), [9]),
    "pair": lambda document, question: {"prompt": f"{question} {document}", "chosen": "Yes.", "rejected": "No."},
}


@pytest.mark.parametrize("name", FORMATS)
def test_a_document_with_101_questions_is_on_one_side(desk, name):
    records = [FORMATS[name](prose(30, d), f"{prose(3, 1000 * d + q)}?") for d in range(5) for q in range(101)]
    found = sides(desk, records, 0.2, task="dpo" if name == "pair" else "sft").reshape(5, 101)
    assert (found == found[:, :1]).all() and (found[:, 0] == EVALUATED).sum() == 1


def test_a_document_is_on_one_side_among_thousands_of_chats(desk):
    records = [FORMATS["chat"](prose(15, d), f"{prose(2, f'{d} {q}')}?") for d in range(1300) for q in range(4)]
    found = sides(desk, records, 0.05).reshape(1300, 4)
    assert (found == found[:, :1]).all() and (found[:, 0] == EVALUATED).sum() == 65


def test_documents_that_differ_in_one_word_are_each_on_one_side(desk):
    records = [FORMATS["chat"](f"Log {d}. {prose(30, 0)}", f"Line {q}?") for d in range(5) for q in range(101)]
    found = sides(desk, records, 0.2).reshape(5, 101)
    assert (found == found[:, :1]).all() and (found[:, 0] == EVALUATED).sum() == 1


def test_a_short_document_in_alpacas_input_is_on_one_side(desk):
    records = [FORMATS["alpaca"](f"The lamp {d} was dark.", f"Ask {q}.") for d in range(10) for q in range(3)]
    found = sides(desk, records, 0.3).reshape(10, 3)
    assert (found == found[:, :1]).all() and (found[:, 0] == EVALUATED).sum() == 3


@pytest.mark.parametrize("openings", [1, 4, 8, 40])
@pytest.mark.parametrize("form", ["question first", "prompt"])
def test_short_prompts_that_begin_alike_are_held_out_in_the_share_asked_for(desk, form, openings):
    records = [FORMATS[form](f"plus {7 * n}?", f"{prose(3, n % openings)} {n}") for n in range(500)]
    assert 20 <= (sides(desk, records, 0.05) == EVALUATED).sum() <= 30


def test_the_system_prompts_of_long_traces_are_no_documents(desk):
    records = [
        chat(prose(5, n), "Looking.", prose(150, -n), "Done.", system=prose(60, f"{n % 3}")) for n in range(1, 121)
    ]
    assert (sides(desk, records, 0.05) == EVALUATED).sum() == 6


@pytest.mark.parametrize("prompts", [[0, 1, 2], [0] * 9 + [None]])
def test_a_mix_of_tasks_with_a_system_prompt_each_is_split_within_the_tasks(desk, prompts):
    tasks = np.resize(prompts, 600)
    systems = [None if task is None else prose(30, str(task)) for task in tasks]
    records = [chat(prose(3, f"q{n}"), "Yes.", system=system) for n, system in enumerate(systems)]
    is_held_out = sides(desk, records, 0.1) == EVALUATED
    assert is_held_out.sum() == 60 and set(tasks[is_held_out]) == set(tasks[~is_held_out]) == set(prompts)


def test_a_split_far_larger_than_was_asked_for_is_refused(desk):
    records = [FORMATS["chat"](prose(30, n % 2), f"{prose(2, f'q{n}')}?") for n in range(100)]
    use_any_template(desk)
    assert "would hold out 50% of the data" in desk.refusal(records, eval_fraction=0.05, **template("qwen2_5"))
    assert (sides(desk, records, 0.5) == EVALUATED).sum() == 50


def test_one_of_several_retrieved_documents_is_on_one_side(desk):
    def passages(document, question):
        return [prose(50, f"a{document} {question}"), prose(50, document), prose(50, f"b{document} {question}")]

    records = [{"context": passages(d, q), "question": "Lit?", "answer": "No."} for d in range(40) for q in range(3)]
    found = sides(desk, records, 0.1).reshape(40, 3)
    assert (found == found[:, :1]).all() and (found[:, 0] == EVALUATED).sum() == 4


def test_the_split_does_not_depend_on_the_order_of_the_records(desk):
    records = [FORMATS["question first"](prose(30, d), prose(3, 50 * d + q)) for d in range(20) for q in range(3)]
    assert sides(desk, records, 0.25).tolist() == sides(desk, records[::-1], 0.25).tolist()[::-1]


def numbered(*numbers, **fields):
    return [answered([number], [9]) | fields for number in numbers]


def trained_and_evaluated(desk, train, evaluation, **settings):
    config = desk.config(train, eval=evaluation, seq_len=8, **settings)
    each = (run_ranks(config, split=split) for split in ("train", "eval"))
    return [sorted(example.ids[0] for step in steps for example in step.examples) for steps in each]


@pytest.mark.parametrize("streaming", [False, True])
def test_an_evaluated_file_is_left_out_of_the_training_folder(desk, streaming):
    desk.write(numbered(2, 3), "data/january.jsonl")
    february = desk.write(numbered(4, 5), "data/february.jsonl")
    (link := desk.folder / "link.jsonl").symlink_to(february)
    for evaluation in (february, str(link)):
        assert trained_and_evaluated(desk, f"{desk.folder}/data", evaluation, streaming=streaming) == [[2, 3], [4, 5]]
    assert trained_and_evaluated(desk, february, f"{desk.folder}/data", streaming=streaming) == [[4, 5], [2, 3]]


def test_an_evaluated_files_records_that_are_marked_for_training_are_trained_on(desk):
    marked = desk.write([*numbered(4, split="train"), *numbered(5, split="test"), *numbered(6)])
    assert trained_and_evaluated(desk, [desk.write(numbered(2)), marked], marked) == [[2, 4], [5, 6]]


@pytest.mark.parametrize("streaming", [False, True])
def test_a_copy_of_an_evaluated_example_is_not_trained_on(desk, streaming):
    train, evaluation = desk.write(numbered(2, 3, 4)), desk.write(numbered(4, 5))
    assert trained_and_evaluated(desk, train, evaluation, streaming=streaming) == [[2, 3], [4, 5]]


@pytest.mark.parametrize("settings", [{}, {"share_context": "tree"}, {"streaming": True, "seq_len": 999}])
def test_a_conversation_with_more_or_fewer_turns_than_an_evaluated_one_is_not_trained_on(desk, settings):
    use_any_template(desk)
    turns = ["Lit?", "No.", "Dark?", "Yes.", "Open?", "Shut."]
    train = [chat(*turns), chat(*turns[:2]), chat(*turns[:2], "Cold?", "Very."), chat("Wet?", "Dry.")]
    corpus = desk.corpus(train, eval=desk.write([chat(*turns[:4])]), **template("qwen2_5"), **settings)
    if corpus.stream:
        lines = corpus.stream.first_windows[0].cache.table["line"]
    else:
        lines = corpus.training.cache.table["line"][corpus.training.row_plan.splits == TRAINED]
    assert sorted(lines) == [3, 4]


def test_a_copy_across_a_split_field_is_left_out_and_counted(desk):
    corpus = desk.corpus([*numbered(2, 3, split="train"), *numbered(3, split="test")])
    assert corpus.training.row_plan.splits.tolist() == [TRAINED, 0, EVALUATED]
    assert corpus.training.drop_counts() == {"also in the evaluation data": 1}


def test_exactly_the_training_source_can_be_evaluated(desk):
    train, copy = desk.write(numbered(2, 3)), desk.write(numbered(2, 3))
    for evaluation, streaming in ((train, False), (train, True), (copy, False)):
        assert trained_and_evaluated(desk, train, evaluation, streaming=streaming) == [[2, 3], [2, 3]]
