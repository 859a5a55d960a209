"""Assistant turns are found in what real chat templates write."""

import json

import pytest
from transformers import AutoTokenizer

from tests.data.support import BOS, PROSE, stock_template

STOPS = {
    **dict.fromkeys(("llama3", "llama3_1", "llama3_2"), "<|eot_id|>"),
    "gemma3": "<end_of_turn>",
    **dict.fromkeys(("qwen2", "qwen2_5", "qwen3", "qwen3_instruct_2507", "smollm2"), "<|im_end|>"),
    "mistral": "</s>",
}
ANSWERS = ["yes", "The keeper.", "yes"]
TOOLS = [{"type": "function", "function": {"name": "tide", "description": "The tide", "parameters": {}}}]


def talk(*said, system=None):
    turns = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(said)]
    return [{"role": "system", "content": system}] * bool(system) + turns


def rendered(desk, messages, **options):
    return desk.tokenizer.apply_chat_template(messages, return_dict=False, date_string="26 Jul 2024", **options)


def bare(runs):
    """Qwen3 opens the last turn with empty reasoning, which the model writes too; Mistral with a space."""
    return [run.removeprefix("<think>\n\n</think>\n\n").lstrip(" ") for run in runs]


@pytest.mark.parametrize("name", STOPS)
def test_stock_templates(desk, name):
    desk.use_model(template=stock_template(name))
    plain = talk("Dark? yes", ANSWERS[0], "Who?", ANSWERS[1], "Sure?", ANSWERS[2], system="Be brief.")
    # The document quotes a whole conversation in the template's own words.
    quoted = desk.tokenizer.apply_chat_template(talk("Dark?", "no"), tokenize=False).removeprefix("<s>")
    quoting = talk(f"He wrote {quoted} once.", ANSWERS[0], "Who?", ANSWERS[1], "Sure?", ANSWERS[2])
    records = [{"messages": plain}, {"messages": quoting}]
    found = desk.examples(records, turns="whole")
    assert name == "qwen3" or desk.examples(records) == found  # Qwen3 takes the empty thinking out of earlier turns
    for (ids, labels), messages in zip(found, (plain, quoting), strict=True):
        assert ids == rendered(desk, messages) and ids.count(BOS) <= 1
        assert bare(desk.runs(labels)) == [answer + STOPS[name] for answer in ANSWERS]


def test_the_real_smollm2_tokenizer(desk):
    desk.model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    desk.tokenizer = AutoTokenizer.from_pretrained(desk.model)
    messages = talk(PROSE, "\nyes", "Who?", "The keeper.")
    (ids, labels), (_, marked) = desk.examples([{"messages": messages}, {"text": PROSE + "### Answer: 42"}])
    assert ids == rendered(desk, messages)
    assert [run.lstrip("\n") for run in desk.runs(labels)] == ["yes<|im_end|>", "The keeper.<|im_end|>"]
    assert desk.runs(marked) == [" 42<|im_end|>"]


@pytest.mark.parametrize("name", ["llama3_1", "gemma3", "qwen2_5"])
def test_all_shapes_of_one_exchange_agree(desk, name):
    desk.use_model(template=stock_template(name))
    asked = "Log\n\nDark?"
    records = [
        {"messages": talk(asked, "yes")},
        {"messages": json.dumps(talk(asked, "yes"))},
        {"messages": talk([{"type": "text", "text": asked}], [{"type": "text", "text": "yes"}])},
        {"messages": talk(asked, "yes" + STOPS[name])},
        {"conversations": [{"from": "human", "value": asked}, {"from": "gpt", "value": "yes"}]},
        {"instruction": "Log", "input": "Dark?", "output": "yes"},
        {"instruction": asked, "input": "", "output": "yes"},
        {"context": "Log", "question": "Dark?", "answer": "yes"},
        {"context": "Log", "qa": [{"question": "Dark?", "answer": "yes"}]},
        {"prompt": talk(asked), "completion": [{"role": "assistant", "content": "yes"}]},
    ]
    first, *others = desk.examples(records)
    assert first[0] == rendered(desk, talk(asked, "yes")) and desk.runs(first[1]) == ["yes" + STOPS[name]]
    assert others == [first] * 9


