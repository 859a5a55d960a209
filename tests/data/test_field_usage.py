"""Each field of a record is used, refused or named. The files in cases/ are inputs that are easy to misread."""

import json
import re
import shlex

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.data.support import Desk, ulysft
from tests.data.templates import CASES, END, PIER, case, talk, template, use_any_template
from ulysft.data import report
from ulysft.data.streaming import windows

QWEN = template("qwen2_5")
CALL = {"name": "tide", "arguments": {"pier": "Four"}}
ASKED = {"role": "user", "content": "Tide?"}


@pytest.fixture(scope="module")
def desk(tmp_path_factory):
    return use_any_template(Desk(tmp_path_factory.mktemp("fields")))


def answering(**turn):
    return {"messages": [ASKED, {"role": "assistant", **turn}]}


def unused(desk, data, **more):
    return report.corpus_statistics(desk.corpus(data, **QWEN | more))["unused_fields"]


def texts(desk, data, **more):
    return [desk.tokenizer.decode(ids) for ids, _ in desk.examples(data, **more)]


def follow(desk, path, message):
    """`inspect` with the settings that a message gives, as a shell would pass them."""
    given = re.findall(r"'data\.[^']+'|data\.columns\.\w+=\w+", message)
    assert given
    return ulysft("inspect", "--json", *desk.argv(path, **QWEN), *shlex.split(" ".join(given)))


FERRY = talk("The ferry left at dawn.\n\nWhen did it leave?", "At dawn.")
SQUAD = {"context": "Log", "qas": [{"question": "Lit?", "answers": [{"text": "No.", "answer_start": 0}]}]}


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ("instruction_context", FERRY),
        ("longbench_answers", FERRY),
        ("squad_answers", talk(FERRY["messages"][0]["content"], "at dawn")),
        ("instruction_response", talk("When did it leave?", "At dawn.")),
        ("alpaca_history", talk("Is the gate shut?", "Yes, bolted.", "And the door?", "Open.", system="Be brief.")),
        ("text_part_value", talk("Gate?", "Shut.")),
        ({"context": "Log", "instruction": "Lit?", "input": "Now", "output": "No."}, talk("Log\n\nLit?\n\nNow", "No.")),
        ({"context": ["A", "B"], "prompt": "Lit?", "response": "No."}, talk("A\n\nB\n\nLit?", "No.")),
        (
            {"context": "Log", "instruction": "Say.", "question": "Lit?", "answer": "No."},
            talk("Log\n\nSay.\n\nLit?", "No."),
        ),
        ({"system_prompt": "S", "Question": "Lit?", "Response": "No."}, talk("Lit?", "No.", system="S")),
        ({"query": "Lit?", "answers": '["No.", "Dark."]', "history": []}, talk("Lit?", "No.")),
        ({"instruction": "a", "output": "b", "history": "[\n]"}, talk("a", "b")),
        ({"prompt": "c", "completion": "d", "history": '[["a", "b"]]'}, talk("a", "b", "c", "d")),
        ({"context": "Log", "history": talk("a", "b")["messages"], **talk("c", "d")}, talk("a", "b", "Log\n\nc", "d")),
        ({"system": "S", "label": True, **talk("a", "b", system="S")}, talk("a", "b", system="S")),
        ({"instruction": "Say.", "question": "Lit?", "output": "No."}, talk("Say.\n\nLit?", "No.")),
        ({**talk("a", "b", "c"), "response": "d"}, talk("a", "b", "c", "d")),
        ({"history": [["a", "b"]], **talk("a", "b", "c", "d", system="S")}, talk("a", "b", "c", "d", system="S")),
        ({"prompt": "a", "completion": talk("a", "b")["messages"]}, talk("a", "b")),
        ({"prompt": "a", "messages": talk("a", "b")["messages"][1:]}, talk("a", "b")),
        ({"context": "It is lit.", **talk("Quote.", "It is lit.")}, talk("It is lit.\n\nQuote.", "It is lit.")),
        ({"prompt": "Add it 15 times.", "input": "5", "response": "75"}, talk("Add it 15 times.\n\n5", "75")),
        ({"system": [{"type": "text", "text": "S"}], **talk("a", "b")}, talk("a", "b", system="S")),
        ({"question": "a", "answers": "[citation needed]"}, talk("a", "[citation needed]")),
        ({"query": "Tide?", "answers": json.dumps([CALL])}, answering(tool_calls=[CALL])),
        (SQUAD, talk("Log\n\nLit?", "No.")),
        ({"data": [{"paragraphs": [SQUAD]}]}, talk("Log\n\nLit?", "No.")),
        (
            {"conversation": [{"Role": "USER", "parts": [{"text": "a"}]}, {"role": "model", "text": "b"}]},
            talk("a", "b"),
        ),
    ],
    ids=str,
)
def test_a_record_is_read_as_it_is_meant(desk, given, meant):
    data = case(given) if isinstance(given, str) else [given]
    assert desk.examples(data, **QWEN) == desk.examples([meant], **QWEN)
    assert unused(desk, data) == {}


