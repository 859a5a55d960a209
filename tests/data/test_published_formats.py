"""Records as other trainers and agent frameworks publish them. Each chat is checked against `apply_chat_template`."""

import json

import pandas as pd
import pytest

from tests.data.support import ulysft
from tests.data.templates import case, learned_turns, render, template, use_any_template
from ulysft.data import report
from ulysft.data.streaming import windows

ROOM = {"type": "object", "properties": {"room": {"type": "string", "description": "Which"}}}
LAMP = {"name": "lamp", "description": "Reads the lamp.", "parameters": ROOM}
TOOLS = [{"type": "function", "function": LAMP}]
STOP_TOKENS = ("<|im_end|>", "<|return|>", "<|call|>", "<|eot_id|>")


@pytest.fixture
def desk(desk):
    return use_any_template(desk)


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **fields):
    return {"role": "assistant", "content": text, **fields}


def calls(*rooms, text="", **fields):
    functions = [{"name": "lamp", "arguments": {"room": room}} for room in rooms]
    return assistant(text, tool_calls=[{"type": "function", "function": function} for function in functions], **fields)


def result(text):
    return {"role": "tool", "content": text}


def assert_learned_as(desk, data, name, *conversations, tools=None, **settings):
    """Each assistant turn is learned after the prompt that inference gives it, as the template writes that turn."""
    expected = []
    for messages in conversations:
        for index, message in enumerate(messages):
            if message["role"] == "assistant":
                prompt = render(desk, name, messages[:index], True, tools=tools)
                whole = render(desk, name, messages[: index + 1], tools=tools).rstrip("\n")
                assert whole.startswith(prompt) and whole.endswith(STOP_TOKENS)
                expected.append((prompt, whole[len(prompt) :]))
    settings |= template(name)
    assert list(learned_turns(desk, desk.examples(data, **settings))) == expected


def unused_fields(desk, data, **settings):
    return report.corpus_statistics(desk.corpus(data, **settings))["unused_fields"]


def test_choices_are_in_the_prompt(desk):
    question = "The lamp was blue.\n\nColour?\nA. red\nB. blue"
    assert_learned_as(desk, case("multiple_choice"), "qwen2_5", [user(question), assistant("B")])
    assert unused_fields(desk, case("multiple_choice")) == {}


@pytest.mark.parametrize(
    "fields",
    [
        {"choices": ["red", "blue"], "answer": "B"},
        {"options": ["red", "blue"], "answer": 1},
        {"options": {"A": "red", "B": "blue"}, "answer": "B"},
        {"choices": {"label": ["A", "B"], "text": ["red", "blue"]}, "answer": "B"},
        {"choices": ["(A) red", "(B) blue"], "answer": "B"},
        {"opa": "red", "opb": "blue", "answer": "B"},
        {"choices": "['red', 'blue']", "answer": "B"},
    ],
    ids=str,
)
def test_other_layouts_of_choices(desk, fields):
    expected = [user("Colour?\nA. red\nB. blue"), assistant("B")]
    assert_learned_as(desk, [{"question": "Colour?", **fields}], "qwen2_5", expected)


def test_choices_are_not_repeated_and_not_invented(desk):
    shown = {"question": "Colour? A. red B. blue", "choices": ["red", "blue"], "answer": "B"}
    assert_learned_as(desk, [shown], "qwen2_5", [user(shown["question"]), assistant("B")])
    operands = {"question": "Add them.", "a": "2", "b": "3", "answer": "Five."}
    assert_learned_as(desk, [operands], "qwen2_5", [user("Add them."), assistant("Five.")])
    assert "none of the choices, whose labels are A, B" in desk.refusal([shown | {"answer": 2}])


@pytest.mark.parametrize(
    "fields",
    [
        {"choices": ["red", "blue"], "answer": "E"},
        {"choices": ["red", "blue"], "answer": "1"},
        {"opa": "red", "opb": "blue", "answer": 1},
        {"choices": [1, 2, 3], "answer": 2},
        {"choices": "['red' 'blue']", "answer": "B"},
    ],
    ids=str,
)
@pytest.mark.parametrize("name", ["qwen3", "gptoss"])
def test_a_label_that_stands_for_no_choice_in_the_prompt_is_refused(desk, fields, name):
    assert "choices" in desk.refusal([{"question": "Colour?", **fields}], **template(name))


def test_a_thought_that_the_content_holds_is_learned_once(desk):
    expected = [user("Lit?"), assistant("I will read the log.\n```\ncat log\n```")]
    assert_learned_as(desk, case("thought_twice"), "qwen3", expected)
    separate = [user("Lit?"), assistant("No.", thought="It was dark.")]
    expected = [user("Lit?"), assistant("No.", reasoning_content="It was dark.")]
    assert_learned_as(desk, [{"messages": separate}], "qwen3", expected)


