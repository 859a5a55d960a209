"""Each source's own settings: columns with dotted paths, transforms, and weights in a stream."""

import json
import random
import shlex
from collections import Counter

import pandas as pd
import pytest

from tests.data.support import BOS, EOS, Sources, answered, run_ranks, ulysft
from ulysft import UserError, load_config
from ulysft.data import report
from ulysft.data.streaming import windows

STREAMED = {"streaming": True, "seq_len": 32, "packing": False, "train__global_batch_size": 2}


@pytest.fixture
def small_windows(monkeypatch):
    monkeypatch.setattr(windows, "WINDOW_RECORDS", 3)


def transform(desk, body, name="prepare.py"):
    return desk.write(f"def change(record):\n    {body}\n", name) + ":change"


def numbered(desk, first, count):
    """A file of records whose first token says which record each is."""
    return desk.write([answered([token, 3], [4]) for token in range(first, first + count)])


def first_tokens(steps):
    return [example.ids[0] for step in steps for example in step.examples]


def test_each_source_is_read_with_its_own_settings(desk):
    desk.use_model()
    sources = Sources(
        {"path": desk.write([{"q": "Lit?", "a": "No.", "id": 1}]), "columns": {"question": "q"}, "ignore_fields": "id"},
        {
            "path": desk.write("q,a\nOù?,Là.\n".encode("cp1252"), "f.csv"),
            "columns": {"question": "q"},
            "encoding": "cp1252",
        },
        {"path": desk.write([{"text": "All of it."}]), "marker": None},
        desk.write([{"question": "Dark?", "a": "Yes."}]),
    )
    settings = {"columns": {"answer": "a"}}
    assert desk.learned(sources, **settings) == [[" No.</s>"], [" Là.</s>"], ["All of it.</s>"], [" Yes.</s>"]]
    assert report.corpus_statistics(desk.corpus(sources, **settings))["unused_fields"] == {}


def test_a_change_to_a_source_s_settings_is_not_answered_from_the_cache(desk):
    desk.use_model()
    path = desk.write([{"question": "Lit?", "short": "No.", "long": "It is not."}])
    for field, expected in (("short", " No.</s>"), ("long", " It is not.</s>")):
        assert desk.learned({"path": path, "columns": {"answer": field}}) == [[expected]]


def test_one_entry_can_be_overridden_by_its_index(desk):
    path = desk.write("data:\n  train: [a.jsonl, {path: b.jsonl, weight: 2}]\n", "run.yaml")
    assert load_config(path, ["data.train.1.weight=3"]).data.source_weights == [1, 3]
    with pytest.raises(UserError, match=r"as in data\.train\.0\.weight"):
        load_config(path, ["data.train.weight=3"])


def test_evaluation_data_has_its_own_settings(desk):
    desk.use_model()
    evaluation = {"path": desk.write([{"q": "Dark?", "a": "Yes."}]), "columns": {"question": "q", "answer": "a"}}
    assert desk.learned([{"question": "Lit?", "answer": "No."}], eval=evaluation) == [[" No.</s>"], [" Yes.</s>"]]


@pytest.mark.parametrize("extension", ["jsonl", "parquet", "csv"])
def test_dotted_paths_reach_into_objects_and_lists(desk, extension):
    desk.use_model()
    record = {"task": {"text": "Lit?", "level": 3}, "tries": [{"text": "Maybe."}, {"text": "No."}]}
    path = desk.folder / f"nested.{extension}"
    if extension == "csv":
        pd.DataFrame([{key: json.dumps(value) for key, value in record.items()}]).to_csv(path, index=False)
    elif extension == "parquet":
        pd.DataFrame([record]).to_parquet(path)
    else:
        desk.write([record], path.name)
    for index, expected in ((0, " Maybe.</s>"), (-1, " No.</s>")):
        assert desk.learned(str(path), columns={"question": "task.text", "answer": f"tries.{index}.text"}) == [
            [expected]
        ]
    refusal = desk.refusal(str(path), columns={"question": "task.text", "answer": "tries.2.text"})
    assert "data.columns.answer is set to 'tries.2.text', but the record has no such field" in refusal