def test_a_turns_text_under_another_key(desk):
    assert desk.examples(case("turn_keys"), **QWEN) == desk.examples([talk("the question", "a")] * 2, **QWEN)


def test_without_a_template_nothing_is_lost_either(desk):
    records = [
        {"system": "S", "context": "Log", "prompt": "Lit?", "completion": " No."},
        {"context": "the log", "prompt": "Read the log. Lit?", "completion": " No."},
        {"system": "S", "history": [["a", "b"]], "instruction": "c", "response": "d"},
    ]
    assert texts(desk, records) == [
        "<s>S\n\nLog\n\nLit? No.</s>",
        "<s>Read the log. Lit? No.</s>",
        "<s>S\n\na\n\n### Answer: b</s>c\n\n### Answer: d</s>",
    ]
    assert desk.learned(records)[2] == [" b</s>", " d</s>"]
    assert texts(desk, case("reward_question"), task="reward") == [
        f"<s>Be brief.\n\nIs the gate shut?\n\n### Answer: {answer}</s>" for answer in ("Yes.", "No.")
    ]


SIDES, GATE = {"chosen": "Yes.", "rejected": "No."}, "Is the gate shut?"
WHOLE = {side: talk(GATE, text)["messages"] for side, text in SIDES.items()}


@pytest.mark.parametrize(
    ("given", "before", "system"),
    [
        ("reward_conversations", [GATE], None),
        ("reward_question", [GATE], "Be brief."),
        ({"instruction": "Say.", "input": GATE, **SIDES}, [f"Say.\n\n{GATE}"], None),
        ({"context": "Log", "question": GATE, "history": [["a", "b"]], **SIDES}, ["a", "b", f"Log\n\n{GATE}"], None),
        ({**talk("a", "b", GATE), "system": "S", **SIDES}, ["a", "b", GATE], "S"),
        ({**talk("a", "b"), "question": GATE, **SIDES}, ["a", "b", GATE], None),
        ({"chosen": talk("a", "b", GATE, "Yes.")["messages"], "rejected": "No."}, ["a", "b", GATE], None),
        ({"context": talk(GATE)["messages"], **SIDES}, [GATE], None),
        ({"prompt": talk(GATE, system="S")["messages"], **WHOLE}, [GATE], "S"),
        ({**talk(GATE, "Yes."), **WHOLE}, [GATE], None),
        ({**talk("a", "b"), **WHOLE}, ["a", "b", GATE], None),
        ({**talk(GATE, "Yes."), **SIDES}, [GATE], None),
        ({"question": GATE, **{side: talk(GATE, text)["messages"] for side, text in SIDES.items()}}, [GATE], None),
    ],
    ids=str,
)
def test_both_sides_of_a_pair_have_its_prompt(desk, given, before, system):
    data = case(given) if isinstance(given, str) else [given]
    meant = {side: talk(*before, text, system=system)["messages"] for side, text in SIDES.items()}
    assert desk.examples(data, task="reward", **QWEN) == desk.examples([meant], task="reward", **QWEN)
    assert unused(desk, data, task="reward") == {}


@pytest.mark.parametrize(
    ("task", "record", "name"),
    [
        ("reward", {**talk(GATE, "Maybe."), **WHOLE}, "messages"),
        ("reward", {"instruction": GATE, **{side: f"Human: {GATE} {SIDES[side]}" for side in SIDES}}, "instruction"),
        ("sft", {"prompt": "a", "completion": "b", "context": [1, 2, 3]}, "context"),
        ("sft", {"prompt": "<|im_start|>a", "completion": "b", "system": "S"}, "system"),
    ],
)
def test_a_field_that_has_no_place_in_the_example_is_named(desk, task, record, name):
    without = {key: value for key, value in record.items() if key != name}
    assert desk.examples([record], task=task, **QWEN) == desk.examples([without], task=task, **QWEN)
    assert unused(desk, [record], task=task) == {name: 1}