def test_harmony_channels_are_one_turn(desk):
    expected = [user("Lit?"), assistant("No.", thinking="It was dark, so no.")]
    assert_learned_as(desk, case("harmony_channels"), "gptoss", expected)
    expected = [user("Lit?"), assistant("No.", reasoning_content="It was dark, so no.")]
    assert_learned_as(desk, case("harmony_channels"), "qwen3", expected)


def test_a_harmony_tool_call(desk):
    messages = [
        user("Lit?"),
        assistant("I should look.", channel="analysis"),
        assistant('{"room": "hall"}', channel="commentary", recipient="functions.lamp"),
        {"role": "functions.lamp", "content": "dark", "channel": "commentary"},
        assistant("No.", channel="final"),
    ]
    expected = [user("Lit?"), calls("hall", reasoning_content="I should look."), result("dark"), assistant("No.")]
    assert_learned_as(desk, [{"messages": messages, "tools": TOOLS}], "qwen3", expected, tools=TOOLS)
    as_usual = [user("Lit?"), calls("hall", thinking="I should look."), result("dark"), assistant("No.")]
    examples = [
        desk.examples([{"messages": turns, "tools": TOOLS}], **template("gptoss")) for turns in (messages, as_usual)
    ]
    assert examples[0] == examples[1]
    assert "neither a final answer nor a tool call" in desk.refusal([{"messages": messages[:2]}], **template("gptoss"))
    messages[2]["recipient"] = "browser.search"
    assert "built-in tool 'browser.search'" in desk.refusal([{"messages": messages}], **template("gptoss"))


def test_harmony_s_rendered_system_and_developer_messages(desk):
    system = "You are Lamp.\nKnowledge cutoff: 2024-06\n\nReasoning: high\n\n# Valid channels: analysis, final."
    developer = {"role": "developer", "content": "# Instructions\n\nBe brief."}
    messages = [{"role": "system", "content": system}, developer, user("Lit?"), assistant("No.", channel="final")]
    ((context, _),) = learned_turns(desk, desk.examples([{"messages": messages}], **template("gptoss")))
    options = {"model_identity": "You are Lamp.", "reasoning_effort": "high"}
    assert context == render(desk, "gptoss", [BE_BRIEF, user("Lit?")], True, **options)


def test_hermes_tags_are_written_once(desk):
    system = {"role": "system", "content": f"Use <tools>\n{json.dumps(TOOLS)}\n</tools>"}
    expected = [system, user("Lit?"), calls("hall"), result('{"lit": false}'), assistant("No.")]
    assert_learned_as(desk, case("hermes_wrapped_twice"), "qwen2_5", expected)
    ((ids, _),) = desk.examples(case("hermes_wrapped_twice"), **template("qwen2_5"))
    text = desk.tokenizer.decode(ids)
    assert text.count("<tool_response>") == text.count("Reads the lamp.") == 1


@pytest.mark.parametrize("name", ["qwen2_5", "llama3_1"])
def test_hermes_calls_are_written_in_the_way_of_a_template_that_lists_the_tools(desk, name):
    call = '<tool_call>\n{"name": "lamp", "arguments": {"room": "hall"}}\n</tool_call>'
    turns = [("human", "Lit?"), ("gpt", call), ("tool", "<tool_response>\ndark\n</tool_response>"), ("gpt", "No.")]
    record = {"conversations": [{"from": role, "value": text} for role, text in turns], "tools": json.dumps(TOOLS)}
    expected = [user("Lit?"), calls("hall"), result("dark"), assistant("No.")]
    assert_learned_as(desk, [record], name, expected, tools=TOOLS)


def test_an_openai_preference_is_a_pair(desk):
    pair = [user("Lit?"), assistant("No.")], [user("Lit?"), assistant("Yes.")]
    assert_learned_as(desk, case("openai_dpo"), "qwen2_5", *pair, task="dpo")
    corpus = desk.corpus(case("openai_dpo"), task="dpo", **template("qwen2_5"))
    assert corpus.training.cache.table["part"].tolist() == [0, 1]


def test_responses_items(desk):
    expected = [user("Lit?"), calls("hall"), result("dark"), assistant("No.")]
    assert_learned_as(desk, case("responses_items"), "qwen2_5", expected, tools=TOOLS)
    assert unused_fields(desk, case("responses_items"), **template("qwen2_5")) == {}


def responses_call(room):
    return {"type": "function_call", "call_id": room, "name": "lamp", "arguments": json.dumps({"room": room})}


