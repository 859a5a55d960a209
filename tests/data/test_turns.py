"""Each assistant turn is learned as inference sees it, with its thinking and its calls."""

import json
import re
from collections import Counter
from functools import cache
from pathlib import Path

import numpy as np
import pytest

from tests.data.support import Desk, run_ranks, stock_template, ulysft
from tests.data.templates import (
    END,
    NAMES,
    case,
    chat,
    check_turns,
    learned_turns,
    render,
    talk,
    template,
    use_any_template,
)
from ulysft import UserError
from ulysft.data import report
from ulysft.data.chat import long_conversations
from ulysft.data.chat.template import ChatTemplate

SWEPT = {
    "three turns": chat(3),
    "a tool call and its result": chat(1, calls=1),
    "thinking inline": chat(2, "inline"),
    "thinking as a field": chat(2, "field"),
}
# The stock templates of each family, by what they have a place for. All take three turns and inline thinking.
STOCK = {
    (): "llama3 llama3_1_v2 gemma3 mistral mistral_v3 phi4 phi4_mini phi4_mini_reasoning",
    ("tools",): "llama3_1 llama3_2 qwen2_5 qwen3_instruct_2507 qwen3_coder olmo3_instruct",
    ("field",): "deepseek_r1_distill deepseek_r1_distill_v2 deepseekv3 olmo3_think",
    ("tools", "field"): "qwen3 qwen3_thinking_2507 qwen3_5_think qwen3_5_nothink qwen3_6 qwen3_8 gemma4 gemma4_v10 "
    "mistral_medium_3_5 gptoss glm4moe glm4_7 glm5_3",
}


@pytest.fixture(scope="module")
def desk(tmp_path_factory):
    return use_any_template(Desk(tmp_path_factory.mktemp("turns")))


def checked(desk, name, records):
    """Whether each record is accepted. Those that are must be right."""
    try:
        store = desk.corpus(records, bad_records="skip", **template(name)).training.cache
    except UserError:
        return [False] * len(records)
    for line, record in enumerate(records, 1):
        if own := np.flatnonzero(store.table["line"] == line).tolist():
            check_turns(desk, name, record, [(store.ids(at).tolist(), store.labels_of(at).tolist()) for at in own])
    return [line in store.table["line"] for line in range(1, len(records) + 1)]


@cache
def swept(desk, name):
    return dict(zip(SWEPT, checked(desk, name, [*SWEPT.values()]), strict=True))


@pytest.mark.slow
def test_no_template_is_accepted_and_wrong(desk):
    accepted = Counter(form for name in NAMES for form, took in swept(desk, name).items() if took)
    manual = (Path(__file__).parents[2] / "docs" / "reference" / "chat-templates.md").read_text()
    assert len(accepted) == len(SWEPT)
    if f"{len(NAMES)} templates" in manual:  # another version of TRL has others
        lines = manual.lower().splitlines()
        rows = [line for line in lines if line.startswith(tuple(f"| {form} |" for form in SWEPT))]
        assert rows == [f"| {form} | {accepted[form]} | {len(NAMES) - accepted[form]} |" for form in SWEPT]


@pytest.mark.parametrize(("name", "has"), [(name, has) for has, names in STOCK.items() for name in names.split()])
def test_a_stock_template_is_accepted_wherever_it_has_the_feature(desk, name, has):
    tools, field = "tools" in has, "field" in has
    assert [*swept(desk, name).values()] == [True, tools, True, field]
    # These are long enough for the shortcuts, and mix the features.
    mixed = {"messages": chat(8)["messages"][:8] + chat(8, "inline")["messages"][8:]}
    records = [chat(5), mixed, chat(3, calls=2), chat(2, "inline", 1), chat(2, "field", 3)]
    beside_calls = tools and not name.startswith("llama3")  # it writes no text in a turn that calls
    assert checked(desk, name, records) == [True, True, tools, beside_calls, tools and field]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("qwen3", {"thinking": "field"}),
        ("qwen3_5_think", {"thinking": "inline", "calls": 1}),
        ("gptoss", {"thinking": "field", "calls": 1}),
        ("gemma4", {"thinking": "field"}),
        ("olmo3_instruct", {}),
        ("deepseekv3", {"thinking": "inline"}),
    ],
)
def test_a_long_conversation_is_not_rendered_whole_for_each_turn(desk, monkeypatch, name, options):
    record, rendered, plain = chat(60, **options), [], ChatTemplate.render

    def counting(self, messages, *rest, **more):
        rendered.append(len(messages))
        return plain(self, messages, *rest, **more)

    monkeypatch.setattr(ChatTemplate, "render", counting)
    quickly = desk.examples([record], **template(name))
    assert sum(count > 30 for count in rendered) < 30 and len(quickly) >= 60
    monkeypatch.setattr(long_conversations, "MIN_ROUNDS", 100)
    assert quickly == desk.examples([record], **template(name))