def test_the_field_that_data_columns_names_wins(desk):
    record = {"question": "a", "problem": "b", "answer": "4", "solution": "c", "steps": "hm"}
    columns = {"prompt": "problem", "output": "solution", "reasoning_content": "steps"}
    meant = talk("b", "<think>\nhm\n</think>\n\nc")
    assert desk.examples([record], columns=columns, **template("qwen3")) == desk.examples([meant], **template("qwen3"))


def test_each_paragraph_of_squads_own_file_is_a_record(desk):
    asked = [{"question": f"Lit at {n}?", "answers": [{"text": "No."}], "is_impossible": False} for n in range(3)]
    flat = [{"context": f"Log {n}. " * 50, "qas": asked} for n in range(4)]
    impossible = {"context": "Log", "qas": [{"question": "Why?", "answers": [], "is_impossible": True}]}
    nested = desk.write([{"version": "2", "data": [{"title": "T", "paragraphs": [*flat, impossible]}]}])
    assert "Question 'Why?': The answer is empty" in desk.refusal(nested, **QWEN)
    found, meant = (
        report.corpus_statistics(desk.corpus(data, bad_records="skip", eval_fraction=0.25, **QWEN))
        for data in (nested, flat)
    )
    assert (found["train"], found["eval"]) == (meant["train"], meant["eval"]) and found["train"]["saved_by_sharing"]
    assert found["left_out"] == {"empty answer": 1} and found["unused_fields"] == {"title": 4, "version": 4}


@pytest.mark.parametrize("name", ["gptoss", "gemma4", "qwen3_coder", "qwen2_5"])
@pytest.mark.parametrize("key", ["parameters", "input_schema"])
def test_a_tool_keeps_its_parameters(desk, name, key):
    record = {"tools": [{"name": "tide", "description": "The tide.", key: PIER}], **talk("a", "b")}
    assert "Its name." in texts(desk, [record], **template(name))[0]


def test_each_flag_that_excludes_a_turn(desk):
    assert desk.learned(case("loss_false"), **QWEN) == [["Four." + END]] * 5
    flags = [{"Loss": "False"}, {"weight": "0"}, {"TRAIN": "no"}, {"training": False}, {"masked": True}]
    records = [talk("2+2?", "Five.", "Again.", "Four.") for _ in range(len(flags) + 1)]
    for record, flag in zip(records, [*flags, {"train": "true", "weight": 1.0}], strict=True):
        record["messages"][1] |= flag
    assert desk.learned(records, **QWEN) == [["Four." + END]] * 5 + [["Five." + END, "Four." + END]]
    assert unused(desk, records) == {}


@pytest.mark.parametrize(
    "turn",
    [
        {"tool_calls": [CALL]},
        {"function_call": CALL | {"arguments": json.dumps(json.dumps(CALL["arguments"]))}},
        {"tool_calls": json.dumps([{"type": "function", "function": json.dumps(CALL)}])},
        {"tool_calls": [{"function": "tide", "args": CALL["arguments"], "index": 0}]},
        {"tool_calls": [{"function": {"name": "tide"}, "arguments": CALL["arguments"]}], "function_call": CALL},
        {"content": [{"type": "tool_use", "id": "a", "name": "tide", "input": CALL["arguments"]}]},
    ],
    ids=str,
)
def test_a_call_keeps_its_arguments(desk, turn):
    assert desk.learned([answering(**turn)], **QWEN) == [[f"<tool_call>\n{json.dumps(CALL)}\n</tool_call>{END}"]]
    assert unused(desk, [answering(**turn)]) == {}


@pytest.mark.parametrize("result", [["a", "b"], [], {"text": "a", "b": None}, [{"type": "ship", "name": "Tug"}], ""])
def test_a_tools_result_may_be_json_or_empty(desk, result):
    turns = [*answering(tool_calls=[CALL])["messages"], {"from": "function-response", "value": result, "by": "a"}]
    (text,) = texts(desk, [{"messages": turns}], **QWEN)
    assert f"<tool_response>\n{result if result == '' else json.dumps(result)}\n</tool_response>" in text


