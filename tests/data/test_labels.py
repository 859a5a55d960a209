"""Which tokens each record format teaches."""

import random

import pytest
from tokenizers import Tokenizer, models

from tests.data.support import BOS, EOS, POSITIONS, PROSE, VOCABULARY, answered, ulysft
from ulysft.batch import IGNORE
from ulysft.data import report
from ulysft.data.raw_examples import RawTextExample
from ulysft.data.tokenization.offsets import tokenize


@pytest.fixture(autouse=True)
def _with_tokenizer(desk):
    desk.use_model()


@pytest.mark.parametrize(
    ("text", "learned"),
    [
        (PROSE + "### Answer: the keeper", " the keeper</s>"),
        (PROSE + "### Answer: yes", " yes</s>"),
        ("It was open.### Answer: yes", " yes</s>"),
        (PROSE + "### Answer:7", ":7</s>"),  # one token holds the marker's end and the answer
        ("He wrote no. yes </s> <|im_end|> ### Answer: yes", " yes</s>"),
        (PROSE + "### Answer: yes</s>", " yes</s>"),
        (PROSE + "### Answer: yes</s></s>\n", " yes</s>"),
        ("Où? ### Answer:\n\n灯台 🌊", "\n\n灯台 🌊</s>"),
    ],
)
def test_marked_text_teaches_the_answer_and_one_stop_token(desk, text, learned):
    ((ids, labels),) = desk.examples([{"text": text}])
    assert desk.runs(labels) == [learned]
    assert ids == [*desk.tokenizer.encode(text.strip().removesuffix("</s>").removesuffix("</s>")), EOS]


@pytest.mark.parametrize("pieces", ["bytes", "sentencepiece"])
def test_long_texts_are_labelled_as_the_tokenizers_own_offsets_say(desk, pieces):
    desk.use_model(pieces)
    rng, records = random.Random(0), []
    for _ in range(200):
        # Where the tokens of a repeated word begin depends on all that came before.
        words = rng.choice([PROSE.split(" "), ["he"], ["e", "o"], ["é🌊", " ", ":", "7", "</s>", "the "]])
        prompt = PROSE * 30 + rng.choice(["", " "]).join(rng.choices(words, k=rng.randrange(150)))
        records.append({"prompt": prompt, "completion": rng.choice(["7", " yes", "hehe", "e door", "\n🌊a"])})
    found = desk.examples(records, model__rope={"rope_type": "yarn", "factor": 8})
    for record, (ids, labels) in zip(records, found, strict=True):
        whole = desk.tokenizer(record["prompt"] + record["completion"] + "</s>", return_offsets_mapping=True)
        ends = [end for _, end in whole["offset_mapping"]]
        assert ids == whole["input_ids"]
        assert labels == [one if end > len(record["prompt"]) else IGNORE for one, end in zip(ids, ends, strict=True)]


def test_offsets_of_a_texts_end_are_not_used_when_its_tokens_differ():
    backend = Tokenizer(models.BPE({"a": 0, "aa": 1, "b": 2}, [("a", "a")]))
    (found,) = tokenize(backend, [RawTextExample("a" * 2001 + "aab", [(2001, 2004)])], find_context=False)
    assert found.tokens_overlapping((2001, 2004)) == (1000, 1003)  # aa, a, b; the end alone gives aa, b


def test_the_test_tokenizer_merges_the_marker_with_its_neighbours(desk):
    assert {".###", ":7"} <= set(desk.tokenizer.tokenize("open.### Answer:7"))


@pytest.mark.parametrize("pieces", ["bytes", "sentencepiece"])
@pytest.mark.parametrize("opening", ["", "<s>"])
def test_there_is_one_bos(desk, pieces, opening):
    desk.use_model(pieces)
    ((ids, labels),) = desk.examples([{"prompt": opening + PROSE + "Dark?", "completion": " yes"}])
    assert ids[0] == BOS and ids.count(BOS) == 1
    assert [run.strip() for run in desk.runs(labels)] == ["yes</s>"]


def test_each_turn_of_marked_text_is_taught(desk):
    text = "Log. Q: one? A: 1\nQ: two? A: 2\nQ: three? A: 3"
    assert desk.learned([{"text": text}], marker="A:", prompt_marker="Q:") == [[" 1\n</s>", " 2\n</s>", " 3</s>"]]


def test_without_a_marker_all_is_taught(desk):
    assert desk.learned([{"text": PROSE}], marker=None) == [[PROSE + "</s>"]]