def test_a_template_that_numbers_its_rounds_is_rendered_whole(desk, monkeypatch):
    text = stock_template("qwen3").replace(
        "{%- for message in messages %}", "{%- for message in messages %}{{ loop.index }}"
    )
    text = text.replace("{%- if add_generation_prompt %}", "{%- if add_generation_prompt %}{{ messages | length + 1 }}")
    found = desk.examples([chat(30, "field")], model__chat_template=text)
    assert all(
        f"{2 * number}<|im_start|>assistant" in desk.tokenizer.decode(ids) for number, (ids, _) in enumerate(found, 1)
    )
    monkeypatch.setattr(long_conversations, "MIN_ROUNDS", 100)
    assert found == desk.examples([chat(30, "field")], model__chat_template=text)


def test_deepseek_r1_takes_calls_though_it_lists_no_tools(desk):
    record = {"messages": chat(1, "inline", 1)["messages"]}
    assert checked(desk, "deepseekv3", [record]) == [True]


def turns_of(desk, data, name, **more):
    return [*learned_turns(desk, desk.examples(data, **template(name), **more))]


BOLTED = "The log says bolted.\n</think>\n\nYes."


@pytest.mark.parametrize(
    ("file", "name", "targets"),
    [
        (
            "think_every_turn",
            "qwen3",
            [f"<think>\n{BOLTED}{END}", f"<think>\nThe log says ajar.\n</think>\n\nNo.{END}"],
        ),
        ("think_then_thanks", "qwen3", [f"<think>\nTHINK1\n</think>\n\nANS1{END}"]),
        ("r1_think", "deepseek_r1_distill", [f"{BOLTED}<\uff5cend\u2581of\u2581sentence\uff5c>"]),
        ("r1_think", "qwen3_8", [BOLTED + END]),
        ("no_thinking", "qwen3", ["Shut." + END, "Open." + END]),
        ("chat", "llama3_1_v2", ["Yes.<|eot_id|>"]),
        (
            "llama_eom",
            "llama3_1",
            ['<|python_tag|>brave_search.call(query="tide")<|eom_id|>', "Three metres.<|eot_id|>"],
        ),
        ("mistral_tool", "mistral_medium_3_5", ['[TOOL_CALLS]tide_height[ARGS]{"pier": "Argone"}</s>', "ReplyA.</s>"]),
    ],
)
def test_each_turn_follows_its_generation_prompt(desk, file, name, targets):
    record = json.loads(Path(case(file)).read_text())
    messages, options = record["messages"], record.get("chat_template_kwargs", {}) | {"tools": record.get("tools")}
    places = [at for at, turn in enumerate(messages) if turn["role"] == "assistant"]
    prompts = [render(desk, name, messages[:at], True, **options) for at in places]
    assert turns_of(desk, case(file), name) == [*zip(prompts, targets, strict=True)]


def test_calls_in_other_forms(desk):
    call = '<tool_call>\n{"name": "tide_height", "arguments": {"pier": "Four"}}\n</tool_call>' + END
    assert desk.learned(case("flat_parameters"), **template("qwen2_5")) == [[call]]
    (prompt, first), (_, last) = turns_of(desk, case("legacy_function_call"), "qwen2_5")
    assert '<tools>\n{"type": "function", "function": {"name": "tide_height", "description"' in prompt
    assert (first, last) == (f"Let me look.\n{call}", "Three metres." + END)
    assert desk.learned(case("sharegpt_think_call"), **template("qwen3")) == [
        [f"<think>\nLook it up.\n</think>\n\n{call}", f"<think>\n\n</think>\n\nThree metres.{END}"]
    ]


def test_each_token_that_ends_a_turn_is_a_stop_token(desk):
    stops = desk.corpus(case("llama_eom"), **template("llama3_1")).stop_token_ids
    assert set(desk.tokenizer.convert_ids_to_tokens(stops)) == {"<|eom_id|>", "<|eot_id|>"}


def test_each_way_out_for_thinking_that_has_no_place(desk):
    path, qwen = case("reasoning_field"), template("qwen2_5")
    message = desk.refusal(path, **qwen)
    assert all(way in message for way in ("<think>", "[reasoning_content]"))
    thinking = [[f"<think>\n{BOLTED}{END}"]]
    assert desk.learned(case("r1_think"), **qwen) == desk.learned(path, **template("qwen3")) == thinking
    for way in ({"turns": "whole"}, {"ignore_fields": ["reasoning_content"]}):
        assert desk.learned(path, **qwen, **way) == [["Yes." + END]]


@pytest.mark.parametrize(
    ("name", "thinking", "lost"),
    [
        ("qwen3", "inline", 2),
        ("qwen2_5", "field", 3),
        ("qwen2_5", "inline", 0),
        ("qwen3_8", "inline", 3),
        ("gptoss", "field", 2),
    ],
)
def test_whole_renders_once_and_counts_the_thinking_that_it_loses(desk, name, thinking, lost):
    record = chat(3, thinking)
    found = ulysft("inspect", "--json", *desk.argv([record], turns="whole", **template(name)))
    example = json.loads(found.out)
    messages = [
        turn | ({"thinking": said} if (said := turn.get("reasoning_content")) else {}) for turn in record["messages"]
    ]
    assert desk.tokenizer.decode(example["input_ids"]) == render(desk, name, messages)
    assert [re.findall(r"Reply\d|Ask", run) for run in desk.runs(example["labels"])] == [
        ["Reply1"],
        ["Reply3"],
        ["Reply5"],
    ]
    assert re.findall(r"thinking of (\d) turns", found.err) == [str(lost)] * bool(lost)