def test_parallel_calls_are_one_turn(desk):
    other, results = CALL | {"name": "wind"}, [{"role": "tool", "content": text} for text in ("3 m", "Calm")]
    meant = answering(tool_calls=[CALL, other])["messages"] + results
    parts = [{"type": "tool_result", "tool_use_id": "a", "content": result["content"]} for result in results]
    records = [
        [ASKED, {"from": "function_call", "value": json.dumps([CALL, other])}, *results],
        [ASKED, *({"role": "tool_call", "content": json.dumps(call)} for call in (CALL, other)), *results],
        [*meant[:2], {"role": "user", "content": parts}],
    ]
    first, *others = desk.examples([{"messages": turns} for turns in (meant, *records)], **QWEN)
    assert others == [first] * 3
    for name in ("gptoss", "llama3_1"):
        assert "only one tool call per turn" in desk.refusal([{"messages": meant}], **template(name))


@pytest.mark.parametrize(
    ("given", "said"),
    [
        ("kto_label", "'label' is False"),
        ("image_field", "'images' holds media"),
        ({"prompt": "a", "completion": "b", "Label": "0"}, "'Label' is '0'"),
        ({"instruction": "a", "output": "b", "kto_tag": "False"}, "'kto_tag'"),
        ({"context": "a", "qa": [{"question": "b", "answer": "c", "label": False}]}, "'label'"),
        ({"text": "a ### Answer: b", "Audio Path": "a.wav"}, "'Audio Path' holds media"),
        ({"messages": [ASKED | {"images": ["a.png"]}, *answering(content="b")["messages"][1:]]}, "messages.images"),
        (talk([{"type": "image_url", "image_url": {"url": "a"}}, {"type": "text", "text": "a"}], "b"), "'image_url'"),
        ({"instruction": "a", "output": "b", "kto_tag": 0}, "'kto_tag' is 0"),
        ({"question": "a", "answers": [{"text": "b", "label": False}]}, "'label'"),
        ({"instruction": "a", "output": "b", "history": "Healthy."}, "history is 'Healthy.'"),
        ({"context": {"repo": "a"}, **talk("a", "b")}, "context is {'repo'"),
        (answering(content=[{"type": "text", "text": "b", "train": False}]), "a part of a turn"),
        (answering(content="b", train_detail=[{"begin_offset": 0, "train": False}]), "a part of a turn"),
        (answering(parts=[{"text": "hm", "thought": True}, {"text": "b"}]), "no place for the thinking 'hm'"),
        (answering(content="b", mask=1), "mask is 1"),
        (answering(content="b", train="perhaps"), "train is 'perhaps'"),
        (answering(tool_calls=[{"name": "tide", "payload": {"pier": "Four"}}]), "'payload', but no arguments"),
        (answering(content="b", reasoning="hm"), "no place for the thinking"),
        ({"instruction": "a", "output": "b", "history": ["c"]}, "history is ['c']"),
    ],
    ids=str,
)
def test_what_would_make_the_example_wrong_is_refused_unless_it_is_ignored(desk, given, said):
    path = case(given) if isinstance(given, str) else desk.write([given])
    message = desk.refusal(path, **QWEN)
    assert message.startswith(f"{path}:1: ") and said in message
    assert "was left out" in desk.refusal(path, bad_records="skip", **QWEN)
    assert follow(desk, path, message)[::2] == (0, "")


@pytest.mark.parametrize(
    ("turn", "said"),
    [({"utterance": "a"}, "'utterance'"), ({}, "no content"), ({"content": [{"body": "a"}]}, "'body'")],
)
def test_a_turn_with_no_text_is_refused(desk, turn, said):
    record = {"messages": [{"role": "user", **turn}, {"role": "assistant", "content": "b"}]}
    assert said in desk.refusal([record], **QWEN)


@pytest.mark.parametrize(
    "record",
    [
        {"question_id": "7", "source": "c", "problem": "a", "the solution": "b"},
        {"instruction": "a", "target": "b"},
        {"dialog": talk("a", "b")["messages"]},
    ],
)
def test_the_hint_for_an_unknown_shape_works(desk, record):
    path = desk.write([record])
    found = follow(desk, path, desk.refusal(path, **QWEN))
    assert json.loads(found.out)["input_ids"] == desk.examples([talk("a", "b")], **QWEN)[0][0]