@pytest.mark.parametrize(
    ("record", "settings"),
    [
        ({"problem": "Lit?", "solution": "No."}, "data.columns.question=problem data.columns.answer=solution"),
        ({"question": "Lit?", "gold": {"target": "No."}}, "data.columns.answer=gold.target"),
        ({"problem": {"text": "Lit?"}, "answer": "No."}, "data.columns.question=problem.text"),
        ({"question": "Lit?", "the reply": "No."}, "'data.columns.answer=the reply'"),
    ],
)
def test_a_record_of_no_format_gets_a_setting_that_reads_it(desk, record, settings):
    desk.use_model()
    path = desk.write([record])
    refusal = desk.refusal(path)
    assert f"{path}:1" in refusal and "Its fields are: " in refusal and f"need to set {settings}." in refusal
    assert "[[ No.</s>]]" in ulysft("inspect", *desk.argv(path), *shlex.split(settings)).out


def test_among_several_sources_the_hint_is_for_one_of_them(desk):
    desk.use_model()
    sources = [desk.write([{"question": "Lit?", "answer": "No."}]), desk.write([{"question": "Lit?", "target": "No."}])]
    assert "{path: ..., columns: {answer: target}}" in desk.refusal(sources)


@pytest.mark.parametrize("settings", [{}, STREAMED], ids=["cached", "streamed"])
def test_a_transform_returns_no_record_or_one_or_several(desk, settings):
    body = "return [{'input_ids': [n, 3], 'labels': [-100, 3]} for n in record['tokens']] or None"
    source = {
        "path": desk.write([{"tokens": [5]}, {"tokens": []}, {"tokens": [6, 7]}]),
        "transform": transform(desk, body),
    }
    assert [ids for ids, _ in desk.examples(source, **settings)] == [[5, 3], [6, 3], [7, 3]]
    assert report.corpus_statistics(desk.corpus(source))["left_out"] == {"filtered by the transform": 1}


def test_an_edit_to_a_transform_or_to_what_it_imports_rebuilds_the_cache(desk):
    path = numbered(desk, 10, 4)
    name = transform(desk, "from token_limits import LIMIT; return record if record['input_ids'][0] < LIMIT else None")
    for limit in (12, 13):
        desk.write(f"LIMIT = {limit}\n", "token_limits.py")
        assert len(desk.examples(path, transform=name)) == limit - 10
    transform(desk, "return record")
    assert len(desk.examples(path, transform=name)) == 4


@pytest.mark.parametrize("settings", [{}, STREAMED], ids=["cached", "streamed"])
def test_a_failing_transform_is_reported_with_the_record_and_its_own_line(desk, settings):
    path = desk.write([{"ok": answered([5], [6])}, {}])
    name = transform(desk, "return record['ok']")
    refusal = desk.refusal(path, transform=name, **settings)
    assert f"{path}:2: The transform {name} failed with KeyError" in refusal and "prepare.py:2" in refusal
    assert len(desk.examples(path, transform=name, bad_records="skip", **settings)) == 1


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("return True", "returned True"),
        ("raise SystemExit(0)", "SystemExit"),
        ("return (", "SyntaxError"),
        ("import random; return record | {'id': random.random()}", "different results"),
        ("return None", "every record"),
    ],
)
def test_mistakes_in_a_transform(desk, body, message):
    assert message in desk.refusal(numbered(desk, 10, 2), transform=transform(desk, body))


def test_a_transform_that_is_not_there(desk):
    path, name = numbered(desk, 10, 2), transform(desk, "return record")
    assert "has no function chnage" in desk.refusal(path, transform=name.replace("change", "chnage"))
    assert "Cannot read" in desk.refusal(path, transform=str(desk.folder / "missing.py:change"))
    assert len(desk.examples({"path": path, "transform": None}, transform="missing.py:change")) == 2


def test_a_stream_resumes_only_if_the_unfinished_window_is_unchanged(desk, small_windows):
    path, name = numbered(desk, 10, 12), transform(desk, "return record")
    config = desk.config(path, transform=name, shuffle=False, train__max_steps=6, **STREAMED)
    position = run_ranks(config)[1].info.position
    transform(desk, "return None if record['input_ids'][0] == 20 else record")
    assert first_tokens(run_ranks(config, position=position)) == [14, 15, 16, 17, 18, 19, 21]
    transform(desk, "return None if record['input_ids'][0] == 13 else record")
    with pytest.raises(UserError, match=r":4 on now give other examples"):
        run_ranks(config, position=position)