@pytest.mark.parametrize(("name", "record"), [("qwen3_8", chat(9, "field")), ("qwen3", chat(1, "field", 9))])
def test_where_one_rendering_gives_all_it_is_one_example(desk, name, record):
    ((ids, _),) = desk.examples([record], **template(name))
    assert desk.tokenizer.decode(ids) == render(desk, name, record["messages"], tools=record.get("tools"))


def test_rewritten_turns_share_their_prefix_in_the_row_and_in_the_store(desk):
    record = chat(6, "field")
    record["messages"][0]["content"] = "The lamp was dark. " * 200
    corpus = desk.corpus([record], share_context=False, **template("qwen3"))
    (step,), lengths = run_ranks(corpus.config, 2), corpus.training.cache.table["length"]
    assert len(step.examples) == 6 and step.info.tokens < 2 * lengths.max()
    assert len(corpus.training.cache.tokens) < lengths.max() + step.info.supervised_tokens
    assert "Turns: 1 conversation had to be split into several examples" in "\n".join(report.describe_data(corpus))
    trimmed = desk.examples([record], overlong="trim_context", seq_len=400, **template("qwen3"))
    assert [desk.runs(labels) for _, labels in trimmed] == desk.learned([record], **template("qwen3"))
    assert max(len(ids) for ids, _ in trimmed) == 400


def test_thinking_is_switched_on_for_a_record_that_has_some(desk):
    found = ulysft("inspect", *desk.argv([chat(1, "field"), chat(1)], **template("qwen3_5_nothink")))
    assert "<think>\n[[Thought1." in found.out and "</think>\n\n[[Reply1." in found.out
    assert "enable_thinking=true was set for the 1 conversation with" in found.err
    off = chat(1, "field") | {"chat_template_kwargs": {"enable_thinking": False}}
    assert "turns thinking off" in desk.refusal([off], **template("qwen3"))


def test_a_word_in_the_text_that_changes_the_prompt_is_followed(desk):
    source = (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n"
        "{% if '/no_think' in messages[-1].content %}<think></think>{% endif %}{% endif %}"
    )
    said = ["Ask", "Reply"] * 9
    said[8] += " /no_think"
    turns = learned_turns(desk, desk.examples([talk(*said)], model__chat_template=source))
    assert [context.endswith("</think>") for context, _ in turns] == [at == 4 for at in range(9)]


def test_an_answer_that_speaks_of_the_tags_is_not_taken_for_thinking(desk):
    said = "End with the tag </think> and answer."
    assert desk.learned([talk("a", said)], **template("gemma4")) == [[f"{said}<turn|>"]]
    assert "leaves out or changes" in desk.refusal([talk("a", said)], **template("qwen3"))
    assert "never closed" in desk.refusal([talk("a", "<think>\nThe log")], **template("qwen3"))


def test_a_greeting_that_inference_cannot_write(desk):
    greeting = {"role": "assistant", "content": "Hello."}
    records = [{"messages": [first, *talk("a", "b")["messages"]]} for first in (greeting, greeting | {"train": False})]
    assert desk.learned(records[:1], **template("qwen2_5")) == [["Hello." + END, "b" + END]]
    assert "train: false" in desk.refusal(records[:1], **template("qwen3_5_nothink"))
    assert desk.learned(records[1:], **template("qwen3_5_nothink")) == [["b" + END]]


@pytest.mark.parametrize("name", ["qwen3_8", "deepseek_r1_distill", "gptoss"])
def test_a_scored_answer_keeps_its_thinking(desk, name):
    sides = {"chosen": chat(1, "inline")["messages"], "rejected": chat(1, "field")["messages"]}
    sides["rejected"][1]["content"] = "Reply2."
    chosen, rejected = (
        desk.tokenizer.decode(ids) for ids, _ in desk.examples([sides], task="reward", **template(name))
    )
    assert chosen == rejected.replace("Reply2", "Reply1") and chosen.count("Thought1") == 1


def test_the_setting_takes_a_file_or_the_template(desk):
    source = Path(template("llama3")["model__chat_template"]).read_text()
    files = [desk.write(source.replace("\n", "\r\n").encode("utf-8-sig"), "t.jinja")]
    files.append(desk.write(json.dumps({"chat_template": source}), "t.json"))
    found = [
        ulysft("inspect", "--json", *desk.argv(case("chat"), model__chat_template=one)) for one in (source, *files)
    ]
    assert found == [ulysft("inspect", "--json", *desk.argv(case("chat"), **template("llama3")))] * 3
    for setting, said in (
        ("chatml", "Cannot read"),
        (desk.write("words", "t.txt"), "does not contain a Jinja template"),
        ("{% if %}", "fails"),
    ):
        message = desk.refusal(case("chat"), model__chat_template=setting)
        assert "model.chat_template" in message and said in message