def responses_message(role, text):
    part_type = "output_text" if role == "assistant" else "input_text"
    return {"type": "message", "role": role, "content": [{"type": part_type, "text": text}]}


RESPONSES_ITEMS = [
    {"type": "reasoning", "id": "r", "summary": [{"type": "summary_text", "text": "Check both."}]},
    responses_call("hall"),
    responses_call("attic"),
    {"type": "function_call_output", "call_id": "attic", "output": "lit"},  # The later call has returned first.
    {"type": "function_call_output", "call_id": "hall", "output": "dark"},
    responses_message("assistant", "One is."),
]
PARALLEL_CALLS = [
    user("Lit?"),
    calls("hall", "attic", reasoning_content="Check both."),
    result("dark"),
    result("lit"),
    assistant("One is."),
]
BE_BRIEF = {"role": "system", "content": "Be brief."}


def test_a_responses_request_with_reasoning_and_parallel_calls(desk):
    record = {"instructions": "Be brief.", "input": "Lit?", "output": RESPONSES_ITEMS}
    record["tools"] = [{"type": "function", **LAMP}]
    assert_learned_as(desk, [record], "qwen3", [BE_BRIEF, *PARALLEL_CALLS], tools=TOOLS)
    record["output"] = [{"type": "web_search_call"}, *RESPONSES_ITEMS]
    assert "'web_search_call', which a chat template cannot write" in desk.refusal([record], **template("qwen3"))


def test_instructions_and_a_developer_message_are_one_system_turn(desk):
    developer = {"role": "developer", "content": "Use metres."}
    refusal = {"type": "message", "role": "assistant", "content": [{"type": "refusal", "refusal": "No."}]}
    record = {"instructions": "Be brief.", "input": [developer, user("Lit?")], "output": [refusal]}
    record["tools"] = [{"type": "web_search"}, {"type": "function", **LAMP}]
    expected = [{"role": "system", "content": "Be brief.\n\nUse metres."}, user("Lit?"), assistant("No.")]
    assert_learned_as(desk, [record], "qwen2_5", expected, tools=TOOLS)
    assert unused_fields(desk, [record], **template("qwen2_5")) == {"web_search_tool": 1}


def test_a_response_that_lacks_its_beginning_or_its_end_is_refused(desk):
    record = {"input": "Lit?", "output": [responses_message("assistant", "It was")]}
    cut_off = {"output": [record["output"][0] | {"status": "incomplete"}]}
    for fields, message in (
        ({"status": "incomplete"}, "is incomplete"),
        (cut_off, "is incomplete"),
        ({"previous_response_id": "earlier"}, "beginning of its conversation"),
    ):
        assert message in desk.refusal([record | fields], **template("qwen2_5"))


def test_the_history_in_a_responses_request_is_not_learned(desk):
    history = [user("Lit?"), responses_message("assistant", "No."), user("Sure?")]
    record = {"input": history, "output": [responses_message("assistant", "Yes.")]}
    assert desk.learned([record], **template("qwen2_5")) == [["Yes.<|im_end|>"]]


def test_a_transform_can_give_a_log_its_system_prompt_and_tools(desk):
    code = f"def complete(record):\n    return record | {{'system': 'Be brief.', 'tools': {TOOLS}}}\n"
    name = desk.write(code, "complete_log.py") + ":complete"
    expected = [BE_BRIEF, user("Lit?"), assistant("No.")]
    assert_learned_as(desk, case("event_per_line"), "qwen2_5", expected, tools=TOOLS, transform=name)


def test_a_tool_call_in_a_content_part(desk):
    assert_learned_as(desk, case("tool_call_part_value"), "qwen3", [user("Lit?"), calls("hall")], tools=TOOLS)


def test_a_nested_column(desk):
    columns = {"answer": "extra_info.answer"}
    assert_learned_as(desk, case("nested_column"), "qwen2_5", [user("1+1?"), assistant("Two.")], columns=columns)
    assert "You probably need to set data.columns.answer=extra_info.answer." in desk.refusal(case("nested_column"))


def test_a_list_on_each_line(desk):
    conversations = [user("Lit?"), assistant("No.")], [user("Dark?"), assistant("Yes.")]
    assert_learned_as(desk, case("list_per_line"), "qwen2_5", *conversations)
    path = desk.write("".join(json.dumps(turns) + "\n" for turns in ([{"content": "Lit?"}], conversations[1])))
    assert f"{path}:1" in desk.refusal(path, **template("qwen2_5"))
    assert_learned_as(desk, path, "qwen2_5", conversations[1], bad_records="skip")