@pytest.mark.parametrize("seq_len", [5, 9, 16])
def test_streamed_documents_that_a_transform_splits_are_each_learned_once(desk, small_windows, seq_len):
    documents = [list(range(start, start + 4)) for start in range(10, 130, 4)]
    path = desk.write([{"parts": documents[start : start + 3]} for start in range(0, len(documents), 3)])
    name = transform(desk, "return [{'token_ids': ids} for ids in record['parts']]")
    config = desk.config(path, task="pretrain", transform=name, streaming=True, seq_len=seq_len, train__max_steps=99)
    steps = run_ranks(config.with_(train={"epochs": 1}))
    predicted = [(seen.ids[at], label) for step in steps for seen in step.examples for at, label in seen.predicts]
    assert sorted(predicted) == sorted(pair for ids in documents for pair in zip([BOS, *ids], [*ids, EOS], strict=True))


def test_weights_beside_the_sources_equal_the_list_of_weights(desk):
    paths = [numbered(desk, 10, 4), numbered(desk, 20, 8)]
    beside = desk.config(Sources({"path": paths[0], "weight": 2}, paths[1]), packing=False)
    listed = desk.config(paths, weights=[2, 1], packing=False)
    assert first_tokens(run_ranks(beside)) == first_tokens(run_ranks(listed))
    assert len(run_ranks(beside)) == 16


def test_a_stream_interleaves_its_sources_by_their_weights(desk, small_windows):
    sources = Sources({"path": numbered(desk, 10, 6), "weight": 2}, {"path": numbered(desk, 30, 12), "weight": 0.25})
    config = desk.config(sources, train__epochs=4, train__max_steps=99, **STREAMED)
    steps = run_ranks(config)
    assert Counter(first_tokens(steps)) == dict.fromkeys(range(10, 16), 8) | dict.fromkeys(range(30, 42), 1)
    first_epoch = first_tokens([step for step in steps if step.info.position["epoch"] == 0])
    assert [index for index, token in enumerate(first_epoch) if token >= 30] == [2, 7, 12]
    assert "has about 12 rows and weight 0.25, so it adds about 3 rows" in "".join(
        report.describe_data(desk.corpus(sources, **STREAMED))
    )


def test_a_stream_of_counted_sources_knows_its_steps(desk):
    sources = Sources({"path": numbered(desk, 10, 6), "weight": 1.5}, numbered(desk, 30, 3))
    corpus = desk.corpus(sources, **STREAMED)
    assert corpus.rows == 12 == len(first_tokens(run_ranks(corpus.config)))


@pytest.mark.parametrize("seed", range(8))
def test_an_interleaved_stream_resumes_from_any_step_on_any_ranks(desk, small_windows, seed):
    rng = random.Random(seed)
    sources = Sources(
        *(
            {"path": numbered(desk, first, rng.randint(1, 11)), "weight": rng.choice([0.3, 1, 1.5, 2])}
            for first in (10, 30, 50)
        )
    )
    config = desk.config(sources, train__epochs=3, train__max_steps=99, train__sequence_parallel=1, **STREAMED)
    steps = run_ranks(config)

    def contents(some_steps):
        return [(sorted(step.examples), step.info.position) for step in some_steps]

    assert contents(run_ranks(config, 2)) == contents(steps)
    for done in rng.sample(range(len(steps)), 5):
        position = json.loads(json.dumps(steps[done].info.position))
        assert contents(run_ranks(config, position=position)) == contents(steps[done + 1 :])
    with pytest.raises(UserError, match="is not a position in this data"):
        run_ranks(desk.config(sources[0]["path"], train__max_steps=99, **STREAMED), position=position)


@pytest.mark.parametrize("settings", [{}, STREAMED], ids=["cached", "streamed"])
def test_records_below_the_minimum_length_are_left_out(desk, settings):
    path = desk.write([answered([5] * count, [6]) for count in (2, 3, 4)])
    for min_length, lengths in ((None, [3, 4, 5]), (4, [4, 5])):
        assert [len(ids) for ids, _ in desk.examples(path, min_length=min_length, **settings)] == lengths
    assert "fewer than data.min_length=6" in desk.refusal(path, min_length=6, **settings)