def test_questions_without_a_template_become_marked_text(desk):
    pairs = [{"question": "Who?", "answer": "the keeper"}, {"question": "Dark?", "answer": "yes"}]
    marked = desk.examples([{"text": f"Log\n\n{p['question']}\n\n### Answer: {p['answer']}"} for p in pairs])
    assert desk.examples([{"context": "Log", **pair} for pair in pairs]) == marked
    assert desk.examples([{"context": "Log", "qa": pairs}]) == marked


def test_columns_rename_fields(desk):
    renamed = desk.examples(
        [{"Body": "Log", "output": " yes", "text": "?"}], columns={"prompt": "body", "completion": "output"}
    )
    assert renamed == desk.examples([{"prompt": "Log", "completion": " yes"}])


def test_numbers_are_taught_as_the_file_spells_them(desk):
    path = desk.write("".join(f'{{"prompt": "Sum=", "completion": {value}}}\n' for value in ("1.50", "0", "false")))
    assert desk.learned(path) == [["1.50</s>"], ["0</s>"], ["false</s>"]]


def test_ids_are_taken_as_given_and_need_no_tokenizer(desk):
    desk.use_model(None)
    records = [
        {"input_ids": [5, 6, 7, 8], "labels": [IGNORE, 9, IGNORE, 8]},
        {"input_ids": [5, 6, 7]},
        {"input_ids": [5, 6, 1, 1], "attention_mask": [1, 1, 1, 0], "completion_mask": [0, 1, 1, 1]},
    ]
    assert desk.examples(records) == [
        ([5, 6, 7, 8], [IGNORE, 9, IGNORE, 8]),
        ([5, 6, 7], [5, 6, 7]),
        ([5, 6, 1], [IGNORE, 6, 1]),
    ]
    assert "model.tokenizer" in desk.refusal([{"text": "a ### Answer: b"}])


def test_pretraining_adds_bos_and_eos_only_where_missing(desk):
    records = [{"token_ids": [7, 8]}, {"token_ids": [BOS, 7, 8, EOS]}, {"text": PROSE}, {"text": f"<s>{PROSE}</s>"}]
    prose = [*desk.tokenizer.encode(PROSE), EOS]
    expected = [[BOS, 7, 8, EOS]] * 2 + [prose] * 2
    assert desk.examples(records, task="pretrain", seq_len=16) == [(ids, ids) for ids in expected]


@pytest.mark.parametrize("name", ["prompt", "input"])
def test_a_preference_scores_the_last_token_of_each_answer(desk, name):
    found = desk.examples([{name: PROSE, "chosen": "yes", "rejected": ["no", "never"]}], task="reward")
    assert [ids for ids, _ in found] == [[*desk.tokenizer.encode(PROSE + word), EOS] for word in ("yes", "no", "never")]
    assert all(labels == [IGNORE] * (len(ids) - 1) + [EOS] for ids, labels in found)


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ('{"text": "no marker"}', "data.marker"),
        ('{"text": "q ### Answer: "}', "is empty"),
        ('{"text": "q ### Answer: a</s>b"}', "holds </s>"),
        ('{"text": "q ### Answer: a"', "not valid JSON"),
        ('{"text": "a", "text": "b"}', "occurs twice"),
        ('{"text": "\\ud83d ### Answer: a"}', "surrogate"),
        ('{"body": "a", "reply": "b"}', "any format of task=sft. Its fields are: 'body', 'reply'."),
        ('{"chosen": "a", "rejected": "b"}', "task=reward"),
        ('{"prompt": "a", "completion": null}', "'completion' (null)"),
        ('{"prompt": "a", "completion": ["b", "c"]}', "It must be text"),
        ('{"context": "a", "qa": [{"question": "b"}]}', "a question and an answer"),
        ('{"text": "q ### Answer: a", "split": "tarin"}', "'tarin'"),
        ('{"input_ids": [3, 4], "labels": [4]}', "input_ids has 2 items, but the field labels has 1"),
        ('{"input_ids": [3, 4], "labels": [3, -100]}', "No token after the first"),
        ('{"input_ids": [3, 4.5]}', "a list of integers"),
        (f'{{"input_ids": [3, {10**30}]}}', "a list of integers"),
        (f'{{"input_ids": [3, {VOCABULARY}]}}', "tokenized for a different model"),
        (f'{{"input_ids": [3, 4], "labels": [3, {2**32 + 4}]}}', "tokenized for a different model"),
        ('{"input_ids": [3, 4], "labels": [-1, 4]}', "the only negative label allowed is -100"),
        ("[" * 5000, "nested more than 100"),
        ('{"text": "q ### Answer: a", "x": ' + "[" * 101 + "]" * 101 + "}", "nested more than 100"),
        ("17", "an object with named fields"),
    ],
    ids=lambda value: value[:40],
)
def test_a_bad_record_is_named_or_skipped_and_counted(desk, line, said):
    good = '{"text": "q ### Answer: yes"}\n'
    path = desk.write(f"{good}\n{line}\n{good}")
    message = desk.refusal(path)
    assert message.startswith(f"{path}:3: ") and said in message
    assert desk.learned(path, bad_records="skip") == [[" yes</s>"]] * 2
    assert report.describe_data(desk.corpus(path, bad_records="skip"))[-1].startswith("Left out: 1 ")