@pytest.mark.parametrize(("name", "turns"), [("llama3_1", "auto"), ("qwen2_5", "auto"), ("qwen3", "whole")])
def test_tool_calls_are_taught_and_their_results_are_not(desk, name, turns):
    desk.use_model(template=stock_template(name))

    def conversation(arguments):
        call = {"type": "function", "function": {"name": "tide", "arguments": arguments}}
        turns = [{"role": "assistant", "content": "", "tool_calls": [call]}, {"role": "tool", "content": "4 metres"}]
        return [*talk("Tide?"), *turns, {"role": "assistant", "content": "High."}]

    config = json.loads((desk.model / "config.json").read_text()) | {"max_position_embeddings": 4096}
    (desk.model / "config.json").write_text(json.dumps(config))
    ((ids, labels),) = desk.examples([{"messages": conversation('{"port": "Leith"}'), "tools": TOOLS}], turns=turns)
    assert ids == rendered(desk, conversation({"port": "Leith"}), tools=TOOLS)
    call, answer = bare(desk.runs(labels))
    assert '{"port": "Leith"}' in call and call.endswith(STOPS[name]) and "metres" not in call
    assert answer == "High." + STOPS[name]


def test_the_date_in_a_template_is_fixed(desk):
    desk.use_model(template=stock_template("llama3_2"))
    ((ids, _),) = desk.examples([{"messages": talk("a", "b")}])
    assert "Today Date: 26 Jul 2024" in desk.tokenizer.decode(ids)


def test_turns_in_the_prompt_or_of_weight_zero_are_context(desk):
    desk.use_model(template=stock_template("qwen2_5"))
    weighed = talk("a", "one", "b", "two")
    weighed[1]["weight"] = 0
    records = [{"messages": weighed}, {"prompt": talk("a", "one", "b"), "completion": "two"}]
    assert desk.learned(records) == [["two<|im_end|>"]] * 2


def test_a_tokenizer_that_spells_out_quoted_control_tokens_is_not_misread(desk):
    desk.use_model(template=stock_template("qwen2_5"))
    desk.tokenizer.sanitize_control_tokens = True
    desk.tokenizer.save_pretrained(desk.model)
    assert desk.examples([{"messages": talk("a", "b")}])[0][0] == rendered(desk, talk("a", "b"))
    assert "<|im_end|> in a turn" in desk.refusal([{"messages": talk("a <|im_end|>", "b")}])


def test_preferences_as_turns(desk):
    desk.use_model(template=stock_template("gemma3"))
    good, bad = talk("Dark?", "yes"), talk("Dark?", "no")
    records = [
        {"chosen": good, "rejected": bad},
        {"prompt": "Dark?", "chosen": good, "rejected": [bad]},
        {"prompt": good[:1], "chosen": good[1:], "rejected": bad[1:]},
        {"prompt": good[:1], "chosen": "yes", "rejected": ["no"]},
        {"prompt": good[:1], "chosen": good, "rejected": bad},
    ]
    found = [ids for ids, _ in desk.examples(records, task="reward")]
    assert found == [rendered(desk, good), rendered(desk, bad)] * 5


@pytest.mark.parametrize(
    ("template", "said"),
    [
        (None, "has no chat template"),
        ("{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}", "one special token"),
        ("{{ messages[-1].content }}</s>", "each turn exactly once"),
        ("{{ raise_exception('never') }}", "never"),
    ],
)
def test_a_template_that_cannot_be_followed_is_refused_by_name(desk, template, said):
    desk.use_model(template=template)
    message = desk.refusal([{"messages": talk("a", "b")}])
    assert str(desk.model) in message and said in message


@pytest.mark.parametrize(
    ("record", "said"),
    [
        ({"messages": talk("a")}, "no assistant turn"),
        ({"messages": talk("a", " ")}, "is empty"),
        ({"messages": talk("a", "b<end_of_turn>c")}, "so generation would end"),
        ({"messages": [{"role": "narrator", "content": "a"}]}, "'narrator'"),
        ({"messages": talk([{"type": "image"}], "b")}, "only text parts"),
        ({"messages": talk("a") + talk("a", "b")}, "roles must alternate"),
        ({"messages": talk("a", "b"), "tools": TOOLS}, "leaves out the tools"),
        ({"messages": talk("a", "b"), "chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "sets chat_template"),
    ],
)
def test_a_conversation_that_would_be_taught_wrongly_is_refused(desk, record, said):
    desk.use_model(template=stock_template("gemma3"))
    path = desk.write([record])
    message = desk.refusal(path)
    assert message.startswith(f"{path}:1: ") and said in message