@pytest.mark.parametrize("name", ["event_per_line", "paired_turns"])
@pytest.mark.parametrize("streaming", [False, True])
def test_events_and_paired_turns_make_one_conversation(desk, name, streaming):
    assert_learned_as(desk, case(name), "qwen2_5", [user("Lit?"), assistant("No.")], streaming=streaming, seq_len=512)


def test_a_log_of_linked_events(desk):
    def event(uuid, parent, role, content, **message):
        return {
            "type": role,
            "uuid": uuid,
            "parentUuid": parent,
            "message": {"role": role, "content": content} | message,
        }

    def tool_use(room):
        return [{"type": "tool_use", "id": room, "name": "lamp", "input": {"room": room}}]

    def tool_result(room, text):
        return [{"type": "tool_result", "tool_use_id": room, "content": text}]

    log = [
        {"type": "summary", "summary": "Lamps"},
        event("1", None, "user", "Lit?"),
        event("2", "1", "assistant", "An answer that the user took back.", id="first try"),
        event("3", "1", "assistant", [{"type": "thinking", "thinking": "Check both."}], id="reply"),
        event("4", "3", "assistant", tool_use("hall"), id="reply"),
        event("5", "4", "assistant", tool_use("attic"), id="reply"),
        event("6", "4", "user", tool_result("hall", "dark")),
        event("7", "5", "user", tool_result("attic", "lit")),
        event("8", "7", "assistant", "One is.", id="last", usage={"output_tokens": 3}),
        # After the context was compacted, the model has seen only what follows.
        event("9", None, "user", "A summary. Is it dark?"),
        event("10", "9", "assistant", "Partly.", id="after"),
    ]
    assert_learned_as(desk, log, "qwen3", PARALLEL_CALLS, [user("A summary. Is it dark?"), assistant("Partly.")])
    assert unused_fields(desk, log, **template("qwen3")) == {"abandoned_branches": 1}


def test_a_log_of_responses_items(desk):
    log = [
        {"type": "session_meta", "payload": {"base_instructions": {"text": "Be brief."}}},
        {"type": "response_item", "payload": responses_message("user", "Lit?")},
        {"type": "event_msg", "payload": {"type": "token_count"}},
        *({"type": "response_item", "payload": item} for item in RESPONSES_ITEMS),
    ]
    assert_learned_as(desk, log, "qwen3", [BE_BRIEF, *PARALLEL_CALLS])
    name = desk.write("def tell(log):\n    return log | {'system': 'Be kind.'}\n", "replace_system.py") + ":tell"
    for events in (log, log[1:]):
        assert_learned_as(desk, events, "qwen3", [BE_BRIEF | {"content": "Be kind."}, *PARALLEL_CALLS], transform=name)
    assert "compacted or rolled back" in desk.refusal([*log, {"type": "compacted", "payload": {}}])


def test_a_table_of_logs_is_not_taken_to_have_one_row_for_each_record(desk, monkeypatch):
    monkeypatch.setattr(windows, "WINDOW_RECORDS", 2)
    events = [turn | {"session_id": session} for session in "ab" for turn in (user("Lit?"), assistant("No."))]
    pd.DataFrame([{"events": events}] * 5).to_parquet(desk.folder / "logs.parquet")
    settings = {"streaming": True, "seq_len": 512, "packing": False} | template("qwen2_5")
    assert len(desk.examples(str(desk.folder / "logs.parquet"), **settings)) == 10
    assert desk.corpus(str(desk.folder / "logs.parquet"), **settings).rows is None


def test_a_broken_line_of_a_log_is_named(desk):
    with open(case("event_per_line")) as file:
        path = desk.write(file.read() + '{"type": "user", "mess\n')
    refused = ulysft("prepare", *desk.argv(path))
    assert refused.status == 2 and path in refused.err and "not valid JSON" in refused.err
    assert f"{path}:3" in refused.err or "line 3" in refused.err.lower()


@pytest.mark.parametrize(
    "columns",
    [
        {"context": "input", "question": "instructions", "answer": "outputs"},
        {"context": "input", "question": "instructions", "answers": "outputs"},
        {"question": "input", "instruction": "instructions", "answers": "outputs"},
        {"instruction": "instructions", "output": "outputs"},
    ],
    ids=str,
)
def test_parallel_lists_are_questions_on_one_document(desk, columns):
    first = [user("The lamp was dark.\n\nLit?"), assistant("No.")]
    second = [user("The lamp was dark.\n\nDark?"), assistant("Yes.")]
    assert_learned_as(desk, case("parallel_lists"), "qwen2_5", first, second, columns=columns)
    uneven = {"input": "The lamp was dark.", "instructions": ["Lit?", "Dark?"], "outputs": ["No."]}
    assert "2 questions, but 1 answer" in desk.refusal([uneven], columns=columns)