LONG = answered(range(2, 202), range(300, 305))


def test_an_overlong_example_is_an_error(desk):
    path = desk.write([answered([2], [3]), LONG])
    message = desk.refusal(path, seq_len=64)
    assert message.startswith(f"{path}:2: ") and "205 tokens" in message and "data.seq_len=205" in message


def test_the_limit_itself_fits_and_drops_reach_max_steps(desk):
    records = [answered(range(2, length + 1), [7]) for length in (64, 65, 64)]
    corpus = desk.corpus(records, seq_len=64, overlong="drop")
    assert corpus.plan(world_size=1, gpus_per_node=1).max_steps == 2
    assert report.describe_data(corpus)[-1].startswith("Left out: 1 example (too long)")
    assert "Increase data.seq_len" in desk.refusal(records, seq_len=63, overlong="drop")


def test_trimming_never_cuts_an_answer(desk):
    ((ids, labels),) = desk.examples([LONG], seq_len=64, overlong="trim_context")
    assert (ids, labels) == (LONG["input_ids"][-64:], LONG["labels"][-64:])
    assert "never cut" in desk.refusal([LONG], seq_len=5, overlong="trim_context")


def test_trimming_keeps_bos_and_the_questions(desk):
    records = [{"context": PROSE * 9, "qa": [{"question": word, "answer": "yes"} for word in ("Dark?", "Open?")]}]
    found = desk.examples(records, seq_len=40, overlong="trim_context")
    assert max(len(ids) for ids, _ in found) == 40
    for (ids, _), word in zip(found, ("Dark?", "Open?"), strict=True):
        assert ids[0] == BOS and desk.tokenizer.decode(ids).endswith(f"open. \n\n{word}\n\n### Answer: yes</s>")
    assert (
        "Trimmed: the beginning of the context was cut from 2 examples"
        in report.describe_data(desk.corpus(records, seq_len=40, overlong="trim_context"))[-1]
    )


def test_the_rope_setting_in_the_error_can_be_pasted(desk):
    argv = desk.argv([answered([5] * (2 * POSITIONS), [7])])
    refused = ulysft("prepare", *argv)
    assert refused.status == 2 and "'model.rope={rope_type: yarn, factor: 3}'" in refused.err
    assert ulysft("prepare", *argv, refused.err.split("'")[-2]).status == 0


def test_a_record_of_no_format_shows_its_fields_and_one_fix(desk):
    unknown = {"problem": "a", "solution": "b"}
    message = desk.refusal([unknown])
    assert message.endswith(
        "Its fields are: 'problem', 'solution'. "
        "You probably need to set data.columns.question=problem data.columns.answer=solution."
    )
    assert "input_ids" not in message
    assert "data.bad_records=skip" in desk.refusal([{"input_ids": [2, 3]}, unknown])  # Skipping would leave a record.


@pytest.mark.parametrize(
    ("field", "fix"),
    [
        ("problem", "You probably need to set data.columns.question=problem."),
        ("zebra", "Set data.columns.question to one of the record's fields."),
    ],
)
def test_a_column_that_the_record_lacks_is_named_first(desk, field, fix):
    assert desk.refusal([{field: "a", "answer": "b"}], columns={"question": "Frage"}).endswith(
        f":1: data.columns.question is set to 'Frage', but the record has no such field. "
        f"Its fields are: '{field}', 'answer'. {fix}"
    )


def test_a_file_of_no_format_gets_one_fix(desk):
    (folder := desk.folder / "data").mkdir()
    (folder / "a.xlsx").touch()
    alone, in_folder = desk.refusal(desk.write("", "a.xml")), desk.refusal(str(folder))
    assert 'save the sheet as "CSV UTF-8"' in desk.refusal(str(folder / "a.xlsx"))
    assert "Convert the file to JSONL" in alone and ".parquet" not in alone
    assert f"includes {folder}/a.xlsx" in in_folder and "a glob that leaves it out" in in_folder
