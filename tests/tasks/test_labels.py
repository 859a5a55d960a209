"""How task=classify finds its labels in the data, and what it refuses."""

import json

import pytest
from datasets import ClassLabel, Dataset

from tests.data.support import BOS, Desk, stock_template, ulysft
from ulysft import UserError
from ulysft.tasks import labels
from ulysft.tasks.base import ScoreHead


@pytest.fixture
def desk(tmp_path):
    desk = Desk(tmp_path)
    desk.use_model()
    return desk


def records(*values, prefix="Text"):
    return [{"text": f"{prefix} {number}", "label": value} for number, value in enumerate(values)]


def found(desk, data, **settings):
    classify = desk.corpus(data, task="classify", **settings).config.classify
    return classify.labels or classify.problem


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (["b", "a", " b "], ["a", "b"]),
        ([10, 2, "2", -1], ["-1", "2", "10"]),
        ([True, False, "TRUE"], ["false", "true"]),
        (["01", "1"], ["01", "1"]),
        ([1, 2.5, 3], "regression"),
        ([0.0, 1.0], "regression"),
        (["1e-05", "3"], "regression"),
        (["1e5", "2e7"], ["1e5", "2e7"]),
    ],
)
def test_labels_are_found_alike_in_json_and_csv(desk, values, expected):
    assert found(desk, records(*values)) == expected
    table = "text,label\n" + "".join(f"Text {number},{value}\n" for number, value in enumerate(values))
    assert found(desk, desk.write(table, "data.csv")) == expected


def test_the_settings_decide_over_the_data(desk):
    assert found(desk, records(1, 2), classify__problem="regression") == "regression"
    assert found(desk, records("1.1", "1.10", "x"), classify__problem="classification") == ["1.1", "1.10", "x"]
    assert found(desk, records("a", "A"), classify__labels="a,A") == ["a", "A"]
    assert found(desk, records(True, 3), classify__labels=[3, "other", True]) == ["3", "other", "true"]


def test_a_dataset_s_class_labels_keep_their_names_under_any_column(desk):
    dataset = Dataset.from_dict({"review": ["Good", "Bad"], "mood": [1, 0]})
    dataset.cast_column("mood", ClassLabel(names=["sad", "glad"])).to_parquet(desk.folder / "data.parquet")
    columns = {"text": "review", "label": "mood"}
    assert found(desk, str(desk.folder / "data.parquet"), columns=columns) == ["glad", "sad"]


@pytest.mark.parametrize(
    ("values", "settings", "message"),
    [
        (["a", "a"], {}, "needs two or more classes"),
        (["spam", "ham", "Spam"], {}, ":3: The label 'Spam' looks like another spelling of 'spam'"),
        (["caf\u00e9", "cafe\u0301"], {}, "another spelling"),
        (["a", None], {}, ":2: The record has no value for the field 'label'"),
        (["a", ["a", "b"]], {}, "exactly one label"),
        ([0.5, float("nan")], {}, ":2: "),
        ([0.5, "n/a"], {}, ":2: The label 'n/a' is not a number"),
        (["3,5", "4"], {}, ":1: The label '3,5' is not a number"),
        ([1, True], {"classify__problem": "regression"}, ":2: The label 'true' is not a number"),
        (["a", "c"], {"classify__labels": ["a", "b"]}, ":2: The label 'c' is not among the classes"),
        (range(labels.MAX_CLASSES + 1), {}, "more than 1,000 different labels"),
        (["a", "b"], {"streaming": True, "seq_len": 64}, "List the classes in classify.labels"),
        (["a", "c"], {"streaming": True, "seq_len": 64, "classify__labels": "a,b"}, ":2: The record's label is not"),
        ([0.5, 1.5], {"train__keep_best": "accuracy"}, "The task's metrics are loss, mean_absolute_error"),
    ],
)
def test_unusable_labels_are_refused(desk, values, settings, message):
    assert message in desk.refusal(records(*values), task="classify", **settings)


def test_a_label_that_only_the_evaluation_data_has_is_refused(desk):
    evaluation = desk.write(records("cat", "dgo", prefix="Other"))
    refusal = desk.refusal(records("cat", "dog"), task="classify", eval=evaluation)
    assert f"{evaluation}:2: The label 'dgo' is not among the labels of the training data" in refusal
    held_out = [*records("cat", "dog"), {"text": "Rare", "label": "yak", "split": "test"}]
    assert ":3: The label 'yak'" in desk.refusal(held_out, task="classify")
    assert found(desk, held_out, classify__labels="cat,dog,yak") == ["cat", "dog", "yak"]


def test_a_model_s_head_keeps_its_classes():
    named, unnamed = ScoreHead(("b", "a"), None), ScoreHead(("LABEL_0", "LABEL_1"), None)
    assert labels.from_model(named, "auto", ())["labels"] == ["b", "a"]
    assert labels.from_model(unnamed, "auto", ("no", "yes"))["labels"] == ["no", "yes"]
    assert labels.from_model(ScoreHead(("LABEL_0",), None), "auto", ()) == {"problem": "regression"}
    for head, problem, names in [
        (named, "auto", ("a", "b")),
        (named, "regression", ()),
        (unnamed, "auto", ("a", "b", "c")),
        (ScoreHead(("LABEL_0",), None), "classification", ()),
        (ScoreHead(("a", "b"), "multi_label_classification"), "auto", ()),
    ]:
        with pytest.raises(UserError, match="To train a new head"):
            labels.from_model(head, problem, names)


@pytest.mark.parametrize(
    ("record", "text"),
    [
        ({"text": " A text\n"}, " A text\n"),
        ({"context": "A document"}, "A document"),
        ({"context": "A document", "question": "Why?"}, "A document\n\nWhy?"),
        ({"text": "A premise", "question": "A claim"}, "A premise\n\nA claim"),
        ({"prompt": "Say", "completion": " this"}, "Say this"),
        ({"text": "A document", "prompt": "Say", "completion": " this"}, "A document\n\nSay this"),
        ({"text": "Now say this", "prompt": "Now say", "completion": " this"}, "Now say this"),
    ],
)
def test_a_text_gets_the_tokens_that_the_tokenizer_gives_it(desk, record, text):
    ((ids, _),) = desk.examples([record | {"label": 0.5}], task="classify")
    assert ids == desk.tokenizer.encode(text) and ids[0] == BOS


@pytest.mark.parametrize("turns", [1, 2, 3])
def test_a_conversation_gets_the_tokens_of_its_chat_template(desk, turns):
    desk.use_model(template=stock_template("qwen2_5"))
    messages = [{"role": ("user", "assistant")[n % 2], "content": f"Turn {n}"} for n in range(turns)]
    ((ids, _),) = desk.examples([{"messages": messages, "label": 0.5}], task="classify")
    assert ids == desk.tokenizer.apply_chat_template(messages, return_dict=False)


def test_inspect_shows_each_label_and_plan_needs_no_data(desk):
    argv = desk.argv(records("b", "a"), task="classify")
    assert ", label 'b'" in ulysft("inspect", *argv).out
    assert [json.loads(line)["label"] for line in ulysft("inspect", "--json", *argv).out.splitlines()] == ["b", "a"]
    for data in (["data.seq_len=64"], ["data.train=mock:8", "data.seq_len=64"]):
        planned = ulysft("plan", "task=classify", f"model.name={desk.model}", f"data.cache_dir={desk.folder}", *data)
        assert planned.status == 0, planned.err