def test_unused_fields_are_named_once_by_each_command(desk):
    for command in (["inspect"], ["inspect", "--json"], ["prepare"], ["prepare", "--json"]):
        record = {"question": "When?", "author": "Ann", "topic": "Time", "answer": "Dawn"}
        found = ulysft(*command, *desk.argv([record], **QWEN))
        assert found.err.startswith("warning: Unused fields: 'author' (1 record), 'topic' (1 record). ")
        assert found.err.count("\n") == 1 and "Unused" not in found.out
    assert json.loads(found.out)["unused_fields"] == {"author": 1, "topic": 1}


def test_unused_fields_at_every_level(desk):
    parts = [{"type": "text", "text": "a", "lang": "en"}]
    answer = {"role": "assistant", "score": 0.5, "tool_calls": [CALL | {"cost": 1}], "refusal": None}
    records = [
        {"messages": [{"role": "user", "content": parts, "name": "Ann"}, answer], "it's ${x}, \x1b": 1, "images": []},
        {"context": "a", "qa": [{"question": "b", "answer": "c", "id": n} for n in (1, 2)], "id": 1, "note": ""},
        {"question": "a", "answer": "b", "label": 0, "text": "a b", "id": 2},
        {"system": "S", **talk("a", "b", system="T"), "chat_template_kwargs": {"thinkng": False}},
        {"question": "a", "answer": {"text": "b", "why": "c"}},
    ]
    nested = [f"messages.{name}" for name in ("content.lang", "name", "score", "tool_calls.cost")]
    once = dict.fromkeys(
        [*nested, "it's ${x}, \x1b", "qa.id", "label", "text", "system", "answer.why", "chat_template_kwargs.thinkng"],
        1,
    )
    path = desk.write(records)
    assert unused(desk, path) == once  # A record's own id goes into the results, so it is not unused.
    warned = ulysft("inspect", "--json", *desk.argv(path, **QWEN))
    assert "\x1b" not in warned.err
    assert follow(desk, path, warned.err.rpartition(" set ")[2]) == (0, warned.out, "")


def test_an_ignored_field_is_not_used(desk):
    found = desk.examples(case("alpaca_history"), ignore_fields="History,system", **QWEN)
    assert found == desk.examples([talk("And the door?", "Open.")], **QWEN)


def test_tables_and_parquet_count_the_same(desk):
    columns = {"prompt": ["a", "b"], "completion": ["c", "d"], "note": ["x", None], "label": [True, False]}
    pq.write_table(pa.table(columns | {"images": [[], None]}), parquet := desk.folder / "notes.parquet")
    table = desk.write("prompt,completion,note,label,images\na,c,x,True,[]\nb,d,,False,\n", "notes.csv")
    for path in (str(parquet), table):
        assert "'label'" in desk.refusal(path)
        assert unused(desk, path, ignore_fields=["label"]) == {"note": 1}
    pq.write_table(pa.table({"text": ["a"], "image": [{"bytes": b"\xff"}]}), parquet)
    assert "'image' holds media" in desk.refusal(str(parquet), task="pretrain", seq_len=8)


def test_a_stream_names_a_field_when_it_first_comes(desk, monkeypatch, capsys):
    monkeypatch.setattr(windows, "WINDOW_RECORDS", 1)
    records = [{"prompt": "a", "completion": "b", name: 1} for name in ("early", "late", "late", "early")]
    assert unused(desk, records, streaming=True, seq_len=16) == {"early": 1}
    desk.examples(records, streaming=True, seq_len=16)
    said = capsys.readouterr().err
    assert said.count("'late'") == 1 and "early" not in said


def test_records_that_share_a_line_are_numbered(desk, monkeypatch):
    path = str(CASES / "one_line_array.json")
    assert desk.refusal(path).startswith(f"{path}, record 3: The completion is empty")
    assert [store.source(1) for store, _ in desk.corpus(path, bad_records="skip").caches()] == [f"{path}, record 2"]
    monkeypatch.setattr(windows, "WINDOW_RECORDS", 1)
    corpus = desk.corpus(path, bad_records="skip", streaming=True, seq_len=16, train__max_steps=2)
    plan = corpus.plan(world_size=1)
    *_, last = corpus.steps("train", plan, None)
    (resumed,) = corpus.steps("train", plan, last.position | {"step": 1, "row": 0})
    assert resumed.rows[0].cache.source(0) == f"{path}, record 2"
